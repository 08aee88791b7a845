import logging
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch.utils.data import DataLoader, Dataset

from sklearn_deepkernel import (
    KernelRelevantDimension,
    LayerActivations,
    NetworkComparison,
    read_layers,
)

pd = pytest.importorskip("pandas")


def alone(hf, name, rows, **options):
    """Return the mean of the last hidden state, from a plain forward pass for each row."""
    model, tokenizer = hf.AutoModel.from_pretrained(name), hf.AutoTokenizer.from_pretrained(name)
    model = model.encoder if hasattr(model, "decoder") else model
    encodings = [tokenizer([row], return_tensors="pt", **options) for row in rows]
    takes = ("input_ids", "token_type_ids") if hasattr(model, "pooler") else ("input_ids",)
    with torch.no_grad():
        return np.stack([model(**{n: e[n] for n in takes})[0][0].mean(0) for e in encodings])


def outputs(network, X):
    return LayerActivations(network).fit_transform(X)


@pytest.mark.parametrize("kind", ["T5ForConditionalGeneration", "T5EncoderModel"])
def test_an_encoder_decoder_is_its_encoder(hf, save, tokenizer, corpus, kind):
    config = hf.T5Config(vocab_size=20, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
    name, texts = save(getattr(hf, kind), config, tokenizer), corpus[0][:6]
    fitted = pickle.loads(pickle.dumps(LayerActivations(name).fit(texts)))
    assert_allclose(fitted.transform(texts), alone(hf, name, texts), atol=1e-5)
    assert not any(w.numel() for n, w in fitted.module_.named_parameters() if "decoder.b" in n)


@pytest.mark.parametrize("model", ["bert", "gpt2"])
def test_strings_are_read_as_each_is_alone(hf, corpus, request, model):
    name, texts = request.getfixturevalue(model), corpus[0][:12]
    assert_allclose(outputs(name, texts), alone(hf, name, texts), atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        tuple,
        np.array,
        lambda texts: np.array(texts, dtype=object)[:, None],
        lambda texts: pd.Series(texts, index=range(len(texts), 0, -1)),
        lambda texts: pd.Series(texts, dtype="category"),
        lambda texts: pd.DataFrame({"text": texts}),
    ],
    ids=["tuple", "array", "one column", "Series", "categorical", "DataFrame"],
)
def test_a_column_is_taken_as_it_comes_in_fit_and_later(bert, corpus, form):
    texts = corpus[0][:6]
    from_list, from_form = (LayerActivations(bert).fit(X) for X in (texts, form(texts)))
    expected = from_list.transform(texts)
    assert_allclose(from_list.transform(form(texts)), expected)
    assert_allclose(from_form.transform(texts), expected)


@pytest.mark.parametrize("form", [list, np.array, pd.DataFrame, lambda X: list(map(list, X))])
def test_pairs_are_two_segments(hf, bert, corpus, form):
    pairs = list(zip(corpus[0][:4], corpus[0][4:8], strict=True))
    assert_allclose(outputs(bert, form(pairs)), alone(hf, bert, pairs), atol=1e-5)


def test_lists_of_words_stay_words_when_a_later_one_has_two(hf, bert):
    fitted = LayerActivations(bert).fit([["cats", "running", "red"], ["dog"]])
    assert_allclose(fitted.transform([["red", "cats"]]), alone(hf, bert, ["red cats"]), atol=1e-5)


@pytest.mark.parametrize("model", ["bert", "gpt2"])
def test_a_word_takes_its_last_sub_token(hf, request, model):
    name, sentences = request.getfixturevalue(model), [["cats", "paying", "red"], ["dogs"]]
    tokenizer = hf.AutoTokenizer.from_pretrained(name, add_prefix_space=True)
    network, expected = hf.AutoModel.from_pretrained(name), []
    for words in sentences:
        encoding = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        states = network(**encoding)[0][0].detach()
        expected += [states[encoding.word_to_tokens(i).end - 1] for i in range(len(words))]
    found = read_layers(name, sentences, y=[[0, 1, 0], [1]], layers="output")
    assert_allclose(found["output"], torch.stack(expected), atol=1e-5)


