"""From a user's X, y, groups and `cv` to the layers' activations and their `Validation`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .._inputs.containers import count_rows, is_array_like
from .._inputs.loaders import check_distinct_rows, keeps_order
from .._layers.extractor import LayerExtractor, Reading
from .._layers.tokens import is_token_targets
from .._utils.targets import Targets, encode
from .folds import (
    Fold,
    check_folds,
    check_groups,
    check_splitter,
    deal,
    fingerprints_of,
    has_copies,
    renumber,
    restrict,
    template_rows,
    users_folds,
)
from .tasks import make_task
from .validation import Validation


class LabelledLayers(NamedTuple):
    """Layers' activations, with what each is to be tested on."""

    reading: Reading
    validation: Validation
    held_out: str
    """What is held out together: "rows", "copies", "groups", "sentences" or "splits"."""
    rows: np.ndarray | None
    """The row of X that each row is from; None if a loader shuffled them."""


@dataclass
class ValidationSetup:
    """The parameters that say what layers are tested on. It serves one fit."""

    task: str
    class_weight: Any
    cv: Any
    seed: int

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.seed)

    def in_folds(self, validation: Validation, n_folds: int, repeats: int = 1) -> Validation:
        """Deal folds, unless there are some already. Each call deals alike."""
        return validation.in_folds(n_folds, repeats, copy.deepcopy(self._rng))

    def read(
        self,
        extractor: LayerExtractor,
        X: Any,
        y: Any,
        groups: Any,
        check: Callable[[Validation], None],
        fingerprints: np.ndarray | None = None,
    ) -> LabelledLayers:
        """Check all that can be checked, and only then run the network.

        `check` may refuse a validation, as soon as it is known.
        `fingerprints` are those of the user's rows, where X was made from them.
        """
        check_splitter(self.cv)
        check_distinct_rows(X)
        if not (isinstance(self.cv, str | Integral) or hasattr(self.cv, "split")):
            self.cv = list(self.cv)  # It is needed twice.
        groups = None if groups is None else check_groups(groups, count_rows(X))
        split = None
        if extractor.train_network:
            X, y = extractor.indexable(X, y)
            split = self._halves(X, y, groups)
        rows = None if split is None else split[1]
        if (y is not None or is_array_like(X) or split) and not is_token_targets(y):
            targets = encode(y, self.task)
            if count_rows(X) in (None, len(targets.values)):  # The extractor refuses the rest.
                check(self._validation(targets, rows, groups, None)[0])

        reading = extractor.fit_read(
            X,
            y,
            split=split,
            groups=groups,
            in_order=groups is not None or self._has_splitter,
            fingerprints=groups is None and fingerprints is None and not self._has_splitter,
        )
        copies = reading.fingerprints if fingerprints is None else fingerprints
        if reading.sentences is None:
            targets = encode(reading.y if split is None else y, self.task)
            validation, held_out = self._validation(targets, rows, groups, copies)
        else:
            n = count_rows(X) or int(reading.sentences.max()) + 1
            copies = (
                copies[reading.sentences] if copies is not None and has_copies(copies) else None
            )
            rows = reading.sentences if rows is None else rows[reading.sentences]
            validation, held_out = self._of_tokens(
                encode(reading.y, self.task), n, rows, groups, copies
            )
        check(validation)
        rows = np.arange(len(validation.clusters)) if rows is None else rows
        return LabelledLayers(reading, validation, held_out, rows if keeps_order(X) else None)

    @cached_property
    def _has_splitter(self) -> bool:
        return not isinstance(self.cv, str | Integral)

    def _halves(self, X: Any, y: Any, groups: np.ndarray | None) -> Fold:
        """Return the rows that train a template, and those that are analysed."""
        targets = None if is_token_targets(y) else encode(y, self.task)
        clusters = groups if groups is not None else fingerprints_of(X)
        if clusters is None or (groups is None and not has_copies(clusters)):
            clusters = np.arange(count_rows(y) or 0)
        strata = None if targets is None or targets.classes is None else targets.values
        if len(clusters) != count_rows(y):
            raise ValueError(f"X has {len(clusters)} rows, and y has {count_rows(y)}.")
        if self._has_splitter:
            values = None if targets is None else targets.values.reshape(len(clusters), -1)[:, 0]
            self.cv = users_folds(self.cv, len(clusters), values, groups)  # It may shuffle anew.
            training = template_rows(self.cv, clusters, strata, self._rng)
        else:
            training = deal(2, clusters, strata, self._rng)[0][1]
        return training, np.setdiff1d(np.arange(len(clusters)), training)

    def _validation(
        self, targets: Targets, rows: np.ndarray | None, groups: Any, copies: np.ndarray | None
    ) -> tuple[Validation, str]:
        n, values = len(targets.values), targets.values
        groups = None if groups is None else check_groups(groups, n)
        rows = np.arange(n) if rows is None else rows
        clusters, held_out = rows, "rows"
        if groups is not None:
            clusters, held_out = groups[rows], "groups"
        elif copies is not None and not self._has_splitter and has_copies(copies):
            clusters, held_out = copies, "copies"
        folds = self._users_folds(n, values[:, 0] if values.ndim == 2 else values, groups, rows)
        return self._joined(targets._replace(values=values[rows]), clusters, held_out, folds)

    def _of_tokens(
        self, targets: Targets, n: int, rows: np.ndarray, groups: Any, copies: np.ndarray | None
    ) -> tuple[Validation, str]:
        clusters, held_out = (rows if copies is None else copies), "sentences"
        if groups is not None:
            clusters, held_out = groups[rows], "groups"
        # A sentence has no one class, so a stratifying splitter finds them all alike.
        folds = self._users_folds(n, np.zeros(n), groups, rows)
        return self._joined(targets, clusters, held_out, folds)

    def _users_folds(self, n: int, y: Any, groups: Any, rows: np.ndarray) -> list[Fold] | None:
        return restrict(users_folds(self.cv, n, y, groups), rows) if self._has_splitter else None

    def _joined(
        self, targets: Targets, clusters: np.ndarray, held_out: str, folds: list[Fold] | None
    ) -> tuple[Validation, str]:
        validation = Validation(make_task(targets, self.class_weight), renumber(clusters))
        if folds is not None:
            check_folds(folds, validation.strata)
            return replace(validation, folds=folds), "splits"
        if isinstance(self.cv, Integral):
            return self.in_folds(validation, int(self.cv)), held_out
        if validation.observations.n_clusters < 2:
            what = "distinct rows" if held_out == "copies" else held_out
            raise ValueError(f"Holding out needs at least 2 {what}; there is only 1.")
        return validation, held_out
