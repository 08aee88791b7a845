"""Data on which an analysis could mislead."""

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit
from sklearn.preprocessing import KernelCenterer
from skorch import NeuralNetClassifier
from torch import nn

from sklearn_deepkernel import KernelRelevantDimension, LayerKernelPCA
from sklearn_deepkernel._analysis.significance import Observations

EACH_ANALYSIS = pytest.mark.parametrize("n_components", ["auto", 20], ids=["whole", "paper"])


def analyse(layers, y, groups=None, **parameters):
    named = {f"layer{i}": rows for i, rows in enumerate(layers)}
    return KernelRelevantDimension(layers=list(named), **parameters).fit(named, y, groups)


@pytest.mark.parametrize("rotated", [False, True])
def test_signal_past_the_leading_components_is_found(rotated):
    rng = np.random.default_rng(0)
    y, weak = rng.integers(0, 2, 500), rng.normal(size=(500, 20))
    perfect = rng.normal(size=(500, 80)) * np.r_[np.full(70, 2.0), np.full(10, 0.05)]
    weak[:, 0] += y
    perfect[:, -1] += 0.8 * y
    perfect = perfect @ np.linalg.qr(rng.normal(size=(80, 80)))[0] if rotated else perfect
    analysis = analyse([weak, perfect], y)
    assert analysis.best_layer_ == "layer1"
    assert analysis.errors_[1] < 0.05


def test_a_column_that_dwarfs_the_rest_is_standardised_and_the_choice_can_be_repeated():
    X = np.random.default_rng(0).normal(size=(400, 4)) * [1e4, 1, 1, 1]
    y = X[:, 1] + X[:, 2] > 0
    analysis = KernelRelevantDimension().fit(X[:200], y[:200])
    assert analysis.standardized_[0]
    assert analysis.score(X[200:], y[200:]) > -0.08
    kpca = LayerKernelPCA(
        n_components=analysis.best_n_components_,
        sigma=analysis.best_sigma_,
        standardize=True,
        whiten=True,
    )
    assert_allclose(kpca.fit(X[:200]).transform(X), analysis.transform(X), atol=1e-5)
    for explicit in ({"sigma": 1e4}, {"n_components": 5}):
        assert not KernelRelevantDimension(**explicit).fit(X[:200], y[:200]).standardized_[0]


@pytest.mark.parametrize("n_components", ["auto", [1, 3]], ids=["whole", "paper"])
def test_layers_of_noise_seldom_beat_the_baseline_and_all_tie(n_components):
    fired = split = 0
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y = rng.normal(size=60) if seed % 4 else rng.permutation(60) % 2
        analysis = analyse(rng.normal(size=(12, 60, 3)), y, n_components=n_components, cv=2)
        fired += analysis.beats_baseline_.any()
        split += not analysis.tied_with_best_.all()
    assert fired <= 1
    assert split <= 2


@EACH_ANALYSIS
def test_a_worse_layer_does_not_tie_and_an_equal_one_does(n_components):
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    layers = [rng.normal(size=(200, 2)) + gap * y[:, None] for gap in (2, 2, 0.5)]
    assert list(analyse(layers, y, n_components=n_components).tied_with_best_) == [
        True,
        True,
        False,
    ]


@EACH_ANALYSIS
@pytest.mark.parametrize("cv", ["auto", 3])
def test_copies_of_rows_are_held_out_together(n_components, cv):
    rng = np.random.default_rng(0)
    X, y, copies = rng.normal(size=(40, 10)), rng.integers(0, 2, 40), rng.integers(0, 40, 200)
    analysis = KernelRelevantDimension(n_components=n_components, cv=cv).fit(X[copies], y[copies])
    assert (analysis.held_out_, analysis.beats_baseline_[0]) == ("copies", False)
    assert analysis.errors_[0] > 0.25
    assert analysis.fit(X[copies], y[copies], np.arange(200)).errors_[0] < 0.25