def test_a_word_without_a_token_keeps_its_row_and_one_that_is_cut_is_refused(bert):
    found = read_layers(bert, [["cat", "\xad", "", "dog"], ["red"]], y=[[0, 1, 0, 1], [0]])
    assert len(found["embeddings"]) == 5
    with pytest.raises(ValueError, match="Row 1 of X is too long"):
        read_layers(bert, [["red"], ["cat"] * 13 + ["dogs"]], y=[[0], [1] * 14])


def test_words_keep_their_spaces_for_a_byte_level_tokenizer(hf, gpt2):
    expected = alone(hf, gpt2, [" a cat dog", " cab"])
    assert_allclose(outputs(gpt2, [["a", "cat", "dog"], ["cab"]]), expected, atol=1e-5)


def test_long_text_is_cut_and_counted(hf, bert):
    texts = ["cat " * 30, "dog " * 14, "red", "pay " * 15]
    with pytest.warns(UserWarning, match="2 of 4 rows .* 16 tokens") as caught:
        found = outputs(bert, texts)
    assert len(caught) == 1
    assert_allclose(found, alone(hf, bert, texts, truncation=True, max_length=16), atol=1e-5)


def test_text_is_cut_to_the_positions_that_roberta_has(hf, save, sizes, tokenizer):
    config = hf.RobertaConfig(vocab_size=20, max_position_embeddings=12, pad_token_id=0, **sizes)
    with pytest.warns(UserWarning, match="11 tokens"):
        outputs(save(hf.RobertaModel, config, tokenizer), ["cat " * 30, "dog"])


def test_empty_text_is_read_if_it_has_tokens(hf, bert, gpt2):
    assert_allclose(outputs(bert, ["", "cat"]), alone(hf, bert, ["", "cat"]), atol=1e-5)
    with pytest.raises(ValueError, match=r"Row 1 of X.*empty"):
        outputs(gpt2, ["cat", "", "dog"])


@pytest.mark.parametrize("row", [0, 2])
@pytest.mark.parametrize("value", [None, np.nan, pd.NA, 3, b"cat"])
def test_a_row_that_is_no_text_is_named(bert, value, row):
    texts = ["cat", "dog", "red", "pay"]
    texts[row] = value
    with pytest.raises(ValueError, match=rf"Row {row} of X.*(missing|int|bytes)"):
        outputs(bert, pd.Series(texts, dtype=object))


def test_one_string_is_not_taken_for_its_characters(bert):
    with pytest.raises(ValueError, match=r"pass \[X\]"):
        LayerActivations(bert).fit(["cat", "dog"]).transform("cat")


def test_new_rows_in_another_form_get_the_remedy_for_it(bert):
    reader = LayerActivations(bert).fit(["cat runs", "dog"])
    with pytest.raises(ValueError, match="2 columns, but fit had one text"):
        reader.transform(pd.DataFrame({"text": ["cat"], "split": ["train"]}))
    with pytest.raises(ValueError, match=r"Pass list\(X\)"):
        reader.transform(iter(["cat"]))


def test_a_frame_of_many_columns_is_not_taken_for_words(bert):
    table = pd.DataFrame({"title": ["cat", "dog"], "body": ["red", "pay"], "label": ["a", "b"]})
    with pytest.raises(ValueError, match="3 columns"):
        outputs(bert, table)


def test_a_name_takes_a_tokenizers_output_too(bert, tokenizer, corpus):
    texts = corpus[0][:6]
    fitted = LayerActivations(bert).fit(texts)
    assert_allclose(fitted.transform(tokenizer(texts)), fitted.transform(texts), atol=1e-5)


def test_a_pipeline_gives_a_model_its_tokenizer_and_earlier_steps(hf, bert, tokenizer, corpus):
    texts, model = corpus[0][:6], hf.AutoModel.from_pretrained(bert)
    doubled = FunctionTransformer(lambda X: [f"{text} {text}" for text in X])
    expected = outputs(bert, doubled.transform(texts))
    for network in (make_pipeline(doubled, bert), make_pipeline(doubled, tokenizer, model)):
        assert_allclose(outputs(network, texts), expected, atol=1e-5)
    with pytest.raises(ValueError, match="make_pipeline"):
        outputs(model, texts)


@pytest.fixture
def embedder(bert):
    library = pytest.importorskip("sentence_transformers")
    parts = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    modules = [parts.Transformer(bert), parts.Pooling(16), parts.Dense(16, 8), parts.Normalize()]
    return library.SentenceTransformer(modules=modules, device="cpu")


