"""A network's layers: their names, and their plain activations."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from torch import Tensor

from ._base import NetworkEstimator
from ._inputs.tables import ITEMS
from ._layers.extractor import LayerExtractor
from ._layers.matrices import matrix_sites
from ._layers.names import name_sites
from ._layers.plans import input_tensor
from ._layers.probe import ShapeProbe
from ._models.copies import eval_copy
from ._models.steps import first_source
from ._models.unwrapping import unwrap
from ._utils.arrays import to_numpy
from ._utils.modes import default_modes


class LayerActivations(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator):
    """The pooled activations of one layer of a network, with no kernel.

    Parameters
    ----------
    network : name, nn.Module, skorch net, Pipeline ending in one, or None, default=None
        As in :class:`LayerKernelPCA`.
    layer : str or int, default="output"
        "input", "output", a name from :func:`list_layers`, or the index of a direct child.
    train_network, pooling, batch_size, dtype, device, cache, random_state
        How the network is read, as in :class:`LayerKernelPCA`.

    Attributes
    ----------
    module_ : nn.Module or None
        An eval-mode copy of the network.
    pooling_ : dict
        The layer's name, and the pooling that it got.

    See Also
    --------
    read_layers : Several layers, from one pass.

    Examples
    --------
    >>> import numpy as np
    >>> from torch import nn
    >>> from sklearn_deepkernel import LayerActivations
    >>> network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    >>> LayerActivations(network, layer="1").fit_transform(np.ones((5, 4))).shape
    (5, 8)
    """

    __module__ = "sklearn_deepkernel"

    def __init__(
        self,
        network: Any = None,
        *,
        layer: str | int = "output",
        train_network: bool = False,
        pooling: Any = "auto",
        batch_size: int | str = "auto",
        dtype: Any = None,
        device: Any = None,
        cache: bool = True,
        random_state: Any = None,
    ) -> None:
        self.network = network
        self.layer = layer
        self.train_network = train_network
        self.pooling = pooling
        self.batch_size = batch_size
        self.dtype = dtype
        self.device = device
        self.cache = cache
        self.random_state = random_state

    @default_modes()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Copy the network, and settle how the layer is read. Only a template uses y."""
        extractor = self._new_extractor(self.layer)
        self._keep_extractor(extractor.fit(self._validate(X, reset=True), y))
        return self

    @default_modes()
    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the activations, with shape (n_samples, width)."""
        extractor = self._new_extractor(self.layer)
        reading = extractor.fit_read(self._validate(X, reset=True), y, in_order=True)
        self._keep_extractor(extractor)
        return _only_layer(reading.activations).copy()  # It may be X's memory, or the cache's.

    @default_modes()
    def transform(self, X: Any) -> np.ndarray:
        """Return the activations of new rows, with shape (n_samples, width)."""
        return self._fitted_extractor().apply(_only_layer, self._validate(X, reset=False))

    @property
    def _n_features_out(self) -> int:
        (width,) = self._extractor.widths.values()
        return width


def _only_layer(block: dict[str, Tensor]) -> np.ndarray:
    (rows,) = block.values()
    return to_numpy(rows)


@default_modes()
def read_layers(
    network: Any,
    X: Any,
    y: Any = None,
    *,
    layers: str | int | Sequence[str | int] = "auto",
    pooling: Any = "auto",
    batch_size: int | str = "auto",
    dtype: Any = None,
    device: Any = None,
    verbose: bool | str = "auto",
) -> dict[str, np.ndarray]:
    """Read the pooled activations of several layers, in one forward pass.

    Parameters
    ----------
    network : name, nn.Module, fitted skorch net, Pipeline ending in one, or None
        A fixed network, as for :class:`LayerKernelPCA`. It is not changed.
    X : array-like, dict of array-likes, raw rows, Dataset or DataLoader
        Its input. A Hugging Face name also takes text, images or audio.
    y : array-like, default=None
        Targets for each token make each labelled token a row. Any other y only keeps an entry of
        X that equals it out of the layers.
    layers : "auto", str, int or a sequence of those, default="auto"
        As in :class:`KernelRelevantDimension`.
    pooling, batch_size, dtype, device, verbose
        How the network is read, as in :class:`KernelRelevantDimension`.

    Returns
    -------
    activations : dict of str to ndarray of shape (n_samples, width)
        In execution order. Beyond the memory budget they are backed by a temporary file.

    Examples
    --------
    >>> import numpy as np
    >>> from torch import nn
    >>> from sklearn_deepkernel import read_layers
    >>> network = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
    >>> {name: rows.shape for name, rows in read_layers(network, np.ones((5, 4))).items()}
    {'input': (5, 4), '0': (5, 8), '1': (5, 8)}
    """
    extractor = LayerExtractor(network, layers, pooling, batch_size, dtype, device, verbose=verbose)
    extractor.token_targets, extractor.keep_memory = y is not None, False
    activations = extractor.fit_read(X, y, in_order=True).activations
    return {name: to_numpy(rows) for name, rows in activations.items()}


@default_modes()
def list_layers(network: Any, X: Any) -> dict[str, tuple[int, ...]]:
    """List the layers of a network with their shapes, in execution order.

    Parameters
    ----------
    network : name, nn.Module, fitted skorch net, Pipeline, FrozenEstimator or None
        The network, in any form that the estimators take as a fixed one. It is not changed.
    X : array-like, dict of array-likes, raw rows, Dataset or DataLoader
        Its input, as for :func:`read_layers`. Only two rows are run through the network.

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
        sample = first_source(X, None, None, [])[0].sample()
        sites = matrix_sites(sample).items()
        return {name: tuple(input_tensor(sample, site.entry).shape[1:]) for name, site in sites}
    transformers, module = unwrap(network, X)
    module = eval_copy(module)
    source, _ = first_source(X, None, module, copy.deepcopy(transformers))
    sample = source.sample()
    probe = ShapeProbe(source.bind(module), sample)
    layers = {}
    origins = set()
    for name, site in name_sites(probe.trace).items():
        if probe.row_axis(site) is not None:
            origin = probe.trace.seen[site].origin
            if origin not in origins or not (site.side == "input" or site.entry):
                layers[name] = probe.row_shape(site)
            origins.add(origin)
    if not any(site.side == "output" for site in probe.trace.seen):
        probe.require_full_pass()
    if ITEMS in sample:
        return {name: shape for name, shape in layers.items() if name != "input"}
    return layers | {"input": tuple(input_tensor(sample).shape[1:])}


read_layers.__module__ = list_layers.__module__ = "sklearn_deepkernel"
