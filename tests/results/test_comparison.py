import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.stats
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_regressor
from sklearn.datasets import make_classification
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks
from skorch import NeuralNetClassifier
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from sklearn_deepkernel import LayerKernelClassifier, LayerKernelRegressor, NetworkComparison

X, y = make_classification(90, 6, n_informative=3, n_redundant=0, shuffle=False, random_state=1)
X = X.astype(np.float32)
QUICK = {"kernel": "rbf", "standardize": False}


def mlp(*widths, columns=slice(None)):
    """A random network that sees only some columns of X. The first three hold the signal."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pairs = zip((6, *widths), widths, strict=False)
        network = nn.Sequential(*(nn.Sequential(nn.Linear(a, b), nn.Tanh()) for a, b in pairs))
    seen = torch.zeros(6)
    seen[columns] = 1
    network[0][0].weight.data *= seen
    return network


def compare(networks, X=X, y=y, groups=None, **options):
    return NetworkComparison(networks, **{"layers": "output"} | QUICK | options).fit(X, y, groups)


class Raising(nn.Module):
    def __init__(self, error):
        super().__init__()
        self.error = error

    def forward(self, X):
        raise self.error


@pytest.fixture(scope="module")
def networks():
    signal, noise = slice(3), slice(3, None)
    return {
        "blind": mlp(8, 8, columns=noise),
        "wide": mlp(64, 32, columns=signal),
        "slim": mlp(16, 16, columns=signal),
    }


@pytest.fixture(scope="module")
def comparison(networks):
    return compare(networks, layers=[0, 1])


def test_each_line_is_what_the_networks_own_classifier_finds(comparison, networks):
    results = comparison.results_
    for name, network in networks.items():
        alone = LayerKernelClassifier(network, layers=[0, 1], **QUICK).fit(X, y)
        lines = results["network"] == name
        assert results["layer"][lines].tolist() == alone.layers_
        assert_allclose(results["error"][lines], alone.errors_)
        assert_allclose(comparison.losses_[lines], alone.losses_)
        if name == comparison.best_network_:
            assert comparison.best_layer_ == alone.best_layer_
            assert_allclose(comparison.predict_proba(X), alone.predict_proba(X))
            assert comparison.score(X, y) == alone.score(X, y)
            assert comparison.error_ >= alone.error_


def test_a_worse_network_is_told_apart_by_a_paired_interval(comparison):
    results, errors = comparison.results_, comparison.row_errors_
    assert comparison.best_index_ == comparison.losses_.mean(axis=1).argmin()
    assert_array_equal(results["beats_baseline"], results["network"] != "blind")
    assert not results["tied_with_best"][:2].any()
    plain = scipy.stats.ttest_rel(errors[0], errors[comparison.best_index_]).confidence_interval()
    assert results["difference"][0] == pytest.approx(np.mean(plain))
    width = results["difference_high"][0] - results["difference_low"][0]
    assert width == pytest.approx(2**0.5 * (plain.high - plain.low))


def two_views(rng, n, size):
    """Two equally noisy views of one signal. Rows of a group of that size share much of both."""
    groups = np.arange(n) // size
    draws = 0.6 * rng.normal(size=(3, n, 3)) + 0.8 * rng.normal(size=(3, n, 3))[:, groups]
    views = {"a": draws[0] + 0.6 * draws[1], "b": draws[0] + 0.6 * draws[2]}
    return views, draws[0].sum(axis=1) + rng.normal(size=n), groups


@pytest.mark.parametrize("size", [1, 4])
def test_intervals_cover_the_fresh_difference_and_equal_networks_tie(size):
    rng, covered, tied = np.random.default_rng(0), [], []
    new, new_y, _ = two_views(rng, 4000, 1)
    for _ in range(30):
        views, y, groups = two_views(rng, 100, size)
        layers = {"a": "a", "b": "b"}
        fitted = compare(dict.fromkeys(layers), views, y, groups, layers=layers)
        other = 1 - fitted.best_index_
        rival = LayerKernelRegressor(layers="ab"[other], **QUICK).fit(views, y, groups)
        fresh = np.mean((rival.predict(new) - new_y) ** 2 - (fitted.predict(new) - new_y) ** 2)
        low, high = (fitted.results_[f"difference_{end}"][other] for end in ("low", "high"))
        covered.append(low <= fresh <= high)
        tied.append(fitted.results_["tied_with_best"][other])
    # At a rate of 5%, more than four misses in 30 runs have a chance of 1.6%.
    assert sum(covered) >= 26
    assert sum(tied) >= 26


def test_classifiers_that_never_differ_are_not_known_to_be_equal():
    results = compare({"a": None, "b": None}).results_
    assert results["difference_low"][1] < 0 < results["difference_high"][1]


def test_costs_are_those_of_reaching_each_layer(comparison):
    results = comparison.results_
    assert results["n_parameters"].tolist() == [56, 56 + 72, 448, 448 + 2080, 112, 112 + 272]
    times = results["ms_per_row"].reshape(3, 2)
    assert (times[:, 0] > 0).all()
    assert (times[:, 0] < times[:, 1]).all()
    tied = results["n_parameters"][results["tied_with_best"]]
    assert results["n_parameters"][comparison.cheapest_index_] == tied.min()


def test_the_summary_names_the_best_and_the_cheapest_that_ties(comparison):
    results, summary = comparison.results_, comparison.summary()
    best, cheapest = comparison.best_index_, comparison.cheapest_index_
    lines = [line[2:].split()[:3] for line in summary.splitlines()[2:6]]
    for i in (best, cheapest):
        assert [results["network"][i], results["layer"][i], f"{results['error'][i]:.1%}"] in lines
    assert summary.splitlines()[2].startswith(f"* {comparison.best_network_}")
    assert ("No cheaper layer" if best == cheapest else "Cheapest that ties") in summary


def test_names_stay_text_and_noise_is_called_noise():
    summary = compare({"<b>&": None}, y=np.random.default_rng(0).permutation(y)).summary()
    assert "&lt;b&gt;&amp;" in summary._repr_html_()
    assert "No layer beats the baseline" in summary


@pytest.mark.parametrize("cv", [3, KFold(3, shuffle=True, random_state=np.random.RandomState(0))])
def test_all_networks_get_the_same_splits(cv):
    fitted = compare({"a": None, "b": None}, cv=cv, random_state=np.random.RandomState(0))
    assert_array_equal(*fitted.losses_)
    assert fitted.best_estimator_.cv is cv


def test_copies_are_those_of_X_whatever_a_networks_steps_make_of_it():
    rounded = make_pipeline(FunctionTransformer(np.sign), nn.Identity())
    networks = {"rounded": rounded, "plain": nn.Identity()}
    assert compare(networks).held_out_ == "rows"
    labels = np.random.default_rng(0).integers(2, size=45)
    twice = compare(networks, np.repeat(X[::2], 2, axis=0), np.repeat(labels, 2))
    assert twice.held_out_ == "copies"
    assert twice.results_["error"].min() > 0.25


def test_a_loader_that_shuffles_gives_all_networks_the_same_rows():
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    loader = DataLoader(dataset, 16, shuffle=True, generator=torch.Generator().manual_seed(3))
    assert_array_equal(*compare({"a": nn.Identity(), "b": nn.Identity()}, loader, None).losses_)


def test_rows_that_change_between_readings_are_refused():
    class Restless(IterableDataset):
        rng = np.random.default_rng(0)

        def __iter__(self):
            return ((X[i], y[i]) for i in self.rng.permutation(len(X)))

    with pytest.raises(ValueError, match="cannot be paired"):
        compare({"a": nn.Identity(), "b": nn.Identity()}, Restless(), None)


def test_real_targets_get_a_regressor(networks):
    fitted = compare(networks, y=X[:, 4] ** 2)
    assert fitted.best_network_ == "blind"
    assert is_regressor(fitted)
    assert not hasattr(fitted, "predict_proba")
    assert fitted.score(X, X[:, 4] ** 2) > 0.5
    assert "Mean squared error" in " ".join(fitted.summary().split())


def test_tokens_are_rows_and_sentences_are_held_out():
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 9, (30, 5))
    mask = np.arange(5) < rng.integers(2, 6, (30, 1))
    inputs, tags = {"input_ids": ids * mask, "attention_mask": mask}, np.where(mask, ids % 3, -100)

    class Embedder(nn.Module):
        def __init__(self, weights):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(weights)

        def forward(self, input_ids, attention_mask):
            return self.table(input_ids)

    networks = {"parity": Embedder(torch.eye(2)[torch.arange(9) % 2]), "id": Embedder(torch.eye(9))}
    fitted = compare(networks, inputs, tags)
    assert (fitted.best_network_, fitted.held_out_) == ("id", "sentences")
    assert fitted.losses_.shape == (2, mask.sum())
    assert_array_equal(fitted.predict(inputs), tags)


def test_a_failing_network_costs_no_other_its_results():
    networks = {"first": Raising(RuntimeError("boom")), "good": None, "last": 3}
    with pytest.warns(UserWarning, match="first: .*boom"):
        fitted = compare(networks)
    assert list(fitted.failures_) == ["first", "last"]
    assert fitted.results_["network"].tolist() == ["good"]
    assert "No results for last" in fitted.summary()
    del networks["good"]
    with pytest.raises(ValueError, match=r"(?s)No network could be judged.*first.*last"):
        fitted.fit(X, y)
    with pytest.raises(NotFittedError):
        fitted.predict(X)


def test_ctrl_c_keeps_the_finished_results_but_stops_a_search():
    networks = {"done": None, "stopped": Raising(KeyboardInterrupt()), "never": None}
    with pytest.warns(UserWarning, match="Interrupted"):
        fitted = compare(networks)
    assert list(fitted.failures_) == ["stopped", "never"]
    assert fitted.score(X, y) > 0.8
    with pytest.raises(KeyboardInterrupt):
        clone(fitted).fit(X, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": y[:-1]}, "inconsistent numbers"),
        ({"y": np.zeros(90)}, "only one class"),
        ({"y": None}, "requires y"),
        ({"groups": [0, 1]}, "groups must have"),
        ({"cv": 1}, "cv must be"),
        ({"layers": {"c": "input"}}, "goes by the names"),
        ({"networks": []}, "one or more"),
        ({"networks": ["a", "a"]}, "each once"),
        ({"networks": [nn.Identity()]}, "or a dict"),
        ({"networks": "a-name"}, "list of Hugging Face names"),
    ],
)
def test_a_fault_of_the_call_is_raised(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        compare(**{"networks": {"a": None, "b": nn.Identity()}} | options)


def test_only_the_best_network_so_far_stays_in_memory(networks, monkeypatch):
    copies, alive, fit = [], [], LayerKernelClassifier._fit

    def watched(model, *args):
        alive.append(sum(copy() is not None for copy in copies))
        extractor = fit(model, *args)
        copies.append(weakref.ref(next(model.module_.parameters())))
        return extractor

    monkeypatch.setattr(LayerKernelClassifier, "_fit", watched)
    gc.disable()
    try:
        compare(networks | {"again": networks["blind"], "last": networks["blind"]})
    finally:
        gc.enable()
    assert alive == [0, 1, 1, 1, 1]


def test_it_pickles_as_plain_data(comparison):
    stored = pickle.dumps(comparison)
    assert b"sklearn_deepkernel._" not in stored
    loaded = pickle.loads(stored)
    assert loaded.summary() == comparison.summary()
    assert_array_equal(loaded.predict_proba(X), comparison.predict_proba(X))


def test_cross_validation_keeps_a_nets_weights_and_stratifies(digits, digits_net):
    rows = 900 + np.argsort(digits[1][900:1020])
    estimator = NetworkComparison({"net": digits_net}, layers="3", **QUICK)
    assert cross_val_score(estimator, digits[0][rows], digits[1][rows], cv=2).min() > 0.75


def test_templates_are_trained_on_one_half_and_paired_on_the_other():
    options = {"criterion": nn.CrossEntropyLoss, "max_epochs": 2, "train_split": None, "verbose": 0}
    nets = {width: NeuralNetClassifier(mlp(width, 2), **options) for width in (4, 16)}
    fitted = pickle.loads(pickle.dumps(compare(nets, train_network=True)))
    assert fitted.losses_.shape == (2, 45)
    assert fitted.best_network_ in (4, 16)
    assert not any(net.initialized_ for net in nets.values())


def test_progress_is_shown_on_request(capsys):
    compare({"a": None}, verbose=True)
    assert "Comparing networks" in capsys.readouterr().err


@parametrize_with_checks([NetworkComparison({"X": None}, task="classification", **QUICK)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)
