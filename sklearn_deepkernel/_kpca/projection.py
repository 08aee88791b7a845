"""A fitted projection as plain arrays and numbers, and its use on new rows."""

from typing import Any

import numpy as np
from torch import Tensor

from .. import _cache
from .._kernels.distances import Points, pairwise_matrix
from .._kernels.kernels import from_state, to_state
from .._kernels.rows import Rows, as_array, as_rows
from .._utils import memory
from .._utils.arrays import to_numpy, to_tensor
from .decomposition import Decomposition
from .spectrum import Projection, Spectrum

# Multiply-adds below which projecting again is quicker than hashing.
_WORTH_REMEMBERING = 2**26


def projection_state(
    decomposition: Decomposition, spectrum: Spectrum, scales: np.ndarray
) -> dict[str, Any]:
    """Return the state that gives a column for each scale: a unit component times that scale."""
    kernel, coefficients, offset = spectrum.projection
    anchors, key = decomposition.anchors(spectrum)
    return to_state(kernel, anchors) | {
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


def project(state: dict[str, Any], cache: bool, block: dict[str, Any]) -> np.ndarray:
    """Return the components of a block of one layer's activations."""
    (rows,) = map(as_rows, block.values())
    device = getattr(rows, "device", memory.CPU)
    kernel, anchors = from_state(state, device)
    coefficients, offset = (to_tensor(state[name], device) for name in ("coefficients", "offset"))
    work = len(rows) * anchors.coordinates.nbytes // 4
    if cache and state["anchors_key"] and work >= _WORTH_REMEMBERING:
        projection = Projection(kernel, coefficients, offset)
        components = _remembered(projection, rows, anchors, state["anchors_key"])
    else:
        components = kernel.expand(rows, anchors, coefficients).sub_(offset)
    return scaled(components, state["scales"])


def _remembered(projection: Projection, rows: Rows, anchors: Points, anchors_key: bytes) -> Tensor:
    """Project rows that a search will ask for again, at another σ or d."""
    kernel, coefficients, offset = projection
    content = rows if isinstance(rows, Tensor) else as_array(rows)
    dtype, device = offset.dtype, offset.device
    pair = _cache.subkey(anchors_key, kernel.name, kernel.scaler, content, device, dtype)

    def pairwise() -> Tensor:
        return pairwise_matrix(
            kernel.pairwise, kernel.scaler.center_and_scale(rows), anchors, dtype
        )

    def compute() -> Tensor:
        if _cache.fits_each_fold(len(rows) * len(anchors) * dtype.itemsize, device):
            return projection.of_pairwise(_cache.remember(pair, pairwise))
        return kernel.expand(rows, anchors, coefficients).sub_(offset)

    key = _cache.subkey(pair, kernel.gamma, kernel.minus_one, coefficients, offset)
    return _cache.remember(key, compute)
