"""The Rice distribution, which is Rayleigh's at `b` = 0."""

import math

import jax.numpy as jnp
from jax import Array

from ..special.elementary import polyval
from .common import Operand, exponentiate, mask_invalid, mask_support, standardise, vectorise

__all__ = ["logpdf", "pdf"]

# JAX's exp(-|w|) I0(w) has a kink at 0, and no generated code. So up to this `w` the Bessel
# function is its power series, and beyond it the Chebyshev interpolant of
# sqrt(2 pi w) exp(-w) I0(w) in 1 / w.
_SERIES_RANGE = 12.0
_SERIES = [((_SERIES_RANGE / 2) ** k / math.factorial(k)) ** 2 for k in range(26)]
_INTERPOLANT = (
    1.0, 0.1250000000000864, 0.07031249991387623, 0.07324222076566632, 0.11214550098338842,
    0.22787898684674268, 0.5152584150261682, 4.542402010650799, -87.0141535156964,
    2068.315427763725, -27759.343002139685, 178909.7931482396, 771974.7390921653,
    -24177305.032703165, 178229504.91596645, -468530672.7256895,
)  # fmt: skip


@vectorise
def logpdf(x: Array, b: Array, loc: Operand = 0, scale: Operand = 1) -> Array:
    """Return the log-density at `x`."""
    z = standardise(x, loc, scale)
    z = jnp.where(z <= 0.0, 1.0, z)
    is_small = (w := z * b) < _SERIES_RANGE
    series = polyval(_SERIES, jnp.where(is_small, w * (1 / _SERIES_RANGE), 0.0) ** 2)
    inverse = 1.0 / jnp.where(is_small, _SERIES_RANGE, w)
    scaled = polyval(_INTERPOLANT, inverse) * jnp.sqrt(inverse / (2 * math.pi))
    value = jnp.log(z * jnp.where(is_small, series, scaled)) - jnp.log(scale)
    value -= 0.5 * jnp.where(is_small, z**2 + b**2, (z - b) ** 2)
    masked = mask_support(value, x, (-jnp.inf, -jnp.inf), x <= loc)
    return mask_invalid(masked, (b >= 0.0) & (scale > 0.0))


pdf = exponentiate(logpdf, "pdf", "Return the density at `x`.")
