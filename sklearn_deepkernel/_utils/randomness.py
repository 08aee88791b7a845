"""Running users' code that draws random numbers, without moving their generators."""

import random
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_random_state
from torch.overrides import TorchFunctionMode

from .._cache import fingerprint
from .memory import CPU

GENERATORS = ("torch", "numpy", "python")
_SAMPLERS = re.compile(r"rand|bernoulli|multinomial|normal_?$|uniform_|poisson|exponential_|gumbel")
# The generators are global, so only one thread at a time may borrow them.
_lock = threading.RLock()


def seed_of(random_state: Any) -> int:
    """Return an integer seed. None is 0, so that all candidates of a search agree."""
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state)
    return 0 if random_state is None else int(check_random_state(random_state).randint(2**31))


def is_only_thread() -> bool:
    """Tell whether no other thread could draw, or notice that a generator is borrowed."""
    return threading.active_count() == 1


class OwnRandomness:
    """A seeded stream that stands in for the named global generators.

    Modules, datasets and skorch draw from those and offer no other way to be seeded.
    `generators` are further ones of the user's, which go on from where they are.
    """

    def __init__(
        self,
        device: torch.device = CPU,
        seed: int = 0,
        names: Sequence[str] = GENERATORS,
        generators: Sequence[torch.Generator] = (),
    ) -> None:
        self._device, self._names = device, [*names, *generators]
        self._states = [_seeded(name, seed, device) for name in self._names]

    @contextmanager
    def active(self) -> Iterator[None]:
        """Draw from this stream inside the block, and put the user's state back afterwards."""
        with _lock if self._names else nullcontext():
            users = self._swap(self._states)
            try:
                yield
            finally:
                self._states = self._swap(users)

    def _swap(self, states: list[Any]) -> list[Any]:
        before = [_get(name, self._device) for name in self._names]
        for name, state in zip(self._names, states, strict=True):
            _set(name, state, self._device)
        return before


class Draws:
    """Finds the global generators that some code draws from, and rewinds those alone.

    Make it before the code first runs. Other threads move the generators too, so where there are
    any, the code must also call one of torch's samplers or change its result.
    """

    def __init__(self, device: torch.device = CPU) -> None:
        self._device, self._alone = device, is_only_thread()
        self._before = {name: _get(name, device) for name in GENERATORS}

    def found(self, rerun: Callable[[], Any] | None) -> list[str]:
        """Return the generators' names. `rerun` repeats the code, if it can be, giving tensors."""
        used = [
            name
            for name, state in self._before.items()
            if _digest(_get(name, self._device)) != _digest(state)
        ]
        if used and not self._alone:
            used = self._confirmed(used, rerun) if rerun else []
        for name in used:
            _set(name, self._before[name], self._device)
        return used

    def _confirmed(self, moved: list[str], rerun: Callable[[], Any]) -> list[str]:
        with _SamplerCalls() as calls:
            rerun()
        sure = ["torch"] if calls.any and "torch" in moved else []
        if sure == moved:
            return sure
        results = set()
        for _ in range(2):
            with OwnRandomness(self._device, names=sure).active():
                results.add(fingerprint(rerun()))
        return sure if len(results) == 1 else moved


class _SamplerCalls(TorchFunctionMode):
    """Notes whether this thread asks torch for random numbers."""

    any = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        samples = _SAMPLERS.search(name) or ("dropout" in name and kwargs.get("training"))
        self.any |= bool(samples) and kwargs.get("generator") is None
        return function(*args, **kwargs)


def _seeded(name: Any, seed: int, device: torch.device) -> Any:
    if name == "python":
        return random.Random(seed).getstate()
    if name == "numpy":
        return np.random.RandomState(seed).get_state()
    if name == "torch":
        places = dict.fromkeys((CPU, device))
        return [torch.Generator(place).manual_seed(seed).get_state() for place in places]
    return name.get_state()


def _get(name: Any, device: torch.device) -> Any:
    if name == "python":
        return random.getstate()
    if name == "numpy":
        return np.random.get_state()  # noqa: NPY002
    if name != "torch":
        return name.get_state()
    others = [] if device == CPU else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *others]


def _set(name: Any, state: Any, device: torch.device) -> None:
    if name == "python":
        random.setstate(state)
    elif name == "numpy":
        np.random.set_state(state)  # noqa: NPY002
    elif name != "torch":
        name.set_state(state)
    else:
        torch.set_rng_state(state[0])
        if device != CPU:
            torch.get_device_module(device).set_rng_state(state[1], device)


def _digest(state: Any) -> Any:
    # Python's state is a tuple of plain numbers, which is quicker to compare than to hash.
    return state if isinstance(state[0], int) else fingerprint(state)
