"""Fit bootstrap replicates as one batch, and compute confidence intervals from them."""

import numbers
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from ..data.bootstrap_replicates import ResampledReplicates, SimulatedReplicates, extract_dataset
from ..data.columns import disable_dropping
from ..data.input_formats import DataSource
from ..data.pytree import CLUSTER_ROLES
from ..data.sources import Datasets
from ..errors import InferenceError, OptionError
from ..fitting.batching import DatasetBatch
from ..fitting.driver import fit_datasets
from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.problem import FitProblem, check_result_memory, run_with_fallbacks
from ..fitting.state import FitState
from ..options import Cluster, FitOptions, Hac, StageTimer
from ..status import MAXIMA, Status
from . import covariance
from .delta_method import DerivedFunction, evaluate_penalty
from .independence import find_dependent_datasets
from .intervals import check_method, compute_critical_value
from .scores import compute_parameter_scores, require_terms

_USE_SIMULATION = "Draw datasets from the model instead, with bootstrap(simulate=...)."
_RESAMPLING_ERRORS = (
    "The terms depend on other rows outside their row or cluster, as with lags, a recursion or "
    f"mean(y), so these cannot be resampled. {_USE_SIMULATION} For dependence within groups, use "
    "cov=ml.cluster(ids).",
    covariance.MISSING_IDS,
    "There is only one cluster, so there is nothing to resample.",
    "Rows can be resampled only if `counts` are whole numbers.",
)


def fit_replicates(
    state: FitState,
    count: int,
    seed: int,
    simulate: Callable | None,
    executor: Executor | None,
    progress: bool | None,
) -> FitState:
    """Return `count` fitted replicates of each fit: from `simulate`, or else by resampling."""
    _check_arguments(state, count, simulate)
    options = replace(
        state.require_problem().options, solver="newton", batch_size=None, seed=seed, is_batch=True,
        missing=disable_dropping(state.options.missing), timer=StageTimer(),
    )  # fmt: skip
    check_result_memory(len(state) * count, state.layout, options)
    is_selected = state.has_status(*MAXIMA)
    state.raise_if(
        ~is_selected & ~state.has_status(Status.EMPTY),
        "The fit found no maximum, so there is no estimate to bootstrap.",
    )
    source = state if simulate else covariance.attach_cluster_ids(state, state.cov_type)
    if simulate:
        source.check_inputs_unchanged()
    else:
        is_selected &= _check_resampling(source, is_selected)

    groups, parts = defaultdict(list), []
    for batch in source.select_batches(is_selected):
        groups[batch.datasets].append(batch)
    for batches in groups.values():
        indices = np.concatenate([batch.result_indices for batch in batches])
        part = _create_replicates(source, batches, simulate, count, seed)
        parts.append((part, (indices[:, None] * count + np.arange(count)).ravel()))
    replicates = DataSource(parts, (*state.shape, count))
    starts = replace(state.starts, repeat_count=count)
    loglik = state.require_problem().recover_loglik()

    def run_attempt(options: FitOptions) -> FitState:
        problem = FitProblem(loglik, None, replicates, starts, options, is_bootstrap=True)
        result = fit_datasets(problem, executor, None, progress).attach(problem)
        result = covariance.with_cov(evaluate_penalty(result), "auto")
        return replace(result, timings=options.timer.compute_timings())

    return run_with_fallbacks(run_attempt, options)


def _check_arguments(state: FitState, count: int, simulate: Callable | None) -> None:
    if not isinstance(count, numbers.Integral) or count < 1:
        raise OptionError(f"The replicate count `n` must be a whole number above 0, not {count!r}.")
    state.require_hessian()
    cov_type = state.cov_type
    if simulate is None:
        if isinstance(cov_type, Hac) or len(getattr(cov_type, "ids", ())) == len(CLUSTER_ROLES):
            raise InferenceError(
                f"Under the {cov_type} covariance the rows are dependent in a way that resampling "
                f"does not preserve. {_USE_SIMULATION}"
            )
    elif not callable(simulate):
        raise OptionError("`simulate` must be a function: simulate(key, params, data).")
    elif "counts" in state.options.factors:
        raise OptionError(
            "A simulated row would represent all of its `counts`. Resample the rows instead, or "
            "make the counts a column that `simulate` draws."
        )


def _check_resampling(state: FitState, is_selected: np.ndarray) -> np.ndarray:
    """Return which selected fits have independent rows or clusters. Raise or warn for the rest."""

    def find_errors(evaluated: EvaluatedChunk) -> np.ndarray:
        require_terms(evaluated.model, "Resampling rows")
        datasets, shapes = evaluated.batch.datasets, evaluated.model.term_shapes
        row_count, row_shapes = shapes[0][0], {shape[:1] for shape in shapes}
        columns = (k for role, k in datasets.roles.items() if role != "weights")
        if len(row_shapes | {datasets.get_shape(k, row_count) for k in columns}) > 1:
            raise InferenceError(f"The terms do not share one set of rows. {_USE_SIMULATION}")
        ids = next(iter(covariance.read_cluster_ids(evaluated)), None)
        errors = np.zeros((len(evaluated.chunk), len(_RESAMPLING_ERRORS)), bool)
        errors[:, 0] = find_dependent_datasets(evaluated, ids)
        if ids is not None:
            errors[:, 1] = covariance.find_missing_ids(evaluated)
            errors[:, 2] = ((ids == ids.max(axis=1, keepdims=True)) | (ids == -1)).all(axis=1)
        elif (counts := evaluated.read_by_term("counts")) is not None:
            errors[:, 3] = (counts != np.round(counts)).any(axis=1)
        return errors

    errors = np.zeros((len(state), len(_RESAMPLING_ERRORS)), bool)
    for indices, chunk_errors in state.map_chunks(find_errors, is_selected):
        errors[indices] = chunk_errors
    for is_affected, message in zip(errors.T, _RESAMPLING_ERRORS):
        state.raise_if(is_affected, message)
    return ~errors.any(axis=1)


