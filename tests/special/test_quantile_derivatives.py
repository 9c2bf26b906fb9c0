"""The derivatives of the inverse incomplete gamma and beta functions."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.special
from jax.scipy import special
from scipy import stats
from support import UNOPTIMISED

import mlefit as ml
from mlefit.tracing.incomplete_gamma_beta import replace_incomplete_functions
from mlefit.tracing.jax_compat import jaxpr_as_fun

pytestmark = pytest.mark.skipif(not hasattr(special, "betaincinv"), reason="new in JAX 0.12")
CDFS = {
    "gammaincinv": lambda a, x: mpmath.gammainc(a, 0, x, regularized=True),
    "gammainccinv": lambda a, x: mpmath.gammainc(a, x, mpmath.inf, regularized=True),
    "betaincinv": lambda a, b, x: mpmath.betainc(a, b, 0, x, regularized=True),
}


def replace_functions(function, *arguments):
    jaxpr = replace_incomplete_functions(jax.make_jaxpr(function)(*arguments))
    return lambda *arguments: jaxpr_as_fun(jaxpr)(*arguments)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CDFS)
def test_derivatives_match_high_precision_arithmetic(name):
    points = np.array([[0.4, 0.5, 0.3], [2, 3, 1e-4], [25, 1, 0.99]])
    points = points if name == "betaincinv" else points[:, ::2]
    direction = np.array([1.0, -0.7, 0.01][-points.shape[1] :])

    def compute_expected(point, t):
        *shapes, y = (mpmath.mpf(x) + t * v for x, v in zip(point, direction))
        guess = mpmath.mpf(getattr(scipy.special, name)(*point))
        return mpmath.findroot(lambda x: CDFS[name](*shapes, x) - y, (guess, guess * (1 + 1e-9)))

    with jax.enable_x64(True):
        inverse = replace_functions(getattr(special, name), *points.T)

        def differentiate(t):
            return jax.jvp(lambda t: inverse(*(points + t * direction).T), [t], [1.0])[1]

        actual = jax.jit(lambda t: jax.jvp(differentiate, [t], [1.0]), compiler_options=UNOPTIMISED)
        actual = np.array(actual(0.0)).T
    with mpmath.workdps(50):
        step = mpmath.mpf(10) ** -12
        values = ([compute_expected(point, k * step) for k in (-1, 0, 1)] for point in points)
        expected = [[(c - a) / (2 * step), (a - 2 * b + c) / step**2] for a, b, c in values]
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-9)


@pytest.mark.slow
def test_quantile_regression_under_vmap_matches_scipy():
    """Least squares on quantiles, of which the first is the end of the support."""
    levels = np.linspace(0, 0.9, 10)
    y = stats.gamma.ppf(levels, 3.0) + np.random.default_rng(0).normal(0, 0.1, (2, 10))

    def loglik(shape, y):
        quantiles = jax.vmap(jax.jit(lambda u: special.gammaincinv(shape, u)))(levels)
        return -0.5 * (y - quantiles) ** 2

    def compute_total(shape):
        return -0.5 * ((y - stats.gamma.ppf(levels, shape)) ** 2).sum()

    fit = ml.fit(loglik, ml.positive(1), y)
    a, b, c = (compute_total(fit.params + step) for step in (-1e-3, 0, 1e-3))
    assert (fit.status, fit.path) == ("converged", "fast")
    np.testing.assert_allclose(
        [(c - a) / 2e-3, fit.se**-2], [0, (2 * b - a - c) / 1e-6], 1e-5, 1e-5
    )


def test_inverses_are_recognised_under_transformations():
    u = jnp.full((3, 2), 0.3)
    functions = {
        "betaincinv": jax.vmap(jax.jit(lambda u: special.betaincinv(2.0, 0.5, u))),
        "gammainccinv": lambda u: jax.lax.map(lambda v: special.gammainccinv(2.0, v), u),
        "gammaincinv": lambda u: special.gammaincinv(2.0, u),
    }
    for name, function in functions.items():
        jaxpr = replace_incomplete_functions(jax.make_jaxpr(function)(u))
        assert f"quantile[function={name}]" in str(jaxpr)
