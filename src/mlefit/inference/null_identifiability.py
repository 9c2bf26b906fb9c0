"""Detect parameters that exist only under the alternative hypothesis (Davies' problem).

The position of a peak has no effect when its amplitude is 0, and the likelihood ratio is then not
chi-square. A *restriction* is a point of the full model that may represent the null: the null's
estimates and fixed values, with at most one parameter that the null lacks set to 0 or to a bound.
Parameters are reported if, at some restriction,

1. the log-likelihood does not depend on them,
2. the remaining parameters are as many as the null's, and reach its log-likelihood, and
3. varying them makes the scores span more dimensions than the full model has parameters.

The third condition exempts a singular parametrisation of a regular model, such as the phase of a
sinusoid of amplitude 0, or the correlation that belongs to a variance of 0.
"""

from collections.abc import Iterator

import numpy as np
from numpy.linalg import diagonal

from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.state import FitState
from ..linalg import get_generic_vector
from ..parameters.layout import ParameterLayout
from ..solvers.bounds import Box, keep_inside
from ..solvers.newton import Solution, SolverOptions
from ..status import MAXIMA, Status

# The problem belongs to the model and not to the data, so a few datasets decide for a batch.
_SAMPLE_SIZE = 4
# Each parameter that the null lacks costs up to three evaluations of the Hessian.
_MAX_ABSENT_COUNT = 20
# In place of minus infinity, for a logarithm or a logit.
_LOG_ZERO = -100.0
# Derivatives may be NaN on a bound, so the solver starts this fraction of the way to the estimate.
_OFFSET_FRACTION = 1e-60
_SOLVER_OPTIONS = SolverOptions(1e-12, 200, 40)
_MAX_SENSITIVITY_RATIO = 1e-8
_MIN_SINGULAR_VALUE = 1e-7  # of columns of unit length
_MAX_TERM_COUNT = 10_000  # in the sample that gives the rank of the scores


def find_unidentified_under_null(
    null: FitState, full: FitState, is_selected: np.ndarray
) -> np.ndarray:
    """Return a mask (fits, parameters of `full`) of those that have no effect under the `null`."""
    layout = full.layout
    is_unidentified = np.zeros((len(full), layout.parameter_count), bool)
    # It takes one parameter to remove the effect of another. A marginal likelihood has no scores
    # for condition 3, and is only extrapolated to a variance of 0.
    is_supported = full.problem and full.options.hessian and not layout.latent_leaves
    if layout.free_parameter_count - null.layout.free_parameter_count < 2 or not is_supported:
        return is_unidentified

    # Fixed values may differ by dataset, so each pattern of zeros and bounds has its own sample.
    null_indices, is_freed = match_parameters(null.layout, layout)
    values = null.params[:, null_indices[is_freed]]
    is_special = (values == 0) | (values == full.parameter_bounds[..., is_freed]).any(axis=0)
    patterns = (is_special * get_generic_vector(layout.parameter_count)[is_freed]).sum(axis=1)
    is_eligible = is_selected & null.has_status(*MAXIMA)
    is_irregular = (null.status != Status.CONVERGED) | (full.status != Status.CONVERGED)
    is_sampled = np.zeros(len(full), bool)
    for pattern in np.unique(patterns[is_eligible]):
        group = np.flatnonzero(is_eligible & (patterns == pattern))
        is_sampled[group[np.argsort(is_irregular[group], stable=True)[:_SAMPLE_SIZE]]] = True

    def check_chunk(evaluated: EvaluatedChunk) -> list[np.ndarray]:
        if evaluated.model.program.has_callbacks:  # which may raise far from the estimate
            return []
        return [_RestrictionSearch(null, evaluated, k).run() for k in range(len(evaluated.chunk))]

    for indices, masks in full.map_chunks(check_chunk, is_sampled):
        for index, mask in zip(indices, masks):
            if mask.any():
                is_unidentified[is_selected & (patterns == patterns[index])] |= mask
    return is_unidentified


def match_parameters(null: ParameterLayout, full: ParameterLayout) -> tuple[np.ndarray, np.ndarray]:
    """Return each parameter's index in `null` by name, or -1, and whether only `null` fixes it."""
    index_by_name = {name: k for k, name in enumerate(null.names)}
    indices = np.array([index_by_name.get(name, -1) for name in full.names])
    return indices, (indices >= 0) & null.is_fixed[indices] & ~full.is_fixed


def _compute_sensitivity(solution: Solution) -> np.ndarray:
    """Return the inverse square of the step in each coordinate that changes the value by 1."""
    return solution.gradient**2 + np.abs(diagonal(solution.hessian))


