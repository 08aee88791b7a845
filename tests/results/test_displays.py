import sys
from collections import OrderedDict

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.text import Text
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from torch import nn

from sklearn_deepkernel import (
    CKADisplay,
    ComparisonDisplay,
    ErrorCurveDisplay,
    KernelRelevantDimension,
    LayerKernelClassifier,
    LayerKernelRegressor,
    LayerProfileDisplay,
    NetworkComparison,
    SpectrumDisplay,
    layer_cka,
)

X, y = make_classification(120, 6, random_state=0)
DISPLAYS = pytest.mark.parametrize(
    "display", [ErrorCurveDisplay, LayerProfileDisplay, SpectrumDisplay]
)
AWKWARD = ["_private", r"$\notacommand$", "a $5 or $6"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def network(names):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stages = {name: nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for name in names}
    return nn.Sequential(OrderedDict(stages))


def analyse(names, targets=y, **options):
    options = {"n_components": [1, 3, 9, 20], "quantiles": [0.5], "cv": 2} | options
    return KernelRelevantDimension(network(names), **options).fit(X, targets)


@pytest.fixture(scope="module")
def few():
    return analyse(AWKWARD)


@pytest.fixture(scope="module")
def many():
    return analyse([*AWKWARD, *(f"block{i}" for i in range(26))])


@pytest.fixture(scope="module")
def whole():
    return analyse(["a", "b"], n_components="auto")


@pytest.fixture(scope="module")
def comparison():
    networks = {AWKWARD[0]: network(AWKWARD[1:]), AWKWARD[1]: network(["a"])}
    return NetworkComparison(networks, kernel="rbf", standardize=False).fit(X, y)


def marks(ax, marker):
    return [line.get_xydata().tolist()[0] for line in ax.lines if line.get_marker() == marker]


def drawn_text(figure):
    figure.draw_without_rendering()
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]


def lines_like(ax, linestyle):
    return [line for line in ax.lines if line.get_linestyle() == linestyle]


def test_error_curves_show_both_bounds_the_standard_errors_and_the_baseline(few):
    display = ErrorCurveDisplay.from_estimator(few)
    ax = display.ax_
    assert_array_equal([line.get_xdata() for line in display.lines_], [few.dims_] * 4)
    assert_array_equal([line.get_ydata() for line in display.lines_], few.cv_errors_)
    assert_array_equal([line.get_ydata() for line in lines_like(ax, ":")], few.train_errors_)
    assert lines_like(ax, "--")[0].get_ydata()[0] == few.baseline_error_
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in ax.collections]
    assert_array_equal(tops, (few.cv_errors_ + few.cv_errors_se_).max(axis=1))


def test_curves_end_in_the_whole_kernels_error(whole, few):
    display = ErrorCurveDisplay.from_estimator(whole)
    x, errors = np.concatenate([point.get_xydata() for point in display.end_points_]).T
    assert_array_equal(errors, whole.errors_)
    assert (np.diff([whole.dims_[-1], *x]) > 0).all()
    assert marks(display.ax_, "*") == [[x[whole.best_index_], errors[whole.best_index_]]]
    assert "all" in [text.get_text() for text in drawn_text(display.figure_)]
    assert ErrorCurveDisplay.from_estimator(few).end_points_ == []


def test_among_many_layers_only_the_best_is_marked_and_it_keeps_its_depths_colour(many):
    display = ErrorCurveDisplay.from_estimator(many)
    assert len(lines_like(display.ax_, "None")) == 1
    assert np.argmax([line.get_linewidth() for line in display.lines_]) == many.best_index_
    assert (np.diff([line.get_color()[1] for line in display.lines_]) > 0).all()


