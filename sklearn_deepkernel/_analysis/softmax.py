"""Penalised softmax regression of many problems at once (Montavon's equations 2 and 4).

The solver is L-BFGS, preconditioned by one Hessian block for each class. That takes about as
few steps as the full Hessian does, and its cost is linear in the classes.
"""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from .._utils import memory
from .._utils.products import products_are_rounded
from .linear_models import Model, Problems

# A fit ends when its next step promises less than this share of the objective.
_TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-9}
# Steps between renewals of the preconditioner. Curvature changes most at the start.
_ROUNDS = (5, 10, 15, 20, *[30] * 150)
_IMPOSSIBLE = -1e30
# Class scores to work on at once, so that the passes over them stay in the processor's cache.
_CACHED_SCORES = 2**19


class Softmax(NamedTuple):
    """The model of ``LogisticRegression(C=C)``."""

    n_outputs: int
    intercept: bool
    C: float

    def dtype_for(self, components: Tensor) -> torch.dtype:
        return torch.float64 if products_are_rounded(components) else components.dtype

    def fit(self, problems: Problems, start: Tensor | None) -> Model:
        Z, labels, weights = problems
        totals = weights.new_zeros((len(Z), self.n_outputs)).scatter_add_(1, labels, weights)
        present = totals > 0
        offsets = torch.zeros_like(totals).masked_fill_(~present, _IMPOSSIBLE)[..., None]
        # With two classes scikit-learn penalises one vector, where a softmax has half in each.
        strength = (1 + (present.sum(dim=1) == 2).to(Z.dtype)) / self.C
        penalty = strength[:, None, None].repeat(1, 1, Z.shape[1])
        W = Z.new_zeros((len(Z), self.n_outputs, Z.shape[1]))
        if self.intercept:
            penalty[..., 0] = 0
            W[..., 0] = torch.where(present, totals / totals.mean(dim=1, keepdim=True), 1).log()
        if start is not None:
            W[..., : start.shape[2]] = start
        return Model(
            _minimise(_Objective(Z, labels[:, None], weights[:, None], offsets, penalty), W),
            offsets,
        )


class _Point(NamedTuple):
    W: Tensor
    value: Tensor
    gradient: Tensor