def test_rows_that_repeat_by_nature_or_in_one_layer_are_no_copies():
    X = np.random.default_rng(0).integers(0, 2, (100, 2))
    analysis = KernelRelevantDimension().fit(X, X[:, 0] ^ X[:, 1])
    assert (analysis.held_out_, analysis.errors_[0]) == ("rows", 0)
    distinct = np.random.default_rng(0).normal(size=(100, 2))
    assert analyse([np.tile(distinct[:50], (2, 1)), distinct], X[:, 0]).held_out_ == "rows"


@EACH_ANALYSIS
def test_every_error_obeys_a_splitter_for_time(n_components):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 5)).cumsum(axis=0), rng.normal(size=200).cumsum()
    shuffled = KernelRelevantDimension(n_components=n_components).fit(X, y)
    ordered = KernelRelevantDimension(n_components=n_components, cv=TimeSeriesSplit()).fit(X, y)
    assert min(ordered.errors_[0], ordered.cv_errors_.min()) > 3 * shuffled.errors_[0]
    assert np.isnan(ordered.losses_[0, :35]).all()
    assert np.isfinite(ordered.losses_[0, 35:]).all()


@EACH_ANALYSIS
@pytest.mark.parametrize("tail", ["outlier", "huge outlier", "cauchy"])
def test_outlying_targets_decide_neither_the_layer_nor_the_model(n_components, tail):
    rng = np.random.default_rng(0)
    noise, X = rng.normal(size=(2, 300, 3))
    y = X[:, 0] + 0.1 * (rng.standard_cauchy(300) * 3 if tail == "cauchy" else rng.normal(size=300))
    y[0] = 60 if tail == "outlier" else 1e5
    analysis = analyse([noise, X], y, n_components=n_components)
    assert analysis.best_layer_ == "layer1"
    assert analysis.beats_baseline_[1]
    new = rng.normal(size=(300, 3))
    assert analysis.score({"layer0": noise, "layer1": new}, new[:, 0]) > -0.3


def test_rare_large_targets_that_x_explains_are_fitted():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 2))
    X[:, 0] = np.where(np.arange(1000) % 33 == 0, rng.uniform(100, 300, 1000), 0)
    y = X[:, 1] + 0.2 * X[:, 0]
    assert KernelRelevantDimension().fit(X[:400], y[:400]).score(X[400:], y[400:]) > -0.02 * y.var()


@EACH_ANALYSIS
def test_outlying_rows_do_not_blow_up_a_curve(n_components):
    X = np.random.default_rng(0).normal(size=(200, 2))
    y = X[:, 0].copy()
    X[:3] *= 12
    analysis = KernelRelevantDimension(n_components=n_components).fit(X, y)
    assert analysis.cv_errors_.max() < 20 * analysis.baseline_error_
    assert analysis.errors_[0] < 0.1 * analysis.baseline_error_


@EACH_ANALYSIS
def test_a_rare_class_finds_its_layer(n_components):
    rng, y = np.random.default_rng(0), np.arange(400) % 20 == 0
    layers = rng.normal(size=(3, 400, 2))
    layers[1] += 1.2 * y[:, None]
    assert analyse(layers, y, n_components=n_components).best_layer_ == "layer1"


@EACH_ANALYSIS
def test_targets_count_equally_whatever_their_units(n_components):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 200, 2))
    y = np.c_[1e4 * (a[:, 0] + 2 * rng.normal(size=200)), b]
    assert analyse([a, b], y, n_components=n_components).best_layer_ == "layer1"


@EACH_ANALYSIS
def test_a_dead_layer_and_noise_in_few_groups_have_the_baseline_error(n_components):
    rng, groups = np.random.default_rng(0), np.arange(120) % 4
    layers = [np.zeros((120, 2)), rng.normal(size=(120, 3))]
    analysis = analyse(layers, groups % 2, groups, n_components=n_components)
    assert_allclose(analysis.errors_, analysis.baseline_error_, atol=0.12)
    assert not analysis.beats_baseline_.any()


