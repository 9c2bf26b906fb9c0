"""The arrays behind `Fit` and `Fits`, from the solver's first write to inference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..data.sources import as_slice
from ..errors import DataError, InferenceError, warn
from ..jax_settings import count_cores
from ..options import CovType, FitOptions
from ..parameters.constraint_functions import LagrangianTerms
from ..parameters.layout import ParameterLayout
from ..status import AT_SUPREMUM, Status
from .batching import DatasetBatch
from .evaluated_chunks import EvaluatedChunk, map_evaluated_chunks
from .problem import FitProblem
from .replay import CHANGED_INPUTS
from .starts import InitialValues, ValidatedStarts

type Index = int | slice | list[int] | np.ndarray

# The arrays that a task fills in, each with its name in saved results and checkpoints.
STORED_NAMES = {
    "params": "params", "hessian_cov": "cov", "lacks_se": "no_error", "x": "x", "bounds": "bounds",
    "modes": "modes", "mode_se": "mode_errors", "min_bound_distances": "floors",
    "objective": "loglik", "nobs": "nobs", "steps": "steps", "newton_steps": "newton_steps",
    "method": "method", "status": "status", "culprits": "culprits", "note": "note",
    "maxima": "maxima", "multipliers": "multipliers", "constraint_weights": "constraint_weights",
    "is_binding": "binding",
}  # fmt: skip
_ADDED_IN_FORMAT_3 = ("multipliers", "constraint_weights", "is_binding")
_OTHER_ARRAYS = ("dataset_indices", "dropped", "penalty", "robust_cov")
# Above the rounding error of an ill-conditioned model, and below any change that matters.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-10, 1e-4
# A regular maximum must also meet these, for a function in much smaller units.
_REGULAR_RELATIVE_TOLERANCE, _REGULAR_ABSOLUTE_TOLERANCE = 1e-4, 1e-12
# One core takes longer over the standard errors of a large batch than a GPU takes to fit it.
_SE_BLOCK_SIZE = 1 << 16


def _append_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.hstack([left, right]) if right.shape[1] else left


@dataclass(frozen=True, eq=False)
class FitState:
    """Every array has one leading axis of fits, which users see as `shape`: () for a `Fit`."""

    layout: ParameterLayout
    options: FitOptions
    params: np.ndarray
    hessian_cov: np.ndarray  # of `params`; undefined where `lacks_se`
    lacks_se: np.ndarray
    x: np.ndarray  # the coordinates, just inside any bound that the parameters are on
    bounds: np.ndarray  # lower and upper, for each of `ParameterLayout.bounded`
    modes: np.ndarray  # of any latent variables
    mode_se: np.ndarray
    min_bound_distances: np.ndarray  # at which a marginal likelihood can be evaluated
    objective: np.ndarray  # the log-likelihood less any penalty
    nobs: np.ndarray
    steps: np.ndarray
    newton_steps: np.ndarray
    method: np.ndarray  # an index in `HESSIAN_METHODS`
    status: np.ndarray
    culprits: np.ndarray
    note: np.ndarray  # text that adds to the status and the culprits, or None
    maxima: np.ndarray  # with `restarts`, for each distinct one: objective, start count, params
    multipliers: np.ndarray  # this and the next are `LagrangianTerms`, and 0 where inactive
    constraint_weights: np.ndarray
    is_binding: np.ndarray  # an active inequality, or an equality that earlier ones do not imply
    dataset_indices: np.ndarray  # in the problem
    dropped: np.ndarray
    # `attach` sets the next six, once all tasks have run.
    problem: FitProblem | None = None
    shape: tuple[int, ...] = ()
    levels: dict[str, list] = field(default_factory=dict)
    path: str = ""
    backend: str = "xla"
    cov_type: CovType = "hessian"
    timings: dict[str, float] = field(default_factory=dict)
    penalty: np.ndarray | None = None  # at the estimates
    robust_cov: np.ndarray | None = None  # unless `cov_type` is "hessian"

    @staticmethod
    def allocate(count: int, layout: ParameterLayout, options: FitOptions) -> FitState:
        size, restarts = layout.parameter_count, options.restarts
        has_latent = bool(layout.latent_leaves)
        constraint_shape = count, len(options.constraints.names) if options.constraints else 0
        return FitState(
            layout,
            options,
            params=np.empty((count, size)),
            hessian_cov=np.empty((count, *[size * options.hessian] * 2)),
            lacks_se=np.zeros((count, size), bool),
            x=np.empty((count, layout.coordinate_count)),
            bounds=np.empty((count, 2, len(layout.bounded_indices))),
            modes=np.empty((count, layout.latent_count)),
            mode_se=np.empty((count, layout.latent_count)),
            min_bound_distances=np.empty((count, layout.coordinate_count * has_latent)),
            objective=np.empty(count),
            nobs=np.zeros(count),
            steps=np.zeros(count, np.int32),
            newton_steps=np.zeros(count, np.int32),
            method=np.zeros(count, np.int8),
            status=np.zeros(count, np.int8),
            culprits=np.zeros((count, size), bool),
            note=np.empty(count, object),
            maxima=np.full((count, restarts + 1 if restarts else 0, 2 + size), np.nan),
            multipliers=np.zeros(constraint_shape),
            constraint_weights=np.zeros(constraint_shape),
            is_binding=np.zeros(constraint_shape, bool),
            dataset_indices=np.arange(count),
            dropped=np.zeros(count, np.int64),
        )

    def __len__(self) -> int:
        return len(self.dataset_indices)

    def __getstate__(self) -> dict[str, object]:
        """Return the results for pickling, without the function and the data."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"problem": None}

    def select(self, index: Index, shape: tuple[int, ...] = ()) -> FitState:
        """Return the fits at `index`, as views if it is a slice."""
        arrays = {name: getattr(self, name) for name in (*STORED_NAMES, *_OTHER_ARRAYS)}
        selected = {name: array[index] for name, array in arrays.items() if array is not None}
        return replace(self, **selected, shape=shape)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: getattr(self, name) for name in STORED_NAMES}

    def write(self, indices: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        """Copy the `arrays` of another state to the fits at `indices`."""
        index = as_slice(indices)
        for name, array in self.arrays.items():
            array[index] = arrays[name]

    def mark_unfitted(self, index: Index, status: Status, note: object) -> None:
        """Give the datasets at `index` a `status`, a `note` or one each, and no estimates."""
        self.params[index] = self.hessian_cov[index] = self.objective[index] = np.nan
        self.x[index] = self.bounds[index] = self.min_bound_distances[index] = np.nan
        self.modes[index] = self.mode_se[index] = np.nan
        self.status[index], self.note[index] = status, note

    def prepend_note(self, indices: Iterable[int], text: str | None) -> None:
        for k in indices if text else ():
            self.note[k] = f"{text} {self.note[k]}" if self.note[k] else text

    def export_arrays(self) -> tuple[dict[str, np.ndarray], list[str | None]]:
        """Return numeric arrays by their stored names, and the notes that "note" indexes."""
        codes = {note: k for k, note in enumerate(dict.fromkeys(self.note))}
        arrays = {STORED_NAMES[name]: array for name, array in self.arrays.items()}
        return arrays | {"note": np.array([codes[x] for x in self.note], np.int32)}, list(codes)

    def import_arrays(self, stored: Mapping[str, np.ndarray], notes: list, count: int) -> FitState:
        """Return `count` exported fits. Raise ValueError unless they are shaped as those here."""
        empty = {STORED_NAMES[name]: np.zeros((count, 0), bool) for name in _ADDED_IN_FORMAT_3}
        stored = {**empty, **stored}
        arrays: dict[str, Any] = {name: stored[key] for name, key in STORED_NAMES.items()}
        for name, array in self.arrays.items():
            if arrays[name].shape != (count, *array.shape[1:]):
                raise ValueError(f"The array {name} has the shape {arrays[name].shape}.")
        arrays["note"] = np.array(notes, object)[arrays["note"]]
        arrays |= {"dataset_indices": np.arange(count), "dropped": np.zeros(count, np.int64)}
        return replace(self, **arrays)

    def attach(self, problem: FitProblem) -> FitState:
        """Return the finished results of `problem`, whose options hold no code."""
        backends = [batch.backend for batch in problem.batches]
        options = self.options
        if options.penalty or not isinstance(options.solver, str):
            options = replace(options, solver="newton", penalty=None, batch_size=None)
        if options.constraints:
            options = replace(options, constraints=replace(options.constraints, items=()))
        return replace(
            self,
            options=options,
            dropped=problem.dropped,
            problem=problem,
            shape=problem.source.shape,
            levels=problem.levels,
            path="; ".join(dict.fromkeys(backend.path for backend in backends)),
            backend=", ".join(dict.fromkeys(backend.name for backend in backends)) or self.backend,
            cov_type="hessian" if self.options.hessian else "none",
        )

    def reshape_for_user(self, array: np.ndarray) -> Any:
        """Return `array` read-only with the leading axes `shape`, or as a Python scalar."""
        reshaped = array.reshape(self.shape + array.shape[1:])
        reshaped.flags.writeable = False
        return reshaped if reshaped.ndim else reshaped.item()

    @property
    def loglik(self) -> np.ndarray:
        return self.objective if self.penalty is None else self.objective + self.penalty

    @property
    def criteria(self) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):
            costs: dict[str, float | np.ndarray] = {"AIC": 2, "BIC": np.log(self.nobs)}
        count = self.free_parameter_counts
        return {name: cost * count - 2 * self.loglik for name, cost in costs.items()}

    @property
    def is_inequality(self) -> np.ndarray:
        """For each element of any constraints, whether it is an inequality."""
        constraints = self.options.constraints
        return np.array(constraints.is_inequality if constraints else (), bool)

    @property
    def free_parameter_counts(self) -> np.ndarray:
        """The dimension of each fit's model, which each independent equality reduces by 1."""
        ranks = self.is_binding[:, ~self.is_inequality].sum(axis=1)
        ranks[self.status >= Status.INVALID_DATA] = ranks.max(initial=0)
        return self.layout.free_parameter_count - ranks

    @property
    def lagrangian_terms(self) -> LagrangianTerms | None:
        """Those of the objective whose unconstrained maximum is at the estimates."""
        if not self.options.constraints:
            return None
        caps = np.broadcast_to(np.inf, self.multipliers.shape)
        return LagrangianTerms(self.multipliers, self.constraint_weights, caps)

    @property
    def unmasked_cov(self) -> np.ndarray:
        """The covariance of `cov_type`, with numbers even where `lacks_se`."""
        if not self.options.hessian:
            return np.broadcast_to(np.nan, (len(self), *[self.layout.parameter_count] * 2))
        return self.hessian_cov if self.robust_cov is None else self.robust_cov

    @cached_property
    def cov(self) -> np.ndarray:
        if not ((mask := self.lacks_se).any() and self.options.hessian):
            return self.unmasked_cov
        return np.where(mask[:, :, None] | mask[:, None, :], np.nan, self.unmasked_cov)

    @cached_property
    def se(self) -> np.ndarray:
        variances, se = self.unmasked_cov.diagonal(axis1=1, axis2=2), np.empty(self.params.shape)

        def fill_block(start: int) -> None:
            rows = slice(start, start + _SE_BLOCK_SIZE)
            with np.errstate(invalid="ignore"):
                np.sqrt(np.where(self.lacks_se[rows], np.nan, variances[rows]), out=se[rows])

        starts = range(0, len(self), _SE_BLOCK_SIZE)
        with ThreadPoolExecutor(count_cores()) as pool:
            list((pool.map if len(starts) > 1 else map)(fill_block, starts))
        return se

    @cached_property
    def params_and_modes(self) -> np.ndarray:
        return _append_columns(self.params, self.modes)

    @cached_property
    def params_and_modes_se(self) -> np.ndarray:
        return _append_columns(self.se, self.mode_se)

    @property
    def parameter_bounds(self) -> np.ndarray:
        """The lower and upper end of the range of each parameter."""
        return self.layout.compute_parameter_bounds(self.params, self.bounds)

    @property
    def is_weighted(self) -> bool:
        return "weights" in self.options.factors

    def has_status(self, *statuses: Status) -> np.ndarray:
        # `np.isin` takes a hundred times as long.
        return np.any([self.status == status.value for status in statuses], axis=0)

    def raise_if(self, is_invalid: np.ndarray, message: str) -> None:
        """Raise for a single fit. In a batch, warn, and the caller gives those fits NaN."""
        if is_invalid.any() and not self.shape:
            raise InferenceError(message)
        self.warn_if(is_invalid, message)

    def warn_if(self, is_affected: np.ndarray, message: str) -> None:
        if count := np.count_nonzero(is_affected):
            warn(f"In {count:,} of {len(self):,} fits: {message}" if self.shape else message)

    def require_unweighted(self, subject: str) -> None:
        """Raise under sampling weights, for a `subject` that compares log-likelihoods."""
        if self.is_weighted:
            raise InferenceError(
                f"{subject} is not valid under sampling weights, since a weighted sum of terms is "
                "not a log-likelihood. Use Wald intervals, wald_test or the bootstrap; or pass "
                "counts= if each row stands for several observations."
            )

    def require_hessian(self) -> None:
        if not self.options.hessian:
            raise InferenceError(
                'This needs the Hessian, which cov="none" never forms. Fit again from these '
                "estimates without it."
            )

    def require_problem(self) -> FitProblem:
        if self.problem is None:
            raise InferenceError(
                "This needs the log-likelihood and the data, which a saved or pickled result does "
                "not hold. Use fit.save(path), and then ml.load(path, loglik, data)."
            )
        return self.problem

    @property
    def starts(self) -> ValidatedStarts:
        """The estimates, as starting values."""
        values = _append_columns(self.params_and_modes, self.min_bound_distances)
        box = self.layout.compute_coordinate_bounds(self.bounds)
        return ValidatedStarts(self.layout, InitialValues(self.x, *box, values, self.bounds, {}))

    def select_batches(self, is_selected: np.ndarray) -> list[DatasetBatch]:
        """Return the datasets of the selected fits, which start from their estimates."""
        self.require_hessian()
        indices, problem = np.flatnonzero(is_selected), self.require_problem().in_memory
        return problem.select_batches(self.dataset_indices[indices], indices, self.starts)

    def map_chunks[Result](
        self, function: Callable[[EvaluatedChunk], Result], is_selected: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Apply `function` to the selected fits, by default those at a supremum, in chunks.

        Yields each chunk's indices with its result. Raises if a log-likelihood has changed.
        """
        is_supremum = self.has_status(*AT_SUPREMUM)

        def check_and_apply(evaluated: EvaluatedChunk) -> Result:
            indices = evaluated.result_indices
            actual, expected = evaluated.fits.solution.value, self.objective[indices]
            is_equal = np.isclose(actual, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)
            tolerances = _REGULAR_RELATIVE_TOLERANCE, _REGULAR_ABSOLUTE_TOLERANCE + self.options.tol
            is_irregular = self.status[indices] != Status.CONVERGED
            is_equal &= np.isclose(actual, expected, *tolerances) | is_irregular
            if not is_equal[is_supremum[indices]].all():
                raise DataError(CHANGED_INPUTS)
            return function(evaluated)

        batches = self.select_batches(is_supremum if is_selected is None else is_selected)
        return map_evaluated_chunks(check_and_apply, batches, self.method, self.lagrangian_terms)

    def check_inputs_unchanged(self) -> None:
        """Raise unless the function and the data still give the fitted log-likelihood."""
        list(self.map_chunks(lambda evaluated: None))