class _Objective(NamedTuple):
    """Weighted cross-entropy plus ½ penalty W². Every field leads with the problems."""

    Z: Tensor
    labels: Tensor
    weights: Tensor
    offsets: Tensor
    penalty: Tensor

    def at(self, W: Tensor) -> _Point:
        gradient = self.penalty * W
        value = (gradient * W).sum(dim=(1, 2)) / 2
        for rows in memory.blocks(self.Z.shape[2], max(256, _CACHED_SCORES // W[..., 0].numel())):
            Z, labels, weights = self.Z[..., rows], self.labels[..., rows], self.weights[..., rows]
            odds, own = self._odds(W, Z, labels)
            total = odds.sum(dim=1, keepdim=True)
            value += ((total.log() - own) * weights).sum(dim=(1, 2))
            gradient.baddbmm_(odds.mul_(weights / total).scatter_add_(1, labels, -weights), Z.mT)
        return _Point(W, value, gradient)

    def _odds(self, W: Tensor, Z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's odds against the likeliest, and the log of the true class's."""
        bits = torch.baddbmm(self.offsets, W, Z, alpha=math.log2(math.e))  # exp2 is the quicker.
        bits -= bits.amax(dim=1, keepdim=True)
        own = bits.gather(1, labels).mul_(math.log(2))
        # The floor keeps subnormal numbers, which multiply slowly, out of later products.
        return bits.clamp_(min=-46).exp2_(), own

    def preconditioner(self, point: _Point) -> Callable[[Tensor], Tensor]:
        """Return a function that applies the inverse of each class's Hessian block."""
        n_problems, n_features, n_rows = self.Z.shape
        p, _ = self._odds(point.W, self.Z, self.labels)
        p /= p.sum(dim=1, keepdim=True)
        curvature = p.addcmul_(p, p, value=-1).mul_(self.weights)
        # A class's curvature lies in the few rows near its boundary. The rest count as a sphere.
        n_near = min(n_rows, max(n_features, 2 * n_rows // p.shape[1]))
        near, rows = curvature.topk(n_near, dim=2, sorted=False)
        rows += n_rows * torch.arange(n_problems, device=p.device)[:, None, None]
        Z = torch.nn.functional.embedding(rows, self.Z.mT.reshape(-1, n_features).contiguous())
        Z *= near.clamp(min=0).sqrt_()[..., None]
        blocks = Z.mT @ Z
        rest = (curvature.sum(dim=2) - near.sum(dim=2)).clamp_(min=0)
        # Damping by the gradient keeps steps short where the loss is still far from quadratic.
        damping = rest + 0.2 * torch.linalg.vector_norm(point.gradient, dim=2) + 1e-4
        diagonal = blocks.diagonal(dim1=2, dim2=3)
        diagonal.mul_(1 + 1e-4).add_(self.penalty + damping[..., None])
        identity = torch.eye(n_features, dtype=p.dtype, device=p.device)
        root = torch.linalg.solve_triangular(torch.linalg.cholesky(blocks), identity, upper=False)
        inverse = root.mT @ root

        def apply(gradient: Tensor) -> Tensor:
            step = (gradient.view_as(point.W)[:, :, None] @ inverse)[:, :, 0]
            # Moving all classes alike changes no probability.
            return (step - step.mean(dim=1, keepdim=True)).view_as(gradient)

        return apply


def _minimise(objective: _Objective, W: Tensor) -> Tensor:
    """Run rounds of L-BFGS, each on the problems that have not converged."""
    active, point = torch.arange(len(W), device=W.device), objective.at(W.clone())
    length = torch.ones_like(point.value)
    for n_steps in _ROUNDS:
        point, length, done = _descend(objective, point, length, n_steps)
        W[active] = point.W
        if done.all():
            return W
        if done.any():
            active, length = active[~done], length[~done]
            objective = _Objective(*(field[~done] for field in objective))
            point = _Point(*(field[~done] for field in point))
    message = "A softmax fit did not converge, so its error may be off. Lower C."
    warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return W


def _descend(
    objective: _Objective, point: _Point, length: Tensor, n_steps: int
) -> tuple[_Point, Tensor, Tensor]:
    """Take L-BFGS steps. Return where they end, their length, and which problems are done."""
    precondition, W = objective.preconditioner(point), point.W
    steps, changes = W.new_empty((2, len(W), n_steps, W[0].numel()))
    rounding = 4 * torch.finfo(W.dtype).eps * (point.value + objective.Z.shape[2] ** 0.5)
    done = torch.zeros_like(length, dtype=torch.bool)
    for i in range(n_steps):
        gradient = point.gradient.flatten(1)[..., None]
        direction = _inverse_hessian_times(gradient, steps[:, :i], changes[:, :i], precondition)
        promised = (direction.mT @ gradient).flatten()
        done |= promised <= _TOLERANCE[W.dtype] * point.value + rounding / 100
        if done.all():
            break
        step = direction.view_as(W) * (-length * ~done)[:, None, None]
        trial = objective.at(point.W + step)
        # The loss is convex, so a step that went too far still measures its curvature.
        steps[:, i], changes[:, i] = step.flatten(1), (trial.gradient - point.gradient).flatten(1)
        better = trial.value <= point.value + rounding
        length = torch.where(better, length * 3, length * 0.3).clamp_(max=1)
        if not (better | done).all():
            trial = _Point(
                torch.where(better[:, None, None], trial.W, point.W),
                torch.where(better, trial.value, point.value),
                torch.where(better[:, None, None], trial.gradient, point.gradient),
            )
            done |= length < 1e-6  # Only rounding error is left to minimise.
        point = trial
    return point, length, done


def _inverse_hessian_times(
    gradient: Tensor, S: Tensor, Y: Tensor, precondition: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply L-BFGS for steps S and gradient changes Y, with each loop as a triangular solve."""
    if S.shape[1] == 0:
        return precondition(gradient)
    R = S @ Y.mT
    curvatures = R.diagonal(dim1=1, dim2=2)
    curvatures.masked_fill_(curvatures <= 0, 1e30)  # Switches off a pair that measured nothing.
    alpha = torch.linalg.solve_triangular(R, S @ gradient, upper=True)
    first = precondition(torch.baddbmm(gradient, Y.mT, alpha, alpha=-1))
    excess = torch.baddbmm(curvatures[..., None] * alpha, Y, first, alpha=-1)
    return torch.baddbmm(first, S.mT, torch.linalg.solve_triangular(R.mT, excess, upper=False))