@EACH_ANALYSIS
def test_no_observed_error_is_not_certainty(n_components):
    y = np.arange(100) % 2
    X = np.random.default_rng(0).normal(size=(100, 2)) + 9 * y[:, None]
    analysis = KernelRelevantDimension(n_components=n_components).fit(X, y)
    assert analysis.errors_[0] == 0
    assert 0.005 < analysis.errors_se_[0] < 0.02
    assert analysis.cv_errors_se_.min() > 0


@pytest.mark.parametrize(("n_outputs", "strength"), [(1, 4), (1, 2.5), (3, 2)])
def test_the_interval_covers_a_planted_dimension(n_outputs, strength):
    rng, intervals = np.random.default_rng(0), []
    X = rng.normal(size=(160, 8))
    K = KernelCenterer().fit_transform(np.exp(-cdist(X, X, "sqeuclidean") / 18))
    U = np.linalg.eigh(K)[1][:, ::-1]
    for _ in range(30):
        y = U[:, :25] @ rng.normal(0, strength, (25, n_outputs)) + rng.normal(size=(160, n_outputs))
        analysis = KernelRelevantDimension(sigma=3, cv=2).fit(X, y)
        intervals.append(analysis.relevant_dimension_intervals_[0])
    low, high = np.transpose(intervals)
    assert np.sum((low <= 25) & (high >= 25)) >= 27  # At 95%, fewer has a chance of 6%.
    assert np.median(high - low) < 25


@pytest.mark.parametrize("solver", ["exact", "nystrom"])
@pytest.mark.parametrize("method", ["tcm", "loo"])
def test_a_dimension_past_the_curves_is_found_by_default(solver, method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 20))
    K = KernelCenterer().fit_transform(np.exp(-cdist(X, X, "sqeuclidean") / 72))
    y = np.linalg.eigh(K)[1][:, -90:] @ rng.choice([-8, 8], 90) + rng.normal(size=400)
    analysis = KernelRelevantDimension(sigma=6, solver=solver, method=method).fit(X, y)
    assert analysis.dims_[-1] == 50
    assert analysis.dimension_reached_[0]
    assert abs(analysis.relevant_dimensions_[0] - 90) <= 2


@EACH_ANALYSIS
def test_an_outlying_target_does_not_make_noise_beat_the_baseline(n_components):
    rng = np.random.default_rng(0)
    y = np.r_[1e3, rng.normal(size=119)]
    assert not analyse(
        rng.normal(size=(3, 120, 4)), y, n_components=n_components
    ).beats_baseline_.any()


def test_tested_rows_with_other_class_shares_have_their_own_baseline():
    rng, y = np.random.default_rng(0), np.r_[np.arange(200) % 5 < 2, np.arange(100) % 10 == 0]
    analysis = analyse(rng.normal(size=(4, 300, 3)), y, cv=[(np.arange(200), np.arange(200, 300))])
    assert analysis.baseline_error_ == pytest.approx(0.1)
    assert not analysis.beats_baseline_.any()


def test_a_row_of_sentinels_does_not_defeat_standardising():
    X = np.random.default_rng(0).normal(size=(400, 10))
    y, X = X[:, 0] + X[:, 1] > 0, X * np.logspace(-3, 3, 10)
    X[0] = 99999
    assert KernelRelevantDimension().fit(X[:200], y[:200]).score(X[200:], y[200:]) > -0.1


@pytest.mark.parametrize("method", ["tcm", "loo"])
def test_copies_outliers_and_units_leave_the_dimension_alone(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 5))
    Y = np.c_[X[:, 0] + 0.3 * rng.normal(size=100), rng.normal(size=100)]

    def dimension(X, y):
        return KernelRelevantDimension(sigma=3, method=method).fit(X, y).relevant_dimensions_[0]

    assert dimension(np.tile(X, (3, 1)), np.tile(Y, (3, 1))) == dimension(X, Y)
    assert dimension(X, Y * [1, 1000]) == dimension(X, Y)
    assert dimension(X, np.r_[1e4, Y[1:, 0]]) < 3 * dimension(X, Y[:, 0])


