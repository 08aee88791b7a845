"""Copies of a module that are independent of the user's."""

import copy
import inspect
import io
import itertools
import operator
import pickle
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from .._utils import memory
from .speedups import speed_up
from .unwrapping import without_wrappers

_CONTAINERS = frozenset({dict, OrderedDict, list, tuple, set})
_COPYABLE = (types.NoneType, str, int, float, Tensor, nn.Module, types.MethodType)
_OPAQUE = (type, types.ModuleType, Tensor, torch.jit.ScriptModule)


def weights_of(module: nn.Module) -> list[Tensor]:
    """Return the parameters and buffers that hold values."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]


def eval_copy(module: nn.Module, device: torch.device | None = None) -> nn.Module:
    """Return a deep copy in eval mode, without gradients or wrappers such as torch.compile.

    With a `device`, the weights go straight there, and are not first copied where they are.
    """
    weights, copied = weights_of(module), dict[int, Any]()
    for place in {device or tensor.device for tensor in weights}:
        n_bytes = sum(t.numel() * t.itemsize for t in weights if place == (device or t.device))
        remedy = "Free some memory, or name another device."
        memory.require(n_bytes, f"The copy of the network on {place}", remedy, place)
    for tensor in weights:
        if device not in (None, tensor.device) and type(tensor) is nn.Parameter:
            copied[id(tensor)] = nn.Parameter(tensor.to(device, copy=True), tensor.requires_grad)
    try:
        duplicate = _copy(module, copied).eval()
    except (TypeError, RuntimeError) as error:
        raise TypeError(
            "The network is read through a copy, so that it stays as it is, but one of its "
            f"attributes or hooks cannot be copied: {error}"
        ) from error
    # eval() misses modules in plain lists, and those that an overridden train() leaves on.
    for part in copied.values():
        if isinstance(part, nn.Module):
            part.training = False
    return duplicate.to(device)  # This also gathers an RNN's weights, as cuDNN wants them.


def replica(module: nn.Module) -> nn.Module:
    """Return a copy that shares the parameters, and can be given hooks of its own."""
    return _copy(module, {id(parameter): parameter for parameter in module.parameters()})


class Replicas:
    """Lends each reading a replica, so that threads never see each other's hooks.

    Making one takes as long as reading a row, so it is lent again while neither it nor the module
    has changed. Whatever a forward pass assigns to a module is thus gone afterwards.
    """

    def __init__(self) -> None:
        self._idle: list[tuple[nn.Module, nn.Module, _Snapshot]] = []

    @contextmanager
    def borrow(self, module: nn.Module) -> Iterator[nn.Module]:
        """Yield a replica that shares all the module's weights."""
        try:
            original, twin, snapshot = self._idle.pop()
        except IndexError:
            original = None
        if original is not module or not snapshot.is_current():
            twin = _copy(module, {id(tensor): tensor for tensor in weights_of(module)})
            speed_up(twin)
            snapshot = _Snapshot([*module.modules(), *twin.modules()])
        yield twin
        self._idle.append((module, twin, snapshot))


class _Snapshot:
    """What some modules hold: their attributes, and the children, weights and hooks in those."""

    def __init__(self, parts: list[nn.Module]) -> None:
        # TorchScript keeps its weights out of sight, and a copy does not share them.
        self._complete = not any(isinstance(part, torch.jit.ScriptModule) for part in parts)
        self._dicts = [vars(part) for part in parts]
        self._dicts += [v for held in self._dicts for v in held.values() if isinstance(v, dict)]
        self._values = self._present()

    def _present(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, filter(None, self._dicts))))

    def is_current(self) -> bool:
        now = self._present()
        same = len(now) == len(self._values) and all(map(operator.is_, now, self._values))
        return same and self._complete


