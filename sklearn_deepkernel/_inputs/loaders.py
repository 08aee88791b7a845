"""What a DataLoader's settings say about the order, the randomness and the labels of its rows."""

import copy
from typing import Any

import skorch.dataset
import torch
from torch.utils import data


def keeps_order(X: Any) -> bool:
    """Tell whether X gives all its rows in their own order, as far as its settings show."""
    if not isinstance(X, data.DataLoader):
        return True
    if X.drop_last or not X.in_order:
        return False
    if isinstance(X.dataset, data.IterableDataset):
        return X.num_workers <= 1
    sampler: Any = X.sampler if X.batch_sampler is None else X.batch_sampler
    if type(sampler) is data.BatchSampler and not sampler.drop_last:
        sampler = sampler.sampler
    return isinstance(sampler, data.SequentialSampler | range | list)


def check_fixed_order(X: Any) -> None:
    """Refuse a DataLoader that does not give all its rows in the same order every time."""
    if not keeps_order(X):
        raise ValueError(
            "X is a DataLoader that shuffles or drops rows, so they would not line up with y or "
            "with the result. Use shuffle=False and drop_last=False. To fit or score on a "
            "shuffling loader, let it yield the labels and leave y out."
        )


def check_distinct_rows(X: Any) -> None:
    """Refuse a DataLoader that gives a row more than once, as it would land in two folds."""
    sampler = getattr(getattr(X, "batch_sampler", None), "sampler", None)
    oversamples = isinstance(sampler, data.RandomSampler) and len(sampler) > len(X.dataset)
    if getattr(sampler, "replacement", False) or oversamples:
        raise ValueError(
            "X is a DataLoader that draws rows with replacement, so copies of a row would be on "
            "both sides of a split. Use a loader with no sampler, and class_weight='balanced' "
            "if the sampler evened out the classes."
        )


def with_own_generator(X: Any) -> Any:
    """Keep a loader from drawing its workers' seed globally, as it does even if it has none."""
    if isinstance(X, data.DataLoader) and X.generator is None:
        X = copy.copy(X)
        X.generator = torch.Generator().manual_seed(0)
    return X


def generators_of(X: Any) -> list[torch.Generator]:
    """Return the generators that a loader and its sampler were given."""
    owners = [X, getattr(X, "sampler", None)] if isinstance(X, data.DataLoader) else []
    found = [getattr(owner, "generator", None) for owner in owners]
    return [one for one in found if isinstance(one, torch.Generator)]


def has_placeholder_labels(X: Any) -> bool:
    """Tell a skorch Dataset without y, which yields zeros in its place."""
    while isinstance(X, data.DataLoader | data.Subset):
        X = X.dataset
    return isinstance(X, skorch.dataset.Dataset) and X.y is None
