"""Indices out of range and integer overflow, at every depth."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from support import UNOPTIMISED, ignore_fit_warnings

import mlefit as ml
from mlefit.tracing.runtime_checks import RuntimeChecks
from mlefit.tracing.trace import trace_program

GROUP = np.array([0, 1, 2, 3, 1, 0])  # whose 3 is out of range for three means
Y = np.array([1.0, 4, 7, 9, 6, 3])


def find_violation(function, group=GROUP):
    """Return the index and the row that `function(means, group)` is reported for, or None."""
    with jax.enable_x64(True):
        means = np.array([0.5, 1.5, 2.5])
        program, constants = trace_program(
            lambda *arguments: [function(*arguments)], [means, group], (False,) * 3, None
        )
        inputs = [[*constants, group][k] for k in program.input_indices]
        checks = program.analyse(RuntimeChecks)
        is_violated, (_, index, row) = jax.jit(
            lambda args: (checks.has_violation(args, jnp.array(True)), checks.find_violation(args)),
            compiler_options=UNOPTIMISED,
        )([means, *inputs])
    return (int(index), int(row)) if is_violated else None


def gather_means(means, group):
    return means[group]


def sum_by_while_loop(means, group):
    def add_row(state):
        return state[0] + 1, state[1] + means[group[state[0]]]

    return lax.while_loop(lambda state: state[0] < len(group), add_row, (0, 0.0))[1]


# A function of the means and the groups, and the row that is reported.
OUT_OF_RANGE = {
    "vmap": (jax.vmap(gather_means, (None, 0)), 3),
    "checkpoint": (jax.checkpoint(gather_means), 3),
    "map": (lambda m, g: lax.map(lambda k: m[k], g), 3),
    "fori_loop": (lambda m, g: lax.fori_loop(0, 6, lambda i, s: s + m[g[i]], 0.0), 3),
    "while_loop": (sum_by_while_loop, -1),
    "vmapped_while_loop": (lambda m, g: jax.vmap(sum_by_while_loop, (None, 0))(m, g[None]), 0),
    "cond": (lambda m, g: lax.cond(m[0] > 0, gather_means, lambda m, g: 0.0 * g, m, g), 3),
    "grad": (lambda m, g: jax.grad(lambda z: (z[g] ** 2).sum())(m), 3),
    "nested": (
        jax.jit(jax.checkpoint(lambda m, g: lax.map(lambda k: jax.jit(gather_means)(m, k), g))),
        3,
    ),
    "literal": (lambda m, g: m[3], -1),
    "arange": (lambda m, g: m[jnp.arange(6) // 5 * 3], 5),
    "parameter": (lambda m, g: m[(m[2] + 1).astype(int)], -1),
    "window": (lambda m, g: lax.dynamic_slice(jnp.tile(m, 2), (g[3],), (4,)), -1),
    "update": (lambda m, g: lax.dynamic_update_slice(m, m[:1], (g[3],)), -1),
    "integer_take": (lambda m, g: m[0] * jnp.take(jnp.arange(3), g), 3),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_index_that_jax_would_clamp_is_reported(name):
    function, expected_row = OUT_OF_RANGE[name]
    assert find_violation(function) == (3, expected_row)


ALLOWED = {
    "clip": lambda m, g: jnp.take(m, g, mode="clip"),
    "scalar_clip": lambda m, g: lax.map(lambda k: m.at[k].get(mode="clip"), g),
    "vmapped_clip": lambda m, g: jax.vmap(lambda k: m.at[k].get(mode="clip"))(g),
    "fill": lambda m, g: m.at[g].get(mode="fill", fill_value=0.0),
    "masked_nan_fill": lambda m, g: jnp.nan_to_num(jnp.take(m, g)),
    "negative": lambda m, g: m[-(g % 3) - 1],
    "untaken_branch": lambda m, g: lax.cond(m[0] < 0, gather_means, lambda m, g: 0.0 * g, m, g),
    "interp": lambda m, g: jnp.interp(g * m[0] * 9 - 1, jnp.arange(3.0), m),
    "searchsorted": lambda m, g: jnp.searchsorted(m, 1.0 * g) * m[0],
    "repeat": lambda m, g: jnp.repeat(m, np.array([2, 4, 0])),
    "median": lambda m, g: jnp.median(g * m[0]) + jnp.roll(m, g[3])[0],
    "solve": lambda m, g: jnp.linalg.solve(jnp.diag(m) + 0.1, m),
    "unique": lambda m, g: m[0] * jnp.unique(g, size=5, fill_value=0),
    "nonzero": lambda m, g: m[0] * jnp.nonzero(g, size=4)[0],
    "histogram": lambda m, g: m * jnp.histogram(g, jnp.arange(4.0))[0],
    "integer_power": lambda m, g: m[0] * 7**g,
}


@pytest.mark.parametrize("name", ALLOWED)
def test_explicit_mode_and_jax_functions_pass(name):
    assert find_violation(ALLOWED[name]) is None


def test_explicit_clip_is_not_shared_through_the_cache():
    assert find_violation(lambda m, g: m.at[g[3]].get(mode="clip")) is None
    assert find_violation(lambda m, g: m[g[3]]) == (3, -1)


@pytest.mark.parametrize(
    ("function", "overflows"),
    [
        (lambda m, t: m[0] * t**2, True),
        (lambda m, t: m[0] * t.sum(), True),
        (lambda m, t: m[0] * lax.scan(lambda s, x: (s + x,) * 2, 0, t)[1], True),
        (lambda m, t: m[t], True),  # whose conversion to int32 wraps around to 0, 1 and 2
        (lambda m, t: m[0] * (t - t[0]) ** 2, False),
        (lambda m, t: m[0] * (8 * t - 7 * t), False),
    ],
)
def test_overflow_is_reported_where_it_changes_the_result(function, overflows):
    nanoseconds = 2**61 + np.arange(6) % 3
    assert (find_violation(function, nanoseconds) is not None) == overflows


def test_overflowing_column_is_fitted_as_floats():
    seconds = np.arange(1, 7) * 10**6
    data = {"seconds": seconds, "y": 2e-19 * seconds.astype(float) ** 3}
    fit = ml.fit(lambda b, d: -((d["y"] - b * 1e-19 * d["seconds"] ** 3) ** 2), 0, data)
    assert fit.params == pytest.approx(2)
    cubes = fit.derive(lambda b, d: b * 1e-19 * d["seconds"] ** 3, data)
    assert_allclose(cubes.value, data["y"])


def test_overflow_without_column_is_an_error():
    with pytest.raises(ValueError, match=r"reaches .* overflows int64"):
        ml.fit(lambda b, y: -((y - b * (jnp.arange(6) * 10**6) ** 3) ** 2), 0, Y)


def test_invalid_index_fails_only_its_dataset_and_names_the_column():
    data = {"y": np.stack([Y, Y]), "group": np.stack([GROUP % 3, GROUP])}
    with ignore_fit_warnings():
        fits = ml.fit_many(lambda m, d: -((d["y"] - m[d["group"]]) ** 2), np.zeros(3), data)
    assert_allclose(fits.params[0], [13 / 3, 5, 7])
    assert fits.status[1] == "invalid_data"
    assert "Index 3, from 'group' in row 3" in fits.message[1]


def test_index_out_of_range_only_in_padding_is_not_an_error():
    def loglik(means, y):
        return -((y - means[jnp.arange(y.shape[0]) // 3]) ** 2)

    fits = ml.fit_many(loglik, np.zeros(2), [Y[:4], Y])
    assert_allclose(fits.params, [[4, 9], [4, 6]])


def test_padding_does_not_hide_an_index_beyond_a_short_dataset():
    with ignore_fit_warnings():
        fits = ml.fit_many(lambda mu, y: -((y - y[3] - mu) ** 2), 0, [Y[:3], Y])
    assert list(fits.status) == ["invalid_data", "converged"]
