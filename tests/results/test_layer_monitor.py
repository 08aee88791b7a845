import json
import pickle
import random
from collections import OrderedDict
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.model_selection import KFold
from skorch import NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import Checkpoint, EarlyStopping, LoadInitState, TensorBoard
from skorch.dataset import Dataset
from skorch.helper import predefined_split
from torch import nn

from sklearn_deepkernel import KernelRelevantDimension, LayerMonitor

X, y = make_classification(200, 6, n_informative=4, n_classes=3, random_state=0)
X = X.astype("float32")
TRAIN, VALID = slice(120), slice(120, None)
SMALL = KernelRelevantDimension(n_components=[2, 5], quantiles=[0.5], cv=2)


@pytest.fixture(autouse=True)
def seeded_torch():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def module(outputs=3, first=None):
    hidden = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.3))
    stages = OrderedDict(first=first or nn.Identity(), hidden=hidden, out=nn.Linear(12, outputs))
    return nn.Sequential(stages)


def classifier(*callbacks, network=None, **options):
    defaults = {
        "criterion": nn.CrossEntropyLoss,
        "train_split": predefined_split(Dataset(X[VALID], y[VALID])),
        "classes": [0, 1, 2],
        "max_epochs": 3,
        "batch_size": 32,
        "lr": 0.1,
        "verbose": 0,
    }
    return NeuralNetClassifier(network or module(), callbacks=list(callbacks), **defaults | options)


def fit(*callbacks, **options):
    return classifier(*callbacks, **options).fit(X[TRAIN], y[TRAIN])


def test_the_history_holds_what_the_analysis_finds_on_the_validation_rows():
    record = ["error", "dimension", "noise_level", "alignment", "effective_rank"]
    net = fit(LayerMonitor(["hidden", "out"], analysis=SMALL, record=record))
    direct = clone(SMALL).set_params(network=net, layers=["hidden", "out"]).fit(X[VALID], y[VALID])
    expected = [
        direct.errors_,
        direct.relevant_dimensions_,
        direct.noise_levels_,
        direct.alignments_,
        direct.effective_ranks_,
    ]
    for what, values in zip(record, expected, strict=True):
        found = [net.history[-1, f"kernel_{what}/{layer}"] for layer in direct.layers_]
        assert found == pytest.approx(values, rel=1e-4)
    assert net.history[-1, "kernel_error"] == pytest.approx(direct.errors_.min())


def test_by_default_a_rare_class_counts_as_much_as_the_others():
    rare = (X[VALID, 0] > np.quantile(X[VALID, 0], 0.85)).astype(int)
    rare[:4] = 1
    split = predefined_split(Dataset(X[VALID], rare))
    net = fit(LayerMonitor(["hidden"]), train_split=split, max_epochs=1)
    balanced, plain = (
        KernelRelevantDimension(net, layers=["hidden"], class_weight=weight).fit(X[VALID], rare)
        for weight in ("balanced", None)
    )
    assert net.history[-1, "kernel_error"] == pytest.approx(balanced.errors_.min())
    assert net.history[-1, "kernel_error"] != pytest.approx(plain.cv_errors_.min())


class AlwaysNoisy(nn.Module):
    def forward(self, X):
        return X + 0.01 * torch.randn_like(X)


class Augmented(Dataset):
    """Draws from every global stream, and from one of its own that both splits share."""

    def __init__(self, X, y):
        super().__init__(X, y)
        self.rng = np.random.default_rng(0)

    def transform(self, X, y):
        noise = self.rng.normal() + np.random.normal() + random.random()  # noqa: NPY002
        return X + np.float32(0.01 * noise) + 0.01 * torch.randn(()).numpy(), y


@pytest.mark.filterwarnings("ignore:You set iterator_valid__shuffle")
@pytest.mark.parametrize("layers", ["auto", ["hidden"]])
def test_training_is_bit_for_bit_what_it_is_without_the_monitor(layers):
    def run(*callbacks):
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002
        random.seed(0)
        net = classifier(
            *callbacks,
            network=module(first=AlwaysNoisy()),
            train_split=lambda data, y=None: (data, data),
            iterator_train__shuffle=True,
            iterator_valid__shuffle=True,
            optimizer=torch.optim.Adam,
        ).fit(Augmented(X[TRAIN], y[TRAIN]), None)
        return net.module_.state_dict(), net.history[:, ("train_loss", "valid_loss")]

    unseeded = clone(SMALL).set_params(cv=KFold(2, shuffle=True), random_state=None)
    weights, losses = run()
    monitored_weights, monitored_losses = run(LayerMonitor(layers, analysis=unseeded, max_rows=70))
    assert monitored_losses == losses
    assert all(torch.equal(monitored_weights[name], weights[name]) for name in weights)


def test_values_are_repeated_between_analyses_and_never_count_as_best():
    history = fit(LayerMonitor("out", every=3, analysis=SMALL), max_epochs=7).history
    every_epoch = fit(LayerMonitor("out", analysis=SMALL), max_epochs=1).history
    errors = history[:, "kernel_error"]
    assert errors == [errors[0]] * 2 + [errors[2]] * 3 + [errors[5]] * 2
    assert len(set(errors)) > 1
    assert set(history[1]) == set(every_epoch[0])
    expected = [error < min(errors[:i], default=np.inf) for i, error in enumerate(errors)]
    assert history[:, "kernel_error_best"] == history[:, "kernel_error/out_best"] == expected


def test_auto_follows_the_stages_but_not_the_input():
    net = fit(LayerMonitor(analysis=SMALL), max_epochs=2)
    keys = {key for key in net.history[-1] if key.startswith("kernel") and "best" not in key}
    assert keys == {"kernel_error", "kernel_error/hidden", "kernel_error/out"}


