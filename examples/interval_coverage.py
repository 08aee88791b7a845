"""Check NetworkComparison's intervals and ties on simulated networks that are equally good.

    python -m examples.interval_coverage

Each layer is a noisy view of one signal, so any difference between two layers is chance.
"""

import argparse
from typing import NamedTuple

import numpy as np

from sklearn_deepkernel import LayerKernelClassifier, LayerKernelRegressor, NetworkComparison

LAYERS = {"a": ["a0", "a1", "a2"], "b": ["b0", "b1", "b2"]}


class Problem(NamedTuple):
    has_classes: bool
    own_noise: float = 0.6
    """The noise that sets the views apart, beside a signal of size 1."""
    target_noise: float = 1.0
    group_size: int = 1


PROBLEMS = {
    "Two classes": Problem(True),
    "Two classes, nearly equal layers": Problem(True, own_noise=0.15),
    "Two classes, a weak signal": Problem(True, target_noise=4.0),
    "Two classes, in groups of four": Problem(True, group_size=4),
    "Real targets": Problem(False),
    "Real targets, nearly equal layers": Problem(False, own_noise=0.15),
    "Real targets, in groups of four": Problem(False, group_size=4),
}


def draw(problem, n, rng):
    """Return the layers, targets and groups. A group's rows share much of all their values."""
    groups = np.arange(n) // problem.group_size
    own, shared = rng.normal(size=(2, 7, n, 3))
    signal, *noises = 0.6 * own + 0.8 * shared[:, groups]
    views = [signal + problem.own_noise * noise for noise in noises]
    y = signal.sum(axis=1) + problem.target_noise * rng.normal(size=n)
    X = dict(zip(LAYERS["a"] + LAYERS["b"], views, strict=True))
    return X, y > 0 if problem.has_classes else y, groups


def run(problem, rng):
    """Tell whether the interval covers, also without its √2, and whether layers seem to differ."""
    X, y, groups = draw(problem, 120, rng)
    X_new, y_new, _ = draw(problem, 3000, rng)
    networks = dict.fromkeys(LAYERS)
    pair = NetworkComparison(networks, layers={"a": "a0", "b": "b0"}).fit(X, y, groups)
    all_six = NetworkComparison(networks, layers=LAYERS).fit(X, y, groups)

    other = {name: column[1 - pair.best_index_] for name, column in pair.results_.items()}
    predictor = LayerKernelClassifier if problem.has_classes else LayerKernelRegressor
    rival = predictor(layers=str(other["layer"])).fit(X, y, groups)
    errors = [np.mean((model.predict(X_new) - y_new.astype(float)) ** 2) for model in (rival, pair)]
    miss = abs(errors[0] - errors[1] - other["difference"])
    reach = other["difference_high"] - other["difference"]
    differ = (not one.results_["tied_with_best"].all() for one in (pair, all_six))
    return miss <= reach, miss <= reach / 2**0.5, *differ


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100)
    args = parser.parse_args(argv)

    print("| Problem | Covered | Without the √2 | Of two layers, one differs | Of six, any does |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, problem in PROBLEMS.items():
        rng = np.random.default_rng(0)
        shares = np.mean([run(problem, rng) for _ in range(args.runs)], axis=0)
        print(f"| {name} |", *(f"{share:.0%} |" for share in shares), flush=True)


if __name__ == "__main__":
    main()
