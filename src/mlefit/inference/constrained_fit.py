"""Evaluate the profile log-likelihood along rays from the estimate, in one or two quantities."""

from typing import NamedTuple

import numpy as np
from numpy.linalg import diagonal

from ..backends.protocol import ChunkEvaluator, QuadraticPenalty, QuantityFunction
from ..diagnostics.coordinate_kinks import follow_kinks
from ..diagnostics.fit_batch import Diagnoses, FitBatch
from ..fitting.constraint_algebra import project_cov
from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.lagrangian import Iterate, Lagrangian, compute_residuals
from ..fitting.multipliers import find_multipliers
from ..fitting.state import FitState
from ..linalg import cholesky, inv, make_diagonal
from ..options import DEFAULT_MAX_STEPS
from ..solvers.bounds import Box, keep_inside
from ..solvers.newton import Solution, SolverOptions, Termination
from ..status import CERTIFIED, Status

# A nuisance parameter may diverge. The solver stops once little increase remains, since rounding
# error would dominate further steps.
_SOLVER_OPTIONS = SolverOptions(tol=1e-9, max_steps=200, max_stalled_steps=40, value_tol=1e-4)
_MAX_DECREMENT = 1e-3
# With `constraints=`, for the decrement and for the violation, which cannot be far below it.
_CONSTRAINED_TOL, _MAX_VIOLATION = 1e-8, 1e-5
# Of the variance without the equalities. It gives a scale to a quantity that they determine only to
# first order, as at the pole of a sphere.
_MIN_STEP_FRACTION = 1e-3
# A coordinate's sensitivity is the change in log-likelihood for a step of its own magnitude.
_MIN_SENSITIVITY, _TARGET_SENSITIVITY, _MIN_SHRINK_FACTOR = 1e-3, 1e-2, 1e-5
# In standard errors. Each multiplier iteration scales the residual by about the width squared.
_PENALTY_WIDTH, _ITERATION_COUNT = 0.03, 3
# From a bound, relative to the coordinate's magnitude. A gradient near 0 would imply a longer step.
_MAX_FIRST_STEP = 1e8
# A coordinate with less than this to gain moves to this fraction of its distance from a bound.
_MAX_STALLED_GAIN, _STALLED_FRACTION = 1e-2, 1e-12


class Rays(NamedTuple):
    """Half-lines from the estimates. Distance is in standard errors, or in a substitute scale."""

    dataset_indices: np.ndarray
    quantity_indices: np.ndarray  # (rays, 1 or 2), as are the next three fields
    origin: np.ndarray
    scale: np.ndarray
    direction: np.ndarray
    max_distance: np.ndarray  # to a bound of the domain
    tangent: np.ndarray  # the predicted derivative of the coordinates in the distance
    start: np.ndarray  # the coordinates to start from
    is_divergent: np.ndarray  # the estimate diverges along it, so rounding would spoil a search


class ProfilePoint(NamedTuple):
    x: np.ndarray
    next_start: np.ndarray
    quantities: np.ndarray
    distance: np.ndarray
    drop: np.ndarray  # from the maximum; NaN where the nuisance parameters could not be maximised
    drop_derivative: np.ndarray  # in the distance
    is_feasible: np.ndarray


