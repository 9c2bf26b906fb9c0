"""Profile-likelihood intervals, curves and contours. `z` is the likelihood root at a limit."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..diagnostics.whitening import compute_metric
from ..errors import OptionError, format_list, warn
from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.state import FitState
from ..linalg import make_diagonal
from .constrained_fit import ProfileSolver
from .delta_method import DerivedFunction, get_parameter_function
from .profile_root_finding import MAX_INCREASE, EndpointStatus, find_endpoints, trace_profile

_BOTH_DIRECTIONS = np.array([[-1.0], [1.0]])
# A curve ends at this likelihood root or, if it never reaches that, at its square as a distance.
_CURVE_ROOT = 3.0
# A gradient that differs from the secant by more than this factor gives no usable scale.
_MAX_SECANT_RATIO = 100


def check_profile_assumptions(state: FitState) -> None:
    """Raise if `state` has no profile, and warn of a penalty or a robust covariance."""
    state.require_hessian()
    state.require_unweighted("A profile")
    warn(
        "This is the profile of the penalised log-likelihood. It is centred on the penalised "
        "estimate, and does not allow for the bias of the penalty." * (state.penalty is not None),
        f"A profile assumes a correct model, and makes no use of the {state.cov_type} covariance. "
        'Use Wald intervals or the bootstrap, or with_cov("hessian") if the model is correct.'
        * (state.cov_type not in ("hessian", "opg")),
    )


def _create_solver(
    state: FitState, indices: np.ndarray, evaluated: EvaluatedChunk
) -> ProfileSolver:
    """Return a solver that profiles each row of parameter `indices`, shaped (profiles, 1 or 2)."""
    layout, params = state.layout, state.params[evaluated.result_indices]
    x, coordinates = evaluated.chunk.x, layout.coordinate_indices
    # Fixing a coordinate could contradict the constraints, which a penalty cannot.
    if (coordinates[indices] < 0).any() or state.options.constraints:
        function, gradients = get_parameter_function(layout), layout.compute_jacobian(x, params).mT
        return ProfileSolver(state, evaluated, params, gradients, function, indices)
    values = x.copy()
    values[:, coordinates[coordinates >= 0]] = params[:, coordinates >= 0]
    gradients = np.broadcast_to(np.eye(x.shape[1]), (*x.shape, x.shape[1]))
    return ProfileSolver(state, evaluated, values, gradients, None, coordinates[indices])


def _search_profiles(
    state: FitState,
    factories: Sequence[Callable[[EvaluatedChunk], ProfileSolver]],
    names: list[str],
    unit_vectors: np.ndarray,
    z: float,
    is_selected: np.ndarray | None = None,
) -> np.ndarray:
    """Return endpoints shaped (fits, names, unit vectors, quantities). Warn of non-finite ones."""

    def search_chunk(evaluated: EvaluatedChunk) -> list[np.ndarray]:
        shape = len(evaluated.chunk), -1, len(unit_vectors)
        solvers = (create_solver(evaluated) for create_solver in factories)
        fields = zip(*(find_endpoints(s, s.create_rays(unit_vectors), z) for s in solvers))
        return [np.hstack([a.reshape(shape + a.shape[1:]) for a in field]) for field in fields]

    points = np.full((len(state), len(names), *unit_vectors.shape), np.nan)
    statuses, higher_message = np.zeros(points.shape[:3], int), ""
    for indices, (quantities, x, drop, status) in state.map_chunks(search_chunk, is_selected):
        points[indices], statuses[indices] = quantities, status
        if (is_higher := status == EndpointStatus.HIGHER_MAXIMUM).any():
            best = np.unravel_index(np.where(is_higher, drop, 0).argmin(), drop.shape)
            params = state.layout.to_parameters(x[best], state.params[indices[best[0]]])
            values = [f"{name} = {value:.6g}" for name, value in zip(state.layout.names, params)]
            higher_message = (
                f"Profiling found a better maximum, higher by {-drop[best]:.3g} near "
                f"{format_list(values, 20)}. The estimate is a local maximum, so its confidence "
                "limits are NaN. Fit again from that point, or with restarts=20."
            )
    has_higher = (statuses == EndpointStatus.HIGHER_MAXIMUM).any(axis=(1, 2))
    points[has_higher] = np.nan
    state.warn_if(has_higher, higher_message)
    templates = {
        EndpointStatus.UNBOUNDED: "The profile of {} never reaches the critical value, so a "
        "confidence limit is infinite: the data do not rule out arbitrarily large values.",
        EndpointStatus.SOLVER_FAILED: "A confidence limit of {} is NaN, because the other "
        "parameters could not be maximised along its profile. Use the bootstrap.",
    }
    for code, template in templates.items():
        is_affected = (statuses == code).any(axis=2)
        affected_names = [names[j] for j in np.flatnonzero(is_affected.any(axis=0))]
        state.warn_if(is_affected.any(axis=1), template.format(format_list(affected_names)))
    return points


def find_parameter_limits(
    state: FitState, is_requested: np.ndarray, z: float, is_selected: np.ndarray | None = None
) -> np.ndarray:
    """Return limits (2, fits, parameters) with NaN outside `is_requested` and `is_selected`."""
    layout, params, bounds = state.layout, state.params, state.parameter_bounds
    limits = np.stack([np.where(is_requested & layout.is_fixed, params, np.nan)] * 2)
    free = np.flatnonzero(is_requested & ~layout.is_fixed)
    is_coordinate = layout.coordinate_indices[free] >= 0
    groups = [group for group in (free[is_coordinate], free[~is_coordinate]) if len(group)]
    if groups:
        factories = [partial(_create_solver, state, group[:, None]) for group in groups]
        order = np.concatenate(groups)
        names = [layout.names[j] for j in order]
        points = _search_profiles(state, factories, names, _BOTH_DIRECTIONS, z, is_selected)
        limits[..., order] = points[..., 0].transpose(2, 0, 1)
    for bound in bounds:  # the solver stops just inside a bound
        is_at_bound = np.isfinite(bound) & (np.abs(limits - bound) < 1e-9 * np.abs(params - bound))
        limits = np.where(is_at_bound, bound, limits)
    return np.clip(limits, *bounds)


def find_function_limits(state: FitState, function: DerivedFunction, z: float) -> np.ndarray:
    """Return the profile limits of each value of `function`, shaped (2, fits, values)."""
    check_profile_assumptions(state)
    names, quantities = function.output_layout.names, function.quantities
    selections = np.arange(len(names))[:, None]

    def create_solver(evaluated: EvaluatedChunk) -> ProfileSolver:
        params = state.params[evaluated.result_indices]
        values, jacobian = function.compute_values(params), function.compute_jacobian(params)
        gradients = jacobian @ state.layout.compute_jacobian(evaluated.chunk.x, params).mT
        gradients = _replace_degenerate_gradients(gradients, values, function, evaluated)
        return ProfileSolver(state, evaluated, values, gradients, quantities, selections)

    points = _search_profiles(state, [create_solver], names, _BOTH_DIRECTIONS, z)
    return points[..., 0].transpose(2, 0, 1)


def _replace_degenerate_gradients(
    gradients: np.ndarray, values: np.ndarray, function: DerivedFunction, evaluated: EvaluatedChunk
) -> np.ndarray:
    """Return `gradients`, with secants for those that give no scale, as of x**2 or sqrt(x) at 0."""
    solution, box, layout = evaluated.fits.solution, evaluated.fits.box, evaluated.model.layout
    above, below = box.upper - solution.x, solution.x - box.lower
    unit = 1 / (np.abs(solution.gradient) + compute_metric(evaluated.fits) ** 0.5)
    steps = np.where(above >= below, np.minimum(unit, above / 2), -np.minimum(unit, below / 2))
    fixed_values = evaluated.chunk.values[:, None].repeat(layout.coordinate_count, axis=1)
    trials = layout.to_parameters(solution.x[:, None] + make_diagonal(steps), fixed_values)
    trial_values = function.compute_values(trials.reshape(-1, layout.parameter_count))
    changes = trial_values.reshape(*steps.shape, -1).mT - values[..., None]
    ratio = np.linalg.norm(changes, axis=2) / np.linalg.norm(gradients * steps[:, None], axis=2)
    is_degenerate = (ratio > _MAX_SECANT_RATIO) | (ratio < 1 / _MAX_SECANT_RATIO)
    is_degenerate &= np.isfinite(changes).all(axis=2)
    return np.where(is_degenerate[..., None], np.nan_to_num(changes / steps[:, None]), gradients)


def _find_free_index(state: FitState, name: str) -> int:
    """Return the index of the parameter `name`. Raise unless it is one number, and not fixed."""
    indices = state.layout.find_indices(name)
    if len(indices) != 1:
        raise OptionError(f"Name one number, such as {state.layout.names[indices[0]]!r}.")
    if state.layout.is_fixed[indices[0]]:
        raise OptionError(f"{name} is fixed, so it has no profile.")
    return int(indices[0])


def compute_contour(state: FitState, a: str, b: str, z: float, point_count: int) -> np.ndarray:
    """Return points (fits, points, 2) in order around the joint region of `a` and `b`."""
    check_profile_assumptions(state)
    pair = np.array([_find_free_index(state, a), _find_free_index(state, b)])
    if pair[0] == pair[1]:
        raise OptionError(f"A contour needs two different parameters, not {a!r} twice.")
    angles = np.linspace(0, 2 * np.pi, point_count, endpoint=False)
    unit_vectors = np.column_stack([np.cos(angles), np.sin(angles)])
    create_solver = partial(_create_solver, state, pair[None])
    points = _search_profiles(state, [create_solver], [f"{a} and {b}"], unit_vectors, z)
    return np.clip(points[:, 0], *state.parameter_bounds[:, :, None, pair])


def compute_curve(
    state: FitState, name: str, values: np.ndarray | None, point_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return all parameters and the drop, (fits, points, ...), at the `values` of `name`."""
    check_profile_assumptions(state)
    layout, column = state.layout, _find_free_index(state, name)
    point_count = point_count if values is None else len(values)

    def trace_chunk(evaluated: EvaluatedChunk) -> tuple[np.ndarray, np.ndarray]:
        solver = _create_solver(state, np.array([[column]]), evaluated)
        rays, shape = solver.create_rays(_BOTH_DIRECTIONS), (len(evaluated.chunk), point_count)
        if values is None:
            ends = find_endpoints(solver, rays, _CURVE_ROOT).quantities
            distance = np.minimum(_CURVE_ROOT**2, rays.max_distance[:, None])
            ends = np.where(np.isfinite(ends), ends, rays.origin + distance * rays.direction)
            grid = np.linspace(ends[::2, 0], ends[1::2, 0], point_count, axis=1)
        else:
            grid = np.broadcast_to(values, shape)
        # Each ray visits the points on its side of the estimate, nearest first. NaN sorts last.
        distances = (grid.repeat(2, axis=0) - rays.origin) / rays.direction
        distances[distances < 0] = np.nan
        order = np.argsort(distances, axis=1)[:, : max(1, (distances >= 0).sum(axis=1).max())]
        ray_x, ray_drops = trace_profile(solver, rays, np.take_along_axis(distances, order, axis=1))
        x, drop = np.full((*shape, layout.coordinate_count), np.nan), np.full(shape, np.nan)
        ray, step = np.nonzero(~np.isnan(ray_drops))
        index = ray // 2, order[ray, step]
        x[index], drop[index] = ray_x[ray, step], ray_drops[ray, step]
        fixed_values = evaluated.chunk.values[:, None].repeat(point_count, axis=1)
        params = layout.to_parameters(x, fixed_values)
        params[..., column] = grid
        return params, drop

    params = np.full((len(state), point_count, layout.parameter_count), np.nan)
    drops = np.full((len(state), point_count), np.nan)
    for indices, result in state.map_chunks(trace_chunk):
        params[indices], drops[indices] = result
    state.warn_if(
        (drops < -MAX_INCREASE).any(axis=1),
        f"The profile of {name} rises above the estimate, which is only a local maximum. Fit "
        "again from its highest point, or with restarts=20.",
    )
    return params, drops
