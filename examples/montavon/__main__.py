"""Reproduce Figures 3 to 8 of "Kernel Analysis of Deep Networks", and tabulate their numbers.

Every epoch and every analysis is saved, so an interrupted run carries on where it stopped.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from PIL import Image

from examples.montavon import figures, toys
from examples.montavon.experiments import DATA_SETS, Study, generate_images, load_images
from examples.montavon.networks import Recipe
from examples.montavon.tables import all_tables


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m examples.montavon", description=__doc__)
    parser.add_argument(
        "--data",
        nargs=2,
        default=[None, None],
        metavar=("MNIST.npz", "CIFAR.npz"),
        help="the two data sets (default: from OpenML)",
    )
    parser.add_argument("--output", type=Path, default="output/montavon", help="where to save")
    parser.add_argument(
        "--width-factor", type=float, default=1.0, help="scale the paper's widths by this"
    )
    parser.add_argument("--quick", action="store_true", help="tiny networks on generated images")
    args = parser.parse_args(argv)

    if args.quick:
        images = dict.fromkeys(DATA_SETS, generate_images())
        base = Recipe(width_factor=0.02, max_epochs=2, rbm_epochs=1)
        study = Study(images, args.output / "quick", base, dims=(2, 10), quantiles=(0.5,))
    else:
        paths = zip(DATA_SETS, args.data, strict=True)
        images = {name: load_images(name, path) for name, path in paths}
        study = Study(images, args.output, Recipe(width_factor=args.width_factor))
    study.folder.mkdir(parents=True, exist_ok=True)

    save(toys.figure_3(), study.folder / "figure3.png")
    save(toys.figure_4(), study.folder / "figure4.png")
    save(toys.figure_8(), study.folder / "figure8.png")
    save(figures.figure_5(study), study.folder / "figure5.png")
    save(figures.figure_6(study), study.folder / "figure6.png")
    save(figures.figure_7(study), study.folder / "figure7.png")
    print(all_tables(study))


def save(figure, path):
    """Write a PNG with a palette, which is a third of the size."""
    figure.savefig(path, dpi=90)
    plt.close(figure)
    with Image.open(path) as image:
        small = image.convert("RGB").quantize(255)
    small.save(path)
    print(f"Saved {path}", flush=True)


if __name__ == "__main__":
    # A confident softmax gives subnormal gradients, which multiply many times more slowly.
    torch.set_flush_denormal(True)
    main()
