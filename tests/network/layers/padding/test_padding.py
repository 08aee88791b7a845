"""Each kind of padding is stripped, followed or refused, and never averaged in."""

import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import assert_close, fit_read, read, read_all
from recurrent import LENGTHS, Network, Recurrent, Told, masked_mean, means, texts
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

from sklearn_deepkernel import LayerActivations


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=9),
    st.sampled_from(["left", "right"]),
    st.integers(0, 3),
    st.sampled_from([1, 2, "auto"]),
)
def test_neither_padding_nor_neighbours_change_a_row(lengths, side, extra, batch_size):
    network, (rows, _) = Told(), texts(lengths)
    ids = nn.functional.pad(pad_sequence(rows, True, 0, side), (0, extra))
    found = read(network, {"ids": ids, "attention_mask": ids > 0}, batch_size=batch_size)
    assert_close(found, means(network, rows))


def test_positions_that_are_masked_between_real_ones_stay_in_place():
    network, (_, ids) = Told(), texts([7, 7])
    real = torch.tensor([[1, 0, 1, 1, 0, 1, 1]] * 2)
    found = read(network, {"ids": ids, "attention_mask": real})
    assert_close(found, masked_mean(network(ids), real))


@pytest.mark.parametrize("told_by", ["padding_idx", "a mask that is not taken", "kwargs"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_that_forward_is_not_told_of_is_only_left_out_of_the_mean(told_by, side):
    class Swallows(Recurrent):
        def forward(self, ids, **kwargs):
            return super().forward(ids)

    ids = pad_sequence(texts()[0], True, 0, side)
    if told_by == "padding_idx":
        network, X = Recurrent(padding_idx=0), ids
    else:
        network = Swallows() if told_by == "kwargs" else Recurrent()
        X = {"ids": ids, "attention_mask": ids > 0}
    assert_close(read(network, X), masked_mean(network(ids), ids > 0))


@pytest.mark.parametrize("change", ["kernel", "stride", "prefix"])
def test_untold_padding_is_followed_through_a_change_of_length(change):
    class Changes(Network):
        def forward(self, ids):
            x = self.words(ids).mT
            x = nn.functional.pad(x, (2, 0), value=1.0) if change == "prefix" else x
            return self.conv(x).mT

    conv = nn.Conv1d(4, 5, 3 if change == "kernel" else 1, 2 if change == "stride" else 1)
    network, (rows, ids) = Changes(words=nn.Embedding(20, 4, 0), conv=conv), texts()
    assert_close(read(network, ids), means(network, rows))


def test_a_suffix_after_untold_padding_is_refused():
    class Suffixed(Network):
        def forward(self, ids):
            return nn.functional.pad(self.words(ids), (0, 0, 0, 1), value=1.0)

    with pytest.raises(ValueError, match="padding cannot be left out"):
        read(Suffixed(words=nn.Embedding(20, 4, 0)), texts()[1])


def test_a_told_prefix_is_part_of_the_row():
    class Prefixed(Network):
        def forward(self, input_ids, attention_mask=None):
            return self.words(nn.functional.pad(input_ids, (2, 0)))

    network, (rows, _) = Prefixed(words=nn.Embedding(20, 4)), texts()
    ids = pad_sequence(rows, True, 0, "left")
    assert_close(read(network, {"input_ids": ids, "attention_mask": ids > 0}), means(network, rows))


def test_a_network_of_one_length_is_pooled_by_the_mask():
    class Fixed(Network):
        def forward(self, ids, attention_mask):
            return self.head(self.words(ids).flatten(1))

    network, (rows, ids) = Fixed(words=nn.Embedding(20, 9), head=nn.Linear(81, 2)), texts()
    found = read_all(network, {"ids": ids, "attention_mask": ids > 0})
    assert_close(found["words"], means(network.words, rows))
    assert_close(found["head"], network(ids, None))


def test_rows_shorter_than_a_kernel_keep_their_padding():
    class Wide(Network):
        def forward(self, ids, attention_mask):
            return self.conv(self.words(ids).mT).amax(dim=2)

    network, (rows, ids) = Wide(words=nn.Embedding(20, 4), conv=nn.Conv1d(4, 2, 4)), texts()
    right = [network((row if len(row) > 3 else ids[3])[None], None)[0] for row in rows]
    assert_close(read(network, {"ids": ids, "attention_mask": ids > 0}), torch.stack(right))


@pytest.mark.parametrize("form", [list, lambda rows: DataLoader(rows, batch_size=1)])
def test_rows_of_different_lengths_are_averaged_over_time(form):
    network = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU())
    rows = [torch.randn(2, length) for length in [5, 5, *LENGTHS, 5]]
    extractor, reading = fit_read(network, form(rows), layers="auto")
    assert extractor.poolings == {"0": "mean", "1": "mean"}
    assert_close(reading.activations["1"], torch.stack([network(r).mean(dim=1) for r in rows]))


def test_images_of_different_sizes_give_one_mean_a_channel():
    network, images = nn.Conv2d(3, 4, 2), [torch.randn(3, 5, size) for size in LENGTHS]
    assert_close(read(network, images), torch.stack([network(i).mean((1, 2)) for i in images]))


def test_mixing_is_noticed_among_rows_of_different_lengths():
    with pytest.raises(ValueError, match="other rows of its batch"):
        read(nn.TransformerEncoderLayer(4, 2, 8), [torch.randn(n, 4) for n in (3, 5, 6)])


def test_rows_of_one_length_run_together_without_padding():
    network, shapes = Told(), []
    network.gru.register_forward_hook(lambda _, args, out: shapes.append(args[0].shape[:2]))
    _, ids = texts([3, 9, 5] * 10)
    read(network, {"ids": ids, "attention_mask": ids > 0})
    assert [shape for shape in shapes if shape[0] > 3] == [(10, 9), (10, 5), (10, 3)]


def test_untold_padding_is_refused_where_the_tokens_are_reversed():
    class Backwards(Recurrent):
        def forward(self, ids):
            return self.words(ids).flip(1)

    with pytest.raises(ValueError, match="padding cannot be left out"):
        read(Backwards(padding_idx=0), texts()[1])


@pytest.mark.parametrize("row", [0, 3, 5])
def test_a_row_that_is_too_short_for_the_network_is_named(row):
    rows = [torch.randn(2, 2 if index == row else 4 + index) for index in range(6)]
    with pytest.raises(ValueError, match=f"starts at row {row},"):
        read(nn.Conv1d(2, 4, 3), rows)


def test_left_padding_stays_where_an_input_points_at_tokens():
    class Picks(Recurrent):
        def forward(self, ids, attention_mask, entity):
            return self.words(ids)[torch.arange(len(ids)), entity]

    network, ids = Picks(), pad_sequence(texts([20, 18, 17, 19])[0], True, 0, "left")
    X = {"ids": ids, "attention_mask": ids > 0, "entity": torch.tensor([1, 3, 4, 2])}
    assert_close(read(network, X), network(**X))


@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS[::-1], [5, 2, 7, 5]])
@pytest.mark.parametrize("told", [False, True])
def test_rows_that_the_network_sorts_by_length_keep_their_places(lengths, told):
    class Sorts(Recurrent):
        def forward(self, ids, lengths=None):
            lengths, order = (ids > 0).sum(dim=1).sort(descending=True)
            packed = pack_padded_sequence(self.words(ids[order]), lengths, batch_first=True)
            return self.gru(packed)[1][0, order.argsort()]

    network, (rows, ids) = Sorts(padding_idx=0), texts(lengths)
    found = read_all(network, {"ids": ids, "lengths": torch.tensor(lengths)} if told else ids)
    assert_close(found["words"], means(network.words, rows))
    assert_close(found["gru"], means(super(Sorts, network).forward, rows))
    assert_close(found["output"], network(ids))


