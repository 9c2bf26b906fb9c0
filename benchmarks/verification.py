"""Measure what verification adds to a warm call, and count its false alarms on regular fits."""

from functools import partial
from unittest import mock

import numpy as np
from families import FAMILIES
from harness import run_parts, time_contenders
from workloads import WORKLOADS

import mlefit as ml
from mlefit.fitting.pipeline import FitPipeline

DATASET_COUNT = 10_000


def select_none(pipeline, chunk):
    return np.zeros(len(chunk), bool)


def select_all(pipeline, chunk):
    return np.ones(len(chunk), bool)


def call_with_selection(select, function):
    """Call `function` while `select` chooses the datasets that are verified."""
    with mock.patch.object(FitPipeline, "select_for_verification", select):
        return function()


def measure_added_seconds(function, repeat_count):
    """Return the median seconds of `function` without verification, and what verification adds."""
    # Both contenders apply a patch, so that the time to apply it cancels.
    seconds = time_contenders(
        repeat_count,
        enabled=partial(call_with_selection, FitPipeline.select_for_verification, function),
        disabled=partial(call_with_selection, select_none, function),
    ).warm
    return seconds["disabled"], seconds["enabled"] - seconds["disabled"]


def report_cost():
    for name, (make_workload, dataset_count) in WORKLOADS.items():
        workload = make_workload(np.random.default_rng(0), dataset_count)
        fit_batch = partial(ml.fit_many, workload.loglik, ml.each(workload.starts), workload.data)
        first_dataset = {key: array[0] for key, array in workload.data.items()}
        fit_single = partial(ml.fit, workload.loglik, workload.starts[0], first_dataset)
        batch_seconds, batch_added = measure_added_seconds(fit_batch, 60)
        single_seconds, single_added = measure_added_seconds(fit_single, 300)
        print(
            f"{name:8} a batch of {dataset_count:,}: {batch_added / batch_seconds:+.1%}; "
            f"one fit of {single_seconds * 1e3:.1f} ms: {single_added * 1e3:+.2f} ms"
        )


def count_false_alarms():
    for make_problem in FAMILIES:
        problem = make_problem(np.random.default_rng(2027), DATASET_COUNT)
        fits = call_with_selection(select_all, partial(ml.fit_many, *problem))
        assert fits.converged.all() and "mismatch" not in fits.path, make_problem.__name__
    print(f"no false alarm in {DATASET_COUNT * len(FAMILIES):,} verified fits")


if __name__ == "__main__":
    run_parts({"cost": report_cost, "alarms": count_false_alarms})
