"""Log-gamma and its derivatives by Stirling's series, vectorisable like those of `elementary`."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .elementary import apply_if, log1p_in_domain, log_of_positive, polyval, sinpi

# Stirling's series reaches full precision from here on, with these Bernoulli numbers B2 to B18.
MIN_STIRLING = 8.0
_BERNOULLI = (
    1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798
)  # fmt: skip
LGAMMA_SERIES = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(_BERNOULLI[:-1])]
_DIGAMMA_SERIES = [b / (2 * k + 2) for k, b in enumerate(_BERNOULLI[:-1])]
_TABLE_SIZE = 2048


class _StirlingTerms:
    """The terms that lgamma, digamma and trigamma share, which XLA then computes once.

    A negative x is reflected to 1 - x. A small one is shifted up by eight, at the cost of the
    product x (x + 1) ... (x + 7), whose factors pair up as u, u + 6, u + 10, u + 12.
    `reciprocal` is one over that product, and `first` and `second` are its derivatives.
    """

    def __init__(self, x: Array) -> None:
        x = jnp.where(x < 0.0, 1.0 - x, x)
        self.is_shifted = x < MIN_STIRLING
        self.z = jnp.where(self.is_shifted, x + MIN_STIRLING, x)
        self.inverse = 1.0 / self.z
        u, du = x * (x + 7.0), 2.0 * x + 7.0
        dp = polyval((720.0, 504.0, 84.0, 4.0), u)
        product = jnp.where(self.is_shifted, u * polyval((720.0, 252.0, 28.0, 1.0), u), 1.0)
        self.reciprocal = 1.0 / product
        self.first = dp * du
        self.second = polyval((504.0, 168.0, 12.0), u) * du * du + 2.0 * dp

    def compute_lgamma_remainder(self) -> Array:
        """Return lgamma(x) - (z - 1/2) (log(z) - 1)."""
        series = self.inverse * polyval(LGAMMA_SERIES, self.inverse * self.inverse)
        return series + (math.log(2 * math.pi) - 1) / 2 + log_of_positive(self.reciprocal)

    def compute_digamma_remainder(self) -> Array:
        """Return digamma(x) - log(z)."""
        square = self.inverse * self.inverse
        series = self.inverse * -0.5 - square * polyval(_DIGAMMA_SERIES, square)
        return series - jnp.where(self.is_shifted, self.first * self.reciprocal, 0.0)

    def compute_trigamma_remainder(self) -> Array:
        """Return trigamma(x) - 1 / z."""
        square = self.inverse * self.inverse
        shift = (self.first * self.reciprocal) ** 2 - self.second * self.reciprocal
        series = square * (0.5 + self.inverse * polyval(_BERNOULLI, square))
        return series + jnp.where(self.is_shifted, shift, 0.0)


def _reflect(order: int, x: Array, value: Array) -> Array:
    """Return the derivative of log-gamma of `order` at `x` <= 0, from its `value` at 1 - x."""
    fraction = x - jnp.floor(x + 0.5)
    if order == 0:
        reflected = -log_of_positive(jnp.abs(sinpi(fraction)) / math.pi) - value
        return jnp.where(fraction == 0.0, jnp.inf, jnp.where(x == -jnp.inf, jnp.inf, reflected))
    if order == 1:
        reflected = value - math.pi * sinpi(0.5 - jnp.abs(fraction)) / sinpi(fraction)
        return jnp.where(fraction == 0.0, jnp.where(x == 0.0, -1.0 / x, jnp.nan), reflected)
    return jnp.where(fraction == 0.0, jnp.inf, (math.pi / sinpi(fraction)) ** 2 - value)


def _extend_domain(order: int, x: Array, value: Array, omitted: Array | float = 0.0) -> Array:
    """Correct `value` where `x` is not positive and finite. It lacks the term `omitted`."""

    def extend() -> Array:
        at_inf, reflected = jnp.inf if order < 2 else 0.0, _reflect(order, x, value + omitted)
        return jnp.where(is_valid, value, jnp.where(x > 0.0, at_inf, reflected) - omitted)

    # Few models have such arguments, and the reflection is a third of the work.
    is_valid = (x > 0.0) & (x < jnp.inf)
    return apply_if(~is_valid, extend, value)


@jax.custom_jvp
@jax.jit
def lgamma(x: Array) -> Array:
    g = _StirlingTerms(x)
    value = (g.z - 0.5) * (log_of_positive(g.z) - 1.0) + g.compute_lgamma_remainder()
    return _extend_domain(0, x, jnp.where((x == 1.0) | (x == 2.0), 0.0, value))


@jax.custom_jvp
@jax.jit
def digamma(x: Array) -> Array:
    g = _StirlingTerms(x)
    return _extend_domain(1, x, log_of_positive(g.z) + g.compute_digamma_remainder())


@jax.custom_jvp
@jax.jit
def trigamma(x: Array) -> Array:
    g = _StirlingTerms(x)
    return _extend_domain(2, x, g.inverse + g.compute_trigamma_remainder())


@jax.jit
def look_up_lgamma(x: Array) -> Array:
    """Return lgamma(x), from a table if all of `x` are small counts, as data usually is."""
    table = np.array([math.inf, *map(math.lgamma, range(1, _TABLE_SIZE))])
    is_in_table = ((x >= 0.0) & (x < _TABLE_SIZE) & (jnp.floor(x) == x)).all()
    look_up = partial(jnp.asarray(table).at[x.astype(jnp.uint32)].get, mode="promise_in_bounds")
    return lax.cond(is_in_table, look_up, lambda: lgamma(x))


def _compute_excess(
    order: int, total: Array, a: Array, w: Array, inverse: Array, log_w: Array
) -> Array:
    """Return the derivative of log-gamma of `order` at x + a, less its leading term at w.

    That term of Stirling's series is all that is large, so two results at one w do not cancel.
    `total` is x + a. w = max(x, MIN_STIRLING), its `inverse` and `log_w` often serve all rows.
    """
    g = _StirlingTerms(total)
    # z - w lacks the digits of `a` that x + a has rounded away.
    distance = jnp.where((total >= MIN_STIRLING) & (w > MIN_STIRLING), a, g.z - w)
    ratio = distance * inverse
    if order == 0:
        value = (g.z - 0.5) * log1p_in_domain(ratio) + distance * (log_w - 1.0)
        value += g.compute_lgamma_remainder()
    elif order == 1:
        value = log1p_in_domain(ratio) + g.compute_digamma_remainder()
    else:
        value = g.compute_trigamma_remainder() - ratio * g.inverse
    return _extend_domain(order, total, value, ((w - 0.5) * (log_w - 1.0), log_w, inverse)[order])


EXCESS_FUNCTIONS: dict[str, Callable[..., Array]] = {
    f"{name}_excess": jax.jit(partial(_compute_excess, order))
    for order, name in enumerate(("lgamma", "digamma", "trigamma"))
}

lgamma.defjvps(lambda dx, _, x: dx * digamma(x))
digamma.defjvps(lambda dx, _, x: dx * trigamma(x))
trigamma.defjvps(lambda dx, _, x: dx * lax.polygamma(jnp.full_like(x, 2.0), x))
