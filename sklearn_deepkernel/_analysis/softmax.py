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
# The fewest rows from which a class's curvature is taken.
_NEAR_ROWS = 48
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
        objective = _Objective(Z, labels[:, None], weights[:, None], offsets, penalty)
        return Model(_minimise(objective, W), offsets)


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
        shrinkage = self.penalty * W
        value = (shrinkage * W).sum(dim=(1, 2)) / 2
        slopes = W.new_zeros(W.mT.shape)  # The product is twice as quick with the classes last.
        for rows in memory.blocks(self.Z.shape[2], max(256, _CACHED_SCORES // W[..., 0].numel())):
            Z, labels, weights = self.Z[..., rows], self.labels[..., rows], self.weights[..., rows]
            odds, own = self._odds(W, Z, labels)
            total = odds.sum(dim=1, keepdim=True)
            value += ((total.log() - own) * weights).sum(dim=(1, 2))
            slopes.baddbmm_(Z, odds.mul_(weights / total).scatter_add_(1, labels, -weights).mT)
        return _Point(W, value, shrinkage.add_(slopes.mT))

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
        n_near = min(n_rows, max(_NEAR_ROWS, 2 * n_rows // p.shape[1]))
        rows = _largest(curvature, n_near)
        near = curvature.gather(2, rows)
        rows = rows + n_rows * torch.arange(n_problems, device=p.device)[:, None, None]
        Z = torch.nn.functional.embedding(rows, self.Z.mT.reshape(-1, n_features).contiguous())
        Z *= near.clamp(min=0).sqrt_()[..., None]
        rest = (curvature.sum(dim=2) - near.sum(dim=2)).clamp_(min=0)
        # Damping by the gradient keeps steps short where the loss is still far from quadratic.
        # A class that is at rest gets some too, since its neighbours are about to move.
        slopes = torch.linalg.vector_norm(point.gradient, dim=2)
        caution = 0.05 * math.log(p.shape[1])  # Any one class can spoil the step of all.
        damping = rest + caution * (slopes + slopes.mean(dim=1, keepdim=True)) + 1e-4
        solve = _ridge_solver(Z, self.penalty + damping[..., None])

        def apply(gradient: Tensor) -> Tensor:
            step = solve(gradient.view_as(point.W)[:, :, None])[:, :, 0]
            # Moving all classes alike changes no probability.
            return (step - step.mean(dim=1, keepdim=True)).view_as(gradient)

        return apply


def _largest(values: Tensor, count: int) -> Tensor:
    """Return where the largest values are along the last axis, in no order."""
    if not values.is_cpu:
        return values.topk(count, sorted=False).indices
    n = values.shape[-1]
    if n >= 16 * count:  # They lie in the groups with the largest maxima, or past the last group.
        size = math.isqrt(n // count)
        n_groups = n // size
        maxima = values[..., : size * n_groups].unflatten(-1, (size, n_groups)).amax(dim=-2)
        members = _largest(maxima, count)[..., None, :] + n_groups * torch.arange(size)[:, None]
        last = torch.arange(size * n_groups, n).expand(*values.shape[:-1], -1)
        places = torch.cat([members.flatten(-2), last], dim=-1)
        return places.gather(-1, _largest(values.gather(-1, places), count))
    # NumPy's partition is vectorised, and three to five times as quick as topk.
    return torch.from_numpy(values.numpy().argpartition(-count)[..., -count:])


def _ridge_solver(Z: Tensor, ridge: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the map of row vectors by (ZᵀZ + diag(ridge))⁻¹, through the shorter side of Z."""
    if Z.shape[-2] >= Z.shape[-1]:
        root = _inverse_root(Z.mT @ Z, ridge)
        inverse = root.mT @ root
        return lambda rows: rows @ inverse
    ridge = ridge[..., None, :]  # Woodbury's identity.
    scaled = Z / ridge
    V = _inverse_root(scaled @ Z.mT, 1.0) @ scaled
    return lambda rows: rows / ridge - (rows @ V.mT) @ V


def _inverse_root(gram: Tensor, ridge: Tensor | float) -> Tensor:
    """Return L⁻¹, where LLᵀ is the Gram matrix with a ridge that outweighs its rounding."""
    gram.diagonal(dim1=-2, dim2=-1).mul_(1 + 1e-4).add_(ridge)
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)


def _minimise(objective: _Objective, W: Tensor) -> Tensor:
    """Run rounds of L-BFGS, each on the problems that have not converged."""
    active, point = torch.arange(len(W), device=W.device), objective.at(W.clone())
    length = torch.ones_like(point.value)
    for n_steps in _ROUNDS:
        point, length, done = _descend(objective, point, length, n_steps)
        W[active] = point.W
        left = (~done).nonzero()[:, 0]
        if len(left) == 0:
            return W
        if len(left) < len(active):
            active, length = active[left], length[left]
            objective = _Objective(*(field[left] for field in objective))
            point = _Point(*(field[left] for field in point))
    message = "A softmax fit did not converge, so a curve's error may be off. Lower C."
    warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return W


def _descend(
    objective: _Objective, point: _Point, length: Tensor, n_steps: int
) -> tuple[_Point, Tensor, Tensor]:
    """Take L-BFGS steps. Return where they end, their length, and which problems are done."""
    precondition, W = objective.preconditioner(point), point.W
    steps, changes = W.new_empty((2, len(W), n_steps, W[0].numel()))
    R = W.new_zeros((len(W), n_steps, n_steps))
    curvatures = R.diagonal(dim1=1, dim2=2)
    rounding = 4 * torch.finfo(W.dtype).eps * (point.value + objective.Z.shape[2] ** 0.5)
    negligible, done = rounding / 100, torch.zeros_like(length, dtype=torch.bool)
    S = Y = steps[:, :0]
    for i in range(n_steps):
        gradient = point.gradient.view(len(W), 1, -1)
        direction = _inverse_hessian_times(gradient, S, Y, R[:, :i, :i], precondition)
        promised = (direction * gradient).sum(dim=(1, 2))
        done |= promised <= negligible.add(point.value, alpha=_TOLERANCE[W.dtype])
        # An accelerator would have to be waited for, so it is asked only after the round.
        if done.is_cpu and done.all():
            break
        S, Y = steps.narrow(1, 0, i + 1), changes.narrow(1, 0, i + 1)
        step, change = steps.narrow(1, i, 1), changes.narrow(1, i, 1)
        torch.mul(direction, torch.where(done, 0, -length).view(-1, 1, 1), out=step)
        trial = objective.at(point.W + step.view_as(W))
        # The loss is convex, so a step that went too far still measures its curvature.
        torch.sub(trial.gradient.view_as(gradient), gradient, out=change)
        R[:, None, : i + 1, i] = change.bmm(S.mT)
        curvatures.masked_fill_(curvatures <= 0, 1e30)  # Switches off a pair that measured nothing.
        better = trial.value <= point.value + rounding
        length = torch.where(better, length * 3, length * 0.3).clamp_(max=1)
        if not (better.is_cpu and better.all()):
            trial = _Point(
                torch.where(better[:, None, None], trial.W, point.W),
                torch.where(better, trial.value, point.value),
                torch.where(better[:, None, None], trial.gradient, point.gradient),
            )
            done |= length < 1e-6  # Only rounding error is left to minimise.
        point = trial
    return point, length, done


def _inverse_hessian_times(
    gradient: Tensor, S: Tensor, Y: Tensor, R: Tensor, precondition: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply L-BFGS to a row vector, with each of its loops as a triangular solve.

    S has the steps, Y the changes of the gradient, and R the upper triangle of SYᵀ.
    """
    if S.shape[1] == 0:
        return precondition(gradient)
    alpha = torch.linalg.solve_triangular(R.mT, gradient.bmm(S.mT), upper=False, left=False)
    first = precondition(torch.baddbmm(gradient, alpha, Y, alpha=-1))
    excess = torch.baddbmm(R.diagonal(dim1=1, dim2=2)[:, None] * alpha, first, Y.mT, alpha=-1)
    return torch.baddbmm(first, torch.linalg.solve_triangular(R, excess, upper=True, left=False), S)
