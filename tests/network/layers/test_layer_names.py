from collections import OrderedDict

import pytest
import torch
from reading import assert_close, read, read_all
from torch import nn

from sklearn_deepkernel import LayerActivations, list_layers
from sklearn_deepkernel._layers.names import select_modules


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc2 = nn.Linear(8, 3)
        self.fc1 = nn.Linear(6, 8)
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        return self.fc2(torch.relu(self.fc1(x))).softmax(dim=1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 6)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.fc(self.relu(x.clone()))
        out += x
        return self.relu(out)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.output = nn.Linear(6, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.output(x).tanh()


class Returns(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(x)


@pytest.mark.parametrize(
    ("layer", "name", "depth"),
    [("input", "input", 0), ("0", "0", 1), (1, "1", 2), (-1, "2", 3), ("output", "output", 3)],
)
def test_names_and_indices_give_the_networks_own_values(mlp, rows, layer, name, depth):
    activations = read_all(mlp, rows, layer)
    assert list(activations) == [name]
    assert_close(activations[name], mlp[:depth](rows))


def test_input_suffix_reaches_a_functional_activation(rows):
    network = Functional()
    assert_close(read(network, rows, "fc2:input"), network.fc1(rows).relu())


def test_input_suffix_follows_the_signature_where_arguments_are_named(rows):
    class Gate(nn.Module):
        def forward(self, x, gate):
            return x * gate

    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = Gate()

        def forward(self, x):
            return self.gate(gate=x.sigmoid(), x=2 * x)

    assert_close(read(Gated(), rows, "gate:input"), 2 * rows)


def test_layers_come_in_execution_order(rows):
    assert list(read_all(Functional(), rows, ["output", "fc2", "fc1", "fc1"])) == [
        "fc1",
        "fc2",
        "output",
    ]


def test_list_layers_gives_shapes_in_execution_order(rows):
    assert list(list_layers(Functional(), rows).items()) == [
        ("input", (6,)),
        ("fc1", (8,)),
        ("fc2:input", (8,)),
        ("fc2", (3,)),
        ("output", (3,)),
    ]
    assert list_layers(None, rows) == {"input": (6,)}


def test_every_listed_layer_can_be_read(rows):
    network = Stacked()
    listed = list_layers(network, rows)
    widths = {name: one.shape[1:] for name, one in read_all(network, rows, list(listed)).items()}
    assert widths == listed


def test_each_call_of_a_reused_module_has_a_name(rows):
    block = Block()
    assert_close(read(block, rows, "relu@0"), rows.relu())
    assert_close(read(block, rows, "relu@1:input"), block.fc(rows.relu()) + rows)
    with pytest.raises(ValueError, match=r"called 2 times.*'relu@0', 'relu@1'"):
        read(block, rows, "relu")


def test_an_index_picks_its_own_call_of_a_reused_module(rows):
    tanh = nn.Tanh()
    network = nn.Sequential(nn.Linear(6, 5), tanh, nn.Linear(5, 4), tanh)
    assert_close(read(network, rows, 1), network[:2](rows))
    assert_close(read(network, rows, 3), network(rows))
    with pytest.raises(ValueError, match="'1@0', '1@1'"):
        read(network, rows, "3")


def test_a_module_named_output_does_not_hide_the_networks_output(rows):
    network = Stacked()
    assert_close(read(network, rows, "output"), network(rows))
    assert_close(read(network, rows, "output@0").tanh(), network(rows))


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("blocks.*", ["blocks.0", "blocks.1"]),
        ("*.fc", ["blocks.0.fc", "blocks.1.fc"]),
        ("blocks.[1].relu", ["blocks.1.relu@0", "blocks.1.relu@1"]),
        ("*.relu@1", ["blocks.0.relu@1", "blocks.1.relu@1"]),
        ("blocks.?:input", ["blocks.0:input", "blocks.1:input"]),
    ],
)
def test_globs(rows, pattern, names):
    assert list(read_all(Stacked(), rows, pattern)) == names


def test_select_modules_needs_no_data():
    assert select_modules(Stacked(), [-1, "*.fc"]) == ["blocks.0.fc", "blocks.1.fc", "output"]
    with pytest.raises(ValueError, match="nearest names are 'blocks'"):
        select_modules(Stacked(), "block")


