"""The functions of `ml.stats`, against SciPy and mpmath."""

import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import owens_t
from support import UNOPTIMISED, flatten_leaves

import mlefit as ml
from mlefit.backends.codegen.arithmetic import LIBRARY_FUNCTIONS
from mlefit.ir.kernel import find_kernel

slow = pytest.mark.slow
X = np.array([-np.inf, -30, -3.1, -0.4, 0.2, 0.31, 0.9, 2.7, 11, 45, np.inf, np.nan])
Q = np.array([-0.1, 0, 1e-12, 0.01, 0.3, 0.9, 0.9999, 1, 1.1, np.nan])
SHAPES = {
    "genextreme": [[-1.5, -0.2, -1e-9, 0, 0.03, 0.4, 1, 2]],
    "genpareto": [[-1.5, -1, -0.2, 0, 1e-9, 0.03, 2]],
    "crystalball": [[0.3, 1.5, 4, -1, 1], [1.2, 3, 20, 2, 1]],
    "rice": [[0, 1e-3, 0.7, 4, 9, -1]],
}
FUNCTIONS = [
    pytest.param(name, method, marks=() if method == "logpdf" else slow)
    for name in SHAPES
    for method in getattr(ml.stats, name).__all__
]


@pytest.mark.parametrize(("name", "method"), FUNCTIONS)
def test_values_match_scipy_in_float64(name, method):
    x, shapes = (Q if method == "ppf" else X)[:, None], np.array(SHAPES[name], float)
    keywords = {"loc": 0.3, "scale": np.array([1.3, -1])[:, None, None]}
    actual = getattr(getattr(ml.stats, name), method)(x, *shapes, **keywords)
    with np.errstate(all="ignore"):
        expected = getattr(getattr(stats, name), method)(x, *shapes, **keywords)
    if method == "pdf" or method == "logpdf":  # SciPy has NaN for some at infinity.
        expected[0, [0, -2]] = np.where(np.isnan(expected[0, 5]), np.nan, -np.inf)
        expected[0, [0, -2]] = np.exp(expected[0, [0, -2]]) if method == "pdf" else expected[0, 0]
    assert (type(actual), actual.dtype) == (np.ndarray, np.float64)
    # Where SciPy takes the logarithm of a probability that underflows, ours is finite.
    is_underflow = (expected == -np.inf) & (actual < -500)
    np.testing.assert_allclose(np.where(is_underflow, -np.inf, actual), expected, 2e-10, 1e-15)


def test_arguments_may_be_series_lists_and_arrays_that_jax_has_rounded():
    x = np.array([0.1, 0.7])
    jnp.asarray(x), jnp.exp(x)
    for argument in x, list(x), pd.Series(x):
        np.testing.assert_allclose(ml.stats.genpareto.logsf(argument, 0), -x, rtol=1e-15)


def log_gev(x, c):
    t = -mpmath.log1p(-c * x) / c if c else x
    return (c - 1) * t - mpmath.exp(-t)


def log_pareto(x, c):
    return -(1 + c) * (mpmath.log1p(c * x) / c if c else x)


def log_rice(x, b):
    return mpmath.log(x * mpmath.besseli(0, x * b)) - (x**2 + b**2) / 2


def log_nbinom(k, mean, dispersion):
    value = mpmath.fsum(mpmath.log1p(j * dispersion) for j in range(k))
    value += k * mpmath.log(mean / (1 + dispersion * mean)) - mpmath.loggamma(k + 1)
    return value - (mpmath.log1p(dispersion * mean) / dispersion if dispersion else mean)


def log_crystal_ball(x, beta, m):
    tail = m / beta / (m - 1) * mpmath.exp(-(beta**2) / 2)
    total = tail + mpmath.sqrt(2 * mpmath.pi) * mpmath.ncdf(beta)
    exponent = x**2 / 2 if x > -beta else beta**2 / 2 + m * mpmath.log1p(-beta * (x + beta) / m)
    return -exponent - mpmath.log(total)


