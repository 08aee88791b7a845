"""Leading eigenpairs of a symmetric positive semi-definite matrix.

Vectors are rows throughout, so that a block of them is contiguous.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _memory
from .products import inner, product

TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-9}
"""Each eigenpair returned has |Ku - λu| below this share of λ, or is at the rounding error."""

_BLOCKS_KEPT = 4
_MAX_PASSES = 1000


class Eigenpairs(NamedTuple):
    """Eigenvalues in falling order, unit eigenvectors, and the uncentred matrix times each."""

    values: Tensor
    vectors: Tensor
    images: Tensor


def block_size(k: int) -> int:
    """Return the vectors per block: more than k, so that no copy of a tied eigenvalue is missed."""
    return -(-(k + 4 + k // 8) // 16) * 16


def prefers_dense(n: int, k: int) -> bool:
    """Tell whether decomposing the whole matrix is quicker than iterating."""
    return n <= 256 + _BLOCKS_KEPT * block_size(k)


def workspace(n: int, k: int) -> int:
    """Return how many numbers the solver for this problem holds, besides the matrix."""
    return 4 * n * n if prefers_dense(n, k) else (2 * _BLOCKS_KEPT + 6) * block_size(k) * n


def dense_eigenpairs(matrix: Tensor, k: int, *, center: bool) -> Eigenpairs:
    """Decompose the whole matrix, with its rows and columns centred if asked."""
    values, vectors = torch.linalg.eigh(_centred(_centred(matrix, center).T, center))
    vectors = _centred(vectors.T[-k:].flip(0), center)
    return Eigenpairs(values[-k:].flip(0), vectors, inner(matrix, vectors).T)


def matrix_eigenpairs(matrix: Tensor, k: int) -> Eigenpairs:
    """Decompose a matrix as it is, by whichever method is quicker."""
    if prefers_dense(len(matrix), k):
        return dense_eigenpairs(matrix, k, center=False)
    start = starting_block(len(matrix), k, matrix)
    return krylov_eigenpairs(lambda block: inner(matrix, block).T, start, k, center=False)


def krylov_eigenpairs(
    multiply: Callable[[Tensor], Tensor],
    start: Tensor,
    k: int,
    *,
    center: bool,
    noise: float = 0.0,
) -> Eigenpairs:
    """Iterate by block Krylov steps with Rayleigh-Ritz, until the residuals are small.

    `multiply` applies the uncentred matrix to a block: it is the vectors that are centred.
    `start` comes from `starting_block`. A residual below `noise` is lost in the rounding of the
    matrix's entries, and so counts as small.
    """
    size, n = start.shape
    eps, tolerance = torch.finfo(start.dtype).eps, TOLERANCE[start.dtype]
    basis, images = _memory.empty((2, _BLOCKS_KEPT * size, n), start.dtype, start.device)
    projected = start.new_zeros((len(basis), len(basis)), dtype=torch.float64)
    block, used = _extension(start, basis[:0], center), 0
    for _ in range(_MAX_PASSES):
        new, used = slice(used, used + len(block)), used + len(block)
        basis[new], images[new] = block, multiply(block)
        projected[new, :used] = inner(_centred(images[new], center), basis[:used])

        values, rotation = torch.linalg.eigh(projected[:used, :used])
        values, rotation = values.flip(0), rotation.T.flip(0).to(start.dtype)
        ritz = Eigenpairs(
            values[:size].to(start.dtype),
            product(rotation[:size], basis[:used]),
            product(rotation[:size], images[:used]),
        )
        residuals = _centred(ritz.images, center).addcmul(
            ritz.values[:, None], ritz.vectors, value=-1
        )
        allowed = tolerance * ritz.values + eps * ritz.values[0] + noise
        unconverged = torch.linalg.vector_norm(residuals, dim=1) > allowed
        # The residuals span the next Krylov block, less the directions that are done. If they
        # lie within the basis they are rounding error, since in exact arithmetic they cannot.
        if not unconverged[:k].any() or not len(
            block := _extension(residuals[unconverged], basis[:used], center)
        ):
            return Eigenpairs(*(part[:k] for part in ritz))

        if used + len(block) > len(basis):
            kept = len(basis) // 2
            basis[:kept] = product(rotation[:kept], basis[:used])
            images[:kept] = product(rotation[:kept], images[:used])
            projected[:kept, :kept], used = values[:kept].diag(), kept
    raise RuntimeError(
        f"The {k} leading eigenvectors did not converge in {_MAX_PASSES} passes: the kernel's "
        "eigenvalues are nearly tied. Try a larger sigma."
    )


def starting_block(n: int, k: int, like: Tensor, guess: Tensor | None = None) -> Tensor:
    """Return fixed-seed random vectors, moved close to the unit rows of `guess` if it is given."""
    generator = torch.Generator(like.device).manual_seed(0)
    block = like.new_empty((block_size(k), n)).uniform_(-1, 1, generator=generator)
    if guess is not None:
        # What randomness remains finds the eigenvectors that the guess has no part of.
        block[: len(guess)].mul_(0.02 / n**0.5).add_(guess)
    return block


def _centred(vectors: Tensor, center: bool) -> Tensor:
    return vectors - vectors.mean(dim=1, keepdim=True) if center else vectors


def _extension(block: Tensor, basis: Tensor, center: bool) -> Tensor:
    """Return orthonormal vectors that extend the basis by what is new in the block."""
    block = _centred(_orthonormal(block, shortest=1e-6, relative=True), center)
    block -= product(inner(block, basis), basis)
    # What shrank much here lay within the basis, and its remainder is mostly rounding error.
    return _orthonormal(block, shortest=0.1, relative=False)


def _orthonormal(block: Tensor, *, shortest: float, relative: bool) -> Tensor:
    """Orthonormalise rows through their Gram matrix, dropping directions that are too short."""
    wide = block.double() if relative else block
    gram = inner(wide, wide).double()
    scale = gram.diagonal().rsqrt() if relative else gram.new_ones(len(gram))
    squared_lengths, directions = torch.linalg.eigh(gram * scale * scale[:, None])
    mixing = directions.T * scale * squared_lengths.rsqrt()[:, None]
    return product(mixing[squared_lengths > shortest**2].to(block.dtype), block)
