"""Targets for each token make each labelled token a row."""

import numpy as np
import pytest
import torch
from reading import assert_close, fit_read
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from sklearn_deepkernel import (
    KernelRelevantDimension,
    LayerKernelClassifier,
    LayerKernelPCA,
    read_layers,
)
from sklearn_deepkernel._layers.tokens import is_token_targets

LENGTHS = [5, 2, 7, 3, 5]


class Tagger(nn.Module):
    def __init__(self, prefix=0):
        super().__init__()
        self.prefix, self.words, self.head = prefix, nn.Embedding(20, 4), nn.Linear(6, 2)
        self.gru = nn.GRU(4, 3, batch_first=True, bidirectional=True)

    def states(self, input_ids):
        return self.gru(self.words(nn.functional.pad(input_ids, (self.prefix, 0))))[0]

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.states(input_ids).mean(dim=1))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def sentences():
    return [torch.randint(1, 20, (length,)) for length in LENGTHS]


def tags_of(sentence):
    """Every token but the first has a tag."""
    return torch.cat([torch.tensor([-100]), sentence[1:] % 3])


def encoded(sentences, side="right"):
    ids = pad_sequence(sentences, True, 0, side)
    tags = pad_sequence(list(map(tags_of, sentences)), True, -100, side)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}, tags


def as_given(form, sentences):
    X, matrix = encoded(sentences, "left" if form == "left" else "right")
    ragged = [tags_of(sentence).tolist() for sentence in sentences]
    batches = [encoded(sentences[start : start + 2]) for start in (0, 2, 4)]
    return {
        "ragged": (X, ragged),
        "unpadded": (sentences, ragged),
        "carried": (X | {"labels": matrix}, None),
        "loader": (DataLoader(batches, batch_size=None), None),
    }.get(form, (X, matrix.numpy()))


FORMS = pytest.mark.parametrize(
    "form", ["right", "left", "ragged", "unpadded", "carried", "loader"]
)


@FORMS
@pytest.mark.parametrize("prefix", [0, 2])
def test_each_labelled_token_is_a_row(sentences, form, prefix):
    network, data = Tagger(prefix), as_given(form, sentences)
    extractor, reading = fit_read(network, *data, layers="auto", token_targets=True)
    right = torch.cat([network.states(one[None])[0, prefix + 1 :] for one in sentences])
    assert list(reading.activations) == ["words", "gru"]
    assert_close(reading.activations["gru"], right)
    assert reading.y.tolist() == torch.cat([one[1:] % 3 for one in sentences]).tolist()
    assert reading.sentences.tolist() == np.repeat(range(5), np.array(LENGTHS) - 1).tolist()
    answers, targets = extractor.apply_with_targets(lambda block: block["gru"].numpy(), *data)
    assert_close(answers, right)
    np.testing.assert_array_equal(targets, reading.y)


@FORMS
def test_answers_have_the_shape_of_the_targets(sentences, form):
    network, (X, y) = Tagger(), as_given(form, sentences)
    extractor, _ = fit_read(network, X, y, "words", token_targets=True)
    ids = extractor.apply(lambda b: torch.cdist(b["words"], network.words.weight.data).argmin(1), X)
    if form in ("ragged", "unpadded"):
        assert ids == [sentence.tolist() for sentence in sentences]
    else:
        side = "left" if form == "left" else "right"
        np.testing.assert_array_equal(ids, pad_sequence(sentences, True, -100, side))


@pytest.mark.parametrize("form", ["left", "ragged", "carried"])
@pytest.mark.parametrize("estimator", [KernelRelevantDimension, LayerKernelClassifier])
def test_estimators_learn_the_tags_and_answer_in_their_shape(estimator, form):
    sentences = [torch.randint(1, 7, (3 + index % 4,)) for index in range(40)]
    fitted = estimator(Tagger()).fit(*as_given(form, sentences))
    X, y = as_given(form, sentences[:7])
    assert fitted.classes_.tolist() == [0, 1, 2]
    assert fitted.score(X, y) == (1 if estimator is LayerKernelClassifier else 0)
    right, answers = [sentence % 3 for sentence in sentences[:7]], fitted.predict(X)
    if form == "ragged":
        assert answers == [row.tolist() for row in right]
    else:
        side = "left" if form == "left" else "right"
        np.testing.assert_array_equal(answers, pad_sequence(right, True, -100, side))


