"""The incomplete gamma and beta functions and their inverses, with every shape derivative.

One primitive stands for a function or for a derivative of it, so that the row kernel can treat it
as any other elementwise operation. Another stands for an inverse, and is differentiated implicitly.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from . import jax_compat
from .gamma_differences import betaln
from .jax_compat import Jaxpr, JaxprEqn, Zero

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "igamma": lax.igamma,
    "igammac": lax.igammac,
    "regularized_incomplete_beta": lax.betainc,
}
# For each function of `jax.scipy.special`, the one that it inverts.
_INVERTED = {
    "gammaincinv": "igamma",
    "gammainccinv": "igammac",
    "betaincinv": "regularized_incomplete_beta",
}
# The usual test of convergence fails at integer shapes, where a continued fraction ends early and
# its derivatives do not. So the terms are counted beforehand: these, and more for large shapes.
_MIN_GAMMA_TERM_COUNT, _MIN_BETA_TERM_COUNT, _MAX_TERM_COUNT = 50, 60, 100_000
# The gamma's series is used up to x = shape + this. Its continued fraction is slow below that.
_SERIES_MARGIN = 2.5


def _recur_backward(step: Callable[[Array, Array], Array], term_counts: Array) -> Array:
    """Run `tail = step(n, tail)` from the last term down to the first, which is stable."""
    term_counts = lax.stop_gradient(jnp.where(jnp.isfinite(term_counts), term_counts, 0.0))
    count = jnp.minimum(jnp.max(term_counts, initial=0), _MAX_TERM_COUNT).astype(int)
    zero = jnp.zeros_like(term_counts)
    return lax.fori_loop(0, count, lambda k, tail: step((count - k).astype(tail.dtype), tail), zero)


def _compute_gamma_tail(a: Array, x: Array) -> Array:
    """Return P(a, x) by its series, or P - 1 by Legendre's fraction, so that no digit is lost."""
    is_low = x < a + _SERIES_MARGIN

    def add_term(n: Array, tail: Array) -> Array:
        numerator = jnp.where(is_low, x * (1 + tail), n * (n - a))
        return numerator / jnp.where(is_low, a + n, x + 2 * n + 1 - a - tail)

    tail = _recur_backward(add_term, _MIN_GAMMA_TERM_COUNT + 10 * jnp.sqrt(a))
    factor = jnp.exp(a * jnp.log(x) - x - lax.lgamma(a + 1))
    return factor * jnp.where(is_low, 1 + tail, -a / jnp.where(is_low, 1, x + 1 - a - tail))


def _compute_beta_tail(a: Array, b: Array, x: Array) -> Array:
    """Return I(a, b, x) or I - 1, whichever is the smaller tail, by its continued fraction."""
    factor = jnp.exp(a * jnp.log(x) + b * jnp.log1p(-x) - betaln(a, b))
    is_low = x < (a + 1) / (a + b + 2)
    a, b, x = jnp.where(is_low, a, b), jnp.where(is_low, b, a), jnp.where(is_low, x, 1 - x)

    def add_term(m: Array, tail: Array) -> Array:
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        return m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m) * (1 + odd / (1 + tail)))

    tail = _recur_backward(add_term, _MIN_BETA_TERM_COUNT + 3 * jnp.sqrt(jnp.minimum(a, b)))
    return jnp.where(is_low, factor, -factor) / (a * (1 - (a + b) * x / ((a + 1) * (1 + tail))))


def _compute_gamma_density(a: Array, x: Array) -> Array:
    return jnp.exp((a - 1) * jnp.log(x) - x - lax.lgamma(a))


def _compute_beta_density(a: Array, b: Array, x: Array) -> Array:
    return jnp.exp((a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x) - betaln(a, b))


def _compute_partial(function: Callable, k: int, *args: Array) -> Array:
    """Return the derivative of the elementwise `function` in its argument `k`, at `args`."""
    primal, tangent = args[k], jnp.ones_like(args[k])
    return jax.jvp(lambda value: function(*args[:k], value, *args[k + 1 :]), [primal], [tangent])[1]


