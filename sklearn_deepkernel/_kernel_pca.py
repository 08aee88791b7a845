"""Kernel PCA of one layer."""

from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from ._base import NetworkEstimator
from ._inputs.containers import count_rows
from ._kernels.rows import as_rows
from ._kpca.decomposition import Decomposition, KernelPCAParams
from ._kpca.projection import project, projection_state, scaled
from ._utils.arrays import to_numpy
from ._utils.checks import check_count, check_flag, check_fraction, check_positive
from ._utils.modes import default_modes
from ._utils.output import require_output
from ._utils.randomness import seed_of


class LayerKernelPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator):
    """Kernel PCA of one layer of a network.

    The default kernel is ``exp(-|f(x) - f(x')|² / 2σ²)``, where f maps a row to the layer's
    activations. Without a network that equals ``KernelPCA(kernel="rbf", gamma=1 / (2 * sigma**2))``
    up to signs. Sparse X stays sparse.

    Parameters
    ----------
    network : str, path, nn.Module, skorch net, Pipeline ending in one, or None, default=None
        A str or path is a Hugging Face name or folder. With that or a SentenceTransformer, X may be
        raw text, images or audio. The network is never trained or changed, unless `train_network`
        makes it a template, and its weights survive `clone`. With None, X is the representation.
    layer : str or int, default="output"
        "input", "output", a name from `list_layers`, or the index of a direct child.
    n_components : int, default=10
        Columns to return. Those past the kernel's numerical rank are zero.
    kernel : {"rbf", "laplace", "linear"}, default="rbf"
        "laplace" is ``exp(-|f(x) - f(x')| / σ)``, of the Euclidean distance. "linear" is
        ``f(x)·f(x')``, which has no width.
    standardize : bool, default=False
        Give each of the layer's columns unit variance first. `sigma` is then in those units.
    sigma : float or "auto", default="auto"
        The kernel's width. "auto" is a quantile of the non-zero distances between pairs of
        rows; beyond 1,024 rows, of a fixed-seed sample of that many.
    quantile : float, default=0.5
        The quantile that ``sigma="auto"`` takes.
    center : bool, default=True
        Centre the kernel. False decomposes it as Montavon et al. write it.
    whiten : bool, default=False
        Give each component a mean square of one, rather than its eigenvalue over the rows.
        Do this before a penalised model, or a search over `sigma` mostly tunes the penalty.
    solver : {"auto", "exact", "nystrom"}, default="auto"
        "auto" is exact up to 20,000 rows and Nyström's method beyond. Landmarks are added until
        the estimated error is under 5%; where they cannot get there, the exact solver takes over.
    train_network : bool, default=False
        Train a clone of the skorch net in each `fit`.
    pooling : {"auto", "flatten", "mean", "first", "last"} or callable, default="auto"
        How a sequence or a feature map becomes one row.
    batch_size : int or "auto", default="auto"
        Rows in each forward pass. It changes the result only through rounding.
    dtype : float32, float64 or None, default=None
        None keeps float64 activations in float64, and uses float32 for all else.
    device : str, torch.device or None, default=None
        Where to compute. None is where the network is.
    cache : bool, default=True
        Reuse distances and eigenvectors of equal activations, and within a search the
        activations too.
    random_state : int, RandomState or None, default=None
        Seeds a template and Nyström's landmarks. None is a fixed seed.
        The exact solver is deterministic.

    Attributes
    ----------
    eigenvalues_ : ndarray of shape (n_components,)
        In falling order.
    sigma_ : float
        The width that was used; infinite for the linear kernel.
    solver_ : {"exact", "nystrom"}
        The solver that was used.
    approximation_error_ : float
        Nyström's largest ``|Ku - λu| / λ``, estimated from exact rows of K. Zero if exact.
    module_ : nn.Module or None
        An eval-mode copy of the network.
    pooling_ : dict
        The layer's name, and the pooling that it got.

    References
    ----------
    Montavon, Braun and Müller (2011). Kernel Analysis of Deep Networks. JMLR 12, 2563-2581.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from torch import nn
    >>> from sklearn_deepkernel import LayerKernelPCA
    >>> X, _ = load_digits(return_X_y=True)
    >>> network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    >>> LayerKernelPCA(network, layer=1, n_components=5).fit_transform(X).shape
    (1797, 5)
    """

    __module__ = "sklearn_deepkernel"
    _kernel_features = "ordered"  # A scorer probes these columns as they are.

    def __init__(
        self,
        network: Any = None,
        *,
        layer: str | int = "output",
        n_components: int = 10,
        kernel: str = "rbf",
        standardize: bool = False,
        sigma: float | str = "auto",
        quantile: float = 0.5,
        center: bool = True,
        whiten: bool = False,
        solver: str = "auto",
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
        self.n_components = n_components
        self.kernel = kernel
        self.standardize = standardize
        self.sigma = sigma
        self.quantile = quantile
        self.center = center
        self.whiten = whiten
        self.solver = solver
        self.train_network = train_network
        self.pooling = pooling
        self.batch_size = batch_size
        self.dtype = dtype
        self.device = device
        self.cache = cache
        self.random_state = random_state

    @default_modes()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the layer's leading components. Only a template network uses y."""
        self._fit(X, y, in_order=False)
        return self

    @default_modes()
    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the rows' components, with shape (n_samples, n_components)."""
        return scaled(self._fit(X, y, in_order=True), self._projection["scales"])

    @default_modes()
    def transform(self, X: Any) -> np.ndarray:
        """Return the components of new rows, with shape (n_samples, n_components)."""
        extractor = self._fitted_extractor()
        components = partial(project, self._projection, self.cache)
        return extractor.apply(components, self._validate(X, reset=False))

    def _fit(self, X: Any, y: Any, *, in_order: bool) -> torch.Tensor:
        is_candidate = self._is_candidate
        extractor = self._new_extractor(self.layer, keep_sparse=True)
        check_count("n_components", self.n_components)
        if self.kernel != "linear":
            check_positive("sigma", self.sigma, also=["auto"])
        check_fraction("quantile", self.quantile)
        check_flag("whiten", self.whiten)
        params = KernelPCAParams(
            self.kernel,
            self.standardize,
            self.center,
            self.solver,
            seed_of(self.random_state),
            self.cache,
            searching=is_candidate,
        )
        k = int(self.n_components)
        params.require_memory(count_rows(X) or 0, k)
        require_output(count_rows(X), k, torch.float32)

        reading = extractor.fit_read(self._validate(X, reset=True), y, in_order=in_order)
        (rows,) = map(as_rows, reading.activations.values())
        if len(rows) == 1:
            raise ValueError("X has 1 sample, and kernel PCA needs at least 2.")
        decomposition = Decomposition(rows, reading.device, params)
        (self.sigma_,) = decomposition.sigmas(self.sigma, [self.quantile])
        (spectrum,) = decomposition.spectra([self.sigma_], k)

        values = to_numpy(spectrum.values[:k]) * spectrum.projection.kernel.variance
        self.eigenvalues_: np.ndarray = np.pad(values, (0, k - len(values)))
        self.solver_, self.approximation_error_ = spectrum.solver, spectrum.error(k)
        variances = np.full_like(self.eigenvalues_, len(rows)) if self.whiten else self.eigenvalues_
        self._projection = projection_state(decomposition, spectrum, np.sqrt(variances))
        self._keep_extractor(extractor)
        return spectrum.vectors

    @property
    def _n_features_out(self) -> int:
        return len(self.eigenvalues_)
