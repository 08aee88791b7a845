"""A search does its work once, and never gets a stale result."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline

from sklearn_deepkernel import LayerKernelPCA, clear_cache
from sklearn_deepkernel._kpca import decomposition, exact, nystrom


def spy(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def scores(X, y, dims, **parameters):
    pipeline = Pipeline([("kpca", LayerKernelPCA(**parameters)), ("ridge", RidgeClassifier())])
    grid = {"kpca__sigma": [2, 3], "kpca__n_components": dims}
    search = GridSearchCV(pipeline, grid, cv=3, refit=False).fit(X, y)
    return search.cv_results_["mean_test_score"].reshape(len(dims), 2)


def test_a_search_takes_distances_once_a_fold_and_few_decompositions(digits):
    with spy(decomposition, "pairwise_matrix") as distances, spy(exact, "exact_spectra") as solves:
        rising = scores(*digits, [5, 10, 20, 40])
    assert distances.call_count == 3
    assert solves.call_count == 3 * 2
    clear_cache()
    assert_allclose(scores(*digits, [40, 20, 10, 5])[::-1], rising)
    assert_allclose(scores(*digits, [5, 40], cache=False), rising[[0, -1]])


def test_plain_cross_validation_solves_for_no_more_components_than_it_needs(digits):
    pipeline = Pipeline([("kpca", LayerKernelPCA(n_components=5)), ("ridge", RidgeClassifier())])
    with spy(exact, "exact_spectra") as solves:
        cross_val_score(pipeline, digits[0][:600], digits[1][:600], cv=2)
    assert [call.args[3] for call in solves.call_args_list] == [5, 5]


def test_nystrom_scores_do_not_depend_on_the_grids_order(digits):
    X, y = digits[0].astype(np.float32), digits[1]
    with spy(nystrom, "nystrom_spectra") as solves:
        both = scores(X, y, [40, 5], solver="nystrom")
    assert solves.call_count == 3 * 2
    assert_allclose(scores(X, y, [5], solver="nystrom", cache=False), both[1:])


@pytest.mark.parametrize(
    "change",
    [{"sigma": 2}, {"quantile": 0.1}, {"center": False}, {"whiten": True}, {"dtype": "float32"}],
    ids=str,
)
def test_other_parameters_get_their_own_result(digits, change):
    X, new = digits[0][:1200], digits[0][600:]
    LayerKernelPCA().fit(X).transform(new)
    expected = LayerKernelPCA(cache=False, **change).fit(X).transform(new)
    assert_allclose(LayerKernelPCA(**change).fit(X).transform(new), expected, atol=1e-6)


def test_rows_changed_in_place_get_a_new_result_and_an_earlier_fit_keeps_its_own(digits):
    X, new = digits[0][:1200].copy(), digits[0][600:].copy()
    first = LayerKernelPCA().fit(X)
    before = first.transform(new)
    X[7] += 0.5
    expected = LayerKernelPCA(cache=False).fit(X).transform(new)
    assert_allclose(LayerKernelPCA().fit(X).transform(new), expected, atol=1e-10)
    assert_allclose(first.transform(new), before, atol=1e-10)
    new[0] = new[1]
    assert_allclose(first.transform(new)[0], before[1], atol=1e-10)


def test_writing_to_results_does_not_reach_the_cache(digits):
    X, first = digits[0][:1200], LayerKernelPCA()
    for result in (first.fit_transform(X), first.transform(X), first.eigenvalues_):
        result[:] = 0
    second, expected = LayerKernelPCA(), LayerKernelPCA(cache=False).fit_transform(X)
    assert_allclose(second.fit_transform(X), expected, atol=1e-10)
    assert_allclose(second.transform(X), expected, atol=1e-10)


def test_the_cache_holds_neither_the_users_rows_nor_a_place_in_pickles(digits):
    X = digits[0][:1200].copy()
    alive, fitted = weakref.ref(X), LayerKernelPCA().fit(X)
    assert len(pickle.dumps(fitted)) < 1.3 * X.nbytes
    del X
    gc.collect()
    assert alive() is None


def test_threads_share_the_cache_safely(digits):
    def components(job):
        n, sigma, cache = job
        return LayerKernelPCA(sigma=sigma, cache=cache).fit_transform(digits[0][:n])

    jobs = [(n, sigma) for n in (400, 500) for sigma in (2, 3)] * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(components, [(*job, True) for job in jobs]))
    for job, result in zip(jobs, results, strict=True):
        assert_allclose(result, components((*job, False)), atol=1e-10)