def test_the_profile_shows_the_summarys_errors(whole, few):
    for analysis in (whole, few):
        display = LayerProfileDisplay.from_estimator(analysis)
        assert_array_equal(display.lines_[0].get_ydata(), analysis.errors_)
        assert all(f"{error:.1%} ±" in analysis.summary() for error in analysis.errors_)
        best = analysis.best_index_
        assert marks(display.ax_, "*") == [[best, analysis.errors_[best]]]
    at_three = LayerProfileDisplay.from_estimator(few, n_components=3)
    assert_array_equal(at_three.lines_[0].get_ydata(), few.cv_errors_[:, 1])


@pytest.mark.parametrize("cost", ["n_parameters", "ms_per_row"])
def test_a_comparison_shows_error_against_cost_with_its_intervals(comparison, cost):
    display, results = ComparisonDisplay.from_estimator(comparison, cost=cost), comparison.results_
    points = np.c_[results[cost], results["error"]]
    assert_array_equal(np.concatenate([line.get_xydata() for line in display.lines_]), points)
    bars = np.concatenate([bars.get_segments() for bars in display.ax_.collections])
    lowest = results["error"][comparison.best_index_]
    assert_array_equal(bars[:, 0, 1], lowest + results["difference_low"])
    assert marks(display.ax_, "*") == [points[comparison.best_index_].tolist()]
    assert display.ax_.lines[-1].get_xydata().tolist() == [list(points[comparison.cheapest_index_])]
    assert set(AWKWARD[:2]) <= {text.get_text() for text in drawn_text(display.figure_)}


def test_a_comparisons_display_refuses_what_it_cannot_draw(comparison, few):
    with pytest.raises(TypeError, match="fitted NetworkComparison"):
        ComparisonDisplay.from_estimator(few)
    with pytest.raises(ValueError, match="cost"):
        ComparisonDisplay.from_estimator(comparison, cost="money")


def test_the_summary_marks_ties_and_says_which_error_it_shows(whole, few):
    for analysis in (whole, few):
        lines = analysis.summary().splitlines()[2 : 2 + len(analysis.layers_)]
        assert [line[0] != " " for line in lines] == analysis.tied_with_best_.tolist()
    assert "at most 20 kernel principal" in " ".join(few.summary().split())
    assert "linear model" not in whole.summary()
    assert "grows with the rows" in " ".join(whole.summary().split())


def test_the_summary_says_how_rows_were_read_and_held_out():
    scaled = np.repeat(X[:40] * [1e4, 1, 1, 1, 1, 1], 2, axis=0)
    analysis = KernelRelevantDimension().fit(scaled.reshape(80, 2, 3), np.repeat(X[:40, 1], 2))
    text = " ".join(analysis.summary().split())
    assert "Copies of a row were held out together" in text
    assert "Standardised: input." in text
    assert "Flattened, with every value kept: input." in text


def test_colours_get_lighter_with_depth(few):
    colours = [line.get_color()[:3] for line in ErrorCurveDisplay.from_estimator(few).lines_]
    assert (np.diff(np.dot(colours, [0.21, 0.72, 0.07])) > 0).all()


def test_a_dimension_that_was_not_reached_is_shown_as_a_bound():
    errors = np.array([[0.4, 0.2, 0.1]] * 3)
    display = ErrorCurveDisplay(
        layers=["found", "bounded", "beyond"],
        dims=np.array([1, 10, 50]),
        cv_errors=errors,
        cv_errors_se=errors / 10,
        train_errors=errors / 2,
        baseline_error=0.5,
        relevant_dimensions=np.array([10, 46, 209]),
        dimension_reached=np.array([True, False, True]),
    ).plot()
    labels = [text.get_text() for text in display.ax_.get_legend().get_texts()]
    assert labels[:3] == ["found (d = 10)", "bounded (d ≥ 46)", "beyond (d = 209)"]
    marks = [(mark.get_marker(), *mark.get_xdata()) for mark in lines_like(display.ax_, "None")]
    assert marks == [("o", 10), (">", 46), (">", 50)]


