"""Choose the layer of a pretrained image model to take features from, for a new task.

    python -m examples.choose_layer [--dataset mnist] [--data FILE.npz]

The choice is then judged on other images, beside the usual linear probe of the last layer.
"""

import argparse
from pathlib import Path

from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from examples.image_data import load
from sklearn_deepkernel import (
    KernelRelevantDimension,
    LayerActivations,
    LayerKernelClassifier,
    LayerProfileDisplay,
)


def image_network(name, side):
    """Return the model behind its own processor, set to a side that suits small images."""
    from transformers import AutoImageProcessor

    sizes = {"size": {"shortest_edge": side}, "crop_size": side, "crop_pct": 1.0}
    return make_pipeline(AutoImageProcessor.from_pretrained(name, **sizes), name)


def choose(network, X, y, X_test, y_test):
    """Analyse the layers, and print how three models do on the test rows."""
    analysis = KernelRelevantDimension(network, pooling="mean").fit(X, y)
    print(analysis.summary())

    best, last = analysis.best_layer_, analysis.layers_[-1]
    classifier = LayerKernelClassifier(network, pooling="mean").fit(X, y)
    probe = make_pipeline(
        LayerActivations(network, layer=last, pooling="mean"),
        StandardScaler(),
        GridSearchCV(LogisticRegression(max_iter=1000), {"C": [0.01, 0.1, 1]}),
    ).fit(X, y)
    print(f"\nError on {len(y_test):,} other images:")
    for error, name in [
        (1 - classifier.score(X_test, y_test), "LayerKernelClassifier, which may mix layers"),
        (-analysis.score(X_test, y_test), f"The analysis's model of {best}"),
        (1 - probe.score(X_test, y_test), f"A tuned LogisticRegression on {last}"),
    ]:
        print(f"{error:6.1%}  {name}")
    return analysis


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dataset", choices=["cifar", "mnist"], default="cifar")
    parser.add_argument("--data", metavar="FILE.npz", help="that data set (default: from OpenML)")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    parser.add_argument("--rows", type=int, default=1000, help="to fit on, and again to test on")
    parser.add_argument("--side", type=int, default=64, help="enlarge the images to this")
    parser.add_argument("--output", type=Path, default=Path("output"))
    args = parser.parse_args(argv)

    rows = (array[: args.rows] for array in load(args.dataset, args.data))
    analysis = choose(image_network(args.model, args.side), *rows)
    args.output.mkdir(parents=True, exist_ok=True)
    display = LayerProfileDisplay.from_estimator(analysis, baseline=False)
    display.figure_.savefig(args.output / "image-layers.png")
    return analysis


if __name__ == "__main__":
    main()
