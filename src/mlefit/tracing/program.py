"""A traced function as one flat list of operations, and the evaluation of that list."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.typing import ArrayLike

from ..caching import LruCache
from ..special import elementary, gamma
from . import jax_compat
from .jax_compat import Jaxpr, JaxprEqn, Literal, Var, get_aval, get_body
from .jax_patterns import XLOG_OFFSET, XLOG_RULES, find_replacement, match_rule
from .primitives import ELEMENTWISE, REDUCTIONS, SHAPE_OPERATIONS

# Our implementations, by the name of the primitive that each replaces.
SUBSTITUTES = {
    "log": elementary.log,
    "log1p": elementary.log1p,
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
    "erf": elementary.erf,
    "erfc": elementary.erfc,
}
_LITERAL_SUBSTITUTES = {"log": elementary.xla_log}
_WIDENED = ELEMENTWISE | SHAPE_OPERATIONS | REDUCTIONS | {"cumsum", "dot_general", "gather", "iota"}
# For one program. Each function of the parameters that is profiled adds one.
_MAX_COMPILED_COUNT = 32


@dataclass(eq=False)
class Value:
    """An array in a program: an input, a constant, or an output of `op`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_varying: bool = False  # with the parameters
    op: Op | None = None
    constant: np.ndarray | Array | None = None

    @property
    def spec(self) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def literal(self) -> np.ndarray | Array | None:
        """The constant, if it is a scalar."""
        return None if self.shape else self.constant


def create_value(var: Var | Literal, is_varying: bool = False, op: Op | None = None) -> Value:
    return Value(get_aval(var).shape, get_aval(var).dtype, is_varying, op)


def _create_constant(var: Var | Literal, array: Array) -> Value:
    value = create_value(var)
    # A copy, since JAX's own wrapper of a NumPy array pins its precision for as long as it lives.
    value.constant = np.array(array, value.dtype) if isinstance(value.dtype, np.dtype) else array
    return value


class Op:
    """A jaxpr's `equation`, applied to `inputs`. If `is_literal`, it uses XLA's functions."""

    def __init__(self, equation: JaxprEqn, inputs: list[Value], is_literal: bool) -> None:
        self.equation, self.inputs, self.is_literal = equation, inputs, is_literal
        self.primitive, self.params = equation.primitive, equation.params
        self.name, self.has_effects = self.primitive.name, bool(equation.effects)
        self.is_widened = self.name in _WIDENED  # to float64, where it was traced in less
        self.outputs = [create_value(var, self.is_varying, self) for var in equation.outvars]

    @property
    def is_varying(self) -> bool:
        return any(value.is_varying for value in self.inputs)

    @cached_property
    def rule(self) -> str | None:
        """The name of the derivative rule, if this is a call of one of JAX's functions."""
        return match_rule(self.params) if self.name == "custom_jvp_call" else None

    def _cast_operands(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        if self.is_widened:
            return tuple(map(widen_array, arrays))
        return tuple(map(restore_dtype, arrays, self.inputs))

    def bind(self, *arrays: Array) -> list[Array]:
        """Return the results of JAX's own primitive on `arrays`."""
        params = map_dtypes(widen_dtype, self.params) if self.is_widened else self.params
        return jax_compat.bind_primitive(self.primitive, params, *self._cast_operands(arrays))

    def apply(self, *arrays: Array) -> list[Array]:
        """Return the results of the operation on `arrays`, by our function if there is one."""
        arrays, params = self._cast_operands(arrays), self.params
        if self.rule in XLOG_RULES and not self.inputs[0].is_varying:
            arrays = arrays[0], arrays[1] + jnp.where(arrays[0] == 0, XLOG_OFFSET, 0.0)
        if arrays and arrays[0].dtype == np.float64:
            substitutes = _LITERAL_SUBSTITUTES if self.is_literal else SUBSTITUTES
            if self.name in substitutes:
                return [substitutes[self.name](*arrays)]
            if self.name == "div" and self.inputs[1].is_varying:
                return [elementary.divide(*arrays)]
            if self.name == "integer_pow" and self.is_varying and params["y"] < 0:
                return [elementary.divide(jnp.ones(()), arrays[0]) ** -params["y"]]
        return self.bind(*arrays)


def widen_dtype(dtype: np.dtype) -> np.dtype:
    """Return float64 for any float `dtype`, and any other unchanged."""
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def widen_array(array: Array) -> Array:
    dtype = widen_dtype(array.dtype)
    return array if dtype == array.dtype else lax.convert_element_type(array, dtype)


def restore_dtype(array: Array, value: Value) -> Array:
    """Undo the widening of `array`, which holds `value`."""
    return array if array.dtype == value.dtype else array.astype(value.dtype)


def map_dtypes(function: Callable[[np.dtype], np.dtype], params: dict[str, Any]) -> dict[str, Any]:
    return {key: function(x) if isinstance(x, np.dtype) else x for key, x in params.items()}


def inline_jaxpr(
    jaxpr: Jaxpr, inputs: Sequence[Value], ops: list[Op], is_literal: bool = False
) -> list[Value]:
    """Append to `ops` the operations of `jaxpr`, applied to `inputs`, and return its outputs."""
    values = dict(zip(jaxpr.constvars, map(_create_constant, jaxpr.constvars, jaxpr.consts)))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read_value(var: Var | Literal) -> Value:
        return _create_constant(var, var.val) if isinstance(var, Literal) else values[var]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read_value, equation.invars))
        is_replaceable = not is_literal or name == "custom_jvp_call"
        body = find_replacement(equation) if is_replaceable else None
        if body or name == "jit":
            results = inline_jaxpr(body or get_body(equation.params), operands, ops, is_literal)
        else:
            ops.append(Op(equation, operands, is_literal))
            results = ops[-1].outputs
        values.update(zip(equation.outvars, results))
    return list(map(read_value, jaxpr.outvars))


