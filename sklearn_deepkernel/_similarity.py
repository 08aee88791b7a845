"""How alike two layers' representations are."""

from collections.abc import Sequence
from typing import Any

from sklearn.utils import Bunch

from ._inputs.loaders import check_fixed_order
from ._kernels.cka import cka, linear_sums, rbf_sums
from ._kpca.decomposition import Decomposition, KernelPCAParams
from ._layers.extractor import LayerExtractor, Reading
from ._utils.arrays import to_numpy
from ._utils.checks import check_choice, check_flag, check_fraction
from ._utils.modes import default_modes

_Layers = str | int | Sequence[str | int]


@default_modes()
def layer_cka(
    network: Any,
    X: Any,
    *,
    layers: _Layers = "auto",
    other_network: Any = None,
    other_layers: _Layers | None = None,
    other_X: Any = None,
    kernel: str = "rbf",
    quantile: float = 0.5,
    debiased: bool = True,
    pooling: Any = "auto",
    batch_size: int | str = "auto",
    dtype: Any = None,
    device: Any = None,
    cache: bool = True,
) -> Bunch:
    """Compare the layers of one network, or of two, by centred kernel alignment (CKA).

    CKA is the cosine between two centred kernel matrices of the same rows (Kornblith et al.,
    2019). It is 1 for representations that differ only by a rotation, a shift and a scale, and
    about 0 for unrelated ones. It needs no labels, and the layers may differ in width.

    No kernel matrix is ever held whole. Time is quadratic in the rows, or linear for the linear
    kernel once they are many more than the layers' columns.

    Parameters
    ----------
    network : name, nn.Module, fitted skorch net, Pipeline ending in one, or None
        A fixed network, as for :class:`LayerKernelPCA`. None means that X is the representation.
    X : array-like, dict, Dataset or DataLoader
        The network's input.
    layers : "auto", str, int or a sequence of them, default="auto"
        The layers that make the result's rows, as for :class:`KernelRelevantDimension`.
    other_network : same kinds as network, default=None
        The network whose layers make the columns. None means `network`.
    other_layers : same kinds as layers, default=None
        The layers that make the columns. None means `layers`.
    other_X : same kinds as X, default=None
        The same samples in the same order, as the other network takes them. None means X.
    kernel : {"rbf", "linear"}, default="rbf"
        The kernel on each layer.
    quantile : float, default=0.5
        Each layer's RBF width is this quantile of its non-zero pairwise distances (those of a
        fixed sample, for many rows). Lower values compare more local structure.
    debiased : bool, default=True
        Whether to use the unbiased HSIC (Song et al., 2012), which can be slightly negative.
        Without it, unrelated layers look alike when they are wide and the rows are few.
    pooling, batch_size, dtype, device, cache
        How both networks are read, as for :class:`LayerKernelPCA`.

    Returns
    -------
    Bunch
        ``cka``, an ndarray of shape (n_layers, n_other_layers), which is NaN for a layer that is
        the same for all rows; ``layers`` and ``other_layers``, the names of its rows and
        columns; and ``kernel``.

    See Also
    --------
    CKADisplay : Draws the result.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from sklearn_deepkernel import layer_cka
    >>> X = load_iris().data
    >>> layer_cka(None, X, other_X=5 - 3 * X[:, ::-1]).cka.round(6)
    array([[1.]])
    """
    check_choice("kernel", kernel, ["rbf", "linear"])
    check_fraction("quantile", quantile)
    check_flag("debiased", debiased)
    two_passes = not (other_network is None and other_layers is None and other_X is None)
    if two_passes:
        check_fixed_order(X)
        check_fixed_order(other_X)

    def read(network: Any, X: Any, layers: _Layers) -> Reading:
        extractor = LayerExtractor(network, layers, pooling, batch_size, dtype, device, cache)
        return extractor.fit_read(X)

    first = second = read(network, X, layers)
    matrices = list(first.activations.values())
    n_rows, fewest = len(matrices[0]), 4 if debiased else 2
    if n_rows < fewest:
        raise ValueError(f"CKA with debiased={debiased} needs {fewest} samples; X has {n_rows}.")
    if two_passes:
        second = read(
            network if other_network is None else other_network,
            X if other_X is None else other_X,
            layers if other_layers is None else other_layers,
        )
        matrices += second.activations.values()
        if len(matrices[-1]) != n_rows:
            raise ValueError(
                f"CKA compares the same samples, but the first network read {n_rows} and the "
                f"other {len(matrices[-1])}."
            )

    if kernel == "rbf":
        params = KernelPCAParams(cache=cache)
        sigmas = [
            Decomposition(rows, first.device, params).sigmas("auto", [quantile])[0]
            for rows in matrices
        ]
        sums = rbf_sums(matrices, sigmas, first.device)
    else:
        sums = linear_sums(matrices, first.device)
    similarities = cka(sums, debiased)[: len(first.activations), -len(second.activations) :]
    return Bunch(
        cka=to_numpy(similarities.contiguous()),
        layers=list(first.activations),
        other_layers=list(second.activations),
        kernel=kernel,
    )


layer_cka.__module__ = "sklearn_deepkernel"
