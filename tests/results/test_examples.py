"""The demo and the worked examples, on generated data and tiny random models."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from examples import (
    choose_layer,
    choose_text_model,
    demo,
    flipped_labels,
    follow_training,
    interval_coverage,
    probe_words,
)
from examples.montavon.experiments import generate_images
from sklearn_deepkernel import LayerKernelClassifier

X, y, X_test, y_test = generate_images()
WORDS = np.array([["cat", "dog", "bird"], ["runs", "eats", "sleeps"]])


@pytest.fixture(autouse=True)
def _no_trace_left():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    plt.close("all")


@pytest.fixture
def images(tmp_path):
    path = tmp_path / "images.npz"
    train, test = ((255 * part.clip(0, 1)).astype(np.uint8) for part in (X, X_test))
    np.savez(path, X_train=train[:60], y_train=y[:60], X_test=test[:40], y_test=y_test[:40])
    return str(path)


@pytest.fixture
def bert(tmp_path):
    hf = pytest.importorskip("transformers")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.ravel().tolist()]
    config = hf.BertConfig(vocab_size=len(tokens), hidden_size=24, num_hidden_layers=1)
    for part in (hf.BertModel(config), hf.BertTokenizer({t: i for i, t in enumerate(tokens)})):
        part.save_pretrained(tmp_path / "bert")
    return str(tmp_path / "bert")


def test_the_demo_finds_a_clear_best_layer_and_saves_its_picture(tmp_path, capsys):
    demo.main(["--picture", str(tmp_path / "curves.png")])
    assert re.findall(r"^[*=] (\w+) +\d", capsys.readouterr().out, re.M) == ["conv2"]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_text_model_is_chosen_saved_and_loaded(bert, tmp_path, capsys):
    rng, topics = np.random.default_rng(0), np.arange(80) % 2
    texts = [" ".join(rng.choice(WORDS[topic], 5)) for topic in topics]
    pd.DataFrame({"text": texts, "label": topics}).to_csv(tmp_path / "texts.csv", index=False)
    paths = ["--data", str(tmp_path / "texts.csv"), "--output", str(tmp_path)]
    choose_text_model.main([*paths, "--models", bert, "--rows", "40"])
    assert "40 other rows is 0.0%" in capsys.readouterr().out


def test_words_of_a_treebank_are_probed(bert, tmp_path, capsys):
    rng, lines = np.random.default_rng(0), []
    for _ in range(40):
        lines += ["# text", "1-2\tskipped\t_\t_\t_\t_\t_\t_"]
        for number, kind in enumerate(rng.integers(2, size=rng.integers(3, 7)), start=1):
            word, tag = rng.choice(WORDS[kind]), ["NOUN", "VERB"][kind]
            lines.append(f"{number}\t{word}\t_\t{tag}\t_\t_\t0\troot")
        lines.append("")
    (tmp_path / "bank.conllu").write_text("\n".join(lines))
    probe_words.main(
        ["--data", str(tmp_path / "bank.conllu"), "--model", bert, "--sentences", "20"]
    )
    assert "20 other sentences: 0.0%" in capsys.readouterr().out


def test_an_image_models_layer_is_chosen(images, tmp_path, capsys):
    hf = pytest.importorskip("transformers")
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    for part in (hf.ResNetModel(config), hf.ConvNextImageProcessorPil()):
        part.save_pretrained(tmp_path)
    paths = ["--data", images, "--model", str(tmp_path), "--output", str(tmp_path)]
    analysis = choose_layer.main([*paths, "--side", "32", "--rows", "60"])
    assert f"model of {analysis.best_layer_}" in capsys.readouterr().out
    assert (tmp_path / "image-layers.png").exists()


def test_following_a_training_loop_does_not_change_it(images, tmp_path, capsys):
    last_lines = []
    for epochs in (["1", "2"], ["2"]):
        follow_training.main(["--data", images, "--output", str(tmp_path), "--epochs", *epochs])
        last_lines.append(capsys.readouterr().out.splitlines()[-1])
    assert last_lines[0] == last_lines[1]
    assert last_lines[0].split()[0] == "2"


def test_flipped_labels_are_found_in_an_easy_problem(capsys):
    flipped_labels.find(LayerKernelClassifier(), X.reshape(len(X), -1), y, share=0.1)
    assert capsys.readouterr().out.splitlines()[-3].split() == ["12", "12", "12"]


def test_a_simulated_interval_covers_and_its_equal_layers_tie():
    problem, rng = interval_coverage.PROBLEMS["Real targets"], np.random.default_rng(0)
    covered, _, two_differ, _ = interval_coverage.run(problem, rng)
    assert covered
    assert not two_differ
