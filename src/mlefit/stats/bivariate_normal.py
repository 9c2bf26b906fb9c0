"""Two standard normal variables with the correlation `rho`, as in a bivariate probit."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..special.normal import ndtr
from .common import mask_invalid, vectorise

__all__ = ["cdf"]

# Nodes and weights. Each use takes a copy, since JAX caches the precision of an array it has seen.
_LEGENDRE_RULE = np.polynomial.legendre.leggauss(32)
_LAGUERRE_RULE = np.polynomial.laguerre.laggauss(20)
# From this value of |w| on, the singularities are too far away to limit Laguerre's rule.
_MIN_TAIL_DISTANCE = 2.5
# A normal tail beyond this underflows.
_RANGE = 40.0


@jax.custom_jvp
def _compute_cdf(x: Array, y: Array, rho: Array) -> Array:
    """Integrate the density over the correlation, from -1, 0 or 1, where the result is known.

    With t**2 = (1 + rho) / (1 - rho), a = |x + y| / 2, b = |x - y| / 2 and w = a / t - b t, the
    integrand is exp(-(w**2 + (a + b)**2) / 2) / (pi (1 + t**2)) in t. It starts from the value
    that leaves the least cancellation, so that a small probability keeps its leading digits.
    """
    a, b = jnp.abs(x + y) / 2, jnp.abs(x - y) / 2
    is_degenerate = jnp.abs(rho) == 1.0
    t = jnp.sqrt(jnp.where(is_degenerate, 1.0, (1.0 + rho) / (1.0 - rho)))
    w, factor = a / t - b * t, jnp.exp(-0.5 * (a + b) ** 2) / math.pi
    low, high = jnp.minimum(x, y), jnp.maximum(x, y)
    at_one = ndtr(low)
    at_minus_one = jnp.maximum(at_one - ndtr(-high), 0.0)
    central = at_one * ndtr(high) + factor * _integrate_from_zero(a, b, jnp.log(t))
    tail = factor * _integrate_tail(jnp.where(w > 0.0, a, b), a * b, w * w)
    tail = jnp.where(is_degenerate, 0.0, tail)
    outer = jnp.where(jnp.where(is_degenerate, -rho, w) > 0.0, at_minus_one + tail, at_one - tail)
    return jnp.where(is_degenerate | (jnp.abs(w) > _MIN_TAIL_DISTANCE), outer, central)


def _integrate_from_zero(a: Array, b: Array, log_t: Array) -> Array:
    """Return the integral from t = 1, by Legendre's rule in log(t)."""
    nodes, weights = np.array(_LEGENDRE_RULE)
    t = jnp.exp(log_t[..., None] * ((1 + nodes) / 2))
    w = a[..., None] * (1.0 / t) - b[..., None] * t
    return log_t / 2 * (jnp.exp(-0.5 * w * w) * (t / (1.0 + t * t) * weights)).sum(-1)


def _integrate_tail(a: Array, product: Array, square: Array) -> Array:
    """Return the integral from t = 0 to where w**2 is `square`, by Laguerre's rule in w**2 / 2.

    That up to an infinite t is the same with a and b exchanged. `product` is a b.
    """
    nodes, weights = np.array(_LAGUERRE_RULE)
    squares = square[..., None] + 2 * nodes
    w, root = jnp.sqrt(squares), jnp.sqrt(squares + 4.0 * product[..., None])
    total, twice_a = w + root, 2.0 * a[..., None]  # of which t is the ratio
    terms = total * weights / ((total**2 + twice_a**2) * w * root)
    return 2.0 * a * jnp.exp(-0.5 * square) * terms.sum(-1)


def _compute_slope(x: Array, y: Array, rho: Array) -> Array:
    """Return the derivative of the distribution function in `x`."""
    conditional = (y - rho * x) / jnp.sqrt((1.0 - rho) * (1.0 + rho))
    return jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi) * ndtr(conditional)


def _compute_density(x: Array, y: Array, rho: Array) -> Array:
    variance = (1.0 - rho) * (1.0 + rho)
    exponent = -0.5 * (x * x + (y - rho * x) ** 2 / variance)
    return jnp.exp(exponent) / (2 * math.pi * jnp.sqrt(variance))


_compute_cdf.defjvps(
    lambda dx, _, x, y, rho: dx * _compute_slope(x, y, rho),
    lambda dy, _, x, y, rho: dy * _compute_slope(y, x, rho),
    lambda drho, _, x, y, rho: drho * _compute_density(x, y, rho),
)


@vectorise
def cdf(x: Array, y: Array, rho: Array) -> Array:
    """Return the probability that the first variable is at most `x`, and the second at most `y`."""
    x, y = (jnp.where(jnp.abs(z) > _RANGE, jnp.sign(z) * _RANGE, z) for z in (x, y))
    return mask_invalid(_compute_cdf(x, y, rho), jnp.abs(rho) <= 1.0)
