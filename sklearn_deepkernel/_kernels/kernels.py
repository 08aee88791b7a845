"""The kernels that every solver takes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from .._utils.arrays import to_numpy, to_tensor
from .._utils.products import inner
from .distances import DistanceScaler, Points, pairwise_matrix, pairwise_tiles
from .rows import Rows, SparseRows, as_array


@dataclass(frozen=True, eq=False)
class Kernel(ABC):
    """A kernel on the points of one scaler, with a diagonal of about one.

    It is computed in two steps, so that all widths share the costly first: `pairwise` gives
    distances or inner products, and calling the kernel on those gives its values.
    """

    name: ClassVar[str]
    has_width: ClassVar[bool] = True

    scaler: DistanceScaler
    gamma: float
    minus_one: bool = False
    """Give k - 1. Centring removes the difference, and a wide kernel keeps its digits."""

    @classmethod
    @abstractmethod
    def fit(
        cls, sample: Rows, sigmas: Sequence[float], scales: Tensor | None, *, center: bool = True
    ) -> list[Self]:
        """Return a kernel of each width, all on one scaler, for rows like the sample's."""

    @abstractmethod
    def pairwise(self, a: Points, b: Points, out: Tensor | None = None) -> Tensor:
        """Return what the kernel is a function of, between each of a and each of b."""

    @abstractmethod
    def __call__(self, pairwise: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the kernel's values."""

    @abstractmethod
    def trace(self, points: Points) -> float:
        """Return Σ k(x, x)."""

    @abstractmethod
    def unexplained(self, squared_distances: Tensor) -> Tensor:
        """Return how much of a point's variance is left by a landmark this far from it."""

    @abstractmethod
    def rounding_error(self, points: Points, dtype: torch.dtype) -> float:
        """Return the size of the error in an entry of the points' matrix."""

    @property
    def variance(self) -> float:
        """The factor between these values and the kernel's in the rows' own units."""
        return 1.0

    def for_centring(self, points: Points) -> Self:
        """Return the most accurate kernel that is equal to this one once both are centred."""
        return self

    def derive(self, other: "Kernel", entries: Tensor) -> bool:
        """Turn another width's entries into this one's in place, where that can be done."""
        return False

    def matrix(self, a: Points, b: Points, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
        """Return the kernel between each of a and each of b."""
        return pairwise_matrix(partial(self._tile, dtype), a, b, dtype, out)

    def tiles(
        self, a: Points, b: Points, dtype: torch.dtype
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield that matrix by tiles: only its lower triangle if a is b."""
        return pairwise_tiles(partial(self._tile, dtype), a, b)

    def _tile(self, dtype: torch.dtype, a: Points, b: Points, out: Tensor | None) -> Tensor:
        """Take both steps while the tile is in the processor's cache."""
        tile = self.pairwise(a, b).to(dtype)
        self(tile, out=tile)
        return tile if out is None else out.copy_(tile)

    def expand(self, rows: Rows, anchors: Points, coefficients: Tensor) -> Tensor:
        """Return k(rows, anchors) · coefficientsᵀ, without ever holding the kernel's matrix."""
        out = coefficients.new_zeros((len(rows), len(coefficients)))
        for i, j, tile in self.tiles(self.scaler.center_and_scale(rows), anchors, out.dtype):
            out[i] += inner(tile, coefficients[:, j])
        return out


class RBF(Kernel):
    """k(x, x') = exp(-|x - x'|² / 2σ²)."""

    name = "rbf"

    @classmethod
    def fit(
        cls, sample: Rows, sigmas: Sequence[float], scales: Tensor | None, *, center: bool = True
    ) -> list[Self]:
        scaler = DistanceScaler.fit(sample, scales).resolving(sample, min(sigmas))
        return [cls._of_width(scaler, min(scaler.unit / sigma, 1e18)) for sigma in sigmas]

    @classmethod
    def _of_width(cls, scaler: DistanceScaler, inverse_width: float) -> Self:
        return cls(scaler, inverse_width**2 / 2)

    def _of_squared(self, squared_distances: Tensor) -> Tensor:
        return squared_distances

    def pairwise(self, a: Points, b: Points, out: Tensor | None = None) -> Tensor:
        return self._of_squared(self.scaler.squared_distances(a, b, out))

    def __call__(self, pairwise: Tensor, out: Tensor | None = None) -> Tensor:
        return exponential_decay(pairwise, self.gamma, out, minus_one=self.minus_one)

    def trace(self, points: Points) -> float:
        return 0.0 if self.minus_one else float(len(points))

    def unexplained(self, squared_distances: Tensor) -> Tensor:
        exponents = self._of_squared(squared_distances.to(torch.float64, copy=True))
        return exponents.mul_(-2 * self.gamma).expm1_().abs_()

    def rounding_error(self, points: Points, dtype: torch.dtype) -> float:
        exponent, scaler = self._typical_exponent(points), self.scaler
        of_entries = torch.finfo(dtype).eps * (2 * exponent if self.minus_one else 1)
        return max(
            of_entries, 0 if scaler.refine else torch.finfo(scaler.origin.dtype).eps * exponent
        )

    def for_centring(self, points: Points) -> Self:
        return replace(self, minus_one=self._typical_exponent(points) < 0.02)

    def derive(self, other: Kernel, entries: Tensor) -> bool:
        if self.minus_one or self.gamma >= other.gamma:
            return False
        if entries.amin() <= 2 * _smallest(entries.dtype):  # They have lost the distances.
            return False
        for rows in entries.split(max(1, 2**19 // len(entries))):  # Each stays in the cache.
            rows.log2_().mul_(self.gamma / other.gamma).exp2_()
        return True

    def _typical_exponent(self, points: Points) -> float:
        return self.gamma * float(self._of_squared(points.squared_norms.mean()))


class Laplace(RBF):
    """k(x, x') = exp(-|x - x'| / σ), of the Euclidean distance."""

    name = "laplace"

    @classmethod
    def _of_width(cls, scaler: DistanceScaler, inverse_width: float) -> Self:
        # The root would turn the rounding of a squared distance of zero into a real distance.
        return cls(scaler._replace(refine=True), inverse_width)

    def _of_squared(self, squared_distances: Tensor) -> Tensor:
        return squared_distances.clamp_(min=0).sqrt_()


class Linear(Kernel):
    """k(x, x') = x·x', which has no width."""

    name = "linear"
    has_width = False

    @classmethod
    def fit(
        cls, sample: Rows, sigmas: Sequence[float], scales: Tensor | None, *, center: bool = True
    ) -> list[Self]:
        scaler = DistanceScaler.fit(sample, scales, center=center)
        diagonal = float(scaler.center_and_scale(sample).squared_norms.mean())
        return [cls(scaler, 1 / (diagonal or 1))] * len(sigmas)

    def pairwise(self, a: Points, b: Points, out: Tensor | None = None) -> Tensor:
        return a.inner(b) if out is None else out.copy_(a.inner(b))

    def __call__(self, pairwise: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mul(pairwise, self.gamma, out=out)

    def trace(self, points: Points) -> float:
        return self.gamma * float(points.squared_norms.double().sum())

    def unexplained(self, squared_distances: Tensor) -> Tensor:
        return squared_distances.double().clamp(0, torch.finfo(torch.float32).max)

    def rounding_error(self, points: Points, dtype: torch.dtype) -> float:
        return torch.finfo(dtype).eps * self.trace(points) / len(points)

    @property
    def variance(self) -> float:
        return self.scaler.unit * self.scaler.unit / self.gamma


KERNELS: dict[str, type[Kernel]] = {kernel.name: kernel for kernel in (RBF, Laplace, Linear)}


def exponential_decay(
    values: Tensor, rate: float, out: Tensor | None = None, *, minus_one: bool = False
) -> Tensor:
    """Return exp(-rate · values), or that less one, for values that are not negative."""
    lowest = math.log(_smallest(values.dtype))
    if minus_one:
        return torch.mul(values, -rate, out=out).clamp_(lowest, 0).expm1_()
    bits = math.log2(math.e)  # exp2 is twice as fast as exp.
    return torch.mul(values, -rate * bits, out=out).clamp_(lowest * bits, 0).exp2_()


def _smallest(dtype: torch.dtype) -> float:
    """Stopping at eps² keeps subnormal numbers, which multiply slowly, out of later products."""
    return torch.finfo(dtype).eps ** 2


def to_state(kernel: Kernel, anchors: Points) -> dict[str, Any]:
    """Return a kernel, and the points that new rows are measured against, as plain data."""
    scaler = kernel.scaler._asdict()
    return {
        **{key: to_numpy(v) if isinstance(v, Tensor) else v for key, v in scaler.items()},
        "kernel": kernel.name,
        "gamma": kernel.gamma,
        "minus_one": kernel.minus_one,
        "anchors": as_array(anchors.coordinates),
        "squared_norms": to_numpy(anchors.squared_norms),
    }


def from_state(state: dict[str, Any], device: torch.device) -> tuple[Kernel, Points]:
    """Undo `to_state`."""
    origin, norms, scales = (
        None if state[name] is None else to_tensor(state[name], device)
        for name in ("origin", "squared_norms", "column_scales")
    )
    assert origin is not None
    assert norms is not None
    scaler = DistanceScaler(origin, state["unit"], state["refine"], scales, state["sparse"])
    anchors = SparseRows(state["anchors"]) if scaler.sparse else to_tensor(state["anchors"], device)
    kernel = KERNELS[state["kernel"]](scaler, state["gamma"], state["minus_one"])
    return kernel, Points(anchors, norms)
