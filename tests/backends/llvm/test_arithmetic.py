"""Each instruction and special function of generated code against JAX, with its edge cases."""

import itertools
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

from mlefit.backends.codegen.arithmetic import LIBRARY_FUNCTIONS, ArithmeticBuilder
from mlefit.backends.codegen.binding import get_address
from mlefit.backends.codegen.nodes import SPECIAL_FUNCTIONS
from mlefit.backends.codegen.scalarize import FlatFunction, Scalarizer
from mlefit.backends.llvm.jit import NativeFunction, get_entry_point
from mlefit.ir.opcodes import FLOAT
from mlefit.special import elementary, gamma

EDGES = [0.0, -0.0, 1.5, -2.0, 1.0, -1.0, 64.0, 709.0, 800.0, -800.0, 1e-310, 1e308, -1e19]
EDGES += [np.inf, -np.inf, np.nan]
A, B = np.array(list(itertools.product(EDGES, EDGES))).T.copy()


@pytest.fixture(autouse=True)
def _use_float64():
    with jax.enable_x64(True):
        yield


def run_generated(function, *arrays, width=4):
    """Return the outputs of the elementwise `function`, with `width` elements in each call."""
    builder = ArithmeticBuilder("run", ["ptr"] * 2, width)
    traced = FlatFunction.trace(function, *[(1,)] * len(arrays))
    outputs = Scalarizer(builder).emit(
        traced, builder.load_vectors(builder.parameters[0], len(arrays))
    )
    builder.store_vectors([builder.convert(x, FLOAT) for x in outputs], builder.parameters[1])
    native = NativeFunction(str(builder), "run")
    inputs = np.reshape(arrays, (len(arrays), -1, width)).transpose(1, 0, 2).copy()
    results = np.empty((len(inputs), len(outputs), width))
    for tile, result in zip(inputs, results):
        get_entry_point(2)(native.address, get_address(tile), get_address(result))
    return results.transpose(1, 0, 2).reshape(len(outputs), -1)


def assert_agrees_with_xla(function, rtol=0.0, width=4):
    expected = np.array(jax.jit(function)(A, B), float)
    actual = run_generated(function, A, B, width=width)
    np.testing.assert_allclose(actual, expected, rtol, np.finfo(float).tiny)


@pytest.mark.parametrize("width", [1, 4, 8])
def test_float_arithmetic_agrees_with_xla(width):
    def function(a, b):
        return (
            *(a + b, a - b, a * b, a / b, -a, abs(a), jnp.sqrt(a), jnp.floor(a), jnp.ceil(a)),
            *(lax.max(a, b), lax.min(a, b), lax.max(a, 0.5), lax.min(0.5, a), a**3, a**-2),
            *(jnp.where((a < b) | ~(a != b), a, b), jnp.isfinite(a) & (a >= b), a > b, a <= b),
            lax.clamp(-1.0, a, 2.0),
        )

    assert_agrees_with_xla(function, 1e-15, width)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_integer_arithmetic_agrees_with_xla_and_never_traps(dtype):
    def function(a, b):
        a, b = a.astype(dtype), b.astype(dtype)
        shifts = lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical
        return (
            *(a + b, a - b, a * b, lax.div(a, b), lax.rem(a, b), abs(a), lax.sign(a), ~a, a ^ b),
            *(lax.max(a, b), lax.min(a, b), a < b, a >= b, *(shift(a, b) for shift in shifts)),
            *(a.astype(np.int16), a.astype(np.uint64), a.astype(np.float32), a.astype(bool)),
        )

    assert_agrees_with_xla(function)


def test_library_functions_agree_with_xla():
    def function(a, b):
        unary = sorted(LIBRARY_FUNCTIONS - {"atan2", "pow"})
        return lax.atan2(a, b), lax.pow(a, b), *(getattr(lax, name)(a) for name in unary)

    x, y = np.random.default_rng(0).uniform(-3, 3, (2, 40))
    np.testing.assert_allclose(run_generated(function, x, y), function(x, y), 1e-14)


def test_special_functions_agree_with_jax_at_the_edges():
    opcodes = [opcode for opcode in SPECIAL_FUNCTIONS if hasattr(lax, opcode.name.lower())]
    x = np.array([value for value in EDGES if value not in (1e-310, -1e19)] + [0.3, -7.0])
    actual = run_generated(lambda x: [SPECIAL_FUNCTIONS[opcode](x) for opcode in opcodes], x)
    for opcode, row in zip(opcodes, actual):
        expected = getattr(lax, opcode.name.lower())(x)
        np.testing.assert_allclose(row, expected, 1e-13, 1e-15, err_msg=opcode.name)


def test_expm1_tanh_and_logistic_agree_with_mpmath(rng):
    x = np.concatenate(
        [rng.normal(size=100), rng.uniform(-700, 700, 40), rng.normal(size=20) * 1e-9]
    )
    actual = run_generated(
        lambda x: [elementary.expm1(x), elementary.tanh(x), elementary.logistic(x)], x
    )
    with mpmath.workdps(40):
        functions = mpmath.expm1, mpmath.tanh, mpmath.sigmoid
        expected = [[float(function(mpmath.mpf(value))) for value in x] for function in functions]
    np.testing.assert_allclose(actual, expected, 1e-15)


def test_lanes_branch_independently():
    x = np.array([3.0, 2.5, 2047.0, 2048.0, -1.5, 1e9, 7.0, 1.0])
    (actual,) = run_generated(lambda x: [gamma.look_up_lgamma(x)], x)
    np.testing.assert_allclose(actual, list(map(math.lgamma, x)), 1e-14)


def test_lanes_exit_loop_independently():
    def count_doublings(x):
        return lax.while_loop(lambda s: (s[0] < 100).all(), lambda s: (2 * s[0], s[1] + 1), (x, 0))

    actual = run_generated(count_doublings, np.array([1.0, 60.0, 200.0, 13.0]))
    np.testing.assert_array_equal(actual, [[128, 120, 200, 104], [7, 1, 0, 3]])


def test_error_names_an_unknown_primitive():
    with pytest.raises(NotImplementedError, match="erf_inv"):
        run_generated(lambda x: [lax.erf_inv(x)], A)


def test_floating_point_mode_is_restored():
    run_generated(lambda x: [x * x], A)
    assert np.float64(1e-300) * np.float64(1e-10) > 0
