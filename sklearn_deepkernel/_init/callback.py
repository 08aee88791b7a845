"""What a skorch net says about its module: which weights are frozen, loaded or new."""

import warnings

from skorch import NeuralNet
from skorch.callbacks import ParamMapper
from skorch.utils import freeze_parameter, unfreeze_parameter
from torch import nn

from .._models.feeding import device_of
from .._models.unwrapping import with_attributes
from .._utils.randomness import OwnRandomness

_LARGEST_INPUT_RMS = 5
_MARK = "_writes_when_last_trained"


def warn_if_unscaled(rms: float) -> None:
    """Warn of inputs so large that one step moves a unit by more than its own spread."""
    if rms > _LARGEST_INPUT_RMS:
        warnings.warn(
            f"The inputs are unscaled, with a root mean square of {rms:.3g}, so the first steps of "
            "training are likely to undo the start. Standardise X, for instance with a "
            "StandardScaler ahead of the net.",
            stacklevel=2,
        )


def frozen_in_first_epoch(net: NeuralNet) -> set[str]:
    """Return the parameters that the net's freezers would freeze, wherever they are listed."""
    history = type(net.history)()
    history.new_epoch()
    starting, frozen = with_attributes(net, history_=history), set()
    for _, mapper in net.callbacks_:
        if isinstance(mapper, ParamMapper):
            matches = mapper.filter_parameters(mapper.patterns, mapper.named_parameters(net))
            names, function = {name for name, _ in matches}, mapper.schedule(starting)
            if function is freeze_parameter:
                frozen |= names
            elif function is unfreeze_parameter:
                frozen -= names
    return frozen


def _count_writes(module: nn.Module) -> dict[str, int]:
    """Return how often each parameter was written to. torch's own initialisation writes once."""
    parameters = module.named_parameters()
    return {name: 0 if nn.parameter.is_lazy(one) else one._version for name, one in parameters}


def mark(module: nn.Module) -> None:
    """Note on the module that the callback has seen it, and its weights as they are now."""
    setattr(module, _MARK, _count_writes(module))


def is_marked(module: nn.Module) -> bool:
    """Tell a module that the callback has seen."""
    return hasattr(module, _MARK)


def may_be_trained(net: NeuralNet) -> bool:
    """Tell whether a module that was given as an instance was written to by someone else.

    There is no second one to compare it with, so that may also be an initialisation of its own.
    """
    writes = _count_writes(net.module_)
    rewritten = max(writes.values()) > 1 and writes != getattr(net.module_, _MARK, None)
    return rewritten and isinstance(net.module, nn.Module)


def loaded_parameters(net: NeuralNet) -> set[str]:
    """Return the parameters that were written to since the net made its module from a class.

    skorch tells no callback of ``load_params``, but a second module that is made in the same way
    shows how many writes the making takes.
    """
    writes = _count_writes(net.module_)
    if max(writes.values(), default=0) <= 1:
        return set()
    with OwnRandomness(device_of(net.module_), names=["torch"]).active():
        fresh = _count_writes(with_attributes(net).initialize_module().module_)
    return {name for name, count in writes.items() if count > fresh.get(name, count)}