class _RestrictionSearch:
    """Tests the conditions on dataset `k` of a chunk of full fits. Masks are of coordinates."""

    def __init__(self, null: FitState, evaluated: EvaluatedChunk, k: int) -> None:
        chunk, index = evaluated.chunk, evaluated.result_indices[k]
        self._evaluator, self._model, self._k = evaluated.evaluator, evaluated.model, k
        self._estimate, self._box = chunk.x[k], Box(chunk.lower[k], chunk.upper[k])
        self._sensitivity = _compute_sensitivity(evaluated.fits.solution)[k]
        self._null_value, self._null_size = null.objective[index], null.layout.free_parameter_count
        self._tolerance = 1e-9 + 1e-13 * abs(self._null_value)  # above the rounding error

        layout = evaluated.model.layout
        null_indices, is_freed = match_parameters(null.layout, layout)
        is_absent = (null_indices < 0) & ~layout.is_fixed
        # An amplitude that the null estimates at its bound of 0 is not part of the hypothesis.
        is_copied = (null_indices >= 0) & ~null.culprits[index, null_indices] & ~layout.is_fixed
        params = np.where(is_copied, null.params[index, null_indices], chunk.values[k])
        x = [b.domain.to_coordinates(params[None, b.parameters])[0] for b in layout.blocks]
        self._base = np.clip(np.concatenate(x), *self._box)

        # A coordinate of a simplex or the like changes several parameters.
        changes = layout.compute_jacobian(chunk.x[k, None], chunk.values[k, None])[0] != 0
        self._is_absent, changes_freed = changes @ is_absent, changes @ is_freed
        self._is_tested = self._is_absent | changes_freed
        is_on_bound = (self._base == self._box.lower) | (self._base == self._box.upper)
        self._is_fixed = is_freed[layout.primary_indices] | (changes_freed & is_on_bound)

    def run(self) -> np.ndarray:
        """Return a mask of the parameters that meet the three conditions."""
        for x, is_fixed in self._list_restrictions():
            if not (is_flat := self._find_flat_coordinates(x)).any():
                continue
            maximum = self._reproduce_null(x, is_fixed | is_flat)
            if maximum is not None and self._has_excess_score_rank(maximum, is_flat):
                return self._model.layout.scatter_to_parameters(is_flat[None])[0]
        return np.zeros(self._model.layout.parameter_count, bool)

    def _list_restrictions(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each restriction, with the coordinates that it fixes."""
        if self._is_fixed.any():
            yield self._base, self._is_fixed
        absent, (lower, upper) = np.flatnonzero(self._is_absent), self._box
        if len(absent) > _MAX_ABSENT_COUNT:
            return
        interior_zero = np.where((lower < 0) & (upper > 0), 0.0, np.nan)
        log_zero = np.where(np.isinf(lower) & np.isinf(upper), _LOG_ZERO, np.nan)
        for values in (lower, upper, interior_zero, log_zero):
            for j in absent[np.isfinite(values[absent])]:
                is_set = np.arange(len(values)) == j
                yield np.where(is_set, values, self._base), self._is_fixed | is_set

    def _find_flat_coordinates(self, x: np.ndarray) -> np.ndarray:
        """Return the tested coordinates on which the log-likelihood does not depend at `x`."""
        solution = self._evaluate_points(x[None])
        # The derivatives select candidates. They may be NaN on a bound, so the values decide.
        ratios = _compute_sensitivity(solution)[0] / self._sensitivity
        is_flat = self._is_tested & ~(ratios > _MAX_SENSITIVITY_RATIO) & np.isfinite(solution.value)
        trials = self._displace_estimate(np.array([[-1.0], [1.0]]))
        for j in np.flatnonzero(is_flat):
            values = self._evaluate_points(np.where(np.arange(len(x)) == j, trials, x)).value
            is_flat[j] = (np.abs(values - solution.value) < self._tolerance).all()
        return is_flat

    def _reproduce_null(self, x: np.ndarray, is_fixed: np.ndarray) -> np.ndarray | None:
        """Return the maximum over the other coordinates from `x` if it is the null's, or None."""
        if np.count_nonzero(~is_fixed) > self._null_size:  # the test also covers other effects
            x = np.where(self._is_absent & ~is_fixed, np.clip(0.0, *self._box), x)
            is_fixed = is_fixed | self._is_absent
        if np.count_nonzero(~is_fixed) != self._null_size:
            return None
        x = np.nextafter(x + _OFFSET_FRACTION * (self._estimate - x), self._estimate)
        box = Box(*(np.where(is_fixed, x, bound)[None] for bound in self._box))
        solution = self._evaluator.solve(np.array([self._k]), x[None], box, _SOLVER_OPTIONS)
        is_equal = abs(solution.value[0] - self._null_value) < 1e3 * self._tolerance
        return solution.x[0] if is_equal else None

    def _has_excess_score_rank(self, x: np.ndarray, is_flat: np.ndarray) -> bool:
        """Return whether varying the flat coordinates of `x` gives more scores than parameters."""
        size, term_count = len(x), self._model.term_count
        if term_count <= size:  # as for a total, so there is no evidence for an exemption
            return True
        point_count = 2 * (np.count_nonzero(is_flat) + 2)
        # The scale on which the scores change may be below or far above the standard error.
        scales = np.geomspace(0.1, 30, point_count)[:, None]
        offsets = scales * np.random.default_rng(0).normal(size=(point_count, size))
        columns, stride = [], term_count // _MAX_TERM_COUNT + 1
        for point in np.where(is_flat, self._displace_estimate(offsets), x):
            scores = self._evaluator.compute_scores(np.array([self._k]), point[None])[1][0]
            columns.append(scores[::stride, ~is_flat])
        matrix = np.hstack(columns)
        matrix = np.nan_to_num(matrix / np.linalg.norm(matrix, axis=0), posinf=0, neginf=0)
        return bool(np.linalg.matrix_rank(matrix, _MIN_SINGULAR_VALUE) > size)

    def _displace_estimate(self, offsets: np.ndarray) -> np.ndarray:
        """Return points inside the bounds, at `offsets` standard errors from the estimate."""
        points = self._estimate + offsets * self._sensitivity**-0.5
        return keep_inside(points, self._estimate, self._box, np)

    def _evaluate_points(self, x: np.ndarray) -> Solution:
        """Return the value and derivatives at each row of `x`, from a solve with no steps."""
        unbounded = Box(np.full_like(x, -np.inf), np.full_like(x, np.inf))
        indices = np.full(len(x), self._k)
        return self._evaluator.solve(indices, x, unbounded, SolverOptions(1.0, 0, 1))
