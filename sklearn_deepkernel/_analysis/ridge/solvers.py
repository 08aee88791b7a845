"""Kernel ridge regression with an unpenalised intercept, and its exact held-out scores."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kpca.nystrom_basis import NystromBasis
from ..._utils import memory
from ..._utils.arrays import to_tensor
from ..._utils.products import inner, product
from ..validation import Validation

# Below this penalty, float32 factors would lose the third digit of a held-out score.
_FLOAT32_PENALTY = 2e-3
_BLOCK_COLUMNS = 192
# Below this many rows float64 costs little more than float32.
_FEW_ROWS = 512


class RidgeFit(NamedTuple):
    """The model of all rows, k(x, anchors) · coefficientsᵀ + intercept, and held-out scores."""

    coefficients: Tensor
    intercept: Tensor
    scores: Tensor
    """In the order of `Validation.tested`."""
    degrees_of_freedom: float
    """The trace of the hat matrix."""
    is_rough: bool = False
    """Whether it serves only to choose by."""


class Ridge(ABC):
    """Kernel ridge regression of one kernel on one task."""

    validation: Validation
    variance: float
    """The mean of the centred kernel's diagonal, which is the scale of a penalty."""

    @abstractmethod
    def fit(self, penalty: float) -> RidgeFit | None:
        """Solve at this penalty, or return None if it is lost in the kernel's rounding."""

    def estimate(self, penalty: float) -> RidgeFit | None:
        """Do the same, roughly if that is quicker."""
        return self.fit(penalty)


class ExactRidge(Ridge):
    """Solves with the whole kernel matrix.

    With A = (K + λW⁻¹)⁻¹, let G = A - A11ᵀA / 1ᵀA1 and α = GY. The rows g, held out together,
    then have the residuals (G_gg)⁻¹ α_g.
    """

    def __init__(self, K: Tensor, validation: Validation) -> None:
        self._K, self.validation = K, validation
        self._Y, self._weights = _targets_and_weights(validation, K.device)
        self.variance = float(K.diagonal().double().mean() - K.mean(dim=1).double().mean())
        # All penalties share it, since fresh memory takes a third as long as a factorisation.
        self._workspace = memory.empty((K.numel(),), K.dtype, K.device)
        self._noise = 4 * len(K) ** 0.5 * torch.finfo(K.dtype).eps

    def estimate(self, penalty: float) -> RidgeFit | None:
        """Fit well enough to choose by: a large kernel in float32, if its pivots allow."""
        is_costly = self._dtype(penalty) == torch.float64 and len(self._K) > _FEW_ROWS
        if is_costly and penalty > max(self._noise, 1e-5):
            with contextlib.suppress(torch.linalg.LinAlgError):
                return self._fit(penalty, torch.float32, rough=True)
        return self.fit(penalty)

    def fit(self, penalty: float) -> RidgeFit | None:
        if penalty < max(self._noise, 1e-10):
            return None
        try:
            return self._fit(penalty, self._dtype(penalty))
        except torch.linalg.LinAlgError:
            return None

    def _dtype(self, penalty: float) -> torch.dtype:
        is_small = penalty < _FLOAT32_PENALTY * float(self._weights.max())
        return torch.float64 if is_small else self._K.dtype

    def _fit(self, penalty: float, dtype: torch.dtype, *, rough: bool = False) -> RidgeFit:
        validation, K, Y = self.validation, self._K, self._Y.to(dtype)
        R, a, alpha, intercept = self._solve(slice(None), penalty, dtype, rough=rough)
        diagonal = torch.linalg.vector_norm(R, dim=1).square_()

        def leave_out(rows: Tensor) -> Tensor:
            G = diagonal[rows, None] if rows.shape[1] == 1 else product(R[rows], R[rows].mT)
            return _solve_blocks(G - a[rows, None] * a[rows][:, None] / a.sum(), alpha[rows])

        def refit(train: Tensor, test: Tensor) -> Tensor:
            _, _, alpha, intercept = self._solve(train, penalty, dtype)
            return inner(K[test[:, None], train].to(dtype), alpha.T, intercept)

        scores = _held_out_scores(validation, Y, leave_out, refit, len(K))
        degrees = len(K) - penalty * float((diagonal / self._weights).sum())
        # Where no row is nearly a combination of the others, float32 serves a float32 kernel fully.
        rough = rough and (K.dtype != dtype or bool(diagonal.max() > 1 / _FLOAT32_PENALTY))
        coefficients = alpha.T.to(K.dtype).contiguous()
        return RidgeFit(coefficients, intercept.to(K.dtype), scores.to(K.dtype), degrees, rough)

    def _solve(
        self, rows: slice | Tensor, penalty: float, dtype: torch.dtype, *, rough: bool = False
    ) -> tuple[Tensor, ...]:
        """Return a root R of A = RRᵀ, then A1, α and the intercept."""
        K, Y = self._K[rows][:, rows], self._Y[rows].to(dtype)
        if dtype.itemsize > self._workspace.itemsize:
            self._workspace = memory.empty(self._workspace.shape, dtype, K.device)
        matrix = self._workspace.view(dtype)[: K.numel()].view_as(K).copy_(K)
        matrix.diagonal().add_(penalty / self._weights[rows])
        R = _inverse_root_(matrix, smallest_pivot=rough * _FLOAT32_PENALTY / 2)
        solved = inner(R, product(torch.cat([Y, Y.new_ones(len(Y), 1)], dim=1).T, R))
        a = solved[:, -1]
        intercept = solved[:, :-1].sum(dim=0) / a.sum()
        return R, a, solved[:, :-1] - a.outer(intercept), intercept


