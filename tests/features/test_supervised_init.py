"""SupervisedKernelInit as a transformer: what it sets, what it leaves, and how that trains."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import load_diabetes, load_iris, make_friedman1
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from sklearn_deepkernel import SupervisedKernelInit


def start(network=None, **options):
    return SupervisedKernelInit(network, **{"hidden_layer_sizes": 64, "random_state": 0} | options)


@pytest.fixture(scope="module")
def split(digits):
    X, y = torch.tensor(digits[0], dtype=torch.float32), torch.tensor(digits[1])
    return (X[:1000], y[:1000]), (X[1000:], y[1000:])


class Functional(nn.Module):
    """Its layers are registered in the reverse of their execution order."""

    def __init__(self, activation, end=lambda x: x, depth=2, bias=True):
        super().__init__()
        self.head = nn.Linear(64, 10, bias=bias)
        self.hidden = nn.ModuleList(nn.Linear(64, 64, bias=bias) for _ in range(depth))
        self.activation, self.end = activation, end

    def forward(self, x):
        for layer in reversed(self.hidden):
            x = self.activation(layer(x))
        return self.end(self.head(x))


class Skip(nn.Sequential):
    def forward(self, x):
        out = super().forward(x)
        out += x
        return out


def cnn(norm=nn.Identity):
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 16, 3, padding=1), norm(16), nn.ReLU(inplace=True)),
        *(nn.Conv2d(16, 24, 3, padding=1), nn.ReLU(), norm(24), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(384, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


NETWORKS = {
    "deep": lambda: Functional(F.relu, depth=6),
    "tanh": lambda: Functional(torch.tanh, nn.LogSoftmax(1)),
    "sigmoid": lambda: Functional(nn.Sigmoid()),
    "gelu": lambda: Functional(F.gelu),
    "no bias": lambda: Functional(F.relu, bias=False),
    "cnn": cnn,
    "batch norm": lambda: cnn(nn.BatchNorm2d),
    "residual": lambda: nn.Sequential(
        nn.Linear(64, 48),
        *(Skip(nn.LayerNorm(48), nn.Linear(48, 64), nn.GELU(), nn.Linear(64, 48)) for _ in "ab"),
        nn.Linear(48, 10),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_start_is_accurate_sane_and_survives_training(split, name):
    (X, y), (X_test, y_test) = split
    torch.manual_seed(0)
    fitted = start(NETWORKS[name]()).fit(X, y)
    initial = fitted.score(X_test, y_test)
    assert initial > 0.93
    hidden = fitted.transform(X_test)
    assert 0.1 < hidden.std() < 5
    assert np.mean(hidden.std(0) < 1e-3) < 0.05
    for optimizer, rate in ((torch.optim.Adam, 1e-3), (torch.optim.SGD, 0.05)):
        network = copy.deepcopy(fitted.module_)
        steps = optimizer(network.parameters(), rate)
        for rows in torch.arange(640).split(128):
            steps.zero_grad()
            F.cross_entropy(network.train()(X[rows]), y[rows]).backward()
            steps.step()
            assert (network.eval()(X_test).argmax(1) == y_test).float().mean() > initial - 0.05


def test_layers_are_set_in_execution_order_and_logits_are_calibrated(split):
    train, (X, y) = split
    fitted = start(Functional(F.relu, nn.Softmax(1))).fit(*train)
    assert fitted.initialized_layers_ == ["hidden.1", "hidden.0", "head"]
    probabilities = fitted.module_(X).detach().double().numpy()
    assert probabilities.max(1).mean() == pytest.approx(fitted.score(X, y), abs=0.03)
    assert log_loss(y, probabilities / probabilities.sum(1, keepdims=True)) < 0.2


def test_the_papers_units_combine_landmarks_of_one_class(digits):
    X, y = digits[0][digits[1] < 2][:30], digits[1][digits[1] < 2][:30]
    fitted = start(method="sampled", readout="centroid").fit(X, y)
    weight = fitted.module_[0].weight.detach().numpy()
    for label in (0, 1):
        landmarks, units = X[y == label] - X.mean(0), weight[label::2]
        assert_allclose(units @ np.linalg.pinv(landmarks) @ landmarks, units, atol=1e-8)
    hidden, new = fitted.transform(X), fitted.transform(digits[0][:200])
    distances = [np.linalg.norm(new - hidden[y == label].mean(0), axis=1) for label in (0, 1)]
    logits = fitted.module_(torch.tensor(digits[0][:200]))
    assert (logits.argmax(1).numpy() == np.argmin(distances, 0)).all()


@pytest.mark.parametrize(
    ("convolution", "shape"),
    [
        (nn.Conv1d(4, 10, 4, padding="same", dilation=2, padding_mode="circular"), (4, 16)),
        (nn.Conv2d(4, 10, (3, 2), stride=(1, 2), padding=(1, 0)), (4, 4, 4)),
        (nn.Conv3d(2, 10, 2, padding="valid"), (2, 2, 4, 4)),
    ],
)
def test_patches_are_what_a_convolution_multiplies(split, convolution, shape):
    X, y = split[0]
    pooling = [nn.Flatten(2), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
    fitted = start(nn.Sequential(nn.Unflatten(1, shape), convolution, *pooling)).fit(X, y)
    head = fitted.module_[1]
    expected = F.linear(torch.tensor(fitted.transform(X)), head.weight.flatten(1), head.bias)
    assert torch.allclose(fitted.module_(X), expected, atol=1e-3)


def test_grouped_lazy_half_precision_and_two_path_networks(split):
    class TwoPaths(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Linear(64, 10)
            self.deep = nn.Sequential(
                *(nn.Unflatten(1, (4, 16)), nn.Conv1d(4, 16, 3, groups=4), nn.ReLU()),
                *(nn.Flatten(), nn.LazyLinear(10)),
            )

        def forward(self, x):
            return {"logits": self.wide(x) + self.deep(x)}

    train, test = split
    assert start(TwoPaths()).fit(*train).score(*test) > 0.93
    half = start(Functional(F.relu).bfloat16()).fit(*train)
    assert half.score(*test) > 0.93
    assert half.transform(test[0]).dtype == np.float32


def test_padding_of_sequence_first_tokens_changes_nothing():
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 8)
            self.mix, self.head = nn.Linear(8, 24), nn.Linear(24, 2)

        def forward(self, input_ids, attention_mask):
            hidden = self.mix(self.embed(input_ids.T)).relu() * attention_mask.T[..., None]
            return self.head(hidden.sum(0) / attention_mask.sum(1, keepdim=True))

    torch.manual_seed(0)
    network, ids = Tokens(), torch.randint(1, 9, (200, 5))
    y, fits = (ids == 3).any(1), []
    for padding in ((0, 2), (4, 0)):
        X = {"input_ids": F.pad(ids, padding), "attention_mask": F.pad(ids * 0 + 1, padding)}
        fits.append(start(network, method="sampled").fit(X, y))
        assert fits[-1].score(X, y) > 0.9
    assert list(fits[0].skipped_layers_) == ["embed"]
    assert torch.allclose(fits[0].module_.mix.weight, fits[1].module_.mix.weight)


def test_the_users_network_and_frozen_parts_are_left_alone(split):
    network = cnn(nn.BatchNorm2d)
    network[:3].requires_grad_(False)
    network[10].bias.requires_grad_(False)
    before, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    fitted = start(network).fit(*split[0])
    head_only = start(network, layers=-1).fit(*split[0])
    assert torch.equal(random_state, torch.get_rng_state())
    assert network.training

    def changed(module):
        return {k for k, v in module.state_dict().items() if not torch.equal(v, before[k])}

    assert changed(network) == set()
    assert changed(head_only.module_) == {"12.weight", "12.bias"}
    statistics = {"6.running_mean", "6.running_var"}
    assert (
        changed(fitted.module_)
        == {"4.weight", "4.bias", "10.weight", "12.weight", "12.bias"} | statistics
    )
    assert fitted.skipped_layers_["1"] == "frozen"


@pytest.mark.parametrize(
    ("method", "readout", "floor"),
    [("fitted", "ridge", 0.9), ("sampled", "ridge", 0.6), ("sampled", "centroid", 0.4)],
)
def test_several_targets_in_their_own_units(method, readout, floor):
    X, y = make_friedman1(900, random_state=0)
    Y = np.column_stack([1e6 * y, 1e-3 * X[:, 0] + 5])
    fitted = start(method=method, readout=readout, hidden_layer_sizes=128).fit(X[:600], Y[:600])
    assert fitted.score(X[600:], Y[600:]) > floor


def test_whole_number_targets_and_a_squashed_output():
    X, y = load_diabetes(return_X_y=True)
    assert cross_val_score(start(), X, y, cv=3).mean() > 0.4
    squashed = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1), nn.Sigmoid())
    assert start(squashed).fit(X[:300], y[:300] / 400).score(X[300:], y[300:] / 400) > 0.35


def test_labels_of_any_kind_and_rows_in_any_container(digits):
    X, y = digits[0][:200], digits[1][:200]
    expected = start().fit_transform(X, y)
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), batch_size=7)
    cases = [
        (X, y.astype(str)),
        (X, y[:, None] + 1),
        (scipy.sparse.csr_array(X), y),
        (loader, None),
    ]
    for rows, labels in cases:
        stored = pickle.dumps(start().fit(rows, labels))
        assert b"sklearn_deepkernel._" not in stored
        assert_allclose(pickle.loads(stored).transform(rows), expected, atol=1e-8)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_long_loader_is_sampled_uniformly_with_its_labels(split, shuffle):
    (X, y), test = split
    loader = DataLoader(TensorDataset(X[y.argsort()], y.sort().values), 50, shuffle=shuffle)
    fitted = start(max_samples=300).fit(loader)
    assert fitted.score(DataLoader(TensorDataset(*test), 50, shuffle=True)) > 0.9


def test_a_missing_class_keeps_its_output_and_noise_scores_at_chance(split):
    (X, y), (X_test, y_test) = split
    fitted = start(Functional(F.relu)).fit(X[y != 3], y[y != 3])
    assert (fitted.module_(X_test).argmax(1) == y_test)[y_test != 3].float().mean() > 0.93
    noise = start().fit(X, y.flip(0))
    assert noise.score(X_test, y_test) < 0.2
    assert noise.module_(X_test).softmax(1).amax(1).mean() < 0.2


def test_dead_and_rescaled_inputs(split):
    (X, y), (X_test, y_test) = split
    for method in ("fitted", "sampled"):
        assert np.isfinite(start(method=method).fit_transform(X * 0 + 3, y)).all()
        for scale, shift in ((1e12, 0), (1e-12, 0), (1, 100)):
            fitted = start(method=method).fit(X * scale + shift, y)
            assert fitted.score(X_test * scale + shift, y_test) > 0.88


def test_bad_input_is_refused_with_its_cause(split):
    X, y = split[0]
    diverged = Functional(F.relu)
    diverged.hidden[1].weight.requires_grad_(False).fill_(np.nan)
    cases = [
        (start(nn.Linear(64, 3)), "3 outputs, but y has 10 classes"),
        (start(Functional(F.relu), layers="haed"), "head"),
        (start(Functional(F.relu).requires_grad_(False)), "frozen"),
        (start(diverged), r"'hidden\.0:input' contains NaN"),
        (start(nn.Linear(5, 10)), "failed on X"),
        (start(hidden_layer_sizes=(4, 0)), "hidden_layer_sizes"),
    ]
    for estimator, message in cases:
        with pytest.raises(ValueError, match=message):
            estimator.fit(X, y)
    with pytest.raises(ValueError, match="inconsistent"):
        start().fit(X, y[1:])
    with pytest.raises(MemoryError, match="max_samples"):
        start(hidden_layer_sizes=10**6).fit(X[:, :2], y % 2)
    with pytest.raises(ValueError, match="failed on X"):
        start(nn.Linear(64, 10)).fit(X, y).score(X[:, :9], y)


def test_sorted_classes_need_stratified_folds():
    X, y = load_iris(return_X_y=True)
    with pytest.raises(ValueError, match="StratifiedKFold"):
        cross_val_score(start(), X, y, cv=3, error_score="raise")
    assert cross_val_score(start(), X, y, cv=StratifiedKFold(3)).mean() > 0.9


def test_layers_of_other_kinds_are_reported(split):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(8, 32), nn.Linear(32, 10)
            self.block = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
            self.lstm = nn.LSTM(32, 32, batch_first=True)

        def forward(self, x):
            tokens = self.normed(self.block(self.embed(x.view(-1, 8, 8))))
            return self.head(self.lstm(tokens)[0][:, -1])

    torch.manual_seed(0)
    with torch.autocast("cpu"):
        fitted = start(Mixed()).fit(*split[0])
    assert fitted.initialized_layers_ == ["embed", "block.linear1", "block.linear2", "head"]
    assert {"block.self_attn", "block.norm1", "normed", "lstm"} <= set(fitted.skipped_layers_)
    assert fitted.score(*split[1]) > 0.7


@pytest.mark.parametrize("end", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_it_predicts_what_the_module_gives_in_the_users_labels(split, end):
    (X, y), (X_test, _) = split
    names = np.array(list("abcdefghij"))
    fitted = start(Functional(F.relu, end, depth=1)).fit(X, names[y])
    outputs = fitted.module_(X_test).detach()
    expected = outputs if isinstance(end, nn.Softmax) else outputs.softmax(1)
    assert_allclose(fitted.predict_proba(X_test), expected, atol=1e-4)
    assert (fitted.predict(X_test) == names[outputs.argmax(1)]).all()


def test_one_logit_gives_two_probabilities_and_a_regressor_none(split):
    X, y = split[0]
    binary = start(nn.Linear(64, 1)).fit(X, y > 4)
    assert_allclose(binary.predict_proba(X)[:, 1:], binary.module_(X).sigmoid().detach(), atol=1e-5)
    regressor = start().fit(X, y + 0.5)
    assert_allclose(regressor.predict(X), regressor.module_(X)[:, 0].detach(), atol=1e-4)
    assert not hasattr(regressor, "predict_proba")
