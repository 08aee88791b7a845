"""Checks of parameters, with errors that name the parameter and what it accepts."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from .devices import with_float64


def _is_one_of(value: Any, options: Collection[str | None]) -> bool:
    return (value is None or isinstance(value, str)) and value in options


def _refuse(name: str, value: Any, accepted: list[str]) -> ValueError:
    return ValueError(f"{name} must be {' or '.join(accepted)}; got {value!r}.")


def check_choice(name: str, value: Any, options: Collection[str | None]) -> None:
    """Refuse a value that is not one of the options."""
    if not _is_one_of(value, options):
        raise _refuse(name, value, [repr(option) for option in options])


def check_flag(name: str, value: Any, *, also: Collection[str | None] = ()) -> None:
    """Refuse a value that is neither a boolean nor in `also`."""
    if not (isinstance(value, bool | np.bool_) or _is_one_of(value, also)):
        raise _refuse(name, value, ["True", "False", *map(repr, also)])


def check_count(name: str, value: Any, *, also: Collection[str | None] = ()) -> None:
    """Refuse a value that is neither a positive integer nor in `also`."""
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
    if not (is_count or _is_one_of(value, also)):
        raise _refuse(name, value, ["a positive integer", *map(repr, also)])


def check_positive(name: str, value: Any, *, also: Collection[str | None] = ()) -> None:
    """Refuse a value that is neither a positive finite number nor in `also`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not ((is_number and 0 < value < math.inf) or _is_one_of(value, also)):
        raise _refuse(name, value, ["a positive finite number", *map(repr, also)])


def check_fraction(name: str, value: Any, *, also: Collection[str | None] = ()) -> None:
    """Refuse a value that is neither a number from 0 to 1 nor in `also`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not ((is_number and 0 <= value <= 1) or _is_one_of(value, also)):
        raise _refuse(name, value, ["a number from 0 to 1", *map(repr, also)])


def check_each(check: Callable[[str, Any], None], name: str, values: Any) -> None:
    """Refuse what is not a sequence of one or more values that each pass the check."""
    if not isinstance(values, list | tuple | range | np.ndarray) or np.size(values) == 0:
        raise _refuse(name, values, ["a sequence with at least one entry"])
    for value in values:
        check(name, value)


def resolve_dtype(dtype: Any) -> torch.dtype | None:
    """Return float32, float64 or None, given in NumPy's or torch's terms."""
    if dtype is None:
        return None
    for name in ("float32", "float64"):
        if dtype is getattr(torch, name) or name == _numpy_name(dtype):
            return getattr(torch, name)
    raise ValueError(f"dtype must be None, 'float32' or 'float64'; got {dtype!r}.")


def _numpy_name(dtype: Any) -> str | None:
    try:
        return np.dtype(dtype).name
    except (TypeError, ValueError):
        return None


def resolve_device(device: Any) -> torch.device | None:
    """Return the device with its index, or None, and refuse one that is not there."""
    if device is None:
        return None
    try:
        return with_float64(torch.empty(0, device=device).device)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} cannot be used here: {error}") from error
