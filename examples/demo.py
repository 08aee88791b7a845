"""Train a small network on scikit-learn's digits, and analyse its layers on held-out rows."""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from skorch import NeuralNetClassifier
from torch import nn

from sklearn_deepkernel import ErrorCurveDisplay, KernelRelevantDimension


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("output/demo.png"))
    picture = parser.parse_args(argv).picture

    X, y = load_digits(return_X_y=True)
    X_train, X_valid, y_train, y_valid = train_test_split(
        X.astype("float32") / 16, y, test_size=0.5, stratify=y, random_state=0
    )
    torch.manual_seed(0)
    module = nn.Sequential(
        OrderedDict(
            hidden1=nn.Sequential(nn.Linear(64, 128), nn.ReLU()),
            hidden2=nn.Sequential(nn.Linear(128, 64), nn.ReLU()),
            softmax=nn.Sequential(nn.Linear(64, 10), nn.Softmax(dim=1)),
        )
    )
    net = NeuralNetClassifier(
        module, optimizer=torch.optim.Adam, lr=0.01, max_epochs=30, train_split=None, verbose=0
    ).fit(X_train, y_train)
    print(f"The network's own error on the held-out rows: {1 - net.score(X_valid, y_valid):.1%}\n")

    analysis = KernelRelevantDimension(net).fit(X_valid, y_valid)
    print(analysis.summary())
    picture.parent.mkdir(parents=True, exist_ok=True)
    ErrorCurveDisplay.from_estimator(analysis).figure_.savefig(picture, dpi=110)
    print(f"\nThe curves are in {picture}")


if __name__ == "__main__":
    main()
