"""The Newton and Optax solvers through `ml.fit`, on a normal sample."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats
from support import NORMAL_START, assert_same_fit, ignore_fit_warnings, normal_loglik

import mlefit as ml

Y = np.random.default_rng(0).normal(3, 2, (5, 30))


def assert_normal_closed_form(fit, y):
    sd = y.std(axis=-1)
    assert np.all(fit.converged)
    np.testing.assert_allclose(
        [fit.params["mu"], fit.params["sigma"]], [y.mean(axis=-1), sd], rtol=1e-10
    )
    np.testing.assert_allclose(
        [fit.se["mu"], fit.se["sigma"]], [sd / 30**0.5, sd / 60**0.5], rtol=1e-6
    )


@pytest.mark.parametrize("unit", [1e-30, 1e-8, 1, 1e8, 1e30])
def test_data_in_any_units_from_the_same_start(unit):
    assert_normal_closed_form(ml.fit(normal_loglik, NORMAL_START, Y[0] * unit), Y[0] * unit)


def test_the_steps_do_not_depend_on_units():
    fits = [
        ml.fit(normal_loglik, {"mu": unit, "sigma": ml.positive(unit)}, Y[0] * unit)
        for unit in (2.0**-30, 1, 2.0**30)
    ]
    assert len({fit.steps for fit in fits}) == 1


@pytest.mark.parametrize(
    "solver", [optax.adam(0.1), optax.lbfgs(), optax.sgd(1e9)], ids=["adam", "lbfgs", "diverges"]
)
def test_optax_solvers_give_the_same_fit(solver):
    fit = ml.fit(normal_loglik, NORMAL_START, Y[0], solver=solver)
    assert_normal_closed_form(fit, Y[0])
    assert fit.steps > fit.newton_steps
    assert_normal_closed_form(ml.fit_many(normal_loglik, NORMAL_START, Y, solver=solver), Y)


def test_newton_takes_few_steps_after_optax_has_converged():
    assert ml.fit(normal_loglik, NORMAL_START, Y[0], solver=optax.lbfgs()).newton_steps <= 2
    assert (
        ml.fit(normal_loglik, NORMAL_START, Y[0], solver=optax.adam(0.1), max_steps=3).newton_steps
        > 2
    )


def test_reaching_max_steps_is_not_convergence():
    with pytest.warns(ml.FitWarning, match="larger max_steps"):
        fit = ml.fit(normal_loglik, NORMAL_START, Y[0], max_steps=2)
    assert (fit.status, fit.steps) == ("not_converged", 2)
    assert np.isnan(fit.cov).all()


def while_loop_loglik(p, y):
    _, mu = jax.lax.while_loop(
        lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] + p["mu"] / 4), (0, 0.0)
    )
    return stats.norm.logpdf(y, mu, p["sigma"])


def custom_vjp_loglik(p, y):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * x * g,))
    return -square((y - p["mu"]) / p["sigma"]) / 2 - jnp.log(p["sigma"] * np.sqrt(2 * np.pi))


@pytest.mark.parametrize("loglik", [while_loop_loglik, custom_vjp_loglik])
@pytest.mark.parametrize("solver", ["newton", optax.adam(0.1)])
def test_functions_that_allow_only_one_autodiff_mode(loglik, solver):
    assert_same_fit(
        ml.fit(loglik, NORMAL_START, Y[0], solver=solver), ml.fit(normal_loglik, NORMAL_START, Y[0])
    )


def test_float64_mode_does_not_leak_into_global_state():
    script = """
import warnings, jax, numpy as np, optax
y = np.array([1e9 + 0.25, 1e9 + 0.75])
fn = jax.jit(lambda x: x * y)
def get_state():
    return dict(jax.config.values), np.geterr(), np.random.get_state()[1].sum(), float(fn(1.0)[0])
before = get_state()
import mlefit as ml
fit = ml.fit(lambda mu, y: -(y - mu) ** 2, 0, y)
assert fit.params == 1e9 + 0.5 and fit.params.dtype == np.float64
x = np.array([1.0, 3.0])
assert ml.fit(lambda mu: -(x - mu) ** 2, 0).params == 2
assert get_state() == before and jax.jit(lambda a: a * x)(2.0)[1] == 6
"""
    subprocess.run([sys.executable, "-c", script], check=True)


SAM_ASCENT_SOLVER = optax.chain(optax.contrib.normalize(), optax.sgd(0.001))
UNUSUAL_SOLVERS = {
    "rejects keywords": optax.contrib.sam(optax.adam(0.05), SAM_ASCENT_SOLVER),
    "needs the objective": optax.contrib.sophia(0.05),
}


@pytest.mark.parametrize("name", UNUSUAL_SOLVERS)
def test_optax_solver_gets_the_arguments_that_it_takes(name):
    fit = ml.fit(normal_loglik, NORMAL_START, Y[0], solver=UNUSUAL_SOLVERS[name])
    assert_normal_closed_form(fit, Y[0])


def test_optax_solver_that_cannot_step_raises():
    with pytest.raises(ValueError, match="Optax `solver` cannot take a step"):
        ml.fit(normal_loglik, NORMAL_START, Y[0], solver=optax.lookahead(optax.adam(0.05), 5, 0.5))


def test_gradient_accumulation_is_not_convergence():
    solver = optax.MultiSteps(optax.adam(0.05), every_k_schedule=4)
    with ignore_fit_warnings():
        fit = ml.fit(normal_loglik, NORMAL_START, Y[0], solver=solver, cov="none", max_steps=10_000)
    np.testing.assert_allclose(fit.params["mu"], Y[0].mean(), atol=0.02)


def test_fit_under_disable_jit():
    with jax.disable_jit():
        assert_normal_closed_form(ml.fit(normal_loglik, NORMAL_START, Y[0]), Y[0])
