import pickle

import numpy as np
import pytest
import scipy.io.wavfile
import torch
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

from sklearn_deepkernel import LayerActivations, read_layers


def tone(seconds, rate=16000, pitch=200):
    """A note that fades in and out, so that it can be resampled almost exactly."""
    time = np.arange(round(seconds * rate)) / rate
    return np.float32(np.sin(2 * np.pi * pitch * time) * np.sin(np.pi * time / seconds) ** 2 / 2)


CLIPS = [tone(0.05), tone(0.08, pitch=300), tone(0.05, pitch=500), tone(0.03)]


@pytest.fixture(scope="module")
def wav2vec2(hf, save, sizes):
    config = hf.Wav2Vec2Config(
        **sizes,
        conv_dim=(8, 8),
        conv_stride=(4, 2),
        conv_kernel=(8, 4),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    return save(hf.Wav2Vec2ForCTC, config, hf.Wav2Vec2FeatureExtractor())


@pytest.fixture(scope="module")
def fitted(wav2vec2):
    return LayerActivations(wav2vec2).fit(CLIPS)


def test_clips_are_read_as_each_is_alone(hf, wav2vec2, fitted):
    model, extractor = hf.AutoModel.from_pretrained(wav2vec2), hf.Wav2Vec2FeatureExtractor()
    inputs = [extractor(clip, sampling_rate=16000, return_tensors="pt") for clip in CLIPS]
    expected = torch.stack([model(**one)[0][0].mean(0) for one in inputs]).detach()
    assert_allclose(fitted.transform(CLIPS), expected, atol=1e-4)
    layers = read_layers(wav2vec2, CLIPS)
    assert "input" not in layers
    assert_allclose(layers["encoder.layers.2"], expected, atol=1e-4)


def test_weight_norm_does_not_keep_a_model_from_being_pickled(hf, wav2vec2, fitted):
    model = hf.AutoModel.from_pretrained(wav2vec2)
    in_memory = LayerActivations(make_pipeline(hf.Wav2Vec2FeatureExtractor(), model)).fit(CLIPS)
    expected = fitted.transform(CLIPS)
    for one in (fitted, in_memory):
        assert_allclose(pickle.loads(pickle.dumps(one)).transform(CLIPS), expected, atol=1e-5)
        assert_allclose(one.transform(CLIPS), expected, atol=1e-5)
    assert model.encoder.pos_conv_embed.conv.weight.grad_fn


def test_a_fit_on_clips_of_one_length_takes_others(wav2vec2, fitted):
    for layer in ("output", "feature_extractor.conv_layers.1"):
        one, many = (LayerActivations(wav2vec2, layer=layer).fit(X) for X in (CLIPS[::2], CLIPS))
        assert_allclose(one.transform(CLIPS), many.transform(CLIPS), atol=1e-5)


def test_stated_rates_channels_and_pcm_give_the_same_sound(fitted, tmp_path):
    clip, slow, fast = tone(0.05), tone(0.05, 8000), tone(0.05, 44100)
    scipy.io.wavfile.write(tmp_path / "clip.wav", 44100, np.int16(np.c_[fast, fast] * 2**15))
    forms = [
        (slow, 8000),
        (8000, slow),
        {"array": fast, "sampling_rate": 44100},
        tmp_path / "clip.wav",
        np.stack([clip, clip]),
        torch.tensor(clip),
        clip.tolist(),
    ]
    expected, unstated = fitted.transform([clip, slow])
    assert np.abs(unstated - expected).max() > 0.05
    assert_allclose(fitted.transform(forms), [expected] * len(forms), atol=0.01)
    for X in ([(slow, 8000)] * 2, {"array": [slow] * 2, "sampling_rate": 8000}):
        assert_allclose(fitted.transform(X), [expected] * 2, atol=0.01)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (np.zeros(0), "shape"),
        (None, "missing"),
        (np.full(800, np.nan), "NaN"),
        ((tone(0.05), -1), "rate"),
        ("file:///clip.wav", "URL"),
    ],
)
def test_a_bad_clip_is_named(fitted, row, cause):
    with pytest.raises(ValueError, match=f"Row 1 of X.*{cause}"):
        fitted.transform([CLIPS[0], row, CLIPS[1]])


def test_whisper_is_its_encoder_on_the_real_frames(hf, save):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = hf.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")},
        vocab_size=8,
        num_mel_bins=10,
        d_model=16,
        max_source_positions=50,
    )
    extractor = hf.WhisperFeatureExtractor(feature_size=10, chunk_length=1)
    name, clips = save(hf.WhisperModel, config, extractor), [tone(0.2), tone(1.5), tone(0.6)]
    inputs = extractor(clips, sampling_rate=16000, return_tensors="pt")
    frames = hf.AutoModel.from_pretrained(name).encoder(**inputs)[0].detach()
    with pytest.warns(UserWarning, match="1 of 3 rows .* 1 seconds"):
        found = LayerActivations(name).fit_transform(clips)
    expected = [rows[:n].mean(0) for rows, n in zip(frames, (10, 50, 30), strict=True)]
    assert_allclose(found, torch.stack(expected), atol=1e-5)


def test_a_loader_yields_clips_and_labels_but_no_rates(fitted):
    def loader(label):
        return torch.utils.data.DataLoader([(torch.tensor(clip), label) for clip in CLIPS], 3)

    assert_allclose(fitted.transform(loader(1)), fitted.transform(CLIPS), atol=1e-5)
    with pytest.raises(ValueError, match="To state a rate"):
        fitted.transform(loader(8000))
