"""Find flipped labels among MNIST digits with `denoised_targets_`.

    python -m examples.flipped_labels [--data FILE.npz]

A label is suspect when the projection of all labels on the relevant components disagrees with it.
The network is the paper's CNN, trained on other images only to tell whether they are upside down,
so no clean label is used anywhere but to count the hits.
"""

import argparse

import numpy as np
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from examples.image_data import load
from examples.montavon.networks import Recipe, train
from sklearn_deepkernel import KernelRelevantDimension


def flip_labels(y, share):
    """Give that share of the rows another class, at random."""
    rng = np.random.default_rng(0)
    rows = rng.choice(len(y), round(share * len(y)), replace=False)
    n_classes, noisy = y.max() + 1, y.copy()
    noisy[rows] = (y[rows] + rng.integers(1, n_classes, len(rows))) % n_classes
    return noisy


def find(network, layers, X, y, share):
    """Flip labels, look for them in each layer, and print how well that went."""
    noisy = flip_labels(y, share)
    analysis = KernelRelevantDimension(network, layers=layers, n_components=None).fit(X, noisy)
    print(analysis.summary())

    guesses = dict(zip(analysis.layers_, analysis.denoised_targets_, strict=True))
    guesses["10 neighbours, on pixels"] = cross_val_predict(
        KNeighborsClassifier(10), X.reshape(len(X), -1), noisy, cv=10
    )
    flipped = noisy != y
    print(f"\n{flipped.sum()} of {len(y)} labels are flipped.")
    print(f"{'Judged by':<26}{'Suspects':>9}{'Precision':>11}{'Recall':>8}{'Wrong after':>13}")
    for name, guess in guesses.items():
        suspect = guess != noisy
        hits = (suspect & flipped).sum()
        print(
            f"{name:<26}{suspect.sum():>9}{hits / max(suspect.sum(), 1):>11.1%}"
            f"{hits / flipped.sum():>8.1%}{(guess != y).mean():>13.1%}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", metavar="FILE.npz", help="MNIST (default: from OpenML)")
    parser.add_argument("--output", default="output/montavon", help="where the network is saved")
    args = parser.parse_args()

    X, y, X_test, y_test = load("mnist", args.data)
    net = train(X[:10_000], y[:10_000], args.output, Recipe(architecture="CNN", task="flip"))
    find(net, ["input", "f1", "f2"], X_test[:3000], y_test[:3000], share=0.1)


if __name__ == "__main__":
    main()
