"""Random draws. They are made on the CPU, so a seed gives the same weights on every device."""

import math
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from .._utils.randomness import seed_of


def generator_for(random_state: Any) -> Generator:
    """Return a private generator, so that no global one is drawn from."""
    return Generator().manual_seed(seed_of(random_state))


def shuffled(n_rows: int, generator: Generator) -> np.ndarray:
    """Return the positions of the rows in random order."""
    return torch.randperm(n_rows, generator=generator, device="cpu").numpy()


def gaussian(*shape: int, like: Tensor, generator: Generator) -> Tensor:
    """Draw standard normal numbers, with the dtype and device of `like`."""
    draws = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return draws.to(like.device, like.dtype)


def uniform(*shape: int, like: Tensor, generator: Generator) -> Tensor:
    """Draw numbers from [0, 1), with the dtype and device of `like`."""
    draws = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    return draws.to(like.device, like.dtype)


def orthogonal_gaussian(n_rows: int, width: int, like: Tensor, generator: Generator) -> Tensor:
    """Draw rows that are each N(0, I), and orthogonal within blocks of `width`.

    Orthogonality lowers the variance of a kernel's estimate and leaves its mean alone.
    """
    block = min(n_rows, width)
    draws = gaussian(math.ceil(n_rows / block), block, width, like=like, generator=generator)
    Q, R = torch.linalg.qr(draws.mT)
    # The signs make the directions uniform. The draws' lengths are χ-distributed, and
    # independent of the directions.
    lengths = torch.linalg.vector_norm(draws, dim=2).copysign(R.diagonal(dim1=1, dim2=2))
    return (Q.mT * lengths[..., None]).reshape(-1, width)[:n_rows].contiguous()
