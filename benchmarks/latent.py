"""Time mixed Poisson models with standard errors, against glmmTMB if it is installed in R."""

import shutil
import subprocess
import tempfile

import jax.numpy as jnp
import numpy as np
import pandas as pd
from harness import IS_CPU, run_parts, time_contenders
from jax.scipy import stats

import mlefit as ml

RNG = np.random.default_rng(0)
# glmmTMB is timed inside R, as the fastest of two fits on one thread and one fit on all threads.
R_SCRIPT = """
arguments <- commandArgs(TRUE)
table <- read.csv(arguments[1])
seconds <- c()
for (threads in c(1, unique(c(1, parallel::detectCores())))) {
  control <- glmmTMB::glmmTMBControl(parallel = threads)
  seconds <- c(seconds, system.time(
    fit <- glmmTMB::glmmTMB(as.formula(arguments[2]), table, poisson, control = control)
  )[["elapsed"]])
}
cat(min(seconds), format(c(logLik(fit), sqrt(diag(vcov(fit)$cond))), digits = 12))
"""


def has_glmmtmb():
    command = ["Rscript", "-e", "library(glmmTMB)"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def fit_with_glmmtmb(data, formula):
    """Return glmmTMB's seconds, log-likelihood and standard errors."""
    table = pd.DataFrame({**data, "X": data["X"][:, 1], "Z": data["X"][:, 2]})
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(f"{directory}/table.csv", index=False)
        command = ["Rscript", "-e", R_SCRIPT, f"{directory}/table.csv", f"y ~ X + Z + {formula}"]
        seconds, loglik, *standard_errors = map(float, subprocess.check_output(command).split())
    return seconds, loglik, standard_errors


def simulate_data(row_count, **level_counts):
    X = np.column_stack([np.ones(row_count), RNG.normal(size=(row_count, 2))])
    data = {name: RNG.integers(count, size=row_count) for name, count in level_counts.items()}
    effects = sum(RNG.normal(0, 0.5, level_counts[name])[index] for name, index in data.items())
    return data | {"X": X, "y": RNG.poisson(np.exp(X @ [0.5, 0.3, -0.2] + effects))}


def make_fitter(data, **level_counts):
    def loglik(p, d):
        rate = jnp.exp(d["X"] @ p["beta"] + sum(p[name][d[name]] for name in level_counts))
        priors = [stats.norm.logpdf(p[name], 0, sd) for name, sd in zip(level_counts, p["sd"])]
        return stats.poisson.logpmf(d["y"], rate), priors

    start = {"beta": np.zeros(3), "sd": ml.positive(np.ones(len(level_counts)))}
    start |= {name: ml.latent(np.zeros(count)) for name, count in level_counts.items()}
    return lambda: ml.fit(loglik, start, data)


def benchmark_model(row_count, **level_counts):
    data = simulate_data(row_count, **level_counts)
    timings = time_contenders(3, mlefit=make_fitter(data, **level_counts))
    fit = timings.results["mlefit"]
    print(
        f"{row_count:,} rows, {level_counts}: {timings}, first call {timings.cold['mlefit']:.1f} s"
    )
    if IS_CPU and has_glmmtmb():
        peer_seconds, loglik, standard_errors = fit_with_glmmtmb(
            data, " + ".join(f"(1 | {name})" for name in level_counts)
        )
        np.testing.assert_allclose(fit.loglik, loglik, atol=1e-3, rtol=0)
        np.testing.assert_allclose(fit.se["beta"], standard_errors, 1e-3)
        print(f"  glmmTMB {peer_seconds:.2f} s: {peer_seconds / timings.warm['mlefit']:.0f}x")


def benchmark_one_factor():
    benchmark_model(500, group=50)
    benchmark_model(100_000, group=10_000)


def benchmark_crossed_factors():
    benchmark_model(50_000, subject=1000, item=200)


def benchmark_tenfold_sizes():
    def make_grouped_fitter(row_count, group_count, is_sorted):
        data = simulate_data(row_count, group=group_count)
        order = np.argsort(data["group"]) if is_sorted else slice(None)
        return make_fitter(
            {name: column[order] for name, column in data.items()}, group=group_count
        )

    sizes = {"base": (100_000, 10_000), "groups": (100_000, 100_000), "both": (1_000_000, 100_000)}
    for is_sorted in (True, False):
        seconds = time_contenders(
            3, **{name: make_grouped_fitter(*size, is_sorted) for name, size in sizes.items()}
        ).warm
        print(
            f"ten times the groups, {'sorted' if is_sorted else 'shuffled'}: "
            f"{seconds['groups'] / seconds['base']:.1f}x the time with the same rows, and "
            f"{seconds['both'] / seconds['base']:.1f}x with ten times the rows"
        )


PARTS = {
    "groups": benchmark_one_factor,
    "crossed": benchmark_crossed_factors,
    "tenfold": benchmark_tenfold_sizes,
}

if __name__ == "__main__":
    run_parts(PARTS)
