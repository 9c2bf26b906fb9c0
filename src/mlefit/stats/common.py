"""The calling convention of the distributions, and the stable forms that several of them use.

A branch of `where` that is not taken gets a harmless operand, since reverse mode multiplies its
derivative by 0.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..jax_settings import use_jax_settings
from ..special.elementary import polyval
from ..tracing.jax_compat import Tracer
from ..tracing.univariate import mark_univariate

type Function = Callable[..., Any]
type Operand = Array | float  # for an argument that has a default

# Within this of 0, a ratio is taken from its series. Beyond it, the second derivative of the
# closed form loses fewer than four digits.
_SERIES_RANGE = 0.1
_ATANH_SERIES = [2 / (2 * k + 1) for k in range(8)]
_EXPM1_SERIES = [1 / math.factorial(k + 1) for k in range(11)]


def vectorise(function: Callable[..., Array]) -> Function:
    """Pass `function` float arrays of one shape. Unless one is traced, return NumPy's float64."""
    signature = inspect.signature(function)

    @jax.jit
    def compute(*arrays: Array) -> Array:
        return function(*jnp.broadcast_arrays(*(jnp.asarray(x, float) for x in arrays)))

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Array | np.ndarray:
        (bound := signature.bind(*args, **kwargs)).apply_defaults()
        # A copy, since JAX caches its conversion of a NumPy array, which may be to float32.
        arrays = [x if isinstance(x, Tracer) else np.array(x, float) for x in bound.args]
        if any(isinstance(x, Tracer) for x in arrays):
            return compute(*arrays)
        with use_jax_settings(), jax.ensure_compile_time_eval():
            return np.array(compute(*arrays))[()]

    return call


def exponentiate(log_function: Function, name: str, docstring: str) -> Function:
    """Return the exponential of a vectorised `log_function`, with the same arguments."""

    @functools.wraps(log_function)
    def function(*arrays: Array) -> Array:
        return jnp.exp(log_function(*arrays))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = docstring
    return vectorise(function)


def standardise(x: Array, loc: Operand, scale: Operand) -> Array:
    """Return (x - loc) / scale. An infinite `x`, as a censoring limit is, counts as 0."""
    return (jnp.where(jnp.isinf(x), 0.0, x) - loc) / scale


def mask_support(
    value: Array,
    x: Array,
    limits: tuple[float, float],
    is_below: Array | bool = False,
    is_above: Array | bool = False,
) -> Array:
    """Return `value`, or the `limits` below and above the support, and at an infinite `x`."""
    value = jnp.where(is_below, limits[0], jnp.where(is_above, limits[1], value))
    return jnp.where(x == -jnp.inf, limits[0], jnp.where(x == jnp.inf, limits[1], value))


def mask_invalid(value: Array, is_valid: Array | bool) -> Array:
    return jnp.where(is_valid, value, jnp.nan)


def divide_log1p(u: Array) -> Array:
    """Return log1p(u) / u, which is 1 at 0, for `u` above -1."""
    is_small = jnp.abs(u) < _SERIES_RANGE
    small, large = jnp.where(is_small, u, 0.0), jnp.where(is_small, 1.0, u)
    inverse = 1.0 / (2.0 + small)
    series = inverse * polyval(_ATANH_SERIES, (small * inverse) ** 2)
    return mark_univariate(u, jnp.where(is_small, series, jnp.log1p(large) / large))


def divide_expm1(u: Array) -> Array:
    """Return expm1(u) / u, which is 1 at 0."""
    is_small = jnp.abs(u) < _SERIES_RANGE
    small, large = jnp.where(is_small, u, 0.0), jnp.where(is_small, 1.0, u)
    value = jnp.where(is_small, polyval(_EXPM1_SERIES, small), jnp.expm1(large) / large)
    return mark_univariate(u, value)


def complement_log(log_probability: Array) -> Array:
    """Return log(1 - p) from log(p), with the digits of either tail."""
    is_large = log_probability > -math.log(2)
    large = jnp.where(is_large, log_probability, -1.0)
    small = jnp.where(is_large, -1.0, log_probability)
    return jnp.where(is_large, jnp.log(-jnp.expm1(large)), jnp.log1p(-jnp.exp(small)))


def apply_shape(z: Array, shape: Array) -> tuple[Array, Array]:
    """Return log1p(shape * z) / shape, and where that is undefined."""
    is_outside = shape * z <= -1.0
    return z * divide_log1p(jnp.where(is_outside, 0.0, shape * z)), is_outside


def invert_shape(t: Array, shape: Array) -> Array:
    """Return expm1(shape * t) / shape. An infinite `t` gives an end of the support."""
    is_infinite, is_bounded = jnp.isinf(t), shape * jnp.sign(t) < 0.0
    end = jnp.where(is_bounded, -1.0 / jnp.where(is_infinite & is_bounded, shape, 1.0), t)
    finite = jnp.where(is_infinite, 0.0, t)
    return jnp.where(is_infinite, end, finite * divide_expm1(shape * finite))
