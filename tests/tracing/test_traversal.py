"""Forward propagation, dataflow through control flow, and the linearity test."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from mlefit.tracing.program import Program
from mlefit.tracing.traversal import (
    Dataflow,
    build_dispatcher,
    is_linear,
    propagate,
    propagate_call,
)


def build_program(function):
    """Return the program of `function(x, a, b)`, in which `x` holds the coordinates."""
    return Program(jax.make_jaxpr(function)(*np.ones((3, 4), np.float32)))


def test_primitive_without_rule_proves_nothing():
    program = build_program(lambda x, a, b: (jnp.exp(x) + jnp.exp(a), jnp.sin(jnp.exp(x))))
    rules = {"exp": lambda *_: True, "add": lambda _, flags: all(flags)}
    is_positive = propagate(program.ops, build_dispatcher(rules, lambda *_: False))
    assert [is_positive[output] for output in program.outputs] == [True, False]


def test_propagation_through_a_call_separates_its_outputs():
    swap = jax.custom_jvp(lambda x, a: (2 * a, 2 * x))
    swap.defjvps(None, None)
    (call,) = build_program(lambda x, a, b: swap(x, a)).ops
    assert propagate_call(call, lambda _, flags: any(flags), [True, False]) == [False, True]


# Each result depends on `a`, and not on `b`.
CONTROL_FLOW = {
    "scan carry": lambda x, a, b: lax.scan(lambda s, y: (y[0], (s, y[1])), 0.0, (a, b))[1][0],
    "while carry": lambda x, a, b: lax.while_loop(
        lambda s: s[0][0] < 9, lambda s: (s[0] + s[1], a, b), (x, x, x)
    )[0],
    "while condition": lambda x, a, b: lax.while_loop(
        lambda s: s[0][0] < a[0], lambda s: (s[0] + 1, b), (x, x)
    )[0],
    "cond branch": lambda x, a, b: lax.cond(x[0] > 0, lambda: (x, b), lambda: (a, b))[0],
    "cond selector": lambda x, a, b: lax.cond(a[0] > 0, lambda: (x, b), lambda: (-x, b))[0],
    "checkpoint": lambda x, a, b: jax.checkpoint(lambda a, b: (-a, -b))(a, b)[0],
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_dataflow_follows_control_flow_in_both_directions(name):
    program = build_program(CONTROL_FLOW[name])
    dataflow, (a, b), (output,) = Dataflow(program), program.all_inputs, program.outputs
    assert dataflow.find_ancestors([output]) & {a, b} == {a}
    assert output in dataflow.find_dependents([a])
    assert output not in dataflow.find_dependents([b])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, a: x - a, True),
        (lambda x, a: x * a, True),
        (lambda x, a: x * x, False),
        (lambda x, a: x / a, True),
        (lambda x, a: a / x, False),
        (lambda x, a: x.sum(), True),
        (lambda x, a: x.astype(int), False),
        (lambda x, a: jnp.sin(x), False),
    ],
)
def test_linearity_in_the_coordinates(function, expected):
    (op,) = build_program(lambda x, a, b: function(x, a)).ops
    assert is_linear(op, [value.is_varying for value in op.inputs]) == expected
