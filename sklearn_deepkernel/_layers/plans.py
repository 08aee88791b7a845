"""Deciding once, in fit, how each layer is read."""

import math
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from .._inputs.signatures import features_of
from .._inputs.sources import Source
from .._inputs.tables import ITEMS, Batch, concatenate, pick, row_size, shapes
from .._models.feeding import Casts, is_whole
from .._models.templates import DryRun
from .axes import Axes, find_axes
from .independence import IndependenceCheck
from .names import resolve
from .padding.detection import find_paddings
from .padding.lengths import LengthProbe
from .padding.masks import unplaced_masks
from .padding.positions import Padding, padded_length, real_positions
from .pooling import Pooling, choose_pooling
from .probe import ShapeProbe, without_words
from .stages import has_fixed_call_count, natural_stages
from .tracing import INPUT, OUTPUT, Site

# How far X is searched for signs of padding, and for rows of another shape.
_MOST_ROWS = 256
_MOST_BYTES = 2**23


class Layer(TypedDict):
    """Where a layer is, and how its tensor becomes rows."""

    site: tuple[str, int, str, str]
    row_axis: tuple[int, str]
    shape: tuple[int, ...]
    pooling: Pooling
    follows: tuple[int, str, int] | None
    hides: tuple[int, ...]
    """These two are as in `Axes`."""
    unplaced: dict[str, float]
    """Masks that may belong to it, with the one value that they must have everywhere."""
    n_calls: int
    """How many of the plan's `calls` the network has begun when it gets here."""


class Plan(TypedDict):
    """How to read some layers. It is plain data, because fitted estimators keep it."""

    casts: Casts
    layers: dict[str, Layer]
    paddings: list[Padding]
    tokens: str
    """Where each token is a row: whether answers are a "matrix" or "ragged". Else empty."""
    dtype: torch.dtype
    generators: list[str]
    """The global generators that the network draws from."""
    random: list[str]
    """The layers that change with those draws."""
    takes_one_row: bool
    sorts_rows: bool
    """Whether the network reorders a batch, so that each row must go through it alone."""
    varies: bool
    """Whether the rows of X differ in shape."""
    row_bytes: int
    """What one row takes at the network's widest point."""
    row_size: int
    """The number of values in that row of X."""
    calls: list[str]
    """The modules in the order in which they are first called."""