@pytest.mark.parametrize("setting", ["plain", "prompt", "unpooled prompt", "truncated"])
def test_the_output_of_a_sentence_transformer_is_what_it_encodes(embedder, corpus, setting):
    if "prompt" in setting:
        embedder.prompts, embedder.default_prompt_name = {"query": "red bird "}, "query"
        embedder.set_pooling_include_prompt(setting == "prompt")
    embedder.truncate_dim = 5 if setting == "truncated" else None
    texts = corpus[0][:12]
    fitted = pickle.loads(pickle.dumps(LayerActivations(embedder).fit(texts)))
    assert_allclose(fitted.transform(texts), embedder.encode(texts), atol=1e-5)
    assert len(embedder) == 4


def test_a_sentence_transformer_has_the_inner_layers_of_its_model(embedder, bert, corpus):
    texts = corpus[0][:12]
    expected = read_layers(bert, texts)["encoder.layer.1"]
    for X in (texts, embedder.tokenizer(texts, padding=True), embedder.preprocess(texts)):
        assert_allclose(read_layers(embedder, X)["0.model.encoder.layer.1"], expected, atol=1e-5)


def test_a_sentence_transformer_counts_what_it_cuts(embedder):
    with pytest.warns(UserWarning, match="1 of 3 rows"):
        outputs(embedder, ["cat " * 30, "dog " * 14, "red"])


class Items(Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


@pytest.mark.parametrize("form", [Items, lambda items: DataLoader(list(items), 5)])
@pytest.mark.parametrize("rows", [list, lambda texts: list(zip(texts, texts[::-1], strict=True))])
def test_a_dataset_yields_texts_and_their_labels(bert, corpus, form, rows):
    X, y = rows(corpus[0][:12]), np.array(["pets", "money"])[corpus[1][:12]]
    items = form(zip(X, y.tolist(), strict=True))
    assert_allclose(outputs(bert, items), outputs(bert, X), atol=1e-5)
    analysis = KernelRelevantDimension(bert, layers="output", n_components=[2]).fit(items)
    assert analysis.targets_.tolist() == y.tolist()


def test_networks_are_compared_on_a_loader_of_texts_and_labels(bert, corpus):
    X, y = corpus[0][:16], corpus[1][:16]
    loader = DataLoader(list(zip(X, y, strict=True)), 5)
    loaded, given = (NetworkComparison([bert], layers="output").fit(*a) for a in ([loader], [X, y]))
    assert_allclose(loaded.losses_, given.losses_, atol=1e-3)


def test_a_dataset_counts_its_rows_from_the_first(bert):
    with pytest.warns(UserWarning, match="2 of 9 rows are longer"):
        outputs(bert, Items(["cat " * 20, *["dog"] * 7, "red " * 20]))
    with pytest.raises(ValueError, match="Row 7 of X"):
        outputs(bert, DataLoader([(text, 0) for text in ["dog"] * 7 + [3]], 3))


def test_a_fold_of_a_dataset_is_no_list_of_pairs(bert):
    assert_allclose(outputs(bert, [("cat", 0), ("dog", 1)]), outputs(bert, ["cat", "dog"]))


def test_a_column_of_labels_is_not_read_as_a_second_text(bert):
    table = pd.DataFrame({"text": ["cat runs", "pay bank"], "topic": ["dog", "card"]})
    with pytest.raises(ValueError, match="Column 1 of X equals y"):
        LayerActivations(bert).fit(table, table["topic"])


def test_words_and_tags_may_be_columns_of_arrays(bert):
    words, tags = [["cats", "red"], ["dog"]], [["N", "A"], ["N"]]
    table = pd.DataFrame({"words": words, "tags": tags}).map(np.array)
    expected = read_layers(bert, words, tags)["embeddings"]
    for y in (table["tags"], table[["tags"]]):
        assert_allclose(read_layers(bert, table["words"], y)["embeddings"], expected)


def test_loading_shows_no_bar_and_no_report(hf, bert, capfd, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    capfd.readouterr()
    outputs(bert, ["cat"])
    assert capfd.readouterr().err == caplog.text == ""
    hf.AutoModel.from_pretrained(bert)
    assert "Loading weights" in capfd.readouterr().err
    assert "LOAD REPORT" in caplog.text
