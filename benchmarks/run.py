"""Time each workload beside its baseline, and print a Markdown table."""

import argparse
import platform
import sys
from functools import cached_property

import sklearn
import torch

from benchmarks import analysis, features, scale, wide
from benchmarks.harness import HEADER
from examples.image_data import load
from examples.montavon.networks import train

WORKLOADS = {
    "W1": [analysis.w1],
    "W2": [analysis.w2],
    "W3": [analysis.w3],
    "W4": [scale.w4],
    "W5": [scale.w5],
    "W6": [features.w6],
    "W7": [features.w7],
    "W8": [wide.w8, features.w8],
    "growth": [scale.growth],
    "wide": [wide.inputs, wide.interfaces],
}


class Data:
    """MNIST and the trained network, each loaded when a workload first needs it."""

    def __init__(self, mnist_path):
        self.mnist_path = mnist_path

    @cached_property
    def mnist(self):
        return load("mnist", self.mnist_path)

    def mnist_rows(self, n):
        return self.mnist[0][:n].reshape(n, -1), self.mnist[1][:n]

    @cached_property
    def mlp(self):
        X, y, _, _ = self.mnist
        return train(X[:10_000], y[:10_000], "output/montavon").module_.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all if none")
    parser.add_argument("--data", help="MNIST as an .npz file; from OpenML if not given")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")

    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, "
        f"scikit-learn {sklearn.__version__}, torch {torch.__version__}\n\n{HEADER}"
    )
    data, missed = Data(arguments.data), 0
    for name in arguments.workloads or WORKLOADS:
        for workload in WORKLOADS[name]:
            for line in workload(data):
                print(line, flush=True)
                missed += not line.met
    sys.exit(f"\n{missed} targets missed." if missed else 0)


if __name__ == "__main__":
    main()
