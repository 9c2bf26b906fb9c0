"""Recognise JAX's library functions in a trace, and replace the few that differentiate badly.

A name is never enough: `vmap` and `grad` keep a function's name and change its axes or its meaning.
"""

import pkgutil
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ..special import normal
from . import jax_compat
from .gamma_differences import betaln
from .jax_compat import Jaxpr, JaxprEqn, Literal, Var, get_aval, get_body, get_builtin_rule
from .primitives import ELEMENTWISE

# Of x log(y) and x log1p(y). Where x is 0, adding this offset to y changes no value, and avoids a
# derivative of 0 / 0 in a row of zero exposure, or with a probability that rounds to 1.
XLOG_RULES, XLOG_OFFSET = (jax_compat.XLOGY_RULE, jax_compat.XLOG1PY_RULE), 1e-12
# The elementwise functions that have derivatives of ours, by the name of JAX's rule.
_ELEMENTWISE_FUNCTIONS = {
    jax_compat.LOGADDEXP_RULE: "jax.numpy:logaddexp",
    jax_compat.XLOGY_RULE: "jax.scipy.special:xlogy",
    jax_compat.XLOG1PY_RULE: "jax.scipy.special:xlog1py",
}
_MAX_FLAG_COUNT = 8
_NORMAL_FUNCTIONS = {"ndtr": normal.ndtr, "log_ndtr": normal.log_ndtr}

# For each axis of an array that is longer than 1, the axis of a function's output that it becomes.
type _AxisMap = dict[int, int]


def match_rule(params: dict[str, Any]) -> str | None:
    """Return `get_builtin_rule(params)`, or None for an elementwise function with permuted axes."""
    rule = get_builtin_rule(params)
    is_permuted = rule in _ELEMENTWISE_FUNCTIONS and not _has_aligned_inputs(get_body(params))
    return None if is_permuted else rule


def find_replacement(equation: JaxprEqn) -> Jaxpr | None:
    """Return a jaxpr that computes the same values as `equation`, or None to keep it."""
    function: Callable | None = None
    match equation.primitive.name:
        case "custom_jvp_call":
            function = _align_elementwise_call(equation)
        # JAX's own takes a thousand operations, and the t and negative binomial call it.
        case "jit" if _is_call_of(equation, jax_compat.BETALN_NAME, "jax.scipy.special:betaln"):
            function = betaln
        case "jit" if (name := equation.params["name"]) in _NORMAL_FUNCTIONS:
            is_match = _is_call_of(equation, name, f"jax.scipy.special:{name}")
            is_float64 = all(get_aval(var).dtype == float for var in equation.invars)
            function = _NORMAL_FUNCTIONS[name] if is_match and is_float64 else None
        # JAX's own is a `cond` on the platform.
        case "jit" if _is_call_of(equation, "diagonal", "jax.numpy:diagonal"):
            function = _take_diagonal if _has_square_input(equation) else None
        # As a sum, u @ u shows that the elements of u do not interact.
        case "dot_general" if _is_inner_product(equation):
            function = lambda a, b: (a * b).sum()  # noqa: E731
        # `jnp.select` finds its first true condition so, as in the density of a uniform.
        case "argmax" if _is_over_few_flags(equation):
            dtype = equation.params["index_dtype"]
            return _trace_on_inputs(lambda flags: _find_first_flag(flags, dtype), equation)
    if function is None:
        return None
    return _trace_on_inputs(lambda *args: function(*(a.astype(float) for a in args)), equation)


def _is_over_few_flags(equation: JaxprEqn) -> bool:
    aval = get_aval(equation.invars[0])
    is_short = equation.params["axes"] == (0,) and isinstance(aval.shape[0], int)
    return is_short and aval.dtype == bool and aval.shape[0] <= _MAX_FLAG_COUNT


def _find_first_flag(flags: jax.Array, dtype: DTypeLike) -> jax.Array:
    index = jnp.zeros(flags.shape[1:], dtype)
    for k, flag in reversed(list(enumerate(jnp.unstack(flags)))):
        index = jnp.where(flag, k, index)
    return index


def _trace_on_inputs(function: Callable, equation: JaxprEqn) -> Jaxpr:
    avals = map(get_aval, equation.invars)
    specs = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals)
    return jax.make_jaxpr(function)(*specs)


def _is_call_of(equation: JaxprEqn, traced_name: str, import_path: str) -> bool:
    """Return whether a `jit` has the operations of a direct call of the function `import_path`."""
    if jax_compat.get_library_name(body := get_body(equation.params)) != traced_name:
        return False
    try:
        direct = _trace_on_inputs(pkgutil.resolve_name(import_path), equation)
    except (TypeError, ValueError):  # a transformation has changed the inputs
        return False
    expected = direct.eqns[-1].params.get("jaxpr", direct)
    return body is expected or str(body) == str(expected)


