"""Floats of fewer than 64 bits, and their rounding error."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np


def find_coarsest_dtype(dtypes: Iterable[object]) -> np.dtype | None:
    """Return the least precise float of `dtypes`, or None if none is less precise than float64."""
    narrow = (dtype for dtype in dtypes if isinstance(dtype, np.dtype) and dtype.itemsize < 8)
    floats = (dtype for dtype in narrow if jnp.issubdtype(dtype, jnp.floating))
    return min(floats, key=lambda dtype: jnp.finfo(dtype.type).nmant, default=None)


def is_rounded(array: np.ndarray) -> bool:
    """Return whether `array` has a low-precision dtype, and holds a number rounded to it."""
    if (dtype := find_coarsest_dtype([array.dtype])) is None:
        return False
    with np.errstate(all="ignore"):
        return not np.array_equal(perturb_by_rounding(array, dtype), array, equal_nan=True)


def perturb_by_rounding(array: np.ndarray, dtype: np.dtype | None) -> np.ndarray:
    """Move each number that `dtype` holds exactly by its rounding error, equal numbers equally."""
    if dtype is None or not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    array = np.asarray(array)
    rounded = array.astype(dtype.type)
    bits = rounded.view(f"u{dtype.itemsize}").astype(np.uint64)
    spacing = np.abs(array) * float(jnp.finfo(dtype.type).eps)
    # Integers and short fractions, such as counts and halves, were not rounded.
    is_exact = (array * 16 == np.round(array * 16)) & (spacing < 1 / 256)
    is_exact |= (array == np.round(array)) & (spacing < 1 / 2)
    direction = np.where((bits * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(63), 0.25, -0.25)
    step = spacing * direction * (1 if array.dtype == np.float64 else 4)
    is_moved = (rounded == array) & ~is_exact & np.isfinite(array)
    return np.where(is_moved, array + step, array).astype(array.dtype)
