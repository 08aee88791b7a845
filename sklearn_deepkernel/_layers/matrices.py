"""Reading X where there is no network, and it is the representation already."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._inputs.signatures import features_of, is_feature
from .._inputs.tables import Batch, Table
from .._inputs.validation import Validated
from .._models.feeding import all_finite
from .._utils import memory
from .._utils.arrays import to_tensor
from .axes import Axes
from .names import is_glob, match_glob
from .padding.masks import find_masks, unplaced_masks
from .plans import (
    Plan,
    Request,
    Survey,
    axes_of_input,
    input_tensor,
    no_padding,
    plan_layer,
    row_size,
    token_layers,
)
from .tracing import INPUT, Site


def matrix_sites(sample: Batch) -> dict[str, Site]:
    """Name the layers where there is no network: X, and each matrix of a dict."""
    entries = [name for name in features_of(sample) if name and sample[name].ndim > 1]
    return {"input": INPUT} | {name: INPUT._replace(entry=name) for name in entries}


def plan_without_network(survey: Survey, request: Request, whole: Table | None) -> Plan:
    """Plan to read X itself. `whole` is all of it, if that is at hand."""
    sample, known = survey.sample, matrix_sites(survey.sample)
    sites: dict[str, Site] = {}
    for asked in request.layers:
        if asked not in known and asked in ("auto", "output"):
            sites |= (
                known if asked == "auto" else {"output" if "input" in sample else "input": INPUT}
            )
            continue
        found = match_glob(str(asked), known) if is_glob(asked) and asked not in known else [asked]
        if not found or found[0] not in known:
            raise ValueError(
                f"There is no layer {asked!r}: with network=None, X is the representation, and "
                f"its layers are {', '.join(map(repr, known))}."
            )
        sites |= {str(name): known[str(name)] for name in found}
    if list(sample) == ["input"] and "output" in sites:
        sites = {"input": INPUT}
    paddings = [found.padding for found in find_masks(survey.rows, ()) if found.is_sure]
    if request.tokens and not paddings:
        paddings = [no_padding(sample)]
    unplaced, planned = unplaced_masks(survey.rows, paddings), {}
    for name, site in sites.items():
        axes = axes_of_input(survey, site.entry, paddings)
        if axes.varies and axes.tokens is None and len(sites) > 1 and name == "input":
            continue
        shape = input_tensor(sample, site.entry).shape[1:]
        flat = request.pooling == "auto" and axes == Axes()
        own = request._replace(pooling="flatten") if flat else request
        planned[name] = plan_layer(name, site, shape, axes, own, unplaced)
    return Plan(
        casts={name: "float" if is_feature(name) else "keep" for name in sample},
        layers=token_layers(planned, paddings, survey, request) if request.tokens else planned,
        paddings=paddings,
        tokens=request.tokens,
        dtype=request.dtype or _dtype_of_rows(sample, whole),
        generators=[],
        random=[],
        takes_one_row=True,
        sorts_rows=False,
        varies=False,
        row_bytes=8 * row_size(sample),
        row_size=row_size(sample),
        calls=[],
    )


def _dtype_of_rows(sample: Batch, whole: Table | None) -> torch.dtype:
    """Keep float64, and whole numbers such as timestamps that float32 would round in any row."""
    for name in features_of(sample):
        dtype = sample[name].dtype
        if not dtype.is_floating_point and dtype.itemsize >= 4:
            column = None if whole is None else whole.columns[name]
            if column is None or max(int(column.max()), -int(column.min())) > 2**24:
                return torch.float64
    double = any(sample[name].dtype == torch.float64 for name in features_of(sample))
    return torch.float64 if double else torch.float32


def matrices_at_hand(table: Table, plan: Plan, *, keep_sparse: bool) -> dict[str, Any]:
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
        clean = contiguous and str(X.dtype).removeprefix("torch.") == str(dtype)[len("torch.") :]
        if clean or memory.fits(len(plan["layers"]) * int(np.prod(X.shape)) * dtype.itemsize):
            matrix = to_tensor(X).to(dtype).contiguous().view(len(X), -1)
            # The reader names the fault of any other.
            checked = isinstance(table, Validated) and X.dtype.itemsize <= dtype.itemsize
            if checked or all_finite(matrix):
                found[name] = matrix
    return found
