"""Masks and lengths are found under any name, and each is given to its own inputs."""

import pytest
import torch
from reading import assert_close, read, read_all
from recurrent import LENGTHS, Network, Recurrent, Told, masked_mean, means, texts
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from sklearn_deepkernel import LayerActivations


@pytest.mark.parametrize(
    "marks",
    [
        lambda real: {"lengths": real.sum(dim=1)},
        lambda real: {"mask": real},
        lambda real: {"mask": ~real},
        lambda real: {"mask": real[:, None].float()},
        lambda real: {"valid": real.sum(dim=1)},
        lambda real: {"lengths": real.sum(dim=1), "attention_mask": real},
    ],
)
def test_lengths_and_masks_of_any_name_or_convention_are_found(marks):
    network, (rows, ids) = Told(), texts()
    assert_close(read(network, {"ids": ids, **marks(ids > 0)}), means(network, rows))


@pytest.mark.parametrize("size", [9, 10, 12])
def test_lengths_find_their_axis_whatever_lies_in_the_padding(size):
    class Spectra(Network):
        def forward(self, table, x, lengths):
            return self.conv(x) + 0 * self.fc(table)[:, None]

    network, x = (
        Spectra(conv=nn.Conv1d(12, 4, 3, stride=2), fc=nn.Linear(11, 1)),
        torch.randn(6, 12, size),
    )
    right = [network.conv(row[:, :n]).mean(dim=1) for row, n in zip(x, LENGTHS, strict=True)]
    X = {"table": torch.randn(6, 11), "x": x, "lengths": torch.tensor(LENGTHS)}
    assert_close(read(network, X), torch.stack(right))


def test_a_fit_without_padding_is_ready_for_some():
    network, (rows, ids) = Told(), texts()
    whole = {"ids": ids[[0, 4]], "attention_mask": torch.ones(2, 9)}
    found = LayerActivations(network).fit(whole).transform({"ids": ids, "attention_mask": ids > 0})
    assert_close(found, means(network, rows))


@pytest.mark.parametrize("fill", ["zeros", "noise"])
@pytest.mark.parametrize("lengths", [LENGTHS[::-1], [2, 5, 3, 5, 1, 4]])
def test_each_tower_has_its_own_mask(lengths, fill):
    class Towers(Network):
        def forward(self, ids_a, mask_a, ids_b, mask_b):
            a, b = masked_mean(self.a(ids_a), mask_a), masked_mean(self.b(ids_b), mask_b)
            return a * b

    network, X, rows = Towers(a=nn.Embedding(20, 4), b=nn.Embedding(20, 4)), {}, {}
    for tower, sizes in ("a", LENGTHS), ("b", lengths):
        rows[tower], ids = texts(sizes)
        noise = torch.randint_like(ids, 20) * (fill == "noise")
        X |= {f"ids_{tower}": torch.where(ids > 0, ids, noise), f"mask_{tower}": ids > 0}
    for tower, found in read_all(network, X, ["a", "b"]).items():
        assert_close(found, means(getattr(network, tower), rows[tower]))


def test_a_table_as_wide_as_the_text_is_long_is_not_cut():
    class Mixed(Told):
        def forward(self, ids, attention_mask, table):
            return super().forward(ids) * table.sum(dim=1)[:, None, None]

    network, (rows, ids), table = Mixed(), texts(), torch.randn(6, 9)
    found = read(network, {"ids": ids, "attention_mask": ids > 0, "table": table})
    assert_close(found, means(super(Mixed, network).forward, rows) * table.sum(1, keepdim=True))


@pytest.mark.parametrize("name", ["pixel_mask", "mask"])
def test_a_mask_that_cannot_be_placed_is_refused_by_name(name):
    class Masked(Network):
        def forward(self, image, **masks):
            return self.conv(image).mean(dim=(2, 3))

    network, image = Masked(conv=nn.Conv2d(3, 4, 1)), torch.randn(5, 3, 6, 6)
    X = {"image": image, name: torch.ones(5, 6, 6)}
    reader = LayerActivations(network, layer="conv", pooling="mean").fit(X)
    assert_close(reader.transform(X), network(image))
    X[name][2, 4:] = 0
    assert_close(read(network, X), network(image))
    for refused in (lambda: reader.transform(X), lambda: read_all(network, X)):
        with pytest.raises(ValueError, match=f"'{name}'.*cannot be placed"):
            refused()


