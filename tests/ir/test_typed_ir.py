"""The structure of the IR: opcodes, dtypes, input slots, the listing, and independence from JAX."""

import gc
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats
from numpy.testing import assert_allclose

from mlefit.backends.xla.kernel_evaluation import bind_kernel
from mlefit.ir.kernel import SlotKind, describe_path, find_kernel
from mlefit.ir.opcodes import BOOL, FLOAT, WRAPPERS, Opcode
from mlefit.tracing.primitives import ELEMENTWISE
from mlefit.tracing.trace import trace_program


@pytest.fixture(autouse=True)
def _enable_float64():
    with jax.enable_x64(True):
        yield


def trace_loglik(loglik, size, *columns):
    """Return the program of `loglik(p, *columns)` for `size` parameters, and its inputs."""
    arguments = [np.zeros(size), *columns]
    program, constants = trace_program(lambda *a: [loglik(*a)], arguments, (False,) * size, None)
    return program, [jnp.asarray([*constants, *columns][k]) for k in program.input_indices]


def build_kernel(loglik, size, *columns):
    return find_kernel(trace_loglik(loglik, size, *columns)[0])


def build_kernel_with_every_slot_kind():
    def loglik(p, x, counts):
        states = lax.scan(lambda state, item: (p[0] * state + item, state), 0.0, x)[1]
        rate = jnp.exp(states + jnp.sort(p)[0] * jnp.cumsum(x) + p[counts % 2])
        return stats.poisson.logpmf(counts, rate) + special.gammainc(1 + p[1] ** 2, x)

    return build_kernel(loglik, 2, np.ones(40), np.ones(40, np.int8))


def build_wide_kernel():
    def loglik(p, X, groups):
        return jnp.where(groups > 1, jnp.tanh(X @ p[:7] + p[7:][groups]), 0.0)

    return build_kernel(loglik, 14, np.ones((40, 7), np.float32), np.ones(40, np.int32))


@pytest.fixture(params=[build_kernel_with_every_slot_kind, build_wide_kernel])
def kernel(request):
    return request.param()


def test_listing_shows_inputs_nodes_and_outputs():
    kernel = build_kernel(lambda p, y: y * p[0] - jnp.exp(p[0]), 1, np.ones(40, np.int32))
    assert str(kernel) == LISTING


LISTING = """\
inputs:
  parameter[0]: float64  # coordinate
  column[0]: int32<rows 1>  # data
  row_count[1]: float64  # row count
data-only nodes:
  %0: int32<rows 1> = column[0]
  %1: float64<rows 1> = convert %0
  %2: float64 = sum[1] %1
  %3: float64 = row_count[1]
  %4: float64 = mul -1.0, %3
per-step nodes:
  %5: float64 = parameter[0]
  %6: float64 = exp %5
  %7: float64 = mul %6, -1.0
  %8: float64 = mul %5, %2
  %9: float64 = mul %7, %3
  %10: float64 = add %8, %9
  %11: float64 = mul %6, 0.5
  %12: float64 = mul %6, %4
  %13: float64 = mul %4, %11
  %14: float64 = add %2, %12
  %15: float64 = mul %13, 2.0
outputs:
  value = %10
  gradient[0] = %14
  hessian[0][0] = %15"""


def test_row_count_is_an_input():
    def loglik(p, y):
        return stats.norm.logpdf(y, p[0], jnp.exp(p[1]))

    short, long = (build_kernel(loglik, 2, np.ones(row_count)) for row_count in (41, 5003))
    assert str(short) == str(long)
    assert any(node.opcode is Opcode.ROW_COUNT for node in short.nodes)


def test_every_kind_of_input_has_a_slot():
    assert {slot.kind for slot in build_kernel_with_every_slot_kind().inputs} == set(SlotKind)


def test_every_leaf_reads_a_slot_of_its_type(kernel):
    slots = {(slot.opcode, slot.number): (slot.dtype, slot.domain) for slot in kernel.inputs}
    assert len(slots) == len(kernel.inputs)
    for node in kernel.nodes:
        if not node.args and node.opcode not in (Opcode.CONSTANT, Opcode.IOTA):
            assert slots[node.opcode, *node.immediates] == (node.dtype, node.domain)


def test_operands_need_no_implicit_conversion(kernel):
    mixed = {Opcode.CONVERT, Opcode.CONTRACT, Opcode.DOT, Opcode.LOOKUP, Opcode.MASK, Opcode.MASKED}
    for node in kernel.nodes:
        assert node.opcode not in WRAPPERS
        dtypes = [arg.dtype for arg in node.args]
        if node.opcode is Opcode.SELECT:
            assert dtypes == [BOOL, node.dtype, node.dtype]
        elif dtypes and node.opcode not in mixed:
            assert set(dtypes) == {dtypes[0] if node.dtype == BOOL else node.dtype}
    assert all(node.dtype == FLOAT and not node.is_rowwise for node in kernel.outputs)


