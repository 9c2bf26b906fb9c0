"""Fits under diagnosis, and the statuses assigned to them. Arrays have a leading axis of fits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..backends.protocol import MAX_PROBED_SIZE, BarrierFactory, Evaluator
from ..linalg import make_diagonal
from ..solvers.bounds import Box, keep_inside
from ..solvers.newton import Solution, SolverOptions, Termination
from ..status import Status
from .convergence import get_initial_options

type Index = np.ndarray | slice
type Mask = np.ndarray | bool
UNDECIDED = -1
# Values of the log-likelihood that differ by no more than this are equal for any inference.
VALUE_TOL = 1e-6


def take_rows[Arrays: tuple](arrays: Arrays, index: Index | int) -> Arrays:
    """Apply `index` to the first axis of each array in the named tuple `arrays`."""
    if isinstance(index, np.ndarray) and index.dtype == bool:
        index = np.flatnonzero(index)

    def take_array(array: np.ndarray) -> np.ndarray:
        # One large matrix is repeated as a view, since probes only read it.
        if len(array) == 1 and array.size > MAX_PROBED_SIZE**2:
            return np.broadcast_to(array[0], np.zeros(1)[index].shape + array.shape[1:])
        return array.take(index, axis=0) if isinstance(index, np.ndarray) else array[index]

    return type(arrays)(*map(take_array, arrays))


def replace_rows[Arrays: tuple](arrays: Arrays, index: Index, rows: Arrays) -> Arrays:
    """Return `arrays` with `rows` at `index`, and modify neither."""
    if not len(rows[0]):
        return arrays
    if len(arrays[0]) == 1:
        return rows
    copies = [np.array(array) for array in arrays]
    for copy, part in zip(copies, rows):
        copy[index] = part
    return type(arrays)(*copies)


@dataclass(frozen=True)
class FitBatch:
    """The current solution of each fit. Methods that move the fits return a new batch."""

    evaluator: Evaluator
    indices: np.ndarray  # of each fit's dataset in `evaluator`
    start: np.ndarray
    box: Box
    solution: Solution
    tol: float
    max_steps: int
    create_barrier: BarrierFactory | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Index) -> FitBatch:
        box, solution = take_rows(self.box, index), take_rows(self.solution, index)
        indices, start = self.indices[index], self.start[index]
        return replace(self, indices=indices, start=start, box=box, solution=solution)

    @property
    def x(self) -> np.ndarray:
        return self.solution.x

    @property
    def value(self) -> np.ndarray:
        return self.solution.value

    @property
    def valid_value(self) -> np.ndarray:
        """The log-likelihood, or -inf where its evaluation failed."""
        is_valid = self.solution.termination < Termination.NONFINITE_START
        return np.where(is_valid, self.value, -np.inf)

    @property
    def noise(self) -> np.ndarray:
        """A change in the log-likelihood that is too small to mean anything."""
        return 1e-9 + 1e-13 * np.abs(self.value)

    @property
    def options(self) -> SolverOptions:
        return get_initial_options(self.evaluator, self.tol, self.max_steps)

    @property
    def ascent_bound(self) -> np.ndarray:
        return self.get_bound_along(self.solution.gradient)

    @property
    def is_on_bound(self) -> np.ndarray:
        is_free = self.box.lower < self.box.upper
        return self.solution.is_active & is_free & np.isfinite(self.ascent_bound)

    @property
    def is_fixed(self) -> np.ndarray:
        """The parameters that a search must not move: on a bound, or between equal bounds."""
        return self.is_on_bound | (self.box.lower == self.box.upper)

    def get_bound_along(self, direction: np.ndarray) -> np.ndarray:
        return np.where(direction > 0, self.box.upper, self.box.lower)

    def repeat_each(self, count: int) -> FitBatch:
        return self[np.arange(len(self)).repeat(count)]

    def with_solution(self, solution: Solution) -> FitBatch:
        return replace(self, solution=solution)

    def replace_solutions(self, index: Index, solution: Solution) -> FitBatch:
        return self.with_solution(replace_rows(self.solution, index, solution))

    def clip_to_box(self, x: np.ndarray) -> np.ndarray:
        """Return `x`, moved back toward the current point wherever it has reached a bound."""
        return keep_inside(x, self.x, self.box, np)

    def clip_points(self, x: np.ndarray) -> np.ndarray:
        """Apply `clip_to_box` to points shaped (fits, points, size)."""
        return keep_inside(x, self.x[:, None], Box(*(bound[:, None] for bound in self.box)), np)

    def solve_from(self, x: np.ndarray) -> FitBatch:
        return self.with_solution(self.evaluator.solve(self.indices, x, self.box, self.options))

    def resume_from(
        self, x: np.ndarray, is_fixed: Mask = False, options: SolverOptions | None = None
    ) -> FitBatch:
        """Maximise from `x` over the parameters outside `is_fixed`, and add to the step counts."""
        box = Box(*(np.where(is_fixed, x, bound) for bound in self.box))
        result = self.evaluator.solve(self.indices, x, box, options or self.options)
        step_count = self.solution.step_count + result.step_count
        return self.with_solution(result._replace(step_count=step_count))

    def profile_parameter(self, x: np.ndarray, j: np.ndarray) -> FitBatch:
        """Maximise from `x` with parameter `j[i]` of fit i fixed."""
        return self.resume_from(self.clip_to_box(x), np.arange(x.shape[1]) == j[:, None])

    def evaluate_at(self, x: np.ndarray) -> FitBatch:
        """Move the fits to `x`, and compute the derivatives there."""
        result = self.evaluator.solve(self.indices, x, self.box, SolverOptions(self.tol, 0, 1))
        return self.with_solution(result._replace(step_count=self.solution.step_count))

    def compute_increases(self, x: np.ndarray) -> np.ndarray:
        """Return the increase in log-likelihood at `x`, which is shaped (fits, points, size)."""
        if not len(self):
            return np.zeros(x.shape[:2])
        x = self.clip_points(x)
        indices, points = self.indices.repeat(x.shape[1]), x.reshape(-1, x.shape[2])
        values = self.evaluator.compute_values(indices, points).reshape(x.shape[:2])
        return np.where(np.isnan(values), -np.inf, values - self.value[:, None])

    def vary_parameter(self, j: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return points (fits, points, size) at which parameter `j[i]` of fit i is `values[i]`."""
        x = self.x[:, None].repeat(values.shape[1], axis=1)
        x[np.arange(len(j)), :, j] = values
        return x

    def keep_best(
        self, trials: FitBatch, margin: np.ndarray | float = 0.0, parents: np.ndarray | None = None
    ) -> FitBatch:
        """Move each fit to the best of its `trials` that exceeds its value by more than `margin`.

        `parents` has the index of each trial's fit. The default is the order of `repeat_each`.
        """
        if parents is None:
            parents = np.arange(len(self)).repeat(len(trials) // max(len(self), 1))
        threshold = np.nan_to_num(self.value, nan=-np.inf) + margin
        better = np.flatnonzero(trials.valid_value > threshold[parents])
        better = better[np.argsort(-trials.value[better], kind="stable")]
        i, first = np.unique(parents[better], return_index=True)
        return self.replace_solutions(i, take_rows(trials.solution, better[first]))


class Diagnoses:
    """The status of each fit, which begins as UNDECIDED, with its explanation."""

    def __init__(self, fits: FitBatch) -> None:
        count, size = fits.start.shape
        self.fits = fits
        self.status = np.full(count, UNDECIDED)
        self.note = np.empty(count, object)
        # Each nonzero row is a direction that has no standard error.
        self.culprit_directions = np.zeros((count, size, size))

    def __getitem__(self, index: Index) -> Diagnoses:
        part = Diagnoses(self.fits[index])
        part.status, part.note = self.status[index], self.note[index]
        part.culprit_directions = self.culprit_directions[index]
        return part

    def __setitem__(self, index: Index, part: Diagnoses) -> None:
        self.fits = self.fits.replace_solutions(index, part.fits.solution)
        self.status[index], self.note[index] = part.status, part.note
        self.culprit_directions[index] = part.culprit_directions

    @property
    def is_undecided(self) -> np.ndarray:
        return self.status == UNDECIDED

    @property
    def is_bound_estimate(self) -> np.ndarray:
        """The parameters whose estimate is a bound, just inside which the solver stops."""
        excluded = UNDECIDED, Status.CONVERGED, Status.UNBOUNDED, Status.NOT_CONVERGED
        return self.fits.is_on_bound & ~np.isin(self.status, excluded)[:, None]

    @property
    def estimates(self) -> np.ndarray:
        return np.where(self.is_bound_estimate, self.fits.ascent_bound, self.fits.x)

    def set_status(
        self, index: Index, status: Status, culprits: np.ndarray | None = None
    ) -> Diagnoses:
        """Decide the fits at `index`. `culprits` has, for every fit, a mask or directions."""
        self.status[index] = status
        if culprits is not None:
            rows = culprits[index]
            self.culprit_directions[index] = make_diagonal(rows) if rows.ndim == 2 else rows
        return self

    def run_test(self, test: Callable[[FitBatch], Diagnoses], where: Mask = True) -> Diagnoses:
        """Run `test` on the undecided fits in `where`. It may also move them to better points."""
        if (is_selected := self.is_undecided & where).any():
            self[is_selected] = test(self.fits[is_selected])
        return self