NEAR_ZERO = [0, 1e-200, 1e-9, -1e-5, 0.049, 0.051, -0.3]
DERIVATIVE_CASES = {
    "genextreme": (ml.stats.genextreme.logpdf, log_gev, [(2, c) for c in NEAR_ZERO]),
    "genpareto": (ml.stats.genpareto.logpdf, log_pareto, [(2, c) for c in NEAR_ZERO]),
    "quantile": (
        ml.stats.genpareto.ppf,
        lambda q, c: mpmath.expm1(-c * mpmath.log1p(-q)) / c if c else -mpmath.log1p(-q),
        [(0.865, c) for c in NEAR_ZERO],
    ),
    "rice": (ml.stats.rice.logpdf, log_rice, [(3, b) for b in (0, 1e-8, 1, 3.99, 4.01, 9, 300)]),
    "crystalball": (
        ml.stats.crystalball.logpdf,
        log_crystal_ball,
        list(itertools.product([-5, 0.5], [1.5], [1.1, 4, 1e9])),
    ),
    "nbinom2": (
        lambda mean, dispersion: ml.stats.nbinom2.logpmf(17, mean, dispersion),
        lambda mean, dispersion: log_nbinom(17, mean, dispersion),
        [(12, dispersion) for dispersion in (0, 1e-200, 1e-9, 0.006, 0.01, 0.5, 40)],
    ),
}


@slow
@pytest.mark.parametrize("name", DERIVATIVE_CASES)
def test_derivatives_are_exact_through_the_limiting_case(name):
    function, reference, points = DERIVATIVE_CASES[name]

    def differentiate(x):
        compute = lambda x: function(*x)  # noqa: E731
        return jnp.r_[compute(x), jax.grad(compute)(x), jax.hessian(compute)(x).ravel()]

    with jax.enable_x64(True):
        compiled = jax.jit(jax.vmap(differentiate), compiler_options=UNOPTIMISED)
        actual = np.array(compiled(np.array(points, float)))
    units = np.eye(len(points[0]), dtype=int)
    orders = [0 * units[0], *units, *(a + b for a in units for b in units)]
    with mpmath.workdps(40):
        expected = [[mpmath.diff(reference, x, n.tolist()) for n in orders] for x in points]
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-10, atol=1e-12)


def test_negative_binomial_matches_scipy():
    k, mean = np.array([-1, 0, 1, 2.5, 9, 4000])[:, None, None], np.array([0, 0.1, 3e3])[:, None]
    size = np.array([1e-6, 0.3, 8, 500])
    expected = stats.nbinom.logpmf(k, size, size / (size + mean))
    np.testing.assert_allclose(ml.stats.nbinom2.logpmf(k, mean, 1 / size), expected, 1e-7, 1e-13)
    np.testing.assert_allclose(ml.stats.nbinom2.pmf(k, mean, 0), stats.poisson.pmf(k, mean), 1e-10)
    assert np.isnan(ml.stats.nbinom2.logpmf(1, [-1, 1, np.nan], [1, -1e-3, 1])).all()


def integrate_bivariate_normal(x, y, rho):
    """Integrate the density of the smaller variable, times the other's conditional probability."""
    (x, y), rho = sorted((x, y)), mpmath.mpf(rho)
    sd, scale = mpmath.sqrt(1 - rho**2), mpmath.mpf(1)

    def compute_integrand(u):
        return mpmath.npdf(u) * mpmath.ncdf((y - rho * u) / sd) / scale

    steps = [0, *(sign * 4.0**k for k in range(-6, 3) for sign in (-1, 1))]
    limits = sorted({min(centre + step, x) for centre in (x, y / rho) for step in steps})
    scale = max(map(compute_integrand, limits))  # since the quadrature's tolerance is absolute
    return float(scale * mpmath.quad(compute_integrand, limits, method="gauss-legendre"))


@slow
def test_bivariate_normal_keeps_its_digits_in_the_tails():
    pairs = [(0.3, -1), (2, 2.1), (-1, 1.001), (-4, -3), (-8, 5), (-12, -11)]
    points = [(*pair, rho) for pair in pairs for rho in (-0.999, -0.6, 0.2, 0.95, 0.9999)]
    expected = [integrate_bivariate_normal(*point) for point in points]
    actual = ml.stats.bivariate_normal.cdf(*np.transpose(points))
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-300)


def test_bivariate_normal_matches_closed_forms():
    cdf, rho = ml.stats.bivariate_normal.cdf, np.array([-1, -0.999, -0.5, 0, 0.93, 1])
    np.testing.assert_allclose(cdf(0, 0, rho), 0.25 + np.arcsin(rho) / (2 * np.pi), rtol=1e-12)
    np.testing.assert_allclose(cdf(np.inf, -0.7, rho), stats.norm.cdf(-0.7), rtol=1e-14)
    np.testing.assert_array_equal(cdf(-np.inf, 0.7, rho), 0)
    assert np.isnan(cdf(0, 0, 1.001 * np.array([-1, 1, np.nan, 2, 3, 4]))).all()


