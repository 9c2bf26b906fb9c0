"""The convergence screen, which needs only the solver's result. Every healthy fit passes it.

It requires a stationary point, variances that rounding does not dominate, and no parameter on a
bound or on a plateau. A fit that passes enters no module of the diagnosis. The functions take a
batch in NumPy, or one fit in JAX, from which generated code gets the same screen.
"""

import sys
from typing import Any

import numpy as np

from .bounds import Box
from .modified_cholesky import get_diagonal
from .newton import Solution, Termination

# Inverting the Hessian multiplies rounding errors by the largest variance inflation factor. None
# is below 1, unless the curvature of the solver's bound transform is still in the variance.
_MIN_INFLATION, _MAX_INFLATION = 0.9, 1e9
# A standard error of fewer float spacings than this measures rounding.
MIN_FLOAT_SPACINGS = 1e3
_MIN_Z_SCORE = 0.03


def is_regular(solution: Solution, box: Box) -> np.ndarray:
    """Return whether each fit passes the screen."""
    is_suspect = is_rounding_dominated(solution) | is_possibly_saturated(solution)
    is_on_bound = solution.is_active & (box.lower < box.upper)
    return _is_stationary_without(solution, is_on_bound | (is_suspect & ~solution.is_active))


def is_stable(solution: Solution) -> np.ndarray:
    """Return whether each fit is stationary, with numerically stable standard errors."""
    return _is_stationary_without(solution, is_rounding_dominated(solution) & ~solution.is_active)


def is_rounding_dominated(solution: Solution) -> np.ndarray:
    """Return whether rounding dominates each parameter's variance."""
    variance = _get_diagonals(solution.covariance)
    inflation = variance * -_get_diagonals(solution.hessian)
    is_resolved = variance > (MIN_FLOAT_SPACINGS * sys.float_info.epsilon * solution.x) ** 2
    return ~((inflation > _MIN_INFLATION) & (inflation < _MAX_INFLATION) & is_resolved)


def is_possibly_saturated(solution: Solution) -> np.ndarray:
    """Return where, as on a plateau, the gradient is 0 and the standard error dwarfs `x`."""
    is_imprecise = solution.x**2 <= _MIN_Z_SCORE**2 * _get_diagonals(solution.covariance)
    return (solution.gradient == 0) & (is_imprecise | (_get_diagonals(solution.hessian) == 0))


def _is_stationary_without(solution: Solution, flags: np.ndarray) -> np.ndarray:
    return (solution.termination == Termination.STATIONARY.value) & ~flags.any(axis=-1)


def _get_diagonals(matrices: Any) -> Any:
    is_host = isinstance(matrices, np.ndarray)
    return matrices.diagonal(0, -2, -1) if is_host else get_diagonal(matrices)
