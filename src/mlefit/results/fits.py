"""`Fit`, `Fits` and `Bootstrap`, which share a module because their methods return one another."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import warn
from ..inference import bootstrap, covariance, hypothesis_tests, intervals, profiles
from ..inference.delta_method import DerivedFunction
from ..jax_settings import use_jax_settings
from ..options import CovType
from ..status import MAXIMA, Status
from ..trees import PyTree
from . import formatting, messages, serialization
from .attributes import ResultAttributes
from .derived import Derived, HypothesisTest, build_test

if TYPE_CHECKING:
    import pandas as pd


class Result[Float, Int, Str, Bool](
    ResultAttributes[Float, Int, Str, Bool], formatting.SummaryMixin
):
    """The inference methods that `Fit` and `Fits` share. A `Fit` is a batch of shape ()."""

    @use_jax_settings()
    def with_cov(self, cov: CovType) -> Self:
        """Return the same estimates with another covariance, without refitting.

        Parameters
        ----------
        cov
            "hessian", "opg", "sandwich", `cluster(ids)` or `hac(lags)`.

        Examples
        --------
        >>> fit = ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), 0, [0, 0, 4, 4])
        >>> print(f"{fit.se:.2f} {fit.with_cov('sandwich').se:.2f}")
        0.50 1.00
        """
        return replace(self, _state=covariance.with_cov(self._state, cov))

    @use_jax_settings()
    def confint(
        self, level: float = 0.95, method: str = "wald", which: str | list[str] | None = None
    ) -> tuple[PyTree, PyTree]:
        """Return confidence limits `(lower, upper)` at `level`, each shaped as `params`.

        Parameters
        ----------
        method
            "wald", or "profile" for profile-likelihood limits. Both respect the bounds, and a
            profile also respects `constraints`.
        which
            Flat names, or names of whole leaves. The other parameters get NaN.

        Examples
        --------
        >>> fit = ml.fit(lambda rate, y: stats.poisson.logpmf(y, rate), ml.positive(1), [0, 2])
        >>> np.round([fit.confint(), fit.confint(method="profile")], 3)
        array([[0.   , 2.386],
               [0.166, 3.088]])
        """
        lower, upper = intervals.compute_parameter_limits(self._state, level, method, which)
        return self._unflatten(lower), self._unflatten(upper)

    @use_jax_settings()
    def derive(self, function: Callable, data: PyTree = None) -> Derived:
        """Estimate a function of the parameters, with standard errors by the delta method.

        Parameters
        ----------
        function
            A JAX function `function(params)`, or `function(params, data)`, returning any pytree.
        data
            New data to predict for. In a batch, it is the same for all fits.

        Examples
        --------
        >>> fit = ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), 0, [1, 2, 3, 6])
        >>> square = fit.derive(lambda mu: mu**2)
        >>> print(f"{square.value:.2f} +- {square.se:.2f}")
        9.00 +- 3.00
        """
        traced = DerivedFunction(function, self._state.layout, data, self._state.levels)
        return Derived(self, traced)

    @use_jax_settings()
    def wald_test(self, function: Callable) -> HypothesisTest:
        """Test that every element of `function(params)` is 0, using the covariance of this result.

        Examples
        --------
        >>> fit = ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), 0, [1, 2, 3, 6])
        >>> fit.wald_test(lambda mu: mu - 2)
        Wald test: chi-square 4, df 1, p 0.0455
        """
        restrictions = DerivedFunction(function, self._state.layout, None, self._state.levels)
        return build_test("Wald", hypothesis_tests.run_wald_test(self._state, restrictions), self)

    @use_jax_settings()
    def profile(self, name: str, values: ArrayLike | None = None, points: int = 41) -> pd.DataFrame:
        """Compute the log-likelihood along the parameter `name`, maximised over the others.

        Parameters
        ----------
        values
            The grid. By default it has `points` values, out to a drop of 4.5 on each side.

        Returns
        -------
        DataFrame
            A row for each value: every parameter, `loglik`, and `drop` from the maximum.

        Examples
        --------
        >>> fit = ml.fit(lambda p: -(p["a"] ** 2 + (p["b"] - p["a"]) ** 2), {"a": 1, "b": 1})
        >>> fit.profile("b", [1, 2]).round(3)
             a    b  loglik  drop
        0  0.5  1.0    -0.5   0.5
        1  1.0  2.0    -2.0   2.0
        """
        grid = None if values is None else np.ravel(np.asarray(values, float))
        params, drop = profiles.compute_curve(self._state, name, grid, points)
        rows = np.dstack([params, self._state.objective[:, None] - drop, drop])
        return formatting.tabulate_rows(self._row_keys, [*self.names, "loglik", "drop"], rows)

    @use_jax_settings()
    def contour(self, a: str, b: str, level: float = 0.95, points: int = 60) -> pd.DataFrame:
        """Return `points` vertices, in order, of the profile-likelihood region of `a` and `b`.

        Examples
        --------
        >>> fit = ml.fit(lambda p: -(p["a"] ** 2 + p["b"] ** 2) / 2, {"a": 1, "b": 1})
        >>> fit.contour("a", "b").max().round(3).to_dict()
        {'a': 2.448, 'b': 2.448}
        """
        intervals.check_level(level)
        z = np.sqrt(-2 * np.log1p(-level))  # the root of a chi-square quantile with 2 df
        vertices = profiles.compute_contour(self._state, a, b, z, points)
        return formatting.tabulate_rows(self._row_keys, [a, b], vertices)

    @use_jax_settings()
    def bootstrap(
        self,
        n: int,
        seed: int = 0,
        simulate: Callable | None = None,
        *,
        executor: Executor | None = None,
        progress: bool | None = None,
    ) -> Bootstrap:
        """Fit `n` replicates of the data as one batch. Each depends only on `seed` and its index.

        Parameters
        ----------
        simulate
            A JAX function `simulate(key, params, data)` that returns a new dataset. Without it,
            rows are resampled, or whole clusters if the covariance is a `cluster`.
        executor, progress
            As in `fit_many`.

        Examples
        --------
        >>> replicates = ml.fit(lambda mu, y: -((y - mu) ** 2), 0, [0, 0, 4, 4]).bootstrap(2000)
        >>> print(replicates.failed, round(replicates.params.std(), 1))
        0 1.0
        """
        state = bootstrap.fit_replicates(self._state, n, seed, simulate, executor, progress)
        warn(messages.format_bootstrap_warning(state))
        return Bootstrap(state, _original=self)

    def save(self, path: str | os.PathLike) -> None:
        """Write the result atomically to `path`, for `load`. The file holds no code and no data.

        Counts, weights and cluster ids that were given as arrays are stored in it.

        Examples
        --------
        >>> ml.fit(lambda mu, y: -((y - mu) ** 2), 0, [1, 3]).save(directory / "mean.mlefit")
        """
        serialization.write_result(path, self)


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Result[float, int, str, bool]):
    """The immutable result of one fit: estimates, standard errors and a convergence status.

    Examples
    --------
    >>> fit = ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), 0, [1, 2, 3, 6])
    >>> fit.status, fit.nobs, float(fit.params), float(fit.se)
    ('converged', 4, 3.0, 0.5)
    """

    @property
    def culprits(self) -> tuple[str, ...]:
        """The flat names of the parameters that caused a status other than "converged"."""
        return messages.list_culprits(self._state, 0)

    @property
    def message(self) -> str:
        """The cause of the status, and possible remedies."""
        return messages.explain_status(self._state, 0)

    @property
    def maxima(self) -> pd.DataFrame:
        """The distinct maxima that `restarts` found, best first, each with its count of starts."""
        columns = ["loglik", "starts", *self.names]
        table = formatting.tabulate_rows(None, columns, messages.get_maxima(self._state, 0)[None])
        table.isetitem(1, table.iloc[:, 1].astype(int))
        return table

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each parameter: estimate, standard error, z, p and 95% Wald interval.

        Examples
        --------
        >>> list(ml.fit(lambda mu: -(mu**2), 1).to_frame())
        ['estimate', 'se', 'z', 'p', 'lower', 'upper']
        """
        return formatting.tabulate_estimates(None, self._state).set_index("parameter")

    def _build_summary(self) -> formatting.Summary:
        return formatting.summarise_fit(self._state)


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Result[np.ndarray, np.ndarray, np.ndarray, np.ndarray]):
    """The results of a batch. Each attribute of `Fit` has leading axes of datasets.

    Examples
    --------
    >>> ml.fit_many(lambda mu, y: -((y - mu) ** 2), 0, [[1, 3], [5, 7]]).params.round(6)
    array([2., 6.])
    """

    @property
    def _row_keys(self) -> pd.Index:
        return self.keys

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the leading axes."""
        return self._state.shape

    @cached_property
    def keys(self) -> pd.Index:
        """The groups of `by=`, sorted; otherwise the index of each dataset."""
        import pandas as pd

        if self._keys is not None:
            return self._keys
        if len(self.shape) == 1:
            return pd.RangeIndex(len(self), name="dataset")
        names = [f"axis{axis}" for axis in range(len(self.shape))]
        return pd.MultiIndex.from_product([range(size) for size in self.shape], names=names)

    @cached_property
    def culprits(self) -> np.ndarray:
        """For each dataset, a tuple of the flat names that caused its status."""
        return self._map_datasets(messages.list_culprits, self._state.culprits.any(axis=1), ())

    @cached_property
    def message(self) -> np.ndarray:
        """For each dataset, the cause of its status."""
        state = self._state
        has_details = (state.dropped > 0) | (state.maxima.size > 0) | state.note.astype(bool)
        is_selected = (state.status != Status.CONVERGED) | has_details
        return self._map_datasets(messages.explain_status, is_selected, messages.CONVERGED)

    def _map_datasets(self, func: Callable, is_selected: np.ndarray, default: object) -> np.ndarray:
        """Return `func(state, index)` for the selected datasets, and `default` for the others."""
        values = np.empty(len(is_selected), object)
        values.fill(default)
        for index in np.flatnonzero(is_selected).tolist():
            values[index] = func(self._state, index)
        return self._state.reshape_for_user(values)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """Return a `Fit` if the NumPy `index` removes every leading axis, and otherwise `Fits`."""
        if isinstance(index, numbers.Integral) and len(self.shape) == 1:  # in constant time
            return Fit(self._state.select([range(len(self))[index]]))
        indices = np.arange(len(self._state)).reshape(self.shape)[index]
        state = self._state.select(indices.ravel(), indices.shape)
        return Fits(state, self.keys[indices.ravel()]) if indices.ndim else Fit(state)

    def get(self, key: Hashable) -> Fit:
        """Return the fit with `key`: a group's value, or a tuple of values for several columns.

        Examples
        --------
        >>> table = {"site": ["b", "a", "b", "a"], "y": [5, 1, 7, 3]}
        >>> fits = ml.fit_many(lambda mu, d: -((d["y"] - mu) ** 2), 0, table, by="site")
        >>> print(list(fits.keys), fits.get("b").params.round(6))
        ['a', 'b'] 6.0
        """
        try:
            (index,) = np.atleast_1d(np.arange(len(self.keys))[self.keys.get_loc(key)])
        except (KeyError, TypeError, ValueError):
            message = f"No single dataset has the key {key!r}. The first key is {self.keys[0]!r}."
            raise KeyError(message) from None
        return Fit(self._state.select([index]))

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each dataset and parameter, with the keys as columns.

        Examples
        --------
        >>> list(ml.fit_many(lambda mu, y: -((y - mu) ** 2), 0, [[1, 3], [5, 7]]).to_frame())[:4]
        ['dataset', 'parameter', 'estimate', 'se']
        """
        statuses = messages.STATUS_LABELS.astype(object)[self._state.status]
        columns = {"loglik": self.loglik, "nobs": self.nobs, "status": statuses}
        columns = {name: values.reshape(-1, 1) for name, values in columns.items()}
        return formatting.tabulate_estimates(self.keys, self._state, **columns)

    def _build_summary(self) -> formatting.Summary:
        return formatting.summarise_fits(self._state)


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Fits):
    """The fits of bootstrap replicates, which run along the last of the leading axes."""

    _original: ResultAttributes = field(kw_only=True)

    @cached_property
    def keys(self) -> pd.Index:
        """The key of each replicate's dataset, followed by the index of the replicate."""
        import pandas as pd

        replicates = pd.RangeIndex(self.shape[-1], name="replicate")
        if (keys := self._original._row_keys) is None:
            return replicates
        table = formatting.tabulate_columns(keys, {"replicate": replicates.to_numpy()[None]})
        return pd.MultiIndex.from_frame(table)

    @property
    def failed(self) -> int | np.ndarray:
        """The number of replicates that have no estimate, and so are excluded from intervals."""
        has_failed = ~self._state.has_status(*MAXIMA).reshape(-1, self.shape[-1])
        return self._original._state.reshape_for_user(has_failed.sum(axis=1))

    @use_jax_settings()
    def confint(
        self, level: float = 0.95, method: str = "percentile", which: str | list[str] | None = None
    ) -> tuple[PyTree, PyTree]:
        """Return confidence limits for the parameters of the original fit, as in `Fit.confint`.

        Parameters
        ----------
        method
            "percentile", or "bca" to correct for bias and skewness.

        Examples
        --------
        >>> fit = ml.fit(lambda mu, y: stats.norm.logpdf(y, mu), 0, [0, 0, 4, 4])
        >>> np.round(fit.bootstrap(2000).confint(0.8), 6)
        array([1., 3.])
        """
        original, indices = self._original._state, self._state.layout.find_indices(which)
        limits = bootstrap.compute_limits(original, self._state, level, method, None)
        lower, upper = padded = np.full((2, *original.params_and_modes.shape), np.nan)
        padded[..., indices] = limits[..., indices]
        return self._original._unflatten(lower), self._original._unflatten(upper)

    def _build_summary(self) -> formatting.Summary:
        if self._original._state.shape:
            return super()._build_summary()
        return formatting.summarise_bootstrap(self._original._state, self._state)
