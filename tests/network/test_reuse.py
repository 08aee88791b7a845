import gc
import pickle
import time
import types
import weakref

import numpy as np
import pytest
import torch
from raw_reader import RawReader, assert_close, read
from sklearn.base import clone
from sklearn_deepkernel._network.identity import identify
from torch import nn
from torch.utils.data import DataLoader

from sklearn_deepkernel._cache import clear_cache
from sklearn_deepkernel._layers.reader import Reader

CEILING = 50.0
settings = types.ModuleType("settings")


def limited(x):
    return x.clamp(max=CEILING).clamp(max=settings.ceiling)


class Limited(nn.Module):
    """Each of its limits acts only on large values, which the sampled rows do not have."""

    class_ceiling = 50.0

    def __init__(self, box):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(50.0))
        self.register_buffer("buffer", torch.tensor(50.0), persistent=False)
        self.options = types.SimpleNamespace(ceiling=[50.0])
        self.step = lambda x: x.clamp(max=box[0])

    def forward(self, x):
        for ceiling in (self.weight, self.buffer, self.options.ceiling[0], self.class_ceiling):
            x = x.clamp(max=ceiling)
        return self.step(limited(x))


@pytest.fixture
def rows_read(monkeypatch):
    """The sizes of the batches that go through a network, beyond the sampled rows."""
    clear_cache()
    sizes, original = [], Reader.read

    def counting(self, batch):
        size = len(next(iter(batch.values())))
        sizes.extend([size] * (size > 2))
        return original(self, batch)

    monkeypatch.setattr(Reader, "read", counting)
    return sizes


def test_equal_content_is_read_once(mlp, rows, rows_read):
    other = torch.randn(35, 6)
    for _ in range(3):
        network = pickle.loads(pickle.dumps(mlp))
        assert_close(RawReader(network).fit(rows.clone()).transform(other.numpy()), mlp(other))
    assert rows_read == [40, 35]


def test_the_cache_can_be_turned_off_and_cleared(mlp, rows, rows_read):
    for cache in (False, False, True, True):
        read(mlp, rows, cache=cache)
    clear_cache()
    read(mlp, rows)
    assert rows_read == [40] * 4


@pytest.mark.parametrize(
    "change",
    ["weight", "buffer", "attribute", "class", "method", "global", "module", "closure", "hook"],
)
def test_whatever_decides_the_forward_pass_is_in_the_key(change, rows, rows_read, monkeypatch):
    monkeypatch.setattr(settings, "ceiling", 50.0, raising=False)
    box = [50.0]
    network = Limited(box)
    rows[20] = 40
    assert read(network, rows).max() == read(network, rows).max() == 40
    assert rows_read == [40]
    {
        "weight": lambda: network.weight.data.fill_(30),
        "buffer": lambda: network.buffer.fill_(30),
        "attribute": lambda: network.options.ceiling.insert(0, 30.0),
        "class": lambda: monkeypatch.setattr(Limited, "class_ceiling", 30.0),
        "method": lambda: monkeypatch.setattr(Limited, "forward", lambda _, x: x.clamp(max=30)),
        "global": lambda: monkeypatch.setitem(globals(), "CEILING", 30.0),
        "module": lambda: monkeypatch.setattr(settings, "ceiling", 30.0),
        "closure": lambda: box.insert(0, 30.0),
        "hook": lambda: network.register_forward_hook(lambda _, args, out: out.clamp(max=30)),
    }[change]()
    assert read(network, rows).max() == 30


def test_data_layer_pooling_and_dtype_are_in_the_key(mlp):
    X, box = torch.randn(40, 3, 6), [50.0]
    read(mlp, X)
    X[20] = 100
    assert_close(read(mlp, X), mlp(X).mean(dim=1))
    assert_close(read(mlp, X, "1"), mlp[:2](X).mean(dim=1))
    assert_close(read(mlp, X, pooling="last"), mlp(X)[:, -1])
    assert read(mlp, X, dtype="float64").dtype == torch.float64
    for box[0] in (50.0, 30.0):
        assert read(mlp, X, "input", pooling=lambda t: t.clamp(max=box[0])).max() == box[0]


def test_a_patched_library_is_caught_by_the_sampled_rows(mlp, rows, monkeypatch):
    read(mlp, rows)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh())
    assert_close(read(mlp, rows), mlp(rows))


class Timed(nn.Module):
    def forward(self, x):
        return x * (time.time() > 0)


class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, training=True)


@pytest.mark.parametrize("case", ["clock", "randomness", "generator", "loader"])
def test_what_cannot_be_trusted_is_read_again(mlp, rows, rows_read, case):
    network = {"clock": Timed(), "randomness": Noisy()}.get(case, mlp)
    if case == "generator":
        mlp.schedule = (step for step in range(3))
    for _ in range(2):
        read(network, DataLoader(rows, batch_size=40) if case == "loader" else rows)
    assert rows_read == [40, 40]


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 3),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, activation="gelu"),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
    ],
)
def test_torchs_own_modules_are_trusted(make):
    assert identify(make()) is not None


def test_fits_on_the_same_weights_share_one_snapshot(mlp, rows):
    reader = RawReader(mlp)
    first = weakref.ref(clone(reader).fit(rows).module_)
    gc.collect()
    assert clone(reader).fit(rows[:20]).module_ is first()
    assert first() is not mlp
    assert not first().training


def test_new_weights_leave_an_earlier_fit_alone(mlp, rows):
    before = mlp(rows)
    earlier = RawReader(mlp).fit(rows)
    mlp[0].weight.data *= 2
    assert_close(RawReader(mlp).fit(rows).transform(rows), mlp(rows))
    assert_close(earlier.transform(rows), before)


def test_a_snapshot_that_was_changed_is_not_shared_again(mlp, rows):
    earlier = RawReader(mlp).fit(rows)
    earlier.module_[0].weight.data.zero_()
    assert_close(read(mlp, rows), mlp(rows))


def test_the_cache_keeps_neither_network_nor_data_alive():
    network, X = nn.Sequential(nn.Linear(6, 2)), np.ones((40, 6), dtype=np.float32)
    readers = [RawReader(network, layer=layer).fit(X) for layer in ("input", "output")]
    references = [weakref.ref(one) for one in (network, X, readers[0].module_)]
    del network, X, readers
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
