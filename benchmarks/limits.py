"""Check maxima at the limits of a model against mpmath and SciPy, and measure what they cost.

Each family is a mean, a dispersion whose limit at 0 is a simpler model, and perhaps one parameter
more. It is fitted in each of the usual parametrisations of that dispersion.
"""

import collections
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import mpmath
import numpy as np
import scipy.special
import scipy.stats
from harness import run_parts, time_contenders
from jax.scipy import special, stats
from scipy import optimize

import mlefit as ml

DATASET_COUNT, TRIAL_COUNT = 1000, 10
MAXIMA = ("converged", "boundary", "no_finite_maximum", "not_identified", "nonsmooth")
VALUE_TOL, MAX_UNCONVERGED_FRACTION = 1e-5, 0.005


class Family(NamedTuple):
    """The functions take the data, the size 1 / dispersion, and the parameters in `start`."""

    simulate: Callable  # (rng, shape of the batch, size)
    compute_terms: Callable  # in JAX, as a user would write it
    compute_exact_term: Callable  # in mpmath
    compute_stable_terms: Callable  # in NumPy, without cancellation
    start: dict
    bounds: list  # of the parameters in `start`, for SciPy
    size: float  # at which some datasets are at the limit
    row_count: int


def compute_rising_factor(count, size):
    """Return lgamma(size + count) - lgamma(size) - count log(size), for integer counts."""
    return np.cumsum(np.r_[0, np.log1p(np.arange(np.max(count)) / size)])[count]


def simulate_counts(rng, shape, size, mean=6.0):
    return rng.poisson(rng.gamma(size, mean / size, shape))


def compute_counts(y, size, mean):
    return stats.nbinom.logpmf(y, size, size / (size + mean))


def compute_counts_by_hand(y, size, mean):
    combinations = special.gammaln(y + size) - special.gammaln(y + 1) - special.gammaln(size)
    return (
        combinations + size * jnp.log(size) + y * jnp.log(mean) - (size + y) * jnp.log(size + mean)
    )


def compute_exact_count(y, size, mean):
    logs = size * mpmath.log(size / (size + mean)) + y * mpmath.log(mean / (size + mean))
    return mpmath.loggamma(y + size) - mpmath.loggamma(size) - mpmath.loggamma(y + 1) + logs


def compute_stable_counts(y, size, mean):
    constant = compute_rising_factor(y, size) - scipy.special.gammaln(y + 1)
    return constant + scipy.special.xlogy(y, mean) - (y + size) * np.log1p(mean / size)


def simulate_inflated(rng, shape, size):
    return simulate_counts(rng, shape, size, 3.0) * (rng.random(shape) > 0.1)


def compute_inflated(y, size, mean, zeros):
    counts = jnp.log1p(-zeros) + compute_counts(y, size, mean)
    return jnp.where(y == 0, jnp.logaddexp(jnp.log(zeros), counts), counts)


def compute_exact_inflated(y, size, mean, zeros):
    return mpmath.log(
        (1 - zeros) * mpmath.exp(compute_exact_count(y, size, mean)) + zeros * (y == 0)
    )


def compute_stable_inflated(y, size, mean, zeros):
    return np.log((1 - zeros) * np.exp(compute_stable_counts(y, size, mean)) + zeros * (y == 0))


def simulate_successes(rng, shape, size):
    return rng.binomial(TRIAL_COUNT, rng.beta(0.3 * size, 0.7 * size, shape))


def compute_successes(y, size, mean):
    return stats.betabinom.logpmf(y, TRIAL_COUNT, mean * size, (1 - mean) * size)


def compute_exact_success(y, size, mean):
    numerator = mpmath.rf(mean * size, y) * mpmath.rf((1 - mean) * size, TRIAL_COUNT - y)
    return mpmath.log(mpmath.binomial(TRIAL_COUNT, y) * numerator / mpmath.rf(size, TRIAL_COUNT))


def compute_stable_successes(y, size, mean):
    factors = compute_rising_factor(y, mean * size) - compute_rising_factor(TRIAL_COUNT, size)
    factors += compute_rising_factor(TRIAL_COUNT - y, (1 - mean) * size)
    return factors + scipy.stats.binom.logpmf(y, TRIAL_COUNT, mean)


def compute_exact_student(y, df, mean, scale):
    constant = mpmath.loggamma((df + 1) / 2) - mpmath.loggamma(df / 2)
    tail = (df + 1) / 2 * mpmath.log1p(((y - mean) / scale) ** 2 / df)
    return constant - mpmath.log(mpmath.sqrt(df * mpmath.pi) * scale) - tail


