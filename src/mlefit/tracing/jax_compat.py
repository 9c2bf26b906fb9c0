"""The private and unstable names of JAX that mlefit uses, and the functions that depend on them.

tests/tracing/test_jax_compat.py fails, and gives the name, when a release of JAX changes one.
"""

# ruff: noqa: F401
import contextlib
import operator
import os
import sysconfig
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray, Tracer
from jax.extend.core import (
    DebugInfo,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from jax.extend.linear_util import wrap_init
from jax.extend.source_info_util import user_context
from jax.interpreters.ad import Zero, primitive_jvps
from jax.interpreters.batching import primitive_batchers
from jax.interpreters.mlir import lower_fun, register_lowering
from jax.interpreters.partial_eval import convert_constvars_jaxpr, dce_jaxpr, trace_to_jaxpr_dynamic

# The names under which JAX traces some of its `custom_jvp` rules, and its beta function.
LOGADDEXP_RULE, LOGSUMEXP_RULE = "_logaddexp_jvp", "_logsumexp_impl_jvp"
XLOGY_RULE, XLOG1PY_RULE, BETALN_NAME = "_xlogy_jvp", "_xlog1py_jvp", "_betaln"
INVERSE_RULES = ("_betaincinv_jvp", "_gammaincinv_jvp")
# Prefixes of the names of the primitives that take indices, since `scatter` has several variants.
INDEXING = ("dynamic_slice", "dynamic_update_slice", "gather", "scatter")

_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
_LIBRARY_DIRECTORIES = tuple(
    os.path.join(_JAX_DIRECTORY, "_src", package, "")
    for package in ("lax", "nn", "numpy", "ops", "scipy")
)
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SITE_PACKAGES = sysconfig.get_path("purelib") + os.sep
_interception_lock = threading.RLock()


def get_aval(var: Var | Literal) -> ShapedArray:
    return cast(ShapedArray, var.aval)


def bind_primitive(primitive: Primitive, params: dict[str, Any], *arrays: Array) -> list[Array]:
    """Apply `primitive`, with the `params` of one of its equations, and return all its results."""
    result = primitive.bind(*arrays, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def define_elementwise_primitive(
    name: str, evaluate: Callable, differentiate: Callable
) -> Primitive:
    """Return a primitive that broadcasts its operands, and has the dtype of the last one."""
    primitive = Primitive(name)

    def infer_type(*avals: ShapedArray, **_: object) -> ShapedArray:
        return ShapedArray(jnp.broadcast_shapes(*(aval.shape for aval in avals)), avals[-1].dtype)

    def apply_batched(arrays: list[Array], axes: list[int | None], **params: object) -> tuple:
        pairs = zip(arrays, axes)
        moved = [jnp.expand_dims(x, -1) if k is None else jnp.moveaxis(x, k, -1) for x, k in pairs]
        result = primitive.bind(*jnp.broadcast_arrays(*moved), **params)
        return result, result.ndim - 1

    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(infer_type)
    register_lowering(primitive, lower_fun(evaluate, False))
    primitive_jvps[primitive], primitive_batchers[primitive] = differentiate, apply_batched
    return primitive


def keep_call_site(equation: JaxprEqn) -> contextlib.AbstractContextManager:
    """Give the equations that the block traces the `CallSite` of `equation`."""
    return user_context(equation.source_info.traceback)


def get_body(params: dict[str, Any]) -> Jaxpr:
    """Return the jaxpr in the `params` of a `jit`, a `scan` or a function with a custom rule."""
    return next(jaxprs_in_params(params))


def list_bodies[Item](
    name: str, params: dict[str, Any], operands: list[Item]
) -> list[tuple[Jaxpr, list[Item]]]:
    """Return each jaxpr that the control-flow primitive `name` runs, with its `operands`."""
    match name:
        case "scan":
            return [(get_body(params), operands)]
        case "while":
            split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            condition = params["cond_jaxpr"], operands[:split] + operands[end:]
            return [condition, (params["body_jaxpr"], operands[split:])]
        case "cond":
            return [(branch, operands[1:]) for branch in params["branches"]]
        case "custom_linear_solve":
            matvec_count, vecmat_count, solve_count, _ = counts = params["const_lengths"]
            constants = operands[matvec_count + vecmat_count :][:solve_count]
            return [(params["jaxprs"].solve, constants + operands[sum(counts) :])]
    return []


def iter_nested_equations(params: dict[str, Any]) -> Iterator[JaxprEqn]:
    """Yield the equations of every jaxpr in the `params` of an operation, at any depth."""
    return iter_equations(eqn for jaxpr in jaxprs_in_params(params) for eqn in jaxpr.eqns)


def iter_equations(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """Yield each of `equations`, followed by those nested in it at any depth."""
    for equation in equations:
        yield equation
        yield from iter_nested_equations(equation.params)


def map_equations(jaxpr: Jaxpr, replace: Callable[[JaxprEqn], JaxprEqn]) -> Jaxpr:
    """Apply `replace` to each equation, at any depth. Return `jaxpr` itself if none changes."""

    def map_param(item: object) -> object:
        if type(item) is not tuple:
            return map_equations(item, replace) if isinstance(item, Jaxpr) else item
        parts = tuple(map(map_param, item))
        return item if all(map(operator.is_, parts, item)) else parts

    equations = []
    for equation in jaxpr.eqns:
        params = {key: map_param(item) for key, item in equation.params.items()}
        is_unchanged = all(map(operator.is_, params.values(), equation.params.values()))
        equations.append(replace(equation if is_unchanged else equation.replace(params=params)))
    return jaxpr if all(map(operator.is_, equations, jaxpr.eqns)) else jaxpr.replace(eqns=equations)


def replace_with_call(equation: JaxprEqn, function: Callable) -> JaxprEqn:
    """Return `equation` as a `jit` of `function`, which has the same operands and results."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*map(get_aval, equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


def has_library_rule(equation: JaxprEqn) -> bool:
    """Return whether a function with a custom rule is one of JAX's or one of mlefit's."""
    location = get_body(equation.params).debug_info.func_src_info.partition(" at ")[2]
    return bool(get_builtin_rule(equation.params)) or location.startswith(_PACKAGE_DIRECTORY)


def get_library_name(function: Jaxpr) -> str | None:
    """Return the name of a traced function, or None unless it is in one of JAX's libraries."""
    name, _, location = function.debug_info.func_src_info.partition(" at ")
    return name if location.startswith(_LIBRARY_DIRECTORIES) else None


def get_builtin_rule(params: dict[str, Any]) -> str | None:
    """Return the name of a `custom_jvp` rule if it is one of JAX's, which no user can change."""
    return get_library_name(params["jvp_jaxpr_fun"]) if "jvp_jaxpr_fun" in params else None


def remove_rule_params(equation: JaxprEqn) -> dict[str, Any]:
    """Return the parameters of a `custom_jvp_call` or `custom_vjp_call`, less its callables."""
    if equation.primitive.name == "custom_vjp_call":
        return {key: equation.params[key] for key in ("call_jaxpr", "num_consts")}
    return {key: item for key, item in equation.params.items() if key != "jvp_jaxpr_fun"}


def is_dynamic_slice(name: str, params: dict[str, Any]) -> bool:
    """Return whether an operation is a dynamic slice or update, or what `vmap` makes of one."""
    if not name.startswith(("gather", "scatter")):
        return name.startswith(INDEXING)
    numbers = params["dimension_numbers"]
    removed = numbers.collapsed_slice_dims if name == "gather" else numbers.inserted_window_dims
    return params["mode"] == lax.GatherScatterMode.CLIP and not removed


def is_jax_code(code: CodeType) -> bool:
    return code.co_filename.startswith(_JAX_DIRECTORY)


class CallSite:
    """Facts about the Python call behind an equation that its parameters do not record."""

    def __init__(self, equation: JaxprEqn) -> None:
        traceback = equation.source_info.traceback
        codes: list[CodeType] = traceback.raw_frames()[0] if traceback else []
        depth = next((k for k, code in enumerate(codes) if not is_jax_code(code)), len(codes))
        self._jax_functions = [code.co_name for code in codes[:depth]]  # innermost first
        self._caller = next(iter(codes[depth:]), None)

    def find_function(self, names: Container[str]) -> str | None:
        """Return the innermost of JAX's functions around the equation that has one of `names`."""
        return next((name for name in self._jax_functions if name in names), None)

    @property
    def is_in_installed_package(self) -> bool:
        """Whether the caller of JAX is an installed package, such as Diffrax."""
        return self._caller is not None and self._caller.co_filename.startswith(_SITE_PACKAGES)

    @property
    def is_truncating(self) -> bool:
        """Whether it is in a JAX function that drops the indices beyond its result on purpose."""
        names = (name.strip("_") for name in self._jax_functions)
        return not {"nonzero", "repeat", "unique"}.isdisjoint(names)

    @property
    def is_in_linear_solve(self) -> bool:
        """Whether it applies the row permutation of an LU factorisation, which is in range."""
        return "_lu_solve_core" in self._jax_functions

    @property
    def has_clip_mode(self) -> bool:
        """Whether it is `x.at[k].get(mode="clip")`, which for a scalar k traces as `x[k]` does."""
        is_get = self._jax_functions[-1:] == ["get"]
        return is_get and self._caller is not None and "clip" in self._caller.co_consts


@contextlib.contextmanager
def intercept_method(owner: type, name: str, handler: Callable[..., object]) -> Iterator[None]:
    """In this thread, run `handler(original_method, *arguments)` in place of `owner.name`.

    This observes comparisons that JAX answers with a plain False, and so omits from the trace.
    """
    with _interception_lock:
        original, thread = getattr(owner, name), threading.get_ident()

        def dispatch(*arguments: object) -> object:
            is_intercepted = threading.get_ident() == thread
            return handler(original, *arguments) if is_intercepted else original(*arguments)

        setattr(owner, name, dispatch)
        try:
            yield
        finally:
            setattr(owner, name, original)
