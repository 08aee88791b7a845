"""Train a small network on the digits 0 to 4, and find its best layer for the digits 5 to 9.

Each digit lies at a random place in its picture, so the pixels alone are of little use.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from skorch import NeuralNetClassifier
from torch import nn

from sklearn_deepkernel import ErrorCurveDisplay, KernelRelevantDimension, LayerKernelClassifier


def scattered_digits(seed):
    """Return scikit-learn's 8 × 8 digits, each somewhere in a picture of 14 × 14."""
    digits = load_digits()
    corners = np.random.default_rng(seed).integers(7, size=(len(digits.images), 2))
    pictures = [
        np.pad(image / 16, [(top, 6 - top), (left, 6 - left)])
        for image, (top, left) in zip(digits.images, corners, strict=True)
    ]
    return np.array(pictures, dtype=np.float32)[:, None], digits.target


def trained_network(X, y, seed):
    torch.manual_seed(seed)
    module = nn.Sequential(
        OrderedDict(
            conv1=nn.Sequential(nn.Conv2d(1, 12, 3), nn.ReLU()),
            conv2=nn.Sequential(nn.Conv2d(12, 64, 5), nn.ReLU(), nn.AdaptiveMaxPool2d(1)),
            dense=nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh()),
            softmax=nn.Sequential(nn.Linear(8, 5), nn.Softmax(dim=1)),
        )
    )
    net = NeuralNetClassifier(module, optimizer=torch.optim.Adam, batch_size=64, max_epochs=8)
    return net.set_params(train_split=None, verbose=0).fit(X, y)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", type=Path, default=Path("output/demo.png"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    X, y = scattered_digits(args.seed)
    net = trained_network(X[y < 5], y[y < 5], args.seed)
    X, X_test, y, y_test = train_test_split(
        X[y >= 5], y[y >= 5], train_size=400, random_state=args.seed
    )
    print("A network has learnt the digits 0 to 4. Which of its layers suits 5 to 9?\n")
    analysis = KernelRelevantDimension(net).fit(X, y)
    print(analysis.summary())

    model = LayerKernelClassifier(net).fit(X, y)
    print(
        f"\nLayerKernelClassifier expects an error of {model.error_:.1%} ± {model.error_se_:.1%}, "
        f"and has {1 - model.score(X_test, y_test):.1%} on {len(y_test)} other rows."
    )
    args.picture.parent.mkdir(parents=True, exist_ok=True)
    ErrorCurveDisplay.from_estimator(analysis).figure_.savefig(args.picture, dpi=110)
    print(f"The curves are in {args.picture}")


if __name__ == "__main__":
    main()
