"""A row's features are those of a plain forward pass on it alone, in many architectures."""

import collections
import copy

import pytest
import torch
from reading import assert_close, fit_read, read, read_all
from sklearn import config_context
from torch import nn

from sklearn_deepkernel import LayerActivations

hf = pytest.importorskip("transformers")
from families import (  # noqa: E402
    AUDIO,
    DECODERS,
    ENCODER_DECODERS,
    ENCODERS,
    PATCHES,
    SEQ2SEQ,
    TEXT,
    VISION,
    tiny,
)

LENGTHS = [5, 11, 3, 7, 5, 9]


def texts(lengths=LENGTHS):
    return [torch.randint(3, 40, (length,)) for length in lengths]


def padded(rows, side="right", name="input_ids", mask="attention_mask", value=1):
    def pad(parts, filler):
        return nn.utils.rnn.pad_sequence(parts, True, filler, side)

    return {name: pad(rows, value), mask: pad([torch.ones(len(row)).long() for row in rows], 0)}


def alone(model, extractor, run=None, **inputs):
    """Return each planned layer's tensor for one row, by plain hooks."""
    calls, handles = collections.defaultdict(list), []

    def note(name, args, kwargs, output):
        entering = [*args, *kwargs.values()]
        calls[name].append({"input": entering, "output": output})

    for name, module in model.named_modules():
        hook = lambda _, *values, name=name: note(name, *values)  # noqa: E731
        handles.append(module.register_forward_hook(hook, with_kwargs=True))
    with torch.no_grad():
        output = (run or model)(**{name: value[None] for name, value in inputs.items()})
    for handle in handles:
        handle.remove()
    calls[""] = [{"input": list(inputs.values()), "output": output}]
    found = {}
    for name, layer in extractor.plan["layers"].items():
        module, call, side, _ = layer["site"]
        value = calls[module][call][side]
        if not torch.is_tensor(value):
            value = next(
                filter(torch.is_tensor, value.values() if hasattr(value, "keys") else value)
            )
        found[name] = value
    return found


def mean_over_tokens(tensor, length):
    """Average a text model's layer, which may be padded, transposed or pooled already."""
    tensor = tensor.squeeze()
    if tensor.ndim == 1:
        return tensor
    if tensor.shape[1] == length:
        tensor = tensor.T
    return tensor[:length].mean(dim=0)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", [*ENCODERS, *DECODERS, *ENCODER_DECODERS])
def test_text(family, side):
    model, rows = tiny(family), texts()
    extractor, reading = fit_read(model, padded(rows, side), layers="auto")
    assert len(reading.activations) >= 3
    run = model.get_encoder() if family in ENCODER_DECODERS else model
    for index, row in enumerate(rows):
        for name, tensor in alone(model, extractor, run, input_ids=row).items():
            assert_close(reading.activations[name][index], mean_over_tokens(tensor, len(row)))


@pytest.mark.parametrize("lengths", [LENGTHS[::-1], [2, 4, 7, 3, 6, 2]])
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_a_decoder_has_its_own_mask(family, lengths):
    model, sources, targets = tiny(family), texts(), texts(lengths)
    X = padded(sources) | padded(targets, name="decoder_input_ids", mask="decoder_attention_mask")
    found = read_all(model, X, ["encoder", "output"])
    for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
        right = model(input_ids=source[None], decoder_input_ids=target[None])
        assert_close(found["encoder"][index], right.encoder_last_hidden_state[0].mean(dim=0))
        assert_close(found["output"][index], right.last_hidden_state[0].mean(dim=0))


def test_decoder_inputs_without_a_mask_keep_all_their_positions():
    model, sources, targets = tiny("t5"), texts(), torch.randint(3, 40, (6, 11))
    found = read(model, padded(sources) | {"decoder_input_ids": targets})
    for row, source, target in zip(found, sources, targets, strict=True):
        assert_close(row, model(source[None], decoder_input_ids=target[None])[0][0].mean(dim=0))


def test_a_classifier_that_looks_for_the_last_token_is_read_without_padding():
    model = hf.BartForSequenceClassification(tiny("bart").config).eval()
    rows = [nn.functional.pad(row, (0, 1), value=TEXT["eos_token_id"]) for row in texts()]
    right = torch.cat([model(row[None]).logits for row in rows])
    assert_close(read(model, padded(rows, "left")), right)


