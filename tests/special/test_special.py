"""The vectorisable special functions against mpmath, and against JAX at the edge cases."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.special
from jax import lax

from mlefit.special import elementary, gamma, normal
from mlefit.tracing.gamma_differences import betaln
from mlefit.tracing.program import SUBSTITUTES

RNG = np.random.default_rng(0)
POSITIVE = np.concatenate(
    [10.0 ** RNG.uniform(-100, 100, 150), RNG.uniform(0, 20, 300), 1 + RNG.normal(size=30) * 1e-9]
)
ANY_SIGN = np.concatenate([POSITIVE, RNG.uniform(-40, 0, 200), -(10.0 ** RNG.uniform(-30, 0, 20))])
EDGES = np.array(
    [0.0, -0.0, 1, 2, -1, -2, -7, -0.5, 1e300, 1.7e308, -1e300, 3e-308, np.inf, -np.inf, np.nan]
)


@pytest.fixture(autouse=True)
def _use_high_precision():
    with jax.enable_x64(True), mpmath.workdps(60):
        yield


def trigamma(x):
    return mpmath.psi(1, x) if x > 0 else (mpmath.pi / mpmath.sinpi(x)) ** 2 - mpmath.psi(1, 1 - x)


@pytest.mark.parametrize(
    ("function", "exact", "x", "rtol", "atol"),
    [
        (
            elementary.exp,
            mpmath.exp,
            np.concatenate([RNG.uniform(-708, 709.7, 300), RNG.normal(size=200)]),
            7e-16,
            0,
        ),
        (elementary.log, mpmath.log, POSITIVE, 5e-16, 0),
        (elementary.log1p, mpmath.log1p, np.concatenate([POSITIVE, -RNG.random(200)]), 7e-16, 0),
        (gamma.lgamma, lambda x: mpmath.loggamma(x).real, ANY_SIGN, 2e-15, 1e-14),
        (gamma.digamma, mpmath.digamma, ANY_SIGN, 5e-15, 5e-15),
        (gamma.trigamma, trigamma, ANY_SIGN, 5e-15, 0),
        (elementary.erf, mpmath.erf, ANY_SIGN, 7e-16, 0),
        (
            elementary.erfc,
            mpmath.erfc,
            RNG.uniform([-3, -7], [3, 26.4], (250, 2)).ravel(),
            2e-15,
            0,
        ),
        *(
            (getattr(elementary, name), getattr(mpmath, name), x, 7e-16, 1e-30)
            for name in ("sin", "cos")
            for x in (
                ANY_SIGN,
                ANY_SIGN[np.abs(ANY_SIGN) < 1e6],
                np.pi / 2 * np.arange(0, 6e5, 997),
            )
        ),
    ],
)
def test_agrees_with_mpmath(function, exact, x, rtol, atol):
    expected = [float(exact(mpmath.mpf(value))) for value in x]
    np.testing.assert_allclose(function(x.copy()), expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize("name", [*SUBSTITUTES, "exp", "sin", "cos"])
def test_agrees_with_jax_at_the_edges(name):
    function = SUBSTITUTES.get(name) or getattr(elementary, name)
    actual, expected = function(EDGES.copy()), getattr(lax, name)(EDGES.copy())
    if name == "digamma":  # Before 0.12, JAX ignores the sign of 0 at this pole.
        expected = np.where(EDGES == 0, scipy.special.digamma(EDGES), expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("name", ["ndtr", "log_ndtr"])
def test_normal_distribution_and_its_derivatives_agree_with_mpmath(name):
    x = np.concatenate(
        [np.linspace(-37, 37, 149) + 0.013, [0.0, 1e-9, -38.9, -39.1, -70, -1e4, -1e9]]
    )
    x = x[x > -37] if name == "ndtr" else x
    function = getattr(normal, name)
    actual = [jax.vmap(f)(x) for f in (function, jax.grad(function), jax.grad(jax.grad(function)))]
    expected = []
    for z in map(mpmath.mpf, x):
        density, slope = mpmath.npdf(z), mpmath.npdf(z) / mpmath.ncdf(z)
        log = mpmath.log(mpmath.ncdf(z)) if z < 0 else mpmath.log1p(-mpmath.ncdf(-z))
        is_log = name == "log_ndtr"
        expected.append(
            [log, slope, -slope * (z + slope)]
            if is_log
            else [mpmath.ncdf(z), density, -z * density]
        )
    for row, exact, rtol in zip(actual, np.array(expected, float).T, (4e-15, 4e-15, 5e-12)):
        np.testing.assert_allclose(row, exact, rtol)
    edges = jnp.array([np.inf, -np.inf, np.nan, 1e300, -1e100])
    np.testing.assert_allclose(function(edges), getattr(jax.scipy.special, name)(edges), 1e-15)


def test_trigamma_is_infinite_at_the_poles_and_zero_at_infinity():
    x = np.array([0.0, -1, -7, np.inf, np.nan])
    np.testing.assert_array_equal(gamma.trigamma(x), [np.inf, np.inf, np.inf, 0, np.nan])


def test_power_agrees_with_jax():
    bases = np.array([0.0, 1, -1, 0.3, 2.5, -2.5, 1e200, np.inf, -np.inf, np.nan])
    exponents = np.array([0.0, 1, 2, 3, -1, -2, 0.5, -0.7, 40.3, np.inf, -np.inf, np.nan])
    base, exponent = (grid.ravel() for grid in np.meshgrid(bases, exponents))
    actual = elementary.power(base, elementary.log(jnp.abs(base)), exponent)
    np.testing.assert_allclose(actual, lax.pow(base, exponent), rtol=2e-13)


def test_betaln_agrees_with_mpmath_also_where_its_terms_cancel():
    a, b = 10.0 ** RNG.uniform(-3, 3, 200), 10.0 ** RNG.uniform(-3, 15, 200)
    expected = [float(mpmath.log(mpmath.beta(*pair))) for pair in zip(a, b)]
    np.testing.assert_allclose(betaln(a, b), expected, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("name", ["lgamma", "digamma", "trigamma"])
def test_value_at_a_positive_number_is_independent_of_the_other_elements(name):
    function = getattr(gamma, name)
    with_edge_cases = function(np.concatenate([POSITIVE, EDGES]))[: len(POSITIVE)]
    np.testing.assert_allclose(function(POSITIVE.copy()), with_edge_cases, 1e-15, 1e-15)


@pytest.mark.parametrize(
    "last", [0.0, 2047.0, 2048.0, 2.5, -3.0, -0.5, 2.0**32 + 3, np.inf, np.nan]
)
def test_log_factorials_inside_and_outside_the_table(last):
    x = np.array([1.0, 2.0, 3.0, 40.0, 1999.0, last])
    np.testing.assert_allclose(gamma.look_up_lgamma(x), lax.lgamma(x), 1e-14, 1e-15)


@pytest.mark.parametrize("b", [1e-120, 3.0, -7e110, 1e150])
def test_divide_is_exact_and_its_second_derivative_stays_in_range(b):
    a, b = jnp.array(1.7 * b), jnp.array(b)
    assert elementary.divide(a, b) == a / b
    second = jax.jacfwd(jax.jacfwd(elementary.divide, 1), 1)(a, b)
    np.testing.assert_allclose(second, 3.4 / b / b, rtol=1e-14)
