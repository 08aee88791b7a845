"""Watching the values that enter and leave a network's modules during a forward pass."""

import collections
import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from .._inputs.tables import Batch
from .._models.feeding import Feeder
from .._models.outputs import entries, main_tensor


class Site(NamedTuple):
    """A place in a forward pass: one side of one call of a module."""

    module: str
    call: int = 0
    side: str = "output"
    entry: str = ""
    """A key or index into a dict or tuple; empty for its main tensor."""


INPUT, OUTPUT = Site("", side="input"), Site("")


class Value(NamedTuple):
    """A dense tensor. If it was packed or nested, `lengths` has the rows' numbers of tokens."""

    tensor: Tensor
    lengths: Tensor | None = None


class _Finished(BaseException):
    """Ends a forward pass early. A network's own ``except Exception`` must not catch it."""


def to_value(tensor: Tensor | PackedSequence, length: int) -> Value:
    """Make a tensor dense. Ragged ones come out batch first, padded to `length` at least."""
    if isinstance(tensor, PackedSequence):
        longest = max(length, len(tensor.batch_sizes))
        padded, lengths = pad_packed_sequence(tensor, batch_first=True, total_length=longest)
        return Value(padded, lengths.to(padded.device))
    if tensor.is_complex():
        return Value(torch.view_as_real(tensor.resolve_conj()))
    if not tensor.is_nested:
        tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
        return Value(tensor.dequantize() if tensor.is_quantized else tensor)
    rows = tensor.unbind()
    sizes = [len(row) for row in rows]
    padded = tensor.to_padded_tensor(0.0, (len(rows), max(length, *sizes), *rows[0].shape[1:]))
    return Value(padded, torch.tensor(sizes, device=padded.device))


def _token_count(inputs: Batch) -> int:
    return next((tensor.shape[1] for tensor in inputs.values() if tensor.ndim > 1), 0)


def _arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Return a call's arguments in the order of forward's signature, which puts the main first."""
    if not args and len(kwargs) > 1:
        declared = inspect.signature(module.forward).parameters
        kwargs = {name: kwargs[name] for name in (*declared, *kwargs) if name in kwargs}
    return (*args, *kwargs.values())


def _watch(
    feeder: Feeder, inputs: Batch, names: Collection[str], visit: Callable[[Site, Any], None]
) -> None:
    """Run the module, and show `visit` what enters and leaves the named modules."""
    counts: collections.Counter[str] = collections.Counter()
    running: dict[str, list[int]] = collections.defaultdict(list)

    def hook(name: str, module: nn.Module) -> list[Any]:
        def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            running[name].append(counts[name])
            counts[name] += 1
            visit(Site(name, running[name][-1], "input"), _arguments(module, args, kwargs))

        def leave(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            visit(Site(name, running[name].pop()), output)

        return [
            module.register_forward_pre_hook(enter, with_kwargs=True),
            module.register_forward_hook(leave),
        ]

    handles = []
    try:
        for name in filter(None, names):
            if not isinstance(module := feeder.modules[name], torch.jit.ScriptModule):
                handles += hook(name, module)
        visit(OUTPUT, feeder.call(inputs))
    except _Finished:
        pass
    finally:
        for handle in handles:
            handle.remove()


def capture(
    feeder: Feeder, inputs: Batch, sites: Collection[Site], keep: Callable[[Site, Value], Any]
) -> dict[Site, Any]:
    """Run the module as far as the last site, and return what `keep` makes of each value.

    `keep` is called at once, before a later layer can overwrite the value in place.
    """
    kept: dict[Site, Any] = {}
    length = _token_count(inputs)

    def visit(place: Site, value: Any) -> None:
        for site in sites:
            if site[:3] == place[:3]:
                tensor = main_tensor(entries(value).get(site.entry) if site.entry else value)
                if tensor is not None:
                    kept[site] = keep(site, to_value(tensor, length))
        if len(kept) == len(sites):
            raise _Finished

    if sites:
        _watch(feeder, inputs, {site.module for site in sites}, visit)
    return kept


class TensorInfo(NamedTuple):
    """What a trace notes about a value."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    ragged: bool
    origin: tuple[int, ...]
    """Equal for two values if one is a view of all of the other, and was not written to."""
    n_modules: int
    """How many different modules the pass has entered by then."""


@dataclasses.dataclass
class Trace:
    """One forward pass: its values in execution order, and which call made which."""

    seen: dict[Site, TensorInfo] = dataclasses.field(default_factory=dict)
    calls: dict[Site, list[Site]] = dataclasses.field(default_factory=lambda: {OUTPUT: []})
    error: Exception | None = None
    """Why the pass did not end. The layers before that can still be read."""


def trace(feeder: Feeder, inputs: Batch) -> Trace:
    """Run the module and note every value that passes between its modules."""
    result = Trace()
    stack = [OUTPUT]
    length = _token_count(inputs)
    serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
    counter, entered = itertools.count(), set[str]()

    def note(site: Site, value: Any) -> None:
        if (found := main_tensor(value)) is not None:
            tensor, lengths = to_value(found, length)
            try:
                storage = tensor.untyped_storage()
            except NotImplementedError:  # Inside vmap, a value does not show its rows.
                return
            serial = serials.setdefault(storage, next(counter))
            version = 0 if tensor.is_inference() else tensor._version
            origin = (serial, version, tensor.numel(), int(tensor.storage_offset()))
            layout = tuple(tensor.shape), tensor.stride()
            result.seen[site] = TensorInfo(
                *layout, tensor.dtype, lengths is not None, origin, len(entered)
            )

    def visit(site: Site, value: Any) -> None:
        entered.update(filter(None, [site.module]))
        note(site, value)
        if site.side == "input":
            call = Site(site.module, site.call)
            result.calls[stack[-1]].append(call)
            result.calls[call] = []
            stack.append(call)
        else:
            stack.pop()
            for key, part in entries(value).items():
                note(site._replace(entry=key), part)

    note(INPUT, tuple(inputs.values()))
    try:
        _watch(feeder, inputs, feeder.modules, visit)
    except Exception as error:
        result.error = error
    return result
