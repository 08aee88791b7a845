"""R1 to R4 and R7: how right the analysis and the classifier are, over the suite."""

from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy.stats import kendalltau
from sklearn.metrics import average_precision_score

import sklearn_deepkernel as dk
from benchmarks.harness import untimed
from benchmarks.real import peers, probe, suite


class Analysed(NamedTuple):
    """What is kept of a fitted analysis. All but the first two go by layer."""

    accuracy: float
    best: int
    errors: np.ndarray
    errors_se: np.ndarray
    losses: np.ndarray
    dimension_reached: np.ndarray


def _fitted(estimator, rows, layers=None):
    # Naming the layers leaves out "input", which would be all of them side by side.
    layers = {name: rows.layers[name] for name in layers or rows.layers}
    # A few hundred rows can lack so many classes that their numbers might be quantities.
    task = {"task": "classification"} if estimator is dk.KernelRelevantDimension else {}
    return estimator(layers=list(layers), **task).fit(layers, rows.y, groups=rows.groups)


@cache
def analysed(data, pair, n_rows=None):
    analysis = _fitted(dk.KernelRelevantDimension, suite.activations(data, pair, "fit", n_rows))
    new = suite.activations(data, pair, data.judged)
    return Analysed(
        np.mean(analysis.predict(new.layers) == new.y),
        list(analysis.layers_).index(analysis.best_layer_),
        analysis.errors_,
        analysis.errors_se_,
        np.mean(analysis.losses_, axis=1),
        analysis.dimension_reached_,
    )


@cache
def classified(data, pair, n_rows=None):
    model = _fitted(dk.LayerKernelClassifier, suite.activations(data, pair, "fit", n_rows))
    new = suite.activations(data, pair, data.judged)
    reported = {"error": model.error_, "error_se": model.error_se_, "n_judged": len(new.y)}
    return probe.fresh_scores(model, new.layers, new.y) | reported


def _probe_accuracies(data, pair, n_rows=None):
    return np.array(peers.probed(data, pair, n_rows)[data.judged]["accuracy"])


def _chosen_probe(data, pair, n_rows, measure):
    found = peers.probed(data, pair, n_rows)
    return found[data.judged][measure][found["layers"].index(found["chosen"])]


def _label(pair):
    return f"{pair.task}, {pair.model}"


def _at(n_rows):
    return f" at {n_rows} rows" if n_rows else ""


def r1(data, n_rows=None):
    pairs, at = suite.pairs(data), _at(n_rows)
    theirs = 100 * np.array([_chosen_probe(data, pair, n_rows, "accuracy") for pair in pairs])
    hindsight = 100 * np.mean([_probe_accuracies(data, pair, n_rows).max() for pair in pairs])
    analysis = 100 * np.array([analysed(data, pair, n_rows).accuracy for pair in pairs])
    classifier = 100 * np.array([classified(data, pair, n_rows)["accuracy"] for pair in pairs])
    for pair, *accuracies in zip(pairs, analysis, classifier, theirs, strict=True):
        results = "analysis {:.1f}%, classifier {:.1f}% ({:.1f}%)".format(*accuracies)
        yield untimed(f"R1 {_label(pair)}{at}", results)

    def line(name, results, target, met):
        return untimed(f"R1 {name}{at}", results, *(() if n_rows else (target, met)))

    for name, ours, margin in [("analysis", analysis, 0.5), ("classifier", classifier, 1.5)]:
        gains = ours - theirs
        results = f"{ours.mean():.2f}% ({theirs.mean():.2f}%; with hindsight {hindsight:.2f}%)"
        yield line(f"the {name}'s accuracy", results, f"probe + {margin}", gains.mean() >= margin)
        results = f"{gains.min():+.2f} points, on {_label(pairs[gains.argmin()])}"
        yield line(f"the {name}'s worst pair", results, "probe − 1", round(gains.min(), 6) >= -1)
    ours = np.mean([classified(data, pair, n_rows)["log_loss"] for pair in pairs])
    theirs = np.mean([_chosen_probe(data, pair, n_rows, "log_loss") for pair in pairs])
    yield line(
        "the classifier's log loss", f"{ours:.3f} ({theirs:.3f})", "no worse", ours <= theirs
    )


def _loss(accuracies, pick):
    """Return how many points the probe loses on the layer picked, against its best."""
    return 100 * (np.max(accuracies) - accuracies[pick])


def _listed(figures):
    ours, *others = figures.items()
    return f"{ours[1]:.2f} ({', '.join(f'{name} {figure:.2f}' for name, figure in others)})"


def _means(rows):
    return {name: np.mean([row[name] for row in rows]) for name in rows[0]}


