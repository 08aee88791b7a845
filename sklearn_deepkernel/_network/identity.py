"""A hash of everything that decides a module's forward pass, where that can be known."""

import copyreg
import dis
import functools
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._support.store import fingerprint
from .unwrapping import bare

# Their code is taken to be constant and to depend on its arguments alone. All other code is
# read, with the globals that it names, except the rest of the standard library (time, os, ...).
_LIBRARIES = frozenset(
    {"einops", "huggingface_hub", "kernels", "timm", "torch", "torchvision", "transformers"}
    | {"numpy", "scipy", "sklearn", "skorch"}
    | {"_abc", "_functools", "_operator", "abc", "argparse", "builtins", "collections"}
    | {"contextlib", "copy", "copyreg", "dataclasses", "enum", "functools", "itertools"}
    | {"logging", "math", "operator", "re", "types", "typing", "warnings"}
)
_IMPURE_BUILTINS = frozenset({"__import__", "eval", "exec", "globals", "input", "open"})
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
# Attributes of a module or class that play no part in a forward pass.
_IDLE = frozenset(
    {"_compiled_call_impl", "_abc_impl"}
    | {"__init__", "__dict__", "__weakref__", "__doc__", "__annotations__", "__slotnames__"}
    | {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__"}
)
_TORCHS_OWN = frozenset(vars(nn.Module()))
_MOST_PARTS = 1_000_000


class Identity(NamedTuple):
    """What something computes, and the classes and closures that it is bound to."""

    content: bytes
    bindings: tuple[int, ...]


class _OpaqueError(Exception):
    """Something has state that cannot be seen."""


def identify(value: Any) -> Identity | None:
    """Hash a module or callable with all that it can reach, or return None if that is opaque."""
    walk = _Walk()
    hooks = torch.nn.modules.module
    try:
        walk.visit([value, hooks._global_forward_pre_hooks, hooks._global_forward_hooks])
    except (_OpaqueError, RecursionError):
        return None
    return Identity(fingerprint(repr(walk.atoms), walk.arrays), tuple(walk.bindings))


class _Walk:
    """Flattens objects into atoms and arrays."""

    def __init__(self) -> None:
        self.atoms: list[Any] = []
        self.arrays: list[Tensor | np.ndarray | np.generic] = []
        self.bindings: list[int] = []
        # Holding the objects keeps their ids from being used again during the walk.
        self._seen: dict[int, tuple[int, Any]] = {}

    def visit(self, value: Any) -> None:
        if type(value) in _ATOMS:
            self.atoms.append(value)
        elif type(value) in (tuple, list):
            self._visit_all(type(value).__name__, value)
        elif id(value) in self._seen:
            self.atoms.append(("again", self._seen[id(value)][0]))
        else:
            self._seen[id(value)] = (len(self._seen), value)
            self._visit_all(type(value).__name__, self._parts(value))

    def _visit_all(self, kind: str, parts: Any) -> None:
        self.atoms.append((kind, len(parts)))
        if len(self.atoms) > _MOST_PARTS:
            raise _OpaqueError
        for part in parts:
            self.visit(part)

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return self._array_parts(value)
        if isinstance(value, nn.Module):
            return _module_parts(value)
        if type(value) is dict:
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, type):
            self.bindings.append(id(value))
            return _class_parts(value)
        if isinstance(value, types.FunctionType):
            if value.__closure__ and "<locals>" in value.__qualname__:
                self.bindings.append(id(value))
            return _function_parts(value)
        return _object_parts(value)

    def _array_parts(self, array: Tensor | np.ndarray | np.generic) -> list[Any]:
        if not isinstance(array, Tensor):
            if array.dtype == object:
                return [array.shape, array.tolist()]
            self.arrays.append(array)
            return [type(array)]
        dense = array.layout == torch.strided and not (array.is_quantized or array.is_nested)
        if type(array) not in (Tensor, nn.Parameter) or not dense or array.is_meta:
            raise _OpaqueError
        self.arrays.append(array)
        return [array.device, vars(array)]


