"""Layers' names, and finding the layers that a user asks for."""

import collections
import difflib
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from .probe import ShapeProbe
from .tracing import INPUT, OUTPUT, Site, Trace

_SHOWN = 6


def as_requests(layers: Any, parameter: str = "layers") -> list[str | int]:
    """Check that `layers` is one name, index or glob, or a sequence of them."""
    single = isinstance(layers, str) or not isinstance(layers, Collection)
    requests = [layers] if single else list(layers)
    if not requests or not all(
        isinstance(one, str | Integral) and not isinstance(one, bool) for one in requests
    ):
        accepted = "a layer's name or index" + (", or a list of them" * (parameter == "layers"))
        raise ValueError(f"{parameter} must be {accepted}; got {layers!r}.")
    return [str(one) if isinstance(one, str) else int(one) for one in requests]


def check_one_layer(layer: Any, found: Collection[str] = ()) -> None:
    """Refuse a request for several layers. Only the layers `found` tell a glob from a name."""
    as_requests(layer, "layer")
    if (
        not np.isscalar(layer)
        or layer == "auto"
        or (found and is_glob(layer) and layer not in found)
    ):
        raise ValueError(f"layer must be one layer's name or index; got {layer!r}.")


def is_glob(request: Any) -> bool:
    """Tell a pattern from a name or an index."""
    return isinstance(request, str) and any(char in request for char in "*?[")


def match_glob(pattern: str, names: Collection[str]) -> list[str]:
    """Match a pattern at its own depth, so that "blocks.*" is the blocks and not their parts.

    If nothing matches there, ``*`` crosses dots too.
    """
    matches = [name for name in names if fnmatchcase(name, pattern)]
    return [name for name in matches if name.count(".") == pattern.count(".")] or matches


def child_name(module: nn.Module, index: int) -> str:
    """Return the name of ``module[index]`` among the direct children."""
    children = [n for n, _ in module.named_modules(remove_duplicate=False) if n and "." not in n]
    if not -len(children) <= index < len(children):
        raise ValueError(
            f"Layer index {index} is out of range: the network has {len(children)} direct "
            f"children ({_listed(children)})."
        )
    return children[index]


def select_modules(module: nn.Module, layers: Any) -> list[str]:
    """Return the names in ``named_modules()`` that some names, indices and globs stand for."""
    known = [name for name, _ in module.named_modules() if name]
    selected = set()
    for request in as_requests(layers):
        name = child_name(module, request) if isinstance(request, int) else request
        pattern = is_glob(name) and name not in known
        found = match_glob(name, known) if pattern else [_first_name(module, name)]
        if not found or found[0] not in known:
            _refuse_unknown(module, name, known)
        selected.update(found)
    return [name for name in known if name in selected]


def name_sites(trace: Trace) -> dict[str, Site]:
    """Name every value of a trace, in execution order."""
    counts = collections.Counter(site.module for site in trace.calls)
    names = {"input": INPUT}
    for site in trace.seen:
        name = site.module or "output"
        # A module of the user's may be called "input" or "output" too.
        if counts[site.module] > 1 or site.module in ("input", "output"):
            name += f"@{site.call}"
        suffix = "input" if site.side == "input" else site.entry
        if site != INPUT:
            names.setdefault(f"{name}:{suffix}" if suffix else name, site)
    return names


def resolve(probe: ShapeProbe, requests: Sequence[str | int]) -> dict[str, Site]:
    """Return the sites that were asked for, by name and in execution order."""
    names = name_sites(probe.trace)
    readable = {name: site for name, site in names.items() if probe.row_axis(site)}
    chosen = set()
    for request in requests:
        if isinstance(request, int):
            request = _call_of_child(probe, request, names)
        if is_glob(request) and request not in names:
            probe.require_full_pass()
            found = _match_sites(request, readable)
        else:
            found = [request] if request in readable else []
        if not found:
            _refuse(probe, request, names, readable)
        chosen.update(found)
    return {name: site for name, site in readable.items() if name in chosen}