POSITIVE, FRACTION = (1e-9, None), (1e-9, 1 - 1e-9)
COUNTS = Family(
    simulate_counts, compute_counts, compute_exact_count, compute_stable_counts,
    {"mean": ml.positive(5)}, [POSITIVE], 10, 12,
)  # fmt: skip
FAMILIES = {
    "negative binomial": COUNTS,
    "negative binomial by hand": COUNTS._replace(compute_terms=compute_counts_by_hand),
    "beta-binomial": Family(
        simulate_successes, compute_successes, compute_exact_success, compute_stable_successes,
        {"mean": ml.bounded(0.5, 0, 1)}, [FRACTION], 15, 20,
    ),
    "t": Family(
        lambda rng, shape, df: rng.standard_t(df, shape), stats.t.logpdf, compute_exact_student,
        scipy.stats.t.logpdf, {"mean": 0, "scale": ml.positive(1)}, [(None, None), POSITIVE], 5, 25,
    ),
    "zero-inflated": Family(
        simulate_inflated, compute_inflated, compute_exact_inflated, compute_stable_inflated,
        {"mean": ml.positive(2), "zeros": ml.bounded(0.2, 0, 1)}, [POSITIVE, (0, 1 - 1e-9)], 5, 30,
    ),
}  # fmt: skip
# The start of the parameter "shape", and the size as a function of it.
PARAMETRISATIONS = {
    "size": (ml.positive(5), lambda xp, shape: shape),
    "log size": (1.5, lambda xp, shape: xp.exp(shape)),
    "dispersion": (ml.positive(0.2), lambda xp, shape: 1 / shape),
    "log dispersion": (-1.5, lambda xp, shape: xp.exp(-shape)),
}


def fit_family(family, parametrisation, data, **options):
    start, compute_size = PARAMETRISATIONS[parametrisation]

    def loglik(params, y):
        others = (params[name] for name in family.start)
        return family.compute_terms(y, compute_size(jnp, params["shape"]), *others)

    return ml.fit_many(loglik, {"shape": start, **family.start}, data, **options)


def is_contradicted(family, y, size, others, loglik):
    """Return whether mpmath has another value at the estimate, or SciPy climbs higher from it."""
    size = min(size, 1e20)
    with mpmath.workdps(50):
        values, counts = np.unique(y, return_counts=True)
        point = list(map(mpmath.mpf, (size, *others)))
        terms = (family.compute_exact_term(mpmath.mpf(value), *point) for value in values.tolist())
        exact = float(mpmath.fdot(terms, counts.tolist()))

    def compute_loss(x):
        return -family.compute_stable_terms(y, 1 / x[0], *x[1:]).sum()

    bounds = [(1e-12, None), *family.bounds]
    result = optimize.minimize(compute_loss, [1 / size, *others], method="L-BFGS-B", bounds=bounds)
    return not (abs(exact - loglik) < VALUE_TOL and -result.fun < loglik + VALUE_TOL)


def check_family(name, parametrisation, dataset_count, **options):
    """Return the fits of simulated datasets, and the indices of the maxima that are wrong."""
    family = FAMILIES[name]
    data = family.simulate(np.random.default_rng(0), (dataset_count, family.row_count), family.size)
    fits = fit_family(family, parametrisation, data, **options)
    with np.errstate(all="ignore"):
        sizes = PARAMETRISATIONS[parametrisation][1](np, fits.params["shape"])
        others = np.column_stack([fits.params[key] for key in family.start])
        indices = np.flatnonzero(np.isin(fits.status, MAXIMA))
        cases = ((k, (data[k], sizes[k], others[k], fits.loglik[k])) for k in indices)
        return fits, [k for k, case in cases if is_contradicted(family, *case)]


def run_sweep():
    has_failed = False
    for name in FAMILIES:
        for parametrisation in PARAMETRISATIONS:
            fits, wrong = check_family(name, parametrisation, DATASET_COUNT)
            counts = collections.Counter(fits.status.tolist())
            print(f"{name}, {parametrisation}: {len(wrong)} contradicted, {dict(counts)}")
            has_failed |= bool(wrong)
            has_failed |= counts["not_converged"] >= MAX_UNCONVERGED_FRACTION * DATASET_COUNT
    if has_failed:
        sys.exit("A maximum is contradicted, or too many fits did not converge.")


def make_batches(family, parametrisation, dataset_count):
    """Return datasets with regular maxima, and the same with a random fifth on the limit."""
    rng = np.random.default_rng(0)
    data = family.simulate(rng, (dataset_count, family.row_count), family.size)
    is_regular = fit_family(family, parametrisation, data).converged
    healthy = rng.choice(data[is_regular], dataset_count)
    is_replaced = rng.permutation(dataset_count)[:, None] < dataset_count // 5
    return healthy, np.where(is_replaced, rng.choice(data[~is_regular], dataset_count), healthy)


def compare_with_healthy_batches():
    for name, family in FAMILIES.items():
        for parametrisation in PARAMETRISATIONS:
            healthy, limited = make_batches(family, parametrisation, 20_000)
            fit = partial(fit_family, family, parametrisation)
            timings = time_contenders(healthy=partial(fit, healthy), limited=partial(fit, limited))
            ratio = timings.warm["limited"] / timings.warm["healthy"]
            print(f"{name}, {parametrisation}: {timings}, ratio {ratio:.2f}")


if __name__ == "__main__":
    run_parts({"sweep": run_sweep, "cost": compare_with_healthy_batches})
