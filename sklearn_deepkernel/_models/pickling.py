"""The form in which a network is pickled."""

from collections.abc import Sequence
from typing import Any

from sklearn.pipeline import Pipeline
from skorch import NeuralNet
from torch import nn
from torch.nn.utils import parametrize

from .copies import replica
from .pretrained import bake_parametrizations
from .unwrapping import ends_in_skorch_net, feeding_steps, split_network, without_wrappers


def portable(network: Any) -> Any:
    """Return a fixed network with any fitted skorch net replaced by its bare module.

    A skorch net pickles its module with the standard pickler even inside cloudpickle, and
    workers then cannot find a class that was defined in ``__main__``.
    """
    steps, end = split_network(network)
    if not (isinstance(end, nn.Module) or ends_in_skorch_net(end, fitted=True)):
        return network
    if isinstance(end, NeuralNet):
        steps, end = [*steps, *(("net", step) for step in feeding_steps(end))], end.module_
    module = with_plain_weights(without_wrappers(end))
    return Pipeline([*steps, ("module", module)]) if steps else module


def with_plain_weights(module: nn.Module) -> nn.Module:
    """Return a copy without parametrizations, if there are any: torch cannot pickle them."""
    if not any(map(parametrize.is_parametrized, module.modules())):
        return module
    twin = replica(module)
    bake_parametrizations(twin)
    return twin


def pruned(module: nn.Module, calls: Sequence[str], n_reached: int) -> nn.Module:
    """Return a copy whose weights are empty in the modules after the first `n_reached` calls.

    `calls` names the modules in the order in which a whole forward pass first enters them. One
    that it never enters may still lend its weights to its parent, unless it is an unused decoder.
    """
    twin = replica(module)
    parts = dict(twin.named_modules())
    reached = {parts.get(name) for name in calls[:n_reached]}
    for name in parts.keys() & {*calls[n_reached:], "decoder"} - {*calls[:n_reached]}:
        for part in set(parts[name].modules()) - reached:
            for key, weight in list(part.named_parameters(recurse=False)):
                setattr(part, key, nn.Parameter(weight.new_empty(0), weight.requires_grad))
    return twin
