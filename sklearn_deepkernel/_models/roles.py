"""Which entries of X are targets or weights, and keeping those out of the layers."""

from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._inputs.conversion import as_array, is_ragged
from .._inputs.signatures import Signature
from .._inputs.sources import Source
from .._inputs.tables import BLANK, PLAIN, Batch, Table, without
from .._utils import memory
from .._utils.randomness import Draws
from .copies import replica
from .feeding import Casts, Feeder, device_of, possible_casts
from .outputs import main_tensor

_WEIGHTS = "sample_weight"
# Where no y is known to compare them with, these may hold it.
_LIKELY_TARGETS = ("y", "target", "targets")


def find_roles(source: Source, y: Any, module: nn.Module | None) -> dict[str, Any]:
    """Return the entries that are left out, and those for which the module gets a constant."""
    first = next(source.examples())
    entries = first.columns | first.aside
    roles: dict[str, Any] = {"left_out": [_WEIGHTS], "blank": {}}
    if len(entries) == 1 and not first.aside:
        return roles
    certain = {name for name in entries if name in first.aside or name == _WEIGHTS}
    has_y = y is not None or first.labels is not None
    certain |= _equal_to_y(source, y) if has_y else set()
    names = [n for n in entries if n in certain or (n in _LIKELY_TARGETS and not has_y)]
    if len(names) == len(entries):
        raise ValueError(f"X holds nothing but targets and weights: {', '.join(map(repr, names))}.")
    sample = Table(entries).sample()
    needs = {} if module is None or not names else _needs(module, sample, names)
    for name in names:
        if needs.get(name) != "values":
            roles["left_out"].append(name)
        elif name in certain:
            raise ValueError(
                f"X[{name!r}] holds targets or weights, by its name or because it equals y, and "
                "the network's layers change with it, so they would give the answer away. Take it "
                "out of X; or, if it is an input like any other, give it another name."
            )
        if needs.get(name) == "presence":
            roles["blank"][name] = (tuple(sample[name].shape[1:]), sample[name].dtype)
    return roles


def apply_roles(table: Table, roles: dict[str, Any]) -> Table:
    """Take out the targets and weights, and put in the constants that stand for them."""
    left_out, blanks = roles.get("left_out", []), roles.get("blank", {})
    if not blanks and table.columns.keys().isdisjoint(left_out):
        return table
    columns = without(table.columns, *left_out)
    for name, (shape, dtype) in blanks.items():
        given = (table.columns | table.aside).get(name)
        size = (table.n_rows, *shape) if given is None else given.shape
        columns[BLANK + name] = torch.ones((), dtype=dtype).expand(size)
    return Table(columns, table.labels)


def _equal_to_y(source: Source, y: Any) -> set[str]:
    """Compare all rows of a table, and those of a stream for as far as it can be held."""
    names: set[str] | None = None
    start = n_bytes = 0
    if is_ragged(y):
        return set()
    targets = None if y is None else np.atleast_1d(as_array(y))
    for table in source.peek():
        part = table.labels if targets is None else targets[start : start + table.n_rows]
        candidates = table.columns.keys() - {PLAIN} if names is None else names
        names = {name for name in candidates if _equal(table.columns[name], part)}
        start += table.n_rows
        n_bytes += sum(rows.nbytes for rows in table.take(slice(1)).values()) * table.n_rows
        if not names or not memory.fits(8 * n_bytes):
            break
    return names or set()


def _equal(column: Any, y: np.ndarray | None) -> bool:
    if y is None or not isinstance(column, np.ndarray | Tensor) or y.dtype.kind not in "biufO":
        return False
    values = as_array(column) if np.prod(column.shape) == y.size else None
    if values is None or len(values) != len(y) or np.ndim(y.flat[0]):
        return False
    if values.dtype.kind == y.dtype.kind == "f":  # One of them may have been cast to float32.
        return np.array_equal(values.ravel().astype(np.float32), y.ravel().astype(np.float32))
    return np.array_equal(values.ravel(), y.ravel())


def _needs(module: nn.Module, sample: Batch, names: list[str]) -> dict[str, str]:
    """Find the entries whose "values" reach a layer, and those whose "presence" alone is needed."""
    parameters, _, takes_any = Signature.of(module)
    unused = set() if takes_any or len(parameters) <= 1 else {*names} - {*parameters}
    batch = without(sample, *unused)
    if batch.keys().isdisjoint(names) or (given := _layer_values(module, batch)) is None:
        return {}
    needs = {}
    for name in [name for name in names if name in batch]:
        rest = without(batch, name)
        absent = _layer_values(module, rest)
        # The two rows' own values may be just those that change nothing, such as zeros.
        constants = (batch | {name: torch.full_like(batch[name], value)} for value in (0, 1))
        others = [_layer_values(module, one) for one in constants] + [absent]
        if not (any(others) and all(_same(given, other) for other in others)):
            needs[name] = "values"
        elif absent is None:
            needs[name] = "presence"
        else:
            batch = rest
    return needs


def _layer_values(module: nn.Module, batch: Batch) -> dict[str, list[Tensor]] | None:
    """Return what each module gives on this batch, or None if the network cannot run on it."""
    found: dict[str, list[Tensor]] = defaultdict(list)

    def note(name: str, result: Any) -> None:
        if isinstance(tensor := main_tensor(result), Tensor) and tensor.is_floating_point():
            found[name].append(tensor.clone())

    module = replica(module)
    for name, part in module.named_modules():
        if name and not isinstance(part, torch.jit.ScriptModule):
            part.register_forward_hook(lambda _, __, result, name=name: note(name, result))

    def run(casts: Casts) -> list[list[Tensor]]:
        found.clear()
        feeder = Feeder(module, casts)
        note("", feeder.call(feeder.cast(batch)))
        return list(found.values())

    for casts in possible_casts(batch):
        draws = Draws(device_of(module))
        try:
            run(casts)
        except Exception:
            draws.found(None)
            continue
        values = dict(found)
        draws.found(partial(run, casts))  # It rewinds them, so the next pass draws the same.
        return values
    return None


def _same(one: dict[str, list[Tensor]], other: dict[str, list[Tensor]] | None) -> bool:
    """Compare the modules that run either way. One that does not is a loss, or shows in others."""
    return other is None or all(
        a.shape == b.shape and (a.is_nested or torch.allclose(a, b, atol=1e-6, equal_nan=True))
        for name in one.keys() & other.keys()
        for a, b in zip(one[name], other[name], strict=False)
    )
