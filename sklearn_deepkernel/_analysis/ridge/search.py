"""A layer's error with every component: kernel ridge regression, tuned on its held-out loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.kernels import KERNELS
from ..._kpca.landmarks import Clusters
from ..._kpca.nystrom_basis import NystromBasis
from ..._utils import memory
from ..calibration import Link
from ..validation import Judgement, Validation
from .layer_kernels import KernelChoice, LayerKernels, Term, kernel_matrix, nystrom_basis
from .solvers import ExactRidge, NystromRidge, PrimalRidge, Ridge, RidgeFit, ridge_weights

EXACT_ROWS = 4096
# Landmarks cost points of accuracy where a model has over this many degrees of freedom on the
# sample. Such a model is solved exactly on more rows, if memory allows.
_MANY_DEGREES, _MOST_EXACT_ROWS = 256, 16_384
_SEARCHED_ROWS = 2048
_FEWEST_OF_A_CLASS = 16
# Where a search starts: the width over the median distance, and the penalty over the variance.
_STARTS = {"rbf": (0.75, 0.12), "laplace": (2.0, 0.03), "linear": (math.inf, 0.5)}
_WIDTH_STEP, _PENALTY_STEP = 1.6, 4.0
_WIDTH_STEPS, _PENALTY_STEPS = range(-8, 7), range(-14, 9)
# Steps up from a penalty that is lost in the kernel's rounding.
_MOST_RAISES = 20
# Where a start finds little, these steps of width and penalty reach fine structure, or a signal
# in directions of little variance.
_LEAPS = ((-4, 0), (4, -2))
# A step that changes the loss by less than this share shows that its move is done with.
_FLAT = 0.02
# Moves, in steps of width and penalty. A smooth target's loss has a valley along the last, since a
# wider kernel needs less penalty to keep its curvature.
_LESS_PENALTY, _NARROWER, _SMOOTHER = (0, -1), (-1, 0), (1, -1)

_Steps = tuple[int, ...]


class WholeKernelParams(NamedTuple):
    """What the search may try, and how it solves."""

    kernels: Sequence[str]
    scalings: Sequence[str]
    sigmas: Sequence[float] | None = None
    """None searches about a quantile of the distances."""
    quantile: float = 0.5
    solver: str = "auto"
    seed: int = 0

    def is_exact(self, n: int) -> bool:
        return self.solver == "exact" or (self.solver == "auto" and n <= EXACT_ROWS)

    def require_memory(self, validation: Validation) -> None:
        """Refuse a job that cannot fit, whatever the layers are."""
        n, n_outputs = len(validation.clusters), validation.task.n_outputs
        matrices = 4 * n * n if self.is_exact(n) else 14 * landmark_count(n) ** 2
        memory.require(
            4 * (matrices + 10 * n * n_outputs),
            f"The whole kernel of {n:,} rows with {n_outputs:,} outputs",
            "Leave solver='auto'." if self.solver == "exact" else "Fit on a sample of the rows.",
        )


def landmark_count(n: int) -> int:
    """Return as many landmarks as keep float32 features within 1 GiB, from 1,024 to 3,072."""
    return min(n, max(1024, min(3072, 2**28 // n)))


def sample_size(n: int, n_outputs: int) -> int:
    """Return the rows to search on. Half take an eighth of the arithmetic, and choose as well."""
    size = min(max(n // 2, _SEARCHED_ROWS // 2, 8 * n_outputs), _SEARCHED_ROWS)
    return n if n <= 1.3 * size else size  # Below that, fitting all rows again would cost more.


class Trial(NamedTuple):
    """A ridge model, and how it did."""

    judgement: Judgement
    penalty: float
    relative_penalty: float
    """The penalty over the kernel's variance, which carries over to other kernels and rows."""
    fit: RidgeFit | None

    @property
    def loss(self) -> float:
        return math.inf if self.fit is None else self.judgement.loss


class WholeKernel(NamedTuple):
    """The model of all rows that a search ends with."""

    judgement: Judgement
    penalty: float
    fit: RidgeFit
    clusters: Clusters | None
    """Those of Nyström's landmarks; None if the solver was exact."""
    basis: NystromBasis | None

    @property
    def model(self) -> tuple[Clusters | None, Tensor, Tensor, Link]:
        """What `model_state` needs besides the kernels."""
        assert self.judgement.link is not None
        return self.clusters, self.fit.coefficients, self.fit.intercept, self.judgement.link