def test_a_mask_whose_meaning_nothing_shows_is_refused():
    network, ids = Told(), torch.randint(1, 20, (6, 9))
    with pytest.raises(ValueError, match=r"'mask'.*cannot be placed"):
        read(network, {"ids": ids, "mask": torch.rand(6, 9) < 0.5})


def test_a_measured_length_is_no_padding():
    class Columns(Network):
        def forward(self, petal_len, sepal_length):
            return self.fc(torch.stack([petal_len, sepal_length], dim=1))

    network = Columns(fc=nn.Linear(1, 3))
    X = {"petal_len": torch.rand(6, 1), "sepal_length": torch.arange(1.0, 7)[:, None]}
    assert_close(read(network, X), network(**X).mean(dim=1))


def test_lengths_beyond_the_rows_are_refused():
    _, ids = texts()
    reader = LayerActivations(Told()).fit({"ids": ids, "lengths": torch.tensor(LENGTHS)})
    with pytest.raises(ValueError, match="length of 10, for 9"):
        reader.transform({"ids": ids, "lengths": torch.tensor(LENGTHS) + 1})


class Packs(Recurrent):
    def forward(self, ids, n):
        packed = pack_padded_sequence(self.words(ids), n, batch_first=True, enforce_sorted=False)
        return self.gru(packed)[1][0]


class Pools(Recurrent):
    def forward(self, ids, skip):
        return masked_mean(self.words(ids), ~skip)


@pytest.mark.parametrize("form", [dict, lambda X: tuple(X.values())])
@pytest.mark.parametrize("kind", [Packs, Pools])
def test_marks_of_any_name_are_known_before_any_row_has_padding(kind, form):
    network, (rows, ids) = kind(), texts()
    X = {"ids": ids} | ({"n": torch.tensor(LENGTHS)} if kind is Packs else {"skip": ids == 0})
    whole = {name: entry[[0, 4]] for name, entry in X.items()}
    reader = LayerActivations(network, layer="words").fit(form(whole))
    assert_close(reader.transform(form(X)), means(network.words, rows))


def test_a_flag_that_is_off_in_fit_is_no_mask():
    class Flagged(Recurrent):
        def forward(self, ids, holiday):
            return self.gru(self.words(ids) + holiday[..., None])[0]

    network, ids = Flagged(), torch.randint(20, (6, 9))
    reader = LayerActivations(network).fit({"ids": ids, "holiday": ids < 0})
    X = {"ids": ids, "holiday": (torch.arange(9) > 6).repeat(6, 1)}
    assert_close(reader.transform(X), network(**X).mean(dim=1))


def test_the_parts_of_a_tuple_have_the_names_of_their_parameters():
    network, (rows, ids) = Told(), texts()
    noisy = torch.where(ids > 0, ids, torch.randint_like(ids, 20))
    assert_close(read(network, (noisy, ids > 0)), means(network, rows))


def test_the_items_that_a_set_lacks_may_be_anywhere():
    class Sets(Network):
        def forward(self, x, mask):
            return masked_mean(self.fc(x), mask)

    network, mask = Sets(fc=nn.Linear(3, 4)), (torch.rand(8, 7) < 0.6) | (torch.arange(7) == 3)
    X = {"x": torch.randn(8, 7, 3) * mask[..., None], "mask": mask}
    assert_close(read(network, X, "fc"), network(**X))


