"""Fit one task: solve each chunk, screen the solutions, diagnose the irregular ones, and verify."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from ..backends import protocol
from ..backends.barrier import create_barrier
from ..backends.chunk import RAISED, VIOLATION, Chunk, concatenate_fits
from ..backends.protocol import HESSIAN_METHODS, Backend, BarrierFactory, Evaluator
from ..data.sources import as_slice
from ..diagnostics.convergence import get_initial_options
from ..diagnostics.coordinate_kinks import activate_kinks, is_on_kink
from ..diagnostics.fit_batch import Diagnoses, FitBatch, take_rows
from ..diagnostics.indeterminate import request_guards
from ..diagnostics.pipeline import diagnose_fits
from ..diagnostics.restarts import run_restarts
from ..diagnostics.verification import Failure, verify_fits, verify_gradients
from ..diagnostics.violations import explain_violations
from ..options import RefitRequired
from ..solvers.newton import Solution, Termination
from ..status import CERTIFIED, Status
from ..tracing.latent_checks import NO_MODE_MESSAGE, describe_missing_densities
from .batching import ValidatedChunk, ValidationFailure
from .gradient_convergence import record_gradient_statuses
from .rounding import RoundingCheck
from .state import FitState


class FitPipeline:
    """Fills the `state` of one task. A dataset's result does not depend on how chunks are cut.

    `check_missing` finishes the validation of the datasets that turn out to have no value.
    `barrier_factory` is for data that the chunks do not hold.
    """

    def __init__(
        self,
        backend: Backend,
        state: FitState,
        check_missing: Callable[[np.ndarray], list[ValidationFailure]] = lambda indices: [],
        barrier_factory: BarrierFactory | None = None,
    ) -> None:
        self._barrier_factory = barrier_factory
        self._backend, self._state, self._check_missing = backend, state, check_missing
        self._model, self._layout, self._options = backend.model, state.layout, backend.options
        self._deferred: list[tuple[Chunk, Solution]] = []
        self._verified_lengths: set[int] = set()
        is_rounded = self._model.low_precision_inputs and not self._model.total_row_count
        self._rounding = RoundingCheck(backend) if is_rounded else None

    def run(self, chunks: Iterable[ValidatedChunk]) -> FitState:
        if not self._model.padding:  # This overlaps the compilation of the solver.
            self._backend.start_compiling_reference(self._model)
        for chunk, failures in chunks:
            for failure in failures:
                self._state.mark_unfitted(*failure)
            if len(chunk):
                self.fit_chunk(chunk, self._backend.load_chunk(chunk))
        self._diagnose_deferred()
        if self._rounding:
            self._rounding.record_notes(self._state)
        return self._state

    def select_for_verification(self, chunk: Chunk) -> np.ndarray:
        """Return a mask of the fits to verify: a spread of each length, once in a task."""
        if self._model.total_row_count:  # Its blocks are verified, and not the whole.
            return np.zeros(1, bool)
        if self._model.fallbacks.verify_all or not self._options.is_batch:
            return np.ones(len(chunk), bool)
        is_selected = np.zeros(len(chunk), bool)
        lengths = chunk.lengths[chunk.to_verify] if self._model.padding else chunk.lengths[:1]
        run_lengths = lengths[np.diff(lengths, prepend=-1) != 0]  # of which there are few
        for length in set(run_lengths.tolist()) - self._verified_lengths:
            self._verified_lengths.add(length)
            indices = np.flatnonzero(chunk.lengths == length)
            count = self._backend.schedule.verified_count
            ranks: np.ndarray = (np.arange(1, count + 1) * len(indices) - 1) // count
            is_selected[indices[ranks]] = True
        return is_selected

    def fit_chunk(self, chunk: Chunk, evaluator: Evaluator) -> None:
        """Fit the datasets of `chunk`. In a longer task, defer the diagnosis of irregular fits."""
        state, options, box = self._state, self._options, chunk.box
        indices = np.arange(len(chunk))
        if options.optax:
            chunk.x, step_counts = evaluator.run_optax(indices, chunk.x, box, options.max_steps)
            state.steps[chunk.task_indices] = step_counts
        if not options.hessian:
            self._accept_chunk(chunk)
            self._classify_by_gradient(chunk, evaluator)
            return
        solver_options = get_initial_options(evaluator, options.tol, options.max_newton_steps)
        schedule = self._backend.schedule
        fraction = schedule.straggler_fraction * (len(state) >= schedule.min_deferring_size)
        solution = evaluator.solve(indices, chunk.x, box, solver_options, 1.0, fraction)
        method = HESSIAN_METHODS.index(evaluator.hessian_method)
        has_nan = np.isnan(solution.value).any()
        if has_nan and not (is_complete := self._reject_incomplete(chunk, solution)).all():
            chunk, solution = chunk[is_complete], take_rows(solution, is_complete)
            if not len(chunk):
                return
            evaluator = self._backend.load_chunk(chunk)
        self._accept_chunk(chunk)
        fits = self._make_fit_batch(chunk, evaluator, solution)
        self._record_estimates(chunk, fits)
        state.method[as_slice(chunk.task_indices)] = method
        needs_diagnosis = ~evaluator.screen(solution, chunk.box) | (state.options.restarts > 0)
        # A start with no value is verified now, before the diagnosis replaces it.
        has_no_value = ~np.isfinite(solution.value)
        if has_no_value.any():
            has_no_value &= solution.termination == Termination.NONFINITE_START
        is_selected = chunk.to_verify & (~needs_diagnosis | has_no_value)
        try:
            self._verify(chunk, fits, is_selected)
        except RefitRequired:
            # A stationary point on a kink has a Hessian for each side, so the mismatch is real.
            if not (is_kink := is_on_kink(fits) & ~needs_diagnosis)[is_selected].any():
                raise
            self._verify(chunk, fits, is_selected & ~is_kink)
            termination = np.where(is_kink, Termination.STALLED, solution.termination)
            solution = solution._replace(termination=termination)
            needs_diagnosis = needs_diagnosis | is_kink
        if len(irregular := np.flatnonzero(needs_diagnosis)) and len(state) == 1:
            self._diagnose(chunk, evaluator, solution)
        elif len(irregular):
            self._deferred.append((chunk[irregular], take_rows(solution, irregular)))
        if self._rounding:
            self._rounding.add_fits(chunk, solution)
        if sum(len(chunk) for chunk, _ in self._deferred) >= schedule.chunk_size:
            self._diagnose_deferred()

    def _reject_incomplete(self, chunk: Chunk, solution: Solution) -> np.ndarray:
        """Record the datasets that have a missing value, and return a mask of the others."""
        is_complete, rows = np.ones(len(chunk), bool), chunk.task_indices
        for failure in self._check_missing(rows[np.isnan(solution.value)]):
            self._state.mark_unfitted(*failure)
            is_complete &= ~np.isin(rows, failure.task_indices)
        return is_complete

    def _accept_chunk(self, chunk: Chunk) -> None:
        rows = as_slice(chunk.task_indices)
        self._state.nobs[rows], self._state.bounds[rows] = chunk.nobs, chunk.bounds
        chunk.to_verify = self.select_for_verification(chunk)

    def _classify_by_gradient(self, chunk: Chunk, evaluator: Evaluator) -> None:
        statistics = evaluator.compute_gradient_statistics(np.arange(len(chunk)), chunk.x)
        has_value = np.isfinite(statistics.value) & ~statistics.has_violation
        if (lacks_gradient := has_value & ~np.isfinite(statistics.gradient).all(axis=1)).any():
            request_guards(self._backend, chunk, lacks_gradient, has_value=True)
        record_gradient_statuses(self._state, chunk, statistics)
        is_invalid = statistics.has_violation
        notes = explain_violations(self._backend, chunk, is_invalid, chunk.x, chunk.x[:, :0])
        self._state.mark_unfitted(chunk.task_indices[is_invalid], Status.INVALID_DATA, notes)
        self.record_failures(chunk.task_indices, verify_gradients(self._backend, chunk, statistics))
        if self._rounding:
            self._rounding.add_gradients(chunk, statistics)

    def _make_fit_batch(self, chunk: Chunk, evaluator: Evaluator, solution: Solution) -> FitBatch:
        limits = self._options.tol, self._options.max_newton_steps
        barrier = self._barrier_factory or partial(create_barrier, self._backend, chunk)
        indices = np.arange(len(chunk))
        return FitBatch(evaluator, indices, chunk.x, chunk.box, solution, *limits, barrier)

    def _verify(self, chunk: Chunk, fits: FitBatch, is_selected: np.ndarray) -> None:
        if is_selected.any():
            rows = chunk.task_indices[fits.indices]
            failures = verify_fits(
                self._backend, chunk, fits, is_selected, self._state.status[rows]
            )
            self.record_failures(rows, failures)

    def record_failures(self, rows: np.ndarray, failures: dict[int, Failure]) -> None:
        """Withdraw the status and standard errors of `rows[k]` for each failed verification k."""
        state = self._state
        for k, (note, is_wrong) in failures.items():
            state.status[row := rows[k]], state.note[row] = Status.NOT_CONVERGED, note
            state.culprits[row] = self._layout.scatter_to_parameters(is_wrong[None])[0]
            state.lacks_se[row], state.mode_se[row] = ~self._layout.is_fixed, np.nan

    def _record_estimates(self, chunk: Chunk, fits: FitBatch) -> None:
        state, layout, solution = self._state, self._layout, fits.solution
        rows, x = as_slice(chunk.task_indices), solution.x
        state.params[rows] = layout.to_parameters(x, chunk.values)
        state.hessian_cov[rows] = layout.transform_cov(x, chunk.values, solution.covariance)
        state.x[rows], state.objective[rows] = x, solution.value
        state.steps[rows] += solution.step_count - state.newton_steps[rows]
        state.newton_steps[rows] = solution.step_count
        if layout.latent_leaves:
            evaluator = cast(protocol.ChunkEvaluator, fits.evaluator)
            posterior = evaluator.compute_latent_posterior(fits.indices, solution)
            propagated = ((solution.covariance @ posterior.slopes) * posterior.slopes).sum(axis=1)
            state.modes[rows] = posterior.modes
            state.mode_se[rows] = np.sqrt(posterior.variances + propagated)
            state.min_bound_distances[rows] = solution.objective_state[:, layout.latent_count :]

    def _diagnose_deferred(self) -> None:
        if self._deferred:
            self._diagnose_in_chunks(*concatenate_fits(self._deferred))
            self._deferred.clear()

    def _diagnose_in_chunks(self, fitted: Chunk, solution: Solution) -> None:
        size = self._backend.schedule.chunk_size
        for part in (slice(start, start + size) for start in range(0, len(fitted), size)):
            chunk = fitted[part]
            self._diagnose(chunk, self._backend.load_chunk(chunk), take_rows(solution, part))

    def _diagnose(self, chunk: Chunk, evaluator: Evaluator, solution: Solution) -> None:
        """Finish the stragglers, run any restarts, and give each fit its status."""
        state, rows = self._state, chunk.task_indices
        fits = self._make_fit_batch(chunk, evaluator, solution)
        # A callback must raise again, since its message is on the evaluator of an earlier chunk.
        is_running = np.isin(solution.termination, (Termination.RUNNING, RAISED))
        finished = fits[is_running].solve_from(chunk.x[is_running])
        fits = fits.replace_solutions(is_running, finished.solution)
        solution, termination = fits.solution, fits.solution.termination
        if (backend := self._backend).cpu_backend:
            FitPipeline(backend.cpu_backend, state)._diagnose_in_chunks(chunk, solution)
            return
        is_invalid, has_raised = termination == VIOLATION, termination == RAISED
        notes = explain_violations(backend, chunk, is_invalid, solution.x, solution.objective_state)
        state.mark_unfitted(rows[is_invalid], Status.INVALID_DATA, notes)
        errors = (evaluator.errors[k] for k in fits.indices[has_raised])
        notes = [f"The log-likelihood raised an error: {error}" for error in errors]
        state.mark_unfitted(rows[has_raised], Status.RAISED, notes)
        has_value = np.isfinite(solution.value)
        if (lacks_derivatives := (termination == Termination.NONFINITE_START) & has_value).any():
            request_guards(backend, chunk, lacks_derivatives, has_value=True)
            is_retried = evaluator.with_forward_mode() is not None
            method = "forward over forward" if is_retried else evaluator.hessian_method
            state.method[rows[lacks_derivatives]] = HESSIAN_METHODS.index(method)
        if (is_valid := ~is_invalid & ~has_raised).any():
            fits = self._assign_statuses(replace(chunk, inputs=[])[is_valid], fits[is_valid])
            self._verify(chunk, fits, chunk.to_verify[is_valid])
            if (has_no_start := state.status[rows] == Status.INVALID_START).any():
                request_guards(backend, chunk, has_no_start, has_value=False)

    def _assign_statuses(self, chunk: Chunk, fits: FitBatch) -> FitBatch:
        """Record a diagnosis of each fit, and return the fits at their final estimates."""
        state, layout, options, rows = self._state, self._layout, self._options, chunk.task_indices
        if state.options.restarts:
            diagnoses, maxima = run_restarts(fits, options.restarts, options.seed)
            values = np.repeat(chunk.values[:, None], maxima.shape[1], axis=1)
            state.maxima[rows, :, :2] = maxima[..., :2]
            state.maxima[rows, :, 2:] = layout.to_parameters(maxima[..., 2:], values)
        else:
            diagnoses = diagnose_fits(fits)
        self._record_estimates(chunk, diagnoses.fits)
        self._record_diagnoses(chunk, diagnoses)
        if layout.latent_leaves and len(failed := rows[~np.isin(diagnoses.status, CERTIFIED)]):
            model = self._model
            hint = describe_missing_densities(layout, model.program, model.data_input_indices)
            state.prepend_note(failed, hint)
        return activate_kinks(diagnoses)

    def _record_diagnoses(self, chunk: Chunk, diagnoses: Diagnoses) -> None:
        state, layout, rows = self._state, self._layout, chunk.task_indices
        x, status = diagnoses.estimates, diagnoses.status.copy()
        state.params[rows] = layout.to_parameters(x, chunk.values)
        is_faulty = layout.mask_affected(x, chunk.values, diagnoses.culprit_directions)
        is_on_bound = layout.mask_on_bound(state.params[rows], diagnoses.is_bound_estimate)
        is_on_bound = is_on_bound & diagnoses.is_bound_estimate.any(axis=1, keepdims=True)
        # At a corner of a simplex, some coordinates have no effect on the parameters.
        is_corner = is_on_bound.any(axis=1) & ~is_faulty.any(axis=1)
        status[(status == Status.NOT_IDENTIFIED) & is_corner] = Status.BOUNDARY
        lacks_all_se = np.isin(status, (Status.UNBOUNDED, Status.NOT_CONVERGED))[:, None]
        state.lacks_se[rows] = (is_faulty | is_on_bound | lacks_all_se) & ~layout.is_fixed
        state.culprits[rows] = is_faulty | (is_on_bound & ~lacks_all_se)
        state.status[rows], state.note[rows] = status, diagnoses.note
        state.mode_se[rows[~np.isin(status, CERTIFIED)]] = np.nan
        is_invalid = status == Status.INVALID_START
        notes = diagnoses.note[is_invalid] + (f" {NO_MODE_MESSAGE}" if layout.latent_leaves else "")
        state.mark_unfitted(rows[is_invalid], Status.INVALID_START, notes)
