"""Tuples of arrays, rows of different lengths, and batches that are objects."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Subset

from sklearn_deepkernel import KernelRelevantDimension, LayerActivations, list_layers, read_layers

pd = pytest.importorskip("pandas")


class TwoArguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.fc = nn.Embedding(5, 2), nn.Linear(3, 2)

    def forward(self, category, counts):
        return self.embedding(category) + self.fc(counts)


class OneList(TwoArguments):
    def forward(self, X):
        return super().forward(*X)


@pytest.mark.parametrize("kind", [TwoArguments, OneList])
def test_a_tuple_of_arrays_goes_to_forward_as_it_takes_them(kind):
    network, category, counts = kind(), torch.arange(10) % 5, torch.randn(10, 3)
    expected = TwoArguments.forward(network, category, counts).detach()
    items = [((a, b), 0) for a, b in zip(category, counts, strict=True)]
    for X in ((category.numpy(), counts.double().numpy()), DataLoader(items, 4), items):
        found = LayerActivations(network).fit_transform(X, np.zeros(10))
        assert_allclose(found, expected, atol=1e-6)


def test_a_tuple_of_rows_is_not_taken_for_several_inputs():
    rows, network = torch.randn(20, 3), nn.Linear(3, 2)
    assert_allclose(LayerActivations().fit_transform(tuple(rows[:2].numpy())), rows[:2])
    assert_allclose(read_layers(network, tuple(rows))["output"], network(rows).detach(), atol=1e-6)


def test_vectors_for_tokens_need_no_network_and_no_padding():
    rows = [torch.randn(n, 3).numpy() for n in (4, 2, 7)]
    assert_allclose(LayerActivations().fit_transform(rows), [row.mean(0) for row in rows], 1e-5)


def test_a_column_of_arrays_is_a_matrix():
    rows, network = torch.randn(6, 3), nn.Linear(3, 2)
    table = pd.DataFrame({"embedding": list(rows.numpy())}, index=range(6, 0, -1))
    for X in (table, table["embedding"]):
        assert_allclose(read_layers(None, X)["input"], rows)
        assert_allclose(read_layers(network, X)["output"], network(rows).detach(), atol=1e-6)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gru = nn.Linear(3, 4), nn.GRU(4, 5, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.gru(self.fc(x))[0][:, -1]


@pytest.mark.parametrize(
    "form",
    [
        list,
        lambda rows: [row.tolist() for row in rows],
        lambda rows: pd.Series([row.numpy() for row in rows]),
        lambda rows: {"x": rows},
        lambda rows: [(row, 0) for row in rows],
        lambda rows: Subset(rows, range(len(rows))),
        lambda rows: DataLoader(rows, batch_size=1),
    ],
    ids=["tensors", "lists", "Series", "dict", "pairs", "Dataset", "DataLoader"],
)
def test_rows_of_different_lengths_are_read_as_each_is_alone(form):
    network, rows = Recurrent(), [torch.randn(n, 3) for n in (4, 4, 7, 2, 4, 9, 7, 4)]
    found = read_layers(network, form(rows))
    assert "input" not in found
    with torch.no_grad():
        assert_allclose(found["fc"], [network.fc(row).mean(0) for row in rows], atol=1e-5)
        assert_allclose(found["output"], [network(row[None])[0] for row in rows], atol=1e-5)


def test_one_row_of_another_length_among_many_is_found():
    rows = [torch.randn(3 + (i == 351), 3) for i in range(400)]
    assert read_layers(Recurrent(), rows)["fc"].shape == (400, 4)


def test_an_empty_row_is_named():
    with pytest.raises(ValueError, match="Row 1 of X is empty"):
        read_layers(Recurrent(), [torch.randn(n, 3) for n in (4, 0, 5)])


@dataclass
class Graphs:
    x: torch.Tensor
    graph: torch.Tensor
    y: torch.Tensor


def join(items):
    nodes, y = zip(*items, strict=True)
    graph = torch.repeat_interleave(torch.tensor([len(part) for part in nodes]))
    return Graphs(torch.cat(nodes), graph, torch.tensor(y))


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.hidden, self.head = nn.Linear(3, 6), nn.Linear(6, 4), nn.Linear(4, 2)

    def forward(self, batch):
        x, graph = (batch["x"], batch["graph"]) if type(batch) is dict else (batch.x, batch.graph)
        sums = torch.zeros(int(graph.max()) + 1, 6).index_add(0, graph, self.nodes(x))
        return self.head(self.hidden(sums / graph.bincount()[:, None]))


@pytest.fixture
def graphs():
    # The first graphs have one size, so that their nodes could pass for tokens.
    return [(torch.randn(3 + i // 4 % 5, 3) + 3 * (i % 2), i % 2) for i in range(40)]


@pytest.mark.parametrize(
    "collate",
    [
        join,
        lambda items: (join(items), join(items).y),
        lambda items: vars(join(items)) | {"labels": join(items).y},
    ],
    ids=["object", "object and labels", "dict"],
)
def test_batches_of_graphs_go_to_forward_whole(graphs, collate):
    network, loader = GraphNet(), DataLoader(graphs, 7, collate_fn=collate)
    found = read_layers(network, loader)
    assert list(found) == ["hidden", "head"]
    assert_allclose(found["head"], network(join(graphs)).detach(), atol=1e-5)
    assert list_layers(network, loader)["hidden"] == (4,)
    shuffled = DataLoader(graphs, 7, collate_fn=collate, shuffle=True)
    analysis = pickle.loads(pickle.dumps(KernelRelevantDimension(network).fit(shuffled)))
    assert analysis.predict(loader).tolist() == [label for _, label in graphs]


def test_packed_batches_go_to_forward_whole():
    class Last(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, 4)

        def forward(self, packed):
            return self.gru(packed)[1][0]

    network, rows = Last(), [torch.randn(n, 3) for n in (4, 7, 2, 5, 3)]
    loader = DataLoader(rows, 2, collate_fn=lambda rows: pack_sequence(rows, enforce_sorted=False))
    expected = [network(row[:, None])[0].detach() for row in rows]
    assert_allclose(LayerActivations(network).fit_transform(loader), expected, atol=1e-5)