def test_options_and_line_properties_are_honoured(few):
    display = ErrorCurveDisplay.from_estimator(few, layers="input", train=False, legend=False, lw=4)
    assert [line.get_linewidth() for line in display.lines_] == [4]
    assert not lines_like(display.ax_, ":")
    assert display.ax_.get_legend() is None


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ({"targets": X[:, 0]}, "Mean squared error"),
        ({"class_weight": "balanced"}, "Class-weighted error rate"),
    ],
)
def test_the_axis_says_which_error_it_is(options, label):
    assert ErrorCurveDisplay.from_estimator(analyse(["a"], **options)).ax_.get_ylabel() == label


def test_profiles_take_one_d_from_each_network(few):
    other = analyse(["a"], n_components=[3, 9, 10])
    display = LayerProfileDisplay.from_estimator({"_first": few, "$second$": other})
    assert display.n_components == 9
    assert_array_equal(display.lines_[0].get_ydata(), few.cv_errors_[:, 2])
    assert_array_equal(display.lines_[1].get_ydata(), other.cv_errors_[:, 1])
    assert [text.get_text() for text in display.ax_.get_xticklabels()] == ["0", "1", "2", "3"]
    assert {"_first", "$second$"} <= {text.get_text() for text in drawn_text(display.figure_)}


def test_profiles_refuse_what_cannot_be_compared(few):
    with pytest.raises(ValueError, match=r"they share \[1, 3, 9, 20\]"):
        LayerProfileDisplay.from_estimator(few, n_components=10)
    with pytest.raises(ValueError, match="they share none"):
        LayerProfileDisplay.from_estimator([few, analyse(["a"], n_components=[2])])
    with pytest.raises(ValueError, match="different things"):
        LayerProfileDisplay.from_estimator([few, analyse(["a"], X[:, 0])])
    with pytest.raises(ValueError, match="no analysis"):
        LayerProfileDisplay.from_estimator({})


def test_one_spectrum_is_bars_over_the_noise_bed(few):
    display = SpectrumDisplay.from_estimator(few, layers="_private")
    assert_array_equal([bar.get_height() for bar in display.bars_], few.spectra_[1])
    assert display.ax_.lines[0].get_ydata()[0] == few.noise_beds_[1]
    first_colour = display.bars_[0].get_facecolor()
    relevant = sum(bar.get_facecolor() == first_colour for bar in display.bars_)
    assert relevant == few.relevant_dimensions_[1]


def test_several_spectra_are_a_map_of_what_exceeds_the_bed(few):
    image = SpectrumDisplay.from_estimator(few, log=False).image_
    assert_array_equal(image.get_array(), np.maximum(few.spectra_ - few.noise_beds_[:, None], 0))


def test_the_cka_map_has_the_first_network_on_its_rows():
    result = layer_cka(network(AWKWARD), X, other_network=network(["a", "b"]))
    display = CKADisplay.from_result(result, names=("$old", "$new$"))
    assert_array_equal(display.image_.get_array(), result.cka)
    assert [text.get_text() for text in display.ax_.get_yticklabels()] == ["input", *AWKWARD]
    assert [text.get_text() for text in display.ax_.get_xticklabels()] == ["input", "a", "b"]
    assert f"{result.cka[3, 1]:.2f}" in [text.get_text() for text in drawn_text(display.figure_)]


@DISPLAYS
@pytest.mark.parametrize("size", ["few", "many"])
def test_every_layer_is_named_in_plain_text_inside_the_figure(display, size, request):
    analysis = request.getfixturevalue(size)
    figure = display.from_estimator(analysis).figure_
    texts = drawn_text(figure)
    for layer in analysis.layers_:
        text = next(text for text in texts if text.get_text().split(" (d ")[0] == layer)
        assert not text.get_parse_math()
        assert figure.bbox.count_contains(text.get_window_extent().corners()) == 4


@DISPLAYS
def test_a_dead_layer_and_a_single_d_can_be_drawn(display):
    dead = network(["dead"])
    nn.init.zeros_(dead.dead[0].weight)
    for layers in (["dead"], ["input", "dead"]):
        analysis = KernelRelevantDimension(dead, layers=layers, n_components=[2], cv=2).fit(X, y)
        figure = display.from_estimator(analysis).figure_
        assert any("dead" in text.get_text() for text in drawn_text(figure))


