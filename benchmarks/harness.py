"""Timing, comparison of results and memory measurement, for all benchmarks."""

import contextlib
import os
import re
import sys
import threading
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A benchmark starts subprocesses, each of which would otherwise preallocate most of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

IS_CPU = jax.default_backend() == "cpu"
# A benchmark of a batch fails unless `compute_agreement` exceeds this.
MIN_AGREEMENT = 0.99


@dataclass
class Timings:
    """The measurements of each contender, by its name."""

    warm: dict[str, float]  # the median seconds of the calls after the first
    cold: dict[str, float]  # the seconds of the first call
    results: dict[str, Any]  # the return value of the last call

    def __str__(self):
        return ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in self.warm.items())

    @property
    def speedup(self):
        """The warm time of the fastest peer divided by mlefit's, or NaN if there is no peer."""
        peer_seconds = [seconds for name, seconds in self.warm.items() if name != "mlefit"]
        return min(peer_seconds, default=np.nan) / self.warm["mlefit"]

    def assert_results_close(self, rtol):
        for name, result in self.results.items():
            np.testing.assert_allclose(self.results["mlefit"], result, rtol, err_msg=name)


def time_contenders(repeat_count=5, **contenders):
    """Time one cold call and `repeat_count` warm calls of each function in `contenders`.

    The calls are interleaved, so that noise on the machine affects every contender equally.
    """
    durations, results = {name: [] for name in contenders}, {}
    for _ in range(repeat_count + 1):
        for name, function in contenders.items():
            start_time = time.perf_counter()
            results[name] = function()
            durations[name].append(time.perf_counter() - start_time)
    return Timings(
        warm={name: np.median(seconds[1:]) for name, seconds in durations.items()},
        cold={name: seconds[0] for name, seconds in durations.items()},
        results=results,
    )


def format_seconds(seconds):
    return f"{seconds:.2f} s" if seconds > 0.5 else f"{seconds * 1e3:.3g} ms"


def compute_geometric_mean(values):
    return np.exp(np.log(values).mean())


def compute_agreement(result, reference):
    """Return the fraction of datasets on which two (estimates, standard errors) pairs agree.

    The estimates must be within 0.001 standard errors, and the standard errors within 0.1%.
    """
    (estimates, se), (expected_estimates, expected_se) = result, reference
    is_estimate_close = np.abs(estimates - expected_estimates) < 1e-3 * expected_se
    is_se_close = np.abs(se / expected_se - 1) < 1e-3
    return (is_estimate_close & is_se_close).all(axis=1).mean()


def include_on_cpu(**entries):
    """Return `entries`, which are peers or parts, on a CPU, and none of them on a GPU."""
    return entries if IS_CPU else {}


def read_anonymous_bytes():
    """Return this process's resident anonymous memory. This works on Linux only."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextlib.contextmanager
def track_memory():
    """Yield a function that returns the peak anonymous memory added in the block, in megabytes."""
    samples, stop_event = [read_anonymous_bytes()], threading.Event()

    def sample_memory():
        while not stop_event.wait(0.005):
            samples.append(read_anonymous_bytes())

    threading.Thread(target=sample_memory).start()
    try:
        yield lambda: (max(samples) - samples[0]) / 1e6
    finally:
        stop_event.set()


def run_parts(parts):
    """Call the functions in `parts` whose keys are on the command line, or else all of them."""
    warnings.simplefilter("ignore")
    names = sys.argv[1:] or list(parts)
    for name in names:
        if name not in parts:
            sys.exit(f"Unknown part {name!r}. Choose from: {', '.join(parts)}")
    for name in names:
        parts[name]()
