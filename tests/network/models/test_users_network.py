import copy
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from reading import assert_close, read, read_all
from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from skorch import NeuralNetClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from sklearn_deepkernel import LayerActivations
from sklearn_deepkernel._models.unwrapping import ends_in_skorch_net


@pytest.fixture
def net(mlp, rows):
    net = NeuralNetClassifier(
        mlp, criterion=nn.CrossEntropyLoss, max_epochs=1, train_split=None, verbose=0
    )
    return net.fit(rows, torch.arange(len(rows)) % 3)


def state_of(module):
    return [
        [part.training for part in module.modules()],
        [(len(part._forward_hooks), len(part._forward_pre_hooks)) for part in module.modules()],
        [tensor.tolist() for tensor in module.state_dict().values()],
        [(p.requires_grad, p.grad is None or p.grad.tolist()) for p in module.parameters()],
    ]


def test_values_are_taken_before_they_are_overwritten(rows):
    network = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 4), nn.ReLU(inplace=True))
    before = rows.clone()
    found = read_all(network, rows.numpy(), ["input", "1", "2"])
    assert torch.equal(rows, before)
    assert_close(found["input"], before)
    assert_close(found["1"], network[1](before.relu()))


@pytest.mark.parametrize("interruption", [None, KeyError, KeyboardInterrupt])
def test_the_users_network_is_left_as_it_was(rows, interruption):
    network = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
    network[0].requires_grad_(False).eval()
    network(rows).sum().backward()
    expected = copy.deepcopy(network).eval()(rows)

    def interrupt(module, args, output):
        if interruption and len(output) > 3:
            raise interruption

    network[1].register_forward_hook(interrupt)
    before = state_of(network)
    if interruption:
        with pytest.raises(interruption):
            read(network, rows)
    else:
        assert_close(read(network, rows), expected)
    assert state_of(network) == before


