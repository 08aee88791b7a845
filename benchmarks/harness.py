"""Timing, peak memory, and the table that every workload prints a line of."""

import ctypes
import gc
import platform
import threading
import time
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil

from sklearn_deepkernel import clear_cache

HEADER = (
    "| Workload | Ours | Baseline | Ratio | Peak MiB (baseline) | Results | Target |\n"
    "| --- | ---: | ---: | ---: | ---: | --- | --- |"
)


class Run(NamedTuple):
    result: Any
    seconds: float
    peak_mib: float
    """The most resident memory beyond what was in use at the start."""


class Line(NamedTuple):
    workload: str
    ours: Run
    baseline: Run | None
    results: str
    """How far the two results differ, or how accurate each is."""
    target: str = ""
    met: bool = True

    def __str__(self):
        ours, baseline = self.ours, self.baseline
        cells = [
            self.workload,
            _duration(ours.seconds),
            _duration(baseline.seconds) if baseline else "",
            f"{ratio(ours, baseline):.1f}×" if baseline else "",
            f"{ours.peak_mib:,.0f}" + (f" ({baseline.peak_mib:,.0f})" if baseline else ""),
            self.results,
            self.target and f"{self.target}: {'met' if self.met else 'MISSED'}",
        ]
        return f"| {' | '.join(cells)} |"


def ratio(ours, baseline):
    return baseline.seconds / ours.seconds


def measure(job, repeats=3, patience=6.0):
    """Run the job with an empty cache, and keep its quickest time and its first peak memory.

    Repeats stop once they have taken `patience` seconds, so a long job runs once.
    """
    gc.collect()
    time.sleep(0.2)  # Lets the other library's threads stop spinning.
    with _peak_memory() as peak:
        result, seconds = _once(job)
    times = [seconds]
    while len(times) < repeats and sum(times) < patience:
        times.append(_once(job)[1])
    return Run(result, min(times), peak[0] / 2**20)


def _once(job):
    clear_cache()
    start = time.perf_counter()
    return job(), time.perf_counter() - start


@contextmanager
def _peak_memory():
    clear_cache()
    if platform.libc_ver()[0] == "glibc":  # Freed memory that stays resident would hide new use.
        ctypes.CDLL(None).malloc_trim(0)
    process, finished, peak = psutil.Process(), threading.Event(), [0]
    start = process.memory_info().rss

    def watch():
        while not finished.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss - start)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        finished.set()
        watcher.join()


def _duration(seconds):
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
