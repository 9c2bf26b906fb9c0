"""The solver's iterates, reconstructed by repeating the fit with fewer steps."""

import numpy as np

from ..errors import InferenceError
from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.starts import ValidatedStarts
from ..fitting.state import FitState
from ..solvers.bounds import Box
from ..solvers.newton import SolverOptions

_MAX_POINT_COUNT = 60


def _sample_step_counts(max_steps: int) -> list[int]:
    """Return 0 to `max_steps`, spaced geometrically if there are too many to repeat."""
    if max_steps < _MAX_POINT_COUNT:
        return list(range(max_steps + 1))
    counts = np.geomspace(1, max_steps, _MAX_POINT_COUNT).round().astype(int)
    return [0, *np.unique(counts).tolist()]


def reconstruct_history(state: FitState) -> np.ndarray:
    """Return rows of (steps, log-likelihood, Newton decrement), without fallbacks or restarts."""
    options, starts = state.require_problem().options, state.require_problem().starts
    if options.constraints:
        raise InferenceError("The iterates of a fit with `constraints` cannot be reconstructed.")
    if options.batch_size:
        raise InferenceError("The iterates of a fit with `batch_size` cannot be reconstructed.")
    if isinstance(starts, ValidatedStarts) and not options.is_batch:
        raise InferenceError(
            "A loaded fit does not store its start. Fit again to see its iterates."
        )

    def replay_fit(evaluated: EvaluatedChunk) -> np.ndarray:
        batch, evaluator, indices = evaluated.batch, evaluated.evaluator, evaluated.fits.indices
        start = starts.take(batch.datasets, batch.source_indices, state.dataset_indices)
        box, rows = Box(start.lower, start.upper), []

        def append_row(offset: int, x: np.ndarray, steps: int) -> None:
            solver_options = SolverOptions(options.tol, steps, steps + 1)
            solution = evaluator.solve(indices, x, box, solver_options)
            rows.append((offset + solution.step_count[0], solution.value[0], solution.decrement[0]))

        x, optax_steps = start.x, int(state.steps[0] - state.newton_steps[0])
        for steps in _sample_step_counts(optax_steps) if optax_steps else ():
            x = evaluator.run_optax(indices, start.x, box, steps)[0]
            append_row(steps, x, 0)
        for steps in _sample_step_counts(state.newton_steps[0]):
            append_row(optax_steps, x, steps)
        return np.array(rows)

    ((_, rows),) = state.map_chunks(replay_fit, np.ones(1, bool))
    return rows[np.unique(rows[:, 0], return_index=True)[1]]
