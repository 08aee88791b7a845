"""Run each workload beside its baseline, and print a Markdown table."""

import argparse
import platform
import sys
import time
from functools import partial
from pathlib import Path

import sklearn
import torch

from benchmarks import analysis, features, predictors, scale, starts, wide
from benchmarks.data import Data, NoDataError
from benchmarks.harness import HEADER, untimed
from benchmarks.real import accuracy, peers, speed, tables
from benchmarks.real.suite import FEW_ROWS


def prepare(data):
    """Fill the cache with all that is slow and untimed, so that a later run only fits and times."""
    peers.prepare(data)
    tables.prepare(data)
    data.mlp  # noqa: B018  Trains it.
    for clusters in predictors.LARGE_CLUSTERS.values():
        predictors.large_probe(data, clusters)
    return []


WORKLOADS = {
    "prepare": [prepare],
    "R1/all": [accuracy.r1],
    "R1/few": [partial(accuracy.r1, n_rows=FEW_ROWS)],
    "R2/all": [accuracy.r2, accuracy.r2_across_models],
    "R2/few": [partial(accuracy.r2, n_rows=FEW_ROWS)],
    "R2/time": [speed.r2_time],
    "R3": [accuracy.r3],
    "R4": [accuracy.r4],
    "R5/text": [speed.r5_text],
    "R5/images": [speed.r5_images],
    "R5/audio": [speed.r5_audio],
    "R6": [speed.r6],
    "R7": [accuracy.r7],
    "R8/accuracy": [tables.r8],
    "R8/time": [tables.r8_time],
    "S1/cifar": [partial(starts.s1, name="cifar")],
    "S1/mnist": [partial(starts.s1, name="mnist")],
    "S1/transformer": [starts.transformer],
    "S1/head": [starts.new_head],
    "S2": [features.s2],
    "W1": [analysis.w1],
    "W2": [analysis.w2],
    "W3/grid": [analysis.w3],
    "W3/variants": [analysis.w3_variants],
    "W3/jobs": [analysis.w3_jobs],
    "W3/cache": [analysis.w3_cache],
    "W4/exact": [scale.w4_exact],
    "W4/nystrom": [scale.w4],
    "W4/analysis": [scale.w4_analysis],
    "W5": [scale.w5],
    "W6/time": [features.w6],
    "W6/accuracy": [features.w6_accuracy],
    "W7": [features.w7],
    "W8/analysis": [wide.w8],
    "W8/features": [features.w8],
    "growth": [scale.growth],
    "wide/inputs": [wide.inputs],
    "wide/rows": [wide.many_rows],
    "wide/classes": [wide.many_classes],
    "wide/sparse": [wide.sparse],
    "wide/networks": [wide.networks],
    "wide/interfaces": [wide.interfaces],
    "wide/import": [wide.importing],
    "predictors/inputs": [predictors.inputs],
    "predictors/probe": [predictors.against_the_probe],
    "predictors/networks": [predictors.networks],
    "predictors/interfaces": [predictors.interfaces],
    "large/linear": [partial(predictors.large, classes="linear")],
    "large/mixed": [partial(predictors.large, classes="mixed")],
    "large/landmarks": [predictors.landmarks],
    "monitor": [predictors.monitor],
}


def named(name):
    """Return the workload of that name, or those of that group, such as "W3"."""
    if found := [key for key in WORKLOADS if name in (key, key.partition("/")[0])]:
        return found
    raise argparse.ArgumentTypeError(f"no such workload: {name}")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", type=named, help=f"any of {', '.join(WORKLOADS)}; all if none")
    add("--data", type=Path, help="the folder of data files")
    add("--cache", type=Path, default="output/bench", help="for activations and peers' results")
    add("--judge", choices=["test", "tune"], default="test", help="the real tasks' rows to judge")
    add("--only", default="", help='only pairs and tables whose name has this, such as "upos"')
    add(
        "--device",
        default="cpu",
        help="where W1, R5/text and R6 run; scikit-learn's stay on the CPU",
    )
    return parser.parse_args()


def lines(name, data):
    try:
        for workload in WORKLOADS[name]:
            yield from workload(data)
    except NoDataError as error:
        yield untimed(name, f"not run: {error}")


def main():
    arguments = parse_arguments()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    data = Data(arguments.data, arguments.cache, arguments.judge, arguments.only, arguments.device)
    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, "
        f"scikit-learn {sklearn.__version__}, torch {torch.__version__}\n\n{HEADER}"
    )
    missed = 0
    for name in [name for group in arguments.workloads for name in group] or WORKLOADS:
        start = time.perf_counter()
        for line in lines(name, data):
            print(line, flush=True)
            missed += not line.met
        print(f"{name} took {time.perf_counter() - start:.0f} s", file=sys.stderr)
    sys.exit(f"\n{missed} targets missed." if missed else 0)


if __name__ == "__main__":
    main()
