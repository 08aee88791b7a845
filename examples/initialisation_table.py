"""Table 1 of Mitrovic, Sejdinovic and Teh (2017): six starts of a ReLU network on MNIST.

    python -m examples.initialisation_table --data mnist.npz

Each run is saved as it ends, so an interrupted script goes on where it stopped. Seconds are
processor time on one thread, with initialisation counted and evaluation left out.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from examples.image_data import load
from sklearn_deepkernel import SupervisedKernelInit

BATCH_SIZE = 200
CHECKS_PER_EPOCH = 3
LEVELS = (97, 98)
RANDOM_STARTS = {
    "Heuristic": lambda w: nn.init.uniform_(w, -(w.shape[1] ** -0.5), w.shape[1] ** -0.5),
    "Xavier": nn.init.xavier_uniform_,
    "Xavier-Caffe": lambda w: nn.init.normal_(w, std=w.shape[1] ** -0.5),
    "Kaiming": nn.init.kaiming_normal_,
}
SUPERVISED_STARTS = {"Sampled": {"method": "sampled", "readout": "centroid"}, "Fitted": {}}
PAPER = {
    "Heuristic": "9.40 ± 3.1 | 96.53 ± 0.51",
    "Xavier": "9.53 ± 3.5 | 96.16 ± 0.43",
    "Xavier-Caffe": "9.31 ± 2.7 | 96.08 ± 0.45",
    "Kaiming": "10.19 ± 2.6 | 96.23 ± 0.42",
    "Sampled": "75.74 ± 2.2 | 96.37 ± 0.47",
    "Fitted": "|",
}


def initial_network(start, X, y, width, seed):
    if start in SUPERVISED_STARTS:
        options = SUPERVISED_STARTS[start]
        initializer = SupervisedKernelInit(hidden_layer_sizes=width, random_state=seed, **options)
        return initializer.fit(X, y).module_
    network = nn.Sequential(nn.Linear(X.shape[1], width), nn.ReLU(), nn.Linear(width, 10))
    for layer in network[::2]:
        RANDOM_STARTS[start](layer.weight)
        nn.init.zeros_(layer.bias)
    return network


def run(start, data, width, epochs, seed):
    """Return pairs of seconds and test accuracy, from initialisation to the end of training."""
    X, y, X_test, y_test = data
    torch.manual_seed(seed)
    curve = []

    def check(began):
        seconds = time.process_time() - began + (curve[-1][0] if curve else 0)
        with torch.no_grad():
            curve.append(
                (seconds, 100 * int((network(X_test).argmax(1) == y_test).sum()) / len(y_test))
            )

    began = time.process_time()
    network = initial_network(start, X, y, width, seed)
    check(began)
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for _ in range(epochs):
        for part in torch.randperm(len(X)).chunk(CHECKS_PER_EPOCH):
            began = time.process_time()
            for rows in part.split(BATCH_SIZE):
                optimizer.zero_grad()
                nn.functional.cross_entropy(network(X[rows]), y[rows]).backward()
                optimizer.step()
            check(began)
    return curve


def describe(start, curves):
    def accuracy(step):
        values = [curve[step][1] for curve in curves]
        return f"{np.mean(values):.2f} ± {np.std(values):.2f}"

    def seconds_to(level):
        times = [next((s for s, a in curve if a >= level), math.inf) for curve in curves]
        reached = [s for s in times if s < math.inf]
        mean = f"{np.mean(reached):.1f}" if reached else "not reached"
        return mean + (
            f" ({len(reached)} of {len(times)})" if 0 < len(reached) < len(times) else ""
        )

    cells = [start, accuracy(0), accuracy(-1), *map(seconds_to, LEVELS), PAPER[start]]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="MNIST as an .npz file; from OpenML if not given")
    parser.add_argument("--output", type=Path, default=Path("output/initialisation"))
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="one epoch of 64 units on 1,000 rows")
    arguments = parser.parse_args()
    n_rows, width, epochs, runs = None, 800, arguments.epochs, arguments.runs
    if arguments.quick:
        n_rows, width, epochs, runs = 1000, 64, 1, 2

    torch.set_num_threads(1)
    # Adam's moments decay to subnormal numbers on blank pixels, which would slow every start.
    torch.set_flush_denormal(True)
    data = [torch.from_numpy(array[:n_rows]) for array in load("mnist", arguments.data)]
    data[::2] = [images.flatten(1) for images in data[::2]]
    arguments.output.mkdir(parents=True, exist_ok=True)
    curves = {start: [] for start in PAPER}
    for seed in range(runs):
        for start in PAPER:
            file = arguments.output / f"{start}-{len(data[0])}rows-{epochs}epochs-{seed}.json"
            if not file.exists():
                file.write_text(json.dumps(run(start, data, width, epochs, seed)))
            curves[start].append(json.loads(file.read_text()))

    print(
        "| Start | At initialisation | After training | Seconds to 97% | to 98% "
        "| Paper: at initialisation | after training |"
    )
    print("| --- |" + " ---: |" * 6)
    for start in PAPER:
        print(describe(start, curves[start]))


if __name__ == "__main__":
    main()
