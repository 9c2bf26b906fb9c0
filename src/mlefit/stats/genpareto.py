"""The generalised Pareto distribution, which is the exponential at `c` = 0."""

import jax.numpy as jnp
from jax import Array

from .common import (
    Operand,
    apply_shape,
    complement_log,
    exponentiate,
    invert_shape,
    mask_invalid,
    mask_support,
    standardise,
    vectorise,
)

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _compute_hazard(x: Array, c: Array, loc: Operand, scale: Operand) -> tuple[Array, Array, Array]:
    """Return the cumulative hazard, and where `x` is below and above the support."""
    hazard, is_outside = apply_shape(standardise(x, loc, scale), c)
    return hazard, x < loc, is_outside


@vectorise
def logpdf(x: Array, c: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the log-density at `x`."""
    hazard, *sides = _compute_hazard(x, c, loc, scale)
    value = -(1.0 + c) * hazard - jnp.log(scale)
    return mask_invalid(mask_support(value, x, (-jnp.inf, -jnp.inf), *sides), scale > 0.0)


@vectorise
def logcdf(x: Array, c: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the logarithm of `cdf`."""
    hazard, _, is_above = _compute_hazard(x, c, loc, scale)
    value = complement_log(jnp.where(hazard <= 0.0, -1.0, -hazard))
    return mask_invalid(mask_support(value, x, (-jnp.inf, 0.0), x <= loc, is_above), scale > 0.0)


@vectorise
def logsf(x: Array, c: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the logarithm of `sf`."""
    hazard, *sides = _compute_hazard(x, c, loc, scale)
    return mask_invalid(mask_support(-hazard, x, (0.0, -jnp.inf), *sides), scale > 0.0)


@vectorise
def ppf(q: Array, c: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the quantile of the probability `q`."""
    return mask_invalid(loc + scale * invert_shape(-jnp.log1p(-q), c), (scale > 0.0) & (q >= 0.0))


pdf = exponentiate(logpdf, "pdf", "Return the density at `x`.")
cdf = exponentiate(logcdf, "cdf", "Return the probability of a value up to `x`.")
sf = exponentiate(logsf, "sf", "Return the probability of a value above `x`.")