def _create_replicates(
    state: FitState, batches: list[DatasetBatch], simulate: Callable | None, count: int, seed: int
) -> Datasets:
    """Return `count` lazy replicates of each dataset in `batches`, which share their `datasets`."""
    source_indices = np.concatenate([batch.source_indices for batch in batches])
    result_indices = np.concatenate([batch.result_indices for batch in batches])
    datasets, lengths = batches[0].datasets, batches[0].datasets.lengths
    longest = result_indices[0 if lengths is None else lengths[source_indices].argmax()]
    if len(source_indices) == 1:
        datasets, source_indices = extract_dataset(datasets, source_indices[0]), np.zeros(1, int)
    arguments = source_indices, state.dataset_indices[result_indices], count, seed
    if simulate:
        return SimulatedReplicates(
            datasets,
            lambda key, params, data: simulate(key, state.layout.unflatten(params), data),
            state.params_and_modes[result_indices],
            *arguments,
        )
    (batch,) = state.select_batches(np.arange(len(state)) == longest)
    padding_count = batch.row_count - batch.lengths[0]
    return ResampledReplicates(datasets, batch.model.term_shapes[0][0] - padding_count, *arguments)


def compute_limits(
    original: FitState,
    replicates: FitState,
    level: float,
    method: str,
    function: DerivedFunction | None,
) -> np.ndarray:
    """Return percentile or BCa limits (2, fits, values) of the parameters or of a `function`."""
    from scipy.special import ndtr, ndtri

    check_method(method, "percentile", "bca")
    z = compute_critical_value(level) * np.array([-1.0, 1.0])[:, None, None]
    estimates, draws = original.params, replicates.params
    if function:
        estimates, draws = function.compute_values(estimates), function.compute_values(draws)
    # Replicates on a bound are kept, since omitting them would bias the interval away from it.
    draws = np.where(replicates.has_status(*MAXIMA)[:, None], draws, np.nan)
    draws = draws.reshape(len(original), -1, draws.shape[1])
    counts = (~np.isnan(draws)).sum(axis=1)
    if method == "bca":
        # A replicate that repeats the estimate may differ from it by rounding error.
        centres: np.ndarray = estimates[:, None]
        signs = np.sign(draws - centres) * ~np.isclose(draws, centres, 1e-9, 0)
        bias = ndtri((1 - np.nansum(signs, axis=1) / counts) / 2)
        acceleration = _estimate_acceleration(original, function)
        z = bias + (bias + z) / (1 - acceleration * (bias + z))
        original.warn_if(
            np.isinf(bias).any(axis=1),
            "All replicates lie on one side of the estimate, so a BCa interval is NaN.",
        )
    # The quantiles interpolate linearly between order statistics.
    rank, ordered = (ndtr(z) * np.maximum(counts - 1, 0)).swapaxes(0, 1), np.sort(draws, axis=1)
    lower, upper = (
        np.take_along_axis(ordered, round_rank(np.nan_to_num(rank)).astype(int), axis=1)
        for round_rank in (np.floor, np.ceil)
    )
    return (lower + (rank - np.floor(rank)) * (upper - lower)).swapaxes(0, 1)


def _estimate_acceleration(state: FitState, function: DerivedFunction | None) -> np.ndarray:
    """Return the BCa acceleration: a sixth of the skewness of the rows' or clusters' influence."""

    def compute_skewness(evaluated: EvaluatedChunk) -> np.ndarray:
        require_terms(evaluated.model, "A BCa interval")
        total = compute_parameter_scores(evaluated) @ state.hessian_cov[evaluated.result_indices]
        if function:
            total = total @ function.compute_jacobian(evaluated.chunk.values).mT
        counts = evaluated.read_by_term("counts")
        if isinstance(state.cov_type, Cluster):
            ids = covariance.read_cluster_ids(evaluated)[0]
            total, counts = covariance.sum_by_cluster(total, ids)[0], None
        influence = total if counts is None else total / np.maximum(counts, 1)[..., None]
        return (total * influence * influence).sum(axis=1) / (total * influence).sum(axis=1) ** 1.5

    layout = function.output_layout if function else state.layout
    result = np.zeros((len(state), layout.parameter_count))
    source = covariance.attach_cluster_ids(state, state.cov_type)
    for indices, skewness in source.map_chunks(compute_skewness):
        result[indices] = np.nan_to_num(skewness) / 6
    return result