class ProfileSolver(NamedTuple):
    """Maximises the fits of a chunk subject to given values of one or two quantities.

    A quantity that is a coordinate is fixed by its bounds. Any other gets a quadratic penalty:
    every penalised maximum lies exactly on the profile, so the solver needs no constraints.
    """

    state: FitState
    evaluated: EvaluatedChunk
    values: np.ndarray  # (fits, quantities)
    gradients: np.ndarray  # (fits, quantities, coordinates)
    function: QuantityFunction | None  # None if the quantities are the coordinates
    selections: np.ndarray  # (profiles, 1 or 2) indices of quantities

    def create_rays(self, unit_vectors: np.ndarray) -> Rays:
        """Return a ray for each fit, each row of `selections` and each of `unit_vectors`."""
        fits, selections = self.evaluated.fits, self.selections
        is_certified = np.isin(self.state.status[self.evaluated.result_indices], CERTIFIED)
        gradients = self.gradients[:, selections]
        step_cov = _estimate_step_cov(fits.solution, is_certified)
        if self.state.options.constraints:  # A profile may leave an inequality, but no equality.
            is_kept = (
                self.state.is_binding[self.evaluated.result_indices] & ~self.state.is_inequality
            )
            jacobian = self.evaluated.linearise_constraints().jacobian
            step_cov = project_cov(step_cov, jacobian, is_kept) + _MIN_STEP_FRACTION * step_cov
        cross_cov = gradients @ step_cov[:, None]
        cov = cross_cov @ gradients.mT
        scale = np.sqrt(diagonal(cov))[..., None, :]
        correlation = np.nan_to_num(cov / scale.mT / scale)
        # The rays are spaced evenly around the ellipse of the Wald region.
        root = cholesky(np.where(np.eye(cov.shape[-1]), 1.0, (1 - 1e-9) * correlation))
        direction = scale * (unit_vectors @ root.mT)
        tangent = np.nan_to_num((unit_vectors @ inv(root) / scale) @ cross_cov)
        datasets, profiles, vectors = np.indices(direction.shape[:3]).reshape(3, -1)
        direction, tangent = (array[datasets, profiles, vectors] for array in (direction, tangent))
        scale, indices = scale[datasets, profiles, 0], selections[profiles]
        origin, max_distance = self.values[datasets[:, None], indices], np.full(len(scale), np.inf)

        divergent, is_divergent = self._find_divergent_coordinates(), np.zeros(len(scale), bool)
        if self.function is None:
            lower, upper = (bound[datasets[:, None], indices] for bound in fits.box)
            distances = (np.where(direction > 0, upper, lower) - origin) / direction
            max_distance = np.where(direction == 0, np.inf, distances).min(axis=1)
            if indices.shape[1] == 1:
                is_outward = (origin * direction > 0)[:, 0] & np.isinf(max_distance)
                is_divergent = divergent[datasets, indices[:, 0]] & is_outward
        start = _shrink_saturated_coordinates(fits.solution, fits.box, divergent)[datasets]
        return Rays(
            datasets, indices, origin, scale, direction, max_distance, tangent, start, is_divergent
        )

    def _find_divergent_coordinates(self) -> np.ndarray:
        indices, coordinates = self.evaluated.result_indices, self.state.layout.coordinate_indices
        is_culprit = self.state.culprits[indices]
        is_divergent = np.zeros(self.evaluated.chunk.x.shape, bool)
        is_divergent[:, coordinates[coordinates >= 0]] = is_culprit[:, coordinates >= 0]
        return is_divergent & (self.state.status[indices] == Status.NO_FINITE_MAXIMUM)[:, None]

    def solve(
        self, rays: Rays, distance: np.ndarray, base: np.ndarray, step: np.ndarray, se: np.ndarray
    ) -> ProfilePoint:
        """Return the profile at `distance`, from `base + step`. `se` is the local unit distance."""
        fits, evaluator = self.evaluated.fits, self.evaluated.evaluator
        datasets = rays.dataset_indices
        box = Box(fits.box.lower[datasets], fits.box.upper[datasets])
        x = keep_inside(base + step, base, box, np)
        quantities = rays.origin + distance[:, None] * rays.direction
        if self.function is None:
            index = np.arange(len(x))[:, None], rays.quantity_indices
            x[index] = box.lower[index] = box.upper[index] = quantities
            solution = evaluator.solve(datasets, x, box, _SOLVER_OPTIONS)
            is_stalled = solution.decrement >= _MAX_DECREMENT
            profiles = FitBatch(evaluator, datasets, x, box, solution, fits.tol, fits.max_steps)
            solution = Diagnoses(profiles).run_test(follow_kinks, is_stalled).fits.solution
            newton_step = np.einsum("bij,bj->bi", solution.covariance, solution.gradient)
            correction = np.einsum("bij,bj->bi", solution.hessian[index], newton_step)
            value, multiplier = solution.value, solution.gradient[index] + correction
        else:
            weight = (_PENALTY_WIDTH * se[:, None] * rays.scale) ** -2
            values, selected = self.evaluated.chunk.values[datasets], rays.quantity_indices
            requested = target = quantities
            solve_penalised = evaluator.solve_penalised
            if self.state.options.constraints:
                solve_penalised = _ConstrainedRequests(self.evaluated).solve_penalised
            for _ in range(_ITERATION_COUNT):
                penalty = QuadraticPenalty(self.function, values, selected, target, weight)
                solution, quantities = solve_penalised(datasets, x, box, _SOLVER_OPTIONS, penalty)
                x, residual = solution.x, quantities - target
                target = requested - residual
                if not self.state.options.constraints:
                    x, box = _fix_stalled_coordinates(
                        solution, box, fits.solution.is_active[datasets]
                    )
            multiplier = weight * residual
            value = solution.value + (multiplier * residual).sum(axis=1) / 2
            axis, offset = rays.direction / rays.scale, (quantities - rays.origin) / rays.scale
            distance = (offset * axis).sum(axis=1) / (axis * axis).sum(axis=1)
        is_feasible = solution.termination < Termination.NONFINITE_START
        drop = fits.solution.value[datasets] - (value + solution.decrement / 2)
        drop[~(is_feasible & (solution.decrement < _MAX_DECREMENT))] = np.nan
        derivative = -(multiplier * rays.direction).sum(axis=1)
        start = _shrink_saturated_coordinates(solution, box, False)
        return ProfilePoint(solution.x, start, quantities, distance, drop, derivative, is_feasible)


