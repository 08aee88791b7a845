"""Targets, groups and folds as users bring them."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes, load_iris
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from skorch import NeuralNetClassifier
from torch import nn

from sklearn_deepkernel import KernelRelevantDimension
from sklearn_deepkernel._utils.targets import resolve_task

X, y = load_iris(return_X_y=True)
NAMES = np.array(["z", "m", "a"])


def analyse(X, y, groups=None, **parameters):
    return KernelRelevantDimension(**{"n_components": [2, 5]} | parameters).fit(X, y, groups)


@pytest.mark.parametrize(
    "labels",
    [
        NAMES[y],
        NAMES[y].astype(object),
        NAMES[y].tolist(),
        pd.Series(NAMES[y]),
        pd.Series(y * 0.5, dtype="category"),
        pd.Series(y, dtype="Int64"),
        pd.DataFrame({"species": NAMES[y]}),
        y.astype(np.int32) + 1,
        y.astype(float)[:, None],
        torch.tensor(y),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_any_spelling_of_the_labels_gives_the_same_curves(labels):
    expected, analysis = analyse(X, y), analyse(X, labels)
    assert_allclose(analysis.cv_errors_, expected.cv_errors_)
    assert analysis.score(X, labels) == expected.score(X, y)
    assert set(analysis.predict(X)) == set(np.ravel(np.asarray(labels)))


@pytest.mark.parametrize(
    ("targets", "task"),
    [
        (load_diabetes().target, "regression"),
        (np.arange(100), "regression"),
        (np.arange(90) % 3 + 0.5, "regression"),
        (np.c_[np.arange(90) % 3, np.arange(90) % 5], "regression"),
        (np.arange(90) % 2 == 0, "classification"),
        (np.array([7, 1000] * 2), "classification"),
        (np.arange(2000) % 1000, "classification"),
        (np.arange(90) % 5 * 100, "classification"),
    ],
)
def test_the_task_is_told_from_the_targets(targets, task):
    assert resolve_task(targets) == task


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (np.arange(150) % 30 * 7 + 100, "task="),
        (np.arange(150) % 45 + 5, "task="),
        (np.eye(3)[y], "multilabel.*argmax"),
        (np.r_[np.nan, y[1:]], "NaN"),
        (np.array([None, *NAMES[y[1:]]]), "missing"),
        (pd.Series([None, *NAMES[y[1:]]]), "missing"),
        (np.zeros(150), "one class"),
        (np.full(150, 0.5), "constant"),
        (y[:-1], "149"),
        (None, "y is None"),
    ],
)
def test_bad_targets_are_refused_with_the_cause(targets, cause):
    with pytest.raises(ValueError, match=cause):
        analyse(X, targets)


@pytest.mark.parametrize(
    "parameter",
    [
        {"n_components": []},
        {"n_components": [0, 2]},
        {"n_components": "all"},
        {"sigma": [1, -1]},
        {"sigma": None},
        {"quantiles": 0.5},
        {"quantiles": [2]},
        {"cv": 1},
        {"cv": 500},
        {"cv": None},
        {"task": "ranking"},
        {"C": 0},
        {"class_weight": "equal"},
        {"class_weight": {0: -1}},
        {"method": "mle"},
        {"metric": "auc"},
        {"verbose": "yes"},
        {"n_jobs": 0},
    ],
    ids=str,
)
def test_a_bad_parameter_is_named_before_the_network_runs(parameter):
    class Unreachable(nn.Module):
        def forward(self, x):
            raise AssertionError

    with pytest.raises(ValueError, match=next(iter(parameter))):
        analyse(X, y, network=Unreachable(), **parameter)


def test_sorted_rows_and_a_class_of_one_row_get_sound_folds():
    analysis = analyse(np.r_[X, X[:1] + 3], np.r_[y, 3])
    assert analysis.cv_errors_[0, -1] < 0.1


def test_balanced_weights_tell_a_good_layer_from_noise_at_99_to_1():
    rng, rare = np.random.default_rng(0), np.arange(2000) % 100 == 0
    noise = rng.normal(size=(2000, 2))
    good = noise + 1.5 * rare[:, None]
    plain = analyse(good, rare)
    assert plain.baseline_error_ == pytest.approx(0.01)
    assert "class_weight='balanced'" in plain.summary()
    assert analyse(good, rare, class_weight="balanced").beats_baseline_[0]
    assert not analyse(noise, rare, class_weight="balanced").beats_baseline_[0]


@pytest.fixture
def patients():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(40), 10)
    return rng.normal(size=(40, 30))[groups] + 0.05 * rng.normal(size=(400, 30)), groups % 2, groups


@pytest.mark.parametrize("cv", ["auto", 4])
def test_groups_keep_a_patients_rows_from_leaking(patients, cv):
    X, y, groups = patients
    assert analyse(X, y, n_components=[40], cv=cv).cv_errors_[0, 0] < 0.05
    grouped = analyse(X, y, [f"patient {g}" for g in groups], n_components=[40], cv=cv)
    assert grouped.cv_errors_[0, 0] > 0.35
    assert "No layer beats the baseline" in grouped.summary()


def test_groups_may_be_dates(patients):
    X, y, groups = patients
    dates = pd.Series(pd.to_datetime(groups, unit="D"))
    assert_array_equal(analyse(X, y, dates).cv_errors_, analyse(X, y, groups).cv_errors_)


def test_a_splitter_that_ignores_groups_is_refused(patients):
    splits = list(KFold(2, shuffle=True, random_state=0).split(patients[0]))
    with pytest.raises(ValueError, match="both sides"):
        analyse(*patients, cv=splits)


def test_a_template_that_memorises_random_labels_is_at_chance():
    rng = np.random.default_rng(0)
    X, labels = rng.normal(size=(300, 40)).astype(np.float32), rng.integers(2, size=300)
    torch.manual_seed(0)
    template = NeuralNetClassifier(
        nn.Sequential(nn.Linear(40, 100), nn.ReLU(), nn.Linear(100, 2)),
        criterion=nn.CrossEntropyLoss,
        optimizer=torch.optim.Adam,
        max_epochs=30,
        train_split=None,
        verbose=0,
    )
    analysis = analyse(X, labels, network=template, train_network=True)
    assert len(analysis.analysed_rows_) == 150
    assert analysis.cv_errors_.min() > 0.38
    assert "held out" in analysis.summary()
    assert analyse(X, labels, network=template.fit(X, labels)).cv_errors_.min() < 0.02


def test_a_dead_layer_is_at_the_baseline_and_leaves_the_others_alone():
    network = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    nn.init.constant_(network[0].bias, -100)
    analysis = analyse(X, y, network=network, layers=["input", "1"])
    assert_allclose(analysis.errors_[1], analysis.baseline_error_)
    assert_allclose(
        analysis.cv_errors_[1], analysis.baseline_error_, atol=0.005
    )  # Iris has a copy.
    assert_array_equal(analysis.beats_baseline_, [True, False])
    assert analysis.relevant_dimensions_[1] == 0
    assert_allclose(analysis.cv_errors_[0], analyse(X, y).cv_errors_[0], atol=0.005)


def test_unstratified_folds_of_sorted_rows_are_refused_by_score():
    analysis = KernelRelevantDimension(n_components=[5])
    with pytest.raises(ValueError, match="StratifiedKFold"):
        cross_val_score(analysis, X, y, cv=3, error_score="raise")
    assert cross_val_score(analysis, X, y, cv=StratifiedKFold(3)).mean() > -0.1
