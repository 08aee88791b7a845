"""Running users' code that draws random numbers, without touching their generators."""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state

from .._cache import fingerprint
from .memory import CPU

# The generators are global, so only one thread at a time may borrow them.
_lock = threading.RLock()


def seed_of(random_state: Any) -> int:
    """Return an integer seed. None is a fixed one, so that all candidates of a search agree."""
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state)
    return 0 if random_state is None else int(check_random_state(random_state).randint(2**31))


class OwnRandomness:
    """A seeded stream that stands in for the global generators of torch, NumPy and Python.

    Modules, datasets and skorch draw from those and offer no other way to be seeded.
    `generators` are further ones of the user's, which go on from where they are.
    """

    def __init__(
        self, device: torch.device = CPU, seed: int = 0, generators: Sequence[torch.Generator] = ()
    ) -> None:
        self._device, self._seed, self._generators = device, seed, generators
        self._state: list[Any] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Draw from this stream inside the block, and put the user's state back afterwards."""
        with _lock:
            users = self._get_state()
            try:
                if self._state is None:
                    self._start()
                else:
                    self._set_state(self._state)
                yield
                self._state = self._get_state()
            finally:
                self._set_state(users)

    def position(self) -> bytes:
        """Return a value that changes whenever a number is drawn."""
        python, numpy, *tensors = self._get_state()
        return fingerprint(hash(python), numpy, tensors)

    def _start(self) -> None:
        random.seed(self._seed)
        np.random.seed(self._seed)  # noqa: NPY002
        torch.default_generator.manual_seed(self._seed)
        if self._device.type != "cpu":
            seeded = torch.Generator(self._device).manual_seed(self._seed)
            torch.get_device_module(self._device).set_rng_state(seeded.get_state(), self._device)

    def _get_state(self) -> list[Any]:
        state: list[Any] = [random.getstate(), np.random.get_state()]  # noqa: NPY002
        state += [one.get_state() for one in (torch.default_generator, *self._generators)]
        if self._device.type != "cpu":
            state.append(torch.get_device_module(self._device).get_rng_state(self._device))
        return state

    def _set_state(self, state: list[Any]) -> None:
        python, numpy, *tensors = state
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        if self._device.type != "cpu":
            torch.get_device_module(self._device).set_rng_state(tensors.pop(), self._device)
        for one, saved in zip((torch.default_generator, *self._generators), tensors, strict=True):
            one.set_state(saved)
