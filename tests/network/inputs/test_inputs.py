"""The forms of X that hold numbers, with a network and without."""

import numpy as np
import pytest
import scipy.sparse
import skorch.dataset
import torch
from reading import assert_close, fit_read, read, read_all
from sklearn import config_context
from sklearn.utils import _safe_indexing
from sklearn.utils.estimator_checks import parametrize_with_checks
from skorch.helper import SliceDataset, SliceDict
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from sklearn_deepkernel import LayerActivations, list_layers, read_layers
from sklearn_deepkernel._utils.arrays import to_tensor

pd = pytest.importorskip("pandas")


class Endless(IterableDataset):
    """A dataset that does not know its length."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.fc = nn.Embedding(5, 2), nn.Linear(3, 2)

    def forward(self, category, counts):
        return self.embedding(category) + self.fc(counts)


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


FORMS = {
    "DataFrame": pd.DataFrame,
    "list": np.ndarray.tolist,
    "list of tensors": lambda X: list(torch.tensor(X)),
    "object": lambda X: X.astype(object),
    "tensor with gradients": lambda X: torch.tensor(X, requires_grad=True) * 1,
    "sparse tensor": lambda X: torch.tensor(X).to_sparse(),
    "read-only": read_only,
    "Fortran": np.asfortranarray,
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda X: X.astype(">f4"),
    "csr": scipy.sparse.csr_matrix,
    "coo": scipy.sparse.coo_array,
    "dict": lambda X: {"input": X},
    "list of dicts": lambda X: [{"input": row} for row in X],
    "Dataset": lambda X: Subset(TensorDataset(torch.tensor(X)), range(len(X))),
    "SliceDataset": lambda X: SliceDataset(TensorDataset(torch.tensor(X))),
    "skorch Dataset": skorch.dataset.Dataset,
    "IterableDataset": Endless,
    "DataLoader": lambda X: DataLoader(X, batch_size=13),
}


@parametrize_with_checks([LayerActivations()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("with_network", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_x_gives_the_same_rows(mlp, rows, form, with_network):
    network, expected = (mlp, mlp(rows)) if with_network else (None, rows)
    X = FORMS[form](rows.numpy())
    reader = LayerActivations(network, batch_size=16, dtype="float32").fit(X)
    _, reading = fit_read(network, X, batch_size=16, dtype="float32")
    assert_close(*reading.activations.values(), expected)
    assert reading.y is None
    assert_close(reader.transform(X), expected)


@pytest.mark.parametrize("dtype", ["float64", "float16", "int64", "uint8", "uint16", "bool"])
def test_x_is_cast_as_the_network_needs(mlp, dtype):
    X = np.eye(6)
    assert_close(read(mlp, X.astype(dtype)), mlp(torch.eye(6)))
    assert read(None, X.astype(dtype)).dtype == (torch.float32, torch.float64)[dtype == "float64"]
    assert read(mlp.double(), X.astype(dtype)).dtype == torch.float64


@pytest.mark.parametrize("dtype", ["int64", "int16", "float64"])
def test_ids_stay_integers_beside_counts_that_do_not(dtype):
    network, category, counts = TwoInputs(), np.arange(5), np.arange(15).reshape(5, 3)
    X = SliceDict(category=category.astype(dtype), counts=counts.astype(dtype))
    assert_close(read(network, X), network(torch.tensor(category), torch.tensor(counts).float()))


def test_a_network_that_scales_bytes_itself_gets_bytes():
    class Scaling(nn.Module):
        def forward(self, x):
            return x / 255 if x.dtype == torch.uint8 else x

    assert_close(read(Scaling(), np.full((3, 2), 255, dtype=np.uint8)), torch.ones(3, 2))


def test_a_module_written_for_skorch_gets_a_frame_by_column():
    class Columns(nn.Module):
        def forward(self, age, height):
            return age - height

    frame = pd.DataFrame({"height": [1.0, 2.0], "age": [5.0, 9.0]})
    assert read(Columns(), frame).tolist() == [[4.0], [7.0]]


def test_a_module_may_take_the_dict_whole(rows):
    class Whole(nn.Module):
        def forward(self, batch):
            return batch["a"] * batch["b"]

    assert_close(read(Whole(), {"a": rows, "b": rows}), rows**2)


def test_other_columns_are_refused_at_transform(mlp, rows):
    frame = pd.DataFrame(rows.numpy(), columns=list("abcdef"))
    with pytest.raises(ValueError, match="same order"):
        LayerActivations(mlp).fit(frame).transform(frame[list("fedcba")])
    with pytest.raises(ValueError, match="X holds x, but in fit it held input"):
        LayerActivations(mlp).fit({"input": rows}).transform({"x": rows})


@pytest.mark.parametrize(
    "form",
    [
        lambda data: data,
        lambda data: DataLoader(data, batch_size=7, shuffle=True),
        lambda data: DataLoader(list(DataLoader(data, batch_size=7)), batch_size=None),
        lambda data: _safe_indexing(data, np.arange(len(data))[::-1]),
        lambda data: Endless([{"input": x, "labels": int(y)} for x, y in data]),
    ],
)
def test_labels_come_in_the_same_pass_as_their_rows(mlp, rows, form):
    X = form(TensorDataset(rows, torch.arange(len(rows))))
    extractor, reading = fit_read(mlp, X, batch_size=5)
    assert sorted(reading.y) == list(range(len(rows)))
    assert_close(reading.activations["output"], mlp(rows)[reading.y])
    ((block, labels),) = extractor.iter_blocks(X, any_order=True)
    assert_close(block["output"], mlp(rows)[labels])


@pytest.mark.parametrize("option", ["shuffle", "drop_last"])
def test_rows_that_would_not_line_up_are_refused(mlp, rows, option):
    loader = DataLoader(rows, batch_size=7, **{option: True})
    with pytest.raises(ValueError, match="shuffles or drops rows"):
        LayerActivations(mlp).fit(rows).transform(loader)
    with pytest.raises(ValueError, match=r"shuffles or drops rows|inconsistent"):
        LayerActivations(mlp).fit(loader, np.arange(len(rows)))


@pytest.mark.parametrize("with_network", [False, True])
@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.where(np.arange(18).reshape(3, 6) == 8, np.nan, 1), None, "X contains NaN"),
        (np.ones((0, 6)), None, "0 sample"),
        (DataLoader([]), None, "0 sample"),
        (np.ones((3, 6)), [0, 1], "inconsistent numbers of samples"),
        (Endless(np.ones((3, 6))), [0, 1], "inconsistent numbers of samples"),
        ({"a": np.ones((3, 6)), "b": np.ones(2)}, None, "one row for each sample"),
        ([["some"], ["text"]], None, "(?i)text|strings"),
        ([[1.0, 2.0], [1.0]], None, "shape"),
        (TensorDataset(*torch.ones(3, 4, 6)), None, "several inputs by position.*StackDataset"),
        (np.ma.masked_equal(np.eye(6), 1), None, "masked values"),
        (np.pad(np.ones((3, 2, 6)), [(0,), (1,), (0,)], constant_values=np.nan), None, "NaN pads"),
    ],
)
def test_bad_data_is_refused(mlp, with_network, X, y, message):
    with pytest.raises(ValueError, match=message):
        LayerActivations(mlp if with_network else None).fit_transform(X, y)


@pytest.mark.parametrize(
    ("X", "remedy"),
    [
        (pd.DataFrame(np.ones((2, 5))).assign(plan=["basic", "pro"]), "'basic'.*ColumnTransformer"),
        (iter(np.ones((2, 6))), "a Dataset or a DataLoader, not a"),
        (np.ones((2, 6), dtype=complex), "Convert it to floats"),
        (["some", "text"], "pass a Hugging Face name"),
    ],
)
def test_what_holds_no_numbers_gets_the_remedy_for_its_kind(mlp, X, remedy):
    with pytest.raises(ValueError, match=remedy):
        read_layers(mlp, X)


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.DataFrame])
def test_text_without_a_network_asks_for_one(form):
    with pytest.raises(ValueError, match="pass a Hugging Face name"):
        LayerActivations().fit(form(["some", "text"]))


def test_values_too_large_for_float32_are_refused():
    with pytest.raises(ValueError, match="X is too large"):
        read(None, np.full((2, 2), 1e300), dtype=np.float32)


def test_one_row_can_be_read(mlp, rows):
    assert_close(LayerActivations(mlp).fit(rows[:1]).transform(rows[1:2]), mlp(rows[1:2]))


def test_a_clean_memory_mapped_array_is_used_as_it_is(tmp_path, rows):
    np.save(tmp_path / "rows.npy", rows.numpy())
    X = np.load(tmp_path / "rows.npy", mmap_mode="r")
    with config_context(working_memory=1e-4):
        assert read(None, LayerActivations()._validate(X, reset=True)).data_ptr() == X.ctypes.data
    assert to_tensor(X).data_ptr() == X.ctypes.data
    assert not X.flags.writeable


@pytest.mark.parametrize("form", ["read-only", "csr", "DataLoader", "IterableDataset"])
def test_activations_beyond_the_budget_go_to_a_file(mlp, rows, form, monkeypatch):
    mapped = []
    memmap = np.memmap
    monkeypatch.setattr(np, "memmap", lambda *a, **k: mapped.append(memmap(*a, **k)) or mapped[-1])
    X = FORMS[form](rows.numpy())
    with config_context(working_memory=512 / 2**20):
        found = read(mlp, X, "1")
    assert found.data_ptr() == mapped[0].ctypes.data
    assert_close(found, mlp[:2](rows))


@pytest.mark.parametrize("with_network", [False, True])
@pytest.mark.parametrize("form", ["read-only", "csr", "DataLoader"])
def test_blocks_follow_working_memory(rows, form, with_network):
    X = FORMS[form](rows.numpy())
    extractor, _ = fit_read(nn.Identity() if with_network else None, X, layers="input")
    with config_context(working_memory=16 * 10 * rows[0].nbytes / 2**20):
        blocks = [block["input"] for block, _ in extractor.iter_blocks(X)]
    assert 5 <= max(map(len, blocks)) <= 10
    assert_close(torch.cat(blocks), rows)


def test_a_job_too_large_for_the_disk_is_refused_at_once():
    X = scipy.sparse.csr_array((10**7, 10**7), dtype=np.float32)
    with pytest.raises(MemoryError, match=r"GiB.*TMPDIR"):
        read(None, X)


def test_wide_sparse_rows_can_stay_sparse():
    X = scipy.sparse.eye(50, 10**6, dtype=int)
    checked = LayerActivations()._validate(X, reset=True)
    extractor, reading = fit_read(None, checked, keep_sparse=True)
    ((block, _),) = extractor.iter_blocks(checked)
    for matrix in (reading.activations["input"], block["input"]):
        assert (matrix.format, matrix.dtype, (matrix != X).nnz) == ("csr", np.float32, 0)


def test_each_matrix_is_a_layer_and_is_not_copied(rows):
    X = {"a": rows.numpy(), "b[0]": 2 * rows, "age": np.arange(40)}
    found = read_all(None, X)
    assert list_layers(None, X) == {"input": (13,), "a": (6,), "b[0]": (6,)}
    assert list(found) == ["input", "a", "b[0]"]
    assert_close(found["input"], torch.column_stack([rows, 2 * rows, torch.arange(40)]))
    assert [found[n].data_ptr() for n in ("a", "b[0]")] == [rows.data_ptr(), X["b[0]"].data_ptr()]
    assert list(read_all(None, X, ["b[0]", "a*"])) == ["b[0]", "a"]
    assert_close(LayerActivations(layer="a").fit(X).transform(X), rows)


def test_layers_that_were_read_keep_their_names(mlp, rows):
    layers = read_layers(mlp, rows)
    again = read_layers(None, layers)
    assert list(again) == list(layers)
    for name in layers:
        assert_close(again[name], layers[name])


def test_faults_in_a_matrix_are_named(rows):
    with pytest.raises(ValueError, match="layers are 'input', 'a', 'b'"):
        read(None, {"a": rows, "b": rows}, "c")
    with pytest.raises(ValueError, match=r"X\['b'\] contains NaN"):
        read(None, {"a": rows, "b": rows.log()}, "b")


@pytest.mark.parametrize(
    "form", [np.asarray, lambda X: {"a": X, "b": np.ones((9, 1), "f4")}, lambda X: DataLoader(X, 2)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_long_integer_in_any_row_keeps_its_digits(form, sign):
    X = np.arange(9)[:, None]
    X[6] = sign * (2**24 + 1)
    assert read(None, form(X), "input")[6, 0].item() == sign * (2**24 + 1)