def _align_elementwise_call(equation: JaxprEqn) -> Callable | None:
    """Return the same call on float inputs of the output's rank, unless it is one already.

    JAX cannot differentiate xlogy(counts, p) while the counts are integers.
    """
    if (rule := get_builtin_rule(equation.params)) not in _ELEMENTWISE_FUNCTIONS:
        return None
    body = get_body(equation.params)
    are_floats = all(jnp.issubdtype(get_aval(var).dtype, jnp.floating) for var in equation.invars)
    if (are_floats and _has_aligned_inputs(body)) or (axis_maps := _map_input_axes(body)) is None:
        return None
    output_shape = get_aval(equation.outvars[0]).shape
    function = pkgutil.resolve_name(_ELEMENTWISE_FUNCTIONS[rule])

    def align(array: jax.Array, axes: _AxisMap) -> jax.Array:
        if _is_aligned(array.ndim, axes, len(output_shape)):
            return array
        array = array.squeeze([axis for axis in range(array.ndim) if axis not in axes])
        targets = [axes[axis] for axis in sorted(axes)]
        array = array.transpose(sorted(range(len(targets)), key=targets.__getitem__))
        shape = [size if axis in targets else 1 for axis, size in enumerate(output_shape)]
        return jax.lax.broadcast_in_dim(array, shape, sorted(targets))

    return lambda *arrays: jnp.broadcast_to(function(*map(align, arrays, axis_maps)), output_shape)


def _is_aligned(rank: int, axes: _AxisMap, output_rank: int) -> bool:
    return rank in (0, output_rank) and all(axis == target for axis, target in axes.items())


def _has_aligned_inputs(body: Jaxpr) -> bool:
    """Return whether each input is a scalar, or has the axes of the output in their order."""
    axis_maps, output_rank = _map_input_axes(body), body.out_avals[0].ndim
    return axis_maps is not None and all(
        _is_aligned(aval.ndim, axes, output_rank) for aval, axes in zip(body.in_avals, axis_maps)
    )


def _list_long_axes(var: Var | Literal) -> list[int]:
    return [axis for axis, size in enumerate(get_aval(var).shape) if size != 1]


def _map_input_axes(body: Jaxpr, output_axes: _AxisMap | None = None) -> list[_AxisMap] | None:
    """Return the axis map of each input of an elementwise jaxpr, or None for any other jaxpr."""
    if len(body.outvars) != 1 or isinstance(output := body.outvars[0], Literal):
        return None
    identity = {axis: axis for axis in _list_long_axes(output)}
    axis_maps = {output: identity if output_axes is None else output_axes}
    for equation in reversed(body.eqns):
        if axis_maps.keys().isdisjoint(equation.outvars):
            continue
        result, *others = equation.outvars
        if others or (operand_maps := _map_operand_axes(equation, axis_maps[result])) is None:
            return None
        for var, axes in zip(equation.invars, operand_maps):
            if not isinstance(var, Literal) and axis_maps.setdefault(var, axes) != axes:
                return None
    is_complete = all(var in axis_maps for var in body.invars)
    return [axis_maps[var] for var in body.invars] if is_complete else None


def _map_operand_axes(equation: JaxprEqn, output_axes: _AxisMap) -> list[_AxisMap] | None:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return _map_input_axes(get_body(params), output_axes)
    if name in ELEMENTWISE:
        return [{k: output_axes[k] for k in _list_long_axes(var)} for var in equation.invars]
    if name == "broadcast_in_dim":
        targets = params["broadcast_dimensions"]
    elif name == "transpose":
        targets = [params["permutation"].index(k) for k in range(len(params["permutation"]))]
    else:
        return None
    return [{k: output_axes[targets[k]] for k in _list_long_axes(equation.invars[0])}]


def _is_inner_product(equation: JaxprEqn) -> bool:
    are_vectors = all(a.ndim == 1 and a.dtype == float for a in map(get_aval, equation.invars))
    return are_vectors and equation.params["dimension_numbers"] == (((0,), (0,)), ((), ()))


def _has_square_input(equation: JaxprEqn) -> bool:
    matrix, result = get_aval(equation.invars[0]), get_aval(equation.outvars[0])
    is_square = result.ndim == 1 and matrix.shape == result.shape * 2
    return is_square and isinstance(result.size, int) and matrix.dtype == float


def _take_diagonal(matrix: jax.Array) -> jax.Array:
    return jax.lax.slice(matrix.reshape(-1), (0,), (matrix.size,), (len(matrix) + 1,))
