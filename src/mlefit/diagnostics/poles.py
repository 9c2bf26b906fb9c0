"""Detect a density that is infinite at an edge of the support.

Evidence: a parameter can be moved up the gradient to where the log-likelihood stops being
finite, and each factor of ten in the distance from there adds the same amount to it.
"""

import numpy as np
from numpy.linalg import diagonal

from ..status import Status
from .fit_batch import Diagnoses, FitBatch

# For -a * log(distance), the gradient over the curvature is the distance itself.
_MAX_DISTANCE_RATIO = 8.0
_MAX_BISECTIONS = 24
_BRACKET_RTOL = 2.0**-_MAX_BISECTIONS
# In multiples of the bracket around the edge. At the first, its error is 3%.
_DISTANCES = np.array([3e1, 3e2, 3e3])
_SLOPE_RTOL = 0.2
# The value must increase through these fractions of the way, or the pole is in another basin.
_FRACTIONS = np.array([0.0, 0.1, 0.3, 0.6, 0.9])
# A short step that loses this much has met a constant that stands for -inf.
_MAX_DECREASE = 1e4
_EPS = np.finfo(float).eps


def is_inside(increases: np.ndarray) -> np.ndarray:
    """Return whether the short steps with these `increases` stay inside the support."""
    return np.isfinite(increases) & (increases > -_MAX_DECREASE)


def detect_edge_poles(fits: FitBatch) -> Diagnoses:
    gradient, curvature = fits.solution.gradient, diagonal(fits.solution.hessian)
    # The margin of an edge is rounded at the magnitude of the largest parameter in it.
    steepness = np.sqrt(np.abs(curvature))
    resolution = _EPS * (np.abs(fits.x) * steepness).sum(axis=1, keepdims=True) / steepness
    steps = _MAX_DISTANCE_RATIO * (gradient / curvature + np.sign(gradient) * resolution)
    i, j = np.nonzero((curvature > 0) & np.isfinite(steps) & ~fits.is_fixed)
    if not len(i):
        return Diagnoses(fits)
    is_blocked = ~_is_value_inside(fits[i], j, fits.x[i, j] + steps[i, j])
    i, j = i[is_blocked], j[is_blocked]

    probes, inside, outside = fits[i], fits.x[i, j], fits.x[i, j] + steps[i, j]
    width = np.maximum(resolution[i, j], _BRACKET_RTOL * np.abs(steps[i, j]))
    for _ in range(_MAX_BISECTIONS):
        if not (np.abs(outside - inside) > width).any():
            break
        middle = np.where(np.abs(outside - inside) > width, (inside + outside) / 2, inside)
        is_valid = _is_value_inside(probes, j, middle)
        inside, outside = np.where(is_valid, middle, inside), np.where(is_valid, outside, middle)
    values = inside[:, None] - (np.sign(gradient[i, j]) * width)[:, None] * _DISTANCES
    first, second = -np.diff(probes.compute_increases(probes.vary_parameter(j, values))).T
    is_pole: np.ndarray = np.zeros(fits.x.shape, bool)
    is_pole[i, j] = (first > 10 * probes.noise) & (np.abs(second - first) < _SLOPE_RTOL * first)
    values = fits.x[i, j, None] + (inside - fits.x[i, j])[:, None] * _FRACTIONS
    gains = np.diff(probes.compute_increases(probes.vary_parameter(j, values)))
    # Within a few floats of the edge, rounding decides.
    is_near = np.abs(inside - fits.x[i, j]) < _DISTANCES[-1] * width
    is_pole[i, j] &= (gains > 0).all(axis=1) | is_near
    return Diagnoses(fits).set_status(is_pole.any(axis=1), Status.UNBOUNDED, is_pole)


def _is_value_inside(fits: FitBatch, j: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return whether fit i is inside the support with its parameter `j[i]` at `values[i]`."""
    return is_inside(fits.compute_increases(fits.vary_parameter(j, values[:, None]))[:, 0])