@pytest.mark.parametrize("side", ["left", "right"])
def test_an_id_is_padding_if_the_network_itself_masks_it(side):
    class Masks(Pools):
        def forward(self, ids):
            return super().forward(ids, ids == 0)

    rows, _ = texts()
    network, plain, ids = Masks(), Recurrent(), pad_sequence(rows, True, 0, side)
    assert_close(read(network, ids, "words"), means(network.words, rows))
    assert_close(read(plain, ids), plain(ids).mean(dim=1))


@pytest.mark.parametrize("form", [torch.Tensor.float, lambda ids: torch.stack([ids, ids], dim=2)])
def test_a_padding_idx_is_found_in_floats_and_in_several_ids_a_token(form):
    class Fields(Network):
        def forward(self, ids):
            return self.words(ids.long()).flatten(2) + 1

    network, (_, ids) = Fields(words=nn.Embedding(20, 4, 0)), texts()
    assert_close(read(network, form(ids)), masked_mean(network(form(ids)), ids > 0))


def test_lengths_as_shares_of_the_longest_are_refused():
    _, ids = texts()
    with pytest.raises(ValueError, match=r"'lengths'.*cannot be placed"):
        read(Told(), {"ids": ids, "lengths": torch.tensor(LENGTHS) / 9})


def test_images_are_cropped_to_their_pixel_mask():
    class Detector(Network):
        def forward(self, pixel_values, pixel_mask=None):
            return self.fc(self.conv(pixel_values).flatten(2).mT)

    network = Detector(conv=nn.Conv2d(3, 4, 3, stride=2), fc=nn.Linear(4, 5))
    sizes = [(12, 7), (5, 14), (12, 14), (6, 6), (5, 14)]
    images, mask = torch.randn(5, 3, 12, 14), torch.zeros(5, 12, 14, dtype=torch.long)
    crops = [
        image[:, :height, :width] for image, (height, width) in zip(images, sizes, strict=True)
    ]
    for own, (height, width) in zip(mask, sizes, strict=True):
        own[:height, :width] = 1
    found = read_all(network, X := {"pixel_values": images, "pixel_mask": mask})
    assert list(found) == ["conv", "fc"]
    assert_close(found["fc"], means(network, crops))
    assert_close(found["conv"], torch.stack([network.conv(one).mean((1, 2)) for one in crops]))
    assert_close(read(network, X, pooling="flatten"), network(images).flatten(1))
    mask[2, 3, 3] = 0
    with pytest.raises(ValueError, match=r"'pixel_mask'.*cannot be placed"):
        read_all(network, X)


def test_lengths_count_from_the_end_where_the_filler_comes_first():
    network, (rows, _) = Told(), texts()
    X = {"ids": pad_sequence(rows, True, 0, "left"), "lengths": torch.tensor(LENGTHS)}
    assert_close(read(network, X), means(network, rows))


@pytest.mark.parametrize("wrap", [lambda X: X, lambda X: DataLoader(X, 4)])
def test_a_mask_in_the_labels_place_is_refused_and_the_remedies_work(wrap):
    network, (rows, ids), y = Told(), texts(), torch.arange(6) % 2
    mask = (ids > 0).long()
    for parts in [(ids, mask), (ids.flip(1), mask.flip(1) == 0), (ids, mask, y)]:
        with pytest.raises(ValueError, match=r"Yield \(\(ids, mask\), label\).*StackDataset"):
            read(network, wrap(TensorDataset(*parts)))
    paired = StackDataset(TensorDataset(ids, mask), y)
    for X in (paired, StackDataset(ids=ids, attention_mask=mask, labels=y)):
        assert_close(read(network, wrap(X)), means(network, rows))
    tags = torch.arange(9).expand(6, 9) < 2  # Labels of tokens may be one run too.
    assert read(network, wrap(TensorDataset(ids, tags))).shape == (6, 6)


def test_a_frame_of_unpadded_tokens_goes_column_by_column():
    pd, network, (rows, _) = pytest.importorskip("pandas"), Told(), texts()
    columns = {"ids": [row.tolist() for row in rows], "attention_mask": [[1] * n for n in LENGTHS]}
    assert_close(read(network, pd.DataFrame(columns)), means(network, rows))
