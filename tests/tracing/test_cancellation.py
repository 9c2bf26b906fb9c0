"""Expressions that cancel near a limit, against mpmath: the value, the gradient and the Hessian."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.scipy import special, stats

import mlefit as ml
from mlefit.backends.xla import autodiff
from mlefit.backends.xla.kernel_evaluation import bind_kernel
from mlefit.jax_settings import use_jax_settings
from mlefit.tracing.gamma_differences import subtract_lgammas
from mlefit.tracing.trace import trace_program

Y = np.array([0.0, 1, 3, 9, 14])
JAX = SimpleNamespace(
    exp=jnp.exp, log=jnp.log, log1p=jnp.log1p, lgamma=special.gammaln, betaln=special.betaln
)
MPMATH = SimpleNamespace(
    exp=mpmath.exp,
    log=mpmath.log,
    log1p=mpmath.log1p,
    lgamma=mpmath.loggamma,
    betaln=lambda a, b: mpmath.loggamma(a) + mpmath.loggamma(b) - mpmath.loggamma(a + b),
)


def compute_fractions(xp, r, mean, y):
    fraction = r / (r + mean)
    return -xp.lgamma(r) + r * xp.log(fraction) + y * xp.log(1 - fraction) + xp.lgamma(r + y)


def compute_separate_logarithms(xp, r, mean, y):
    logs = r * xp.log(r) + y * xp.log(mean) - (y + r) * xp.log(mean + r)
    return (y + 1) * (xp.lgamma(y + r) + logs - xp.lgamma(r))


def compute_dispersion_form(xp, r, mean, y):
    alpha = 1 / r
    ratio = xp.lgamma(y + 1 / alpha) - xp.lgamma(1 / alpha)
    return ratio + y * xp.log(alpha * mean) - (y + 1 / alpha) * xp.log(1 + alpha * mean)


def compute_variance_form(xp, r, mean, y):
    variance = mean + mean**2 / r
    size, p = mean**2 / (variance - mean), mean / variance
    return -xp.betaln(size, y + 1) - xp.log(size + y) + size * xp.log(p) + y * xp.log1p(-p)


def compute_student(xp, df, mean, y):
    constant = xp.lgamma((df + 1) / 2) - xp.log(df) / 2 - xp.lgamma(0.5 * df)
    return constant - (df + 1) / 2 * xp.log(1 + (y - mean) ** 2 / df)


def compute_beta_binomial(xp, precision, odds, y):
    a, b = precision * odds / (1 + odds), precision / (1 + odds)
    return xp.betaln(y + a, 20 - y + b) - xp.betaln(b, a)


def compute_beta_prime(xp, b, a, y):
    constant = xp.lgamma(a + b) - xp.lgamma(a) - xp.lgamma(b)
    return constant - a * xp.log(b) - (a + b) * xp.log1p(y / b)


FORMS = [
    compute_fractions, compute_separate_logarithms, compute_dispersion_form, compute_variance_form,
    compute_student, compute_beta_binomial, compute_beta_prime,
]  # fmt: skip


def differentiate_exactly(form, x):
    def compute_total(*point):
        return sum(form(MPMATH, *map(mpmath.exp, point), mpmath.mpf(y)) for y in Y)

    with mpmath.workdps(60):
        orders = (0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2)
        return [float(mpmath.diff(compute_total, list(x), order)) for order in orders]


@pytest.mark.parametrize("method", ["kernel", "autodiff"])
@pytest.mark.parametrize(
    "form", [FORMS[0], *(pytest.param(form, marks=pytest.mark.slow) for form in FORMS[1:])]
)
def test_derivatives_are_accurate_at_any_distance_from_the_limit(form, method):
    def compute_terms(x, y):
        return [form(JAX, jnp.exp(x[0]), jnp.exp(x[1]), y)]

    def differentiate(x, y):
        if method == "kernel":
            return bind_kernel(program, [y])(x)
        return autodiff.forward_over_reverse(autodiff.bind_total(program, [y]), x)

    with use_jax_settings():
        program, _ = trace_program(compute_terms, [np.zeros(2), Y], (False, False), None)
        compiled = jax.jit(differentiate, compiler_options={"xla_backend_optimization_level": 0})
        for log_size in (-5.0, 1.5, 14.0, 45.0):
            x = np.array([log_size, 1.2])
            actual = np.concatenate([np.ravel(part) for part in compiled(x, Y)])
            np.testing.assert_allclose(actual, differentiate_exactly(form, x), 1e-11, 1e-11)


def test_difference_of_lgammas_holds_for_negative_arguments():
    x, a = np.array([-2.5, 3.25, -0.5, 20.0, 1e-9, 9.0]), np.array([1.0, -5, 30, -19.5, 1e6, 0])
    with use_jax_settings():
        expected = special.gammaln(x + a) - special.gammaln(x)
        np.testing.assert_allclose(subtract_lgammas(x, a), expected, 1e-13, 1e-14)
        gradient = jax.grad(lambda x: subtract_lgammas(x, a).sum())(x)
        expected = special.digamma(x + a) - special.digamma(x)
        np.testing.assert_allclose(gradient, expected, 1e-13, 1e-14)


@pytest.mark.parametrize("backend", ["llvm", "xla"])
def test_enormous_fixed_size_gives_the_poisson_fit(backend):
    def loglik(p, y):
        return stats.nbinom.logpmf(y, p["size"], p["size"] / (p["size"] + p["mean"]))

    start = {"mean": ml.positive(1), "size": ml.bounded(1.5e13, 1e13, 2e13)}
    with pytest.warns(ml.FitWarning):
        fit = ml.fit(loglik, start, Y, backend=backend)
    expected = sum(y * mpmath.log(Y.mean()) - Y.mean() - mpmath.loggamma(y + 1) for y in Y)
    assert fit.loglik == pytest.approx(float(expected), abs=1e-9)
    assert fit.params["mean"] == pytest.approx(Y.mean())