def test_a_network_that_switches_its_attention_on_short_rows_is_read_afresh():
    model = tiny("big_bird", attention_type="block_sparse", block_size=2, num_random_blocks=1)
    rows, layer = texts([21, 5, 25, 18]), "encoder.layer.1"
    right = torch.stack([copy.deepcopy(model)(row[None])[0][0].mean(dim=0) for row in rows])
    reader = LayerActivations(model, layer=layer).fit(padded(rows))
    for megabytes in (1024, 0.01):  # All rows are sorted at once, or two at a time.
        with config_context(working_memory=megabytes):
            assert_close(reader.transform(padded(rows)), right)


@pytest.mark.parametrize("window", [4, 16, 32])
@pytest.mark.parametrize("family", ["longformer", "led"])
def test_padding_inside_the_network_is_left_out_where_x_has_no_mask(family, window):
    model, ids = tiny(family, attention_window=window), torch.stack(texts([5] * 4))
    layer = "encoder.layer.1" if family == "longformer" else "encoder.layers.1"
    extractor, reading = fit_read(model, ids, layers=layer)
    run = model.get_encoder() if family == "led" else model
    for found, row in zip(reading.activations[layer], ids, strict=True):
        assert_close(found, alone(model, extractor, run, input_ids=row)[layer][0, :5].mean(dim=0))


@pytest.mark.parametrize("form", ["mask", "list"])
@pytest.mark.parametrize("family", AUDIO)
def test_audio(family, form):
    model, clips = tiny(family), [torch.randn(length) for length in (150, 83, 200, 121)]
    X = padded(clips, name="input_values", value=0) if form == "mask" else clips
    extractor, reading = fit_read(model, X, layers="auto")
    assert "input" not in reading.activations
    assert {"feature_extractor.conv_layers.1", "encoder.layers.1"} <= set(reading.activations)
    for index, clip in enumerate(clips):
        for name, tensor in alone(model, extractor, input_values=clip).items():
            time = 2 if name.startswith("feature_extractor") or "pos_conv_embed." in name else 1
            assert_close(reading.activations[name][index], tensor.mean(dim=time)[0])


def test_whisper_keeps_its_padding_and_is_pooled_by_the_mask():
    model = tiny("whisper", **SEQ2SEQ, num_mel_bins=10, max_source_positions=20)
    mask = (torch.arange(40) < torch.tensor([[7], [40], [22], [31]])).long()
    X = {"input_features": torch.randn(4, 10, 40), "attention_mask": mask}
    extractor, reading = fit_read(model, X, layers="auto")
    assert {"encoder.conv1", "encoder.conv2", "encoder.layers.1"} <= set(reading.activations)
    for index, features in enumerate(X["input_features"]):
        layers = alone(model, extractor, model.encoder, input_features=features)
        for name, tensor in layers.items():
            frames = tensor.squeeze(0).T if "conv" in name or name == "input" else tensor[0]
            real = mask[index, :: 40 // len(frames)].bool()
            assert_close(reading.activations[name][index], frames[real].mean(dim=0))


@pytest.mark.parametrize("family", VISION)
def test_vision(family):
    model, images = tiny(family), torch.randn(4, 3, 8, 8)
    extractor, reading = fit_read(model, {"pixel_values": images}, layers="auto", pooling="mean")
    for index, image in enumerate(images):
        for name, tensor in alone(model, extractor, pixel_values=image).items():
            row = tensor if name == "input" else tensor[0]
            right = row.mean(dim=(1, 2)) if row.ndim == 3 else row.mean(0) if row.ndim == 2 else row
            assert_close(reading.activations[name][index], right)


def test_clip_pools_text_by_its_mask_and_keeps_every_patch():
    # The image is as wide as the text is long, and has as many tokens as one text.
    config = hf.CLIPConfig(text_config=TEXT, vision_config=TEXT | PATCHES | {"patch_size": 4})
    model, rows, images = hf.CLIPModel(config).eval(), texts([5, 8, 3]), torch.randn(3, 3, 8, 8)
    layers = ["text_model.encoder.layers.1", "vision_model.encoder.layers.1"]
    extractor, reading = fit_read(model, padded(rows) | {"pixel_values": images}, layers=layers)
    for index, (row, image) in enumerate(zip(rows, images, strict=True)):
        for name, tensor in alone(model, extractor, input_ids=row, pixel_values=image).items():
            assert_close(reading.activations[name][index], tensor[0].mean(dim=0))


def test_a_masked_autoencoder_is_said_to_be_random():
    with pytest.warns(UserWarning, match="random in eval mode"):
        read(tiny("vit_mae", **PATCHES), torch.randn(4, 3, 8, 8))