def r2(data, n_rows=None):
    losses, taus = [], []
    for pair in suite.pairs(data):
        accuracies, ours = _probe_accuracies(data, pair, n_rows), analysed(data, pair, n_rows)
        ranked = peers.ranked(data, pair, n_rows)
        picks = {"ours": ours.best, **{name: np.argmax(s) for name, s in ranked.items()}}
        picks["last layer"] = -1
        losses.append({name: _loss(accuracies, pick) for name, pick in picks.items()})
        scores = {"ours": -ours.errors} | ranked
        taus.append({name: kendalltau(s, accuracies).statistic for name, s in scores.items()})
    loss, tau, most = _means(losses), _means(taus), 0.5 if n_rows else 0.2
    met = loss["ours"] <= most and (n_rows or _is_lowest(loss))
    target = f"{most}" if n_rows else f"{most}, ahead of each"
    yield untimed(f"R2 points lost by the pick{_at(n_rows)}", _listed(loss), target, met)
    met = tau["ours"] >= 0.85 and _is_lowest({name: -figure for name, figure in tau.items()})
    verdict = () if n_rows else ("0.85, ahead of each", met)
    yield untimed(f"R2 Kendall's τ with the probe{_at(n_rows)}", _listed(tau), *verdict)


def _is_lowest(figures):
    ours, *others = figures.values()
    return ours < min(others)


def _losses_across_models(data, pairs):
    """Return what each way of picking a model and a layer loses, on one task."""
    accuracies = [_probe_accuracies(data, pair) for pair in pairs]
    every = np.concatenate(accuracies)
    # `NetworkComparison` takes the lowest held-out loss too, but cannot start from activations.
    scores = {"ours": [-analysed(data, pair).losses for pair in pairs]}
    scores |= {name: [peers.ranked(data, p)[name] for p in pairs] for name in peers.RANKERS}
    picks = {name: np.concatenate(by_model).argmax() for name, by_model in scores.items()}

    starts = np.cumsum([0, *map(len, accuracies)])
    held_out = [peers.probed(data, pair)["cv_accuracy"] for pair in pairs]
    largest = np.argmax([peers.n_parameters(data, pair.model) for pair in pairs])
    picks["the last layers, probed"] = starts[np.argmax([cv[-1] for cv in held_out]) + 1] - 1
    picks["the largest model's last layer"] = starts[largest + 1] - 1
    picks["the largest model, probed"] = starts[largest] + np.argmax(held_out[largest])
    return {name: _loss(every, pick) for name, pick in picks.items()}


def r2_across_models(data):
    by_task = (list(pairs) for _, pairs in groupby(suite.pairs(data), lambda pair: pair.task))
    if losses := [_losses_across_models(data, pairs) for pairs in by_task if len(pairs) > 1]:
        loss = _means(losses)
        met = loss["ours"] <= 0.2 and _is_lowest(loss)
        name = f"R2 points lost across models, {len(losses)} tasks"
        yield untimed(name, _listed(loss), "0.2, ahead of each", met)


def _gap(reported, reported_se, fresh, n_judged):
    """Return the reported minus the fresh error, and whether two standard errors cover that."""
    se = np.sqrt(reported_se**2 + fresh * (1 - fresh) / n_judged)
    return np.mean(reported - fresh), np.mean(np.abs(reported - fresh) <= 2 * se)


def _layers_gap(data, pair):
    rows, new = suite.activations(data, pair), suite.activations(data, pair, data.judged)
    accuracies = [
        np.mean(_fitted(dk.KernelRelevantDimension, rows, [name]).predict({name: X}) == new.y)
        for name, X in new.layers.items()
    ]
    fresh, ours = 1 - np.maximum(accuracies, _probe_accuracies(data, pair)), analysed(data, pair)
    return _gap(ours.errors, ours.errors_se, fresh, len(new.y))


def _classifier_gap(data, pair):
    ours = classified(data, pair)
    return _gap(ours["error"], ours["error_se"], 1 - ours["accuracy"], ours["n_judged"])


def r3(data):
    for name, gap in [("a layer's error", _layers_gap), ("`error_`", _classifier_gap)]:
        gaps, covered = 100 * np.transpose([gap(data, pair) for pair in suite.pairs(data)])
        results = f"{gaps.mean():+.2f} points; pairs from {gaps.min():+.1f} to {gaps.max():+.1f}"
        yield untimed(f"R3 {name} minus the fresh one", results, "± 1", abs(gaps.mean()) <= 1)
        results, met = f"{covered.mean():.0f}%", covered.mean() >= 90
        yield untimed(f"R3 {name} within two standard errors", results, "90%", met)


def r4(data):
    found = np.concatenate([analysed(data, pair).dimension_reached for pair in suite.pairs(data)])
    results = f"{found.sum()} of {len(found)}"
    yield untimed(
        "R4 layers whose relevant dimension is found", results, "90%", found.mean() >= 0.9
    )


def _precision(data, pair):
    rows, wrong = peers.wrong_labels(data, pair)
    order = _fitted(dk.LayerKernelClassifier, rows).suspects()["row"]
    doubt = np.zeros(len(wrong))
    doubt[order] = np.arange(len(order), 0, -1)
    return average_precision_score(wrong, doubt)


def r7(data):
    pairs = suite.pairs(data)
    ours = np.mean([_precision(data, pair) for pair in pairs])
    theirs = [peers.cleanlab_precisions(data, pair) for pair in pairs]
    # cleanlab gets whichever of its scores does best over the suite.
    best, last = (np.mean([p[layer] for p in theirs], axis=0).max() for layer in ("best", "last"))
    results = f"{ours:.3f} ({best:.3f}; on the last layer {last:.3f})"
    name = "R7 average precision in finding wrong labels"
    yield untimed(name, results, "cleanlab + 0.05", ours >= best + 0.05)