@pytest.mark.parametrize("scheme", ["time", "folds", "one split"])
def test_a_template_never_trains_on_what_the_users_splits_hold_out(scheme):
    rng, groups = np.random.default_rng(0), np.arange(240) // 8
    X = (rng.normal(size=(30, 20))[groups] + 0.01 * rng.normal(size=(240, 20))).astype("float32")
    y = (np.arange(30) // 4 % 2)[groups]
    cv = {
        "time": TimeSeriesSplit(2),
        "folds": list(GroupKFold(4).split(X, y, groups)),
        "one split": [(np.arange(160), np.arange(160, 240))],
    }[scheme]
    module = nn.Sequential(nn.Linear(20, 2))
    template = NeuralNetClassifier(module, criterion=nn.CrossEntropyLoss, max_epochs=1, verbose=0)
    analysis = KernelRelevantDimension(template, train_network=True, n_components=[2], cv=cv)
    analysis.fit(X, y)
    trained = np.setdiff1d(np.arange(240), analysis.analysed_rows_)
    tested = analysis.analysed_rows_[np.isfinite(analysis.losses_[0])]
    assert len(trained) >= 40
    assert not np.isin(groups[trained], groups[tested]).any()
    with pytest.raises(ValueError, match="none to spare"):
        analysis.set_params(cv=KFold(2)).fit(X, y)


def test_a_split_that_tests_on_its_training_rows_is_refused():
    with pytest.raises(ValueError, match="also trains on"):
        analyse([np.eye(10)], np.arange(10) % 2, cv=[(np.arange(10), np.arange(5))])


@EACH_ANALYSIS
@pytest.mark.parametrize("method", ["tcm", "loo"])
@pytest.mark.parametrize("jitter", [0, 1e-3, 0.1])
def test_a_group_with_one_target_is_one_observation(n_components, method, jitter):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(150), 3)
    X = rng.normal(size=(150, 10))
    y = X[:, 0] + 0.3 * rng.normal(size=150)
    options = {"n_components": n_components, "method": method, "sigma": 5}
    once = analyse([X], y, **options)
    views = X[groups] + jitter * rng.normal(size=(450, 10))
    grouped = analyse([views], y[groups], groups, **options)
    assert grouped.relevant_dimensions_[0] == pytest.approx(once.relevant_dimensions_[0], abs=1)
    assert grouped.noise_levels_ == pytest.approx(once.noise_levels_, abs=0.02)
    assert_allclose(grouped.denoised_targets_[0], once.denoised_targets_[0, groups], atol=0.3)


def test_an_outlier_among_mostly_zero_targets_decides_nothing():
    rng = np.random.default_rng(0)
    noise, X, new = rng.normal(size=(3, 800, 2))
    y, new_y = (10 * np.maximum(rows[:, 0] - 1.85, 0) for rows in (X, new))
    y[X[:, 0].argmin()] = 1e5
    assert np.mean(y == 0) > 0.95
    analysis = analyse([noise, X], y)
    assert analysis.best_layer_ == "layer1"
    assert analysis.score({"layer0": noise, "layer1": new}, new_y) > -0.3 * new_y.var()


def test_a_gain_in_a_few_rows_is_found_more_often_than_by_student_and_within_the_level():
    rng, rows = np.random.default_rng(0), Observations(np.ones(400), np.arange(400))
    noise = (rng.random((4000, 400)) < 0.025) * rng.exponential(size=(4000, 400)) - 0.025
    assert rows.beats(-noise, np.zeros(400), n_tries=1).mean() < scipy.stats.norm.sf(2.5)
    gains = noise + 0.022
    by_student = scipy.stats.ttest_1samp(gains, 0, axis=1).statistic > 2.5
    assert rows.beats(-gains, np.zeros(400), n_tries=1).mean() > 1.5 * by_student.mean() > 0
