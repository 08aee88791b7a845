"""Copies of a module that are independent of the user's."""

import contextlib
import copy
import inspect
import itertools
import operator
import types
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .unwrapping import bare

_CONTAINERS = frozenset({dict, OrderedDict, list, tuple, set})


def eval_copy(module: nn.Module) -> nn.Module:
    """Return a deep copy in eval mode, without gradients or wrappers such as torch.compile."""
    copied: dict[int, Any] = {}
    try:
        duplicate = _copy(module, copied).eval()
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            "The network is read through a copy, so that it stays as it is, but copy.deepcopy "
            f"fails on one of its attributes or hooks: {error}"
        ) from error
    # eval() misses modules in plain lists, and those that an overridden train() leaves on.
    for part in copied.values():
        if isinstance(part, nn.Module):
            part.training = False
    return duplicate


def replica(module: nn.Module) -> nn.Module:
    """Return a copy that shares the parameters, and can be given hooks of its own.

    Each reading runs on one, so threads never see each other's hooks, and whatever a forward
    pass stores in the module is gone afterwards.
    """
    return _copy(module, {id(parameter): parameter for parameter in module.parameters()})


def sharing_equal_weights(module: nn.Module, original: Any) -> nn.Module:
    """Return a copy that holds the original's own tensors where they equal the module's.

    A pickle of both then has each weight once.
    """
    if not isinstance(original, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        return module
    ours, theirs = ([*one.parameters(), *one.buffers()] for one in (module, original))
    pairs = itertools.zip_longest(ours, theirs[: len(ours)])
    return _copy(module, {id(a): b if _equal(a, b) else a for a, b in pairs})


def _equal(a: Tensor, b: Tensor | None) -> bool:
    if b is None or nn.parameter.is_lazy(b) or a.layout != torch.strided:
        return False
    traits = operator.attrgetter("__class__", "layout", "dtype", "device", "requires_grad")
    return traits(a) == traits(b) and torch.equal(a, b)


def _copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    parts = list(module.modules())
    own = {id(item) for item in (*parts, *module.parameters(), *module.buffers())}
    cells: list[tuple[types.CellType, Any]] = []
    compiled = []
    for value in _attributes(parts):
        if type(value) in _CONTAINERS:
            if not value:
                memo[id(value)] = type(value)()  # Most are these, and deepcopy is slow at them.
        elif isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()  # deepcopy refuses these.
        elif isinstance(value, types.FunctionType):
            if hasattr(value, "_torchdynamo_orig_callable"):
                compiled.append(value)
            else:
                memo[id(value)] = _reopened(value, own, cells)
        elif not isinstance(value, Tensor | nn.Module | types.MethodType):
            _share_if_uncopyable(value, own, memo)
    duplicate = copy.deepcopy(module, memo)
    for cell, content in cells:
        cell.cell_contents = copy.deepcopy(content, memo)
    for part in parts:
        twin = memo.get(id(part), part)
        if twin is part:
            continue  # Its parent copied it in a way of its own, as TorchScript does.
        for name, child in part._modules.items():
            if child is not None and bare(child) is not child:
                twin._modules[name] = bare(twin._modules[name])
        if (forward := vars(part).get("forward")) in compiled:
            twin.forward = copy.deepcopy(inspect.unwrap(forward, stop=inspect.ismethod), memo)
    return bare(duplicate)


def _attributes(parts: list[nn.Module]) -> Iterator[Any]:
    """Yield the modules' attributes and hooks, looking one level into containers."""
    for part in parts:
        for value in vars(part).values():
            yield value
            if type(value) in _CONTAINERS:
                yield from value.values() if isinstance(value, dict) else value


def _reopened(
    function: types.FunctionType, own: set[int], cells: list[tuple[types.CellType, Any]]
) -> types.FunctionType:
    """Give a function new cells where it closes over the network, as ``lambda x: self.fc(x)``.

    deepcopy shares functions, so the copy would go on calling the user's layers. The cells
    are noted in `cells`, to be filled once the layers have been copied.
    """
    closure = list(function.__closure__ or ())
    found = len(cells)
    for index, cell in enumerate(closure):
        with contextlib.suppress(ValueError):  # An empty cell.
            content = cell.cell_contents
            if id(getattr(content, "__self__", content)) in own:
                closure[index] = types.CellType()
                cells.append((closure[index], content))
    if len(cells) == found:
        return function
    reopened = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, tuple(closure)
    )
    reopened.__kwdefaults__ = function.__kwdefaults__
    vars(reopened).update(vars(function))
    return reopened


def _share_if_uncopyable(value: Any, own: set[int], memo: dict[int, Any]) -> None:
    """Share a lock, an open file or a Python module, at which deepcopy would fail."""
    if value is None or isinstance(value, str | int | float) or id(value) in own:
        return
    try:
        value.__reduce_ex__(4)
    except Exception:
        if not hasattr(value, "__deepcopy__"):
            memo[id(value)] = value
