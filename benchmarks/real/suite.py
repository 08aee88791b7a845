"""The suite: 14 pairs of a task and a pretrained model, with their saved activations."""

from typing import NamedTuple

import numpy as np
from sklearn.pipeline import make_pipeline

import sklearn_deepkernel as dk
from benchmarks.real.tasks import load_task

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "distilgpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
    "resnet": "microsoft/resnet-50",
    "dinov2": "facebook/dinov2-small",
    "wav2vec2": "facebook/wav2vec2-base-960h",
}
IMAGE_SIZES = {
    "resnet": {"size": {"shortest_edge": 64}, "crop_pct": 1.0},
    "dinov2": {"size": {"shortest_edge": 70}, "crop_size": {"height": 70, "width": 70}},
}
TASKS = {
    "banking77": ["minilm", "distilbert", "distilgpt2", "t5"],
    "upos": ["minilm", "distilbert", "distilgpt2"],
    "deprel": ["minilm", "distilbert", "distilgpt2"],
    "cifar": ["resnet", "dinov2"],
    "digit": ["wav2vec2"],
    "speaker": ["wav2vec2"],
}
FEW_ROWS = 300


class Pair(NamedTuple):
    task: str
    model: str

    def __str__(self):
        return f"{self.task}__{self.model}"


class Activations(NamedTuple):
    layers: dict[str, np.ndarray]
    y: np.ndarray
    groups: np.ndarray | None


def pairs(data):
    every = (Pair(task, model) for task, models in TASKS.items() for model in models)
    return [pair for pair in every if data.only in str(pair)]


def image_processor(model):
    from transformers import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(MODELS[model], **IMAGE_SIZES[model])


def read(pair, rows):
    """Read every layer of the pair's model from raw inputs."""
    model = MODELS[pair.model]
    if pair.model in IMAGE_SIZES:
        return dk.read_layers(make_pipeline(image_processor(pair.model), model), rows.inputs)
    if rows.words is None:
        return dk.read_layers(model, rows.inputs)
    every_word = [[0] * len(sentence) for sentence in rows.inputs]
    layers = dk.read_layers(model, rows.inputs, y=every_word)
    return {name: words[rows.words] for name, words in layers.items()}


def activations(data, pair, part="fit", n_rows=None):
    """Return the first rows of a part. The model runs only if the cache lacks the pair."""
    path = data.cache / f"{pair}.npz"
    if not path.exists():
        np.savez(path, **_read_all_parts(data, pair))
    with np.load(path) as file:
        names = file["layers"].tolist()
        return Activations(
            {name: file[f"{part}_{i}"][:n_rows] for i, name in enumerate(names)},
            file[f"y_{part}"][:n_rows],
            file[f"groups_{part}"][:n_rows] if f"groups_{part}" in file else None,
        )


def _read_all_parts(data, pair):
    arrays = {}
    for part, rows in load_task(data.folder, pair.task).items():
        layers = read(pair, rows)
        arrays |= {"layers": list(layers), f"y_{part}": rows.y}
        arrays |= {f"{part}_{i}": layer for i, layer in enumerate(layers.values())}
        if rows.groups is not None:
            arrays[f"groups_{part}"] = rows.groups
    return arrays


def with_wrong_labels(y, seed):
    """Give a tenth of the rows another of the classes, at random. Return codes, and which rows."""
    rng, (classes, codes) = np.random.default_rng(seed), np.unique(y, return_inverse=True)
    wrong = rng.permutation(len(y)) < len(y) // 10
    codes[wrong] = (codes[wrong] + rng.integers(1, len(classes), wrong.sum())) % len(classes)
    return np.unique(codes, return_inverse=True)[1], wrong
