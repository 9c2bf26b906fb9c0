"""Time many parameters, minibatches and data on disk, against the best peer that can run each."""

import subprocess
import sys
import tempfile
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
from harness import include_on_cpu, read_anonymous_bytes, run_parts, time_contenders, track_memory
from jax.scipy import stats

import mlefit as ml

RNG = np.random.default_rng(0)


def poisson_loglik(beta, d):
    return stats.poisson.logpmf(d["y"], jnp.exp(d["X"] @ beta))


def logit_loglik(beta, d):
    eta = d["X"] @ beta
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def fit_with_glum(X, y, family="poisson"):
    """Return glum's standard errors, without its small-sample factor."""
    import glum

    model = glum.GeneralizedLinearRegressor(family=family, fit_intercept=False, gradient_tol=1e-8)
    standard_errors = model.fit(X, y).std_errors(X, y, robust=False, dispersion=1)
    return standard_errors * (1 - len(standard_errors) / len(y)) ** 0.5


def benchmark_group_effects(group_count=5000, row_count=500_000):
    """Time a Poisson regression with group effects, whose standard errors pyfixest omits."""
    group, X = RNG.integers(group_count, size=row_count), RNG.normal(size=(row_count, 3))
    y = RNG.poisson(np.exp(RNG.normal(0, 0.5, group_count)[group] + 0.2 * X.sum(axis=1)))
    table = pd.DataFrame(X, columns=list("abc")).assign(group=pd.Categorical(group))
    start = {"beta": np.zeros(3), "effect": np.zeros(group_count)}
    data = {"X": X, "group": group, "y": y}

    def loglik(p, d):
        return stats.poisson.logpmf(d["y"], jnp.exp(d["X"] @ p["beta"] + p["effect"][d["group"]]))

    def fit_with_pyfixest():
        import pyfixest

        pyfixest.fepois("y ~ a + b + c | group", table.assign(y=y), vcov="iid")

    timings = time_contenders(
        1,
        mlefit=lambda: ml.fit(loglik, start, data).to_frame()["se"],
        **include_on_cpu(glum=lambda: fit_with_glum(table, y), pyfixest=fit_with_pyfixest),
    )
    timings.results.pop("pyfixest", None)
    timings.assert_results_close(1e-6)
    print(f"{group_count:,} group effects, {row_count:,} rows: {timings}")


def benchmark_wide_regressions():
    benchmark_regression(1_000_000, 50, "binomial")
    benchmark_regression(1_000_000, 50, "poisson")
    benchmark_regression(50_000, 1000, "poisson", repeat_count=1)


def benchmark_regression(row_count, column_count, family, repeat_count=3):
    X = RNG.normal(size=(row_count, column_count))
    eta = X @ RNG.normal(0, column_count**-0.5 / 2, column_count)
    if family == "poisson":
        loglik, y = poisson_loglik, RNG.poisson(np.exp(eta))
    else:
        loglik, y = logit_loglik, (RNG.logistic(size=row_count) < eta) * 1

    def fit_with_mlefit():
        return ml.fit(loglik, np.zeros(column_count), {"X": X, "y": y}).se

    with track_memory() as get_megabytes:
        fit_with_mlefit()
    timings = time_contenders(
        repeat_count,
        mlefit=fit_with_mlefit,
        **include_on_cpu(glum=lambda: fit_with_glum(X, y, family)),
    )
    timings.assert_results_close(1e-6)
    print(
        f"{family}, {row_count:,} rows by {column_count:,}: {timings}, {timings.speedup:.1f}x; "
        f"the first call added {get_megabytes():.0f} MB to {X.nbytes / 1e6:.0f} MB of data"
    )


