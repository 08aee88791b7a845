"""Remembering numerical results in the cache. A key of None means that nothing is remembered."""

from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._support import memory, store

T = TypeVar("T")


def remember(key: Hashable | None, compute: Callable[[], T]) -> T:
    """Return the value kept under the key, computing and keeping it if there is none."""
    found = recall(key)
    return keep(key, compute()) if found is None else found


def recall(key: Hashable | None) -> Any:
    return None if key is None else store.get(key)


def keep(key: Hashable | None, value: T) -> T:
    if key is not None:
        store.put(key, value, _size(value))
    return value


def is_small(n_bytes: int, device: torch.device) -> bool:
    """Tell whether there is room for a value this large from each fold of a search."""
    return store.fits(8 * n_bytes) and memory.fits(2 * n_bytes, device)


def _size(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes()
    if is_dataclass(value):
        return _size(list(vars(value).values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 8
