"""Activations are reused within a search, and fitted estimators share nothing."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from reading import assert_close
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.utils.data import DataLoader

from sklearn_deepkernel import LayerActivations, clear_cache, read_layers


@pytest.fixture
def passes(mlp):
    """The sizes of the batches that go through the MLP, beyond the rows that it is tried on."""
    sizes = []
    mlp[0].register_forward_hook(lambda _, args, out: sizes.extend([len(out)] * (len(out) > 3)))
    return sizes


def searched(network, **parameters):
    """Return what a search clones for each fit."""
    return clone(LayerActivations(network, **parameters))


def test_a_search_reads_each_fold_once(mlp, rows, passes):
    pipeline = make_pipeline(LayerActivations(mlp), Ridge())
    search = GridSearchCV(pipeline, {"ridge__alpha": [1, 2, 3]}, cv=2, refit=False)
    search.fit(rows.numpy(), rows[:, 0].numpy())
    assert passes == [20, 20]


def test_separate_fits_and_searches_read_again(mlp, rows, passes):
    reader = LayerActivations(mlp)
    for one in (reader, reader, clone(reader), clone(reader)):
        one.fit_transform(rows)
    assert passes == [40] * 4


def test_the_cache_can_be_turned_off_and_cleared(mlp, rows, passes):
    base = searched(mlp)
    for cache in (False, False, True, True):
        clone(base).set_params(cache=cache).fit_transform(rows)
    clear_cache()
    clone(base).fit_transform(rows)
    assert passes == [40] * 4


def test_a_loader_is_read_again(mlp, rows, passes):
    base = searched(mlp)
    for _ in range(2):
        clone(base).fit_transform(DataLoader(rows, batch_size=40))
    assert passes == [40, 40]


@pytest.mark.parametrize("travel", [clone, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_fitted_estimator_does_not_pass_the_token_on(travel, rows):
    network = nn.Sequential(nn.Hardtanh(-50, 50))
    rows[20] = 40
    fitted = searched(network)
    token = pickle.dumps(fitted._search["token"].int, 2)[2:-1]
    assert token in pickle.dumps(fitted)
    assert fitted.fit_transform(rows).max() == 40
    assert token not in pickle.dumps(fitted)
    later = travel(fitted)
    later.network[0].max_val = 30  # The rows that it is tried on do not show this.
    assert later.fit_transform(rows).max() == 30


def test_two_networks_with_the_same_weights_are_told_apart(mlp, rows):
    rows[20] = 400
    wide, narrow = (nn.Sequential(mlp, nn.Hardtanh(-bound, bound)) for bound in (1e3, 5))
    base = searched(wide)
    for network in (wide, narrow):
        assert_close(clone(base).set_params(network=network).fit_transform(rows), network(rows))


def test_another_pooling_object_is_told_apart(rows):
    rows[20] = 40
    base = searched(nn.Identity())
    for top in (50, 30, 20):
        reader = clone(base).set_params(pooling=lambda batch, top=top: batch.clamp(max=top))
        assert reader.fit_transform(rows).max() == min(top, 40)


def test_weights_data_layer_pooling_and_dtype_are_in_the_key(mlp):
    X, base = torch.randn(40, 3, 6), searched(mlp)

    def read(**parameters):
        return clone(base).set_params(**parameters).fit_transform(X)

    read()
    X[20] = 100
    assert_close(read(), mlp(X).mean(dim=1))
    mlp[2].weight.data *= 2
    assert_close(read(), mlp(X).mean(dim=1))
    assert_close(read(layer="1"), mlp[:2](X).mean(dim=1))
    assert_close(read(pooling="last"), mlp(X)[:, -1])
    assert read(dtype="float64").dtype == np.float64


def test_a_patched_library_is_caught_by_the_sampled_rows(mlp, rows, monkeypatch):
    base = searched(mlp)
    clone(base).fit_transform(rows)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh())
    assert_close(clone(base).fit_transform(rows), mlp(rows))


def test_fitted_estimators_share_no_weights(mlp, rows):
    base, expected = searched(mlp), mlp(rows)
    first, second = (clone(base).fit(rows) for _ in range(2))
    for other in (second, copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        other.module_[0].weight.data.zero_()
        assert_close(other.network(rows), expected)
    mlp[0].weight.data *= 2
    assert_close(first.transform(rows), expected)
    assert_close(clone(base).fit(rows).transform(rows), mlp(rows))


def test_a_pickle_holds_each_weight_once(rows):
    network = nn.Sequential(nn.Linear(6, 300), nn.Linear(300, 300))
    fitted = LayerActivations(network).fit(rows)
    assert len(pickle.dumps(fitted)) < 1.05 * len(pickle.dumps(network))


@pytest.mark.parametrize("network", [None, nn.Identity()])
@pytest.mark.parametrize("form", [lambda X: X, lambda X: {"input": X}])
def test_results_are_never_the_users_memory_or_the_caches(network, form, rows):
    X, base = rows.numpy(), searched(network, layer="input")
    results = [clone(base).fit_transform(form(X)) for _ in range(2)]
    results += [clone(base).fit(form(X)).transform(form(X))]
    results += read_layers(network, form(X)).values()
    for index, result in enumerate(results):
        assert not any(np.shares_memory(result, other) for other in (X, *results[:index]))


def test_the_cache_keeps_neither_network_nor_data_alive():
    network, X = nn.Sequential(nn.Linear(6, 2)), np.ones((40, 6), dtype=np.float32)
    reader = searched(network)
    reader.fit_transform(X)
    references = [weakref.ref(one) for one in (network, X, reader.module_)]
    del network, X, reader
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


class Counted(nn.Identity):
    passes = 0

    def forward(self, x):
        Counted.passes += len(x) > 3
        return x


def test_a_searchs_candidates_share_activations_after_travelling_to_a_worker(mlp, rows):
    search, other = searched(nn.Sequential(mlp, Counted())), nn.Sequential(mlp, Counted())
    for changed, n_passes in [({}, 1), ({}, 0), ({"network": other}, 1)]:
        before, candidate = Counted.passes, clone(search).set_params(**changed)
        assert_close(pickle.loads(pickle.dumps(candidate)).fit_transform(rows), mlp(rows))
        assert Counted.passes - before == n_passes
