"""Without a network, each matrix of a dict is a layer."""

import numpy as np
import pytest
import torch
from reading import assert_close, read, read_all
from torch.utils.data import DataLoader

from sklearn_deepkernel import LayerActivations, list_layers, read_layers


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