def _match_sites(pattern: str, sites: dict[str, Site]) -> list[str]:
    """Match the modules' names, which takes in all their calls; the suffix must be equal."""
    stem, _, suffix = pattern.partition(":")
    stems = {
        name: name.partition(":")[0] if "@" in stem else site.module
        for name, site in sites.items()
        if site.module and name.partition(":")[2] == suffix
    }
    matches = set(match_glob(stem, set(stems.values())))
    return [name for name in stems if stems[name] in matches]


def _first_name(module: nn.Module, name: str) -> str:
    """Return the name under which ``named_modules()`` lists a module that has several."""
    target = dict(module.named_modules(remove_duplicate=False)).get(name)
    return next((first for first, part in module.named_modules() if part is target), name)


def _call_of_child(probe: ShapeProbe, index: int, names: dict[str, Site]) -> str:
    module = probe.module
    name = _first_name(module, child_name(module, index))
    calls = probe.trace.calls[OUTPUT]
    in_sequence = isinstance(module, nn.Sequential) and len(calls) == len(module)
    wanted = [calls[index]] if in_sequence else [c for c in probe.trace.calls if c.module == name]
    return next((known for known, site in names.items() if [site] == wanted), name)


def _refuse(
    probe: ShapeProbe, request: str, names: dict[str, Site], readable: dict[str, Site]
) -> NoReturn:
    stem, _, suffix = request.partition(":")
    module_name = "" if stem == "output" else _first_name(probe.module, stem.partition("@")[0])
    modules = probe.modules
    outputs = [name for name in readable if ":" not in name]
    if module_name not in modules or not stem:
        _refuse_unknown(probe.module, request, outputs)
    probe.require_full_pass()
    if request in names:
        raise ValueError(
            f"Layer {request!r} does not give one row for each sample: on 2 rows its shape is "
            f"{probe.trace.seen[names[request]].shape}, and no single axis grows with the batch."
            f" The nearest layers that do are {_nearest(request, outputs)}."
        )
    own = [name for name, site in readable.items() if site.module == module_name and site != INPUT]
    calls = [site for site in probe.trace.calls if site.module == module_name]
    if len(calls) > 1 and "@" not in stem:
        choices = [name for name in own if name.partition(":")[2] == suffix]
        raise ValueError(
            f"Module {stem!r} is called {len(calls)} times in a forward pass. "
            f"Name one call: {_listed(choices or own)}."
        )
    if calls:
        raise ValueError(
            f"Layer {request!r} is not one tensor of the network. "
            f"Choose among {_listed(own) if own else _nearest(request, outputs)}."
        )
    if isinstance(modules[module_name], torch.jit.ScriptModule):
        raise ValueError(
            f"Module {stem!r} is TorchScript, which allows no hooks. Read its eager original, or "
            f"choose among {_nearest(request, outputs)}."
        )
    inside = match_glob(f"{module_name}.*", outputs)
    raise ValueError(
        f"Module {stem!r} ({type(modules[module_name]).__name__}) is never called in a forward "
        f"pass, so it has no activations. The nearest layers that are: "
        f"{_listed(inside) if inside else _nearest(request, outputs)}."
    )


def _refuse_unknown(module: nn.Module, request: str, known: list[str]) -> NoReturn:
    if request in dict(module.named_parameters()) or request in dict(module.named_buffers()):
        problem = f"{request!r} is a parameter or buffer, not a layer."
    else:
        problem = f"The network has no layer {'matching ' * is_glob(request)}{request!r}."
    raise ValueError(
        f"{problem} The nearest names are {_nearest(request, known)}; "
        "list_layers(network, X) gives them all."
    )


def _nearest(request: str, known: list[str]) -> str:
    endings = [name for name in known if name.endswith(f".{request}")]
    close = difflib.get_close_matches(request, known, n=_SHOWN - 1, cutoff=0)
    return _listed(list(dict.fromkeys(endings + close)))


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names[:_SHOWN])) + (", ..." if len(names) > _SHOWN else "")
