"""Reading X where there is no network, and it is the representation already."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._inputs.signatures import features_of, is_feature
from .._inputs.sources import Source
from .._inputs.tables import Batch, Labels, Table, n_rows_of, row_size
from .._inputs.validation import Validated, all_finite
from .._utils import memory
from .._utils.arrays import to_tensor
from .axes import Axes
from .names import is_glob, match_glob
from .padding.masks import find_masks, unplaced_masks
from .plans import (
    Examples,
    Plan,
    Request,
    axes_of_input,
    input_tensor,
    no_padding,
    plan_layer,
    token_layers,
)
from .tracing import INPUT, Site


def matrix_sites(sample: Batch) -> dict[str, Site]:
    """Name the layers where there is no network: X, and each matrix of a dict."""
    entries = [name for name in features_of(sample) if name and sample[name].ndim > 1]
    return {"input": INPUT} | {name: INPUT._replace(entry=name) for name in entries}


def _find_matrices(sample: Batch, layers: list[str | int]) -> dict[str, Site]:
    known, sites = matrix_sites(sample), {}
    for asked in layers:
        if isinstance(asked, str) and asked in known:
            sites[asked] = known[asked]
        elif asked == "auto":
            sites |= known
        elif asked == "output":  # All of X, under a name that none of several entries has.
            sites["output" if "input" in sample and len(sample) > 1 else "input"] = INPUT
        elif is_glob(asked) and (found := match_glob(str(asked), known)):
            sites |= {name: known[name] for name in found}
        else:
            raise ValueError(
                f"There is no layer {asked!r}: with network=None, X is the representation, and "
                f"its layers are {', '.join(map(repr, known))}."
            )
    return sites


def plan_without_network(examples: Examples, request: Request, source: Source) -> Plan:
    """Plan to read X itself."""
    sample, sites = examples.sample, _find_matrices(examples.sample, request.layers)
    paddings = [found.padding for found in find_masks(examples.rows, ()) if found.is_sure]
    if request.tokens and not paddings:
        paddings = [no_padding(sample)]
    unplaced, planned = unplaced_masks(examples.rows, paddings), {}
    for name, site in sites.items():
        axes = axes_of_input(examples, site.entry, paddings)
        if axes.varies and axes.tokens is None and len(sites) > 1 and name == "input":
            continue
        shape = input_tensor(sample, site.entry).shape[1:]
        flat = request.pooling == "auto" and axes == Axes()
        own = request._replace(pooling="flatten") if flat else request
        planned[name] = plan_layer(name, site, shape, axes, own, unplaced)
    return Plan(
        casts={name: "float" if is_feature(name) else "keep" for name in sample},
        layers=token_layers(planned, paddings, examples, request) if request.tokens else planned,
        paddings=paddings,
        tokens=request.tokens,
        dtype=request.dtype or _dtype_of_rows(sample, source),
        generators=[],
        random=[],
        takes_one_row=True,
        sorts_rows=False,
        varies=False,
        row_bytes=8 * row_size(sample),
        row_size=row_size(sample),
        calls=[],
    )


def _dtype_of_rows(sample: Batch, source: Source) -> torch.dtype:
    """Keep float64, and whole numbers such as timestamps that float32 would round in any row."""
    for name in features_of(sample):
        dtype = sample[name].dtype
        if not dtype.is_floating_point and dtype.itemsize >= 4:
            column = source.columns[name] if isinstance(source, Table) else None
            if column is None or max(int(column.max()), -int(column.min())) > 2**24:
                return torch.float64
    double = any(sample[name].dtype == torch.float64 for name in features_of(sample))
    return torch.float64 if double else torch.float32


def unpooled_matrices(table: Table, plan: Plan, *, keep_sparse: bool) -> dict[str, Any]:
    """Return the layers that take no pooling and little memory, uncopied where they can be."""
    if table.columns.keys() != plan["casts"].keys():
        return {}
    found, dtype, features = {}, plan["dtype"], features_of(table.columns)
    for name, layer in plan["layers"].items():
        entries = [layer["site"][3]] if layer["site"][3] else features
        if len(entries) != 1 or layer["pooling"]["method"] != "flatten" or layer["follows"]:
            continue
        X = table.columns[entries[0]]
        if X.shape[1:] != layer["shape"]:
            continue
        if scipy.sparse.issparse(X):
            if keep_sparse and (isinstance(table, Validated) or np.isfinite(X.data).all()):
                found[name] = X.astype(np.float64 if dtype == torch.float64 else "f4", copy=False)
            continue
        contiguous = X.is_contiguous() if isinstance(X, Tensor) else X.flags.c_contiguous
        clean = contiguous and to_tensor(X[:1]).dtype == dtype
        if clean or memory.fits(len(plan["layers"]) * int(np.prod(X.shape)) * dtype.itemsize):
            matrix = to_tensor(X).to(dtype).contiguous().view(len(X), -1)
            # The reader names the fault of any other.
            checked = isinstance(table, Validated) and X.dtype.itemsize <= dtype.itemsize
            if checked or all_finite(matrix):
                found[name] = matrix
    return found


def matrix_blocks(
    matrices: dict[str, Any], labels: Labels, device: torch.device
) -> Iterator[tuple[dict[str, Any], Labels]]:
    """Yield consecutive rows of those layers on the device. Sparse ones come whole."""
    if not all(isinstance(rows, Tensor) for rows in matrices.values()):
        yield matrices, labels
        return
    size = memory.block_rows(sum(rows[0].nbytes for rows in matrices.values()))
    for part in memory.blocks(n_rows_of(matrices), size):
        block = {name: rows[part].to(device) for name, rows in matrices.items()}
        yield block, None if labels is None else labels[part]