def test_call_in_float32_does_not_round_later_calls():
    cdf, expected = ml.stats.bivariate_normal.cdf, 0.25 + np.arcsin(0.5) / (2 * np.pi)
    np.testing.assert_allclose(jax.jit(cdf)(0.0, 0.0, 0.5), expected, rtol=1e-6)
    np.testing.assert_allclose(cdf(0, 0, 0.5), expected, rtol=1e-14)


def make_location_scale_case(name, shapes, start, method="logpdf"):
    y = getattr(stats, name).rvs(*shapes, 0, 2, size=400, random_state=1)
    return (
        lambda p, y: getattr(getattr(ml.stats, name), method)(y, *p[1:], scale=p[0]),
        lambda p, y: getattr(getattr(stats, name), method)(y, *p[1:], scale=p[0]),
        [ml.positive(1.5), *start],
        y,
    )


def compute_probit_terms(cdf, log, p, d):
    return log(cdf(d[0] * p[0], d[1] * p[1], d[0] * d[1] * p[2]))


def compute_scipy_cdf(x, y, rho):
    """Use Owen's T function, for `x` and `y` that are not 0."""
    sd = np.sqrt(1 - rho**2)
    parts = (stats.norm.cdf(a) / 2 - owens_t(a, (b / a - rho) / sd) for a, b in ((x, y), (y, x)))
    return sum(parts) - (x * y < 0) / 2


PAIRS = np.random.default_rng(0).multivariate_normal([0.3, -0.5], [[1, 0.6], [0.6, 1]], 400)
FIT_CASES = {
    "genextreme": make_location_scale_case("genextreme", [0.0], [0.0]),
    "genpareto": make_location_scale_case("genpareto", [-0.1], [0.0]),
    "crystalball": make_location_scale_case(
        "crystalball", [1, 3], [ml.positive(1.5), ml.bounded(2, lower=1)]
    ),
    "rice": make_location_scale_case("rice", [3], [ml.positive(1)]),
    "nbinom2": (
        lambda p, y: ml.stats.nbinom2.logpmf(y, *p),
        lambda p, y: stats.nbinom.logpmf(y, 1 / p[1], 1 / (1 + p[0] * p[1])),
        [ml.positive(1), ml.positive(1)],
        stats.nbinom.rvs(4, 0.3, size=400, random_state=1),
    ),
    "bivariate_normal": (
        lambda p, d: compute_probit_terms(ml.stats.bivariate_normal.cdf, jnp.log, p, d),
        lambda p, d: compute_probit_terms(compute_scipy_cdf, np.log, p, d),
        [0.0, 0.0, ml.bounded(0, -1, 1)],
        tuple(np.sign(PAIRS.T)),
    ),
}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *(
            pytest.param(name, "auto", marks=() if name == "genextreme" else slow)
            for name in FIT_CASES
        ),
        *(pytest.param(name, "xla", marks=slow) for name in ("genextreme", "bivariate_normal")),
    ],
)
def test_fit_is_scipys_maximum_in_generated_code(name, backend):
    loglik, reference, start, data = FIT_CASES[name]
    fit = ml.fit(loglik, start, data, backend=backend)
    assert (fit.status, fit.path) == ("converged", "fast")
    assert fit.backend == ("llvm" if backend == "auto" else backend)
    with jax.enable_x64(True):
        nodes = find_kernel(fit._state.problem.batches[0].model.program).nodes
    assert LIBRARY_FUNCTIONS.isdisjoint(node.opcode.name.lower() for node in nodes)
    # A step of t standard errors along any column of the covariance's root loses t**2 / 2.
    x, steps = flatten_leaves(fit.params), 1e-3 * np.linalg.cholesky(fit.cov).T
    np.testing.assert_allclose(reference(x, data).sum(), fit.loglik, rtol=1e-12)
    decreases = [fit.loglik - reference(x + step, data).sum() for step in (*steps, *-steps)]
    np.testing.assert_allclose(decreases, 0.5e-6, rtol=5e-3)


@slow
def test_negative_binomial_reaches_the_poisson_on_its_bound():
    loglik, _, start, _ = FIT_CASES["nbinom2"]
    with pytest.warns(ml.FitWarning, match="boundary"):
        fit = ml.fit(loglik, start, counts := np.array([3, 4, 5, 4, 6, 2]))
    np.testing.assert_allclose([*fit.params, fit.se[0]], [4, 0, (4 / 6) ** 0.5], rtol=1e-6)
    np.testing.assert_allclose(fit.loglik, stats.poisson.logpmf(counts, 4).sum(), rtol=1e-10)
