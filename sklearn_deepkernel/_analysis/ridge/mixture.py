"""A predictor's model: the best layers' kernels mixed, with figures that allow for its choices."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.rows import as_rows
from ..._utils.arrays import to_tensor
from ..._utils.progress import progress
from ..folds import deal
from ..validation import Judgement, Validation
from .layer_kernels import (
    KernelChoice,
    LayerKernels,
    Term,
    added,
    kernel_matrix,
    model_outputs,
    model_state,
)
from .search import EXACT_ROWS, Search, Trial, WholeKernelParams
from .solvers import ExactRidge

_CANDIDATE_LAYERS = 8
_MOST_TERMS = 6
_FEWEST_TO_NEST = 4
_SHRINKAGES = (0.0, 0.05, 0.2, 0.4, 0.6, 0.8, 1.0)


class Mixture(NamedTuple):
    """A fitted model, and what was found on the way to it."""

    state: dict[str, Any]
    judgements: dict[str, Judgement]
    """Each layer's own."""
    choices: dict[str, KernelChoice]
    weights: dict[str, float]
    """Each mixed layer's share of the kernel."""
    penalty: float
    solver: str
    outputs: Tensor
    """Held out, in the order of `Validation.tested`."""
    tried: list[Judgement]


def fit_mixture(
    activations: Mapping[str, Any],
    device: torch.device,
    validation: Validation,
    params: WholeKernelParams,
    verbose: bool | str = False,
) -> Mixture:
    """Tune each layer's kernel, add up those that lower the loss, and fit that sum to all rows."""
    search = Search(validation, params)
    terms, trials = {}, {}
    judgements: dict[str, Judgement] = {}
    for name in progress(activations, len(activations), "Judging layers", verbose):
        layer = LayerKernels(activations[name], device)
        choice, trials[name] = search.tune(layer)
        terms[name] = Term(layer, choice)
        whole = search.on_all_rows([terms[name]], trials[name])._replace(basis=None)
        layer.forget()
        if all(whole.judgement.loss < other.loss for other in judgements.values()):
            weights, final = {name: 1.0}, whole
        judgements[name] = whole.judgement

    ranked = sorted(judgements, key=lambda name: judgements[name].loss)[:_CANDIDATE_LAYERS]
    shares, trial = _mix(search, {name: terms[name] for name in ranked}, trials[ranked[0]])
    if len(shares) > 1:
        whole = search.on_all_rows([terms[n]._replace(weight=w) for n, w in shares.items()], trial)
        if whole.judgement.loss < final.judgement.loss:
            weights, final = {name: shares[name] for name in terms if name in shares}, whole

    mixed = {name: terms[name]._replace(weight=weight) for name, weight in weights.items()}
    clusters, coefficients, intercept, link = final.model
    return Mixture(
        model_state(mixed, clusters, coefficients, intercept, link),
        judgements,
        {name: term.choice for name, term in terms.items()},
        weights,
        final.penalty,
        "exact" if final.clusters is None else "nystrom",
        link(final.fit.scores),
        search.tried,
    )


def _mix(search: Search, terms: dict[str, Term], best: Trial) -> tuple[dict[str, float], Trial]:
    """Go through the layers, best first, and add each one's kernel if the loss falls.

    Return the layers' shares, and the trial of their sum on the sample.
    """
    names, (rows, validation) = list(terms), search.sample
    if len(names) == 1:
        return {names[0]: 1.0}, best
    device = terms[names[0]].layer.device
    matrices = {name: kernel_matrix([term], rows).to(device) for name, term in terms.items()}
    counts = Counter(names[:1])

    def mean_of(counts: Counter[str]) -> Tensor:
        return added(matrices[name] * (count / counts.total()) for name, count in counts.items())

    def attempt(changed: Counter[str], needed: float) -> None:
        nonlocal counts, best
        trial = search.trial(ExactRidge(mean_of(changed), validation), best.relative_penalty)
        if trial.loss < needed * best.loss:
            counts, best = changed, trial

    for name in [*names[1:], names[0]]:  # In the end the best may deserve a second share.
        if counts.total() < _MOST_TERMS and counts.keys() != {name}:
            attempt(counts + Counter([name]), 0.999)
    for name in list(counts)[1:-1]:  # A later layer may have made an earlier one needless.
        attempt(counts - Counter([name]), 1.0)
    if len(counts) > 1:
        best = search.best_penalty(ExactRidge(mean_of(counts), validation), best.relative_penalty)
    return {name: count / counts.total() for name, count in counts.items()}, best


