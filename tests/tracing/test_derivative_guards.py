"""A finite value whose derivative is 0 times infinity, against models that avoid the product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats
from support import UNOPTIMISED, assert_same_fit, flatten_leaves

import mlefit as ml
from mlefit.backends.xla import autodiff
from mlefit.tracing.derivative_guards import guard_program
from mlefit.tracing.program import Program

slow = pytest.mark.slow
INTERVALS = {
    "lower": np.array([0.0, 0, 1, 2, 2, 3, 5, 8, 6]),
    "upper": np.array([1.0, 2, 2, 3, 4, 6, 7, np.inf, np.inf]),
}
START = {"shape": ml.positive(1), "scale": ml.positive(2)}
CDFS = {
    "lognormal": lambda p, t: stats.norm.cdf(jnp.log(t), jnp.log(p["scale"]), p["shape"]),
    "weibull": lambda p, t: -jnp.expm1(-((t / p["scale"]) ** p["shape"])),
    "log-logistic": lambda p, t: 1 / (1 + (t / p["scale"]) ** -p["shape"]),
    "log-cauchy": lambda p, t: jnp.arctan(jnp.log(t / p["scale"]) * p["shape"]) / np.pi + 0.5,
    "gamma": lambda p, t: special.gammainc(p["shape"], t / p["scale"]),
}


def make_interval_loglik(cdf):
    return lambda p, d: jnp.log(cdf(p, d["upper"]) - cdf(p, d["lower"]))


def make_masked_loglik(cdf):
    def compute_cdf(p, t):
        is_limit = (t == 0) | (t == np.inf)
        return jnp.where(is_limit, t > 0, cdf(p, jnp.where(is_limit, 1.0, t)))

    return make_interval_loglik(compute_cdf)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("lognormal", "llvm"),
        pytest.param("lognormal", "xla", marks=slow),
        pytest.param("weibull", "llvm", marks=slow),
        pytest.param("log-logistic", "llvm", marks=slow),
        pytest.param("log-cauchy", "llvm", marks=slow),
        pytest.param("gamma", "xla", marks=slow),
    ],
)
def test_interval_censoring_at_zero_and_infinity(family, backend):
    fit, expected = (
        ml.fit(make(CDFS[family]), START, INTERVALS, backend=backend, cov="sandwich")
        for make in (make_interval_loglik, make_masked_loglik)
    )
    assert (fit.status, fit.path, fit.hessian_method) == ("converged", "fast", "symbolic")
    assert_same_fit(fit, expected)


@slow
def test_guards_reach_batches_bad_starts_profiles_and_files(tmp_path):
    loglik, masked = (f(CDFS["lognormal"]) for f in (make_interval_loglik, make_masked_loglik))
    expected = ml.fit(masked, START, INTERVALS)
    regular = {name: np.clip(limits, 0.5, 20) for name, limits in INTERVALS.items()}
    fits = ml.fit_many(loglik, START, [regular, INTERVALS, {k: v[1:] for k, v in regular.items()}])
    assert fits.converged.all()
    assert_same_fit(fits[1], expected)
    fit = ml.fit(loglik, START | {"shape": ml.positive(0.1)}, INTERVALS)
    assert_same_fit(fit, expected)
    fit.save(tmp_path / "fit")
    loaded = ml.load(tmp_path / "fit", loglik=loglik, data=INTERVALS)
    np.testing.assert_allclose(
        flatten_leaves(loaded.confint()), flatten_leaves(expected.confint()), rtol=1e-5
    )
    estimate = ml.fit(loglik, START, INTERVALS, cov="none").params["shape"]
    np.testing.assert_allclose(estimate, expected.params["shape"], rtol=1e-4)


@slow
@pytest.mark.parametrize("is_forward", [True, False])
def test_custom_rule_that_multiplies_zero_by_infinity(is_forward):
    loglik = make_interval_loglik(CDFS["lognormal"])
    if is_forward:
        (wrapped := jax.custom_jvp(loglik)).defjvp(lambda x, dx: jax.jvp(loglik, x, dx))
    else:
        (wrapped := jax.custom_vjp(loglik)).defvjp(
            lambda *x: (loglik(*x), x), lambda x, cotangent: jax.vjp(loglik, *x)[1](cotangent)
        )
    expected = ml.fit(make_masked_loglik(CDFS["lognormal"]), START, INTERVALS)
    assert_same_fit(ml.fit(wrapped, START, INTERVALS), expected)


def test_sandwich_with_zero_exposure_inside_scan():
    exposure = np.r_[0.0, np.linspace(1, 2, 49)]
    counts = np.random.default_rng(0).poisson(3 * exposure).astype(float)

    def loglik(rate, data):
        def compute_term(carry, row):
            return carry, special.xlogy(row[0], rate * row[1]) - rate * row[1]

        return lax.scan(compute_term, 0.0, data)[1]

    fit = ml.fit(loglik, ml.positive(1), (counts, exposure), cov="sandwich")
    residuals = counts - counts.sum() / exposure.sum() * exposure
    np.testing.assert_allclose(fit.se, np.linalg.norm(residuals) / exposure.sum(), rtol=1e-6)


@slow
def test_matern_process_with_distances_that_cancel():
    rng = np.random.default_rng(16)
    points = np.tile(rng.uniform(0, 5, (20, 2)), (2, 1))
    y = np.sin(points).sum(axis=1) + rng.normal(0, 0.3, 40)

    def make_loglik(root):
        def loglik(p):
            scaled = points / p["length"]
            distance = root(((scaled[:, None] - scaled) ** 2).sum(axis=-1))
            cov = (1 + distance) * jnp.exp(-distance) + p["noise"] * jnp.eye(len(y))
            return stats.multivariate_normal.logpdf(y, jnp.zeros(len(y)), cov)

        return loglik

    start = {"length": ml.positive(np.ones(2)), "noise": ml.positive(1)}
    fit = ml.fit(make_loglik(jnp.sqrt), start)
    assert_same_fit(fit, ml.fit(make_loglik(lambda x: jnp.sqrt(x + 1e-30)), start))


@jax.custom_jvp
def root_with_jvp(x):
    return jnp.sqrt(x)


root_with_jvp.defjvps(lambda dx, root, x: dx / (2 * root))


def compute_root(x, w):
    return jnp.sqrt(x[0] * x[1] * w)


def run_while(x, w):
    def advance(state):
        return state[0] + 1, state[1] + compute_root(x, w[state[0]])

    return lax.while_loop(lambda state: state[0] < len(w), advance, (0, 0.0))[1]


def differentiate_guarded(function, x, method=autodiff.forward_over_forward):
    weights = np.array([0.0, 1.0])
    with jax.enable_x64(True):
        program = guard_program(Program(jax.make_jaxpr(function)(np.array(x), weights)))
        inputs = [weights] * len(program.inputs)
        compute = jax.jit(
            lambda x, inputs: method(autodiff.bind_total(program, inputs), x),
            compiler_options=UNOPTIMISED,
        )
        return jax.tree.map(np.asarray, compute(np.array(x), inputs))


# Each is sqrt(x[0] * x[1]), plus a term of weight 0 that has a NaN derivative in JAX.
ROOTS = {
    "jit": jax.jit(compute_root),
    "checkpoint": jax.checkpoint(compute_root),
    "custom_jvp": lambda x, w: root_with_jvp(x[0] * x[1] * w),
    "power": lambda x, w: (x[0] * x[1] * w) ** (0.5 * x[0] / x[0]),
    "log": lambda x, w: jnp.exp(0.5 * jnp.log(x[0] * w) + 0.5 * jnp.log(x[1])),
    "clip": lambda x, w: jnp.sqrt(jnp.maximum(x[0] * x[1] * (2 * w - 1), 0.0)),
    "carry": lambda x, w: lax.scan(lambda c, v: (c + v * x[0] * x[1], jnp.sqrt(c)), 0.0, w[::-1])[
        1
    ],
    "cond": lambda x, w: lax.map(
        lambda v: lax.cond(x[0] > 0, compute_root, lambda x, v: v, x, v), w
    ),
    "while": run_while,
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in ("jit", "carry") else slow) for x in ROOTS]
)
def test_constant_zero_has_no_derivative_at_any_depth(name):
    is_reverse = name in ("custom_jvp", "log", "carry", "cond")
    method = autodiff.forward_over_reverse if is_reverse else autodiff.forward_over_forward
    value, gradient, hessian = differentiate_guarded(ROOTS[name], [4.0, 1.0], method)
    np.testing.assert_allclose([value, *gradient], [2, 1 / 4, 1])
    np.testing.assert_allclose(hessian, [[-1 / 32, 1 / 8], [1 / 8, -1 / 2]])


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (compute_root, [0.0, 1.0]),
        (lambda x, w: jnp.sqrt(jnp.maximum(-x[0], 0.0)), [0.0, 1.0]),
        (lambda x, w: jnp.sqrt(1 - x[1]), [0.0, 1.0]),
        (lambda x, w: jnp.sqrt(1 - jnp.exp(-x[0])), [1e-300, 1.0]),
        (lambda x, w: jnp.linalg.norm(x), [0.0, 0.0]),
        (lambda x, w: root_with_jvp(x[0] * w), [0.0, 1.0]),
    ],
)
def test_infinite_derivative_is_not_replaced_by_zero(function, x):
    value, gradient, _ = differentiate_guarded(function, x)
    assert value == 0
    assert not np.isfinite(gradient).all()


@slow
def test_derived_survival_curve_has_no_variance_at_time_zero():
    fit = ml.fit(make_masked_loglik(CDFS["lognormal"]), START, INTERVALS)
    curve = fit.derive(lambda p: CDFS["lognormal"](p, np.array([0.0, 2.0])))
    np.testing.assert_allclose(curve.se, [0, fit.derive(lambda p: CDFS["lognormal"](p, 2.0)).se])
