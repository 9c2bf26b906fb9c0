"""Count wrong maxima in models whose support depends on the parameters. Nothing is timed.

`distributions` fits each distribution that `jax.scipy.stats` shares with SciPy, with its location
and scale free. `extremes` fits small samples of the GEV and the three-parameter Weibull.
"""

import collections
import inspect
from typing import NamedTuple

import jax.numpy as jnp
import mpmath
import numpy as np
from jax.scipy import stats as jax_stats
from scipy import optimize, stats
from scipy.stats._distr_params import distcont

import mlefit as ml

MAXIMA = ("converged", "boundary", "nonsmooth")
# A supremum at infinity is only approached, and SciPy may have stopped further along.
TOLERANCES = dict.fromkeys((*MAXIMA, "not_identified"), 1e-6) | {"no_finite_maximum": 1e-2}
LOCATION, SCALE = 3.0, 2.0
DISTRIBUTIONS = [
    (name, shapes) for name, shapes in distcont if hasattr(getattr(jax_stats, name, None), "logpdf")
]
# Where one of these shapes is below its limit, the density is infinite at an edge.
POLE_LIMITS = {"beta": 1, "chi2": 2, "gamma": 1}


class Outcome(NamedTuple):
    status: str
    is_wrong: bool


def make_loglik(name):
    logpdf = getattr(jax_stats, name).logpdf
    if "loc" in inspect.signature(logpdf).parameters:
        return lambda p, y: logpdf(y, *p)
    return lambda p, y: logpdf((y - p[-2]) / p[-1], *p[:-2]) - jnp.log(p[-1])


def make_start(name, shapes, location, scale):
    if name == "wrapcauchy":
        return [ml.bounded(shapes[0], 0, 1), location, ml.positive(scale)]
    constrain = float if name == "truncnorm" else ml.positive
    return [*map(constrain, shapes), location, ml.positive(scale)]


def compute_reference(name, shapes, y):
    """Return the higher log-likelihood of the true parameters and of SciPy's fit, if not a pole."""
    distribution = getattr(stats, name)
    candidates, fitted = [(*shapes, LOCATION, SCALE)], distribution.fit(y)
    is_pole = name in POLE_LIMITS and min(fitted[:-2]) <= POLE_LIMITS[name]
    # SciPy fixes the scale of a von Mises at 1. With it free, the likelihood has many maxima.
    if not is_pole and name != "vonmises":
        candidates.append(fitted)
    return np.nanmax([distribution.logpdf(y, *params).sum() for params in candidates])


def check_distribution(name, shapes, row_count, dataset_count, **options):
    """Fit from the true parameters, and from a location of 0 and a scale of 1."""
    distribution, size = getattr(stats, name), (dataset_count, row_count)
    # SciPy wraps a circular sample, which a location would then not shift.
    y = LOCATION + SCALE * distribution.rvs(*shapes, size=size, random_state=row_count)
    references, outcomes = [compute_reference(name, shapes, row) for row in y], []
    for location, scale in (LOCATION, SCALE), (0.0, 1.0):
        start = make_start(name, shapes, location, scale)
        fits = ml.fit_many(make_loglik(name), start, y, **options)
        for status, params, row, reference in zip(
            fits.status, np.transpose(fits.params), y, references
        ):
            value = distribution.logpdf(row, *params).sum() if status in TOLERANCES else np.inf
            outcomes.append(Outcome(status, not value >= reference - TOLERANCES.get(status, 0)))
    return outcomes


def compute_gev_terms(p, y, xp=jnp):
    shape, location, scale = p
    base = 1 + shape * (y - location) / scale
    safe = xp.where(base > 0, base, 1.0)
    terms = -xp.log(scale) - (1 + 1 / shape) * xp.log(safe) - safe ** (-1 / shape)
    return xp.where(base > 0, terms, -xp.inf)


def compute_weibull_terms(p, y, xp=jnp):
    shape, location, scale = p
    z = (y - location) / scale
    return xp.log(shape / scale) + (shape - 1) * xp.log(z) - z**shape


class Precise:
    """The functions of `jax.numpy` that the two models use, for one `mpmath` number."""

    inf, log = mpmath.inf, staticmethod(mpmath.log)

    @staticmethod
    def where(condition, if_true, if_false):
        return if_true if condition else if_false


def simulate_gev(rng, size):
    shapes = rng.uniform(-0.6, 0.4, (size[0], 1))
    y = stats.genextreme.rvs(-shapes, size=size, random_state=rng)
    return y, [0.1, 0.0, ml.positive(2)]


def simulate_weibull(rng, size):
    y = 10 + 2 * rng.weibull(rng.uniform(0.8, 4, (size[0], 1)), size)
    return y, [ml.positive(1), 9.0, ml.positive(1)]


EXTREMES = {
    "gev": (compute_gev_terms, simulate_gev),
    "weibull": (compute_weibull_terms, simulate_weibull),
}


def is_contradicted(compute_terms, y, params, loglik):
    """Return whether 50 digits give another value, or SciPy a higher one from `params`."""
    with mpmath.workdps(50):
        precise = [mpmath.mpf(float(value)) for value in params]
        total = sum(compute_terms(precise, mpmath.mpf(float(row)), Precise) for row in y)
    if not abs(total - loglik) < 1e-6:
        return True

    def compute_loss(p):
        return -np.nan_to_num(compute_terms(p, y, np).sum(), nan=-np.inf)

    # A small simplex cannot jump from a local maximum to the pole that both models have.
    simplex = params * (1 + 1e-6 * np.eye(4, 3, -1))
    options = {"initial_simplex": simplex, "xatol": 1e-8, "fatol": 1e-10}
    result = optimize.minimize(compute_loss, params, method="Nelder-Mead", options=options)
    return -result.fun > loglik + 1e-6


def check_extremes(name, row_count, dataset_count, **options):
    compute_terms, simulate = EXTREMES[name]
    y, start = simulate(np.random.default_rng(row_count), (dataset_count, row_count))
    fits = ml.fit_many(compute_terms, start, y, **options)
    return [
        Outcome(status, status in MAXIMA and is_contradicted(compute_terms, *fit))
        for status, *fit in zip(fits.status, y, np.transpose(fits.params), fits.loglik)
    ]


def report(label, outcomes):
    counts = collections.Counter(str(outcome.status) for outcome in outcomes)
    wrong_count = sum(outcome.is_wrong for outcome in outcomes)
    print(f"{label:22} {wrong_count} wrong of {len(outcomes)}: {dict(counts)}", flush=True)


def run_distributions():
    total = []
    for name, shapes in DISTRIBUTIONS:
        outcomes = [x for count in (30, 300) for x in check_distribution(name, shapes, count, 5)]
        report(name, outcomes)
        total += outcomes
    report("all", total)


def run_extremes():
    for name in EXTREMES:
        for row_count in (15, 30):
            report(f"{name}, {row_count} rows", check_extremes(name, row_count, 1000))


if __name__ == "__main__":
    from harness import run_parts  # The tests import this file without its directory.

    run_parts({"distributions": run_distributions, "extremes": run_extremes})