@dataclass
class Search:
    """Tunes kernels on a sample of the rows, and then fits them to all."""

    validation: Validation
    params: WholeKernelParams
    tried: list[Judgement] = field(default_factory=list)
    """Every candidate that was judged on all rows, and so could flatter the winner."""

    @cached_property
    def sample(self) -> tuple[Tensor | slice, Validation]:
        n = len(self.validation.clusters)
        if (size := sample_size(n, self.validation.task.n_outputs)) == n:
            return slice(None), self.validation
        rng = np.random.default_rng(self.params.seed)
        order = rng.permutation(n)
        if (classes := self.validation.strata) is not None:  # A rare class must not be missed.
            by_class = np.argsort(classes[order], kind="stable")
            grouped = classes[order][by_class]
            ranks = (np.arange(n) - np.searchsorted(grouped, grouped))[by_class.argsort()]
            few = min(_FEWEST_OF_A_CLASS, size // self.validation.task.n_outputs)
            order = order[np.argsort(ranks >= few, kind="stable")]
        rows = np.sort(order[:size])
        return torch.from_numpy(rows), self.validation.take(rows)

    def tune(self, layer: LayerKernels) -> tuple[KernelChoice, Trial]:
        """Tune the first kernel on this layer, and each other one that can rival it."""
        grid, (first, *others) = _Grid(self, layer), self.params.kernels
        is_table = layer.is_table  # Only there do ranks and the linear kernel help.
        scalings = [scaling for scaling in self.params.scalings if scaling != "ranks" or is_table]
        best = grid.descend(grid.leap(grid.start(first, scalings)))
        for kernel in others:
            if KERNELS[kernel].has_width:  # On a wide layer, one scaling suits every kernel.
                point = grid.start(kernel, scalings if is_table else [best.scaling])
                if grid.loss(point) < (1 + _FLAT) * grid.loss(best):
                    best = min(best, grid.descend(point), key=grid.loss)
            elif is_table:  # A straight line wins a tie, since it alone holds beyond the rows.
                point = grid.descend(grid.start(kernel, scalings))
                best = point if grid.loss(point) < (1 + _FLAT / 2) * grid.loss(best) else best
        return grid.choice(best), grid.trial(best)

    def on_all_rows(self, terms: Sequence[Term], start: Trial) -> WholeKernel:
        """Fit a sum of kernels that was tuned on the sample, and tune its penalty again."""
        validation, n = self.validation, len(self.validation.clusters)
        basis, clusters, best = None, None, start
        exact = cache(lambda: ExactRidge(kernel_matrix(terms), validation))
        is_exact = self.params.is_exact(n) or self._outgrows_landmarks(terms[0], start)
        if not (self.sample[1] is validation and is_exact):
            if is_exact:
                ridge: Ridge = exact()
            else:
                weights, seed = ridge_weights(validation), self.params.seed
                basis, clusters = nystrom_basis(terms, landmark_count(n), weights, seed)
                ridge = NystromRidge(basis, validation)
            best = self.best_penalty(ridge, start.relative_penalty)
        if best.fit is not None and best.fit.is_rough:
            penalties = (best.penalty * _PENALTY_STEP**step for step in range(_MOST_RAISES))
            trials = (best._replace(penalty=one, fit=exact().fit(one)) for one in penalties)
            best = next((one for one in trials if one.fit is not None), best._replace(fit=None))
        if best.fit is None:
            raise ValueError(
                "The kernel is lost in rounding, as a few rows are far larger than the rest. "
                "Drop those rows, or use kernel='rbf' or dtype='float64'."
            )
        judgement = validation.judge_scores(best.fit.scores, thorough=True)
        self.tried.append(judgement)
        return WholeKernel(judgement, best.penalty, best.fit, clusters, basis)

    def _outgrows_landmarks(self, term: Term, on_sample: Trial) -> bool:
        n, fit = len(term.rows), on_sample.fit
        return (
            self.params.solver == "auto"
            and n <= _MOST_EXACT_ROWS
            and (fit is not None and fit.degrees_of_freedom > _MANY_DEGREES)
            and memory.fits(2 * n * n * term.rows.dtype.itemsize, term.layer.device)
        )

    def best_penalty(self, ridge: Ridge, start: float) -> Trial:
        """Step from a relative penalty for as long as the loss falls."""
        trial = cache(lambda step: self.trial(ridge, start * _PENALTY_STEP**step))
        solvable = next((step for step in range(_MOST_RAISES) if trial(step).fit is not None), 0)
        steps = range(-8, solvable + 9)
        (step,) = _descend(
            lambda s: trial(s).loss if s in steps else math.inf, (solvable,), [(-1,)]
        )
        return trial(step)

    def trial(self, ridge: Ridge, relative_penalty: float) -> Trial:
        """Judge a kernel of the sample, or of all rows, at one penalty."""
        validation = ridge.validation
        # A layer that is the same for all rows has no variance, and any penalty will do.
        penalty = relative_penalty * (ridge.variance if ridge.variance > 1e-6 else 1)
        fit = ridge.estimate(penalty)
        if fit is None or not fit.scores.isfinite().all():
            return Trial(validation.baseline, penalty, relative_penalty, None)
        judgement = validation.judge_scores(fit.scores)
        if validation is self.validation:
            self.tried.append(judgement)
        return Trial(judgement, penalty, relative_penalty, fit)


class _Point(NamedTuple):
    """A place on the grid. Steps count from the start, or along the widths that were given."""

    kernel: str
    scaling: str
    width_step: int = 0
    penalty_step: int = 0


class _Grid:
    """The widths and penalties of one layer's kernels, each judged once on the sample."""

    def __init__(self, search: Search, layer: LayerKernels) -> None:
        self._search, self._layer, self._sigmas = search, layer, search.params.sigmas
        self._distance = cache(partial(layer.distance_quantile, quantile=search.params.quantile))
        self._trials: dict[tuple[KernelChoice, int], Trial] = {}

    def choice(self, point: _Point) -> KernelChoice:
        kernel, scaling, step, _ = point
        if not KERNELS[kernel].has_width:
            return KernelChoice(kernel, scaling, math.inf)
        if self._sigmas is not None:
            return KernelChoice(kernel, scaling, self._sigmas[step])
        width = _STARTS[kernel][0] * _WIDTH_STEP**step
        return KernelChoice(kernel, scaling, self._distance(scaling) * width)

    def trial(self, point: _Point) -> Trial:
        key = self.choice(point), point.penalty_step
        if key not in self._trials:
            penalty = _STARTS[point.kernel][1] * _PENALTY_STEP**point.penalty_step
            self._trials[key] = self._search.trial(self._ridge(key[0]), penalty)
        return self._trials[key]

    def _ridge(self, choice: KernelChoice) -> Ridge:
        layer, (rows, validation) = self._layer, self._search.sample
        is_linear = not KERNELS[choice.kernel].has_width
        if is_linear and layer.is_table and len(validation.clusters) > 8 * layer.rows.shape[1]:
            return PrimalRidge(layer.linear_features(choice, rows), validation)
        return ExactRidge(layer.matrix(choice, rows, keep=True), validation)

    def loss(self, point: _Point) -> float:
        # Ranks bend what is straight, so they must win by more than chance.
        return self.trial(point).loss * (1 + _FLAT * (point.scaling == "ranks"))

    def start(self, kernel: str, scalings: Sequence[str]) -> _Point:
        steps = range(len(self._sigmas or [0]))
        return min((_Point(kernel, one, step) for one in scalings for step in steps), key=self.loss)

    def leap(self, start: _Point) -> _Point:
        """Where the start explains little, try far narrower and far wider kernels."""
        if self._sigmas is not None or self.loss(start) < self._search.sample[1].baseline.loss / 2:
            return start
        return min((start, *(_Point(*start[:2], *steps) for steps in _LEAPS)), key=self.loss)

    def descend(self, start: _Point) -> _Point:
        widths = _WIDTH_STEPS if self._sigmas is None else range(len(self._sigmas))
        at = partial(_Point, start.kernel, start.scaling)

        def loss(width: int, penalty: int) -> float:
            on_grid = width in widths and penalty in _PENALTY_STEPS
            return self.loss(at(width, penalty)) if on_grid else math.inf

        steps = _descend(loss, start[2:], [_LESS_PENALTY, _NARROWER])
        if steps[1] < 0 and loss(*steps) < (1 - _FLAT) * loss(steps[0], 0):
            steps = _descend(loss, steps, [_SMOOTHER, _LESS_PENALTY])
        return at(*steps)


def _descend(loss: Callable[..., float], start: _Steps, moves: Sequence[_Steps]) -> _Steps:
    """Walk a grid by one move after another, or by its opposite, for as long as steps pay."""
    point, before = start, math.inf
    while loss(*point) < (1 - 2 * _FLAT) * before:
        before = loss(*point)
        for move in moves:
            sign = 1
            while sign:
                step = tuple(place + sign * way for place, way in zip(point, move, strict=True))
                change = loss(*step) / (loss(*point) + 1e-300) - 1
                point = step if change < 0 else point
                if not change <= -_FLAT:  # Turn round once, and only from a clear rise.
                    sign = -int(sign == 1 and change > _FLAT / 2)
    return point