def test_a_transformer_keeps_one_row_for_each_sentence(sentences):
    assert len(LayerKernelPCA(Tagger(), n_components=2).fit_transform(*encoded(sentences))) == 5


def test_tags_may_be_text_and_x_may_be_the_representation():
    X, tags = torch.randn(2, 3, 4), [["a", -100, "b"], ["c", "a", -100]]
    _, reading = fit_read(None, X, tags, token_targets=True)
    assert reading.y.tolist() == list("abca")
    assert_close(reading.activations["input"], X[[0, 0, 1, 1], [0, 2, 0, 1]])


def test_read_layers_gives_tokens_only_for_their_targets(sentences):
    X, tags = encoded(sentences)
    sizes = [
        len(read_layers(Tagger(), X, y, layers="gru")["gru"]) for y in (tags, tags[:, 1], None)
    ]
    assert sizes == [17, 5, 5]


@pytest.mark.parametrize(
    ("change", "layer", "message"),
    [
        (lambda tags: [row[row >= 0].tolist() for row in tags], "gru", "4 targets for 5 tokens"),
        (lambda tags: tags[:, :4], "gru", "4 targets for 5 tokens"),
        (lambda tags: tags[:4], "gru", "inconsistent numbers"),
        (lambda tags: tags * 0 - 100, "gru", "No token has a target"),
        (lambda tags: tags, "head", "'head' has no such rows"),
    ],
)
def test_targets_that_do_not_line_up_are_refused(sentences, change, layer, message):
    X, tags = encoded(sentences)
    with pytest.raises(ValueError, match=message):
        fit_read(Tagger(), X, change(tags), layer, token_targets=True)


@pytest.mark.parametrize("shape", [(3, 16), (3, 4, 4)])
def test_targets_for_pixels_are_refused(shape):
    y = np.random.default_rng(0).choice([0, 1, -100], shape)
    with pytest.raises(ValueError, match="Pixels"):
        read_layers(nn.Conv2d(1, 2, 1), torch.randn(3, 1, 4, 4), y)


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([[0, 1, -100], [2, 0, 1]], True),
        (torch.tensor([[0.0, -100], [2, 0]]), True),
        ([[0, 1], [2]], True),
        ([["a", "b"], ["c", "a"]], True),
        ([[0.5, -100], [-2.5, -100]], True),
        ([[-97.5, -100], [-2.5, -100]], False),
        ([[0, 1], [2, 0]], False),
        ([[0.5, -100], [2, 0]], False),
        ([[-3, -100], [2, 0]], False),
        ([0, 1, -100], False),
        ([[-100], [1]], False),
        (["long", "text"], False),
        (None, False),
    ],
)
def test_several_real_targets_are_not_taken_for_tokens(y, expected):
    assert is_token_targets(y) is expected


@pytest.mark.parametrize("filler", [0, -1])
def test_tags_that_are_padded_with_another_number_are_refused(filler):
    X, tags = encoded([torch.randint(1, 20, (length,)) for length in 6 * LENGTHS])
    tags = tags.masked_fill(tags == -100, filler)
    network, loader = Tagger(), DataLoader([(X["input_ids"], tags)], batch_size=None)
    network.words.padding_idx = 0
    for data in [(X, tags), (X, tags.tolist()), (loader,)]:
        with pytest.raises(ValueError, match="put -100 at the padding"):
            KernelRelevantDimension(network).fit(*data)
    assert read_layers(network, X, tags.float())["gru"].shape == (30, 6)


@pytest.mark.parametrize("kind", [LayerKernelClassifier, KernelRelevantDimension])
def test_a_sentences_weight_counts_for_each_of_its_tokens(kind):
    X, tags = encoded([torch.randint(1, 20, (length,)) for length in 6 * LENGTHS])
    model, weights = kind(Tagger()).fit(X, tags), np.arange(30.0)
    others = tags.where(tags < 0, torch.randint_like(tags, 3)).numpy()
    right = np.average(model.predict(X) == others, weights=weights[:, None] * (others >= 0))
    expected = right if kind is LayerKernelClassifier else right - 1
    for given in (weights, weights.repeat((others >= 0).sum(axis=1))):
        assert model.score(X, others, sample_weight=given) == pytest.approx(expected)