def _evaluate_derivative(*args: Array, function: str, orders: tuple[int, ...]) -> Array:
    """Return the derivative of `function` that has `orders` in the shapes, and then in x."""
    *shapes, x = jnp.broadcast_arrays(*args)
    if not any(orders):
        return _FUNCTIONS[function](*shapes, x)
    is_beta = len(shapes) == 2
    tail = _compute_beta_tail if is_beta else _compute_gamma_tail
    density = _compute_beta_density if is_beta else _compute_gamma_density
    derivative: Callable = density if orders[-1] else tail
    for k, order in enumerate((*orders[:-1], orders[-1] - 1)):
        for _ in range(order):
            derivative = functools.partial(_compute_partial, derivative, k)
    # At either end the function is constant in the shapes, and a censoring limit often lies there.
    is_endpoint = (x == 0) | (x == (1 if is_beta else jnp.inf))
    result = jnp.where(is_endpoint, 0.0, derivative(*shapes, jnp.where(is_endpoint, 0.5, x)))
    return -result if function == "igammac" else result


def _apply_jvp(args: list[Array], tangents: list, *, function: str, orders: tuple) -> tuple:
    bind = functools.partial(incomplete_p.bind, *args, function=function)
    parts = [
        bind(orders=(*orders[:k], orders[k] + 1, *orders[k + 1 :])) * tangent
        for k, tangent in enumerate(tangents)
        if type(tangent) is not Zero
    ]
    return bind(orders=orders), functools.reduce(jnp.add, parts)


incomplete_p = jax_compat.define_elementwise_primitive(
    "incomplete", jax.jit(_evaluate_derivative, static_argnames=("function", "orders")), _apply_jvp
)


def _evaluate_inverse(*args: Array, function: str) -> Array:
    return getattr(special, function)(*args)


def _differentiate_inverse(args: list[Array], tangents: list, *, function: str) -> tuple:
    """Differentiate F(shapes, x) = y implicitly."""
    *shapes, _ = args
    x = quantile_p.bind(*args, function=function)
    is_endpoint = (x == 0) | (x == (1 if len(shapes) == 2 else jnp.inf))
    interior = jnp.where(is_endpoint, 0.5, x)

    def compute_partial(k: int) -> Array:
        orders = tuple(int(j == k) for j in range(len(args)))
        operands = jnp.broadcast_arrays(*shapes, interior)
        return incomplete_p.bind(*operands, function=_INVERTED[function], orders=orders)

    def compute_slope(k: int) -> Array:
        if k < len(shapes):  # An end of the support does not move with the shapes.
            return jnp.where(is_endpoint, 0.0, -compute_partial(k) / density)
        return jnp.where(is_endpoint, jnp.nan, 1.0 / density)

    density = compute_partial(len(shapes))
    parts = [compute_slope(k) * t for k, t in enumerate(tangents) if type(t) is not Zero]
    return x, functools.reduce(jnp.add, parts)


quantile_p = jax_compat.define_elementwise_primitive(
    "quantile", _evaluate_inverse, _differentiate_inverse
)


def _match_inverse(equation: JaxprEqn) -> str | None:
    """Return the name of the inverse that `equation` calls, if its operands simply broadcast."""
    if jax_compat.get_builtin_rule(equation.params) not in jax_compat.INVERSE_RULES:
        return None
    shape = jax_compat.get_aval(equation.outvars[0]).shape
    shapes = [jax_compat.get_aval(var).shape for var in equation.invars]
    is_aligned = shape in shapes and all(part == shape[len(shape) - len(part) :] for part in shapes)
    return jax_compat.CallSite(equation).find_function(_INVERTED) if is_aligned else None


def _bind_inverse(function: str, *args: Array) -> Array:
    return quantile_p.bind(*jnp.broadcast_arrays(*args), function=function)


def replace_incomplete_functions(jaxpr: Jaxpr) -> Jaxpr:
    """Return `jaxpr` with JAX's incomplete functions and inverses replaced by these primitives."""

    def replace_primitive(equation: JaxprEqn) -> JaxprEqn:
        if function := _match_inverse(equation):
            inverse = functools.partial(_bind_inverse, function)
            return jax_compat.replace_with_call(equation, inverse)
        if (name := equation.primitive.name) not in _FUNCTIONS:
            return equation
        params = {"function": name, "orders": (0,) * len(equation.invars)}
        return equation.replace(primitive=incomplete_p, params=params)

    return jax_compat.map_equations(jaxpr, replace_primitive)
