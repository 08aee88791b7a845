"""From sequences and feature maps to one vector for each row."""

import pytest
import torch
from reading import assert_close, fit_read, read, read_all
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from sklearn_deepkernel import LayerActivations

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

LENGTHS = [5, 2, 3, 1, 5, 4]
POOLINGS = {
    "mean": lambda tokens: tokens.mean(dim=0),
    "first": lambda tokens: tokens[0],
    "last": lambda tokens: tokens[-1],
    "flatten": lambda tokens: torch.cat([tokens, tokens.new_zeros(5, tokens.shape[1])])[:5].ravel(),
    (lambda batch: batch.amax(dim=1)): lambda tokens: tokens.amax(dim=0),
}


class SequenceFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3)
        self.head = nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.lstm(x.transpose(0, 1))[0][-1]).squeeze()


class Encoder(nn.Module):
    """Absolute positions, and torch's fused path with its nested tensors."""

    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(20, 8), nn.Embedding(9, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids) + self.positions(torch.arange(input_ids.shape[1]))
        return self.encoder(x, src_key_padding_mask=attention_mask == 0)


def padded(side, length=5):
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(1, 20, (n,), generator=generator) for n in LENGTHS]
    ids = torch.zeros(len(texts), length, dtype=torch.int64)
    for row, text in zip(ids, texts, strict=True):
        row[slice(len(text)) if side == "right" else slice(-len(text), None)] = text
    return texts, {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize("batch_size", [1, 2, 3, 7, "auto"])
@pytest.mark.parametrize("tokens", [2, 3])
def test_sequence_first_layers_give_one_row_for_each_sample(batch_size, tokens):
    network, X = SequenceFirst(), torch.randn(7, tokens, 4)
    states, (final, _) = network.lstm(X.transpose(0, 1))
    found = read_all(network, X, ["lstm", "lstm:1", "output"], batch_size=batch_size)
    assert_close(found["lstm"], states.mean(dim=0))
    assert_close(found["lstm:1"], final[0])
    assert_close(found["output"], network(X))


@pytest.mark.parametrize("order", ["rows first", "tokens first"])
def test_rows_merged_with_tokens_are_told_apart(order):
    class Merging(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 5)

        def forward(self, x):
            return self.fc((x if order == "rows first" else x.transpose(0, 1)).flatten(0, 1))

    network, X = Merging(), torch.randn(7, 3, 4)
    assert_close(read(network, X, "fc", pooling="flatten"), network.fc(X).flatten(1))


@pytest.mark.parametrize(
    "network",
    [
        lambda: nn.LSTM(4, 3),
        lambda: nn.TransformerEncoderLayer(4, 2, 8),
        lambda: nn.BatchNorm1d(5, track_running_stats=False),
    ],
)
def test_a_network_that_mixes_rows_is_refused(network):
    with pytest.raises(ValueError, match="other rows of its batch"):
        read(network(), torch.randn(7, 5, 4))


@pytest.mark.parametrize("pooling", POOLINGS, ids=lambda p: p if isinstance(p, str) else "max")
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_changes_nothing(side, pooling):
    network = Encoder().eval()
    texts, X = padded(side)
    alone = [network(text[None], torch.ones(1, len(text)))[0] for text in texts]
    expected = torch.stack([POOLINGS[pooling](tokens) for tokens in alone])
    for layer in ("encoder.layers.1", "output"):
        reader = LayerActivations(network, layer=layer, pooling=pooling, batch_size=4).fit(X)
        assert_close(reader.transform(X), expected)
        assert_close(reader.transform(padded(side, length=8)[1]), expected)


def test_flatten_refuses_a_text_longer_than_those_of_fit():
    reader = LayerActivations(Encoder(), pooling="flatten").fit(padded("right")[1])
    ones = torch.ones(3, 7, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"7 tokens.*fitted on 5"):
        reader.transform({"input_ids": ones, "attention_mask": ones})


def test_every_hook_fires_inside_the_fused_encoder():
    network, (texts, X) = Encoder().eval(), padded("right")
    seen = []
    inner = network.encoder.layers[1].linear1
    handle = inner.register_forward_hook(lambda _, args, out: seen.append(out[0].mean(dim=0)))
    for text in texts:
        network(text[None], torch.ones(1, len(text)))
    handle.remove()
    assert_close(read(network, X, "encoder.layers.1.linear1"), torch.stack(seen))


def test_auto_gives_blocks_and_leaves_out_token_ids():
    extractor, _ = fit_read(Encoder(), padded("right")[1], layers="auto")
    blocks = ["encoder.layers.0:input", "encoder.layers.0", "encoder.layers.1"]
    assert list(extractor.poolings)[:4] == ["words", *blocks]
    assert set(extractor.poolings.values()) == {"mean"}


def test_a_network_that_reads_its_last_position_keeps_its_left_padding():
    class LastPosition(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.gru = nn.Embedding(20, 4), nn.GRU(4, 3, batch_first=True)

        def forward(self, input_ids):
            return self.gru(self.words(input_ids))[0][:, -1]

    network, (texts, X) = LastPosition(), padded("left")
    found = read_all(network, X, ["words", "output"])
    assert_close(found["output"], network(X["input_ids"]))
    assert_close(found["words"], torch.stack([network.words(text).mean(dim=0) for text in texts]))


def test_tokens_are_found_where_they_equal_the_channels():
    class Convolution(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.conv = nn.Embedding(20, 5), nn.Conv1d(5, 5, 1)

        def forward(self, input_ids):
            return self.conv(self.words(input_ids).transpose(1, 2)).tanh()

    network, (texts, X) = Convolution(), padded("right")
    expected = torch.cat([network(text[None]).mean(dim=2) for text in texts])
    assert_close(read(network, X), expected)
    with pytest.raises(ValueError, match="first and last axes have one size"):
        read(network, X["input_ids"], pooling="mean")


def test_packed_sequences_bring_their_own_lengths():
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 3)

        def forward(self, x, lengths):
            return self.gru(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0]

    network, X = Packed(), {"x": torch.randn(6, 5, 4), "lengths": torch.tensor(LENGTHS)}
    assert_close(read(network, X, "gru", pooling="last", batch_size=2), network(**X))


def test_a_row_of_padding_alone_is_refused():
    _, X = padded("right")
    X["attention_mask"][2] = 0
    with pytest.raises(ValueError, match="all padding"):
        read(Encoder(), X, "words")


def test_an_additive_mask_is_refused():
    _, X = padded("right")
    X["attention_mask"] = X["attention_mask"].float().log()
    with pytest.raises(ValueError, match="not additive"):
        read(Encoder(), X, "words")


def test_mixing_is_noticed_where_the_first_and_last_rows_are_equal():
    X = torch.randn(7, 5, 4)
    X[-1] = X[0]
    with pytest.raises(ValueError, match="other rows of its batch"):
        read(nn.TransformerEncoderLayer(4, 2, 8), X)


def test_small_maps_are_flattened():
    network, X = nn.Conv2d(1, 4, 3), torch.randn(5, 1, 8, 8)
    reader = LayerActivations(network).fit(X)
    assert reader.pooling_ == {"output": "flatten"}
    assert_close(reader.transform(X), network(X).flatten(1))


def test_wide_maps_are_averaged_only_as_far_as_needed():
    network, X = nn.Conv2d(1, 128, 1), torch.randn(3, 1, 16, 16)
    reader = LayerActivations(network).fit(X)
    assert reader.pooling_ == {"output": "mean to 8x8"}
    assert_close(reader.transform(X), nn.functional.avg_pool2d(network(X), 2).flatten(1))
    assert reader.transform(torch.randn(2, 1, 20, 24)).shape == (2, 8192)


@pytest.mark.parametrize(
    ("network", "shape", "axes"),
    [
        (lambda: nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU()), (2, 9), 2),
        (lambda: nn.Sequential(nn.Conv3d(2, 4, 2), nn.ReLU()), (2, 4, 4, 4), (2, 3, 4)),
        (lambda: nn.Sequential(nn.Linear(2, 4), nn.ReLU()), (9, 2), 1),
        (lambda: nn.Sequential(nn.Linear(2, 4), nn.ReLU()), (5, 5, 2), (1, 2)),
    ],
)
def test_the_mean_keeps_the_channels_wherever_they_are(network, shape, axes):
    network, X = network(), torch.randn(5, *shape)
    assert_close(read(network, X, pooling="mean"), network(X).mean(dim=axes))


def test_a_vector_has_nothing_to_pool(mlp, rows):
    reader = LayerActivations(mlp, pooling="last").fit(rows)
    assert reader.pooling_ == {"output": "flatten"}
    assert_close(reader.transform(rows), mlp(rows))


@pytest.mark.parametrize("network", [None, nn.ReLU()])
@pytest.mark.parametrize("size", [(6, 9), (8, 6)])
def test_images_of_another_size_are_refused_unless_pooled(network, size):
    X, other = torch.rand(4, 3, 6, 8), torch.rand(4, 3, *size)
    with pytest.raises(ValueError, match=r"had shape \(3, 6, 8\) in fit"):
        LayerActivations(network).fit(X).transform(other)
    assert_close(
        LayerActivations(network, pooling="mean").fit(X).transform(other), other.mean((2, 3))
    )


def test_a_size_that_the_network_cannot_take_is_explained():
    reader = LayerActivations(nn.Sequential(nn.Flatten(), nn.Linear(16, 2))).fit(
        torch.rand(4, 4, 4)
    )
    with pytest.raises(ValueError, match=r"rows have shape \(5, 5\)"):
        reader.transform(torch.rand(4, 5, 5))


def test_a_callable_may_work_in_place_and_return_an_array(mlp, rows):
    before = rows.clone()
    assert_close(read(None, rows, pooling=lambda batch: batch.mul_(2).numpy()), 2 * before)
    assert torch.equal(rows, before)


@pytest.mark.parametrize(
    ("pooling", "message"),
    [
        ("max", "pooling must be"),
        ("first", "feature map"),
        (lambda batch: batch.mean(dim=(0, 2)), "keep the first axis"),
    ],
)
def test_a_pooling_that_does_not_apply_is_refused(pooling, message):
    with pytest.raises(ValueError, match=message):
        read(nn.Conv2d(1, 4, 3), torch.randn(5, 1, 8, 8), pooling=pooling)


@pytest.mark.parametrize("frames", [3, 5])
def test_frames_in_the_batch_are_pooled_and_channels_stay(frames):
    class FrameWise(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Conv2d(2, 5, 1), nn.ReLU())

        def forward(self, clips):
            return self.backbone(clips.flatten(0, 1)).unflatten(0, (len(clips), -1))

    network, X = FrameWise(), torch.randn(4, frames, 2, 3, 3)
    assert_close(read(network, X, "backbone"), network(X).mean(dim=1).flatten(1))
    for layer in ("backbone", "output"):
        assert_close(read(network, X, layer, pooling="mean"), network(X).mean(dim=(1, 3, 4)))