class _ConstrainedRequests:
    """Has `ChunkEvaluator.solve_penalised`, subject to the constraints of the fits.

    Each call must have the same requests, and starts from the multipliers of the last.
    """

    def __init__(self, evaluated: EvaluatedChunk) -> None:
        self._backend, self._chunk = evaluated.batch.backend, evaluated.chunk
        self._iterate: Iterate | None = None

    def solve_penalised(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        box: Box,
        options: SolverOptions,
        penalty: QuadraticPenalty,
    ) -> tuple[Solution, np.ndarray]:
        quantities, requests = np.empty(penalty.target.shape), np.arange(len(x))

        def solve_inner(
            evaluator: ChunkEvaluator,
            rows: np.ndarray,
            x: np.ndarray,
            box: Box,
            options: SolverOptions,
        ) -> Solution:
            part = QuadraticPenalty._make([penalty.quantities, *(a[rows] for a in penalty[1:])])
            solution, quantities[rows] = evaluator.solve_penalised(
                np.arange(len(rows)), x, box, options, part
            )
            return solution

        options = options._replace(tol=_CONSTRAINED_TOL, value_tol=_CONSTRAINED_TOL)
        lagrangian = Lagrangian(self._backend, self._chunk, indices, options, solve_inner)
        start = (
            lagrangian.create_iterate(x) if self._iterate is None else self._iterate._replace(x=x)
        )
        self._iterate = iterate = find_multipliers(lagrangian, requests, start, DEFAULT_MAX_STEPS)
        weights = lagrangian.compute_weights(iterate, lagrangian.linearise(requests, iterate.x))
        terms = lagrangian.create_terms(iterate.multipliers, weights)
        solution = lagrangian.solve(requests, iterate, terms, options)
        residuals = compute_residuals(lagrangian.linearise(requests, solution.x), terms)
        is_satisfied = iterate.is_converged & (np.vecdot(weights, residuals**2) < _MAX_VIOLATION)
        decrement = np.where(is_satisfied, solution.decrement, np.inf)
        return solution._replace(decrement=decrement), quantities


def _fix_stalled_coordinates(
    solution: Solution, box: Box, was_active: np.ndarray
) -> tuple[np.ndarray, Box]:
    """Fix the coordinates that a failed solve was pushing into the bound of their estimate.

    A penalty whose slope is infinite there, as that of sqrt(x) is, stops the solver short of it.
    """
    x, has_failed = solution.x, ~(solution.decrement < _MAX_DECREMENT)
    bound = np.where(solution.gradient > 0, box.upper, box.lower)
    is_fixed = was_active & has_failed[:, None]
    is_fixed &= np.abs((x - bound) * solution.gradient) < _MAX_STALLED_GAIN
    x = np.where(is_fixed, keep_inside(bound + _STALLED_FRACTION * (x - bound), x, box, np), x)
    return x, Box(*(np.where(is_fixed, x, limit) for limit in box))


def _shrink_saturated_coordinates(
    solution: Solution, box: Box, is_divergent: np.ndarray | bool
) -> np.ndarray:
    """Return `solution.x`, with each insensitive coordinate scaled down until it has a gradient."""
    x = solution.x
    # The Hessian of a divergent coordinate may be rounding error while its gradient is accurate.
    quadratic = x**2 * np.abs(diagonal(solution.hessian))
    sensitivity = np.where(is_divergent, np.abs(x * solution.gradient), quadratic)
    if not (is_saturated := (sensitivity < _MIN_SENSITIVITY) & ~solution.is_active).any():
        return x
    shrunk = x * np.maximum(sensitivity / _TARGET_SENSITIVITY, _MIN_SHRINK_FACTOR)
    return np.where(is_saturated, keep_inside(shrunk, x, box, np), x)


def _estimate_step_cov(solution: Solution, is_certified: np.ndarray) -> np.ndarray:
    """Return the covariance, or squared first steps for active bounds and uncertified fits."""
    magnitude = np.maximum(np.abs(solution.x), 1.0) / 4
    bound_step = 1 / (np.abs(solution.gradient) + np.sqrt(np.abs(diagonal(solution.hessian))))
    bound_step = np.fmin(bound_step, _MAX_FIRST_STEP * magnitude)
    cov = solution.covariance + make_diagonal(np.where(solution.is_active, bound_step, 0.0) ** 2)
    se = np.sqrt(diagonal(cov))
    substitute = make_diagonal(np.where(se > 0, np.fmin(se, magnitude), magnitude) ** 2)
    return np.where(is_certified[:, None, None], cov, substitute)
