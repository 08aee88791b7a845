"""Train Montavon's MLP on MNIST-10K, and analyse it on those same rows as the paper does."""

import argparse

from examples.image_data import load
from examples.montavon.networks import train
from sklearn_deepkernel import KernelRelevantDimension


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="MNIST as an .npz file; from OpenML if not given")
    parser.add_argument("--output", default="output/montavon", help="where the network is kept")
    arguments = parser.parse_args(argv)

    X, y = (part[:10_000] for part in load("mnist", arguments.data)[:2])
    analysis = KernelRelevantDimension(train(X, y, arguments.output), n_components=50).fit(X, y)

    for title, errors in [
        ("Cross-validated", analysis.cv_errors_),
        ("Training", analysis.train_errors_),
    ]:
        print(f"{title} error in %\n{'d':<6}", *(f"{d:>5}" for d in analysis.dims_))
        for layer, curve in zip(analysis.layers_, errors, strict=True):
            print(f"{layer:<6}", *(f"{100 * error:5.1f}" for error in curve))
        print()
    print(analysis.summary())


if __name__ == "__main__":
    main()
