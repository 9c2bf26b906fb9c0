"""Float64 special functions made of arithmetic and bit operations alone.

On a CPU, XLA calls the C library for these, one element at a time, and one such call stops its
whole loop from being vectorised. Each function here has JAX's values at zero, negative numbers,
infinities and NaN.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..jax_settings import is_tracing_for_cpu

_MANTISSA_BITS, _EXPONENT_BIAS, _EXPONENT_MASK = 52, 1023, 0x7FF
_MIN_NORMAL = 2.0 ** (1 - _EXPONENT_BIAS)
_SQRT_HALF_BITS, _TWO_TO_52_BITS = 0x3FE6A09E667F3BCD, 0x4330000000000000

# The Chebyshev interpolant of (2 atanh(s) / s - 2) / z in z = s**2, for |s| <= 3 - 2 sqrt(2).
_ATANH = (
    0.666666666666667, 0.39999999999899505, 0.28571428625975487, 0.2222221113479508,
    0.18182889125261723, 0.15331721600556042, 0.14616449685043406,
)  # fmt: skip

# Outside this range, exp underflows or overflows. Within it, exp is a power of two times exp(r).
_EXP_RANGE = -708.6, 710.0
# The Chebyshev interpolant of (expm1(r) - r) / r**2, for |r| <= log(2) / 2.
_EXPM1 = (
    0.5000000000000001, 0.16666666666666669, 0.04166666666662413, 0.008333333333330062,
    0.0013888888917213717, 0.00019841269863053618, 2.4801521295954376e-05, 2.7557268459997064e-06,
    2.7620088445409746e-07, 2.510038549551032e-08,
)  # fmt: skip
# log(2) as a sum, whose first part has so few bits that its multiples are exact.
_LOG_TWO = (0.6931471803691238, 1.9082149292705877e-10)

_SINE_SERIES = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]

# Chebyshev interpolants: of erf(x) / x in x**2 up to 1, and of (1 + 2x) exp(x**2) erfc(x) in
# (x - 4) / (x + 4) up to where erfc underflows.
_ERF = (
    1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
    0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
    1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
)  # fmt: skip
_ERFC_RANGE = 28.0
_ERFC = (
    1.2329951186255526, -0.13962111684056255, 0.015379652102606133, 0.06809705425470212,
    -0.10103906603558063, 0.09373283499798463, -0.06633036582729279, 0.03716751554242076,
    -0.016197733895959854, 0.005031969952329153, -0.0007577743061693371, -0.00019925669640425623,
    0.00015062567141369432, -2.4398609353512906e-05, -1.1232086023404734e-05, 5.706827475068264e-06,
    3.0994402010831546e-07, -8.187662562915786e-07, 5.883230632914435e-08, 1.0181247475149971e-07,
    -9.456271524915692e-09, -8.906208663934622e-09,
)  # fmt: skip

# Pi as a sum, whose first two parts have exact multiples within this range.
_PI, _SINE_RANGE = (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21), 1e6


def polyval(coefficients: Sequence[float], x: Array) -> Array:
    """Evaluate a polynomial by Horner's rule. `coefficients` start with the constant term."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


def apply_if(is_needed: Array, correct: Callable[[], Array], value: Array) -> Array:
    """Return `correct()`, which is `value` except where `is_needed`. A CPU can skip it."""
    if not (value.ndim and is_tracing_for_cpu()):
        return correct()
    return lax.cond(is_needed.any(), correct, lambda: value)


def divide(numerator: Array, denominator: Array) -> Array:
    """Return `numerator / denominator`, with derivatives that stay within the range of float64.

    JAX's second derivative of a / b has b**-3, which underflows from b = 1e103 on. Scaling both by
    a power of two near 1 / |b| changes no digit. The scale is 1 if b is 0, subnormal or not finite.
    """
    bits = lax.bitcast_convert_type(lax.stop_gradient(denominator), jnp.int64)
    exponent = (bits >> _MANTISSA_BITS) & _EXPONENT_MASK
    is_normal = (exponent > 0) & (exponent < _EXPONENT_MASK)
    inverse = jnp.where(is_normal, jnp.maximum(2 * _EXPONENT_BIAS - exponent, 1), _EXPONENT_BIAS)
    scale = lax.bitcast_convert_type(inverse << _MANTISSA_BITS, jnp.float64)
    return (numerator * scale) / (denominator * scale)


