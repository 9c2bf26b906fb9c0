"""`load`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..backends.chunk import VIOLATION
from ..data.input_formats import read_datasets
from ..data.pytree import copy_container
from ..diagnostics.indeterminate import request_guards
from ..diagnostics.verification import verify_fits
from ..diagnostics.violations import explain_violations
from ..errors import DataError, OptionError, ParameterError, format_list
from ..fitting.evaluated_chunks import EvaluatedChunk, map_evaluated_chunks
from ..fitting.pipeline import FitPipeline
from ..fitting.problem import FitProblem, run_with_fallbacks
from ..fitting.replay import CHANGED_INPUTS
from ..fitting.state import FitState
from ..jax_settings import use_jax_settings
from ..options import Constraint, FitOptions
from ..parameters.constraint_functions import describe_constraints
from ..parameters.layout import ParameterLayout
from ..results import Bootstrap, Fit, Fits, serialization
from ..results.attributes import ResultAttributes
from ..solvers.newton import Termination
from ..status import AT_SUPREMUM
from ..trees import PyTree


@use_jax_settings()
def load(
    path: str | os.PathLike,
    loglik: Callable | None = None,
    data: PyTree = None,
    *,
    start: PyTree = None,
    penalty: Callable | None = None,
    constraints: Sequence[Constraint] = (),
) -> Any:
    """Read the `Fit` or `Fits` that `save` wrote to `path`. No code in the file is executed.

    Parameters
    ----------
    loglik, data, penalty, constraints
        As they were fitted, to restore profiles, robust covariances and the bootstrap. They are
        checked against the saved log-likelihood.
    start
        Any start of the same structure, if the parameters are a class of your own. Without it
        they are returned as a named tuple.

    Examples
    --------
    >>> def loglik(mu, y):
    ...     return stats.norm.logpdf(y, mu)
    >>> ml.fit(loglik, 0, [0, 0, 4, 4]).save(directory / "mean.mlefit")
    >>> print(ml.load(directory / "mean.mlefit", loglik, [0, 0, 4, 4]).with_cov("sandwich").se)
    1.0
    """
    if loglik is None and not (data is None and penalty is None and not constraints):
        raise OptionError("Pass the log-likelihood too: ml.load(path, loglik, data).")

    def restore_result(saved: ResultAttributes) -> Fit | Fits:
        state = saved._state if start is None else _adopt_structure(saved._state, start)
        if saved._original is not None:
            return Bootstrap(state, _original=restore_result(saved._original))
        if loglik is not None:
            state = _attach_problem(state, loglik, copy_container(data), penalty, constraints)
        return Fits(state, saved._keys) if state.shape else Fit(state)

    return restore_result(serialization.read_result(path))


def _adopt_structure(state: FitState, start: PyTree) -> FitState:
    """Return `state` with the pytree structure of `start`, which may include custom classes."""
    layout = ParameterLayout.from_start(start, state.options.batch_dims)
    leaves = state.layout.all_leaves
    if [(x.name, x.shape) for x in layout.all_leaves] != [(x.name, x.shape) for x in leaves]:
        raise ParameterError("`start` does not have the names and shapes of the saved parameters.")
    return replace(state, layout=ParameterLayout(layout.template, leaves))


def _attach_problem(
    state: FitState, loglik: Callable, data: PyTree, penalty: Callable | None, constraints: object
) -> FitState:
    """Return `state` with its problem rebuilt. Raise unless that gives the saved log-likelihood."""
    if (penalty is None) != (state.penalty is None):
        detail = "no penalty" if penalty else "a penalty. Pass it as penalty="
        raise OptionError(f"The saved fit had {detail}.")
    given, saved = describe_constraints(constraints, state.layout), state.options.constraints
    if (given and given.is_inequality) != (saved and saved.is_inequality):
        detail = (
            f"{format_list(saved.names)}. Pass the same constraints=" if saved else "no constraints"
        )
        raise OptionError(f"The saved fit had {detail}.")
    options = replace(
        state.options, penalty=penalty, constraints=given, is_batch=state.options.batch_dims > 0
    )

    def verify_chunk(evaluated: EvaluatedChunk) -> None:
        """Request the fallbacks that the fit needed, which the file does not record."""
        backend, chunk, solution = evaluated.batch.backend, evaluated.chunk, evaluated.fits.solution
        is_invalid = solution.termination == VIOLATION
        explain_violations(backend, chunk, is_invalid, solution.x, solution.objective_state)
        is_nonfinite = solution.termination == Termination.NONFINITE_START
        request_guards(backend, chunk, is_nonfinite, has_value=True)
        is_selected = FitPipeline(backend, state).select_for_verification(chunk)
        statuses = state.status[evaluated.result_indices]
        verify_fits(backend, chunk, evaluated.fits, is_selected, statuses)

    def attach_and_verify(options: FitOptions) -> FitState:
        source = read_datasets(data, options)
        problem = FitProblem(loglik, data, source, state.starts, options)
        if (state.dataset_indices >= problem.dataset_count).any():
            raise DataError(CHANGED_INPUTS)
        attached = replace(state, problem=problem)
        if options.hessian:
            batches = attached.select_batches(state.has_status(*AT_SUPREMUM))
            list(map_evaluated_chunks(verify_chunk, batches, state.method, state.lagrangian_terms))
            attached.check_inputs_unchanged()
        return attached

    return run_with_fallbacks(attach_and_verify, options)