def sharing_equal_weights(module: nn.Module, original: Any) -> nn.Module:
    """Return a copy that holds the original's own tensors where they equal the module's.

    A pickle of both then has each weight once.
    """
    if not isinstance(original, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        return module
    ours = weights_of(module)
    pairs = itertools.zip_longest(ours, weights_of(original)[: len(ours)])
    return _copy(module, {id(a): b if _equal(a, b) else a for a, b in pairs})


def _equal(a: Tensor, b: Tensor | None) -> bool:
    if b is None or a.layout != torch.strided:
        return False
    traits = operator.attrgetter("__class__", "layout", "dtype", "device", "requires_grad")
    return traits(a) == traits(b) and torch.equal(a, b)


def _copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Copy the module, but for the objects in `memo`, which is filled as by deepcopy."""
    parts, functions = list(module.modules()), []
    for value in _attributes(parts):
        if type(value) in _CONTAINERS:
            if not value:
                memo[id(value)] = type(value)()  # Most are these, and deepcopy is slow at them.
        elif isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()  # deepcopy refuses these.
        elif isinstance(value, types.FunctionType):
            functions.append(value)
        elif not isinstance(value, _COPYABLE) and _cannot_be_copied(value):
            memo[id(value)] = value
    own = {*map(id, (*parts, *module.parameters(), *module.buffers()))} if functions else set()
    closures = [one for one in functions if not _is_compiled(one) and _refers_to(one, own)]
    memo |= {id(function): function for function in functions if function not in closures}
    duplicate = _copy_by_pickle(module, memo, closures) if closures else copy.deepcopy(module, memo)
    for part, twin in list(zip(parts, duplicate.modules(), strict=False)):
        for name, child in twin._modules.items():
            if child is not None and without_wrappers(child) is not child:
                twin._modules[name] = without_wrappers(child)
        if _is_compiled(forward := vars(part).get("forward", part)):
            twin.forward = copy.deepcopy(inspect.unwrap(forward, stop=inspect.ismethod), memo)
    return without_wrappers(duplicate)


def _attributes(parts: list[nn.Module]) -> Iterator[Any]:
    """Yield the modules' attributes and hooks, looking one level into containers."""
    for part in parts:
        for value in vars(part).values():
            yield value
            if type(value) in _CONTAINERS:
                yield from value.values() if isinstance(value, dict) else value


def _is_compiled(function: Any) -> Any:
    return hasattr(function, "_torchdynamo_orig_callable")


def _cannot_be_copied(value: Any) -> bool:
    """Tell a lock, an open file or a Python module, at which deepcopy would fail."""
    try:
        value.__reduce_ex__(4)
    except Exception:
        return not hasattr(value, "__deepcopy__")
    return False


class _Pickler(cloudpickle.Pickler):
    """Pickles functions with their closures, and sets some objects aside in `kept`."""

    def __init__(self, is_kept: Callable[[Any], bool]) -> None:
        self.file, self.kept, self._is_kept = io.BytesIO(), dict[int, Any](), is_kept
        super().__init__(self.file)

    def persistent_id(self, value: Any) -> int | None:
        if not (isinstance(value, _OPAQUE) or self._is_kept(value)):
            return None
        self.kept[id(value)] = value
        return id(value)


def _refers_to(function: types.FunctionType, own: set[int]) -> bool:
    """Tell a function such as ``lambda x: self.fc(x)``, which deepcopy would leave the user's."""
    pickler = _Pickler(lambda value: id(value) in own)
    for part in (*(function.__closure__ or ()), function):
        with suppress(Exception):  # One cell that cannot be pickled must not hide the others.
            pickler.dump(part)
    return not own.isdisjoint(pickler.kept)


def _copy_by_pickle(module: nn.Module, memo: dict[int, Any], closures: list[Any]) -> nn.Module:
    pickler = _Pickler(lambda value: id(value) in memo and type(value) is not tuple)
    try:
        pickler.dump(module)
    except (TypeError, pickle.PicklingError) as error:
        name = closures[0].__qualname__
        raise TypeError(f"{name} refers to the network's layers, and {error}.") from error

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            value = pickler.kept[key]
            return value if inspect.ismodule(value) else copy.deepcopy(value, memo)

    unpickler = Unpickler(io.BytesIO(pickler.file.getvalue()))
    duplicate = unpickler.load()
    memo.update({id(part): part for part in unpickler.memo.copy().values()})
    return duplicate