@pytest.mark.parametrize("padded", [False, True])
def test_the_steps_of_a_loop_over_tokens_are_no_default_layers(padded):
    class Loops(Network):
        def forward(self, x, lengths=None):
            state = None
            for token in x.unbind(dim=1):
                state = self.cell(token, state)
            return self.fc(state)

    network = Loops(cell=nn.GRUCell(2, 3), fc=nn.Linear(3, 2))
    rows = [torch.randn(length, 2) for length in LENGTHS]
    X = {"x": pad_sequence(rows, True), "lengths": torch.tensor(LENGTHS)} if padded else rows
    found = read_all(network, X)
    assert list(found) == ["fc"]
    assert_close(found["fc"], torch.cat([network(row[None]) for row in rows]))


def test_the_copy_is_freed_with_its_estimator_and_needs_no_collection():
    _, ids = texts()
    gc.disable()
    try:
        reader = LayerActivations(Told()).fit({"ids": ids, "attention_mask": ids > 0})
        weight = weakref.ref(reader.module_.words.weight)
        del reader
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("masks", [True, False])
def test_zeros_are_padding_only_where_the_network_masks_them(side, axis, masks):
    class DeepSet(Network):
        def forward(self, x):
            x = x.movedim(axis, 1)
            return masked_mean(self.fc(x), (x != 0).any(dim=2) | (not masks))

    network, rows = DeepSet(fc=nn.Linear(4, 3)), [torch.randn(n, 4) for n in LENGTHS]
    X = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    assert_close(read(network, X.movedim(1, axis), "fc"), means(network.fc, rows if masks else X))
