"""Ways in which labels or wrong activations could reach a plausible curve."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import KFold
from skorch import NeuralNetClassifier
from torch import nn
from torch.utils import data

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA, list_layers

LABELS = torch.arange(40) % 2
TRAINING = {"criterion": nn.CrossEntropyLoss, "max_epochs": 1, "train_split": None, "verbose": 0}
TRAVELS = pytest.mark.parametrize(
    "travel",
    [lambda estimator: estimator, clone, lambda estimator: pickle.loads(pickle.dumps(estimator))],
    ids=["as it is", "cloned", "pickled"],
)


def analyse(X, y=None, network=None, **parameters):
    return KernelRelevantDimension(network, n_components=[2], **parameters).fit(X, y)


@TRAVELS
def test_a_template_whose_module_was_trained_in_place_is_refused(rows, mlp, travel):
    template = NeuralNetClassifier(mlp, **TRAINING).fit(rows, LABELS)
    with pytest.raises(ValueError, match="has been fitted"):
        travel(LayerKernelPCA(template, train_network=True)).fit(rows, LABELS)


def test_rows_drawn_with_replacement_are_refused(rows):
    sampler = data.WeightedRandomSampler([1] * 40, 40)
    with pytest.raises(ValueError, match=r"replacement.*class_weight"):
        analyse(data.DataLoader(data.TensorDataset(rows, LABELS), 8, sampler=sampler))


def test_shuffled_rows_have_no_positions_but_keep_their_targets(rows):
    dataset = data.TensorDataset(rows + 9 * LABELS[:, None], LABELS)
    analysis = analyse(data.DataLoader(dataset, 8, shuffle=True))
    assert analysis.analysed_rows_ is None
    assert_array_equal(analysis.denoised_targets_[0], analysis.targets_)


def test_a_dataset_that_shuffles_by_itself_is_not_paired_with_y(rows):
    class Reversed(data.IterableDataset):
        def __iter__(self):
            return zip(rows.flip(0), LABELS.flip(0), strict=True)

    with pytest.raises(ValueError, match="another order"):
        analyse(Reversed(), LABELS)


def test_what_travels_with_the_rows_stays_out_of_the_input(rows, mlp):
    class TakesBatch(nn.Module):
        def __init__(self):
            super().__init__()
            self.mlp = mlp

        def forward(self, batch):
            return self.mlp(batch["x"])

    X = {"x": rows, "target": LABELS, "sample_weight": LABELS + 1.0}
    with_labels = analyse(X, LABELS, TakesBatch(), layers="input")
    assert_allclose(with_labels.cv_errors_, analyse(rows, LABELS).cv_errors_)
    assert "input" not in analyse(X | {"index": torch.arange(40)}, LABELS, TakesBatch()).layers_


def test_features_named_like_bookkeeping_are_kept(rows):
    assert list_layers(None, {"length": rows[:, 0], "masked_image": rows})["input"] == (7,)


def test_targets_of_the_inputs_shape_stay_out_of_a_fold_of_a_dataset(rows):
    fold = list(zip(rows, torch.randn_like(rows), strict=True))
    assert_allclose(LayerKernelPCA().fit_transform(fold), LayerKernelPCA().fit_transform(rows))


def test_timestamps_keep_their_digits():
    X = np.random.default_rng(0).integers(100, size=(60, 2))
    late = LayerKernelPCA().fit_transform(X + 1_700_000_000)
    assert_allclose(late, LayerKernelPCA().fit_transform(X), atol=1e-4)


def test_scaling_by_the_batchs_maximum_is_refused(rows):
    class Scales(nn.Module):
        def forward(self, x):
            return x / x.abs().max()

    with pytest.raises(ValueError, match="other rows of its batch"):
        LayerKernelPCA(Scales()).fit(rows)


def test_steps_that_the_network_flattens_are_not_averaged(rows):
    network = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))
    assert LayerKernelPCA(network, layer=1).fit(rows.view(40, 3, 2)).pooling_ == {"1": "flatten"}


def test_folds_that_hold_out_whole_classes_are_refused():
    with pytest.raises(ValueError, match="StratifiedKFold"):
        analyse(*load_iris(return_X_y=True), cv=KFold(3))
