from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sklearn_deepkernel import _cache as store
from sklearn_deepkernel._cache import fingerprint


@pytest.fixture
def small_cache(monkeypatch):
    stores = store._make_stores(100_000)
    monkeypatch.setattr(store, "_small", stores[0])
    monkeypatch.setattr(store, "_large", stores[1])
    return stores


def test_equal_content_has_one_fingerprint_whatever_its_layout():
    array = np.arange(12.0).reshape(3, 4)
    tensor = torch.tensor(array)
    assert fingerprint(array) == fingerprint(np.asfortranarray(array))
    assert fingerprint(tensor) == fingerprint(tensor.T.contiguous().T.requires_grad_())
    assert fingerprint(tensor[:1, 0]) == fingerprint(torch.zeros(1, dtype=torch.float64))
    texts = [np.array([str(1000)], dtype=object) for _ in range(2)]
    assert fingerprint(texts[0]) == fingerprint(texts[1])


def test_different_content_has_different_fingerprints():
    zeros = torch.zeros(4)
    values = [
        *(zeros, zeros.view(2, 2), zeros.int(), zeros.bfloat16(), zeros[:0], zeros[0], -zeros),
        *(None, "None", 1, 1.0, True, "1", b"1", ("a", "b"), ("ab",), (("a",), "b")),
    ]
    assert len({fingerprint(value) for value in values}) == len(values)


def test_every_chunk_of_a_large_array_counts(monkeypatch):
    monkeypatch.setattr(store, "_CHUNK_BYTES", 64)
    assert len({fingerprint(np.eye(50)[:, [row]]) for row in range(50)}) == 50


def test_unknown_objects_are_refused():
    with pytest.raises(TypeError, match="Cannot fingerprint"):
        fingerprint(object())


def filled(value, n_bytes):
    return torch.full((n_bytes,), value, dtype=torch.uint8)


def first_of(key):
    found = store.get(key)
    return None if found is None else int(found[0])


def test_the_least_recently_used_entry_makes_room(small_cache):
    store.put("a", filled(1, 30_000))
    store.put("b", filled(2, 30_000))
    store.get("a")
    store.put("c", filled(3, 30_000))
    store.put("too large", filled(4, 75_001))
    assert [first_of(key) for key in ("a", "b", "c", "too large")] == [1, None, 3, None]
    store.clear_cache()
    assert [store.currsize for store in small_cache] == [0, 0]


def test_large_entries_never_evict_small_ones(small_cache):
    store.put("small", filled(1, 1500))
    for key in range(10):
        store.put(key, filled(key, 50_000))
    assert first_of("small") == 1
    store.put("small", filled(2, 50_000))
    assert first_of("small") == 2


def test_threads_keep_the_bound(small_cache):
    def use(number):
        store.put(number % 20, filled(number % 20, 25_000))
        return first_of(number % 20) in (None, number % 20)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(2000)))
    assert sum(store.currsize for store in small_cache) == 75_000


def test_the_bound_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("SKLEARN_DEEPKERNEL_CACHE_MB", "3")
    assert store._capacity() == 3 * 2**20
    monkeypatch.setenv("SKLEARN_DEEPKERNEL_CACHE_MB", "1GB")
    with pytest.raises(ValueError, match="whole number of megabytes"):
        store._capacity()