def _package(module_name: str | None) -> str:
    return (module_name or "builtins").partition(".")[0]


def _is_library(module_name: str | None) -> bool:
    package = _package(module_name)
    if package not in _LIBRARIES and package in sys.stdlib_module_names and package != "__main__":
        raise _OpaqueError
    return package in _LIBRARIES


def _module_parts(module: nn.Module) -> list[Any]:
    if bare(module) is not module:
        return [bare(module)]
    if isinstance(module, torch.jit.ScriptModule):
        raise _OpaqueError
    # Most attributes are torch's empty tables of hooks.
    parts: list[Any] = [type(module)]
    for name, value in vars(module).items():
        if name not in _IDLE and (name not in _TORCHS_OWN or value):
            parts += name, value
    return parts


def _class_parts(cls: type) -> list[Any]:
    name = [cls.__module__, cls.__qualname__]
    if _is_library(cls.__module__) and "<locals>" not in cls.__qualname__:
        return name
    members = sorted(item for item in vars(cls).items() if item[0] not in _IDLE)
    return [*name, cls.__bases__, members]


def _function_parts(function: types.FunctionType) -> list[Any]:
    code = function.__code__
    try:
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError as error:
        raise _OpaqueError from error
    home = function.__globals__.get("__name__", "__main__")
    if _is_library(home):
        return [home, code.co_qualname, closure]
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [code, defaults, closure, vars(function), list(_globals_read(function))]


def _globals_read(function: types.FunctionType) -> Iterator[Any]:
    loaded, imported, names = _names(function.__code__)
    if not all(_is_library(name or "__main__") for name in imported):
        raise _OpaqueError
    for name in loaded:
        if name in function.__globals__:
            yield name, _used_part(function.__globals__[name], names, set())
        elif name in _IMPURE_BUILTINS:
            raise _OpaqueError


def _used_part(value: Any, names: tuple[str, ...], seen: set[str]) -> Any:
    """Reduce one of the user's Python modules to the attributes that some code names."""
    if not isinstance(value, types.ModuleType) or _is_library(value.__name__):
        return value
    if value.__name__ in seen:
        return value.__name__
    seen.add(value.__name__)
    return [(n, _used_part(vars(value)[n], names, seen)) for n in names if n in vars(value)]


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Return the globals that code loads, the modules that it imports, and all its names."""
    instructions = list(dis.get_instructions(code))
    loaded = {one.argval for one in instructions if one.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imported = {one.argval for one in instructions if one.opname == "IMPORT_NAME"}
    found = (loaded, imported, set(code.co_names))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            for known, more in zip(found, _names(constant), strict=True):
                known.update(more)
        elif isinstance(constant, str):
            found[2].add(constant)  # It may go to getattr.
    return tuple(tuple(sorted(names)) for names in found)


def _object_parts(value: Any) -> list[Any]:
    if isinstance(value, types.CodeType):
        signature = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
        return [value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, signature]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, types.ModuleType):
        if not _is_library(value.__name__):
            raise _OpaqueError
        return [value.__name__]
    return _pickled_parts(value)


def _pickled_parts(value: Any) -> list[Any]:
    """Describe any other object as pickle would, and by the attributes that it may leave out."""
    try:
        reduce: Any = copyreg.dispatch_table.get(type(value))
        reduced = value.__reduce_ex__(4) if reduce is None else reduce(value)
    except Exception as error:
        raise _OpaqueError from error
    attributes = getattr(value, "__dict__", None)
    if isinstance(reduced, str):  # A global that is known by its name, such as torch.relu.
        home = getattr(value, "__module__", None)
        if not _is_library(home) or reduced in _IMPURE_BUILTINS:
            raise _OpaqueError
        return [home, reduced]
    state = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return [
        type(value),
        state,
        None if _package(type(value).__module__) in _LIBRARIES else attributes,
    ]
