"""Timing, peak memory, and the table that every workload prints a line of."""

import ctypes
import gc
import platform
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import psutil

from sklearn_deepkernel import clear_cache

HEADER = (
    "| Workload | Ours | Baseline | Ratio | Peak MiB (baseline) | Results (baseline) | Target |\n"
    "| --- | ---: | ---: | ---: | ---: | --- | --- |"
)
NOISE = 1.25
"""The factor by which single timings differ between runs on a shared machine."""


class Run(NamedTuple):
    result: Any
    seconds: float
    peak_mib: float
    """The most resident memory, with that of any workers, beyond what was in use at the start."""


class Line(NamedTuple):
    workload: str
    ours: Run | None
    baseline: Run | None
    results: str
    """How far the two results differ, or how accurate each is."""
    target: str = ""
    met: bool = True

    def __str__(self):
        ours, baseline = self.ours, self.baseline
        cells = [
            self.workload,
            _duration(ours.seconds) if ours else "",
            _duration(baseline.seconds) if baseline else "",
            f"{ratio(ours, baseline):.2f}×" if baseline else "",
            (f"{ours.peak_mib:,.0f}" if ours else "")
            + (f" ({baseline.peak_mib:,.0f})" if baseline else ""),
            self.results,
            self.target and f"{self.target}: {'met' if self.met else 'MISSED'}",
        ]
        return f"| {' | '.join(cells)} |"


def ratio(ours, baseline):
    return baseline.seconds / ours.seconds


def untimed(workload, results, target="", met=True):
    return Line(workload, None, None, results, target, bool(met))


def race(workload, ours, *rivals, compare, target=None, repeats=20, patience=1.0):
    """Time `ours` against the quickest rival. The target is a ratio of their times.

    `compare` takes our result and the first rival's, which should be the most exact, and returns
    a description and whether they agree. If they do not, no speed meets the target.
    """
    run = measure(ours, repeats, patience)
    runs = [measure(rival, repeats, patience) for rival in rivals]
    quickest = min(range(len(runs)), key=lambda i: runs[i].seconds)
    baseline = runs[quickest]
    results, agree = compare(run.result, runs[0].result)
    if target is None:
        return Line(workload, run, baseline, results)

    # While noise could turn the verdict, time both again, in turn, so that they share its drift.
    for rounds in range(1, 4):
        if not agree or abs(np.log(ratio(run, baseline) / target)) > np.log(NOISE) / rounds:
            break
        run = _quicker(run, measure(ours, repeats, patience))
        baseline = _quicker(baseline, measure(rivals[quickest], repeats, patience))
    goal = "never slower" if target == 1 else f"{target:g}×"
    met = bool(agree and ratio(run, baseline) >= target)
    return Line(workload, run, baseline, results if agree else f"{results}: DIFFER", goal, met)


def errors_within(ours, theirs, points=0.5):
    gap = round(100 * float(np.abs(np.subtract(ours, theirs)).max()), 2)
    return f"errors within {gap:.2f} points", gap <= points


def values_within(ours, theirs, tolerance=1e-3):
    """Compare magnitudes, since the sign of a component is arbitrary."""
    gap = np.abs(np.abs(ours) - np.abs(theirs)).max() / np.abs(theirs).max()
    return f"within {gap:.0e}", gap <= tolerance


def measure(job, repeats=3, patience=6.0, prepare=clear_cache):
    """Run the job with an empty cache, and keep its quickest time and its first peak memory.

    Repeats stop once they have taken `patience` seconds, so a long job runs once.
    """
    prepare()
    gc.collect()
    time.sleep(0.2)  # Lets the other library's threads stop spinning.
    with _peak_memory() as peak:
        result, seconds = _once(job)
    times = [seconds]
    while len(times) < repeats and sum(times) < patience:
        prepare()
        times.append(_once(job)[1])
    return Run(result, min(times), peak[0] / 2**20)


def _quicker(run, again):
    return run._replace(seconds=min(run.seconds, again.seconds))


def _once(job):
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def _resident(processes):
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def _family():
    process = psutil.Process()
    return [process, *process.children(recursive=True)]


@contextmanager
def _peak_memory():
    if platform.libc_ver()[0] == "glibc":  # Freed memory that stays resident would hide new use.
        ctypes.CDLL(None).malloc_trim(0)
    finished, peak, family = threading.Event(), [0], _family()
    start = _resident(family)

    def watch(family):
        for sample in count(1):
            if finished.wait(0.02):
                return
            if sample % 25 == 0:  # Listing processes is slow enough to disturb the job.
                family = _family()
            peak[0] = max(peak[0], _resident(family) - start)

    watcher = threading.Thread(target=watch, args=[family])
    watcher.start()
    try:
        yield peak
    finally:
        finished.set()
        watcher.join()


def _duration(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
