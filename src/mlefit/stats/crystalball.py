"""The Crystal Ball distribution: a Gaussian with a tail of power `m` > 1 below -`beta` < 0."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from ..special.normal import log_ndtr, ndtr
from .common import (
    Operand,
    complement_log,
    divide_log1p,
    exponentiate,
    invert_shape,
    mask_invalid,
    mask_support,
    standardise,
    vectorise,
)

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def _compute_masses(beta: Array, m: Array) -> tuple[Array, Array]:
    """Return the log of the tail's mass, and the total mass less 1, in units of the Gaussian's."""
    log_tail = jnp.log1p(1.0 / (m - 1.0)) - jnp.log(beta) - 0.5 * beta**2 - _LOG_ROOT_TWO_PI
    return log_tail, jnp.exp(log_tail) - ndtr(-beta)


def _compute_decay(z: Array, beta: Array, m: Array) -> Array:
    """Return the decrease of the log-density from -`beta` down to `z`, or 0 above -`beta`."""
    distance = beta * jnp.where(z < -beta, -beta - z, 0.0)
    return distance * divide_log1p(distance / m)


def _compute_log_tails(z: Array, beta: Array, m: Array) -> tuple[Array, Array]:
    """Return the logarithms of the lower and the upper tail at `z`."""
    (log_tail, excess), is_in_tail = _compute_masses(beta, m), z < -beta
    lower = log_tail - (1.0 - 1.0 / m) * _compute_decay(z, beta, m)
    direct = jnp.where(is_in_tail, lower, log_ndtr(-z)) - jnp.log1p(excess)
    other = complement_log(direct)
    return jnp.where(is_in_tail, direct, other), jnp.where(is_in_tail, other, direct)


def _is_valid(beta: Array, m: Array, scale: Operand) -> Array:
    return (beta > 0.0) & (m > 1.0) & (scale > 0.0)


@vectorise
def logpdf(x: Array, beta: Array, m: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the log-density at `x`."""
    z = standardise(x, loc, scale)
    value = -0.5 * jnp.where(z < -beta, beta, z) ** 2 - _compute_decay(z, beta, m)
    value -= jnp.log1p(_compute_masses(beta, m)[1]) + _LOG_ROOT_TWO_PI + jnp.log(scale)
    return mask_invalid(mask_support(value, x, (-jnp.inf, -jnp.inf)), _is_valid(beta, m, scale))


@vectorise
def logcdf(x: Array, beta: Array, m: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the logarithm of `cdf`."""
    value, _ = _compute_log_tails(standardise(x, loc, scale), beta, m)
    return mask_invalid(mask_support(value, x, (-jnp.inf, 0.0)), _is_valid(beta, m, scale))


@vectorise
def logsf(x: Array, beta: Array, m: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the logarithm of `sf`."""
    _, value = _compute_log_tails(standardise(x, loc, scale), beta, m)
    return mask_invalid(mask_support(value, x, (0.0, -jnp.inf)), _is_valid(beta, m, scale))


@vectorise
def ppf(q: Array, beta: Array, m: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the quantile of the probability `q`."""
    log_tail, excess = _compute_masses(beta, m)
    depth = log_tail - jnp.log1p(excess) - jnp.log(q)
    is_in_tail = depth > 0.0
    distance = invert_shape(jnp.where(is_in_tail, depth, 0.0), 1.0 / (m - 1.0)) * m / (m - 1.0)
    # The Gaussian's mass on the nearer side, which keeps the digits of either tail.
    below, above = q - (1.0 - q) * excess, (1.0 - q) * (1.0 + excess)
    core = ndtri(jnp.where(is_in_tail, 0.5, jnp.where(below < above, below, above)))
    z = jnp.where(is_in_tail, -beta - distance / beta, jnp.where(below < above, core, -core))
    return mask_invalid(loc + scale * z, _is_valid(beta, m, scale) & (q >= 0.0))


pdf = exponentiate(logpdf, "pdf", "Return the density at `x`.")
cdf = exponentiate(logcdf, "cdf", "Return the probability of a value up to `x`.")
sf = exponentiate(logsf, "sf", "Return the probability of a value above `x`.")
