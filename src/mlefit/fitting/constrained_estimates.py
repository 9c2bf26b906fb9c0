"""Project the maximum of an augmented Lagrangian, and its covariance, on the active constraints.

Along those constraints its Hessian is that of the Lagrangian, so the covariance has their
curvature. The functions change a `FitState` in place.
"""

import numpy as np
from numpy.linalg import diagonal

from ..backends.chunk import Chunk
from ..diagnostics.fit_batch import replace_rows
from ..linalg import make_diagonal
from ..status import CERTIFIED, Status
from ..tracing.traced_model import TracedModel
from .constraint_algebra import Linearisation, Projection, linearise_constraints, project_cov
from .state import FitState

# In standard errors, or as a fraction of its terms, a constraint's value below this is 0.
_NEGLIGIBLE_RATIO = 1e-9
# Gauss-Newton steps that leave a parameter on its bound or kink, and then steps that may move it.
_KEEPS_BOUNDS = (True, True, True, False, False, False)


def compute_zero_tolerances(linear: Linearisation, weights: np.ndarray) -> np.ndarray:
    """Return a value of each constraint that is negligible beside both its terms and its noise."""
    scales = np.minimum(weights**-0.5, linear.magnitudes)
    return np.maximum(_NEGLIGIBLE_RATIO * scales, linear.rounding_errors)


def project_fits(
    model: TracedModel,
    chunk: Chunk,
    state: FitState,
    variances: np.ndarray,
    weights: np.ndarray,
    is_selected: np.ndarray,
) -> np.ndarray:
    """Project the selected fits, and return a mask of the constraints that they still violate.

    `variances` gives the scale of each coordinate, and `weights` that of each constraint.
    """
    x, layout, is_equality = state.x, state.layout, ~state.is_inequality
    linear = linearise_constraints(model, x, chunk.values, state.params)
    is_active = is_equality | (linear.values <= compute_zero_tolerances(linear, weights))
    is_active = (is_active | (state.constraint_weights > 0)) & is_selected[:, None]
    linear = _restore_feasibility(model, chunk, state, variances, linear, is_active)
    errors = np.where(is_equality, np.abs(linear.values), -linear.values)
    tolerances = np.maximum(_NEGLIGIBLE_RATIO * weights**-0.5, 1e3 * linear.rounding_errors)
    tolerances += linear.coefficient_errors

    # What the equalities, the domains and the fixed values imply does not depend on the bounds.
    projection = Projection.create(variances, linear.jacobian, np.tile(is_equality, (len(x), 1)))
    explained = ((linear.jacobian @ projection.directions.mT) ** 2).sum(axis=2)
    is_implied = explained >= (1 - 1e-13) * np.matvec(linear.jacobian**2, variances)
    state.is_binding[:] = np.where(is_equality, projection.is_independent, is_active & ~is_implied)
    jacobian, is_determined = linear.parameter_jacobian, layout.is_fixed
    if is_equality.any() or layout.transformed_blocks:
        generic_cov = layout.transform_cov(x, chunk.values, make_diagonal(variances))
        generic_cov = project_cov(generic_cov, jacobian, projection.is_independent)
        is_determined = diagonal(generic_cov) == 0
    state.hessian_cov[:] = project_cov(state.hessian_cov, jacobian, state.is_binding)
    is_fitted = is_selected & (state.status != Status.NOT_CONVERGED)
    _update_statuses(state, jacobian, is_determined & is_fitted[:, None])
    return ~(errors <= tolerances) & is_selected[:, None]


def _restore_feasibility(
    model: TracedModel,
    chunk: Chunk,
    state: FitState,
    variances: np.ndarray,
    linear: Linearisation,
    is_active: np.ndarray,
) -> Linearisation:
    """Remove the last error of the active constraints from the estimates.

    The step is a tiny fraction of a standard error, so any metric gives the same estimates.
    """
    layout, bounds = state.layout, state.parameter_bounds
    variances = np.minimum(variances, chunk.box.compute_distances(state.x, np) ** 2)
    is_kept = (state.params == bounds).any(axis=0) | state.has_status(Status.NONSMOOTH)[:, None]
    is_kept = (is_kept & state.culprits)[
        :, np.resize(layout.primary_indices, layout.coordinate_count)
    ]
    for index, keeps_bounds in enumerate(_KEEPS_BOUNDS):
        is_negative = state.is_inequality & (linear.values < 0)
        is_off = is_active & (is_negative | (np.abs(linear.values) > linear.rounding_errors / 4))
        if not len(i := np.flatnonzero(is_off.any(axis=1))):
            break
        x, values, metric = state.x[i], chunk.values[i], variances[i]
        metric[is_kept[i] & keeps_bounds] = 0.0
        projection = Projection.create(metric, linear.jacobian[i], is_active[i])
        # If rounding has left an inequality below 0 twice, aim one float inside it.
        targets = np.spacing(linear.magnitudes[i]) * (state.is_inequality & (index > 1))
        step = projection.compute_step(targets - linear.values[i])
        old, change = state.params[i], layout.apply_jacobian(x, values, step[:, None])[:, 0]
        # Toward a value of 0, each step would leave the rounding error of the last.
        params = np.where(np.abs(old + change) < 1e-12 * np.abs(change), 0.0, old + change)
        state.params[i] = params = np.clip(params, *bounds[:, i])
        linear = replace_rows(linear, i, linearise_constraints(model, x, values, params))
    return linear


def _update_statuses(state: FitState, jacobian: np.ndarray, is_determined: np.ndarray) -> None:
    """Treat the parameters that are `is_determined` as fixed, and an inequality as a bound."""
    is_certified, is_active = state.has_status(*CERTIFIED), state.is_binding & state.is_inequality
    is_involved = ((jacobian != 0) & is_active[..., None]).any(axis=1)
    is_pinned = diagonal(state.hessian_cov) == 0
    is_pinned &= (is_active.any(axis=1) | (state.status != Status.CONVERGED))[:, None]
    state.lacks_se[:] = (state.lacks_se | is_pinned) & ~is_determined & ~state.layout.is_fixed
    is_culprit = state.culprits | ((is_involved | is_pinned) & is_certified[:, None])
    state.culprits[:] = is_culprit & ~is_determined
    statuses = np.where(state.culprits.any(axis=1), Status.BOUNDARY, Status.CONVERGED)
    state.status[:] = np.where(is_certified, statuses, state.status)
