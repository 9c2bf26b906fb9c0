"""Each Hessian method, on a Poisson rate whose estimate and standard error are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import count_compilations

import mlefit as ml

Y = np.array([3.0, 5, 4, 8])


def exp_with_while_loop(x):
    def add_term(state):
        return state[0] + 1, state[1] * x / state[0], state[2] + state[1] * x / state[0]

    return lax.while_loop(
        lambda s: (s[0] < 5) | (jnp.abs(s[1]) > 1e-17), add_term, (1.0, 1.0, 1.0)
    )[2]


@jax.custom_vjp
def exp_with_custom_vjp(x):
    return jnp.exp(x)


exp_with_custom_vjp.defvjp(lambda x: (exp_with_custom_vjp(x),) * 2, lambda y, dy: (dy * y,))


@jax.custom_jvp
def exp_with_stopped_jvp(x):
    return jnp.exp(x)


exp_with_stopped_jvp.defjvps(lambda dx, y, x: dx * (y + lax.stop_gradient(y)) / 2)


@jax.custom_vjp
def exp_with_stopped_vjp(x):
    return jnp.exp(x)


exp_with_stopped_vjp.defvjp(lambda x: (jnp.exp(x),) * 2, lambda y, dy: (dy * lax.stop_gradient(y),))


@jax.custom_jvp
def exp_with_custom_jvp(x):
    return jnp.exp(x)


exp_with_custom_jvp.defjvps(lambda dx, y, x: dx * y)


def exp_on_host(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="sequential")


exp_with_callback = jax.custom_jvp(exp_on_host)
exp_with_callback.defjvps(lambda dx, y, x: dx * exp_on_host(x))


def make_poisson_loglik(exp, unit=1.0):
    return lambda b, y: y * b / unit - exp(b / unit)


@pytest.mark.parametrize(
    ("exp", "method"),
    [
        (exp_with_custom_jvp, "symbolic"),
        (exp_with_while_loop, "forward over forward"),
        (exp_with_custom_vjp, "reverse over reverse"),
        pytest.param(exp_with_stopped_jvp, "differences", marks=pytest.mark.expects_mismatch),
        pytest.param(exp_with_stopped_vjp, "differences", marks=pytest.mark.expects_mismatch),
        (exp_with_callback, "differences"),
    ],
)
def test_standard_errors_are_correct_with_every_method(exp, method):
    fit = ml.fit(make_poisson_loglik(exp), 0, Y)
    assert (fit.status, fit.hessian_method) == ("converged", method)
    assert (fit.params, fit.se) == pytest.approx((np.log(5), 20**-0.5), rel=1e-6)
    assert fit.with_cov("sandwich").se == pytest.approx(14**0.5 / 20, rel=1e-6)


def test_a_while_loop_in_each_row():
    x = np.array([0.0, 0, 1, 1])
    fit = ml.fit(lambda b, y: y * b * x - jax.vmap(exp_with_while_loop)(b * x), 0, Y)
    assert fit.hessian_method == "forward over forward"
    assert (fit.params, fit.se) == pytest.approx((np.log(6), 12**-0.5))


@pytest.mark.expects_mismatch
@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_differences_do_not_depend_on_units(unit):
    fits = ml.fit_many(make_poisson_loglik(exp_with_stopped_jvp, unit), 0, np.array([Y, 2 * Y]))
    np.testing.assert_allclose(fits.se / unit, [20**-0.5, 40**-0.5], rtol=1e-6)
    expected = ml.fit(make_poisson_loglik(jnp.exp), 0, Y).confint(method="profile")
    np.testing.assert_allclose(np.array(fits[0].confint(method="profile")) / unit, expected, 1e-5)


@pytest.mark.expects_mismatch
def test_a_custom_vjp_is_compiled_once_and_a_changed_one_again():
    def make_exp(factor):
        exp = jax.custom_vjp(jnp.exp)
        exp.defvjp(lambda x: (exp(x),) * 2, lambda y, dy: (factor * dy * y,))
        return exp

    ml.fit(make_poisson_loglik(make_exp(1.0)), 0, Y)
    before = count_compilations()
    ml.fit(make_poisson_loglik(make_exp(1.0)), 0, Y)
    assert count_compilations() == before
    changed = ml.fit(make_poisson_loglik(make_exp(1.001)), 0, Y)
    assert changed.params == pytest.approx(np.log(5 / 1.001))
