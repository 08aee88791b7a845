"""A progress bar that shows only where a person is watching."""

import sys
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def progress(
    steps: Iterable[T], total: int | None, description: str, verbose: bool | str
) -> Iterable[T]:
    """Wrap the steps in a bar. Under "auto" it appears after a second, if it would be seen."""
    if not (_someone_is_watching() if verbose == "auto" else verbose):
        return steps
    from tqdm.auto import tqdm  # Slow to import, and seldom needed.

    delay = 1.0 if verbose == "auto" else 0.0
    return tqdm(steps, description, total, leave=False, delay=delay)


def _someone_is_watching() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
