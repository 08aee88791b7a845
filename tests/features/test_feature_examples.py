"""The scripts in examples/ that use deep features and supervised initialisation."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from examples import deep_kernel_svc, depth_table, features_pipeline


@pytest.fixture
def images(digits, tmp_path):
    X = np.pad(np.kron(digits[0].reshape(-1, 8, 8), np.ones((3, 3))), ((0, 0), (2, 2), (2, 2)))
    X, y, file = (255 * X).astype(np.uint8), digits[1], tmp_path / "images.npz"
    np.savez(file, X_train=X[:1000], y_train=y[:1000], X_test=X[1000:1200], y_test=y[1000:1200])
    return str(file)


def first_number(name, table):
    return float(re.search(rf"^\| {name} \| ([\d.]+)", table, re.MULTILINE)[1])


def test_initialisation_table(images, tmp_path):
    # In a process of its own, because it sets torch's threads.
    command = ["-m", "examples.initialisation_table", "--quick", "--data", images]
    table = subprocess.check_output(
        [sys.executable, *command, "--output", tmp_path], cwd=Path(__file__).parents[2], text=True
    )
    assert first_number("Kaiming", table) < 30 < first_number("Sampled", table)
    assert first_number("Fitted", table) > 90


def test_depth_table(images, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--quick", "--data", images, "--cifar", images])
    depth_table.main()
    assert first_number("Fitted, depth 2", capsys.readouterr().out) > 85


def test_pipeline(capsys):
    features_pipeline.main()
    assert float(capsys.readouterr().out.split()[-1]) > 0.96


def test_support_vector_machine(capsys):
    deep_kernel_svc.main()
    assert first_number("8", capsys.readouterr().out) > 95