@pytest.mark.parametrize(
    ("network", "layer", "message"),
    [
        (Functional, "fx1", "no layer 'fx1'.*'fc1'"),
        (Functional, "fc1.weight", "parameter or buffer.*'fc1'"),
        (Functional, "unused", "never called"),
        (Functional, "fc1:inputs", "'fc1:input'"),
        (Functional, "fc1@1", "Choose among.*'fc1'"),
        (Functional, "conv*", "no layer matching"),
        (Functional, 3, "out of range.*3 direct children"),
        (Functional, 1.5, "name or index"),
        (Functional, [], "name or index"),
        (Stacked, "blocks", r"ModuleList.*'blocks.0', 'blocks.1'"),
        (Stacked, "fc", "'blocks.0.fc', 'blocks.1.fc'"),
        (lambda: None, "fc1", "network=None"),
    ],
)
def test_a_wrong_layer_is_refused_with_the_nearest_names(rows, network, layer, message):
    with pytest.raises(ValueError, match=message):
        read_all(network(), rows, layer)


@pytest.mark.parametrize("layer", ["auto", "*", ["0"]])
def test_one_layer_means_one(mlp, rows, layer):
    with pytest.raises(ValueError, match="one layer's name"):
        LayerActivations(mlp, layer=layer).fit(rows)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: (2 * x, (x, x)),
        lambda x: (x.sum(), 2 * x),
        lambda x: {"loss": x.sum(), "features": 2 * x},
        lambda x: {"aux": x, "logits": 2 * x},
        lambda x: OrderedDict(b=2 * x, a=x),
    ],
)
def test_the_main_tensor_of_a_structure_is_read(rows, wrap):
    assert_close(read(Returns(wrap), rows), 2 * rows)


def test_a_dict_without_a_main_tensor_offers_its_entries(rows):
    network = Returns(lambda x: {"mean": x + 1, "scale": x.exp()})
    with pytest.raises(ValueError, match="'output:mean', 'output:scale'"):
        read(network, rows)
    assert_close(read(network, rows, "output:scale"), rows.exp())
    assert list(read_all(network, rows)) == ["input", "output:mean", "output:scale"]


def test_a_layer_without_rows_is_refused(rows):
    with pytest.raises(ValueError, match="one row for each sample"):
        read(Returns(lambda x: x @ x.T), rows)


def test_auto_leaves_out_stages_that_repeat_their_input():
    network = nn.Sequential(
        nn.Conv2d(1, 2, 3),
        nn.ReLU(inplace=True),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(8, 3),
        nn.Identity(),
    ).to(memory_format=torch.channels_last)
    assert list(read_all(network, torch.rand(5, 1, 4, 4))) == ["input", "0", "1", "4"]


def test_auto_takes_blocks_whole(rows):
    assert list(read_all(Stacked(), rows)) == [
        "input",
        "blocks.0",
        "blocks.1",
        "output@0",
        "output",
    ]
    assert list(read_all(nn.Sequential(Block(), nn.Linear(6, 2)), rows)) == ["input", "0", "1"]


def test_auto_opens_a_wrapper(mlp, rows):
    assert list(read_all(Returns(mlp), rows)) == ["input", "wrap.0", "wrap.1", "wrap.2"]


def test_auto_keeps_the_stages_of_a_residual_network(rows):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            for index, depth in enumerate([1, 6, 1]):
                self.add_module(f"layer{index}", nn.Sequential(*(Block() for _ in range(depth))))

        def forward(self, x):
            return self.layer2(self.layer1(self.layer0(x)))

    assert list(read_all(Residual(), rows)) == ["input", "layer0", "layer1", "layer2"]


def test_one_pass_serves_all_layers_and_stops_after_the_last(mlp):
    counts = {0: [], 2: []}
    for index, sizes in counts.items():
        mlp[index].register_forward_hook(lambda _, args, out, sizes=sizes: sizes.append(len(out)))
    read_all(mlp, torch.randn(100, 6), ["0", "1"], batch_size=50, cache=False)
    assert [size for size in counts[0] if size > 3] == [50, 50]
    assert max(counts[2]) <= 3


def test_layers_before_a_failure_can_be_read(rows):
    network = nn.Sequential(nn.Linear(6, 4), nn.Linear(5, 2))
    assert_close(read(network, rows, "0"), network[0](rows))
    with pytest.raises(ValueError, match=r"failed on X, .* whose rows have shape \(6,\)"):
        read(network, rows, "1")


@pytest.mark.parametrize("name", ["w[0]", "a*"])
def test_a_name_that_looks_like_a_glob_is_a_name(rows, name):
    layers = {"w0": nn.Linear(6, 5), "ab": nn.Tanh(), name: nn.Linear(5, 2), "end": nn.ReLU()}
    network = nn.Sequential(OrderedDict(layers))
    assert_close(LayerActivations(network, layer=name).fit_transform(rows), network[:3](rows))
    assert select_modules(network, name) == [name]
