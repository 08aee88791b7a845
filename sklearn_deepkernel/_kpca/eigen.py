"""Leading eigenpairs of a symmetric positive semi-definite matrix.

Vectors are rows throughout, so that a block of them is contiguous.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils import memory
from .._utils.products import inner, product, symmetric_matmul

TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-8}
"""Each eigenpair returned has |Ku - λu| below this share of λ, or is at the rounding error."""

# Small blocks need the fewest products in all. These are the smallest that multiply at full speed.
_SMALL_BLOCK = {torch.float32: 32, torch.float64: 12}
_MAX_PASSES = 2000


class Eigenpairs(NamedTuple):
    """Eigenvalues in falling order, unit eigenvectors, and the uncentred matrix times each."""

    values: Tensor
    vectors: Tensor
    images: Tensor


class Operator(NamedTuple):
    """A matrix that is known by its products."""

    multiply: Callable[[Tensor], Tensor]
    size: int
    like: Tensor
    """Has the dtype and device."""
    center: bool = False
    """Decompose it with centred rows and columns. It is the vectors that get centred."""
    noise: float = 0.0
    """The norm of the rounding errors in its entries."""
    is_stored: bool = True
    """If it is recomputed for each product, few products matter more than small ones."""


def prefers_dense(n: int, k: int) -> bool:
    """Tell whether decomposing the whole matrix is quicker than iterating."""
    return n <= 128 + _capacity(k, _full_block(k))


def workspace(n: int, k: int) -> int:
    """Return how many numbers the solver for this problem holds, besides the matrix."""
    return 4 * n * n if prefers_dense(n, k) else 3 * _capacity(k, _full_block(k)) * n


def matrix_eigenpairs(matrix: Tensor, k: int) -> Eigenpairs:
    """Decompose a matrix as it is, by whichever method is quicker."""
    if prefers_dense(len(matrix), k):
        return dense_eigenpairs(matrix, k, center=False)
    return krylov_eigenpairs(
        Operator(lambda block: symmetric_matmul(matrix, block), len(matrix), matrix), k
    )


def dense_eigenpairs(matrix: Tensor, k: int, *, center: bool) -> Eigenpairs:
    """Decompose the whole matrix, with its rows and columns centred if asked."""
    values, vectors = torch.linalg.eigh(_centred(_centred(matrix, center).T, center))
    vectors = _centred(vectors.T[-k:].flip(0), center)
    return Eigenpairs(values[-k:].flip(0), vectors, symmetric_matmul(matrix, vectors))


def krylov_eigenpairs(operator: Operator, k: int, guess: Tensor | None = None) -> Eigenpairs:
    """Iterate until the residuals are small. `guess` may hold vectors of a similar matrix."""
    size = _SMALL_BLOCK[operator.like.dtype]
    if operator.is_stored and size < _full_block(k):
        pairs = _block_lanczos(operator, k, size, guess)
        # A block finds no more copies of an eigenvalue than it has vectors, so there may be more.
        values, allowed = pairs.values, _allowed_residuals(pairs.values, operator)
        tied = (values[: 1 - size] - values[size - 1 :]) <= 4 * allowed[: 1 - size]
        if not (tied & (values > 2 * allowed)[: 1 - size]).any():
            return pairs
    return _block_lanczos(operator, k, _full_block(k), guess)


def _block_lanczos(operator: Operator, k: int, size: int, guess: Tensor | None) -> Eigenpairs:
    """Block Lanczos with full reorthogonalisation and thick restarts."""
    like, center, capacity = operator.like, operator.center, _capacity(k, size)
    generator = torch.Generator(like.device).manual_seed(0)

    def random(rows: int, columns: int = operator.size) -> Tensor:
        return (
            like.new_empty((rows, columns)).uniform_(-1, 1, generator=generator).div_(columns**0.5)
        )

    basis, images = memory.empty((2, capacity, operator.size), like.dtype, like.device)
    projected = like.new_zeros((capacity, capacity), dtype=torch.float64)
    # What randomness remains beside a guess finds the eigenvectors that it has no part of.
    remainder = (
        random(size) if guess is None else random(size, len(guess)) @ guess + random(size) / 10
    )
    used = next_check = 0
    for step in range(_MAX_PASSES):
        new, used = slice(used, used + size), used + size
        basis[new] = _extension(remainder, basis[: new.start], center)
        images[new] = operator.multiply(basis[new])
        image = _centred(images[new], center)
        projected[new, :used] = coefficients = inner(image, basis[:used])
        remainder = image - product(coefficients, basis[:used])

        full = used + size > capacity
        if full or (used >= 2 * k and step >= next_check):
            values, rotation = torch.linalg.eigh(projected[:used, :used])
            values, rotation = values.flip(0), rotation.T.flip(0).to(like.dtype)
            # Only the newest block's image leaves the basis, so it holds all the residuals.
            residuals = torch.linalg.vector_norm(product(rotation[:k, new], remainder), dim=1)
            allowed = _allowed_residuals(values[:k], operator)
            excess = float((residuals / allowed).nan_to_num_(0).max())
            # On a small matrix a check costs as much as a pass. A digit takes this many vectors.
            if operator.size < 32 * capacity:
                next_check = step + round(math.log10(max(excess, 1)) * max(14, k / 2.5) / size)
            if excess <= 1:
                vectors, products = (product(rotation[:k], part[:used]) for part in (basis, images))
                pairs = Eigenpairs(values[:k].to(like.dtype), vectors, products)
                if _residuals_converged(pairs, operator):
                    return pairs
        if full:
            kept = (k + capacity - size) // 2
            for part in (basis, images):
                part[:kept] = product(rotation[:kept], part[:used])
            projected[:kept, :kept], used = values[:kept].diag(), kept
        # Where the matrix has no new direction to give, noise at its rounding error supplies one.
        limits = torch.finfo(like.dtype)
        remainder += random(size).mul_(
            limits.eps * image.norm(dim=1, keepdim=True) + limits.tiny**0.5
        )
    raise RuntimeError(
        f"The {k} leading eigenvectors did not converge in {_MAX_PASSES} passes: the kernel's "
        "eigenvalues are nearly tied. Try a larger sigma."
    )


def _residuals_converged(pairs: Eigenpairs, operator: Operator) -> bool:
    """Check the residuals themselves, which have more rounding error than their estimates."""
    residuals = _centred(pairs.images, operator.center) - pairs.values[:, None] * pairs.vectors
    allowed = _allowed_residuals(pairs.values, operator, roundings=16)
    return bool((torch.linalg.vector_norm(residuals, dim=1) <= allowed).all())


def _allowed_residuals(values: Tensor, operator: Operator, roundings: int = 1) -> Tensor:
    limits, tolerance = torch.finfo(operator.like.dtype), TOLERANCE[operator.like.dtype]
    return tolerance * values.abs() + roundings * (limits.eps * values[0].abs() + operator.noise)


def _full_block(k: int) -> int:
    return -(-(k + 4 + k // 8) // 16) * 16


def _capacity(k: int, size: int) -> int:
    return max(3 * k, k + 96) + 2 * size


def _centred(vectors: Tensor, center: bool) -> Tensor:
    return vectors - vectors.mean(dim=1, keepdim=True) if center else vectors


def _extension(block: Tensor, basis: Tensor, center: bool) -> Tensor:
    """Return orthonormal vectors that extend the basis by the span of the block."""
    block = torch.linalg.qr(block.T).Q.T
    for _ in range(4):
        block = _centred(block, center)
        Q, R = torch.linalg.qr((block - product(inner(block, basis), basis)).T)
        block = Q.T
        # A vector that shrank much lay nearly within the basis, and rounding has left some of it.
        if R.diagonal().abs().min() > 0.5:
            break
    return block
