"""The eval-mode copy of a network that fitted estimators hold, shared between equal fits."""

import threading
import weakref
from typing import Any

import torch
from torch import nn

from .._support import store
from .copies import eval_copy
from .identity import identify

_lock = threading.Lock()
_snapshots: weakref.WeakValueDictionary[Any, nn.Module] = weakref.WeakValueDictionary()
_content_when_taken: weakref.WeakKeyDictionary[nn.Module, bytes] = weakref.WeakKeyDictionary()


def snapshot(
    module: nn.Module, device: torch.device | None, *, retain: bool
) -> tuple[nn.Module, bytes | None]:
    """Return an eval-mode copy of the module, and the hash of its content if it has one.

    A search drops each fitted estimator before it fits the next. `retain` keeps the copy in
    the cache meanwhile, for no longer than the user's module lives.
    """
    source = identify(module)
    if source is None:
        return _take(module, device), None
    key = ("snapshot", source, device)
    with _lock:
        shared = _snapshots.get(key)
        content = None if shared is None else content_of(shared)
        # Someone may have trained an earlier estimator's module_ since.
        if shared is None or content != _content_when_taken.get(shared):
            shared = _take(module, device)
            content = content_of(shared)
            if content is not None:
                _snapshots[key], _content_when_taken[shared] = shared, content
    if retain:
        n_bytes = sum(tensor.nbytes for tensor in (*shared.parameters(), *shared.buffers()))
        # One entry for each module of the user's, so that its older weights are let go.
        store.put(("snapshot", id(module)), weakref.WeakKeyDictionary({module: shared}), n_bytes)
    return shared, content


def content_of(value: Any) -> bytes | None:
    """Return the hash of all that decides a module's or a function's results, if it has one."""
    identity = identify(value)
    return None if identity is None else identity.content


def _take(module: nn.Module, device: torch.device | None) -> nn.Module:
    duplicate = eval_copy(module)
    return duplicate if device is None else duplicate.to(device)