def test_early_stopping_waits_for_the_next_analysis():
    frozen = nn.Sequential(nn.Linear(6, 3))
    callbacks = LayerMonitor(every=3, analysis=SMALL), EarlyStopping("kernel_error", patience=3)
    assert len(fit(*callbacks, network=frozen, lr=0.0, max_epochs=20).history) == 4


def test_checkpoint_saves_the_best_epoch_as_json_and_training_resumes(tmp_path):
    checkpoint = Checkpoint(monitor="kernel_error_best", dirname=tmp_path)
    monitor = LayerMonitor(every=2, analysis=SMALL, record=["error", "dimension"])
    errors = fit(monitor, checkpoint, max_epochs=4).history[:, "kernel_error"]
    saved = json.loads((tmp_path / "history.json").read_text())
    assert len(saved) == np.argmin(errors) + 1

    resumed = fit(clone(monitor), checkpoint, LoadInitState(checkpoint), max_epochs=2)
    assert len(resumed.history[:, "kernel_dimension/out"]) == len(saved) + 2


def test_the_printed_log_has_a_column_for_each_layer(capsys):
    fit(LayerMonitor("hidden", every=2, analysis=SMALL), verbose=1)
    header, _, *lines = capsys.readouterr().out.splitlines()
    assert "kernel_error/hidden" in header.split()
    assert [len(line.split()) for line in lines] == [len(header.split())] * 3


def test_a_logger_gets_a_value_in_every_epoch():
    writer = Mock()
    net = fit(LayerMonitor("hidden", every=3, analysis=SMALL), TensorBoard(writer))
    calls = [call.kwargs for call in writer.add_scalar.call_args_list]
    logged = [call["scalar_value"] for call in calls if call["tag"] == "kernel_error/hidden"]
    assert logged == net.history[:, "kernel_error/hidden"]


def test_max_rows_samples_across_rows_that_are_sorted_by_class():
    order = np.argsort(y)
    seen = []

    def pooling(values):
        seen.extend(values.tolist())
        return values

    split = predefined_split(Dataset(X[order], y[order]))
    monitor = LayerMonitor("input", analysis=clone(SMALL).set_params(pooling=pooling), max_rows=40)
    net = classifier(monitor, train_split=split, max_epochs=1).fit(X[TRAIN], y[TRAIN])
    seen.clear()
    net.partial_fit(X[TRAIN], y[TRAIN])
    analysed = [label for row, label in zip(X.tolist(), y, strict=True) if row in seen]
    assert len(analysed) == 40
    assert set(analysed) == {0, 1, 2}


def test_a_module_that_overwrites_its_input_is_analysed_on_the_original_rows():
    network = module(first=nn.ReLU(inplace=True))
    net = fit(LayerMonitor("input", analysis=SMALL), network=network, max_epochs=1)
    direct = clone(SMALL).fit(X[VALID], y[VALID])
    assert net.history[-1, "kernel_error"] == pytest.approx(direct.errors_.min())


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 1)

    def forward(self, left, right):
        return self.out(torch.cat([left, right], dim=1))


def test_a_regressor_with_dict_inputs_and_whole_number_targets():
    targets = (10.0 * y[:, None]).astype("float32")
    monitor = LayerMonitor("out", analysis=SMALL, max_rows=30)
    net = NeuralNetRegressor(TwoInputs, callbacks=[monitor], max_epochs=1, verbose=0)
    net.fit({"left": X[:, :2], "right": X[:, 2:]}, targets)
    assert net.history[-1, "kernel_error"] > 1  # A squared error, not a rate.


def test_a_diverged_network_trains_on_and_gets_nan():
    net = fit(LayerMonitor("out", analysis=SMALL), max_epochs=1)
    net.module_.out.weight.data.fill_(np.nan)
    net.partial_fit(X[TRAIN], y[TRAIN])
    assert np.isnan(net.history[-1, "kernel_error/out"])
    assert net.history[-1, "kernel_error_best"] is False


def test_a_fitted_net_can_be_pickled_and_its_monitor_searched():
    net = fit(("monitor", LayerMonitor("out", analysis=SMALL)), max_epochs=1)
    restored = pickle.loads(pickle.dumps(net))
    restored.set_params(callbacks__monitor__layers="hidden", callbacks__monitor__every=5)
    assert "kernel_error/hidden" in restored.partial_fit(X[TRAIN], y[TRAIN]).history[-1]


def test_a_misspelt_layer_is_refused_after_one_step():
    net = classifier(LayerMonitor("hiden"))
    with pytest.raises(ValueError, match="hidden"):
        net.fit(X[TRAIN], y[TRAIN])
    assert len(net.history[-1, "batches"]) == 1


@pytest.mark.parametrize(
    ("callbacks", "options", "message"),
    [
        ([LayerMonitor(every=0)], {}, "every must be"),
        ([LayerMonitor(max_rows=0.5)], {}, "max_rows must be"),
        ([LayerMonitor(record="error")], {}, "record must be a sequence"),
        ([LayerMonitor(record=["loss"])], {}, "record must be 'error' or"),
        ([LayerMonitor()], {"train_split": None}, "train_split"),
        ([LayerMonitor(), LayerMonitor()], {}, "Two monitors"),
        ([EarlyStopping("kernel_error"), LayerMonitor()], {}, "Put LayerMonitor first"),
        ([LayerMonitor(every=9), EarlyStopping("kernel_error")], {}, "Set patience to 9"),
    ],
)
def test_a_setup_that_cannot_work_is_refused(callbacks, options, message):
    with pytest.raises(ValueError, match=message):
        fit(*callbacks, **options)