class HeldOutAnswers(NamedTuple):
    """A final model's held-out outputs and error, which its choices do not flatter."""

    outputs: Tensor
    validation: Validation
    """What was held out for them."""
    error: float
    standard_error: float
    is_in_doubt: bool = False
    """Whether the model fails to beat the constant answer clearly."""
    shrinkage: float = 1.0
    """The share of the way from the constant's logits to the model's that these outputs go."""


def held_out_answers(
    mixture: Mixture,
    activations: Mapping[str, Any],
    device: torch.device,
    validation: Validation,
    params: WholeKernelParams,
) -> HeldOutAnswers:
    """Correct the winner's error by a bootstrap or, if its signal is in doubt, by real folds.

    Held-out answers depend on each other's labels, and on noise a bootstrap then corrects too
    little. There all choices are made again within each fold, unless those would be too small.
    """
    observations, baseline = validation.observations, validation.baseline
    final = validation.judge(mixture.outputs)
    in_doubt = not observations.beats(final.losses, baseline.losses, len(mixture.tried))
    nestable = np.median(validation.clusters_of_own_class()) >= _FEWEST_TO_NEST
    if not (in_doubt and nestable and final.loss < baseline.loss * (1 - 1e-6)):
        rivals = [final, *(one for one in mixture.tried if one.loss >= final.loss)]
        errors, losses = (
            np.array([one.errors for one in rivals]),
            np.array([one.losses for one in rivals]),
        )
        error = observations.error_of_choosing(errors, losses, params.seed)
        _, standard_error = validation.error_and_standard_error(final.errors)
        return HeldOutAnswers(mixture.outputs, validation, error, float(standard_error), in_doubt)

    outer, shrinkage = _outer_folds(validation, params.seed), 1.0
    outputs = _nested_outputs(activations, device, validation, outer, params)
    if validation.strata is not None:
        # Held out, noise is worse than chance, so the constant answer must be a candidate.
        constant = to_tensor(validation.task.constant_output)
        shrunk = {share: constant.lerp(outputs, share) for share in _SHRINKAGES}
        shrinkage = min(shrunk, key=lambda share: outer.judge(shrunk[share]).loss)
        outputs = shrunk[shrinkage]
    error, spread = map(float, outer.error_and_standard_error(outer.judge(outputs).errors))
    return HeldOutAnswers(outputs, outer, error, spread, True, shrinkage)


def shrunk_state(state: dict[str, Any], shrinkage: float, constant: np.ndarray) -> dict[str, Any]:
    """Move a model's outputs towards the constant, but never so far that they rank nothing."""
    share = max(shrinkage, _SHRINKAGES[1])
    offset = share * state["offset"] + (1 - share) * constant
    return state | {"slope": share * state["slope"], "offset": offset}


def _outer_folds(validation: Validation, seed: int) -> Validation:
    """Return a few folds that keep together all that the validation does."""
    parts = validation.parts
    if parts is None:
        return validation
    n_folds = min(5 if len(parts) <= EXACT_ROWS else 2, int(parts.max()) + 1)
    folds = deal(n_folds, parts, validation.strata, np.random.default_rng(seed))
    return Validation(validation.task, validation.clusters, folds)


def _nested_outputs(
    activations: Mapping[str, Any],
    device: torch.device,
    validation: Validation,
    outer: Validation,
    params: WholeKernelParams,
) -> Tensor:
    layers, answers = {name: as_rows(rows) for name, rows in activations.items()}, []
    for train, test in outer.folds or ():
        seen, new = (
            {n: rows[to_tensor(side)] for n, rows in layers.items()} for side in (train, test)
        )
        inner = validation.take(train)
        if inner.observations.n_clusters < 2:
            answers.append(np.tile(inner.task.constant_output, (len(test), 1)))
        else:
            answers.append(model_outputs(fit_mixture(seen, device, inner, params).state, new))
    outputs = np.concatenate(answers)
    if outer.parts is not None:  # Answers then go by row, and not by fold.
        outputs = outputs[np.concatenate([test for _, test in outer.folds or ()]).argsort()]
    return to_tensor(outputs)