def _inverse_root_(matrix: Tensor, smallest_pivot: float = 0.0) -> Tensor:
    """Overwrite a positive definite A with the upper triangular R whose RRᵀ is its inverse.

    The column operations that turn A into its Cholesky factor L turn the identity into R = L⁻ᵀ.
    The two share the matrix, and go by blocks, so that nearly all the arithmetic is products. That
    is faster than torch's `cholesky` and `cholesky_inverse` together.
    """
    blocks = list(memory.blocks(len(matrix.tril_()), max(_BLOCK_COLUMNS, len(matrix) // 1024 * 64)))
    for i, block in enumerate(blocks):
        factor = torch.linalg.cholesky(matrix[block, block])
        if smallest_pivot and factor.diagonal().min() ** 2 < smallest_pivot:
            raise torch.linalg.LinAlgError("A pivot is too small for this precision.")
        identity = torch.eye(len(factor), dtype=matrix.dtype, device=matrix.device)
        matrix[block, block] = identity
        inverse = torch.linalg.solve_triangular(factor, identity, upper=False)
        panel = inner(matrix[:, block], inverse)
        done, rest = slice(block.stop), slice(block.stop, None)
        matrix[done, block], matrix[rest, block] = panel[done], 0
        matrix[done, rest].sub_(inner(panel[done], panel[rest]))
        for later in blocks[i + 1 :]:
            matrix[later.start :, later].sub_(inner(panel[later.start :], panel[later]))
    return matrix


class NystromRidge(Ridge):
    """Solves with Nyström's features, in time linear in the rows.

    On orthonormal components U with eigenvalues s, the hat matrix is H = U diag(s / (s + λ)) UᵀW.
    The rows g, held out together, have (I - H_gg)⁻¹ times their ordinary residuals.
    """

    def __init__(self, basis: NystromBasis, validation: Validation) -> None:
        self.basis, self.validation = basis, validation
        Y, weights = _targets_and_weights(validation, basis.values.device)
        self._Y, self._weights = Y.to(basis.vectors.dtype), weights.to(basis.vectors.dtype)
        self._loadings = self._moments(torch.arange(len(Y)), gram=False)[0]
        self.variance = basis.variance

    def fit(self, penalty: float) -> RidgeFit | None:
        basis, Y, weights = self.basis, self._Y, self._weights
        if penalty < basis.noise:
            return None
        shrinkage = torch.cat([Y.new_zeros(1), penalty / basis.values])  # None for the intercept.
        beta = self._loadings / (1 + shrinkage[:, None])

        def leave_out(rows: Tensor) -> Tensor:
            if rows.shape[1] > len(beta):  # To refit is then the smaller system.
                return torch.stack([Y[part] - without(part, part) for part in rows])
            U = self._components(rows.flatten())
            residuals = Y[rows] - inner(U, beta.T.to(U)).unflatten(0, rows.shape)
            U = U.mul_((1 + shrinkage).rsqrt()).unflatten(0, rows.shape)
            H = U.square_().sum(2, keepdim=True) if rows.shape[1] == 1 else product(U, U.mT)
            identity = torch.eye(rows.shape[1], device=H.device)
            return _solve_blocks(identity - H * weights[rows][:, None], residuals)

        def without(excluded: Tensor, test: Tensor) -> Tensor:
            loadings, gram = self._moments(excluded, gram=True)
            beta = torch.linalg.solve((1 + shrinkage).diag() - gram, self._loadings - loadings)
            return torch.cat([inner(U, beta.T.to(U)) for _, U in self._blocks(test)])

        def refit(train: Tensor, test: Tensor) -> Tensor:
            return without((train.bincount(minlength=len(Y)) == 0).nonzero()[:, 0], test)

        scores = _held_out_scores(self.validation, Y, leave_out, refit, len(beta))
        degrees = float((1 + shrinkage).reciprocal().sum())
        coefficients, offset = basis.dual(beta[1:])
        intercept = beta[0] / len(Y) ** 0.5 + offset
        return RidgeFit(
            coefficients.to(Y.dtype).contiguous(), intercept.to(Y.dtype), scores, degrees
        )

    def _components(self, rows: Tensor) -> Tensor:
        """Return a copy of some rows of U, led by the constant component."""
        vectors = self.basis.vectors
        U = vectors[rows.to(vectors.device)].to(self._Y.device)
        return torch.nn.functional.pad(U, (1, 0), value=len(vectors) ** -0.5)

    def _blocks(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for part in rows.split(memory.cached_rows(4 * len(self.basis.values) + 4)):
            yield part, self._components(part)

    def _moments(self, rows: Tensor, *, gram: bool) -> tuple[Tensor, Tensor]:
        """Return UᵀWY over some rows, and UᵀWU if it is asked for."""
        size = len(self.basis.values) + 1
        sums = self._Y.new_zeros((size, self._Y.shape[1] + size * gram), dtype=torch.float64)
        for part, U in self._blocks(rows):
            right = torch.cat([self._Y[part], U[:, : size * gram]], dim=1)
            sums += product(U.T, right.mul_(self._weights[part, None]))
        return sums[:, : self._Y.shape[1]], sums[:, self._Y.shape[1] :]


class PrimalRidge(NystromRidge):
    """Solves for a linear kernel through its few features, which are their own Nyström features."""

    def __init__(self, features: Tensor, validation: Validation) -> None:
        identity = torch.eye(features.shape[1], dtype=features.dtype, device=features.device)
        weights = to_tensor(ridge_weights(validation), features.device)
        basis = NystromBasis(lambda rows: features[rows].clone(), identity, weights, center=True)
        super().__init__(basis, validation)

    def estimate(self, penalty: float) -> RidgeFit | None:
        """Fit only to choose by, since the coefficients are of no anchors."""
        fit = self.fit(penalty)
        return fit and fit._replace(is_rough=True)


def _targets_and_weights(validation: Validation, device: torch.device) -> tuple[Tensor, Tensor]:
    task = validation.task
    return task.ridge_targets().to(device), to_tensor(ridge_weights(validation), device)


def ridge_weights(validation: Validation) -> np.ndarray:
    """Return the rows' weights with a mean of one, so that a penalty means the same under any."""
    return validation.task.weights / validation.task.weights.mean()


def _solve_blocks(matrices: Tensor, right: Tensor) -> Tensor:
    return right / matrices if matrices.shape[1] == 1 else torch.linalg.solve(matrices, right)


def _held_out_scores(
    validation: Validation,
    Y: Tensor,
    leave_out: Callable[[Tensor], Tensor],
    refit: Callable[[Tensor, Tensor], Tensor],
    width: int,
) -> Tensor:
    """Hold out parts of one size at a time through `leave_out`, or else refit for each fold."""
    if validation.parts is None:
        folds = ((to_tensor(side, Y.device) for side in fold) for fold in validation.folds or ())
        return torch.cat([refit(*fold) for fold in folds])
    scores = Y.clone()
    for parts in validation.parts_by_size:
        n_parts = memory.cached_rows(4 * width * parts.shape[1])
        for rows in to_tensor(parts, Y.device).split(n_parts):
            scores[rows] -= leave_out(rows)
    return scores
