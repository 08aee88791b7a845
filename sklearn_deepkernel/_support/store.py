"""One store of results for the whole process, keyed on content and bounded in bytes."""

import multiprocessing
import operator
import os
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import xxhash
from cachetools import LRUCache

_DEFAULT_MEGABYTES = 1024
# joblib takes a worker that grows by 300 MB for a leak, and restarts it.
_WORKER_MEGABYTES = 200
# Every entry costs at least this much, so that the bound also limits their number.
_ENTRY_BYTES = 1024
# Arrays that are not contiguous, or not on the CPU, are copied this much at a time.
_CHUNK_BYTES = 2**24


def _capacity() -> int:
    in_worker = multiprocessing.current_process().name.startswith("LokyProcess")
    default = _WORKER_MEGABYTES if in_worker else _DEFAULT_MEGABYTES
    text = os.environ.get("SKLEARN_DEEPKERNEL_CACHE_MB", str(default))
    if not text.strip().isdecimal():
        raise ValueError(
            f"SKLEARN_DEEPKERNEL_CACHE_MB must be a whole number of megabytes; got {text!r}."
        )
    return int(text) * 2**20


def _make_stores(capacity: int) -> tuple[LRUCache, LRUCache]:
    """Keep small entries apart from large ones.

    A search cycles through its folds, so activations and distances that overflow a single
    store would evict the small decompositions, which save the most.
    """
    size_of = operator.itemgetter(1)
    return LRUCache(capacity // 4, size_of), LRUCache(capacity - capacity // 4, size_of)


_lock = threading.Lock()
_small, _large = _make_stores(_capacity())


def get(key: Hashable) -> Any:
    """Return the value stored under the key, or None. Callers must not write to it."""
    with _lock:
        entry = _small.get(key) or _large.get(key)
    return None if entry is None else entry[0]


def fits(n_bytes: int) -> bool:
    """Tell whether a value of this size can be stored at all."""
    return max(n_bytes, _ENTRY_BYTES) <= _large.maxsize


def put(key: Hashable, value: Any, n_bytes: int) -> None:
    """Store a value in place of the least recently used; one that is too large is dropped."""
    size = max(n_bytes, _ENTRY_BYTES)
    store, other = (_small, _large) if size <= _small.maxsize / 16 else (_large, _small)
    if fits(size):
        with _lock:
            other.pop(key, None)
            store[key] = (value, size)


def clear_cache() -> None:
    """Free the activations and decompositions that are kept for reuse between fits.

    Results never depend on the cache, so this only releases memory. The cache holds at most
    1 GiB (200 MiB in a joblib worker), or the megabytes that ``SKLEARN_DEEPKERNEL_CACHE_MB``
    gives at import.

    Examples
    --------
    >>> from sklearn_deepkernel import clear_cache
    >>> clear_cache()
    """
    with _lock:
        _small.clear()
        _large.clear()


clear_cache.__module__ = "sklearn_deepkernel"


def fingerprint(*parts: Any) -> bytes:
    """Hash tensors, arrays, numbers, strings, None, and tuples or lists of those."""
    digest = xxhash.xxh3_128()
    _update(digest, parts)
    return digest.digest()


def _update(digest: xxhash.xxh3_128, part: Any) -> None:
    # Each part opens with its kind and size, so that no two sequences give the same bytes.
    if isinstance(part, torch.Tensor | np.ndarray):
        digest.update(f"<{part.dtype} {tuple(part.shape)}>".encode())
        _update_with_values(digest, part)
    elif isinstance(part, tuple | list):
        digest.update(f"<sequence {len(part)}>".encode())
        for item in part:
            _update(digest, item)
    elif part is None or isinstance(
        part, str | bytes | int | float | complex | np.generic | torch.dtype | torch.device
    ):
        text = repr(part)
        digest.update(f"<{type(part).__name__} {len(text)}>{text}".encode())
    else:
        raise TypeError(f"Cannot fingerprint a {type(part).__name__}.")


def _update_with_values(digest: xxhash.xxh3_128, array: torch.Tensor | np.ndarray) -> None:
    if isinstance(array, np.ndarray) and array.dtype.kind in "OT":
        _update(digest, array.tolist())  # Its bytes are addresses.
        return
    rows = array if array.ndim else array.reshape(1)
    if rows.nbytes == 0:
        return
    step = max(1, _CHUNK_BYTES * len(rows) // rows.nbytes)
    for start in range(0, len(rows), step):
        digest.update(_raw_bytes(rows[start : start + step]).data)


def _raw_bytes(array: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    flat = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
