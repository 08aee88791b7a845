import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from skorch import NeuralNetClassifier
from skorch.helper import SliceDict
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sklearn_deepkernel import DeepRBFFeatures, KernelRelevantDimension, LayerKernelPCA

ESTIMATORS = {
    "LayerKernelPCA": lambda network, layer, **more: LayerKernelPCA(
        network, layer=layer, n_components=3, random_state=0, **more
    ),
    "KernelRelevantDimension": lambda network, layer, **more: KernelRelevantDimension(
        network, layers=[layer], n_components=[3], quantiles=[0.5], cv=2, **more
    ),
    "DeepRBFFeatures": lambda network, layer, **more: DeepRBFFeatures(
        network, layer=layer, n_components=8, random_state=0, **more
    ),
}


@pytest.fixture(params=ESTIMATORS)
def make(request):
    return ESTIMATORS[request.param]


@pytest.fixture
def labels(rows):
    return (rows[:, 0] > 0).long().numpy()


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("form", [np.asarray, lambda X: {"input": X}, lambda X: DataLoader(X, 7)])
def test_a_layer_is_treated_like_its_activations(make, mlp, rows, labels, form):
    hidden = mlp[:2](rows).detach().numpy()
    expected = make(None, "input").fit(hidden, labels).transform(hidden[:9])
    estimator = clone(make(mlp, 1, batch_size=16)).fit(form(rows), labels)
    mlp[0].weight.data.zero_()
    assert_same(pickle.loads(pickle.dumps(estimator)).transform(form(rows[:9])), expected)


def test_a_shuffling_loader_can_be_fitted_but_not_transformed(make, mlp, rows, labels):
    loader = DataLoader(TensorDataset(rows, torch.tensor(labels)), 7, shuffle=True)
    estimator = make(mlp, "1").fit(loader)
    assert len(estimator.transform(rows)) == len(rows)
    for method in (estimator.transform, estimator.fit_transform):
        with pytest.raises(ValueError, match="shuffles"):
            method(loader)


def test_a_shuffling_loader_keeps_each_label_with_its_row():
    X = torch.randn(60, 2) + 20 * (torch.arange(60) % 2)[:, None]
    loader = DataLoader(TensorDataset(X, torch.arange(60) % 2), 7, shuffle=True)
    analysis = KernelRelevantDimension(n_components=[2]).fit(loader)
    assert analysis.cv_errors_.max() == 0
    assert analysis.score(loader) == 0


def test_a_template_is_trained_and_searched_on_text_labels(make, rows, labels):
    net = NeuralNetClassifier(
        nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2)),
        criterion=nn.CrossEntropyLoss,
        max_epochs=20,
        train_split=None,
        verbose=0,
    )
    pipeline = make_pipeline(make(net, "output", train_network=True), RidgeClassifier(0.01))
    grid = {f"{pipeline.steps[0][0]}__network__lr": [0.0, 1.0]}
    search = GridSearchCV(pipeline, grid, cv=2, refit=False, error_score="raise")
    search.fit(rows.double().numpy(), np.array(["no", "yes"])[labels])
    untrained, trained = search.cv_results_["mean_test_score"]
    assert trained > untrained


def test_a_slice_dict_goes_through_cross_validation(make, mlp, rows, labels):
    pipeline = make_pipeline(make(mlp, "1"), RidgeClassifier())
    scores = [
        cross_val_score(pipeline, X, labels, cv=2, error_score="raise")
        for X in (rows.numpy(), SliceDict(input=rows))
    ]
    np.testing.assert_array_equal(*scores)


def test_a_diverged_layer_is_named(make, mlp, rows, labels):
    mlp[0].bias.data[0] = torch.inf
    with pytest.raises(ValueError, match="Layer '1' contains NaN or infinity"):
        make(mlp, "1").fit(rows, labels)


def test_a_dead_layer_stays_at_the_baseline_and_leaves_the_others_alone(mlp, rows, labels):
    mlp[0].bias.data.fill_(-100)
    both = KernelRelevantDimension(mlp, layers=["input", "1"], n_components=[2, 5])
    alone = clone(both).set_params(layers=["input"]).fit(rows, labels)
    both.fit(rows, labels)
    np.testing.assert_array_equal(both.cv_errors_[0], alone.cv_errors_[0])
    np.testing.assert_allclose(both.train_errors_[1], both.baseline_error_)


def test_a_class_that_workers_cannot_import_works_with_n_jobs(rows, labels):
    class Notebook(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(6, 2)

        def forward(self, x):
            return self.fc(x).softmax(dim=1)

    Notebook.__module__, Notebook.__qualname__ = "__main__", "Notebook"
    net = NeuralNetClassifier(Notebook, max_epochs=1, train_split=None, verbose=0).fit(rows, labels)
    for make in ESTIMATORS.values():
        pipeline = make_pipeline(make(net, "fc"), RidgeClassifier())
        scores = [
            cross_val_score(pipeline, rows.numpy(), labels, cv=2, n_jobs=n, error_score="raise")
            for n in (1, 2)
        ]
        np.testing.assert_array_equal(*scores)
