"""A cache key for a traced function: equal keys mean equal values and equal derivatives."""

import hashlib
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from . import jax_compat
from .jax_compat import Jaxpr, JaxprEqn, Literal, ShapedArray, Var
from .program import Op, Value

# The Hessian goes through a custom rule, and through the rules that this rule calls.
_MAX_RULE_DEPTH = 2
OPAQUE = "<opaque>"


class _Opaque:
    """Equal to nothing else, but with the same text in every process."""

    def __repr__(self) -> str:
        return OPAQUE


def compute_fingerprint(jaxpr: Jaxpr, local_key: list, depth: int = _MAX_RULE_DEPTH) -> Hashable:
    """Describe `jaxpr`, apart from the values of its constants, in text equal between processes.

    One that holds a Python callable, such as a callback, gets a key that equals no other. What has
    no such text is appended to `local_key`. Custom derivative rules are traced to `depth` levels.
    """
    numbers = {var: k for k, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def describe_var(var: Var | Literal) -> Hashable:
        return (var.aval, digest_array(var.val)) if isinstance(var, Literal) else numbers[var]

    parts: list[Hashable] = [len(jaxpr.constvars), *(var.aval for var in numbers)]
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        local_key.append(equation.primitive)  # since one that is redefined keeps its name
        if name in ("custom_jvp_call", "custom_vjp_call"):
            params = jax_compat.remove_rule_params(equation)
            parts.append(_describe_rule(equation, local_key, depth))
        elif name.startswith(jax_compat.INDEXING) and jax_compat.is_dynamic_slice(name, params):
            local_key.append(jax_compat.CallSite(equation).has_clip_mode)
        described = tuple((k, _describe_param(x, local_key, depth)) for k, x in params.items())
        parts.append((name, described, *map(describe_var, equation.invars)))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    return (*parts, *map(describe_var, jaxpr.outvars))


def compute_closed_fingerprint(jaxpr: Jaxpr) -> Hashable:
    """Describe `jaxpr`, with the values of its constants."""
    return _describe_param(jaxpr, [], _MAX_RULE_DEPTH)


def _describe_param(item: object, local_key: list, depth: int) -> Hashable:
    if item is None or isinstance(item, (int, str, np.dtype, jax.sharding.Mesh)):
        return item
    if isinstance(item, tuple | list):
        return tuple(_describe_param(part, local_key, depth) for part in item)
    if isinstance(item, Jaxpr):
        return compute_fingerprint(item, local_key, depth), *map(digest_array, item.consts)
    if isinstance(item, float | np.ndarray | np.generic):
        return digest_array(item)
    is_function = callable(item) or hasattr(item, "call_wrapped")
    return item if isinstance(item, Hashable) and not is_function else _Opaque()


def _describe_rule(equation: JaxprEqn, local_key: list, depth: int) -> Hashable:
    """Return the name of a built-in derivative rule, or the fingerprint of a user's rule."""
    is_forward = equation.primitive.name == "custom_jvp_call"
    if (name := is_forward and jax_compat.get_builtin_rule(equation.params)) or depth == 0:
        return name
    avals = list(map(jax_compat.get_aval, equation.invars))
    is_active = [k >= equation.params["num_consts"] and _is_inexact(a) for k, a in enumerate(avals)]
    try:
        rule = trace_rule(equation, avals, is_active, is_forward)
    except Exception:
        return _Opaque()  # The rule may be on a path that is never differentiated.
    return _describe_param(rule, local_key, depth - 1)


def trace_rule(
    op: Op | JaxprEqn,
    inputs: Sequence[Value | ShapedArray],
    is_active: list[bool],
    is_forward: bool = True,
) -> Jaxpr:
    """Return the jaxpr from the `inputs` of `op`, then the active ones' tangents, to its tangents.

    In reverse mode it pulls the outputs themselves back, which serves only to tell rules apart.
    """
    specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
    indices = [k for k in range(len(inputs)) if is_active[k]]

    def differentiate(primals: list[jax.Array], tangents: list[jax.Array]) -> Sequence[jax.Array]:
        def apply_op(*active: jax.Array) -> list[jax.Array]:
            operands = dict(enumerate(primals)) | dict(zip(indices, active))
            return jax_compat.bind_primitive(op.primitive, op.params, *operands.values())

        if is_forward:
            return jax.jvp(apply_op, [primals[k] for k in indices], tangents)[1]
        outputs, vjp = jax.vjp(apply_op, *(primals[k] for k in indices))
        return vjp([y if _is_inexact(y) else np.zeros(y.shape, jax.dtypes.float0) for y in outputs])

    return jax.make_jaxpr(differentiate)(specs, [specs[k] for k in indices])


def _is_inexact(array: jax.Array | ShapedArray) -> bool:
    return jax.dtypes.issubdtype(array.dtype, np.inexact)


def digest_array(array: object) -> Hashable:
    """Return a hashable digest of the dtype, shape and values of `array`, or of a number."""
    if isinstance(array, int | float):
        return repr(array)
    if isinstance(array, jax.Array) and not isinstance(array.dtype, np.dtype):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    data = array.tobytes()
    return array.dtype, array.shape, data if array.size <= 1 else hashlib.sha256(data).digest()
