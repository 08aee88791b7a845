"""From what users pass as `network` to the bare module inside it."""

from typing import Any

import skorch.dataset
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from skorch import NeuralNet
from torch import nn

_UNINITIALISED = """\
network is a skorch net that has not been fitted. There are three ways on:
- To train a copy of it in every fit, set train_network=True.
- If it wraps a trained module, pass that module itself as network.
- If it was fitted but is a value in a parameter grid, scikit-learn's clone dropped its \
weights: put FrozenEstimator(net) in the grid."""


def split_network(network: Any) -> tuple[list[tuple[str, Any]], Any]:
    """Return the steps before the end of any Pipelines and FrozenEstimators, and that end."""
    if isinstance(network, FrozenEstimator):
        return split_network(network.estimator)
    if isinstance(network, Pipeline) and network.steps:
        name, last = network.steps[-1]
        inner_steps, end = split_network(last)
        return [*network.steps[:-1], *((f"{name}.{n}", step) for n, step in inner_steps)], end
    return [], network


def ends_in_skorch_net(estimator: Any, *, fitted: bool = False) -> bool:
    """Tell whether this is a skorch net, or a Pipeline or FrozenEstimator that ends in one."""
    _, end = split_network(estimator)
    return isinstance(end, NeuralNet) and (not fitted or end.initialized_)


def unwrap(network: Any) -> tuple[list[Any], nn.Module]:
    """Return a fixed network's fitted preprocessing steps and its bare module, uncopied."""
    steps, end = split_network(network)
    if isinstance(end, NeuralNet):
        if not end.initialized_:
            raise ValueError(_UNINITIALISED)
        check_feeds_rows_unchanged(end)
        end = end.module_
    if isinstance(end, type) and issubclass(end, nn.Module):
        raise TypeError(f"network is the class {end.__name__}; pass a trained instance of it.")
    if not isinstance(end, nn.Module):
        raise TypeError(
            "network must be None, a torch.nn.Module, a skorch net, or a Pipeline or "
            f"FrozenEstimator that ends in one; got {type(end).__name__}."
        )
    if any(map(nn.parameter.is_lazy, end.parameters())):
        raise ValueError("network has lazy layers that have no weights yet. Train it first.")
    if any(parameter.is_meta for parameter in end.parameters()):
        raise ValueError("network has weights on the meta device. Load it without offloading.")
    return transformers_of(steps), bare(end)


def check_feeds_rows_unchanged(net: NeuralNet) -> None:
    """Refuse a skorch net whose module may get something other than X."""
    if cause := _own_preprocessing(net):
        raise ValueError(
            f"This skorch net has its own {cause}, which may change X on its way to the module. "
            "Pass net.module_ as the network, with X as the module takes it; or move that step "
            "into the module, or into a Pipeline ahead of the net."
        )


def _own_preprocessing(net: NeuralNet) -> str | None:
    causes = {
        "dataset": net.dataset is not skorch.dataset.Dataset,
        "infer method": not net.infer.__module__.startswith("skorch."),
        "collate_fn": hasattr(net, "iterator_valid__collate_fn"),
    }
    return next((cause for cause, present in causes.items() if present), None)


def transformers_of(steps: list[tuple[str, Any]]) -> list[Any]:
    """Return the steps of a Pipeline that do something."""
    return [step for _, step in steps if step is not None and step != "passthrough"]


def preprocess(transformers: list[Any], X: Any) -> Any:
    """Take X through the steps ahead of the network."""
    for transformer in transformers:
        X = transformer.transform(X)
    return X


def bare(module: nn.Module) -> nn.Module:
    """Take off the wrappers of torch.compile, DataParallel and DistributedDataParallel."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return bare(module.module)
    compiled = module._modules.get("_orig_mod") if "_orig_mod" in module._modules else None
    return module if compiled is None else bare(compiled)


def portable(network: Any) -> Any:
    """Return a fixed network with any fitted skorch net replaced by its bare module.

    A skorch net pickles its module with the standard pickler even inside cloudpickle, and
    workers then cannot find a class that was defined in ``__main__``.
    """
    steps, end = split_network(network)
    if not (isinstance(end, nn.Module) or ends_in_skorch_net(end, fitted=True)):
        return network
    if isinstance(end, NeuralNet) and _own_preprocessing(end):
        return network  # A worker must refuse it too.
    module = bare(end.module_ if isinstance(end, NeuralNet) else end)
    return Pipeline([*steps, ("module", module)]) if steps else module
