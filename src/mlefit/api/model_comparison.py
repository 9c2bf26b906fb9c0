"""`lr_test`, `score_test` and `compare`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import OptionError, warn
from ..fitting.state import FitState
from ..inference.data_checksums import check_same_rows
from ..inference.hypothesis_tests import run_likelihood_ratio_test, run_score_test
from ..jax_settings import use_jax_settings
from ..results import Fit, Fits, HypothesisTest, formatting, messages
from ..results.derived import build_test
from ..status import COMPARABLE, Status

if TYPE_CHECKING:
    import pandas as pd


@use_jax_settings()
def lr_test(null: Fit | Fits, full: Fit | Fits, *, boundary: int | None = None) -> HypothesisTest:
    """Test a model against a larger one that contains it, by the likelihood ratio.

    Parameters
    ----------
    null, full
        Fits to the same rows, or batches of the same datasets.
    boundary
        The number of parameters that `null` fixes on a bound of `full`, such as a variance at 0.
        By default, those that `fixed` or an `equality` holds there, or on an `inequality`, count.

    Examples
    --------
    >>> def loglik(mu, y):
    ...     return stats.norm.logpdf(y, mu)
    >>> ml.lr_test(ml.fit(loglik, ml.fixed(2), [1, 2, 3, 6]), ml.fit(loglik, 0, [1, 2, 3, 6]))
    Likelihood-ratio test: chi-square 4, df 1, p 0.0455
    """
    null_state, full_state = _get_matching_states([null, full])
    statistics = run_likelihood_ratio_test(null_state, full_state, boundary)
    return build_test("Likelihood-ratio", statistics, null)


@use_jax_settings()
def score_test(null: Fit | Fits) -> HypothesisTest:
    """Test the `fixed` parameters of `null` jointly, without fitting the larger model.

    Any constraints are kept. If nothing is fixed, the equalities are tested in its place.
    The test uses the covariance type of `null`, and so is robust if that is.

    Examples
    --------
    >>> ml.score_test(ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), ml.fixed(2), [1, 2, 3, 6]))
    Score test: chi-square 4, df 1, p 0.0455
    """
    (state,) = _get_matching_states([null])
    return build_test("Score", run_score_test(state), null)


@use_jax_settings()
def compare(fits: Sequence[Fit | Fits] | Mapping[Any, Fit | Fits]) -> pd.DataFrame:
    """Return a table of AIC and BIC for models of the same rows, which need not be nested.

    Parameters
    ----------
    fits
        A list, or a dict by name. Batches give a row for each dataset and model.

    Examples
    --------
    >>> def loglik(mu, y):
    ...     return stats.norm.logpdf(y, mu)
    >>> starts = {"two": ml.fixed(2), "free": 0}
    >>> fits = {name: ml.fit(loglik, start, [1, 2, 3, 6]) for name, start in starts.items()}
    >>> ml.compare(fits)["delta_aic"].round(3).to_dict()
    {'two': 2.0, 'free': 0.0}
    """
    if isinstance(fits, Fit | Fits) or not fits:
        raise OptionError("`compare` takes a list or a dict of fits, one for each model.")
    fits_by_name = dict(fits) if isinstance(fits, Mapping) else dict(enumerate(fits))
    results = list(fits_by_name.values())
    states = _get_matching_states(results)
    for state in states:
        state.require_unweighted("AIC")
    warn(messages.PENALISED_CRITERIA if any(s.penalty is not None for s in states) else None)
    has_same_rows = ~check_same_rows(states)[:, None]
    is_comparable = np.column_stack([state.has_status(*COMPARABLE) for state in states])
    states[0].warn_if(
        ~is_comparable.all(axis=1) & ~states[0].has_status(Status.EMPTY),
        "A fit that is not at a maximum, or is not identified, gets NaN for its criteria.",
    )
    columns = {
        "model": np.fromiter(fits_by_name, object)[None],
        "loglik": np.column_stack([state.loglik for state in states]),
        "parameters": np.column_stack([state.free_parameter_counts for state in states]),
    }
    for name in ("aic", "bic"):
        values = np.column_stack([state.criteria[name.upper()] for state in states])
        columns[name] = values = np.where(is_comparable & has_same_rows, values, np.nan)
        columns[f"delta_{name}"] = values - np.fmin.reduce(values, axis=1, keepdims=True)
    weights = np.exp(-columns["delta_aic"] / 2)
    columns["aic_weight"] = weights / np.nansum(weights, axis=1, keepdims=True)
    table = formatting.tabulate_columns(results[0]._row_keys, columns)
    return table if states[0].shape else table.set_index("model")


def _get_matching_states(results: list[Fit | Fits]) -> list[FitState]:
    """Return the states of `results`. Raise unless all are single fits, or have the same keys."""
    for result in results:
        if not isinstance(result, Fit | Fits):
            raise OptionError(f"Expected the result of ml.fit or ml.fit_many, not {result!r}.")
    keys = [result.keys for result in results if isinstance(result, Fits)]
    if 0 < len(keys) < len(results) or not all(other.equals(keys[0]) for other in keys):
        raise OptionError("The fits are not of the same datasets: their keys differ.")
    return [result._state for result in results]
