"""Find wrong labels among MNIST's digits with `suspects()`.

    python -m examples.flipped_labels [--data FILE.npz]

A tenth of the labels are changed at random. The true ones are used only to count the hits.
"""

import argparse

import numpy as np

from examples.choose_layer import image_network
from examples.image_data import load
from sklearn_deepkernel import LayerKernelClassifier


def flip_labels(y, share):
    """Give that share of the rows another class, at random."""
    rng = np.random.default_rng(0)
    rows = rng.choice(len(y), round(share * len(y)), replace=False)
    n_classes, noisy = y.max() + 1, y.copy()
    noisy[rows] = (y[rows] + rng.integers(1, n_classes, len(rows))) % n_classes
    return noisy


def find(model, X, y, share):
    """Flip labels, rank the rows by doubt, and print what a review of the first would find."""
    suspects = model.fit(X, flip_labels(y, share)).suspects()
    true = y[suspects["row"]]
    wrong, repaired = suspects["given"] != true, suspects["suggested"] == true

    print(" row  given  suggested  score  true")
    for row, given, suggested, score, label in list(zip(*suspects.values(), true, strict=True))[:5]:
        print(f"{row:4}  {given:5}  {suggested:9}  {score:5.3f}  {label:4}")

    print(f"\n{wrong.sum()} of {len(y):,} labels are wrong.")
    print("rows reviewed  wrong labels found  with the right suggestion")
    for n in (wrong.sum() * np.array([0.5, 1, 1.5, 2])).astype(int):
        print(f"{n:13}  {wrong[:n].sum():18}  {(wrong & repaired)[:n].sum():25}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", metavar="FILE.npz", help="MNIST (default: from OpenML)")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--rows", type=int, default=1000)
    args = parser.parse_args(argv)

    X, y = (array[: args.rows] for array in load("mnist", args.data)[:2])
    find(LayerKernelClassifier(image_network(args.model, side=64), pooling="mean"), X, y, share=0.1)


if __name__ == "__main__":
    main()
