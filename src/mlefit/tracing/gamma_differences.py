"""lgamma(x + a) - lgamma(x) and the log beta function, with derivatives that do not cancel.

One elementwise primitive stands for these and for their parts, by its parameter `function`. A part
is an opcode of the IR, and the IR expands the others, so that work on x alone is not done by row.
"""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..special import elementary, gamma
from . import jax_compat
from .jax_compat import Zero


def _bind_function(function: str, *args: Array | float) -> Array:
    """Apply the primitive. An argument that is not a scalar gets the rank of the result."""
    arrays = [jnp.asarray(arg, float) for arg in args]
    rank = max(array.ndim for array in arrays)
    arrays = [lax.broadcast_to_rank(array, rank) if array.ndim else array for array in arrays]
    return gamma_function_p.bind(*arrays, function=function)


def subtract_lgammas(x: Array, a: Array) -> Array:
    """Return lgamma(x + a) - lgamma(x), which is accurate however large `x` is."""
    return _bind_function("lgamma_difference", x, a)


def betaln(a: Array, b: Array) -> Array:
    return _bind_function("betaln", a, b)


def _expand_difference(excess: str, x: Array, a: Array) -> Array:
    x, a = lax.stop_gradient((x, a))
    w = jnp.maximum(x, gamma.MIN_STIRLING)
    shared = w, 1.0 / w, _bind_function("log", w)
    return _bind_function(excess, x + a, a, *shared) - _bind_function(excess, x, 0.0, *shared)


def _expand_betaln(a: Array, b: Array) -> Array:
    a, b = lax.stop_gradient((a, b))
    # Selecting last lets the work on data, or on a parameter alone, be hoisted.
    with_large_b = _bind_function("lgamma", a) - subtract_lgammas(b, a)
    return jnp.where(a < b, with_large_b, _bind_function("lgamma", b) - subtract_lgammas(a, b))


# The values of the functions that are not opcodes. They have no derivatives.
EXPANSIONS: dict[str, Callable[..., Array]] = {
    "lgamma_difference": partial(_expand_difference, "lgamma_excess"),
    "digamma_difference": partial(_expand_difference, "digamma_excess"),
    "trigamma_difference": partial(_expand_difference, "trigamma_excess"),
    "betaln": _expand_betaln,
}
_IMPLEMENTATIONS: dict[str, Callable[..., Array]] = {
    **EXPANSIONS,
    **gamma.EXCESS_FUNCTIONS,
    "log": elementary.log,
    "lgamma": gamma.lgamma,
    "digamma": gamma.digamma,
    "trigamma": gamma.trigamma,
}


def _compute_tetragamma(x: Array) -> Array:
    return lax.polygamma(jnp.full_like(x, 2.0), x)


# The partial derivative in each argument.
_PARTIALS: dict[str, tuple[Callable[..., Array], ...]] = {
    "lgamma_difference": (
        partial(_bind_function, "digamma_difference"),
        lambda x, a: _bind_function("digamma", x + a),
    ),
    "digamma_difference": (
        partial(_bind_function, "trigamma_difference"),
        lambda x, a: _bind_function("trigamma", x + a),
    ),
    "trigamma_difference": (
        lambda x, a: _compute_tetragamma(x + a) - _compute_tetragamma(x),
        lambda x, a: _compute_tetragamma(x + a),
    ),
    "betaln": (
        lambda a, b: -_bind_function("digamma_difference", a, b),
        lambda a, b: -_bind_function("digamma_difference", b, a),
    ),
    "digamma": (partial(_bind_function, "trigamma"),),
    "trigamma": (_compute_tetragamma,),
}


def _evaluate_function(*args: Array, function: str) -> Array:
    return _IMPLEMENTATIONS[function](*args)


def _apply_jvp(args: list[Array], tangents: list, *, function: str) -> tuple[Array, Array]:
    pairs = zip(_PARTIALS[function], tangents, strict=True)
    parts = [differentiate(*args) * dx for differentiate, dx in pairs if type(dx) is not Zero]
    return _bind_function(function, *args), reduce(jnp.add, parts)


gamma_function_p = jax_compat.define_elementwise_primitive(
    "gamma_function", jax.jit(_evaluate_function, static_argnames="function"), _apply_jvp
)
