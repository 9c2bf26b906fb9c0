"""`fit` and `fit_many`."""

import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from dataclasses import replace

from numpy.typing import ArrayLike

from ..data.input_formats import read_datasets
from ..data.pytree import copy_container
from ..errors import DataError, OptionError, warn
from ..fitting.checkpoint import Checkpoint
from ..fitting.constrained_chunk import raise_if_all_infeasible
from ..fitting.constrained_pipeline import ConstrainedPipeline
from ..fitting.driver import fit_datasets
from ..fitting.failure_reports import raise_for_status
from ..fitting.pipeline import FitPipeline
from ..fitting.problem import FitProblem, run_with_fallbacks
from ..fitting.rounding import list_rounding_warnings
from ..fitting.starts import create_starts
from ..fitting.state import FitState
from ..fitting.streaming import fit_streamed
from ..inference import covariance
from ..inference.delta_method import evaluate_penalty
from ..jax_settings import use_jax_settings
from ..options import (
    DEFAULT_MAX_STEPS,
    DEFAULT_TOL,
    BackendName,
    Constraint,
    CovType,
    FitOptions,
    Missing,
    Solver,
    resolve_cov,
)
from ..parameters.constraint_functions import describe_constraints
from ..results import Fit, Fits
from ..results.messages import format_batch_warning
from ..status import Status
from ..tracing import latent_checks
from ..tracing.validation import check_argument_order, reject_wrong_scale
from ..trees import PyTree


@use_jax_settings()
def fit(
    loglik: Callable,
    start: PyTree,
    data: PyTree = None,
    *,
    solver: Solver = "newton",
    cov: CovType = "auto",
    counts: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    penalty: Callable | None = None,
    constraints: Sequence[Constraint] = (),
    missing: Missing = "raise",
    restarts: int = 0,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    batch_size: int | None = None,
    backend: BackendName = "auto",
    progress: bool | None = None,
) -> Fit:
    """Maximise a log-likelihood, and take standard errors from the inverse Hessian.

    Parameters
    ----------
    loglik
        A JAX function `loglik(params, data)`, or `loglik(params)` if there is no data. It returns
        one term for each observation, their total, or a pytree of these.
    start
        Starting values: any pytree, whose leaves may be constrained. Or a function `start(data)`.
    data
        A pandas, Polars or Arrow table, or any pytree of arrays.
    solver
        "newton", or an Optax transformation, whose result Newton steps then finish and certify.
    cov
        "hessian", "opg", "sandwich", `cluster(ids)` or `hac(lags)`. "auto" is the inverse Hessian,
        or the sandwich under `weights`. "none" never forms a Hessian, and gives no standard errors.
    counts
        For each term, how many equal observations it stands for: an array, or a column's name.
    weights
        Sampling weights, likewise.
    penalty
        A JAX function `penalty(params)`, which is subtracted. `Fit.loglik` leaves it out.
    constraints
        A list of `equality(function)` and `inequality(function)`. The start may violate them.
    missing
        For a missing value in a column that is read: "raise", "drop" its row, or "keep" it as
        NaN. A dict chooses by column.
    restarts
        How many more starts to try, drawn with `seed`. The best maximum is kept.
    seed
        For `restarts` and minibatches.
    tol
        The fit has converged once the squared distance to the maximum, in standard errors, is
        below this.
    max_steps
        The most steps that a solver may take.
    batch_size
        Rows in each minibatch of an Optax solver, which then takes `max_steps` steps.
    backend
        "auto" chooses the fastest that supports the model. A named one that cannot run it raises.
    progress
        Whether to show a bar for minibatches. By default, long runs do in terminals and notebooks.

    Returns
    -------
    Fit
        Any status but "converged" comes with one `FitWarning`.

    Examples
    --------
    >>> def loglik(p, y):
    ...     return stats.norm.logpdf(y, p["mean"], p["sd"])
    >>> fit = ml.fit(loglik, {"mean": 0, "sd": ml.positive(1)}, [9, 9.5, 11])
    >>> print(f"{fit.params['mean']:.3f} +- {fit.se['mean']:.3f}")
    9.833 +- 0.491
    """
    factors = _collect_factors(counts=counts, weights=weights)
    cov = resolve_cov(cov, factors, bool(penalty))
    options = FitOptions(
        solver, restarts, seed, tol, max_steps, penalty, batch_size, backend, cov != "none",
        missing, factors,
    )  # fmt: skip

    def run_attempt(options: FitOptions) -> tuple[FitProblem, FitState]:
        problem = _build_problem(loglik, start, data, options, cov, constraints)
        if not problem.batches:
            raise DataError("Every row has a missing value, so none is left to fit.")
        (batch,) = problem.batches
        state = FitState.allocate(1, problem.layout, problem.options)
        if problem.is_streamed:
            fit_streamed(batch.open(), state, progress)
        else:
            pipeline = ConstrainedPipeline if problem.options.constraints else FitPipeline
            pipeline(batch.open().backend, state).run([batch.load_chunk()])
        if state.status[0] >= Status.INVALID_DATA:
            raise_if_all_infeasible(state)
            raise_for_status(batch, state)
        return problem, state

    problem, state = run_with_fallbacks(run_attempt, options)
    result = Fit(_finish_state(state, problem, cov))
    summary = None if state.status[0] == Status.CONVERGED else f"{result.status}: {result.message}"
    warn(summary, *problem.warnings, *_list_rounding_warnings(problem, state))
    return result


