"""The kernels that one layer can be given, and models on sums of such kernels."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.distances import Points, distance_quantiles, pairwise_matrix
from ..._kernels.kernels import KERNELS, Kernel, from_state, to_state
from ..._kernels.rows import (
    Rows,
    as_dense,
    as_rows,
    quantile_knots,
    sample_rows,
    standardizing_scales,
    with_ranks,
)
from ..._kpca.landmarks import Clusters, covering_clusters, landmark_matrix
from ..._kpca.nystrom_basis import NystromBasis
from ..._utils import memory
from ..._utils.arrays import to_numpy, to_tensor
from ..calibration import Link

_WIDEST_TABLE = 128


class KernelChoice(NamedTuple):
    """A kernel's name, the scaling of the columns, and its width in those units."""

    kernel: str
    scaling: str
    """"none", "standard", or "ranks" for standardised columns beside their standardised ranks."""
    sigma: float


class LayerKernels:
    """One layer's rows under any `KernelChoice`. What choices share is computed once."""

    def __init__(self, rows: Any, device: torch.device) -> None:
        self.rows = as_rows(rows)
        self.device = device if isinstance(self.rows, Tensor) else memory.CPU
        self._scalings: dict[str, tuple[Rows, Tensor | None, Tensor | None]] = {}
        self._pairwise: dict[Any, Tensor] = {}

    def scaled(self, scaling: str) -> tuple[Rows, Tensor | None, Tensor | None]:
        """Return the columns of a scaling, their scales, and the knots of any ranks."""
        if scaling not in self._scalings:
            rows, knots = self.rows, None
            if scaling == "ranks":
                knots = quantile_knots(sample_rows(rows, self.device))
                rows = with_ranks(rows, knots)
            scales = None if scaling == "none" else standardizing_scales(rows)
            self._scalings[scaling] = rows, scales, knots
        return self._scalings[scaling]

    def distance_quantile(self, scaling: str, quantile: float) -> float:
        rows, scales, _ = self.scaled(scaling)
        return distance_quantiles(rows, [quantile], self.device, scales)[0]

    def kernel(self, choice: KernelChoice, center: bool = True) -> Kernel:
        rows, scales, _ = self.scaled(choice.scaling)
        sample = sample_rows(rows, self.device)
        return KERNELS[choice.kernel].fit(sample, [choice.sigma], scales, center=center)[0]

    def matrix(self, choice: KernelChoice, subset: Tensor | slice, *, keep: bool = False) -> Tensor:
        """Return the kernel matrix of some rows. `keep` holds their distances until `forget`."""
        kernel = self.kernel(choice)
        rows, scaler = self.scaled(choice.scaling)[0][subset], kernel.scaler
        key = choice.kernel, choice.scaling, len(rows), scaler.origin.dtype, scaler.unit
        if key not in self._pairwise:
            points = scaler.center_and_scale(rows)
            if not keep:
                return kernel.matrix(points, points, rows.dtype)
            self._pairwise[key] = pairwise_matrix(kernel.pairwise, points, points, rows.dtype)
        pairwise = self._pairwise[key]
        return kernel(pairwise, out=memory.empty(pairwise.shape, pairwise.dtype, pairwise.device))

    def linear_features(self, choice: KernelChoice, subset: Tensor | slice) -> Tensor:
        """Return the features whose inner products are a linear kernel's matrix, in float64."""
        kernel = self.kernel(choice)
        points = kernel.scaler.center_and_scale(self.scaled(choice.scaling)[0][subset])
        return as_dense(points.coordinates).double() * kernel.gamma**0.5

    @property
    def is_table(self) -> bool:
        """Whether the columns are few, and so may each be of its own kind."""
        return isinstance(self.rows, Tensor) and self.rows.shape[1] <= _WIDEST_TABLE

    def forget(self) -> None:
        self._pairwise.clear()


class Term(NamedTuple):
    """One layer's share of a sum of kernels."""

    layer: LayerKernels
    choice: KernelChoice
    weight: float = 1.0

    @property
    def rows(self) -> Rows:
        return self.layer.scaled(self.choice.scaling)[0]

    def anchored(self, clusters: Clusters | None, center: bool = True) -> tuple[Kernel, Points]:
        """Return the kernel, and what new rows are measured against: all rows, or landmarks."""
        kernel = self.layer.kernel(self.choice, center)
        if clusters is None:
            return kernel, kernel.scaler.center_and_scale(self.rows)
        return kernel, clusters.landmarks(self.rows, kernel)


def kernel_matrix(terms: Sequence[Term], subset: Tensor | slice = slice(None)) -> Tensor:
    """Return the sum of the terms' kernel matrices."""
    return added(term.layer.matrix(term.choice, subset).mul_(term.weight) for term in terms)


def added(matrices: Iterable[Tensor]) -> Tensor:
    """Add the others to the first, in its memory, dtype and device."""
    return reduce(lambda total, matrix: total.add_(matrix.to(total)), matrices)


def nystrom_basis(
    terms: Sequence[Term], m: int, weights: np.ndarray, seed: int, center: bool = True
) -> tuple[NystromBasis, Clusters]:
    """Decompose the sum of the terms' kernels. A landmark is one cluster's mean in each layer."""
    first, dtype = terms[0], terms[0].rows.dtype
    device = first.layer.device
    memory.require(7 * 8 * m * m, f"A kernel on {m:,} landmarks", "Free some memory.", device)
    kernel = first.layer.kernel(first.choice, center)
    clusters = covering_clusters(first.rows, m, kernel, np.random.default_rng(seed))
    anchored = [(term, *term.anchored(clusters, center)) for term in terms]

    def to_landmarks(block: slice) -> Tensor:
        return added(
            k.matrix(k.scaler.center_and_scale(term.rows[block]), anchors, dtype).mul_(term.weight)
            for term, k, anchors in anchored
        )

    W = sum(term.weight * landmark_matrix(k, points).to(device) for term, k, points in anchored)
    basis = NystromBasis(to_landmarks, torch.as_tensor(W), to_tensor(weights, device), center)
    return basis, clusters


def model_state(
    terms: dict[str, Term],
    clusters: Clusters | None,
    coefficients: Tensor,
    intercept: Tensor,
    link: Link,
) -> dict[str, Any]:
    """Return a fitted model as plain data."""
    layers = {}
    for name, term in terms.items():
        knots = term.layer.scaled(term.choice.scaling)[2]
        layers[name] = to_state(*term.anchored(clusters)) | {
            "weight": term.weight,
            "knots": None if knots is None else to_numpy(knots),
        }
    slope = link.slope.astype(float)
    return {
        "layers": layers,
        "coefficients": to_numpy(coefficients)[link.columns],
        "slope": slope,
        "offset": to_numpy(intercept)[link.columns] * slope + link.offset,
    }


def model_outputs(state: dict[str, Any], block: dict[str, Any]) -> np.ndarray:
    """Return a fitted model's logits or predictions, for a block of its layers' activations."""
    scores = 0.0
    for name, layer in state["layers"].items():
        rows = as_rows(block[name])
        device = getattr(rows, "device", memory.CPU)
        if layer["knots"] is not None:
            rows = with_ranks(rows, to_tensor(layer["knots"], device))
        kernel, anchors = from_state(layer, device)
        expanded = kernel.expand(rows, anchors, to_tensor(state["coefficients"], device))
        scores = scores + layer["weight"] * to_numpy(expanded)
    return scores * state["slope"] + state["offset"]
