"""From what users pass as `network` to the bare module inside it."""

from contextlib import suppress
from typing import Any

import skorch.dataset
import torch
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from skorch import NeuralNet
from torch import nn
from torch.utils.data import DataLoader

from .._inputs.processors import is_raw, kind_of
from .pretrained import is_name, load_model, load_processor, part_of_processor, tower_for

_FEEDING = ("get_dataset", "get_iterator", "evaluation_step", "infer")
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


def takes_raw_rows(network: Any) -> bool:
    """Tell a network that has a tokenizer or a processor of its own."""
    steps, end = split_network(network)
    return is_name(end) or any(map(kind_of, [end, *transformers_of(steps)[:1]]))


def unwrap(network: Any, X: Any = None, search: Any = None) -> tuple[list[Any], nn.Module]:
    """Return a fixed network's fitted preprocessing steps and its bare module, uncopied.

    A name is loaded, once for each `search`. X says which tower of a model such as CLIP is meant.
    """
    steps, end = split_network(network)
    transformers = transformers_of(steps)
    if is_name(end):
        return _load(end, transformers, X, search)
    if isinstance(end, NeuralNet):
        if not end.initialized_:
            raise ValueError(_UNINITIALISED)
        transformers, end = transformers + feeding_steps(end), end.module_
    if isinstance(end, type) and issubclass(end, nn.Module):
        raise TypeError(f"network is the class {end.__name__}; pass a trained instance of it.")
    if not isinstance(end, nn.Module):
        raise TypeError(
            "network must be None, a torch.nn.Module, a skorch net, a Hugging Face name or folder, "
            f"or a Pipeline or FrozenEstimator that ends in one; got {type(end).__name__}."
        )
    if any(map(nn.parameter.is_lazy, end.parameters())):
        raise ValueError("network has lazy layers that have no weights yet. Train it first.")
    if any(parameter.is_meta for parameter in end.parameters()):
        raise ValueError("network has weights on the meta device. Load it without offloading.")
    return [part_of_processor(step, end) for step in transformers], _with_truncation(
        without_wrappers(end)
    )


def _load(name: Any, steps: list[Any], X: Any, search: Any) -> tuple[list[Any], nn.Module]:
    own_processor = steps[-1] if steps and kind_of(steps[-1]) else None
    module = tower_for(load_model(name, search), X, own_processor)
    if own_processor is not None:
        return [*steps[:-1], part_of_processor(own_processor, module)], module
    # A folder without a processor will do for rows that have been through one.
    needed = not steps and X is not None and is_raw(X, text=module.main_input_name == "input_ids")
    with suppress(*(() if needed else (OSError, ValueError, ImportError))):
        steps = [*steps, load_processor(name, module, search)]
    return steps, module


def _with_truncation(module: Any) -> nn.Module:
    """Add the cut to ``truncate_dim``, which a SentenceTransformer makes outside ``forward``."""
    if kind_of(module) != "sentences" or module.truncate_dim is None:
        return module
    from sentence_transformers.sentence_transformer.modules import Dense

    kept = module.truncate_dim
    module = with_attributes(module, _modules=dict(module._modules), truncate_dim=None)
    eye = torch.eye(module.get_embedding_dimension())[:kept]
    with torch.device("meta"):  # Nothing is drawn there.
        cut = Dense(eye.shape[1], len(eye), bias=False, activation_function=nn.Identity())
    cut.linear.weight = nn.Parameter(eye.to(module.device, module.dtype))
    return module.append(cut)


def feeding_steps(net: NeuralNet) -> list[NeuralNet]:
    """Return the net without its module, as a step, if it may change X on its way there."""
    settings = net.get_params_for("iterator_valid").keys()
    plain = net.dataset is skorch.dataset.Dataset and net.iterator_valid is DataLoader
    if plain and not ("collate_fn" in settings or overrides(net, *_FEEDING)):
        return []
    dropped = ("module", "module_", "optimizer_", "history_", "train_split", "callbacks")
    return [with_attributes(net, **dict.fromkeys(dropped), callbacks_=[])]


def overrides(net: NeuralNet, *names: str) -> bool:
    """Tell whether any of these methods is the user's, and not skorch's."""
    return any(not getattr(getattr(net, n), "__module__", "").startswith("skorch.") for n in names)


def with_attributes(original: Any, **attributes: Any) -> Any:
    """Return a shallow copy with other attributes. ``copy.copy`` would pickle a net's module."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **attributes)
    return twin


def transformers_of(steps: list[tuple[str, Any]]) -> list[Any]:
    """Return the steps of a Pipeline that do something."""
    return [step for _, step in steps if step is not None and step != "passthrough"]


def preprocess(transformers: list[Any], X: Any) -> Any:
    """Take X through the steps ahead of the network."""
    for transformer in transformers:
        X = transformer.transform(X)
    return X


def without_wrappers(module: nn.Module) -> nn.Module:
    """Take off the wrappers of torch.compile, DataParallel and DistributedDataParallel."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return without_wrappers(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else without_wrappers(compiled)
