"""Explicit features of a deep kernel."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from torch import Generator, Tensor

from ._base import NetworkEstimator
from ._deep.activations import ACTIVATIONS
from ._deep.closed_form import DeepKernel, build_deep_kernel, resolve_tempering
from ._deep.draws import generator_for, shuffled
from ._deep.fitted_weights import require_fitting_memory, sample_size
from ._deep.landmark_weights import cluster_centres
from ._deep.levels import fitted_levels, sampled_level, write_features
from ._deep.objectives import count_outputs, objective_for
from ._deep.scaling import default_sigma, resolve_sigma, rows_for_scales, usable_sigma
from ._deep_kernel import check_kernel_parameters
from ._inputs.containers import count_rows
from ._inputs.validation import validate
from ._layers.extractor import Reading
from ._utils import memory
from ._utils.arrays import to_numpy, to_tensor
from ._utils.checks import check_choice, check_count
from ._utils.modes import default_modes
from ._utils.output import Output, require_output
from ._utils.targets import TASKS, encode

_ROWS_PER_LANDMARK = 40


class DeepRBFFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NetworkEstimator):
    """Explicit features of a deep kernel, in time linear in the rows.

    At ``depth=1`` the weights are Gaussian, and inner products estimate the RBF kernel. Deeper,
    each unit is a Gaussian combination of a row's similarities to landmarks under the kernel
    below (Mitrovic, Sejdinovic and Teh, 2017), and inner products estimate :func:`deep_kernel`.

    Parameters
    ----------
    network : name, nn.Module, skorch net, Pipeline ending in one, or None, default=None
        As in :class:`LayerKernelPCA`. None takes X itself, dense or sparse.
    layer : str or int, default="output"
        The layer to read; see :func:`list_layers`.
    n_components : int, default=1000
        The number of columns that come out, and of features at each fitted level.
    depth : int, default=2
        The number of levels.
    sigma : float, array-like of shape (width,) or "auto", default="auto"
        The width of the first level, in the units of X. ``"auto"`` follows the median distance
        between rows, or between the given ``landmarks``. It standardises the columns, unless
        they are many and share a unit, as pixels do.
    activation : {"rbf", "relu", "erf"}, default="rbf"
        ``"rbf"`` is a cosine and a sine for each weight vector.
    method : {"sampled", "fitted"}, default="sampled"
        ``"fitted"`` needs y, and solves for the weights of every level as
        :class:`SupervisedKernelInit` does. It has no use for the next three parameters.
    n_landmarks : int or "auto", default="auto"
        The number of k-means centres that serve as landmarks. ``"auto"`` is a tenth of the
        rows, from 100 to 200.
    landmarks : like X, default=None
        Landmarks of your own, in place of the centres. They go through the network.
    tempering : float from 0 to 1 or "auto", default="auto"
        The coefficients have covariance G⁻ᵗ/M, with G the Gram matrix of the M landmarks. With 0,
        the paper's choice, each level squares the spectrum. ``"auto"`` is 1 - 0.4 / (depth - 1).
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
        Whether to reuse a network's activations within a search.
    random_state : int, RandomState or None, default=None
        Seeds the weights and the sample of rows. None is a fixed seed.

    Attributes
    ----------
    sigma_ : float or ndarray of shape (width,)
        The first level's width: one number, or one for each column.
    tempering_ : float or None
        The t that was used.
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
        sigma: Any = "auto",
        activation: str = "rbf",
        method: str = "sampled",
        n_landmarks: int | str = "auto",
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
        self._fit(X, y, will_transform=False)
        return self

    @default_modes()
    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit, and return the features of X from the same pass through the network."""
        rows = self._fit(X, y, will_transform=True)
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

    def _fit(self, X: Any, y: Any, *, will_transform: bool) -> Any:
        extractor = self._new_extractor(self.layer, keep_sparse=True)
        self._check_parameters()
        if will_transform:
            require_output(count_rows(X), self.n_components, torch.float32)
        X = self._validate(X, reset=True)
        if self.method == "fitted" and y is not None:
            encode(y, self.task)  # Bad targets are refused before the network runs.
        reading = extractor.fit_read(X, y, in_order=will_transform)
        (rows,) = reading.activations.values()
        generator = generator_for(self.random_state)
        order = shuffled(rows.shape[0], generator)
        if self.method == "fitted":
            self._fit_weights(rows, order, reading, generator)
        elif self.landmarks is None:
            self._sample_weights(*self._cluster(rows, order, reading.device), generator)
        else:
            given = validate(self, self.landmarks, reset=False, plain=self.network is None)
            (landmarks,) = replace(extractor, keep_sparse=False).read(given).activations.values()
            landmarks = landmarks.to(reading.device, copy=True)
            sigma = resolve_sigma(self.sigma, landmarks, self.depth)
            self._sample_weights(landmarks, sigma, generator)
        self._activation, self._n_features_out = self.activation, int(self.n_components)
        self._keep_extractor(extractor)
        return rows

    def _check_parameters(self) -> None:
        check_kernel_parameters(self.depth, self.sigma, self.activation, self.tempering)
        if np.isscalar(self.landmarks):
            raise ValueError(
                f"landmarks must be rows like those of X; got {self.landmarks!r}. To choose their "
                "number, set n_landmarks."
            )
        check_count("n_components", self.n_components)
        check_count("n_landmarks", self.n_landmarks, also=["auto"])
        check_count("max_samples", self.max_samples, also=["auto"])
        check_choice("method", self.method, ["sampled", "fitted"])
        check_choice("task", self.task, TASKS)

    def _cluster(self, rows: Any, order: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return k-means centres, which are found in units of σ, and σ."""
        n_rows, width = rows.shape
        if n_rows == 1:
            raise ValueError("X has 1 sample; at least 2 are needed to centre and scale.")
        automatic = min(max(n_rows // 10, 100), 200)
        count = min(automatic if self.n_landmarks == "auto" else int(self.n_landmarks), n_rows)
        self._require_memory(count, width, device)
        few = _take(rows, order[: rows_for_scales(width)], device).to_dense()
        sigma = resolve_sigma(self.sigma, few, self.depth)
        # One level only needs the landmarks' mean, and then they are plain rows.
        wanted = min(count * _ROWS_PER_LANDMARK, sample_size("auto", 8 * width))
        sample = _take(rows, order[: max(count, wanted * (self.depth > 1))], device)
        scales = usable_sigma(sigma, few) if sigma.ndim else few.new_ones(())
        return cluster_centres(sample, count, scales.to(few)), sigma

    def _require_memory(self, n_landmarks: int, width: int, device: torch.device) -> None:
        n_inputs = width if self.depth == 1 else n_landmarks
        memory.require(
            8 * (2 * n_inputs * self.n_components + 4 * n_landmarks * (width + n_inputs)),
            f"Drawing {self.n_components:,} features on {n_landmarks:,} × {width:,} landmarks",
            "Lower n_components or n_landmarks, or pool the layer.",
            device,
        )

    def _sample_weights(self, landmarks: Tensor, sigma: Tensor, generator: Generator) -> None:
        if self.depth > 1 and len(landmarks) == 1:
            raise ValueError("Features with depth > 1 need at least 2 landmarks; got 1.")
        self._require_memory(len(landmarks), landmarks.shape[1], landmarks.device)
        activation = ACTIVATIONS[self.activation]
        tempering = resolve_tempering(self.tempering, self.depth)
        kernel = build_deep_kernel(landmarks, activation, self.depth, sigma, tempering)
        level = sampled_level(kernel, activation, self.n_components, landmarks, generator)
        self._kernel = _map(lambda t: to_numpy(t.to(landmarks)), kernel) if kernel.roots else None
        self._levels, self.sigma_ = _map(to_numpy, [level]), to_numpy(sigma)[()]
        self.landmarks_: np.ndarray | None = to_numpy(landmarks)
        self.tempering_: float | None = tempering

    def _fit_weights(
        self, rows: Any, order: np.ndarray, reading: Reading, generator: Generator
    ) -> None:
        targets, (n_rows, width) = encode(reading.y, self.task), rows.shape
        stored = 3 * rows.nnz // n_rows if scipy.sparse.issparse(rows) else width
        order = order[: sample_size(self.max_samples, stored + self.n_components)]
        sizes = len(order), stored, self.n_components, count_outputs(targets)
        require_fitting_memory(*sizes, rows.dtype.itemsize, reading.device)
        few = _take(rows, order[: rows_for_scales(width)], reading.device).to_dense()
        automatic = default_sigma(few, self.depth)
        sigma = (
            automatic if isinstance(self.sigma, str) else resolve_sigma(self.sigma, few, self.depth)
        )
        ratios = automatic / sigma
        sharpness = min(float(ratios.norm()) / ratios.numel() ** 0.5, 1e6)
        levels = fitted_levels(
            _take(rows, order, reading.device),
            objective_for(targets, order, few),
            ACTIVATIONS[self.activation],
            self.n_components,
            self.depth,
            sharpness,
            generator,
        )
        self._levels, self.sigma_ = _map(to_numpy, levels), to_numpy(sigma)[()]
        self._kernel = self.landmarks_ = self.tempering_ = None

    def _features(self, parts: Iterable[Any], n_rows: int | None) -> np.ndarray:
        """Map consecutive parts of the layer."""
        device, n_columns = self._extractor.compute_device, self._n_features_out
        on_device = partial(to_tensor, device=device)
        kernel = DeepKernel(*_map(on_device, self._kernel)) if self._kernel else None
        levels = _map(on_device, self._levels)
        activation, dtype = ACTIVATIONS[self._activation], levels[0][0].dtype
        output = Output(n_rows, n_columns, dtype)
        for part in parts:
            stored = n_columns + (0 if scipy.sparse.issparse(part) else part.shape[1])
            for block in memory.blocks(part.shape[0], memory.block_rows(stored * dtype.itemsize)):
                rows = _take(part, block, device)
                write_features(rows, kernel, levels, activation, output.next(len(rows)))
        return output.array()


def _map(function: Callable[[Any], Any], nested: Any) -> Any:
    """Convert the arrays in nested sequences, which become plain lists."""
    is_sequence = isinstance(nested, list | tuple)
    return [_map(function, part) for part in nested] if is_sequence else function(nested)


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
