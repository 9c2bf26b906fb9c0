"""Fit one task subject to `constraints=`, with any restarts."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ..backends.chunk import Chunk
from ..backends.protocol import Backend
from ..diagnostics.fit_batch import FitBatch
from ..diagnostics.restarts import sample_restarts, select_best_runs, tabulate_maxima
from ..solvers.newton import SolverOptions
from ..status import AT_SUPREMUM, MAXIMA
from .batching import ValidatedChunk
from .constrained_chunk import ConstrainedChunk, MissingCheck
from .state import FitState


class ConstrainedPipeline:
    """Has the arguments and the `run` of `FitPipeline`."""

    def __init__(
        self, backend: Backend, state: FitState, check_missing: MissingCheck = lambda indices: []
    ) -> None:
        self._backend, self._state, self._check_missing = backend, state, check_missing
        self._model, self._layout, self._options = backend.model, state.layout, backend.options

    def run(self, chunks: Iterable[ValidatedChunk]) -> FitState:
        if not self._model.padding:  # This overlaps the compilation of the solver.
            self._backend.start_compiling_reference(self._model)
        for chunk, failures in chunks:
            for failure in failures:
                self._state.mark_unfitted(*failure)
            if len(chunk):
                fit = self._fit_with_restarts if self._options.restarts else self._fit_chunk
                self._state.write(chunk.task_indices, fit(chunk).arrays)
        return self._state

    def _fit_chunk(self, chunk: Chunk) -> FitState:
        return ConstrainedChunk(self._backend, chunk, self._check_missing).fit()

    def _fit_with_restarts(self, chunk: Chunk) -> FitState:
        """Return the best of several complete fits, since each start needs its own multipliers."""
        options, layout, runs = self._options, self._layout, [first := self._fit_chunk(chunk)]
        indices, evaluator = np.arange(len(chunk)), self._backend.load_chunk(chunk)
        point = evaluator.solve(indices, chunk.x, chunk.box, SolverOptions(options.tol, 0, 1))
        fits = FitBatch(evaluator, indices, chunk.x, chunk.box, point, options.tol, 0)
        estimates = np.where(first.has_status(*MAXIMA)[:, None], first.x, chunk.x)
        se = np.nan_to_num(first.se)[:, np.resize(layout.primary_indices, layout.coordinate_count)]
        starts = sample_restarts(fits, estimates, se, options.restarts, options.seed)
        runs += [
            self._fit_chunk(replace(chunk, x=starts[k :: options.restarts].copy()))
            for k in range(options.restarts)
        ]
        arrays = {name: np.stack([run.arrays[name] for run in runs], 1) for name in first.arrays}
        statuses, variances = arrays["status"], np.stack([run.se**2 for run in runs], axis=1)
        values = np.where(np.isin(statuses, AT_SUPREMUM), arrays["objective"], -np.inf)
        best, _ = select_best_runs(statuses, values)
        maxima = tabulate_maxima(statuses, values, arrays["params"], variances)
        selected: dict[str, Any] = {name: array[indices, best] for name, array in arrays.items()}
        selected["maxima"] = maxima
        return replace(first, **selected)