def list_required_ops(
    targets: Iterable[Value], ops: Sequence[Op], keep_effects: bool = False
) -> list[Op]:
    """Return the `ops` that `targets` depend on, in order, and optionally those with effects."""
    live_values, live_ops = set(targets), []
    for op in reversed(ops):
        if (keep_effects and op.has_effects) or not live_values.isdisjoint(op.outputs):
            live_values.update(op.inputs)
            live_ops.append(op)
    return live_ops[::-1]


def list_primitive_names(ops: Sequence[Op]) -> set[str]:
    """Return the names of the primitives in `ops`, at any depth."""
    return {eqn.primitive.name for eqn in jax_compat.iter_equations(op.equation for op in ops)}


def count_scan_operands(op: Op) -> tuple[int, int]:
    """Return how many of a scan's inputs are constants, and how many after those are carried."""
    body = get_body(op.params)
    unscanned_count, carry_count = (
        sum(len(value.shape) == aval.ndim for value, aval in zip(values, avals))
        for values, avals in ((op.inputs, body.in_avals), (op.outputs, body.out_avals))
    )
    return unscanned_count - carry_count, carry_count


class Environment(dict[Value, Array]):
    """The arrays known so far in one evaluation of a program."""

    def __missing__(self, value: Value) -> Array:
        if value.constant is None:
            raise KeyError(value)
        return jnp.asarray(value.constant)

    def run(self, ops: Iterable[Op], apply: Callable[..., list[Array]] = Op.apply) -> Environment:
        """Return a copy that also holds the outputs of `ops`. An array that is known is kept."""
        arrays = Environment(self)
        for op in ops:
            if not (op.outputs and all(value in arrays for value in op.outputs)):
                for value, array in zip(op.outputs, apply(op, *(arrays[v] for v in op.inputs))):
                    arrays.setdefault(value, array)
        return arrays