@DISPLAYS
def test_given_axes_are_used_and_no_figure_is_opened(display, few):
    figure, ax = plt.subplots()
    shown = display.from_estimator(few, ax=ax)
    assert (shown.ax_, shown.figure_) == (ax, figure)
    assert plt.get_fignums() == [figure.number]
    assert shown.plot().figure_ is not figure


@DISPLAYS
def test_only_a_fitted_analysis_is_accepted(display, few):
    with pytest.raises(NotFittedError):
        display.from_estimator(clone(few))
    with pytest.raises(TypeError, match="got Ridge"):
        display.from_estimator(Ridge().fit(X, y))


def test_an_unknown_layer_is_refused_with_the_known_ones(few):
    with pytest.raises(ValueError, match="_private"):
        SpectrumDisplay.from_estimator(few, layers=["private"])


def test_without_matplotlib_the_error_names_the_package(few, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="the package matplotlib"):
        ErrorCurveDisplay.from_estimator(few)


def test_layers_may_be_an_array(few):
    names = np.array(few.layers_)[1:]
    assert ErrorCurveDisplay.from_estimator(few, layers=names).layers == names.tolist()


@pytest.mark.parametrize(
    ("predictor", "targets", "label"),
    [
        (LayerKernelClassifier, y, "Error rate"),
        (LayerKernelRegressor, X[:, 0], "Mean squared error"),
    ],
)
def test_a_predictor_has_a_profile_but_no_curves(predictor, targets, label):
    model = predictor(network(["a", "b"])).fit(X, targets)
    display = LayerProfileDisplay.from_estimator(model)
    assert_array_equal(display.lines_[0].get_ydata(), model.errors_)
    assert display.ax_.get_ylabel() == label
    with pytest.raises(TypeError, match="fitted KernelRelevantDimension"):
        LayerProfileDisplay.from_estimator(model, n_components=10)


def test_costs_that_span_decades_have_no_tick_between_zero_and_the_first(comparison):
    costs = np.r_[0, np.geomspace(1500, 60_000, len(comparison.results_["loss"]) - 1)]
    results = comparison.results_ | {"n_parameters": costs}
    display = ComparisonDisplay(results=results, best_index=0, cheapest_index=0).plot()
    assert display.ax_.get_xticks()[:3].tolist() == [0, 1000, 10_000]


@pytest.mark.parametrize(
    ("predictor", "targets", "form"),
    [(LayerKernelClassifier, y, ".1%"), (LayerKernelRegressor, X[:, 0], ".3g")],
)
def test_a_predictors_summary_has_its_layers_and_its_own_error(predictor, targets, form):
    with pytest.raises(NotFittedError):
        predictor().summary()
    model = predictor(network(["a", "<b>"])).fit(X, targets)
    summary = model.summary()
    for i, line in enumerate(summary.splitlines()[2 : 2 + len(model.layers_)]):
        layer, error, _, _, kernel, scaling, *share = line[1:].split()
        assert (layer, error) == (model.layers_[i], format(model.errors_[i], form))
        assert (kernel, scaling) == (model.kernels_[i], model.scalings_[i])
        assert share == [f"{weight:.0%}" for weight in model.layer_weights_[[i]] if weight]
        assert (line[0] == "*") == (i == model.best_index_)
    assert f"Expect an error of {model.error_:{form}}" in summary
    assert format(model.baseline_error_, form) in summary
    assert "&lt;b&gt;" in summary._repr_html_()


def test_a_predictors_summary_says_when_it_found_nothing():
    noise = np.random.default_rng(0).random(len(X)) < 0.2
    summary = LayerKernelClassifier().fit(X, noise).summary()
    assert "No layer beats the baseline" in summary
    assert "unbalanced" in summary
