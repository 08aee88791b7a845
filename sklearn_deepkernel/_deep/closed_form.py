"""The infinite-width limit of a deep network (Mitrovic et al., section 2).

A level's covariance C_l is an inner product of vectors with one entry for each landmark, and
k_{l+1} is the activation's kernel of those vectors.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .activations import Activation
from .linalg import affine, reciprocal, squared_norms
from .scaling import usable_sigma

# Smaller eigenvalues add nothing to C_l, and G⁻ᵗ would amplify float32's rounding along them.
_NEGLIGIBLE_EIGENVALUE = 1e-7


class DeepKernel(NamedTuple):
    """The levels of a deep kernel. Each list has an entry for every level below the last."""

    origin: Tensor
    sigma: Tensor
    landmarks: list[Tensor]
    """The landmarks' own vectors."""
    means: list[Tensor]
    roots: list[Tensor]
    """A row's vector at the next level is root · (k_l(x, Ξ) - mean)."""

    def similarities(self, rows: Tensor, activation: Activation) -> Tensor:
        """Return k_l(x, Ξ), up to a constant, for the level below the last."""
        if rows.is_sparse:
            scaled, shift = rows * (1 / self.sigma), self.origin / self.sigma
            k = _kernel_of_sparse_rows(scaled, shift, self.landmarks[0], activation)
        else:
            k = activation.kernel((rows - self.origin).div_(self.sigma), self.landmarks[0])
        for mean, root, landmarks in zip(self.means, self.roots, self.landmarks[1:], strict=False):
            k = activation.kernel(affine(k.sub_(mean), root), landmarks)
        return k

    def embed(self, rows: Tensor, activation: Activation) -> Tensor:
        """Return vectors whose inner products are the last level's covariance."""
        if not self.roots:
            return (rows - self.origin) / self.sigma
        return affine(self.similarities(rows, activation).sub_(self.means[-1]), self.roots[-1])


def _kernel_of_sparse_rows(
    rows: Tensor, shift: Tensor, landmarks: Tensor, activation: Activation
) -> Tensor:
    """Return the kernel of ``rows - shift``, which would be dense."""
    squares = affine(rows * rows, torch.ones_like(shift)[None])
    variances = (squares - 2 * affine(rows, shift[None]) + shift @ shift).clamp_(min=0)
    covariances = affine(rows, landmarks, -landmarks @ shift)
    return activation.expectation(variances, squared_norms(landmarks), covariances)


def build_deep_kernel(
    landmarks: Tensor, activation: Activation, depth: int, sigma: Tensor, tempering: float
) -> DeepKernel:
    """Work out each level on the landmarks, in float64."""
    sigma = usable_sigma(sigma, landmarks)
    deviations, origin = _centred(landmarks)
    vectors = deviations.double() / sigma
    kernel = DeepKernel(origin.double(), sigma, [], [], [])
    for _ in range(depth - 1):
        deviations, mean = _centred(activation.kernel(vectors, vectors))
        root = covariance_root(deviations - deviations.mean(1, keepdim=True), tempering)
        rms = squared_norms(deviations @ root.T).mean().sqrt()
        root *= activation.sampled_rms(depth) * reciprocal(rms) * (rms > 1e-20)
        kernel.landmarks.append(vectors)
        kernel.means.append(mean)
        kernel.roots.append(root)
        vectors = deviations @ root.T
    return kernel


def covariance_root(gram: Tensor, tempering: float) -> Tensor:
    """Return R such that C_l(x, x') = k_l(x, Ξ) G⁻ᵗ k_l(Ξ, x') / M is R k_l(Ξ, x) · R k_l(Ξ, x').

    G is the M landmarks' centred Gram matrix. With t = 0 this is the paper's mean over ξ of
    k_l(x, ξ) k_l(x', ξ).
    """
    if tempering == 0:
        root = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    else:
        values, vectors = torch.linalg.eigh(gram)
        kept = values > _NEGLIGIBLE_EIGENVALUE * values[-1].abs()
        root = vectors * torch.where(kept, values ** (-tempering / 2), 0) @ vectors.T
    return (root - root.mean(1, keepdim=True)) / math.sqrt(len(gram))


def resolve_tempering(tempering: float | str, depth: int) -> float:
    """Return t. "auto" keeps the spectrum's total power, (2 - t)^(depth - 1), below 1.5."""
    return 1 - 0.4 / max(depth - 1, 1) if isinstance(tempering, str) else float(tempering)


def _centred(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows less their mean, and the mean. Columns that vary by rounding give zeros."""
    deviations = rows - rows[0]
    deviations *= deviations.abs().amax(0) > 8 * torch.finfo(rows.dtype).eps * rows[0].abs()
    shift = deviations.mean(0)
    return deviations.sub_(shift), rows[0] + shift
