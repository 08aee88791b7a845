"""The natural stages of a network, which ``layers="auto"`` stands for."""

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from .._inputs.signatures import features_of
from .names import name_sites
from .probe import ShapeProbe
from .tracing import INPUT, OUTPUT, Site, Trace

# These may copy their input, but never change it.
_RESHAPES = (nn.Flatten, nn.Unflatten)


def natural_stages(probe: ShapeProbe) -> dict[str, Site]:
    """Return the input and the stages, by name and in execution order, without repeats."""
    probe.require_full_pass()
    seen = probe.trace.seen
    stages = _CallTree(probe).stages(OUTPUT)
    outputs = [OUTPUT] if OUTPUT in seen else [s for s in seen if not s.module and s.entry]
    origins = set()
    chosen = set()
    for site in (INPUT, *stages, *outputs):
        if probe.row_axis(site) is None or seen[site].origin in origins:
            continue
        if site != INPUT and site.side == "input" and not seen[site].dtype.is_floating_point:
            continue  # Ids, on their way to a list of embeddings.
        origins.add(seen[site].origin)
        # Of several inputs some may be row numbers or weights, which would give the labels away.
        if site == INPUT and (probe.takes_ids() or len(features_of(probe.sample)) > 1):
            continue
        if not _repeats_its_input(probe, site):
            chosen.add(site)
        elif not isinstance(probe.modules[site.module], _RESHAPES):
            origins.remove(seen[site].origin)  # It may still be what enters the first block.
    return {name: site for name, site in name_sites(probe.trace).items() if site in chosen}


def has_fixed_call_count(site: Site, trace: Trace, others: list[Trace | None]) -> bool:
    """Tell a stage from a step of a loop over the tokens, which other lengths call more or less."""
    passes = [trace, *(other for other in others if other and not other.error)]
    return len({sum(call.module == site.module for call in one.calls) for one in passes}) == 1


def _repeats_its_input(probe: ShapeProbe, site: Site) -> bool:
    if site.side == "input" or not site.module:
        return False
    entering = probe.trace.seen.get(site._replace(side="input"))
    unchanged = entering is not None and entering.origin == probe.trace.seen[site].origin
    return unchanged or isinstance(probe.modules[site.module], _RESHAPES)


class _CallTree:
    """Which module called which. Trunks are opened up, and blocks are taken whole."""

    def __init__(self, probe: ShapeProbe) -> None:
        self._calls = probe.trace.calls
        self._modules = probe.modules

    def stages(self, call: Site) -> list[Site]:
        found = []
        children = self._calls[call]
        first_block = next((child for child in children if self._in_list(child)), None)
        for child in children:
            if child == first_block:
                # GPT-2 adds its two embeddings outside any module.
                found.append(child._replace(side="input"))
            if self._is_trunk(child, children):
                found += self.stages(child)
            found.append(child)
        return found

    def _is_trunk(self, call: Site, siblings: list[Site]) -> bool:
        if not self._calls[call] or self._in_list(call):
            return False
        if len(siblings) == 1:
            return True
        module = self._modules[call.module]
        alike = sum(type(self._modules[other.module]) is type(module) for other in siblings)
        if isinstance(self._owner(call), nn.Sequential):
            return alike == 1 and self._runs_a_list(call)
        # Two alike are an encoder and a decoder, or features and a classifier. More are stages.
        if alike > 2:
            return False
        most = alike == 1 and 2 * self._size(call) > sum(map(self._size, siblings))
        holds_stages = any(self._calls[child] for child in self._calls[call])
        return (
            self._runs_a_list(call) or isinstance(module, nn.Sequential) or (most and holds_stages)
        )

    def _owner(self, call: Site) -> nn.Module:
        return self._modules[call.module.rpartition(".")[0]]

    def _in_list(self, call: Site) -> bool:
        owner = self._owner(call)
        return isinstance(owner, nn.ModuleList) and not isinstance(owner, ParametrizationList)

    def _runs_a_list(self, call: Site) -> bool:
        return any(self._in_list(child) or self._runs_a_list(child) for child in self._calls[call])

    def _size(self, call: Site) -> int:
        return 1 + sum(map(self._size, self._calls[call]))