class Examples(NamedTuple):
    """The rows of X that a plan is made from."""

    sample: Batch
    """Two rows to try the network on."""
    rows: Batch
    """More rows, to find masks by."""
    other: Batch | None
    """Two rows of another shape, if there are any."""

    @classmethod
    def of(cls, source: Source) -> "Examples":
        """Look through the first tables of X."""
        sample = without_words(source.sample())
        row_bytes = sum(rows[0].nbytes for rows in sample.values())
        most = max(2, min(_MOST_ROWS, _MOST_BYTES // max(1, row_bytes)))
        first, *others = sample.values()
        # One array can show padding only if it holds ids, or sequences of vectors.
        may_be_padded = others or first.ndim == 3 or (first.ndim == 2 and is_whole(first))
        parts, other, n_rows = [sample], None, 0
        for table in source.examples():
            step = math.ceil(table.n_rows / most) if may_be_padded else table.n_rows
            part = without_words(table.take(slice(None, None, step)))
            if shapes(part) == shapes(sample):
                parts.append(part)
            elif other is None or row_size(part) > row_size(other):
                other = pick(part, [0, 0])
            if (n_rows := n_rows + table.n_rows) >= most:
                break
        if other is not None and all(torch.equal(*pair) for pair in sample.values()):
            # No two rows have one shape, and only different ones show whether rows are mixed.
            for name in features_of(sample):
                row, shape = sample[name][0], other[name].shape[1:]
                axes = [a for a, size in enumerate(shape[: row.ndim]) if size != row.shape[a]]
                sample = sample | {name: torch.stack([row, row.flip(axes)])}
        return cls(sample, concatenate(parts), other)


class Request(NamedTuple):
    """What the user asks for."""

    layers: list[str | int]
    pooling: Any
    dtype: torch.dtype | None
    tokens: str
    always_strip: bool


def input_tensor(inputs: Batch, entry: str = "") -> Tensor:
    """Return an entry of X, or the layer "input": X, or the features of a dict side by side."""
    features = [inputs[name] for name in ([entry] if entry else features_of(inputs) or inputs)]
    if len(features) == 1:
        return features[0]
    # Beside floats, torch would round long integers to float32.
    mixed = {tensor.is_floating_point() for tensor in features} == {True, False}
    flat = (tensor.reshape(len(tensor), -1) for tensor in features)
    return torch.cat([tensor.double() if mixed else tensor for tensor in flat], dim=1)


def find_sites(probe: ShapeProbe, layers: list[str | int]) -> dict[str, Site]:
    """Return the layers that are asked for, by name and in execution order."""
    sites = natural_stages(probe) if layers == ["auto"] else resolve(probe, layers)
    if ITEMS in probe.sample and "input" in sites:
        if layers != ["auto"]:
            raise ValueError("There is no layer 'input' where the batches of X are objects.")
        del sites["input"]
    if not sites:
        raise ValueError(
            "No stage of the network gives a tensor with one row for each sample. "
            "list_layers(network, X) shows what can be read."
        )
    return sites


def plan_layers(module: nn.Module, examples: Examples, request: Request) -> Plan:
    """Try a replica on a few rows, find the layers asked for, and settle their pooling."""
    probe = ShapeProbe(module, examples.sample)
    sites = find_sites(probe, request.layers)
    lengths = find_paddings(probe, examples.rows, always_strip=request.always_strip)
    if request.pooling == "flatten":  # Cropped images would have no one width.
        lengths = [one for one in lengths if one.padding["kind"] != "image"]
    inner = {name: site for name, site in sites.items() if site != INPUT}
    other = None if examples.other is None else probe.trace_of(examples.other)
    if request.layers == ["auto"]:
        traces = [other, *(trace for one in lengths for trace in one.traces.values())]
        inner = {
            name: site
            for name, site in inner.items()
            if has_fixed_call_count(site, probe.trace, traces)
            and not any(one.is_internal_padding(site) for one in lengths)
        }
    check = IndependenceCheck(
        probe, inner, _longest_and_shortest(examples.rows, lengths) or probe.sample
    )
    if request.tokens and not lengths:
        lengths = [LengthProbe(probe, no_padding(examples.sample))]
    paddings = [one.padding for one in lengths]
    unplaced = unplaced_masks(examples.rows, paddings)
    planned, dtypes = {}, [probe.trace.seen[site].dtype for site in inner.values()]
    if "input" in sites:
        inputs = probe.feeder.cast(examples.sample)
        shape, axes = tuple(input_tensor(inputs).shape[1:]), axes_of_input(examples, "", paddings)
        if axes == Axes() and probe.row_axis(INPUT) and probe.row_shape(INPUT) == shape:
            axes = find_axes(probe, INPUT, [], None)
        no_width = len(shape) == 1 if axes.follows else axes.varies
        if not (no_width and request.layers == ["auto"] and inner):
            planned["input"] = plan_layer("input", INPUT, shape, axes, request, unplaced)
            dtypes += [inputs[name].dtype for name in features_of(inputs)]
    for name, site in inner.items():
        shape, axes = probe.row_shape(site), find_axes(probe, site, lengths, other)
        if axes.follows and axes.follows[1] == "start" and axes.tokens is not None:
            length = padded_length(examples.sample, paddings[axes.follows[0]])
            shape = (*shape[: axes.tokens], length, *shape[axes.tokens + 1 :])
        planned[name] = plan_layer(name, site, shape, axes, request, unplaced)
        planned[name]["row_axis"] = (check.axes[name].axis, check.axes[name].merged)
        planned[name]["n_calls"] = probe.trace.seen[site].n_modules
    return Plan(
        casts=probe.feeder.casts,
        layers=token_layers(planned, paddings, examples, request) if request.tokens else planned,
        paddings=paddings,
        tokens=request.tokens,
        dtype=request.dtype or (torch.float64 if torch.float64 in dtypes else torch.float32),
        generators=probe.generators,
        random=check.random,
        takes_one_row=check.takes_one_row,
        sorts_rows=check.sorts_rows,
        varies=examples.other is not None,
        row_bytes=probe.largest_row_bytes(),
        row_size=row_size(examples.sample),
        calls=list(dict.fromkeys(call.module for call in probe.trace.calls if call.module)),
    )


def _longest_and_shortest(rows: Batch, lengths: list[LengthProbe]) -> Batch | None:
    """Return the longest row and the shortest, if there is padding."""
    counts = torch.as_tensor(sum(real_positions(rows, one.padding).sum(dim=1) for one in lengths))
    ends = [int(counts.argmax()), int(counts.argmin())]
    return pick(rows, ends) if ends[0] != ends[1] else None


def axes_of_input(examples: Examples, entry: str, paddings: list[Padding]) -> Axes:
    """Return the axes of an entry of X, or of the layer "input", as far as X itself shows them."""
    names = [entry] if entry else features_of(examples.sample)
    shape = input_tensor(examples.sample, entry).shape[1:]
    resized = input_tensor(examples.other or examples.sample, entry).shape[1:]
    changed = [axis for axis, size in enumerate(shape) if resized[axis : axis + 1] != (size,)]
    if len(names) != 1:
        return Axes(varies=bool(changed))
    own = [index for index, padding in enumerate(paddings) if names[0] in padding["inputs"]]
    if len(own) > 1:
        return Axes(hides=tuple(own), varies=True)
    if own:
        tokens = paddings[own[0]]["inputs"][names[0]] - 1
        return Axes(tokens=tokens, follows=(own[0], "start", 1), varies=bool(changed))
    return Axes(tokens=changed[0] if len(changed) == 1 else None, varies=bool(changed))


def plan_layer(
    name: str, site: Site, shape: Any, axes: Axes, request: Request, unplaced: dict[str, float]
) -> Layer:
    """Settle the pooling of a layer whose rows are on its first axis."""
    is_input = site[:3] == INPUT[:3]
    pooling = choose_pooling(request.pooling, name, tuple(shape), axes, is_input=is_input)
    needs_no_axes = callable(request.pooling) or request.pooling == "flatten"
    return Layer(
        site=site[:],
        row_axis=(0, ""),
        shape=tuple(shape),
        pooling=pooling,
        follows=axes.follows,
        hides=axes.hides,
        unplaced={} if needs_no_axes or axes.follows or len(shape) < 2 else unplaced,
        n_calls=0,
    )


def no_padding(sample: Batch) -> Padding:
    """Take the second axis of X for its tokens, where nothing says which is."""
    names = [name for name in features_of(sample) if sample[name].ndim in (2, 3)]
    if not names:
        raise ValueError("y has several labels a row, but X has no tokens. Pixels cannot be rows.")
    inputs = {name: 1 for name in names if sample[name].shape[1] == sample[names[0]].shape[1]}
    return Padding(name=names[0], kind="none", value=0, inputs=inputs, strip="none")


def token_layers(
    layers: dict[str, Layer], paddings: list[Padding], examples: Examples, request: Request
) -> dict[str, Layer]:
    """Keep the layers that have a vector for each token."""
    if len(paddings) > 1:
        names = " or ".join(repr(padding["name"]) for padding in paddings)
        raise ValueError(
            f"y has a label for each token, but those may be the tokens of {names}. Pass X with "
            "one mask."
        )
    length, kept = padded_length(examples.sample, paddings[0]), {}
    for name, layer in layers.items():
        follows, shape = layer["follows"], layer["shape"]
        if follows and len(shape) > 1 and shape[layer["pooling"]["tokens"] or 0] >= length:
            kept[name] = layer | {"pooling": layer["pooling"] | {"method": "tokens", "grid": None}}
        elif request.layers != ["auto"]:
            raise ValueError(f"y has a label for each token, but layer {name!r} has no such rows.")
    if not kept:
        raise ValueError(
            "y has a label for each token, but no default layer has a vector for each token. Name "
            "one in layers; list_layers(network, X) gives their shapes."
        )
    return kept


def dry_run(layers: list[str | int], untrained: nn.Module, sample: Batch) -> DryRun:
    """Try a template's module before it is trained."""
    probe = ShapeProbe(untrained, sample)
    probe.require_full_pass()
    find_sites(probe, layers)  # A misspelt layer is refused before the training.
    return DryRun(probe.feeder, probe.row_shape(OUTPUT) if probe.row_axis(OUTPUT) else None)
