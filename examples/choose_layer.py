"""Choose the layer of a pretrained ResNet-50 to take features from, for a new task.

    python -m examples.choose_layer [--dataset mnist] [--data FILE.npz]

The analysis and a cross-validated linear probe of every block each choose from the same labelled
rows. Their choices, and the last layer, are then judged by one linear probe on held-out rows.
"""

import argparse
import time
from collections import OrderedDict
from contextlib import ExitStack
from fnmatch import fnmatch

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from transformers import AutoModel

from examples.image_data import load
from sklearn_deepkernel import KernelRelevantDimension


class Prepare(nn.Module):
    """Turn small grey images into what a network trained on ImageNet expects."""

    def __init__(self, side):
        super().__init__()
        self.side = side
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images):
        large = nn.functional.interpolate(images[:, None], self.side, mode="bilinear")
        return ((large - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


def blocks_of(network):
    names = [name for name, _ in network.named_modules()]
    return [name for name in names if fnmatch(name, "resnet.encoder.stages.?.layers.?")]


@torch.no_grad()
def features_by_hand(network, layers, X):
    """Read the layers' spatial means with plain hooks, as one would without this library."""
    found = {layer: [] for layer in layers}
    with ExitStack() as hooks:
        for layer, parts in found.items():
            hooks.enter_context(
                network.get_submodule(layer).register_forward_hook(
                    lambda module, inputs, output, parts=parts: parts.append(output.mean((2, 3)))
                )
            )
        for batch in torch.as_tensor(X).split(32):
            network(batch)
    return {layer: torch.cat(parts).numpy() for layer, parts in found.items()}


def linear_probe():
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))


def compare(network, X, y, X_test, y_test, n_jobs=-1):
    """Choose a layer in both ways, and print how the choices do on the held-out rows."""
    layers = blocks_of(network)

    start = time.perf_counter()
    analysis = KernelRelevantDimension(network, layers=layers, pooling="mean").fit(X, y)
    analysis_seconds = time.perf_counter() - start
    print(analysis.summary())

    start = time.perf_counter()
    features = features_by_hand(network, layers, X)
    forward_seconds = time.perf_counter() - start
    # Fits this small are much quicker one to a core than one at a time on all the cores.
    validated = [
        cross_val_score(linear_probe(), features[layer], y, n_jobs=n_jobs).mean()
        for layer in layers
    ]
    probing_seconds = time.perf_counter() - start

    test_features = features_by_hand(network, layers, X_test)
    accuracy = {
        layer: linear_probe().fit(features[layer], y).score(test_features[layer], y_test)
        for layer in layers
    }
    print(f"\n{'Layer':<36}{'Probe, 5-fold':>14}{'Probe, held out':>17}")
    for layer, score in zip(layers, validated, strict=True):
        print(f"{layer:<36}{score:>14.1%}{accuracy[layer]:>17.1%}")

    choices = [
        ("The analysis", analysis.best_layer_, analysis_seconds),
        ("A probe of every layer", layers[np.argmax(validated)], probing_seconds),
        ("The last layer", layers[-1], 0),
    ]
    print(f"\n{'Chosen by':<24}{'Layer':<36}{'Held out':>9}{'Seconds':>9}")
    for method, layer, seconds in choices:
        print(f"{method:<24}{layer:<36}{accuracy[layer]:>9.1%}{seconds:>9.1f}")
    print(f"Both times include one forward pass, which takes {forward_seconds:.1f} s by hand.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dataset", choices=["cifar", "mnist"], default="cifar")
    parser.add_argument("--data", metavar="FILE.npz", help="that data set (default: from OpenML)")
    parser.add_argument("--rows", type=int, default=2000, help="labelled rows, and held-out ones")
    parser.add_argument("--side", type=int, default=96, help="enlarge the images to this")
    args = parser.parse_args()

    resnet = AutoModel.from_pretrained("microsoft/resnet-50").to(memory_format=torch.channels_last)
    network = nn.Sequential(OrderedDict(prepare=Prepare(args.side), resnet=resnet)).eval()
    compare(network, *(array[: args.rows] for array in load(args.dataset, args.data)))


if __name__ == "__main__":
    main()