def _frexp(x: Array) -> tuple[Array, Array]:
    """Return the exponent and the mantissa of `x` > 0, the latter between sqrt(1/2) and sqrt(2)."""
    bits = lax.bitcast_convert_type(x, jnp.int64)
    shifted = bits - _SQRT_HALF_BITS
    mantissa = lax.bitcast_convert_type(bits - (shifted & (-1 << _MANTISSA_BITS)), jnp.float64)
    # AVX2 cannot convert int64 to float64, so the exponent is written into the mantissa of 2**52.
    biased = lax.shift_right_logical(shifted + (_EXPONENT_BIAS << _MANTISSA_BITS), _MANTISSA_BITS)
    exponent = lax.bitcast_convert_type(biased | _TWO_TO_52_BITS, jnp.float64)
    return exponent - (2.0**_MANTISSA_BITS + _EXPONENT_BIAS), mantissa


def _log_parts(exponent: Array, excess: Array) -> Array:
    """Return the logarithm of 2**exponent * (1 + excess)."""
    s = excess / (2.0 + excess)
    z = s * s
    return exponent * math.log(2) + (excess - s * (excess - z * polyval(_ATANH, z)))


def log_of_positive(x: Array) -> Array:
    exponent, mantissa = _frexp(x)
    return _log_parts(exponent, mantissa - 1.0)


def _extend_log(x: Array, value: Array) -> Array:
    """Return `value` where `x` is positive and finite, and JAX's logarithm of `x` elsewhere."""
    # A subnormal counts as 0, as on a CPU, although a GPU does not flush it.
    nonpositive = jnp.where(jnp.abs(x) < _MIN_NORMAL, -jnp.inf, jnp.nan)
    return jnp.where(x >= _MIN_NORMAL, jnp.where(x < jnp.inf, value, x), nonpositive)


@jax.custom_jvp
@jax.jit
def log(x: Array) -> Array:
    return _extend_log(x, log_of_positive(x))


@jax.custom_jvp
def xla_log(x: Array) -> Array:
    """Return XLA's logarithm of `x`, with a derivative by `divide`."""
    return lax.log(x)


def log1p_in_domain(x: Array) -> Array:
    """Return log(1 + x), for a finite `x` above -1."""
    exponent, mantissa = _frexp(1.0 + x)
    return _log_parts(exponent, jnp.where(exponent == 0.0, x, mantissa - 1.0))


@jax.custom_jvp
@jax.jit
def log1p(x: Array) -> Array:
    return _extend_log(1.0 + x, log1p_in_domain(x))


def _split_exp(x: Array) -> tuple[Array, Array]:
    """Return a and b for which exp(x) = a * (2 + b). The first is half a power of two.

    Halving keeps it finite up to where the result overflows, and makes it 0 below 3e-308.
    """
    x = jnp.where(x < _EXP_RANGE[0], _EXP_RANGE[0], x)
    x = jnp.where(x > _EXP_RANGE[1], _EXP_RANGE[1], x)
    exponent = jnp.floor(x * (1 / math.log(2)) + 0.5)
    r = (x - exponent * _LOG_TWO[0]) - exponent * _LOG_TWO[1]
    # Two chains of half the length have less latency than one.
    even, odd = (polyval([2 * c for c in _EXPM1[k::2]], r * r) for k in (0, 1))
    shifted = exponent + (2.0**_MANTISSA_BITS + _EXPONENT_BIAS - 1)
    bits = lax.bitcast_convert_type(shifted, jnp.int64) << _MANTISSA_BITS
    return lax.bitcast_convert_type(bits, jnp.float64), (r + r) + r * r * (even + r * odd)


@jax.jit
def exp(x: Array) -> Array:
    """Return e**x. XLA's exp is not vectorised in a loop that is short enough to be unrolled."""
    scale, excess = _split_exp(x)
    return scale * (2.0 + excess)


