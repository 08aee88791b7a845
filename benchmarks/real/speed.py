"""R5, R6 and R2's times: from raw inputs to activations, to a layer, and to a model."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

import sklearn_deepkernel as dk
from benchmarks.harness import Line, measure, race, values_within
from benchmarks.real import peers, probe, suite
from benchmarks.real.tasks import SPEECH_RATE, load_task

BANKING = suite.Pair("banking77", "minilm")


def _sentence_transformer(data):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(suite.MODELS["minilm"], device=data.device)


def _block(layers, number):
    """Return the last layer of that number, whatever its model's wrappers add to its name."""
    return [X for name, X in layers.items() if name.endswith(f".{number}")][-1]


def r5_text(data):
    texts, model = load_task(data.folder, "banking77")["fit"].inputs, _sentence_transformer(data)

    def compare(layers, embeddings):
        return values_within(normalize(_block(layers, 5)), embeddings)

    yield race(
        "R5 all of MiniLM's layers against `encode`",
        lambda: dk.read_layers(model, texts),
        *(partial(model.encode, texts, batch_size=size) for size in (32, 128)),
        compare=compare,
        target=1.2,
    )
    yield race(
        "R5 the same, with loading by name",
        lambda: dk.read_layers(suite.MODELS["minilm"], texts, device=data.device),
        lambda: _sentence_transformer(data).encode(texts),
        compare=compare,
    )


def _plain_loop(name, prepare, batches, **options):
    """Load a model, and return the mean over tokens of each of its hidden states."""
    from transformers import AutoModel

    model, found = AutoModel.from_pretrained(name), []
    with torch.inference_mode():
        for batch in batches:
            inputs = prepare(batch, return_tensors="pt", **options)
            states = model(**inputs, output_hidden_states=True).hidden_states
            found.append(torch.stack([state.mean(dim=1) for state in states]))
    return torch.cat(found, dim=1).numpy()


def _same_block(layers, states):
    # The very last hidden state has been through a final normalisation in some models.
    return values_within(_block(layers, 10), states[11])


def r5_images(data, n_rows=400):
    pictures = load_task(data.folder, "cifar")["fit"].inputs[:n_rows]
    images = [Image.fromarray(picture) for picture in pictures]
    name, processor = suite.MODELS["dinov2"], suite.image_processor("dinov2")
    batches = [images[start : start + 32] for start in range(0, n_rows, 32)]
    yield race(
        f"R5 {n_rows} images through DINOv2 against a plain loop",
        lambda: dk.read_layers(make_pipeline(processor, name), images),
        lambda: _plain_loop(name, processor, batches),
        compare=_same_block,
        target=1,
    )


def r5_audio(data, n_rows=100):
    from transformers import AutoFeatureExtractor

    clips, name = load_task(data.folder, "digit")["fit"].inputs[:n_rows], suite.MODELS["wav2vec2"]
    yield race(
        f"R5 {n_rows} clips through wav2vec 2.0 against a plain loop",
        lambda: dk.read_layers(name, clips),
        # One clip at a time, since padding changes this model's activations.
        lambda: _plain_loop(
            name, AutoFeatureExtractor.from_pretrained(name), clips, sampling_rate=SPEECH_RATE
        ),
        compare=_same_block,
        target=1,
    )


def r6(data):
    """The baseline pays for `encode` alone, and is given the other layers' activations free."""
    parts, model = load_task(data.folder, "banking77"), _sentence_transformer(data)
    rows, new = parts["fit"], parts[data.judged]
    layers, new_layers = (suite.activations(data, BANKING, p).layers for p in ("fit", data.judged))

    def theirs(threads):
        model.encode(rows.inputs)
        with threadpool_limits(threads):  # Fits this small can be quicker on one thread.
            return probe.best_probe(layers, rows.y, probe.five_folds(rows.y), probe.QUICKEST)

    def compare(fitted, probed):
        layer, classifier = probed
        ours = 100 * np.mean(fitted.predict(new.inputs) == new.y)
        baseline = 100 * classifier.score(new_layers[layer], new.y)
        return f"{ours:.1f}% ({baseline:.1f}%)", ours >= baseline - 0.5

    for name, estimator, target in [
        ("the classifier", dk.LayerKernelClassifier, 4),
        ("the analysis with its curves", dk.KernelRelevantDimension, 2),
    ]:
        yield race(
            f"R6 from strings to the best layer: {name}",
            lambda estimator=estimator: estimator(model).fit(rows.inputs, rows.y),
            partial(theirs, None),
            partial(theirs, 1),
            compare=compare,
            target=target,
        )


def r2_time(data):
    """Choose among Banking77's four models. The peers are given our own, quicker reading."""
    import transformer_ranker  # noqa: F401  Its import is not part of its time.

    rows = load_task(data.folder, "banking77")["fit"]
    pairs = {
        suite.MODELS[model]: suite.Pair("banking77", model) for model in suite.TASKS[BANKING.task]
    }
    accuracies = {}
    for name, pair in pairs.items():
        found = peers.probed(data, pair)
        by_layer = zip(found["layers"], found[data.judged]["accuracy"], strict=True)
        accuracies |= {(name, layer): 100 * accuracy for layer, accuracy in by_layer}

    ours = measure(lambda: dk.NetworkComparison(list(pairs)).fit(rows.inputs, rows.y), repeats=1)
    readings = {name: measure(partial(dk.read_layers, name, rows.inputs), 1) for name in pairs}
    layers = {(name, key): X for name, run in readings.items() for key, X in run.result.items()}

    def line(peer, pick, names):
        run = measure(pick, repeats=1)
        run = run._replace(
            seconds=run.seconds + sum(readings[name].seconds for name in names),
            peak_mib=max(run.peak_mib, *(readings[name].peak_mib for name in names)),
        )
        picks = (ours.result.best_network_, ours.result.best_layer_), run.result
        results = "loses {:.2f} points ({:.2f})".format(
            *(max(accuracies.values()) - accuracies[picked] for picked in picks)
        )
        return Line(f"R2 `NetworkComparison` against {peer}", ours, run, results)

    for ranker in peers.RANKERS:
        scores = partial(peers.rank, ranker, layers, rows.y)
        yield line(ranker, lambda scores=scores: list(layers)[np.argmax(scores())], pairs)

    last = {name: (name, list(run.result)[-1]) for name, run in readings.items()}
    candidates, folds = {key: layers[key] for key in last.values()}, probe.five_folds(rows.y)
    probed = partial(probe.best_probe, candidates, rows.y, folds, probe.QUICKEST)
    yield line("the last layers, probed", lambda: probed()[0], pairs)
    largest = max(pairs, key=lambda name: peers.n_parameters(data, pairs[name].model))
    yield line("the largest model's last layer", lambda: last[largest], [largest])
