"""Count the false alarms of the diagnostics on regular batches, and measure what they cost."""

import collections
import warnings
from functools import partial
from unittest import mock

import numpy as np
from families import FAMILIES
from harness import time_contenders

import mlefit as ml
from mlefit.fitting import pipeline

DATASET_COUNT = 10_000


def fit_without_diagnosis(*problem):
    """Fit with a convergence screen that passes every fit, so that none is diagnosed."""

    def accept_all(solution, box):
        return np.ones(len(solution.x), bool)

    with mock.patch.object(pipeline, "is_regular", accept_all):
        return ml.fit_many(*problem)


def main():
    warnings.simplefilter("ignore", ml.FitWarning)
    status_counts = collections.Counter()
    for make_problem in FAMILIES:
        problem = make_problem(np.random.default_rng(2027), DATASET_COUNT)
        fits = ml.fit_many(*problem)
        status_counts.update(fits.status[~fits.converged].tolist())
        seconds = time_contenders(
            3,
            enabled=partial(ml.fit_many, *problem),
            disabled=partial(fit_without_diagnosis, *problem),
        ).warm
        name = make_problem.__name__.removeprefix("make_")
        rate = DATASET_COUNT / seconds["enabled"]
        overhead = seconds["enabled"] / seconds["disabled"] - 1
        print(f"{name:18} {rate:8,.0f} fits/s, diagnosis {overhead:+.0%}")
    print(f"not converged, of {DATASET_COUNT * len(FAMILIES):,}: {dict(status_counts) or 0}")


if __name__ == "__main__":
    main()
