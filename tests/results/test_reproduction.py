"""The reproduction, on generated data."""

import copy
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch import nn

from examples.montavon import networks
from examples.montavon.__main__ import main
from examples.montavon.experiments import generate_images
from examples.montavon.networks import Recipe

X, y, X_test, y_test = generate_images()
TINY = Recipe(width_factor=0.02, stop_error=-1, max_epochs=2, rbm_epochs=1)


def test_quick_mode_makes_every_figure_and_table(tmp_path, capsys):
    main(["--quick", "--output", str(tmp_path)])
    for number in range(3, 9):
        with Image.open(tmp_path / "quick" / f"figure{number}.png") as image:
            assert len(image.getcolors()) > 20
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(rows) == (2 + 12) + (2 + 12) + (2 + 6)


@pytest.mark.parametrize(
    ("data", "architecture", "side", "n_weights"),
    [
        ("mnist", "MLP", 28, 785 * 1600 + 1601 * 1600 + 1600 * 10),
        ("cifar", "PMLP", 32, 1025 * 3600 + 3601 * 3600 + 3600 * 10),
        ("mnist", "CNN", 28, 26 * 100 + 2501 * 100 + 100 * 4 * 4 * 10),
    ],
)
def test_the_default_sizes_are_the_papers(data, architecture, side, n_weights):
    with torch.device("meta"):
        module = networks.build(Recipe(data, architecture), side, n_classes=10)
    assert sum(weight.numel() for weight in module.parameters()) == n_weights


@pytest.mark.parametrize("architecture", ["PMLP", "CNN"])
def test_a_resumed_run_equals_an_uninterrupted_one(architecture, tmp_path):
    recipe = replace(TINY, architecture=architecture)
    whole = networks.train(X, y, tmp_path / "whole", recipe)
    networks.train(X, y, tmp_path / "parts", replace(recipe, max_epochs=1))
    resumed = networks.train(X, y, tmp_path / "parts", recipe)
    assert len(resumed.history) == 2
    torch.testing.assert_close(resumed.module_.state_dict(), whole.module_.state_dict())


def test_training_stops_at_the_first_epoch_that_reaches_the_goal(tmp_path):
    net = networks.train(X, y, tmp_path, replace(TINY, stop_error=0.025, max_epochs=50))
    *earlier, last = net.history[:, "train_error"]
    assert 1 - net.score(X, y) == pytest.approx(last)
    assert last <= 0.025 < min(earlier, default=1)


def test_updates_in_place_are_plain_sgd(tmp_path):
    net = networks.train(X, y, tmp_path, TINY)
    plain = copy.deepcopy(net.module_)
    groups = [
        {"params": plain[:2].parameters()},
        {"params": plain.f3.parameters(), "weight_decay": TINY.penalty},
    ]
    optimizer = torch.optim.SGD(groups, lr=TINY.lr)
    images, labels = torch.from_numpy(X), torch.from_numpy(y)
    for batch, targets in zip(images.split(20), labels.split(20), strict=True):
        optimizer.zero_grad()
        nn.functional.nll_loss(plain(batch).log(), targets).backward()
        optimizer.step()
    with networks.updates_in_place(net):
        net.partial_fit(images, y, epochs=1)
    torch.testing.assert_close(net.module_.state_dict(), plain.state_dict())


def test_the_transfer_task_labels_the_images_that_it_turned_over():
    images, flipped = networks.flip_half(torch.from_numpy(X))
    assert flipped.sum() == len(X) // 2
    assert (images[flipped == 0].numpy() == X[flipped == 0]).all()
    assert (images[flipped == 1].numpy() == X[flipped == 1][:, ::-1]).all()
