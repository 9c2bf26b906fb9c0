"""Results that are computed from fits: functions of the parameters, and hypothesis tests."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InferenceError, check_memory
from ..inference import bootstrap, intervals, profiles
from ..inference.delta_method import DerivedFunction, apply_delta_method, propagate_cov
from ..inference.hypothesis_tests import TestStatistics
from ..jax_settings import use_jax_settings
from ..trees import PyTree
from .attributes import ResultAttributes
from .formatting import Summary, SummaryMixin, format_numbers, tabulate_columns

if TYPE_CHECKING:
    import pandas as pd

_MAX_PRINTED_ROWS = 20


class Derived(SummaryMixin):
    """A function of the parameters, evaluated at their estimates. `derive` returns it."""

    def __init__(self, result: ResultAttributes, function: DerivedFunction) -> None:
        self._result, self._state, self._layout = result, result._state, function.output_layout
        self._function: DerivedFunction | None = function
        self._values, self._se = apply_delta_method(self._state, function)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_function": None}

    def _require_function(self) -> DerivedFunction:
        if self._function is None:
            raise InferenceError("A pickle does not hold the function. Call derive again.")
        return self._function

    @property
    def names(self) -> list[str]:
        """Flat names of the function's outputs."""
        return list(self._layout.names)

    @property
    def value(self) -> PyTree:
        """The values at the estimates, in the structure that the function returns."""
        return self._layout.unflatten(self._state.reshape_for_user(self._values))

    @property
    def se(self) -> PyTree:
        """The standard errors. NaN for a value that depends on a parameter that has none."""
        return self._layout.unflatten(self._state.reshape_for_user(self._se))

    @property
    @use_jax_settings()
    def cov(self) -> np.ndarray:
        """The covariance of all values, in the order of `names`. It is computed on access."""
        state, size = self._state, self._values.shape[1]
        state.require_hessian()
        check_memory(8 * len(state) * size**2, f"The covariance of {size:,} values", "Use .se.")
        if (function := self._require_function()).reads_latent:
            return state.reshape_for_user(function.predict_with_latent(state, with_cov=True)[1])
        jacobian = function.compute_jacobian(state.params)
        cov = propagate_cov(jacobian, state.cov) @ jacobian.mT
        return state.reshape_for_user(np.where(np.isnan(cov.mT), np.nan, cov))

    @use_jax_settings()
    def confint(self, level: float = 0.95, method: str | None = None) -> tuple[PyTree, PyTree]:
        """Return pointwise confidence limits `(lower, upper)` at `level`.

        Parameters
        ----------
        method
            "wald", the default, or "profile". From a `Bootstrap`, "percentile" or "bca".

        Examples
        --------
        >>> fit = ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), 0, [-1, 1, -2, 2])
        >>> np.round(fit.derive(jnp.exp).confint(method="profile"), 3)
        array([0.375, 2.664])
        """
        state, function = self._state, self._require_function()
        if (original := self._result._original) is not None:
            state, method = original._state, method or "percentile"
            limits = bootstrap.compute_limits(state, self._state, level, method, function)
        elif method == "profile":
            z = intervals.compute_critical_value(level)
            limits = profiles.find_function_limits(state, function, z)
        else:
            intervals.check_method(method or "wald", "wald", "profile")
            limits = intervals.compute_wald_limits(self._values, self._se, level)
        lower, upper = (self._layout.unflatten(state.reshape_for_user(side)) for side in limits)
        return lower, upper

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each value, with its standard error and its 95% Wald interval.

        Examples
        --------
        >>> list(ml.fit(lambda mu: -(mu**2), 1).derive(jnp.exp).to_frame())
        ['estimate', 'se', 'lower', 'upper']
        """
        lower, upper = intervals.compute_wald_limits(self._values, self._se, 0.95)
        columns = {"estimate": self._values, "se": self._se, "lower": lower, "upper": upper}
        keys = self._result._row_keys
        table = tabulate_columns(keys, {"quantity": np.array([self.names], object), **columns})
        return table.set_index("quantity") if keys is None else table

    def _build_summary(self) -> Summary:
        fit_count, size = self._values.shape
        title = f"{size:,} derived value{'s' * (size > 1)}"
        if self._state.shape:
            return Summary(f"{title} for each of {fit_count:,} fits")
        table = self.to_frame().head(_MAX_PRINTED_ROWS)
        rows = [[name, *format_numbers(row, row.se)] for name, row in table.iterrows()]
        note = f"The first {len(rows)} are shown. See .to_frame()." if size > len(rows) else ""
        return Summary(title, [["", "estimate", "std. error", "[95%", "interval]"], *rows], [note])


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest(SummaryMixin):
    """A chi-square `statistic`, its `df` and its `pvalue`: numbers, or arrays for `Fits`.

    `is_mixture` means that the null is on a bound, so that the p-value is from an equal mixture of
    chi-square distributions with `df` and `df - 1` degrees of freedom.
    """

    name: str
    statistic: float | np.ndarray
    df: int | np.ndarray
    pvalue: float | np.ndarray
    is_mixture: bool | np.ndarray
    _keys: pd.Index | None

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each dataset.

        Examples
        --------
        >>> list(ml.fit(lambda mu: -(mu**2), 1).wald_test(lambda mu: mu - 1).to_frame())
        ['statistic', 'df', 'pvalue']
        """
        columns = {"statistic": self.statistic, "df": self.df, "pvalue": self.pvalue}
        return tabulate_columns(self._keys, {k: np.reshape(v, (-1, 1)) for k, v in columns.items()})

    def _build_summary(self) -> Summary:
        if isinstance(p := self.pvalue, np.ndarray):
            title = f"{p.size:,} {self.name} tests: {(p < 0.05).sum():,} with p below 0.05"
            title += f", {nan_count:,} NaN" if (nan_count := np.isnan(p).sum()) else ""
        else:
            title = f"{self.name} test: chi-square {self.statistic:.5g}, df {self.df}, p {p:.3g}"
        note = "The null is on a limit, so p is from a mixture of chi-squares."
        return Summary(title, notes=[note] if np.any(self.is_mixture) else [])


def build_test(name: str, statistics: TestStatistics, result: ResultAttributes) -> HypothesisTest:
    """Return the flat arrays of `statistics` with the leading axes and keys of `result`."""
    statistic, df, pvalue, is_mixture = map(result._state.reshape_for_user, statistics)
    return HypothesisTest(name, statistic, df, pvalue, is_mixture, result._row_keys)