def expm1(x: Array) -> Array:
    scale, excess = _split_exp(x)
    return jnp.where(x > 700.0, scale * (2.0 + excess), scale * excess + (2.0 * scale - 1.0))


def logistic(x: Array) -> Array:
    return 1.0 / (1.0 + exp(-x))


def tanh(x: Array) -> Array:
    excess = expm1(-2.0 * jnp.abs(x))
    return jnp.where(x < 0.0, excess, -excess) / (2.0 + excess)


@jax.jit
def power(sign: Array, log_magnitude: Array, exponent: Array) -> Array:
    """Return x**exponent, where x has the sign of `sign` and the magnitude exp(log_magnitude)."""
    is_one = (exponent == 0.0) | (log_magnitude == 0.0)
    magnitude = exp(jnp.where(is_one, 0.0, exponent * log_magnitude))

    def apply_sign() -> Array:
        half = exponent / 2
        fractional = jnp.where(log_magnitude == jnp.inf, 1.0, jnp.nan)
        integral = jnp.where(jnp.floor(half) == half, 1.0, -1.0)
        parity = jnp.where(jnp.floor(exponent) == exponent, integral, fractional)
        return magnitude * jnp.where(sign < 0.0, parity, 1.0)

    return apply_if(jnp.broadcast_to(sign < 0.0, magnitude.shape), apply_sign, magnitude)


def sinpi(x: Array) -> Array:
    """Return sin(pi * x), for |x| <= 1/2."""
    return x * polyval(_SINE_SERIES, x * x)


def _sine(x: Array, phase: float) -> Array:
    """Return sin(x + phase * pi), for |x| < `_SINE_RANGE`."""
    multiple = jnp.floor(x * (1 / math.pi) + (phase + 0.5))
    for part in _PI:
        x = x - (multiple - phase) * part
    sine = sinpi(x * (1 / math.pi))
    return jnp.where(jnp.floor(multiple * 0.5) * 2.0 == multiple, sine, -sine)


@jax.jit
def sin(x: Array) -> Array:
    return lax.cond((jnp.abs(x) < _SINE_RANGE).all(), lambda: _sine(x, 0.0), lambda: jnp.sin(x))


@jax.jit
def cos(x: Array) -> Array:
    return lax.cond((jnp.abs(x) < _SINE_RANGE).all(), lambda: _sine(x, 0.5), lambda: jnp.cos(x))


def scale_erfc(x: Array) -> Array:
    """Return exp(x**2) erfc(x), for `x` from 0 to `_ERFC_RANGE`."""
    return polyval(_ERFC, (x - 4.0) / (x + 4.0)) / (1.0 + 2.0 * x)


def _erfc_of_magnitude(x: Array) -> Array:
    x = jnp.where(jnp.abs(x) > _ERFC_RANGE, _ERFC_RANGE, jnp.abs(x))
    # The square of the leading bits is exact, and the rest is a small correction.
    high = jnp.floor(x * 2.0**20) * 2.0**-20
    gaussian = exp(-high * high) * polyval((1.0, -1.0, 1 / 2, -1 / 6), (x - high) * (x + high))
    return scale_erfc(x) * gaussian


@jax.custom_jvp
@jax.jit
def erfc(x: Array) -> Array:
    tail = _erfc_of_magnitude(x)
    return jnp.where(x < 0.0, 2.0 - tail, tail)


@jax.custom_jvp
@jax.jit
def erf(x: Array) -> Array:
    tail = jnp.where(x < 0.0, -1.0, 1.0) * (1.0 - _erfc_of_magnitude(x))
    return jnp.where(jnp.abs(x) < 1.0, x * polyval(_ERF, x * x), tail)


log.defjvps(lambda dx, _, x: divide(dx, x))
xla_log.defjvps(lambda dx, _, x: divide(dx, x))
log1p.defjvps(lambda dx, _, x: divide(dx, 1.0 + x))
erf.defjvps(lambda dx, _, x: dx * (2 / math.sqrt(math.pi) * jnp.exp(-x * x)))
erfc.defjvps(lambda dx, _, x: dx * (-2 / math.sqrt(math.pi) * jnp.exp(-x * x)))