def benchmark_minibatches(row_count=200_000, batch_size=256, step_count=5000):
    """Time Adam steps against an Optax loop in Python, and against one compiled as a `scan`."""
    x = RNG.uniform(-3, 3, row_count)
    data = {"x": x, "y": RNG.normal(np.sin(2 * x), 0.3)}
    network = eqx.nn.MLP("scalar", 2, 32, 2, jnp.tanh, key=jax.random.key(0))
    adam = optax.adam(0.01)

    def loglik(network, d):
        mean, log_sd = jax.vmap(network)(d["x"]).T
        return stats.norm.logpdf(d["y"], mean, jnp.exp(log_sd))

    weights, static = eqx.partition(network, eqx.is_array)

    @jax.jit
    def take_step(state, batch):
        gradient = jax.grad(lambda w: -loglik(eqx.combine(w, static), batch).mean())(state[0])
        updates, solver_state = adam.update(gradient, state[1])
        return (optax.apply_updates(state[0], updates), solver_state), None

    def run_peer(run_steps):
        with jax.enable_x64(True):
            initial_weights = jax.tree.map(jnp.float64, weights)
            indices = RNG.integers(row_count, size=(step_count, batch_size))
            batches = {name: column[indices] for name, column in data.items()}
            jax.block_until_ready(run_steps((initial_weights, adam.init(initial_weights)), batches))

    def run_loop(state, batches):
        for k in range(step_count):
            state = take_step(state, {name: column[k] for name, column in batches.items()})[0]
        return state

    run_scan = jax.jit(lambda state, batches: jax.lax.scan(take_step, state, batches))
    options = {"solver": adam, "batch_size": batch_size, "max_steps": step_count, "cov": "none"}
    timings = time_contenders(
        2,
        mlefit=lambda: ml.fit(loglik, network, data, **options),
        loop=lambda: run_peer(run_loop),
        scan=lambda: run_peer(run_scan),
    )
    print(f"{step_count:,} minibatch steps of a network: {timings}")


def benchmark_memory_map(row_count=50_000_000):
    with tempfile.TemporaryDirectory() as directory:
        X, y = (
            np.lib.format.open_memmap(f"{directory}/{name}.npy", "w+", float, shape)
            for name, shape in (("X", (row_count, 9)), ("y", (row_count,)))
        )
        X.reshape(-1, 100_000, 9)[:] = block = RNG.normal(size=(100_000, 9))
        y.reshape(-1, 100_000)[:] = RNG.poisson(np.exp(0.1 * block.sum(axis=1)))
        for options in ({}, {"solver": optax.adam(0.003), "batch_size": 1024}):
            start_time = time.perf_counter()
            with track_memory() as get_megabytes:
                fit = ml.fit(poisson_loglik, np.zeros(9), {"X": X, "y": y}, **options)
            print(
                f"4 GB on disk, {'minibatches first' if options else 'Newton'}: {fit.status} in "
                f"{time.perf_counter() - start_time:.0f} s, with {get_megabytes():.0f} MB"
            )


def measure_memory_of_many_models(model_count=400):
    """Print by how much the caches of compiled code grow with the number of models."""
    y, megabytes = RNG.normal(size=50), {}
    for k in range(1, model_count + 1):
        ml.fit(lambda mu, y, k=k: -k * (y - mu) ** 2, 0, y)
        megabytes[k] = read_anonymous_bytes() / 1e6
    reported_counts = model_count // 5, model_count // 2, model_count
    print(", ".join(f"{megabytes[k]:.0f} MB after {k} models" for k in reported_counts))


def benchmark_import():
    def make_importer(name):
        return lambda: subprocess.run([sys.executable, "-c", f"import {name}"], check=True)

    timings = time_contenders(15, jax=make_importer("jax"), mlefit=make_importer("mlefit"))
    print(f"import mlefit: {timings.warm['mlefit'] / timings.warm['jax'] - 1:+.0%} on import jax")


PARTS = {
    "groups": benchmark_group_effects,
    "wide": benchmark_wide_regressions,
    "minibatches": benchmark_minibatches,
    "disk": benchmark_memory_map,
    "models": measure_memory_of_many_models,
    "imports": benchmark_import,
}

if __name__ == "__main__":
    run_parts(PARTS)
