"""Time `mlefit.fit_many` and the fastest alternatives in one run, and check that they agree.

Every contender takes NumPy arrays, and returns float64 estimates and standard errors as NumPy
arrays. The benchmark fails if mlefit disagrees with the first peer.
"""

import argparse

import numpy as np
from harness import (
    IS_CPU,
    MIN_AGREEMENT,
    compute_agreement,
    compute_geometric_mean,
    time_contenders,
)
from jax_peers import make_newton_peer, make_optimistix_peer
from workloads import WORKLOADS

import mlefit as ml


def make_contenders(name, workload, use_numba):
    """Return the functions that fit `workload`, by label. The first is the reference."""
    contenders = {}
    if use_numba:
        from numba_peer import KERNELS, make_numba_peer

        if name in KERNELS:
            contenders["numba"] = make_numba_peer(name, workload)

    def run_mlefit():
        fits = ml.fit_many(workload.loglik, ml.each(workload.starts), workload.data)
        return fits.params, fits.se

    return contenders | {
        "vmap newton": make_newton_peer(workload),
        "optimistix": make_optimistix_peer(workload),
        "mlefit": run_mlefit,
    }


def benchmark_workload(name, options):
    """Print each contender's rate and agreement, and return its warm seconds by label."""
    make_workload, default_count = WORKLOADS[name]
    dataset_count = int(default_count * options.scale)
    workload = make_workload(np.random.default_rng(options.seed), dataset_count)
    contenders = make_contenders(name, workload, use_numba=IS_CPU and not options.no_numba)
    timings = time_contenders(options.repeats, **contenders)
    reference = next(iter(timings.results.values()))
    agreements = {
        label: compute_agreement(result, reference) for label, result in timings.results.items()
    }
    for label, seconds in timings.warm.items():
        print(
            f"{name:9} {label:12} {dataset_count / seconds:10,.0f} fits/s  "
            f"first call {timings.cold[label]:5.1f} s  agree {agreements[label]:.2%}"
        )
    assert agreements["mlefit"] > MIN_AGREEMENT, f"mlefit disagrees with the first peer on {name}"
    return timings.warm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the dataset count")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-numba", action="store_true", help="omit Numba, as a GPU run does")
    options = parser.parse_args()

    speedups = {"best JAX peer": [], "numba": []}
    for name in options.names:
        seconds = benchmark_workload(name, options)
        jax_seconds = min(seconds["vmap newton"], seconds["optimistix"])
        speedups["best JAX peer"].append(jax_seconds / seconds["mlefit"])
        if "numba" in seconds:
            speedups["numba"].append(seconds["numba"] / seconds["mlefit"])
    for peer, values in speedups.items():
        if values:
            mean = compute_geometric_mean(values)
            print(f"mlefit / {peer}: geometric mean {mean:.2f}, worst {min(values):.2f}")


if __name__ == "__main__":
    main()