@use_jax_settings()
def fit_many(
    loglik: Callable,
    start: PyTree,
    data: PyTree,
    *,
    by: Hashable | Sequence[Hashable] | None = None,
    batch_dims: int = 1,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
    solver: Solver = "newton",
    cov: CovType = "auto",
    counts: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    penalty: Callable | None = None,
    constraints: Sequence[Constraint] = (),
    missing: Missing = "raise",
    restarts: int = 0,
    seed: int = 0,
    tol: float = DEFAULT_TOL,
    max_steps: int = DEFAULT_MAX_STEPS,
    batch_size: None = None,
    backend: BackendName = "auto",
) -> Fits:
    """Fit one log-likelihood to many datasets. A bad dataset never stops or changes the others.

    Parameters
    ----------
    loglik, start, solver, cov, counts, weights, penalty, missing, restarts, seed, tol, max_steps
        As in `fit`, for one dataset. `each` gives every dataset its own start.
    constraints, backend
        As in `fit`.
    data
        Arrays with a leading axis of datasets (`shared` marks those without), a list of
        datasets of any lengths, or one long table. Arrays may be memory-mapped, HDF5 or Zarr.
    by
        The column, or columns, that tell the datasets of a long table apart.
    batch_dims
        How many leading axes run over datasets: 2 for a grid.
    executor
        A `concurrent.futures.Executor`, such as a Dask client's `get_executor()`.
    checkpoint
        A directory for finished work. The same call then resumes where it was stopped.
    progress
        Whether to show a progress bar. By default, long runs show one in terminals and notebooks.

    Returns
    -------
    Fits
        One `FitWarning` counts the fits of each status but "converged" and "empty".

    Examples
    --------
    >>> counts = np.array([[1, 2, 3], [10, 20, 30]])
    >>> fits = ml.fit_many(lambda rate, y: stats.poisson.logpmf(y, rate), ml.positive(1), counts)
    >>> fits.params.round(6)
    array([ 2., 20.])
    """
    if batch_dims < 1:
        raise OptionError("`batch_dims` counts the leading axes of arrays, and is at least 1.")
    factors = _collect_factors(counts=counts, weights=weights)
    cov = resolve_cov(cov, factors, bool(penalty))
    options = FitOptions(
        solver, restarts, seed, tol, max_steps, penalty, batch_size, backend, cov != "none",
        missing, factors, by, batch_dims, is_batch=True,
    )  # fmt: skip
    store = None if checkpoint is None else Checkpoint(checkpoint)

    def run_attempt(options: FitOptions) -> tuple[FitProblem, FitState]:
        problem = _build_problem(loglik, start, data, options, cov, constraints)
        warn(*problem.warnings)  # before the wait that it may be about
        return problem, fit_datasets(problem, executor, store, progress)

    problem, state = run_with_fallbacks(run_attempt, options)
    if problem.options.constraints:
        raise_if_all_infeasible(state)
    result = Fits(_finish_state(state, problem, cov), problem.source.keys)
    summary = format_batch_warning(state, lambda k: result.keys[k : k + 1].tolist()[0])
    warn(summary, *_list_rounding_warnings(problem, state))
    return result


def _collect_factors(**factors: object) -> dict[str, object]:
    return {role: copy_container(given) for role, given in factors.items() if given is not None}


def _build_problem(
    loglik: Callable,
    start: PyTree,
    data: PyTree,
    options: FitOptions,
    cov: CovType,
    constraints: object,
) -> FitProblem:
    """Build the problem, and validate `cov` now so that an error does not cost a finished fit."""
    check_argument_order(loglik, data)
    cluster_ids, data = getattr(cov, "ids", ()), copy_container(data)
    source = read_datasets(data, options, cluster_ids)
    starts = create_starts(start, source)
    if starts.layout.latent_leaves:
        requested = {
            "`weights`": "weights" in options.factors,
            "`batch_size`": bool(options.batch_size),
            'cov="none"': not options.hessian,
        }
        latent_checks.reject_unsupported_options(starts.layout, requested)
    if not (isinstance(constraints, tuple) and not constraints):
        options = replace(options, constraints=describe_constraints(constraints, starts.layout))
    problem = FitProblem(
        loglik, data, source, starts, options, cluster_ids, can_stream=not options.is_batch
    )
    if cov not in ("hessian", "none"):
        covariance.check_cov_type(problem.in_memory, cov)
        covariance.reject_missing_ids(problem.in_memory)
    if cov in ("hessian", "opg") and problem.unpadded_model:
        reject_wrong_scale(problem.unpadded_model)
    return problem


def _finish_state(state: FitState, problem: FitProblem, cov: CovType) -> FitState:
    state = state.attach(problem)
    state = evaluate_penalty(state) if problem.options.penalty else state
    state = state if cov == state.cov_type else covariance.with_cov(state, cov)
    return replace(state, timings=problem.options.timer.compute_timings())


def _list_rounding_warnings(problem: FitProblem, state: FitState) -> list[str]:
    models = [batch.model for batch in problem.batches if batch.model.low_precision_inputs]
    return list_rounding_warnings(models, state) if models else []
