"""Time ragged, grouped, very large and partly degenerate batches. `memory` writes 8 GB to disk."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from harness import include_on_cpu, run_parts, time_contenders, track_memory
from jax.scipy import stats

import mlefit as ml

RNG = np.random.default_rng(0)
NORMAL_START = {"mu": 0, "sigma": ml.positive(1)}


def normal_loglik(p, y):
    return stats.norm.logpdf(y, p["mu"], p["sigma"])


def logit_loglik(p, d):
    eta = p[0] + p[1] * d["x"] + p[2] * d["z"]
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def simulate_logit_data(shape):
    x, z = RNG.normal(size=(2, *shape))
    return {"x": x, "z": z, "y": (RNG.logistic(size=shape) < 0.5 * x) * 1.0}


def make_logit_problem(dataset_count):
    return logit_loglik, np.zeros(3), simulate_logit_data((dataset_count, 200))


def make_gene_problem(dataset_count):
    """Return (loglik, start, data) for negative binomial regressions with a shared design."""

    def loglik(p, d):
        size = jnp.exp(p[2])
        return stats.nbinom.logpmf(d["y"], size, size / (size + jnp.exp(p[0] + p[1] * d["x"])))

    y = RNG.negative_binomial(3, 0.1, (dataset_count, 100)).astype(np.int16)
    return loglik, np.array([3.0, 0, 0]), {"x": ml.shared(RNG.normal(size=100)), "y": y}


def make_parallel_problems():
    return {"genes": make_gene_problem(100_000), "logit": make_logit_problem(100_000)}


def compare_with_single_fits():
    """Check that ragged and grouped batches equal single fits, even if padding could matter."""
    datasets = [RNG.normal(size=row_count) for row_count in (20, 31, 47)]
    table = pd.DataFrame({"y": np.concatenate(datasets), "g": np.repeat([0, 1, 2], [20, 31, 47])})
    shifts = {"nothing": lambda y: 0, "mean(y)": jnp.mean, "len(y)": len, "y[-1]": lambda y: y[-1]}
    columns = ["estimate", "se"]
    for name, compute_shift in shifts.items():

        def loglik(p, d, compute_shift=compute_shift):
            return normal_loglik(p, d["y"] - compute_shift(d["y"]) / 2)

        frames = [ml.fit(loglik, NORMAL_START, {"y": y}).to_frame() for y in datasets]
        expected = pd.concat(frames)[columns].to_numpy()
        batches = [
            ml.fit_many(loglik, NORMAL_START, [{"y": y} for y in datasets]),
            ml.fit_many(loglik, NORMAL_START, table, by="g"),
        ]
        max_difference = max(
            np.abs(fits.to_frame()[columns].to_numpy() / expected - 1).max() for fits in batches
        )
        assert max_difference < 1e-9
        print(f"reading {name}: ragged and grouped differ from single fits by {max_difference:.0e}")


def benchmark_grouped_table(group_count=100_000):
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, _, **__: compilations.append(event.endswith("backend_compile_duration"))
    )
    lengths = RNG.integers(5, 501, group_count)
    table = pd.DataFrame(
        simulate_logit_data((lengths.sum(),)) | {"g": np.repeat(np.arange(group_count), lengths)}
    )
    ml.fit_many(logit_loglik, np.zeros(3), table, by="g")
    print(f"{len(table):,} rows in {group_count:,} groups: {sum(compilations)} compilations")
    shuffled = table.sample(frac=1, random_state=0)
    rectangular = simulate_logit_data((group_count, len(table) // group_count))
    timings = time_contenders(
        5,
        rectangular=lambda: ml.fit_many(logit_loglik, np.zeros(3), rectangular),
        sorted=lambda: ml.fit_many(logit_loglik, np.zeros(3), table, by="g"),
        shuffled=lambda: ml.fit_many(logit_loglik, np.zeros(3), shuffled, by="g"),
    )
    for name, seconds in timings.warm.items():
        relative_rate = timings.warm["rectangular"] / seconds
        print(f"  {name:12} {len(table) / seconds / 1e6:5.1f} million rows/s, {relative_rate:.0%}")


def benchmark_dataset_counts(dataset_counts=(100_000, 1_000_000, 10_000_000)):
    y = RNG.normal(size=(max(dataset_counts), 10))
    for count in dataset_counts:
        fit_batch = partial(ml.fit_many, normal_loglik, NORMAL_START, y[:count])
        seconds = time_contenders(1, mlefit=fit_batch).warm["mlefit"]
        print(f"{count:10,} datasets of 10 rows: {seconds / count * 1e6:.2f} microseconds each")


def benchmark_memory_map(dataset_count=1_000_000):
    with tempfile.TemporaryDirectory() as directory:
        y = np.lib.format.open_memmap(f"{directory}/y.npy", "w+", float, (dataset_count, 1000))
        y.reshape(-1, 1000, 1000)[:] = RNG.normal(size=(1000, 1000))
        start_time = time.perf_counter()
        with track_memory() as get_megabytes:
            fits = ml.fit_many(normal_loglik, NORMAL_START, y)
    print(
        f"{y.nbytes / 1e9:.0f} GB on disk: {fits.converged.sum():,} fits in "
        f"{time.perf_counter() - start_time:.0f} s, with {get_megabytes():.0f} MB more anonymous "
        "memory, results included"
    )


def benchmark_degenerate_datasets(dataset_count=100_000):
    """Measure the time that is added if 1% of the datasets have no finite maximum."""
    logit_data = simulate_logit_data((dataset_count, 200))
    separated = logit_data | {"y": logit_data["y"].copy()}
    separated["y"][::100] = logit_data["x"][::100] > 0
    y = RNG.normal(size=(dataset_count, 200))
    constant = np.where(np.arange(dataset_count)[:, None] % 100, y, 0.3)
    for name, loglik, start, regular_data, degenerate_data in (
        ("separated", logit_loglik, np.zeros(3), logit_data, separated),
        ("constant", normal_loglik, NORMAL_START, y, constant),
    ):
        seconds = time_contenders(
            25,
            regular=partial(ml.fit_many, loglik, start, regular_data),
            degenerate=partial(ml.fit_many, loglik, start, degenerate_data),
        ).warm
        print(f"1% {name}: {seconds['degenerate'] / seconds['regular'] - 1:+.0%}")


def print_parallel_seconds():
    problems = make_parallel_problems()
    contenders = {name: partial(ml.fit_many, *problem) for name, problem in problems.items()}
    print(*time_contenders(2, **contenders).warm.values())


def benchmark_core_counts():
    def time_on_cores(cpu_list):
        command = ["taskset", "-c", cpu_list, sys.executable, __file__, "measure"]
        return np.array(subprocess.check_output(command).split(), float)

    first_cpu, second_cpu = sorted(os.sched_getaffinity(0))[:2]
    speedups = time_on_cores(f"{first_cpu}") / time_on_cores(f"{first_cpu},{second_cpu}")
    print("two cores against one: genes {:.2f}x, logit {:.2f}x".format(*speedups))


def benchmark_dask():
    from dask.distributed import Client

    problems = make_parallel_problems()
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        for name, problem in problems.items():
            seconds = time_contenders(
                2,
                local=partial(ml.fit_many, *problem),
                dask=lambda problem=problem: ml.fit_many(*problem, executor=client.get_executor()),
            ).warm
            relative_rate = seconds["local"] / seconds["dask"]
            print(f"two Dask workers, {name}: {relative_rate:.0%} of the rate in this process")


PARTS = {
    "equal": compare_with_single_fits,
    "grouped": benchmark_grouped_table,
    "linear": benchmark_dataset_counts,
    "memory": benchmark_memory_map,
    "degenerate": benchmark_degenerate_datasets,
    **include_on_cpu(cores=benchmark_core_counts, dask=benchmark_dask),
}

if __name__ == "__main__":
    run_parts({"measure": print_parallel_seconds} if sys.argv[1:] == ["measure"] else PARTS)
