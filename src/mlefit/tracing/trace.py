"""Trace a function on every call, and share one `Program` among all equal traces."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import jax
import numpy as np

from ..caching import LruCache
from ..precision import is_rounded
from .cancellation import remove_cancellations
from .fingerprint import compute_fingerprint, digest_array
from .incomplete_gamma_beta import replace_incomplete_functions
from .jax_compat import (
    DebugInfo,
    Jaxpr,
    JaxprEqn,
    Literal,
    ShapedArray,
    Tracer,
    Var,
    convert_constvars_jaxpr,
    get_aval,
    get_body,
    map_equations,
    trace_to_jaxpr_dynamic,
    wrap_init,
)
from .padding import Padding
from .program import Program

# Each holds a few compiled functions, so a notebook whose model is edited for days stays small.
_programs: LruCache[Program] = LruCache(64)


def trace_program(
    function: Callable,
    specs: Sequence[ShapedArray | jax.ShapeDtypeStruct | np.ndarray],
    nonnegative: tuple[bool, ...],
    padding: Padding | None,
    point_counts: tuple[int, ...] = (),
    is_literal: bool = False,
    map_constant: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[Program, list[np.ndarray]]:
    """Return the program of `function(coordinates, *arrays)`, and the arrays that it closes over.

    It returns a list. It is traced on every call, so that a changed global is always seen.
    `point_counts` has the number of quadrature points of each latent array; those come first.
    `map_constant` replaces each rounded literal, and each array that a nested `jit` holds.
    """
    jaxpr = _trace_flat(function, [ShapedArray(spec.shape, spec.dtype) for spec in specs])
    if map_constant:
        jaxpr = map_equations(jaxpr, partial(_map_embedded_constants, map_constant))
    constants = [
        np.asarray(x) if isinstance(x.dtype, np.dtype) and not isinstance(x, Tracer) else x
        for x in jaxpr.consts
    ]
    duplicates = _find_duplicates(constants) if point_counts else ()
    local_key: list[Hashable] = [is_literal]
    key = compute_fingerprint(jaxpr, local_key), nonnegative, padding, point_counts, duplicates

    def build_program() -> Program:
        # It must not retain the user's arrays, whose precision JAX fixes for as long as they live.
        program = Program(
            replace_incomplete_functions(jaxpr), latent_count=len(point_counts), key=key,
            rewrite=padding.apply if padding else None, duplicates=duplicates,
            is_literal=is_literal, original=jaxpr.replace(consts=[]), nonnegative=nonnegative,
        )  # fmt: skip
        if not is_literal:
            program.ops = remove_cancellations(program.ops, program.outputs)
        return program

    return _programs.get_or_create((key, *local_key), build_program), constants


def _trace_flat(function: Callable, avals: Sequence[ShapedArray]) -> Jaxpr:
    """Do as `jax.make_jaxpr` does for a function from arrays to a list of arrays.

    That one goes through `jit`, whose overhead is a fifth of a small fit.
    """
    wrapped = wrap_init(function, debug_info=DebugInfo("mlefit", "the log-likelihood", None, None))
    jaxpr, _, constants = trace_to_jaxpr_dynamic(wrapped, avals)
    return convert_constvars_jaxpr(jaxpr).with_consts(constants)


def get_rounded_literal(var: Var | Literal) -> np.ndarray | None:
    """Return the value of `var` if it is a literal that was rounded to less than float64."""
    if isinstance(var, Literal) and jax.dtypes.issubdtype(get_aval(var).dtype, np.floating):
        return value if is_rounded(value := np.asarray(var.val, get_aval(var).dtype)) else None
    return None


def _map_embedded_constants(map_constant: Callable, equation: JaxprEqn) -> JaxprEqn:
    if equation.primitive.name == "jit" and (body := get_body(equation.params)).consts:
        mapped = body.replace(consts=list(map(map_constant, body.consts)))
        params = {key: mapped if item is body else item for key, item in equation.params.items()}
        equation = equation.replace(params=params)
    invars = [
        var if (x := get_rounded_literal(var)) is None else Literal(map_constant(x), var.aval)
        for var in equation.invars
    ]
    return equation if invars == equation.invars else equation.replace(invars=invars)


def _find_duplicates(constants: list[np.ndarray]) -> tuple[int, ...]:
    """Return the index of each array's first occurrence. JAX copies an index array at each use."""
    first_indices: dict[Hashable, int] = {}
    digests = map(digest_array, constants)
    return tuple(first_indices.setdefault(digest, k) for k, digest in enumerate(digests))
