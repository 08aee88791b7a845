"""A fitted projection as plain arrays and numbers, and its use on new rows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._numerics.distances import Points, Ruler, distance_matrix
from .._numerics.gaussian import Gaussian
from .._numerics.spectrum import Projection, Spectrum
from .._support import store
from .._support.arrays import to_numpy, to_tensor
from .._support.output import Output
from .decomposition import Decomposition
from .reuse import is_small, remember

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


def transform(
    state: dict[str, Any], blocks: Iterable[tuple[Tensor, Any]], n_rows: int | None, *, cache: bool
) -> np.ndarray:
    """Return the components of all the blocks, of which `n_rows` is the total if it is known."""
    scales = state["scales"]
    output = Output(n_rows, len(scales), to_tensor(scales).dtype)
    for components, _ in project(state, blocks, cache=cache):
        output.next(len(components)).copy_(to_tensor(components))
    return output.array()


def project(
    state: dict[str, Any], blocks: Iterable[tuple[Tensor, Any]], *, cache: bool
) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield the components of each block of activations, with whatever came beside it."""
    restored = None
    for rows, labels in blocks:
        projection, anchors = restored = restored or _restore(state, rows.device)
        work = len(rows) * anchors.coordinates.numel()
        key = state["anchors_key"] if cache and work >= _WORTH_REMEMBERING else None
        with torch.autocast(rows.device.type, enabled=False):
            components = (
                _remembered(projection, rows, anchors, key) if key else projection(rows, anchors)
            )
        yield scaled(components, state["scales"]), labels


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
    pair = store.fingerprint(anchors_key, ruler, rows, rows.device, dtype)

    def compute() -> Tensor:
        if not is_small(len(rows) * anchors.count * dtype.itemsize, rows.device):
            return projection(rows, anchors)
        distances = remember(
            pair, lambda: distance_matrix(ruler, ruler.place(rows), anchors, dtype)
        )
        return projection.of_distances(distances)

    return remember(store.fingerprint(pair, projection), compute)
