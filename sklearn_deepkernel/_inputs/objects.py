"""Loaders whose batches are objects, such as graphs, that go to ``forward`` whole.

The positions of the items stand in for them until ``forward`` is called. Unlike an object,
positions can be picked and repeated, which is how each layer's rows are found.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils import data

from .conversion import LABEL_KEYS, is_object, split_labels
from .signatures import Signature
from .tables import ITEMS, is_positional


def collates_objects(X: Any) -> bool:
    """Tell a DataLoader that joins its items into something other than rows of tensors."""
    if not isinstance(X, data.DataLoader) or X.collate_fn is data.default_collate:
        return False
    if X.batch_sampler is None or isinstance(X.dataset, data.IterableDataset) or not len(X):
        return False
    inputs, _ = _collated(X, [0, 0, 0])
    if isinstance(inputs, Mapping):  # The nodes of all the graphs, say, and their edges.
        return any(
            part.shape[:1] != (3,) if isinstance(part, Tensor) else is_object(part)
            for part in inputs.values()
            if part is not None
        )
    return is_object(inputs)


def positions_of(loader: Any) -> Iterator[tuple[dict[str, np.ndarray], Any]]:
    """Yield the positions of each batch's items, and their labels."""
    for positions in loader.batch_sampler:
        inputs, labels = _collated(loader, positions)
        if labels is None and isinstance(inputs, Mapping):
            labels = next((inputs[key] for key in LABEL_KEYS if key in inputs), None)
        if labels is None:
            labels = getattr(inputs, "y", None)  # Where PyTorch Geometric keeps them.
        one_each = labels is not None and len(labels) == len(positions)
        yield {ITEMS: np.array(positions)}, labels if one_each else None


def feed_objects(module: nn.Module, loader: Any) -> nn.Module:
    """Make the module take positions, and give ``forward`` those items as the loader joins them."""
    parameters = Signature.of(module).names

    def swap(_: nn.Module, args: tuple[Tensor], kwargs: Any) -> tuple[Any, Any]:
        def moved(value: Any) -> Any:
            return value.to(args[0].device) if hasattr(value, "to") else value

        inputs, _ = _collated(loader, args[0].tolist())
        if not isinstance(inputs, Mapping):
            return (moved(inputs),), {}
        named = {name: moved(part) for name, part in inputs.items() if name not in LABEL_KEYS}
        if all(map(is_positional, named)):
            return (tuple(named.values()) if len(parameters) > 1 else (list(named.values()),)), {}
        return ((), named) if named.keys() & parameters[:1] else ((named,), {})

    module.register_forward_pre_hook(swap, with_kwargs=True, prepend=True)
    return module


def _collated(loader: Any, positions: list[int]) -> tuple[Any, Any]:
    return split_labels(loader.collate_fn([loader.dataset[position] for position in positions]))
