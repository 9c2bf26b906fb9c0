"""Fit one chunk subject to `constraints=`.

The method of multipliers finds an augmented Lagrangian whose maximum satisfies the constraints.
`FitPipeline` then screens, diagnoses and verifies that maximum as it does any other, and the
result is projected on the active constraints. Most fits end after one such *round*.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..backends.chunk import Chunk
from ..backends.protocol import Backend
from ..diagnostics.fit_batch import replace_rows, take_rows
from ..errors import ParameterError, format_list
from ..parameters.constraint_functions import LagrangianTerms
from ..solvers.newton import SolverOptions
from ..status import AT_SUPREMUM, CERTIFIED, COMPARABLE, Status
from .batching import ValidationFailure
from .constrained_estimates import compute_zero_tolerances, project_fits
from .constraint_algebra import Projection, linearise_constraints
from .constraint_conflicts import find_conflicts
from .lagrangian import (
    INITIAL_STIFFNESS,
    Iterate,
    Lagrangian,
    compute_residuals,
    substitute_variances,
    update_first_order,
)
from .multipliers import find_multipliers
from .pipeline import FitPipeline
from .state import FitState

_INFEASIBLE_NOTE = "No parameters were found that satisfy"
_INFEASIBLE_REMEDY = (
    "The constraints contradict one another, or a bound, a fixed value or the support of the "
    "model. Correct or remove one. If they are nonlinear, another start may also help."
)
# The diagnosis may move a fit off its constraints. Each further round has larger weights.
_MAX_ROUNDS, _STIFFNESS_GROWTH = 7, 10.0
# For a second attempt from the start, which satisfies the constraints before anything else.
_FEASIBILITY_STIFFNESS = 1e5
_RELAXED_STIFFNESS = 0.1  # for a last attempt to certify a kink
_MAX_INNER_STEPS, _MAX_STALLED_STEPS = 25, 8
# Of weight * residual**2, in a certified fit and in any other.
_MAX_VIOLATION, _MAX_IRREGULAR_VIOLATION = 1e-10, 1e-6
# A diagnosis that ends with more has diverged, and the next round starts from where it began.
_MAX_RESUMED_VIOLATION = 1e6
# A second diagnosis replaces the first unless its log-likelihood is lower by more than this.
_MAX_DECREASE = 1e-4
# The variance of a coordinate that diverges grows by at least this factor.
_MIN_FLATTENING = 100.0

type MissingCheck = Callable[[np.ndarray], list[ValidationFailure]]


def _allocate_state(backend: Backend, count: int) -> FitState:
    return FitState.allocate(count, backend.model.layout, replace(backend.options, restarts=0))


class ConstrainedChunk:
    """Fits the datasets of `chunk` from its starts. A request is an index in `chunk`."""

    def __init__(self, backend: Backend, chunk: Chunk, check_missing: MissingCheck) -> None:
        assert backend.model.constraints
        self._backend, self._check_missing = backend, check_missing
        self._model, self._options = backend.model, backend.options
        self._names, self._result = (
            backend.model.constraints.names,
            _allocate_state(backend, len(chunk)),
        )
        self._is_inequality = self._result.is_inequality
        max_steps = min(self._options.max_steps, _MAX_INNER_STEPS)
        options = SolverOptions(self._options.tol, max_steps, _MAX_STALLED_STEPS)
        self._lagrangian = Lagrangian(backend, chunk, np.arange(len(chunk)), options)
        self._diagnosis_steps = np.zeros(len(chunk), int)

    def fit(self) -> FitState:
        result, lagrangian = self._result, self._lagrangian
        start = lagrangian.create_iterate(lagrangian.chunk.x)
        last = self._run_rounds(lagrangian.indices, start)
        if len(i := np.flatnonzero(last.is_infeasible)):
            # The log-likelihood may have led to a local minimum of the violation.
            stiff = take_rows(start, i)._replace(stiffness=np.full(len(i), _FEASIBILITY_STIFFNESS))
            last = replace_rows(last, i, self._run_rounds(i, stiff))
        if len(i := np.flatnonzero(~last.is_solved & (result.status == Status.NOT_CONVERGED))):
            # Large weights hide a kink from the diagnosis, and are needless with exact multipliers.
            relaxed = take_rows(last, i)._replace(stiffness=np.full(len(i), _RELAXED_STIFFNESS))
            self._diagnose_again(i, lagrangian.update_variances(i, relaxed))
        is_unexplained = ~result.has_status(Status.NO_FINITE_MAXIMUM, Status.NONSMOOTH)
        has_flattened = ~(last.variances < _MIN_FLATTENING * start.variances) | (
            last.variances == 0
        )
        is_unexplained &= (has_flattened & (start.variances > 0)).any(axis=1)
        is_unexplained &= result.status < Status.INVALID_DATA
        if len(i := np.flatnonzero(last.has_stalled & last.is_converged & is_unexplained)):
            # Each solve took any divergent parameter further, to where rounding hides its limit.
            variances = np.fmin(
                *(np.where(x.variances > 0, x.variances, np.nan) for x in (start, last))
            )
            rewound = start._replace(
                multipliers=last.multipliers, stiffness=last.stiffness, step_count=last.step_count,
                variances=np.nan_to_num(variances),
            )  # fmt: skip
            self._diagnose_again(i, take_rows(rewound, i))
        self._reject_conflicts(np.flatnonzero(result.status == Status.NOT_CONVERGED))
        return result

    def _reject_conflicts(self, requests: np.ndarray) -> None:
        """Reject the fits whose linearised constraints conflict, whatever stopped the solver."""
        if not len(requests) or not len(i := requests[~self._has_feasible_start(requests)]):
            return
        x, lagrangian = self._result.x[i], self._lagrangian
        masks = find_conflicts(
            lagrangian.linearise(i, x), self._is_inequality, x, take_rows(lagrangian.chunk.box, i)
        )
        has_conflict = masks.any(axis=1)
        notes = list(map(self._format_conflict, masks[has_conflict]))
        self._result.mark_unfitted(i[has_conflict], Status.INVALID_START, notes)

    def _run_rounds(self, requests: np.ndarray, iterate: Iterate) -> Iterate:
        """Record a result for each of `requests`, and return their last iterates."""
        lagrangian, max_steps = self._lagrangian, self._options.max_steps
        last, pending = iterate, np.arange(len(requests))
        for round_index in range(1, _MAX_ROUNDS + 1):
            rows = requests[pending]
            iterate = find_multipliers(lagrangian, rows, iterate, max_steps)
            if len(i := np.flatnonzero(iterate.is_infeasible)):
                iterate.is_infeasible[i] = ~self._has_feasible_start(rows[i])
            # Where the solver found no maximum, the diagnosis has to confirm infeasibility.
            is_violated, following = iterate.is_infeasible & iterate.is_solved, iterate
            if len(i := np.flatnonzero(~is_violated)):
                state, part, is_violated[i] = self._finish_fits(rows[i], take_rows(iterate, i))
                self._result.write(rows[i], state.arrays)
                following = replace_rows(iterate, i, part)
            if len(i := np.flatnonzero(following.is_infeasible)):
                notes = self._explain_infeasible(rows[i], take_rows(iterate, i))
                self._result.mark_unfitted(rows[i], Status.INVALID_START, notes)
            last = replace_rows(last, pending, following)
            is_pending = is_violated & ~following.is_infeasible & (following.step_count < max_steps)
            if not len(pending := pending[is_pending]):
                break
            stiffness = np.full(len(pending), INITIAL_STIFFNESS * _STIFFNESS_GROWTH**round_index)
            iterate = take_rows(following, is_pending)._replace(stiffness=stiffness)
            iterate = lagrangian.update_variances(requests[pending], iterate)
        return last

    def _diagnose_again(self, requests: np.ndarray, iterate: Iterate) -> None:
        """Keep the results from `iterate` that are at a supremum no lower than the old one."""
        old, (state, _, _) = self._result.select(requests), self._finish_fits(requests, iterate)
        is_lower = old.has_status(*AT_SUPREMUM) & (state.objective < old.objective - _MAX_DECREASE)
        i = np.flatnonzero(state.has_status(*COMPARABLE) & ~is_lower)
        self._result.write(requests[i], state.select(i).arrays)

    def _has_feasible_start(self, requests: np.ndarray) -> np.ndarray:
        linear = self._lagrangian.linearise(requests, self._lagrangian.chunk.x[requests])
        errors = np.where(self._is_inequality, -linear.values, np.abs(linear.values))
        return (errors <= linear.rounding_errors).all(axis=1)

    def _format_names(self, mask: np.ndarray) -> str:
        return format_list([self._names[j] for j in np.flatnonzero(mask)])

    def _explain_infeasible(self, requests: np.ndarray, iterate: Iterate) -> list:
        """Return a note for each infeasible fit, which names the constraints that conflict."""
        linear = self._lagrangian.linearise(requests, iterate.x)
        values = np.where(self._is_inequality, np.minimum(linear.values, 0.0), linear.values)
        weights = self._lagrangian.compute_weights(iterate, linear)
        # They are violated, and their multipliers diverge.
        is_violated, is_divergent = (
            ~(array < 1e-10 * array.max(axis=1, keepdims=True))
            for array in (weights * values**2, iterate.multipliers**2 / weights)
        )
        masks = is_violated & (is_divergent | ~iterate.is_solved[:, None])
        return list(map(self._format_conflict, masks))

    def _format_conflict(self, mask: np.ndarray) -> str:
        return f"{_INFEASIBLE_NOTE} {self._format_names(mask)}. {_INFEASIBLE_REMEDY}"

    def _finish_fits(
        self, requests: np.ndarray, iterate: Iterate
    ) -> tuple[FitState, Iterate, np.ndarray]:
        """Diagnose and project the fits. Also return where to resume, and which need to."""
        lagrangian = self._lagrangian
        linear = lagrangian.linearise(requests, iterate.x)
        terms = lagrangian.create_terms(
            iterate.multipliers, lagrangian.compute_weights(iterate, linear)
        )
        old_violation = np.vecdot(terms.weights, compute_residuals(linear, terms) ** 2)
        # A regular fit has its active set, and so needs no kink that verification would see.
        is_active = terms.caps > compute_zero_tolerances(linear, terms.weights)
        smooth = LagrangianTerms(
            terms.multipliers * is_active, terms.weights * is_active, terms.caps + np.inf
        )
        frozen = replace_rows(terms, iterate.is_regular, take_rows(smooth, iterate.is_regular))
        chunk = lagrangian.build_chunk(requests, iterate, frozen)
        state = self._run_pipeline(chunk)
        self._diagnosis_steps[requests] += state.steps
        state.steps[:] = state.newton_steps[:] = (
            self._diagnosis_steps[requests] + iterate.step_count
        )

        linear = linearise_constraints(self._model, state.x, chunk.values, state.params)
        projection = Projection.create(state.hessian_cov, linear.parameter_jacobian, is_active)
        residuals = compute_residuals(linear, terms, projection.is_independent)
        is_certified = state.has_status(*CERTIFIED)
        violation = np.vecdot(terms.weights, residuals**2)
        distance = (projection.whiten(residuals) ** 2).sum(axis=1)
        limit = max(_MAX_VIOLATION, 100 * self._options.tol)
        is_satisfied = violation <= max(_MAX_IRREGULAR_VIOLATION, limit)
        is_satisfied &= ~is_certified | (np.fmax(violation, distance) <= limit)
        # The diagnosis may have left an inequality whose multiplier was negligible.
        is_active &= terms.weights * linear.values**2 <= max(_MAX_IRREGULAR_VIOLATION, limit)
        state.multipliers[:], state.constraint_weights[:] = (a * is_active for a in terms[:2])
        arguments = substitute_variances(iterate.variances, state.x), terms.weights, is_satisfied
        is_violated = project_fits(self._model, chunk, state, *arguments)
        is_violated |= ~is_satisfied[:, None] & (residuals != 0)
        is_violated[state.status >= Status.INVALID_DATA] = False

        is_moved = state.has_status(*AT_SUPREMUM) | ~iterate.is_converged
        is_moved &= (violation <= np.fmax(old_violation, _MAX_RESUMED_VIOLATION)) & (
            state.status != Status.UNBOUNDED
        )
        multipliers = update_first_order(linear, terms)
        iterate = iterate._replace(
            x=np.where(is_moved[:, None], state.x, iterate.x),
            multipliers=np.where(is_moved[:, None], multipliers, iterate.multipliers),
            is_infeasible=iterate.is_infeasible & ~(violation < 0.5 * old_violation),
        )
        capped = np.minimum(linear.values, frozen.caps)
        added = np.vecdot(capped, frozen.multipliers - frozen.weights * capped / 2)
        for k in np.flatnonzero(is_violated.any(axis=1)):
            state.objective[k] -= added[k]
            state.status[k], state.lacks_se[k] = Status.NOT_CONVERGED, ~state.layout.is_fixed
            state.note[k] = f"The last iterate violates {self._format_names(is_violated[k])}."
            state.mode_se[k], state.is_binding[k, self._is_inequality] = np.nan, False
        return state, iterate, is_violated.any(axis=1)

    def _run_pipeline(self, chunk: Chunk) -> FitState:
        """Return the fits of `chunk`, with the terms that it has, in a state of their own."""
        task_indices, state = chunk.task_indices, _allocate_state(self._backend, len(chunk))

        def check_missing(indices: np.ndarray) -> list[ValidationFailure]:
            failures = self._check_missing(task_indices[indices])
            return [f._replace(task_indices=task_indices.searchsorted(f[0])) for f in failures]

        renumbered = replace(chunk, task_indices=np.arange(len(chunk)))
        return FitPipeline(self._backend, state, check_missing).run([(renumbered, [])])


def raise_if_all_infeasible(state: FitState) -> None:
    """Raise if no dataset was fitted, and the constraints of some could not be satisfied."""
    if (state.status >= Status.INVALID_DATA).all():
        for note in state.note[state.status == Status.INVALID_START]:
            if note.startswith(_INFEASIBLE_NOTE):
                raise ParameterError(note)
