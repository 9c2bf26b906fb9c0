"""Find the linearised constraints that no point within the bounds satisfies together."""

import numpy as np

from ..solvers.bounds import Box
from .constraint_algebra import Linearisation

# The smallest violation that counts, as a fraction of that at the point of linearisation.
_MIN_VIOLATION = 1e-4


def find_conflicts(
    linear: Linearisation, is_inequality: np.ndarray, x: np.ndarray, box: Box
) -> np.ndarray:
    """Return a mask of the conflicting constraints of each fit, which are `linear` at `x`.

    A linear programme minimises the largest violation, and its nonzero duals name them.
    """
    from scipy.optimize import linprog

    # An equality is two inequalities.
    rows = np.r_[np.arange(len(is_inequality)), np.flatnonzero(~is_inequality)]
    signs = np.where(np.arange(len(rows)) < len(is_inequality), 1.0, -1.0)
    margins = signs * linear.values[:, rows]
    margins += (linear.rounding_errors + linear.coefficient_errors)[:, rows]
    masks = np.zeros_like(linear.values, bool)
    for k in np.flatnonzero(np.isfinite(margins).all(axis=1)):
        values, jacobian = margins[k], signs[:, None] * linear.jacobian[k, rows]
        # The scales remove the units, since the programme's tolerances are absolute.
        scales = _replace_zeros(np.abs(jacobian).max(axis=0))
        norms = _replace_zeros(np.abs(jacobian / scales).max(axis=1))
        if not (violation := -(values / norms).min()) > 0:
            continue
        matrix = np.column_stack([-jacobian / scales / norms[:, None], -np.ones(len(rows))])
        bounds = (np.column_stack([box.lower[k], box.upper[k]]) - x[k, :, None]) * scales[:, None]
        result = linprog(
            np.eye(matrix.shape[1])[-1], matrix, values / norms / violation,
            bounds=np.vstack([bounds / violation, [0.0, np.inf]]),
        )  # fmt: skip
        if result.success and result.fun > _MIN_VIOLATION:
            masks[k, rows[result.ineqlin.marginals != 0]] = True
    return masks


def _replace_zeros(scales: np.ndarray) -> np.ndarray:
    return np.where(scales > 0, scales, 1.0)
