"""The layers of a network, for a person to choose from."""

from typing import Any

from .copies import eval_copy
from .names import name_sites
from .plans import input_tensor
from .sources import open_source
from .survey import Survey
from .unwrapping import preprocess, unwrap


def list_layers(network: Any, X: Any) -> dict[str, tuple[int, ...]]:
    """List the layers of a network with their shapes, in execution order.

    Parameters
    ----------
    network : torch.nn.Module, fitted skorch net, Pipeline, FrozenEstimator or None
        The network, in any form that the estimators take as a fixed one. It is not changed.
    X : array-like, dict of array-likes, Dataset or DataLoader
        Its input. Only two rows are run through the network.

    Returns
    -------
    layers : dict of str to tuple of int
        The shape of one row before pooling, for each name that ``layer`` accepts. A name such
        as ``"fc2:input"`` is listed where no module returns that value, as after ``F.relu``.

    Examples
    --------
    >>> import numpy as np
    >>> from torch import nn
    >>> from sklearn_deepkernel import list_layers
    >>> network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> list_layers(network, np.ones((5, 4)))
    {'input': (4,), '0': (8,), '1': (8,), '2': (3,), 'output': (3,)}
    """
    if network is None:
        return {"input": tuple(input_tensor(open_source(X).sample()).shape[1:])}
    transformers, module = unwrap(network)
    sample = open_source(preprocess(transformers, X), module).sample()
    survey = Survey(eval_copy(module), sample)
    layers = {}
    origins = set()
    for name, site in name_sites(survey.trace).items():
        if survey.row_axis(site) is not None:
            origin = survey.trace.seen[site].origin
            if origin not in origins or not (site.side == "input" or site.entry):
                layers[name] = survey.row_shape(site)
            origins.add(origin)
    if not any(site.side == "output" for site in survey.trace.seen):
        survey.require_full_pass()
    return layers | {"input": tuple(input_tensor(sample).shape[1:])}


list_layers.__module__ = "sklearn_deepkernel"
