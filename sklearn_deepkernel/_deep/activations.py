"""The activations of deep features, each with the kernel E f(u(x)) f(u(x')) that it leads to."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels.kernels import exponential_decay
from .._utils import memory
from .._utils.products import inner
from .linalg import squared_norms


class Activation(NamedTuple):
    """A non-linearity f."""

    features: Callable[[Tensor, Tensor], Tensor]
    """Writes f(u) into its second argument, and returns that."""
    expectation: Callable[[Tensor, Tensor, Tensor], Tensor]
    """E f(u) f(u') - `constant`, for Gaussians of variances a and b and covariance c."""
    constant: float
    """It is left out so that a wide kernel keeps its digits. Centring would remove it anyway."""
    columns_per_unit: int
    stable_preactivation_rms: float
    """A root mean square of u at which level after level keeps near rows near."""
    fitted_rms: float
    fitted_mean: float
    """A fitted unit needs curvature, which an odd function lacks at zero."""

    def __call__(self, u: Tensor) -> Tensor:
        """Return f(u)."""
        shape = len(u), u.shape[1] * self.columns_per_unit
        return self.features(u, memory.empty(shape, u.dtype, u.device))

    def kernel(self, A: Tensor, B: Tensor) -> Tensor:
        """k(x, x') = E f(u(x)) f(u(x')) for u ~ GP(0, C) and C = A Bᵀ, less `constant`."""
        return self.expectation(squared_norms(A)[:, None], squared_norms(B), inner(A, B))

    def n_units(self, n_columns: int) -> int:
        return math.ceil(n_columns / self.columns_per_unit)

    def sampled_rms(self, depth: int) -> float:
        """Return the root mean square of u above the first level: the levels share one doubling."""
        return self.stable_preactivation_rms * 2 ** (1 / (depth - 1))


def _cosines_and_sines(u: Tensor, out: Tensor) -> Tensor:
    n_cosines = u.shape[1]
    torch.cos(u, out=out[:, :n_cosines])
    torch.sin(u[:, : out.shape[1] - n_cosines], out=out[:, n_cosines:])
    return out


def _gaussian_kernel(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return exponential_decay(c.mul_(-2).add_(a).add_(b), 0.5, out=c, minus_one=True)


def _arc_cosine_kernel(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Cho and Saul's kernel of degree one, halved."""
    lengths = a.sqrt() * b.sqrt()
    cosine = c.div_(lengths).nan_to_num_(0).clamp_(-1, 1)
    sine = (1 - cosine.square()).sqrt_()
    return sine.addcmul_(math.pi - cosine.acos(), cosine).mul_(lengths).div_(2 * math.pi)


def _arcsine_kernel(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Williams's kernel."""
    return c.div_((0.5 + a).sqrt() * (0.5 + b).sqrt()).clamp_(-1, 1).asin_().mul_(2 / math.pi)


ACTIVATIONS = {
    "rbf": Activation(_cosines_and_sines, _gaussian_kernel, 1, 2, 0.5, 0.8, 0.0),
    "relu": Activation(
        lambda u, out: torch.clamp(u, min=0, out=out), _arc_cosine_kernel, 0, 1, 2.0, 4.0, 0.0
    ),
    "erf": Activation(lambda u, out: torch.erf(u, out=out), _arcsine_kernel, 0, 1, 1.0, 1.0, 1.0),
}
