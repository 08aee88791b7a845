"""Look inside neural networks with kernels."""

from ._activations import LayerActivations, list_layers, read_layers
from ._cache import clear_cache
from ._comparison import NetworkComparison
from ._deep_kernel import deep_kernel
from ._display.cka import CKADisplay
from ._display.comparison import ComparisonDisplay
from ._display.error_curve import ErrorCurveDisplay
from ._display.layer_profile import LayerProfileDisplay
from ._display.spectrum import SpectrumDisplay
from ._features import DeepRBFFeatures
from ._initializer import SupervisedKernelInit
from ._kernel_pca import LayerKernelPCA
from ._monitor import LayerMonitor
from ._predictors import LayerKernelClassifier, LayerKernelRegressor
from ._relevant_dimension import KernelRelevantDimension
from ._similarity import layer_cka

__version__ = "0.2.0"

__all__ = [
    "CKADisplay",
    "ComparisonDisplay",
    "DeepRBFFeatures",
    "ErrorCurveDisplay",
    "KernelRelevantDimension",
    "LayerActivations",
    "LayerKernelClassifier",
    "LayerKernelPCA",
    "LayerKernelRegressor",
    "LayerMonitor",
    "LayerProfileDisplay",
    "NetworkComparison",
    "SpectrumDisplay",
    "SupervisedKernelInit",
    "clear_cache",
    "deep_kernel",
    "layer_cka",
    "list_layers",
    "read_layers",
]
