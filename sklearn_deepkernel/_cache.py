"""All that is kept between fits, and the keys that it is kept under.

Decompositions are keyed on the content of the activations, which cannot go stale. Activations
depend on code that no hash can see, so they are reused only within one search: among clones that
descend from one clone, and so hold the same token. A key of None means that nothing is kept.
"""

import itertools
import multiprocessing
import operator
import os
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any, TypeVar

import numpy as np
import scipy.sparse
import torch
import xxhash
from cachetools import LRUCache

from ._utils import memory

T = TypeVar("T")
Key = bytes | None

_DEFAULT_MEGABYTES = 1024
# joblib takes a worker that grows by 300 MB for a leak, and restarts it.
_WORKER_MEGABYTES = 200
# Every entry costs at least this much, so that the bound also limits their number.
_ENTRY_BYTES = 1024
# Arrays that are not contiguous, or not on the CPU, are copied this much at a time.
_CHUNK_BYTES = 2**24


def _capacity() -> int:
    in_worker = multiprocessing.parent_process() is not None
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
_identities: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
_held: weakref.WeakKeyDictionary[uuid.UUID, dict[Any, Any]] = weakref.WeakKeyDictionary()


def remember(key: Key, compute: Callable[[], T]) -> T:
    """Return the value kept under the key, computing and keeping it if there is none."""
    found = get(key)
    return put(key, compute()) if found is None else found


def get(key: Key) -> Any:
    """Return the value kept under the key, or None. Callers must not write to it."""
    with _lock:
        entry = _small.get(key) or _large.get(key)
    return None if entry is None else entry[0]


def put(key: Key, value: T) -> T:
    """Keep a value in place of the least recently used, unless it is too large."""
    if key is not None and fits(size := max(_size(value), _ENTRY_BYTES)):
        store, other = (_small, _large) if size <= _small.maxsize / 16 else (_large, _small)
        with _lock:
            other.pop(key, None)
            store[key] = (value, size)
    return value


def fits(n_bytes: int) -> bool:
    """Tell whether a value of this size can be kept at all."""
    return max(n_bytes, _ENTRY_BYTES) <= _large.maxsize


def fits_each_fold(n_bytes: int, device: torch.device) -> bool:
    """Tell whether there is room for a value this large from each fold of a search."""
    return fits(8 * n_bytes) and memory.fits(2 * n_bytes, device)


def _size(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    if scipy.sparse.issparse(value):
        return 2 * value.data.nbytes
    if is_dataclass(value) or isinstance(value, dict):
        return _size(list((value if isinstance(value, dict) else vars(value)).values()))
    return sum(map(_size, value)) if isinstance(value, list | tuple) else 64


def clear_cache() -> None:
    """Free the activations and decompositions that are kept for reuse between fits.

    Results never depend on the cache, so this only releases memory. The cache holds at most
    1 GiB (200 MiB in a worker process), or the megabytes that ``SKLEARN_DEEPKERNEL_CACHE_MB``
    gives at import.

    Examples
    --------
    >>> from sklearn_deepkernel import clear_cache
    >>> clear_cache()
    """
    with _lock:
        _small.clear()
        _large.clear()
        _held.clear()


clear_cache.__module__ = "sklearn_deepkernel"


def new_token() -> uuid.UUID:
    """Return a value that no other search or object has."""
    return uuid.uuid4()


def hold(token: Any, name: Any, load: Callable[[], T]) -> T:
    """Keep a loaded model, whatever its size, until the last clone with this token is gone."""
    with _lock:
        held = {} if token is None else _held.setdefault(token, {})
    return held[name] if name in held else held.setdefault(name, load())


def search_key(token: Any, *objects: Any) -> Key:
    """Return a key for these very objects in one search. Two networks may share all weights."""
    try:
        with _lock:
            return subkey(
                token and token.bytes,
                [
                    o if isinstance(o, str) else _identities.setdefault(o, new_token().bytes)
                    for o in objects
                ],
            )
    except TypeError:  # Without a weak reference, a later object could pass for this one.
        return None


def weights_key(key: Key, module: torch.nn.Module) -> Key:
    """Narrow a key to the module's present weights, or give None where they cannot be read."""
    if key is None:
        return None
    tensors = [*module.state_dict().values(), *module.buffers()]
    readable = all(
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        for tensor in tensors
    )
    return subkey(key, tensors) if readable else None


def subkey(key: Key, *parts: Any) -> Key:
    """Narrow a key by further parts."""
    return key and fingerprint(key, *parts)


def fingerprint(*parts: Any) -> bytes:
    """Hash tensors, arrays, CSR matrices, numbers, strings, None, and containers of those."""
    digest = xxhash.xxh3_128()
    _update(digest, parts)
    return digest.digest()


def row_fingerprints(columns: list[Any]) -> np.ndarray:
    """Hash each row of some tensors, arrays or CSR matrices that stand side by side."""
    hashes = [0] * columns[0].shape[0]
    for column in columns:
        hashes = list(map(xxhash.xxh3_64_intdigest, _row_bytes(column), hashes))
    return np.array(hashes, dtype=np.uint64)


def _row_bytes(column: Any) -> Iterator[Any]:
    if scipy.sparse.issparse(column):
        column = column.sorted_indices()
        for start, stop in itertools.pairwise(column.indptr):
            yield column.indices[start:stop].tobytes() + column.data[start:stop].tobytes()
        return
    for rows in memory.blocks(len(column), max(1, _CHUNK_BYTES // max(1, column[0].nbytes))):
        yield from _raw_bytes(column[rows]).reshape(rows.stop - rows.start, -1)


def _update(digest: xxhash.xxh3_128, part: Any) -> None:
    # Each part opens with its kind and size, so that no two sequences give the same bytes.
    if isinstance(part, torch.Tensor | np.ndarray):
        digest.update(f"<{part.dtype} {tuple(part.shape)}>".encode())
        _update_with_values(digest, part)
    elif scipy.sparse.issparse(part):
        _update(digest, ("sparse", part.shape, part.data, part.indices, part.indptr))
    elif isinstance(part, dict):
        _update(digest, ("dict", *part.items()))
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
