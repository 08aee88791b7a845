"""Generators are borrowed only from code that draws, and other threads keep their own streams."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from reading import read
from skorch import NeuralNetRegressor
from skorch.dataset import ValidSplit
from torch import nn
from torch.utils.data import DataLoader, Dataset

from sklearn_deepkernel import LayerActivations

pytestmark = pytest.mark.filterwarnings("ignore:.*random in eval mode")

DRAW = {
    "torch": lambda: torch.rand(()).item(),
    "numpy": lambda: np.random.rand(),  # noqa: NPY002
    "python": random.random,
}
SEED = {"torch": torch.manual_seed, "numpy": np.random.seed, "python": random.seed}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.fc = function, nn.Linear(6, 1)

    def forward(self, x):
        return self.fc(x) + self.function()


class Augmented(Dataset):
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((6,), index + self.function())


@pytest.fixture(params=["alone", "beside a thread"])
def _threads(request, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1 + (request.param != "alone"))


def work(kind, function):
    """Return a job whose network, loader or training calls the function."""
    X, network = torch.ones(8, 6), Calls(function)
    if kind == "network":
        return lambda: read(network, X)
    if kind == "loader":
        return lambda: read(None, DataLoader(Augmented(function), batch_size=3))
    net = NeuralNetRegressor(network, max_epochs=1, train_split=None, verbose=0)
    return lambda: read(net, X, "fc", y=np.arange(8.0), train_network=True)


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("kind", ["network", "loader", "template"])
@pytest.mark.parametrize("name", DRAW)
def test_code_that_draws_is_seeded_and_leaves_the_generator_alone(name, kind):
    job, results = work(kind, DRAW[name]), []
    for seed in (1, 2):
        SEED[name](seed)
        expected = DRAW[name]()
        SEED[name](seed)
        results.append(job())
        assert DRAW[name]() == expected
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("own", "kind", "other"),
    [
        (own, kind, other)
        for own in (None, "torch")
        for kind in ("network", "loader", "template")
        for other in DRAW
        if other != "torch" or (own is None and kind != "template")
    ],
)
def test_a_thread_that_draws_all_the_while_is_undisturbed(own, kind, other):
    drawn = []
    with ThreadPoolExecutor(1) as thread:

        def function():
            drawn.append(thread.submit(DRAW[other]).result())
            return DRAW[own]() if own else 0.0

        job = work(kind, function)
        thread.submit(int).result()
        SEED[other](3)
        job()
    drawn.append(DRAW[other]())
    SEED[other](3)
    assert drawn == [DRAW[other]() for _ in drawn]


@pytest.mark.usefixtures("_threads")
def test_a_draw_without_effect_is_given_back(rows):
    network = Calls(lambda: float(torch.rand(()) > 2))
    before = torch.get_rng_state()
    read(network, rows)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.usefixtures("_threads")
def test_a_templates_random_split_is_seeded(rows):
    net = NeuralNetRegressor(nn.Linear(6, 1), train_split=ValidSplit(0.5), max_epochs=1, verbose=0)
    reader = LayerActivations(net, train_network=True)
    np.testing.assert_array_equal(*(reader.fit_transform(rows, rows[:, 0]) for _ in range(2)))
