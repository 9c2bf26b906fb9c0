"""Assign statuses from the gradient alone, for `cov="none"`."""

import numpy as np

from ..backends.chunk import Chunk
from ..backends.protocol import GradientStatistics
from ..diagnostics.pipeline import INVALID_START_NOTE
from ..status import Status
from .state import FitState

# A first-order solver cannot converge as closely as Newton's method.
_MIN_TOL = 1e-6
# A coordinate is on its bound if moving there would gain less log-likelihood than this.
_BOUND_TOLERANCE = 1e-6
_STATIONARY_NOTE = (
    "Each slope is negligible beside its sampling noise. With no Hessian, that does not rule out a "
    "saddle, a ridge or a long valley."
)


def record_gradient_statuses(state: FitState, chunk: Chunk, statistics: GradientStatistics) -> None:
    """Compare each element of the gradient with its standard deviation, which has its units."""
    layout, rows, x, gradient = state.layout, chunk.task_indices, chunk.x, statistics.gradient
    has_variance = (chunk.nobs > layout.coordinate_count)[:, None]
    variance = np.where(has_variance, statistics.variance, np.maximum(np.abs(x), 1.0) ** -2)
    squares = np.where(gradient == 0, 0.0, gradient**2 / variance)
    bound = np.where(gradient > 0, chunk.upper, chunk.lower)
    is_steep = ~(squares < max(state.options.tol, _MIN_TOL)) & (chunk.lower < chunk.upper)
    is_on_bound = is_steep & (np.abs(gradient * (bound - x)) < _BOUND_TOLERANCE)
    is_steep &= ~is_on_bound
    largest = np.max(squares, axis=1, where=is_steep, initial=0)
    is_stationary = largest == 0

    state.x[rows], state.objective[rows] = x, statistics.value
    state.lacks_se[rows] = ~layout.is_fixed
    state.params[rows] = layout.to_parameters(np.where(is_on_bound, bound, x), chunk.values)
    status = np.where(is_on_bound.any(axis=1), Status.BOUNDARY, Status.CONVERGED)
    state.status[rows] = np.where(is_stationary, status, Status.NOT_CONVERGED)
    is_largest = is_steep & ~(squares < 0.5 * largest[:, None])
    is_culprit = np.where(is_stationary[:, None], is_on_bound, is_largest)
    state.culprits[rows] = layout.scatter_to_parameters(is_culprit)
    state.note[rows] = [
        f"The steepest slope is {square**0.5:.2g} times its sampling noise."
        if square
        else _STATIONARY_NOTE
        for square in largest
    ]
    is_invalid = ~np.isfinite(statistics.value)
    state.mark_unfitted(rows[is_invalid], Status.INVALID_START, INVALID_START_NOTE)
