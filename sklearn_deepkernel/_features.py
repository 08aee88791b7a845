"""Explicit features of a deep kernel."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from torch import Generator, Tensor

from ._base import NetworkEstimator
from ._deep.activations import ACTIVATIONS
from ._deep.deep_features import (
    Level,
    default_sigma,
    default_tempering,
    fitted_levels,
    sampled_levels,
    write_features,
)
from ._deep.landmark_weights import cluster_centres
from ._deep_kernel import check_kernel_parameters
from ._init.sampling import (
    count_outputs,
    generator_for,
    goal_of,
    require_fitting_memory,
    sample_size,
    shuffled,
)
from ._inputs.sources import count_rows
from ._inputs.validation import validate
from ._layers.extractor import Reading, check_one_layer
from ._utils import memory
from ._utils.arrays import to_numpy, to_tensor
from ._utils.checks import check_choice, check_count
from ._utils.modes import default_modes
from ._utils.output import Output, require_output
from ._utils.targets import TASKS, Targets, encode

_ROWS_FOR_SIGMA = 400
_ROWS_PER_LANDMARK = 40


class DeepRBFFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator):
    """Explicit features of a deep kernel, in time linear in the rows.

    The first level has Gaussian weights, so at ``depth=1`` inner products estimate the RBF kernel.
    Each further level's weights are Gaussian combinations of landmarks' features (Mitrovic,
    Sejdinovic and Teh, 2017), and inner products estimate :func:`deep_kernel`.

    Parameters
    ----------
    network : None, torch module, skorch net or Pipeline, default=None
        The network whose layer is the input. None takes X itself, dense or sparse.
    layer : str or int, default="output"
        The layer to read; see :func:`list_layers`.
    n_components : int, default=1000
        The number of columns that come out, and of features at each level. A sampled first
        level that is hidden has up to twice as many, if the input is wide.
    depth : int, default=2
        The number of levels.
    sigma : float or "auto", default="auto"
        The width of the first level. ``"auto"`` is √depth times the median distance in a sample
        of the rows, or between the given ``landmarks``.
    activation : {"rbf", "relu", "erf"}, default="rbf"
        ``"rbf"`` is a cosine and a sine for each weight vector.
    method : {"sampled", "fitted"}, default="sampled"
        ``"fitted"`` needs y, and solves for the weights of every level as
        :class:`SupervisedKernelInit` does. It has no use for the next three parameters.
    n_landmarks : int, default=100
        The number of k-means centres that serve as landmarks.
    landmarks : like X, default=None
        Landmarks of your own, in place of the centres. They go through the network.
    tempering : float from 0 to 1 or "auto", default="auto"
        The coefficients have covariance G⁻ᵗ/M, with G the Gram matrix of the M landmarks. With 0,
        the paper's choice, each level squares the spectrum. ``"auto"`` is 1 - 0.5 / (depth - 1).
    task : {"auto", "classification", "regression"}, default="auto"
        How ``"fitted"`` reads y.
    max_samples : int or "auto", default="auto"
        The most rows that ``"fitted"`` uses. ``"auto"`` is 100,000, or fewer where a level's
        inputs and features would exceed 2²⁸ numbers.
    train_network : bool, default=False
        Whether ``network`` is a skorch template, of which each ``fit`` trains a clone.
    pooling : {"auto", "flatten", "mean", "first", "last"} or callable, default="auto"
        How a layer with several axes becomes one vector for each row.
    batch_size : int or "auto", default="auto"
        The number of rows in one forward pass.
    dtype : {None, "float32", "float64"}, default=None
        The dtype of arithmetic and output. None keeps float64, and makes all else float32.
    device : str or torch.device, default=None
        Where to compute. None means where the network is.
    cache : bool, default=True
        Whether to reuse a network's activations between fits on equal weights and rows.
    random_state : int, RandomState or None, default=None

    Attributes
    ----------
    sigma_ : float
    tempering_ : float or None
    landmarks_ : ndarray of shape (n_landmarks, width) or None
        The landmarks in the layer's space. Like ``tempering_``, None for fitted weights.
    module_ : torch.nn.Module or None
        The snapshot of the network.
    pooling_ : dict
        The layer's name, and the pooling that was chosen for it.
    n_features_in_ : int
    feature_names_in_ : ndarray of str

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn.linear_model import RidgeClassifier
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn_deepkernel import DeepRBFFeatures
    >>> X, y = load_digits(return_X_y=True)
    >>> model = make_pipeline(DeepRBFFeatures(random_state=0), RidgeClassifier())
    >>> model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.96
    True
    """

    __module__ = "sklearn_deepkernel"
    _kernel_features = "unordered"  # So a scorer probes the output with no second kernel.

    def __init__(
        self,
        network: Any = None,
        *,
        layer: str | int = "output",
        n_components: int = 1000,
        depth: int = 2,
        sigma: float | str = "auto",
        activation: str = "rbf",
        method: str = "sampled",
        n_landmarks: int = 100,
        landmarks: Any = None,
        tempering: float | str = "auto",
        task: str = "auto",
        max_samples: int | str = "auto",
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
        self.depth = depth
        self.sigma = sigma
        self.activation = activation
        self.method = method
        self.n_landmarks = n_landmarks
        self.landmarks = landmarks
        self.tempering = tempering
        self.task = task
        self.max_samples = max_samples
        self.train_network = train_network
        self.pooling = pooling
        self.batch_size = batch_size
        self.dtype = dtype
        self.device = device
        self.cache = cache
        self.random_state = random_state

    @default_modes()
    def fit(self, X: Any, y: Any = None) -> Self:
        """Choose the weights. y is needed for ``method="fitted"`` and for a template."""
        self._fit(X, y, keeps_rows=False)
        return self

    @default_modes()
    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the features of X from the same pass through the network."""
        rows = self._fit(X, y, keeps_rows=True)
        return self._features([rows], rows.shape[0])

    @default_modes()
    def transform(self, X: Any) -> np.ndarray:
        """Return the features of X, of shape (n_samples, n_components)."""
        blocks = self._fitted_extractor().iter_blocks(self._validate(X, reset=False))
        return self._features(
            (rows for block, _ in blocks for rows in block.values()), count_rows(X)
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.method == "fitted"
        return tags

    def _fit(self, X: Any, y: Any, *, keeps_rows: bool) -> Any:
        extractor = self._new_extractor(self.layer, keep_sparse=True)
        self._check_parameters()
        if keeps_rows:
            require_output(count_rows(X), self.n_components, torch.float32)
        X = self._validate(X, reset=True)
        if self.method == "fitted" and y is not None:
            self._encode(y)  # Bad targets are refused before the network runs.
        reading = extractor.fit_read(X, y, in_order=keeps_rows)
        if self.landmarks is not None and self.method == "sampled":
            own = validate(self, self.landmarks, reset=False, plain=self.network is None)
            (self._own_landmarks,) = (
                replace(extractor, keep_sparse=False).read(own).activations.values()
            )
        (rows,) = reading.activations.values()
        generator = generator_for(self.random_state)
        order = shuffled(rows.shape[0], generator)
        make = self._fit_levels if self.method == "fitted" else self._sample_levels
        levels, self.sigma_ = make(rows, order, reading, generator)
        self._levels = [[to_numpy(part) for part in level if part is not None] for level in levels]
        self._activation, self._n_features_out = self.activation, int(self.n_components)
        self._keep_extractor(extractor)
        return rows

    def _check_parameters(self) -> None:
        check_one_layer(self.layer)
        check_kernel_parameters(self.depth, self.sigma, self.activation, self.tempering)
        check_count("n_components", self.n_components)
        check_count("n_landmarks", self.n_landmarks)
        check_count("max_samples", self.max_samples, also=["auto"])
        if self.n_landmarks == 1 and self.depth > 1:
            raise ValueError("n_landmarks must be at least 2 where depth > 1; got 1.")
        check_choice("method", self.method, ["sampled", "fitted"])
        check_choice("task", self.task, TASKS)

    def _encode(self, y: Any) -> Targets:
        return encode(y, self.task)

    def _sigma(self, sample: Tensor) -> float:
        if isinstance(self.sigma, str):
            return default_sigma(sample, self.depth)
        return float(self.sigma)

    def _sample_levels(
        self, rows: Any, order: np.ndarray, reading: Reading, generator: Generator
    ) -> tuple[list[Level], float]:
        width, count = rows.shape[1], min(self.n_landmarks, len(order))
        if self.landmarks is not None:
            count = count_rows(self.landmarks) or 0
        memory.require(
            rows.dtype.itemsize * (width + count) * (3 * self.n_components + 4 * count),
            f"Drawing {self.n_components:,} features of width {width:,} on {count:,} landmarks",
            "Lower n_components or n_landmarks, or pool the layer.",
            reading.device,
        )
        landmarks, sigma = self._landmarks_and_sigma(rows, order, reading.device)
        auto = isinstance(self.tempering, str)
        tempering = default_tempering(self.depth) if auto else float(self.tempering)
        self.landmarks_: np.ndarray | None = to_numpy(landmarks)
        self.tempering_: float | None = tempering
        shape = ACTIVATIONS[self.activation], self.n_components, self.depth
        return sampled_levels(landmarks, *shape, sigma, tempering, generator), sigma

    def _landmarks_and_sigma(
        self, rows: Any, order: np.ndarray, device: torch.device
    ) -> tuple[Tensor, float]:
        if self.landmarks is not None:
            landmarks = vars(self).pop("_own_landmarks").to(device, copy=True)
            if self.depth > 1 and len(landmarks) == 1:
                raise ValueError("Features with depth > 1 need at least 2 landmarks; got 1.")
            return landmarks, self._sigma(landmarks)
        if len(order) == 1:
            raise ValueError("X has 1 sample; at least 2 are needed to centre and scale.")
        # One level only needs the landmarks' mean, and then they are plain rows.
        wanted = self.n_landmarks * (_ROWS_PER_LANDMARK if self.depth > 1 else 1)
        size = max(self.n_landmarks, sample_size("auto", wanted, 8 * rows.shape[1]))
        landmarks = cluster_centres(_take(rows, order[:size], device), self.n_landmarks)
        return landmarks, self._sigma(_take(rows, order[:_ROWS_FOR_SIGMA], device).to_dense())

    def _fit_levels(
        self, rows: Any, order: np.ndarray, reading: Reading, generator: Generator
    ) -> tuple[list[Level], float]:
        targets, (n_rows, width) = self._encode(reading.y), rows.shape
        stored = 3 * rows.nnz // n_rows if scipy.sparse.issparse(rows) else width
        order = order[: sample_size(self.max_samples, n_rows, stored + self.n_components)]
        sizes = len(order), stored, self.n_components, count_outputs(targets)
        require_fitting_memory(*sizes, rows.dtype.itemsize, reading.device)
        few = _take(rows, order[:_ROWS_FOR_SIGMA], reading.device).to_dense()
        sigma = self._sigma(few)
        sharpness = min(default_sigma(few, self.depth) / sigma, 1e6)
        self.landmarks_ = self.tempering_ = None
        return fitted_levels(
            _take(rows, order, reading.device),
            goal_of(targets, order, few),
            ACTIVATIONS[self.activation],
            self.n_components,
            self.depth,
            sharpness,
            generator,
        ), sigma

    def _features(self, parts: Iterable[Any], n_rows: int | None) -> np.ndarray:
        """Map consecutive parts of the layer."""
        device, n_columns = self._extractor.compute_device, self._n_features_out
        levels = [Level(*(to_tensor(part, device) for part in level)) for level in self._levels]
        activation, dtype = ACTIVATIONS[self._activation], levels[0].weight.dtype
        output = Output(n_rows, n_columns, dtype)
        for part in parts:
            stored = n_columns + (0 if scipy.sparse.issparse(part) else part.shape[1])
            for block in memory.blocks(part.shape[0], memory.block_rows(stored * dtype.itemsize)):
                rows = _take(part, block, device)
                write_features(rows, levels, activation, output.next(len(rows)))
        return output.array()


def _take(rows: Any, which: slice | np.ndarray, device: torch.device) -> Tensor:
    """Return some rows of a tensor or a CSR matrix, as a dense or a sparse tensor."""
    if isinstance(rows, Tensor):
        if isinstance(which, slice):
            return rows[which].to(device)
        taken = memory.empty((len(which), rows.shape[1]), rows.dtype, rows.device)
        return torch.index_select(rows, 0, to_tensor(which, rows.device), out=taken).to(device)
    part = rows[which].tocoo()
    indices = to_tensor(np.stack([part.row, part.col])).long()
    sparse = torch.sparse_coo_tensor(
        indices, to_tensor(part.data), part.shape, check_invariants=False
    )
    return sparse.to(device).coalesce()
