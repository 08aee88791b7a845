"""Which rows weights are made from, and whether making them fits in memory."""

from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from .._deep.goals import Goal, goal_for
from .._utils import memory
from .._utils.arrays import to_tensor
from .._utils.randomness import seed_of
from .._utils.targets import Targets

# Constants rather than shares of free memory, so that results are the same on every machine.
_MOST_ROWS = 100_000
_MOST_NUMBERS = 2**28
_FEWEST_ROWS = 1000


def generator_for(random_state: Any) -> Generator:
    """Return a private torch generator, so that no global one is drawn from."""
    return Generator().manual_seed(
        int(np.random.RandomState(seed_of(random_state)).randint(2**31 - 1))
    )


def shuffled(n_rows: int, generator: Generator) -> np.ndarray:
    """Return the positions of the rows in random order."""
    return torch.randperm(n_rows, generator=generator, device="cpu").numpy()


def sample_size(max_samples: int | str, n_rows: int, numbers_per_row: int) -> int:
    """Return how many rows to fit to, where each takes so many numbers of memory."""
    if isinstance(max_samples, str):
        return min(n_rows, _MOST_ROWS, max(_MOST_NUMBERS // numbers_per_row, _FEWEST_ROWS))
    return min(n_rows, max(int(max_samples), 2))


def require_fitting_memory(
    n_rows: int, width: int, n_features: int, n_outputs: int, itemsize: int, device: torch.device
) -> None:
    """Refuse to fit features whose columns and float64 moments would not fit."""
    columns = n_rows * (2 * width + 3 * n_features + 8 * n_outputs) + 2 * width * n_features
    memory.require(
        columns * itemsize + 3 * 8 * n_features**2,
        f"Fitting {n_features:,} features to {n_rows:,} rows of width {width:,}",
        "Lower max_samples or the number of features, or use method='sampled'.",
        device,
    )


def goal_of(targets: Targets, rows: np.ndarray, like: Tensor) -> Goal:
    """Return the goal of some rows, with the dtype and device of `like`."""
    n_classes = None if targets.classes is None else len(targets.classes)
    return goal_for(to_tensor(targets.values[rows]), n_classes, like)


def count_outputs(targets: Targets) -> int:
    """Return the number of classes or of real targets."""
    return targets.values.shape[1] if targets.classes is None else len(targets.classes)
