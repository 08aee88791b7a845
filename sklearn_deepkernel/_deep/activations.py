"""The activations of deep features, each with the kernel E f(u(x)) f(u(x')) that it leads to."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.products import inner


class Activation(NamedTuple):
    """A non-linearity f."""

    features: Callable[[Tensor, Tensor], Tensor]
    """Writes f(u) into its second argument, and returns that."""
    kernel: Callable[[Tensor, Tensor], Tensor]
    """E f(w·a) f(w·b) for w ~ N(0, I), between the rows of two matrices."""
    columns_per_unit: int
    calm_gain: float
    """A root mean square of u at which level after level keeps near rows near."""
    fitted_gain: float
    fitted_shift: float
    """A fitted unit needs curvature, which an odd function lacks at zero."""

    def n_units(self, n_columns: int) -> int:
        return math.ceil(n_columns / self.columns_per_unit)

    def sampled_gain(self, depth: int) -> float:
        """Return the root mean square of u above the first level: the levels share one doubling."""
        return self.calm_gain * 2 ** (1 / (depth - 1))


def _cosines_and_sines(u: Tensor, out: Tensor) -> Tensor:
    n_cosines = u.shape[1]
    torch.cos(u, out=out[:, :n_cosines])
    torch.sin(u[:, : out.shape[1] - n_cosines], out=out[:, n_cosines:])
    return out


def _gaussian_kernel(A: Tensor, B: Tensor) -> Tensor:
    products = inner(A, B, B.square().sum(1) / -2)
    return products.sub_(A.square().sum(1, keepdim=True) / 2).clamp_(max=0).exp_()


def _arc_cosine_kernel(A: Tensor, B: Tensor) -> Tensor:
    """Cho and Saul's kernel of degree one, halved."""
    lengths = torch.outer(A.norm(dim=1), B.norm(dim=1))
    cosine = inner(A, B).div_(lengths).nan_to_num_(0).clamp_(-1, 1)
    sine = (1 - cosine.square()).sqrt_()
    return sine.addcmul_(math.pi - cosine.acos(), cosine).mul_(lengths).div_(2 * math.pi)


def _arcsine_kernel(A: Tensor, B: Tensor) -> Tensor:
    """Williams's kernel."""
    A, B = (M / (0.5 + M.square().sum(1, keepdim=True)).sqrt() for M in (A, B))
    return inner(A, B).clamp_(-1, 1).asin_().mul_(2 / math.pi)


ACTIVATIONS = {
    "rbf": Activation(_cosines_and_sines, _gaussian_kernel, 2, 0.5, 0.8, 0.0),
    "relu": Activation(
        lambda u, out: torch.clamp(u, min=0, out=out), _arc_cosine_kernel, 1, 2.0, 4.0, 0.0
    ),
    "erf": Activation(lambda u, out: torch.erf(u, out=out), _arcsine_kernel, 1, 1.0, 1.0, 1.0),
}