def test_kernel_refers_to_no_jax_object_and_no_program(kernel):
    pending, visited = [kernel], {}
    while pending:
        item = pending.pop()
        if id(item) not in visited and not isinstance(item, type):
            visited[id(item)] = item
            assert not isinstance(item, types.FunctionType)
            pending += gc.get_referents(item)
    modules = {type(item).__module__ for item in visited.values()}
    assert not [name for name in modules if name.startswith(("jax", "mlefit.tracing"))]


def test_kernel_survives_pickling(kernel):
    assert str(pickle.loads(pickle.dumps(kernel))) == str(kernel)


def test_kernel_with_long_chain_survives_pickling():
    kernel = build_kernel(lambda p, X: jnp.sin(X * p).prod(axis=1), 16, np.ones((40, 16)))
    assert len(pickle.loads(pickle.dumps(kernel)).nodes) == len(kernel.nodes) > 1000


def test_every_elementwise_primitive_has_an_opcode():
    assert len(Opcode) == len(Opcode.__members__)
    missing = {name for name in ELEMENTWISE if name.upper() not in Opcode.__members__}
    assert missing == {  # these have rules
        "add_any", "convert_element_type", "copy", "freeze", "gamma_function", "incomplete",
        "quantile", "univariate",
    }  # fmt: skip


def convert_to_integer(x):
    return (x * 37).astype(np.int32)


UNARY_NAMES = """acos asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh cospi digamma
erf erf_inv erfc exp2 expm1 floor is_finite log2 logistic one_minus_square round rsqrt sign sin sinh
sinpi tan tanh""".split()  # noqa: SIM905
INTEGER_NAMES = """add sub mul div rem max min bitwise_and bitwise_or bitwise_xor shift_left
shift_right_arithmetic shift_right_logical eq ne lt le gt ge""".split()  # noqa: SIM905
# Functions of a number between 0 and 1.
FUNCTIONS = {
    "unary": [getattr(lax, name) for name in UNARY_NAMES],
    "integer": [
        *(
            lambda x, name=name: getattr(lax, name)(convert_to_integer(x), np.int32(3))
            for name in INTEGER_NAMES
        ),
        *(
            lambda x, function=function: function(convert_to_integer(x) - 9)
            for function in (lax.abs, lax.neg, lax.sign, lax.square, lax.bitwise_not, jnp.copy)
        ),
        lambda x: convert_to_integer(x) ** 3,
        lambda x: convert_to_integer(x).astype(np.uint8) * np.uint8(99),
        lambda x: lax.select_n(convert_to_integer(x) % 3, *lax.stop_gradient([x, 2 * x, x * x])),
        lambda x: lax.bitcast_convert_type(x.astype(np.float32), np.int32) >> 20,
        lambda x: (jnp.stack([x, 1 - x]) > 0.3).min(axis=0),
    ],
    "other": [
        lambda x: lax.acosh(1 + x),
        lambda x: lax.atan2(x, 0.3),
        lambda x: lax.clamp(0.3, x, 0.6),
        lambda x: lax.rem(x, 0.3),
        lambda x: lax.round(jnp.floor(x * 9) / 2, lax.RoundingMethod.TO_NEAREST_EVEN),
        lambda x: lax.round(jnp.floor(x * 9) / 2),
        lambda x: lax.polynomial(x, [1.0, 2.0, 3.0]),
        lambda x: lax.polygamma(2.0, x),
        lambda x: lax.zeta(2.0, lax.stop_gradient(x)),
        lambda x: lax.pow(x, x) + lax.pow(x, convert_to_integer(x)) / 3,
        lambda x: lax.igamma(2.0, x) + 2 * lax.igammac(2.0, x) + lax.betainc(2.0, 3.0, x),
    ],
}


@pytest.mark.parametrize("is_varying", [False, True], ids=["of data", "of parameters"])
@pytest.mark.parametrize("group", FUNCTIONS)
def test_opcodes_match_jax(group, is_varying):
    def loglik(p, y):
        x = y * p[0] if is_varying else y
        return p[0] * sum((k + 1.0) * f(x).astype(float) for k, f in enumerate(FUNCTIONS[group]))

    y, p = jnp.linspace(0.11, 0.93, 7), jnp.array([0.9])
    program, inputs = trace_loglik(loglik, 1, y)
    assert describe_path(program) == "fast"
    value, gradient, _ = bind_kernel(program, inputs)(p)
    expected = jax.jvp(lambda p: loglik(p, y).sum(), [p], [jnp.ones(1)])
    assert_allclose([value, gradient[0]], expected, rtol=1e-11)
