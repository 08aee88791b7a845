"""Follow a network's layers through a plain PyTorch training loop.

    python -m examples.follow_training [--dataset mnist] [--data FILE.npz]

The analysis reads a copy of the network, so training goes exactly as it would without it.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from examples.image_data import load
from sklearn_deepkernel import KernelRelevantDimension, LayerProfileDisplay


def block(n_in, n_out):
    convolution = nn.Conv2d(n_in, n_out, 3, padding=1)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(n_out), nn.ReLU())


def train(X, y, X_valid, y_valid, epochs):
    """Train a small CNN, and return an analysis for the start and for each of these epochs."""
    torch.manual_seed(0)
    head = nn.Sequential(nn.Flatten(), nn.Linear(64 * (X.shape[-1] // 8) ** 2, int(y.max()) + 1))
    stages = {"block1": block(1, 16), "block2": block(16, 32), "block3": block(32, 64)}
    network = nn.Sequential(OrderedDict(**stages, logits=head))
    optimizer = torch.optim.Adam(network.parameters())
    loader = DataLoader(TensorDataset(X, y), batch_size=64, shuffle=True)

    analyses = {}
    for epoch in range(max(epochs) + 1):
        network.train()
        for images, labels in loader if epoch else ():
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
        if epoch in (0, *epochs):
            analysis = KernelRelevantDimension(network).fit(X_valid, y_valid)
            analyses[f"epoch {epoch}"] = analysis
            with torch.no_grad():
                own_error = (network.eval()(X_valid).argmax(dim=1) != y_valid).float().mean()
            if not epoch:
                print("epoch", *(f"{name:>8}" for name in [*analysis.layers_, "network"]))
            print(f"{epoch:5}", *(f"{error:8.1%}" for error in [*analysis.errors_, own_error]))
    return analyses


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dataset", choices=["cifar", "mnist"], default="cifar")
    parser.add_argument("--data", metavar="FILE.npz", help="that data set (default: from OpenML)")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 3, 8], help="to analyse after")
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args(argv)

    X, y, X_valid, y_valid = map(torch.from_numpy, load(args.dataset, args.data))
    X, y, X_valid, y_valid = X[:10_000, None], y[:10_000], X_valid[:1000, None], y_valid[:1000]
    analyses = train(X, y, X_valid, y_valid, args.epochs)
    args.output.mkdir(parents=True, exist_ok=True)
    display = LayerProfileDisplay.from_estimator(analyses, baseline=False)
    display.figure_.savefig(args.output / "training.png")


if __name__ == "__main__":
    main()
