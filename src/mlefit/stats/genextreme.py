"""The generalised extreme-value distribution, which is Gumbel's at `c` = 0.

As in SciPy, `c` is minus the usual shape, so a negative `c` gives a heavy upper tail.
"""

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

# Beyond this Gumbel variate on either side, the tail is its leading term to rounding.
_TAIL_START = 40.0


def _finish(
    value: Array, x: Array, c: Array, scale: Operand, is_outside: Array, limits: tuple[float, float]
) -> Array:
    masked = mask_support(value, x, limits, is_outside & (c < 0.0), is_outside)
    return mask_invalid(masked, scale > 0.0)


@vectorise
def logpdf(x: Array, c: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the log-density at `x`."""
    t, is_outside = apply_shape(standardise(x, loc, scale), -c)
    value = (c - 1.0) * t - jnp.exp(-t) - jnp.log(scale)
    return mask_invalid(mask_support(value, x, (-jnp.inf, -jnp.inf), is_outside), scale > 0.0)


@vectorise
def logcdf(x: Array, c: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the logarithm of `cdf`."""
    t, is_outside = apply_shape(standardise(x, loc, scale), -c)
    return _finish(-jnp.exp(-t), x, c, scale, is_outside, (-jnp.inf, 0.0))


@vectorise
def logsf(x: Array, c: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the logarithm of `sf`."""
    t, is_outside = apply_shape(standardise(x, loc, scale), -c)
    body = complement_log(-jnp.exp(-jnp.where(jnp.abs(t) > _TAIL_START, _TAIL_START, t)))
    value = jnp.where(t > _TAIL_START, -t, jnp.where(t < -_TAIL_START, 0.0, body))
    return _finish(value, x, c, scale, is_outside, (0.0, -jnp.inf))


@vectorise
def ppf(q: Array, c: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the quantile of the probability `q`."""
    return mask_invalid(loc + scale * invert_shape(-jnp.log(-jnp.log(q)), -c), scale > 0.0)


pdf = exponentiate(logpdf, "pdf", "Return the density at `x`.")
cdf = exponentiate(logcdf, "cdf", "Return the probability of a value up to `x`.")
sf = exponentiate(logsf, "sf", "Return the probability of a value above `x`.")
