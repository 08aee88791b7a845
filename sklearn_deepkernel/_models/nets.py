"""Rows as a skorch net would feed them to its module."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import skorch.dataset
import torch
from skorch import NeuralNet
from skorch.utils import is_dataset
from torch import Tensor, nn
from torch.utils import data

from .._inputs.loaders import (
    check_fixed_order,
    has_placeholder_labels,
    keeps_order,
    with_own_generator,
)
from .._inputs.signatures import Signature
from .copies import replica
from .feeding import device_of, float_dtype
from .unwrapping import overrides, with_attributes, without_wrappers

_ADVICE = "Pass net.module_ as the network, with X as the module takes it."


class _Reached(BaseException):
    """Ends a net's own code when it calls the module, past any ``except Exception``."""


def fed_batches(net: NeuralNet, batches: Iterable[Any]) -> data.DataLoader:
    """Return a loader of (what the module gets, y), for batches from one of the net's iterators.

    The net's own ``evaluation_step`` and ``infer`` run on each, up to their call of the module.
    """
    if overrides(net, "infer", "evaluation_step"):
        return _loader(lambda: _intercepted(net, batches, labelled=True))
    return batches if isinstance(batches, data.DataLoader) else _loader(lambda: iter(batches))


def fed_rows(net: NeuralNet, module: nn.Module, X: Any, *, any_order: bool) -> data.DataLoader:
    """Return a loader of what the module would get from ``net.predict(X)``."""
    net = with_attributes(net, module_=module, device=device_of(module))
    batches = X if isinstance(X, data.DataLoader) else net.get_iterator(net.get_dataset(X))
    if not any_order:
        check_fixed_order(X)
        if not keeps_order(batches):
            raise ValueError(
                "This skorch net's iterator_valid shuffles or drops rows of X. Set "
                "iterator_valid__shuffle=False and iterator_valid__drop_last=False."
            )
    labelled = (is_dataset(X) or batches is X) and not has_placeholder_labels(X)
    return _loader(lambda: _intercepted(net, batches, labelled=labelled))


class _Repeatable(data.IterableDataset):
    def __init__(self, iterate: Callable[[], Iterator[Any]]) -> None:
        self._iterate = iterate

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()


def _loader(iterate: Callable[[], Iterator[Any]]) -> data.DataLoader:
    return data.DataLoader(_Repeatable(iterate), batch_size=None, collate_fn=lambda batch: batch)


def _intercepted(net: NeuralNet, batches: Iterable[Any], *, labelled: bool) -> Iterator[Any]:
    """Yield what the module gets for each batch. It runs on the first alone, to count its calls."""
    # skorch puts all its modules in eval mode, and those are the user's.
    modules = {n: replica(m) for n, m in vars(net).items() if isinstance(m, nn.Module)}
    net, module = with_attributes(net, **modules), without_wrappers(modules["module_"])
    calls: list[Any] = []
    checked = False

    def note(_: nn.Module, args: Any, kwargs: Any) -> Any:
        calls.append(_inputs(module, args, kwargs))
        if checked:
            raise _Reached
        dtype = float_dtype(module)
        return _copied(args, dtype), _copied(kwargs, dtype)

    module.register_forward_pre_hook(note, with_kwargs=True, prepend=True)
    for batch in with_own_generator(batches):
        calls.clear()
        with suppress(_Reached):
            net.evaluation_step(_copied(batch, None))
        if len(calls) != 1:
            raise ValueError(
                f"This skorch net's own infer calls its module {len(calls)} times for a batch, "
                f"so a row has no one value at a layer. {_ADVICE}"
            )
        checked = True
        yield calls[0], skorch.dataset.unpack_data(batch)[1] if labelled else None


def _inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a call's arguments as X: the only one, or all by name."""
    if len(args) == 1 and not kwargs:
        return args[0]
    named = dict(zip(Signature.of(module).names, args, strict=False)) | kwargs
    for name, value in named.items():
        if not (isinstance(value, Tensor) and value.ndim) and value is not None:
            raise ValueError(
                f"This skorch net's own infer gives its module {name!r}, which is not a tensor "
                "with a row for each sample. Make that an attribute of the module."
            )
    return named


def _copied(value: Any, dtype: torch.dtype | None) -> Any:
    """Copy nested tensors, since the net's code may overwrite them, and cast those of floats."""
    if isinstance(value, Tensor):
        return value.to(dtype if dtype and value.is_floating_point() else value.dtype, copy=True)
    if type(value) is dict:
        return {name: _copied(part, dtype) for name, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(part, dtype) for part in value)
    return value