@pytest.mark.filterwarnings("ignore:.*random in eval mode")
def test_reading_draws_no_random_numbers_of_the_users(rows):
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.rand(x.shape) + random.random() + np.random.rand()  # noqa: NPY002

    generator = torch.Generator()

    def positions():
        numpy = np.random.get_state()  # noqa: NPY002
        tensors = torch.get_rng_state().tolist(), generator.get_state().tolist()
        return random.getstate(), numpy[1].tolist(), numpy[2], tensors

    before = positions()
    for own in (None, generator):
        read(Noisy(), DataLoader(TensorDataset(rows), 8, shuffle=True, generator=own))
    noise = read(Noisy(), torch.zeros(8, 2), batch_size=4)
    assert positions() == before
    assert not torch.equal(noise[:4], noise[4:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrapper", ["compile", "method", "forward", "child", "DataParallel"])
def test_wrappers_do_not_hide_the_plain_names(mlp, rows, wrapper):
    expected, network = mlp[:2](rows), mlp
    if wrapper == "compile":
        network = torch.compile(mlp, backend="eager")
    elif wrapper == "method":
        mlp.compile(backend="eager")
    elif wrapper == "forward":
        mlp.forward = torch.compile(mlp.forward, backend="eager")
    elif wrapper == "child":
        mlp[0] = torch.compile(mlp[0], backend="eager")
    else:
        network = nn.DataParallel(mlp)
    found = read_all(network, rows)
    assert list(found) == ["input", "0", "1", "2"]
    assert_close(found["1"], expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_finite_float32(dtype):
    network = nn.Linear(2, 3).to(dtype)
    nn.init.constant_(network.bias, 30_000)
    found = read(network, np.ones((4, 50, 2)))
    assert found.dtype == torch.float32
    torch.testing.assert_close(found, torch.full((4, 3), 30_000.0), rtol=0.01, atol=0)


def test_the_users_autocast_and_inference_mode_change_nothing(mlp, rows):
    expected = mlp(rows)
    with torch.autocast("cpu"), torch.inference_mode():
        found = read(mlp, rows)
    assert_close(found, expected)


def test_a_diverged_layer_is_named(mlp, rows):
    mlp[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="Layer '2' contains NaN"):
        read_all(mlp, rows)


def test_a_late_overflow_is_named_at_transform(rows):
    reader = LayerActivations(nn.Sequential(nn.Linear(6, 2)).half(), layer="0", batch_size=4).fit(
        rows
    )
    rows[17] = 1e6
    with pytest.raises(ValueError, match="Layer '0' contains NaN or infinity"):
        reader.transform(rows[:20])


def test_a_fitted_estimator_keeps_its_weights(rows):
    class Closure(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(6, 2)
            self.step = lambda x: self.fc(x).tanh()
            self.lock = threading.Lock()

        def forward(self, x):
            self.last = self.step(x)
            return self.last

    network = Closure()
    expected = network(rows)
    reader = LayerActivations(network).fit(rows)
    assert_close(read(network, rows, "fc").tanh(), expected)
    network.fc.weight.data.zero_()
    assert_close(reader.transform(rows), expected)


@pytest.mark.parametrize("reach", ["helper", "default", "list", "hook"])
def test_a_function_that_reaches_the_network_indirectly_is_copied_with_it(mlp, rows, reach):
    def helper(x):
        return mlp[0](x)

    layers = [mlp[0]]
    network = nn.Sequential(mlp[0])
    if reach == "hook":
        network.register_forward_hook(lambda _, args, out: out * layers[0].bias)
    else:
        network.forward = {
            "helper": lambda x: helper(x).tanh(),
            "default": lambda x, layer=mlp[0]: layer(x),
            "list": lambda x: layers[0](x),
        }[reach]
    expected, reader = network(rows), LayerActivations(network).fit(rows)
    mlp[0].bias.data.fill_(5)
    assert_close(reader.transform(rows), expected)


def test_a_closure_that_cannot_be_copied_is_refused(mlp, rows):
    busy = threading.Lock()
    mlp.forward = lambda x: busy and mlp[0](x)
    with pytest.raises(TypeError, match=r"cannot be copied.*lambda.*lock"):
        read(mlp, rows)


def test_changes_to_a_fitted_module_are_seen(rows):
    reader = LayerActivations(nn.Sequential(nn.BatchNorm1d(6), nn.LeakyReLU())).fit(rows)
    for change in (
        lambda module: module[0].running_mean.data.add_(1),
        lambda module: setattr(module[1], "negative_slope", 0.5),
        lambda module: module.__setitem__(1, nn.Tanh()),
        lambda module: module[0].register_forward_hook(lambda _, args, out: 2 * out),
    ):
        reader.transform(rows)
        change(reader.module_)
        assert_close(reader.transform(rows), reader.module_(rows))


def test_threads_on_one_network_get_their_own_activations(mlp):
    inputs = [torch.randn(60, 6) for _ in range(8)]

    def work(X):
        reader = LayerActivations(mlp, layer="1", batch_size=2).fit(X)
        return pickle.loads(pickle.dumps(reader)).transform(X[:30])

    with ThreadPoolExecutor(4) as pool:
        for X, found in zip(inputs, pool.map(work, inputs), strict=True):
            assert_close(found, mlp[:2](X[:30]))


@pytest.mark.parametrize("form", [lambda net: net, FrozenEstimator, make_pipeline])
def test_a_fitted_nets_weights_survive_clone_and_pickle(net, rows, form):
    expected = net.module_(rows)
    reader = clone(LayerActivations(form(net)))
    assert ends_in_skorch_net(reader.network, fitted=True)
    assert_close(reader.fit(rows).transform(rows), expected)
    stored = pickle.dumps(reader)
    assert b"skorch" not in stored
    assert b"sklearn_deepkernel._" not in stored
    assert_close(pickle.loads(stored).transform(rows), expected)
    assert_close(clone(pickle.loads(stored)).fit(rows).transform(rows), expected)


def test_a_pipeline_preprocesses_a_table(net, rows):
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(rows[:, :4].numpy(), columns=list("abcd")).assign(e=list("xy" * 20))
    columns = make_column_transformer((StandardScaler(), list("abcd")), (OneHotEncoder(), ["e"]))
    expected = net.module_(torch.tensor(columns.fit_transform(table)).float())
    reader = LayerActivations(make_pipeline(columns, "passthrough", net)).fit(table)
    columns.fit(table[:7])
    reader = pickle.loads(pickle.dumps(reader))
    assert_close(reader.transform(table), expected)
    assert list(reader.feature_names_in_) == list("abcde")
    with config_context(display="diagram"):
        assert "Sequential" in reader._repr_html_()


def test_a_fixed_net_cannot_be_reset_through_set_params(net):
    reader = LayerActivations(net)
    assert not [name for name in reader.get_params() if name.startswith("network__")]
    with pytest.raises(ValueError, match="network is fixed"):
        reader.set_params(network__lr=1.0)


def test_clone_keeps_set_output(net, rows):
    pytest.importorskip("pandas")

    class Named(LayerActivations):
        def get_feature_names_out(self, input_features=None):
            return np.array(list("abc"), dtype=object)

        def transform(self, X):
            return super().transform(X)

    reader = clone(Named(net).set_output(transform="pandas"))
    assert list(reader.fit(rows).transform(rows).columns) == list("abc")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"network": NeuralNetClassifier(nn.ReLU)}, "(?s)train_network.*module.*FrozenEstimator"),
        ({"network": nn.ReLU}, "is the class ReLU"),
        ({"network": StandardScaler()}, "got StandardScaler"),
        ({"network": nn.LazyLinear(2)}, "lazy"),
        ({"network": nn.ReLU(), "train_network": True}, "needs a skorch net"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"dtype": "float16"}, "dtype must be"),
        ({"device": "abacus"}, "device='abacus'"),
        ({"cache": "yes"}, "cache must be"),
    ],
)
def test_bad_parameters_are_refused(rows, parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LayerActivations(**parameters).fit(rows)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_has_only_its_input_and_output(mlp, rows):
    scripted = torch.jit.script(mlp)
    assert list(read_all(scripted, rows)) == ["input", "output"]
    assert_close(read(scripted, rows), mlp(rows))
    with pytest.raises(ValueError, match="TorchScript"):
        read(scripted, rows, "1")


def test_a_refit_that_fails_leaves_nothing_to_transform_with(mlp, rows):
    reader = LayerActivations(mlp).fit(rows)
    with pytest.raises(ValueError, match="no layer"):
        reader.set_params(network=nn.ReLU(), layer="fc").fit(rows)
    with pytest.raises(NotFittedError):
        reader.transform(rows)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", ["int8", "frozen", "frozen int8"])
def test_quantised_and_frozen_networks_are_read(mlp, rows, kind, dtype):
    network = mlp.eval()
    if "int8" in kind:
        network = torch.ao.quantization.quantize_dynamic(network, {nn.Linear})
    if "frozen" in kind:
        network = torch.jit.freeze(torch.jit.script(network))
    reader = LayerActivations(network).fit(rows.to(dtype))
    np.testing.assert_allclose(reader.transform(rows.double()), mlp(rows).detach(), atol=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_slight_mixing_of_rows_is_refused_in_any_precision(rows, dtype):
    class Leaks(nn.Linear):
        def forward(self, x):
            return super().forward(x + 0.03 * x.mean(dim=0))

    with pytest.raises(ValueError, match="other rows of its batch"):
        read(Leaks(6, 20, bias=False).to(dtype), rows)


def test_only_a_random_layer_gets_a_warning(rows, recwarn):
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    network = nn.Sequential(nn.Linear(6, 2), Noise())
    read(network, rows, "0")
    assert not recwarn
    with pytest.warns(UserWarning, match="'1' is random in eval mode"):
        read_all(network, rows)


def test_one_row_runs_alone_unless_the_network_squeezes_it(mlp, rows):
    sizes = []
    mlp[0].register_forward_hook(lambda _, args, out: sizes.append(len(out)))
    assert_close(LayerActivations(mlp).fit(rows).transform(rows[:1]), mlp(rows)[:1])
    assert sizes[-2] == 1
    mlp.register_forward_hook(lambda _, args, out: out.squeeze())
    assert_close(LayerActivations(mlp).fit(rows).transform(rows[:1]), mlp(rows)[:1])


def test_a_network_that_uses_vmap_is_read_outside_it(mlp, rows):
    class Mapped(nn.Sequential):
        def forward(self, x):
            return self[1](torch.vmap(self[0])(x))

    found = read_all(Mapped(mlp, nn.Tanh()), rows)
    assert list(found) == ["input", "1"]
    assert_close(found["1"], mlp(rows).tanh())
