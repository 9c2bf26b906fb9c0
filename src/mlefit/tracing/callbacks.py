"""Pass 64-bit numbers through a user's `pure_callback` without rounding.

It runs on a thread of XLA's, where only JAX's global mode holds. In 32-bit mode JAX would round
its arguments and reject its results, so both are passed as pairs of 32-bit words.
"""

from collections.abc import Callable

import jax
import numpy as np
from jax import Array, lax

from . import jax_compat
from .jax_compat import JaxprEqn, jaxpr_as_fun, map_equations


def _is_64_bit(dtype: np.dtype) -> bool:
    return dtype.kind in "fiu" and dtype.itemsize == 8


def _split_words(array: Array) -> Array:
    return lax.bitcast_convert_type(array, np.uint32) if _is_64_bit(array.dtype) else array


def _call_host(*arrays: Array, callback: Callable, result_avals: tuple, **_: object) -> list[Array]:
    """Run `callback` on `arrays`, with each 64-bit number transferred as two 32-bit words."""
    dtypes = [array.dtype for array in arrays]

    def run_callback(*words: np.ndarray) -> list[np.ndarray]:
        args = [np.array(w).view(t)[..., 0] if _is_64_bit(t) else w for w, t in zip(words, dtypes)]
        with jax.enable_x64(True):
            results = [np.array(x, aval.dtype) for x, aval in zip(callback(*args), result_avals)]
        return [
            np.ascontiguousarray(x[..., None]).view(np.uint32) if _is_64_bit(x.dtype) else x
            for x in results
        ]

    specs = [jax.eval_shape(_split_words, aval) for aval in result_avals]
    words = jax.pure_callback(run_callback, specs, *map(_split_words, arrays))
    return [
        lax.bitcast_convert_type(array, aval.dtype) if _is_64_bit(aval.dtype) else array
        for array, aval in zip(words, result_avals)
    ]


_primitive = jax_compat.Primitive("wide_callback")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, result_avals, **__: result_avals)
jax_compat.register_lowering(_primitive, jax_compat.lower_fun(_call_host), cacheable=False)


def widen_callbacks(traced: jax.stages.Traced) -> Callable | None:
    """Return `traced` as a function whose callbacks keep 64 bits, or None if it has no callback."""

    def replace_callback(equation: JaxprEqn) -> JaxprEqn:
        is_callback = equation.primitive.name == "pure_callback"
        return equation.replace(primitive=_primitive) if is_callback else equation

    original = traced.jaxpr
    if (jaxpr := map_equations(original, replace_callback)) is original:
        return None
    evaluate, structure = jaxpr_as_fun(jaxpr), jax.tree.structure(traced.out_info)
    return lambda *arguments: jax.tree.unflatten(structure, evaluate(*jax.tree.leaves(arguments)))
