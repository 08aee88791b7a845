import numpy as np
import pytest
import torch
from reading import assert_close, fit_read, read, read_all

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXTS = [[5, 9, 4, 7, 3], [8, 2], [6, 6, 11], [12, 3, 9, 10]]


def bert():
    config = transformers.BertConfig(vocab_size=20, intermediate_size=32, **SIZES)
    return transformers.BertForSequenceClassification(config)


def gpt2():
    tokens = {"pad_token_id": 1, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, **tokens, **SIZES)
    return transformers.GPT2ForSequenceClassification(config)


def encoding(model, side, tensors):
    def pad(row, value):
        padding = [value] * (5 - len(row)) if side else []
        return padding + row if side == "left" else row + padding

    data = {
        "input_ids": [pad(text, model.config.pad_token_id) for text in TEXTS],
        "attention_mask": [pad([1] * len(text), 0) for text in TEXTS],
    }
    return transformers.BatchEncoding(data, tensor_type=tensors)


@pytest.mark.parametrize(
    ("side", "tensors"), [("right", "pt"), ("left", "np"), ("left", None), (None, None)]
)
@pytest.mark.parametrize(
    ("make", "states", "others"),
    [
        (
            bert,
            ["bert.embeddings", "bert.encoder.layer.0", "bert.encoder.layer.1"],
            ["bert.pooler", "classifier"],
        ),
        (
            gpt2,
            ["transformer.h.0:input", "transformer.h.0", "transformer.ln_f"],
            ["transformer.wte", "transformer.h.1", "score", "output"],
        ),
    ],
)
def test_text_models_match_their_hidden_states_on_unpadded_text(
    make, states, others, side, tensors
):
    model = make()
    found = read_all(model, encoding(model, side, tensors), batch_size=3)
    assert set(found) == {*states, *others}
    model.eval()
    for row, text in enumerate(TEXTS):
        alone = model(torch.tensor([text]), output_hidden_states=True)
        for name, state in zip(states, alone.hidden_states, strict=True):
            assert_close(found[name][row], state[0].mean(dim=0))
        assert_close(found[others[-1]][row], alone.logits[0])


def test_resnet_gives_its_stages():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 3])
    model = transformers.ResNetForImageClassification(config)
    images = torch.randn(5, 3, 32, 32)
    found = read_all(model, transformers.BatchFeature({"pixel_values": list(images.numpy())}))
    stages = ["resnet.embedder", "resnet.encoder.stages.0", "resnet.encoder.stages.1"]
    assert list(found) == ["input", *stages, "resnet.pooler", "classifier.1"]
    expected = model.eval()(images, output_hidden_states=True)
    for name, state in zip(stages, expected.hidden_states, strict=True):
        assert_close(found[name], state.flatten(1))
    assert_close(found["classifier.1"], expected.logits)


@pytest.mark.parametrize("patch_size", [2, 4])
def test_vit_gives_its_blocks(patch_size):
    # With patches of 2 there are 17 tokens and 17 channels.
    sizes = SIZES | {"hidden_size": 17, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.ViTModel(
        transformers.ViTConfig(image_size=8, patch_size=patch_size, **sizes)
    )
    images = torch.randn(5, 3, 8, 8)
    found = list(read_all(model, transformers.BatchFeature({"pixel_values": images})).values())
    expected = model.eval()(images, output_hidden_states=True)
    means = [state.mean(dim=1) for state in (*expected.hidden_states, expected.last_hidden_state)]
    for ours, own in zip(found, [images.flatten(1), *means, expected.pooler_output], strict=True):
        assert_close(ours, own)


def test_labels_in_the_encoding_are_targets_and_not_inputs():
    model = bert()
    X = encoding(model, "right", "pt")
    labelled = {**X, "labels": torch.tensor([0, 1, 1, 0]), "text": list("abcd")}
    _, reading = fit_read(model, labelled)
    np.testing.assert_array_equal(reading.y, [0, 1, 1, 0])
    assert_close(reading.activations["output"], read(model, X))