class Program:
    """A function of the coordinates, `latent_count` latent arrays, and `inputs`.

    The inputs are the closed-over arrays and then the other arguments, less those that no result
    depends on. `rewrite(ops, outputs, last_argument)` may edit the operations, and returns the new
    outputs. `duplicates` gives for each closed-over array the index of the first that equals it.
    If `is_literal`, JAX's library functions are not replaced by ours. `original` is JAX's own
    trace, `key` its cache key, and `nonnegative` marks the coordinates that are >= 0.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        *,
        latent_count: int = 0,
        rewrite: Callable[[list[Op], list[Value], Value], list[Value]] | None = None,
        duplicates: tuple[int, ...] = (),
        is_literal: bool = False,
        original: Jaxpr | None = None,
        key: Hashable = None,
        nonnegative: tuple[bool, ...] = (),
    ) -> None:
        self.original, self.key, self.nonnegative = original or jaxpr, key, nonnegative
        constants = list(map(create_value, jaxpr.constvars))
        constants = [constants[k] for k in duplicates] or constants
        variables = [create_value(var, True) for var in jaxpr.invars[: 1 + latent_count]]
        arguments = list(map(create_value, jaxpr.invars[1 + latent_count :]))
        self.coordinates, *self.latent = variables
        ops: list[Op] = []
        open_jaxpr = jax_compat.convert_constvars_jaxpr(jaxpr)
        self.outputs = inline_jaxpr(open_jaxpr, constants + variables + arguments, ops, is_literal)
        self.ops = list_required_ops(self.outputs, ops, keep_effects=True)
        if rewrite:
            self.outputs = rewrite(self.ops, self.outputs, arguments[-1])
        self.written_ops = self.ops  # which keep their rounding errors if `ops` are stabilised
        used = {value for op in self.ops for value in op.inputs} | set(self.outputs)
        self.constant_count = len(constants)
        self.all_inputs = constants + arguments  # the inputs, with those that are unused
        self.input_indices = [k for k, value in enumerate(self.all_inputs) if value in used]
        self.inputs = [self.all_inputs[k] for k in self.input_indices]
        self.arguments = [*variables, *self.inputs]
        self.coordinate_count = math.prod(self.coordinates.shape)
        names = list_primitive_names(self.ops)
        self.has_loops = not names.isdisjoint({"scan", "while"})
        self.has_callbacks = any("callback" in name for name in names)
        self.is_reverse_only = "custom_vjp_call" in names  # the mode that can differentiate it
        self.is_forward_only = "while" in names and not self.is_reverse_only
        self._is_literal = is_literal
        self._create_caches()

    def _create_caches(self) -> None:
        self.compiled: LruCache[Any] = LruCache(_MAX_COMPILED_COUNT)
        self._analyses: dict[Hashable, Any] = {}
        self._analysis_lock = threading.RLock()

    def replace_ops(self, jaxpr: Jaxpr) -> Program:
        """Return a copy that computes the same outputs by `jaxpr`, from the `arguments`."""
        program, ops = copy.copy(self), list[Op]()
        program.outputs = inline_jaxpr(jaxpr, self.arguments, ops, self._is_literal)
        program.ops = list_required_ops(program.outputs, ops, keep_effects=True)
        program._create_caches()
        return program

    def analyse[Result](self, analysis: Callable[..., Result], *arguments: Hashable) -> Result:
        """Return `analysis(self, *arguments)`, which is computed once."""
        if (key := (analysis, *arguments)) not in self._analyses:
            with self._analysis_lock:
                if key not in self._analyses:
                    self._analyses[key] = analysis(self, *arguments)
        return self._analyses[key]

    @cached_property
    def largest_array_size(self) -> int:
        return max((math.prod(v.shape) for op in self.ops for v in op.outputs), default=1)

    def evaluate(self, arguments: Sequence[ArrayLike]) -> Environment:
        """Return every array of the program, for values of its `arguments`."""
        return Environment(zip(self.arguments, map(jnp.asarray, arguments))).run(self.ops)

    def hoist_invariants(self, inputs: Sequence[Array]) -> Environment:
        """Return the arrays that depend on `inputs` alone, and on no parameter."""
        return Environment(zip(self.inputs, inputs)).run(op for op in self.ops if not op.is_varying)

    def evaluate_targets(
        self, hoisted: Environment, x: Array, targets: Sequence[Value]
    ) -> list[Array]:
        """Return the arrays of `targets` at the coordinates `x`, given the `hoisted` arrays."""
        required_ops = list_required_ops(targets, self.ops, keep_effects=True)
        varying_ops = (op for op in required_ops if op.is_varying)
        arrays = Environment({**hoisted, self.coordinates: x}).run(varying_ops)
        return [jnp.asarray(arrays[value], jnp.float64) for value in targets]
