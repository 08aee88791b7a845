"""A fitted projection as plain arrays and numbers, and its use on new rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _cache
from .._kernels.distances import Points, Ruler, distance_matrix
from .._kernels.gaussian import Gaussian
from .._utils.arrays import to_numpy, to_tensor
from .decomposition import Decomposition
from .spectrum import Projection, Spectrum

# Multiply-adds below which projecting again is quicker than hashing.
_WORTH_REMEMBERING = 2**26


def as_state(
    decomposition: Decomposition, spectrum: Spectrum, scales: np.ndarray
) -> dict[str, Any]:
    """Return the state that gives a column for each scale: a unit component times that scale."""
    ruler, kernel, coefficients, offset = spectrum.projection
    anchors, key = decomposition.anchors(spectrum)
    return {
        "origin": to_numpy(ruler.origin),
        "unit": ruler.unit,
        "refine": ruler.refine,
        "gamma": kernel.gamma,
        "minus_one": kernel.minus_one,
        "anchors": to_numpy(anchors.coordinates),
        "squared_norms": to_numpy(anchors.squared_norms),
        "anchors_key": key,
        "coefficients": to_numpy(coefficients),
        "offset": to_numpy(offset),
        "scales": scales,
    }


def scaled(components: Tensor, scales: np.ndarray) -> np.ndarray:
    """Return one column for each scale. Those past the components are zero."""
    k = min(len(scales), components.shape[1])
    out = np.zeros((len(components), len(scales)), dtype=scales.dtype)
    np.multiply(to_numpy(components[:, :k]), scales[:k], out=out[:, :k], casting="same_kind")
    return out


def projector(state: dict[str, Any], cache: bool) -> Callable[[dict[str, Tensor]], np.ndarray]:
    """Return the function that gives the components of a block of one layer's activations."""

    def project(block: dict[str, Tensor]) -> np.ndarray:
        (rows,) = block.values()
        projection, anchors = _restore(state, rows.device)
        work = len(rows) * anchors.coordinates.numel()
        key = state["anchors_key"] if cache and work >= _WORTH_REMEMBERING else None
        components = (
            _remembered(projection, rows, anchors, key) if key else projection(rows, anchors)
        )
        return scaled(components, state["scales"])

    return project


def _restore(state: dict[str, Any], device: torch.device) -> tuple[Projection, Points]:
    origin, coefficients, offset, *anchors = (
        to_tensor(state[name], device)
        for name in ("origin", "coefficients", "offset", "anchors", "squared_norms")
    )
    ruler = Ruler(origin, state["unit"], state["refine"])
    kernel = Gaussian(state["gamma"], state["minus_one"])
    return Projection(ruler, kernel, coefficients, offset), Points(*anchors)


def _remembered(
    projection: Projection, rows: Tensor, anchors: Points, anchors_key: bytes
) -> Tensor:
    """Project rows that a search will ask for again, at another σ or d."""
    ruler, dtype = projection.ruler, projection.coefficients.dtype
    pair = _cache.fingerprint(anchors_key, ruler, rows, rows.device, dtype)

    def compute() -> Tensor:
        if not _cache.fits_each_fold(len(rows) * anchors.count * dtype.itemsize, rows.device):
            return projection(rows, anchors)
        distances = _cache.remember(
            pair, lambda: distance_matrix(ruler, ruler.place(rows), anchors, dtype)
        )
        return projection.of_distances(distances)

    return _cache.remember(_cache.fingerprint(pair, projection), compute)
