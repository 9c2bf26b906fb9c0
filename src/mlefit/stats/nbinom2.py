"""The negative binomial of variance `mean + dispersion * mean**2`, which is Poisson's at 0."""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy

from ..special.elementary import polyval
from ..special.gamma import LGAMMA_SERIES
from ..tracing.univariate import mark_univariate
from .common import divide_log1p, exponentiate, mask_invalid, vectorise

__all__ = ["logpmf", "pmf"]


def _compute_log_rising_factorial(k: Array, step: Array) -> Array:
    """Return the logarithm of (1 + step) (1 + 2 step) ... (1 + (k - 1) step).

    That is a difference of log-gammas at 1 / step. Both are shifted up by eight, into the range of
    Stirling's series, and written in `step` itself, so that 0 is an ordinary point.
    """
    k, scale = jnp.maximum(k, 1.0), 1.0 / (1.0 + 8.0 * step)
    shifted = step * scale

    def sum_series(u: Array) -> Array:
        return mark_univariate(u, u * polyval(LGAMMA_SERIES, u * u))

    def multiply_factors(first: Array) -> Array:
        """Return the product of `first + j * shifted` for j from 0 to 7."""
        u, square = first * (first + 7.0 * shifted), shifted * shifted
        return u * (u + 6.0 * square) * (u + 10.0 * square) * (u + 12.0 * square)

    by_row = k * divide_log1p(k * shifted) * (1.0 + (k - 0.5) * shifted) - k
    by_row += sum_series(shifted / (1.0 + k * shifted))
    by_row -= jnp.log(mark_univariate(shifted, multiply_factors(1.0 + (k - 8.0) * shifted)))
    common = jnp.log(multiply_factors(scale)) - sum_series(shifted)
    return mark_univariate(shifted, by_row) + k * jnp.log1p(8.0 * step) + common


@vectorise
def logpmf(k: Array, mean: Array, dispersion: Array) -> Array:
    """Return the log-probability of the count `k`."""
    is_outside = (k < 0.0) | (jnp.floor(k) < k) | (k == jnp.inf)
    k = jnp.where(is_outside, 0.0, k)
    value = _compute_log_rising_factorial(k, dispersion) + xlogy(k, mean) - lax.lgamma(k + 1.0)
    value -= (1.0 + k * dispersion) * mean * divide_log1p(dispersion * mean)
    return mask_invalid(jnp.where(is_outside, -jnp.inf, value), (mean >= 0.0) & (dispersion >= 0.0))


pmf = exponentiate(logpmf, "pmf", "Return the probability of the count `k`.")
