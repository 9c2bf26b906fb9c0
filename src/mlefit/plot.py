"""Matplotlib figures. Each function draws on `ax`, or on a new Axes, and returns it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .data.columns import get_table_columns
from .errors import OptionError
from .inference import convergence_history, intervals
from .jax_settings import use_jax_settings
from .results import Fit, Fits, messages
from .status import CERTIFIED
from .trees import PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["band", "contour", "convergence", "estimates", "overview", "profile"]

_GUIDE_STYLE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "zorder": 1}


def _prepare_axes(ax: Axes | None, result: object, expected: type = Fit, **labels: object) -> Axes:
    """Check that `result` has the `expected` type, and return `ax` or a new Axes with `labels`."""
    if not isinstance(result, expected):
        hint = " Select one, as in fits[0]." if isinstance(result, Fits) else ""
        raise OptionError(f"This plot takes a {expected.__name__}.{hint}")
    if ax is None:
        import matplotlib.pyplot as plt  # pip install "mlefit[plot]"

        ax = plt.subplots(layout="constrained")[1]
    ax.set(**{name: _escape_mathtext(text) for name, text in labels.items() if text is not None})
    return ax


def _escape_mathtext(text: object) -> str:
    return str(text).replace("$", r"\$")


def profile(fit: Fit, name: str, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Plot the profile log-likelihood of `name`, its interval, and the Wald approximation.

    Examples
    --------
    >>> ax = ml.plot.profile(ml.fit(lambda p: -jnp.cosh(p["mu"]), {"mu": 1}), "mu")
    """
    ax = _prepare_axes(ax, fit, xlabel=name, ylabel="log-likelihood below the maximum")
    table = fit.profile(name, points=61)
    threshold = intervals.compute_critical_value(level) ** 2 / 2
    state, (j,) = fit._state, fit._state.layout.find_indices(name)
    values, drop = table.iloc[:, j].to_numpy(), table.iloc[:, -1].to_numpy()
    (line,) = ax.plot(values, drop, label="profile")
    bottom, top = ax.get_ylim()
    if state.se[0, j] > 0:
        z = (values - state.params[0, j]) / state.se[0, j]
        ax.plot(values, z**2 / 2, "--", label="Wald", **_GUIDE_STYLE)
    with use_jax_settings():
        limits = intervals.compute_parameter_limits(state, level, "profile", name)[:, 0, j]
    ends = np.clip(limits, *ax.get_xlim())
    style: dict[str, Any] = {"color": line.get_color(), "alpha": 0.6}
    ax.plot(ends, [threshold] * 2, label=f"{100 * level:g}% interval", **style)
    for limit, end, arrow in zip(limits, ends, "<>"):
        ax.plot(end, threshold, "|" if limit == end else arrow, markersize=8, **style)
    ax.set_ylim(bottom, max(top, 1.2 * threshold))
    ax.legend(frameon=False, loc="upper center")
    return ax


def contour(
    fit: Fit, a: str, b: str, levels: Sequence[float] = (0.68, 0.95), ax: Axes | None = None
) -> Axes:
    """Plot the joint profile-likelihood regions of the parameters `a` and `b` at `levels`.

    Examples
    --------
    >>> ax = ml.plot.contour(ml.fit(lambda x: -(x**2), [1, 1]), "params[0]", "params[1]")
    """
    ax = _prepare_axes(ax, fit, xlabel=a, ylabel=b)
    estimate = [fit._state.params[0, fit._state.layout.find_indices(name)] for name in (a, b)]
    color = ax.plot(*estimate, "o", label="estimate", zorder=3)[0].get_color()
    for rank, level in enumerate(sorted(np.atleast_1d(levels)), 1):
        vertices = fit.contour(a, b, level, points=120).to_numpy()
        vertices = vertices[np.isfinite(vertices).all(axis=1)]
        ax.fill(*vertices.T, color=color, alpha=0.35 / rank, label=f"{100 * level:g}%")
    ax.margins(0.1)
    ax.legend(frameon=False, loc="upper right")
    return ax


def estimates(
    fit: Fit,
    which: str | list[str] | None = None,
    level: float = 0.95,
    method: str = "wald",
    ax: Axes | None = None,
) -> Axes:
    """Plot each free parameter, or those in `which`, with its confidence interval.

    Examples
    --------
    >>> ax = ml.plot.estimates(ml.fit(lambda x: -(x**2), [1, 1]))
    """
    ax = _prepare_axes(ax, fit, xlabel=f"estimate and {100 * level:g}% interval")
    state, indices = fit._state, fit._state.layout.find_indices(which)
    indices = indices[~state.layout.is_fixed[indices]]
    with use_jax_settings():
        limits = intervals.compute_parameter_limits(state, level, method, which)[:, 0, indices]
    values, rows = state.params[0, indices], np.arange(len(indices))
    color = ax.plot(values, rows, "o")[0].get_color()
    ax.hlines(rows, *np.where(np.isfinite(limits), limits, values), color=color)
    left, right = ax.get_xlim()
    for is_infinite, edge, arrow in zip(np.isinf(limits), (left, right), "<>"):
        if is_infinite.any():
            ax.hlines(rows[is_infinite], values[is_infinite], edge, color=color)
            ax.plot(np.full(is_infinite.sum(), edge), rows[is_infinite], arrow, color=color)
    if left < 0 < right:
        ax.axvline(0, **_GUIDE_STYLE)
    ax.set_yticks(rows, [_escape_mathtext(state.layout.names[j]) for j in indices])
    ax.set_ylim(len(indices) - 0.5, -0.5)
    return ax


def band(
    fit: Fit,
    function: Callable,
    data: PyTree,
    x: Hashable | ArrayLike = None,
    y: Hashable | ArrayLike = None,
    level: float = 0.95,
    method: str = "wald",
    ax: Axes | None = None,
) -> Axes:
    """Plot `function(params, data)`, which has one value for each row, with a confidence band.

    Parameters
    ----------
    x, y
        Column names or arrays: the horizontal axis, by default `data`, and observations to show.

    Examples
    --------
    >>> ax = ml.plot.band(ml.fit(lambda b: -((b - 2) ** 2), 0), lambda b, x: b * x, np.arange(5))
    """
    table = data if isinstance(data, Mapping) else get_table_columns(data)
    xlabel, ylabel = (column if np.isscalar(column) else None for column in (x, y))
    ax = _prepare_axes(ax, fit, xlabel=xlabel, ylabel=ylabel)
    if x is None and table is not None:
        raise OptionError("Name the column for the horizontal axis with x=.")
    x, y = (table[c] if table and np.isscalar(c) else c for c in (data if x is None else x, y))
    prediction, x = fit.derive(function, data), np.asarray(x)
    if (shape := np.shape(prediction.value)) != x.shape or x.ndim != 1:
        raise OptionError(
            f"`function` returns shape {shape}, and `x` has {x.shape}. Both need one value per row."
        )
    if y is not None:
        ax.plot(x, np.asarray(y), ".", color="0.45", markersize=4, label="data", zorder=1)
    order, label = np.argsort(x), f"{100 * level:g}% band"
    color = ax.plot(x[order], prediction.value[order], label="fit")[0].get_color()
    lower, upper = (side[order] for side in prediction.confint(level, method))
    ax.fill_between(x[order], lower, upper, color=color, alpha=0.25, lw=0, label=label)
    ax.legend(frameon=False)
    return ax


def convergence(fit: Fit, ax: Axes | None = None) -> Axes:
    """Plot the final log-likelihood minus its value at each step, on a logarithmic axis.

    Examples
    --------
    >>> ax = ml.plot.convergence(ml.fit(lambda mu: -jnp.cosh(mu), 3))
    """
    ax = _prepare_axes(ax, fit, xlabel="step", ylabel="log-likelihood below the final one")
    with use_jax_settings():
        steps, values, decrements = convergence_history.reconstruct_history(fit._state).T
    drop = fit._state.objective[0] - values
    # Near the maximum, the difference is lost to rounding, and half the Newton decrement equals it.
    drop = np.where(np.abs(drop) < 1e-6, decrements / 2, drop)
    ax.semilogy(steps, np.where(drop > 0, drop, np.nan), "o-", markersize=4)
    ax.locator_params("x", integer=True)
    ax.set_title(fit.status)
    return ax


def overview(fits: Fits, name: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot the estimates of `name`, by default the first free parameter, over a batch.

    A grid gives a heat map, and any other batch a histogram. Both show the fits that converged or
    are on a bound, and the title counts every status.

    Examples
    --------
    >>> ax = ml.plot.overview(ml.fit_many(lambda mu, y: -((y - mu) ** 2), 0, [[1, 3], [5, 7]]))
    """
    ax, state = _prepare_axes(ax, fits, Fits), fits._state
    j = state.layout.find_indices(name)[0] if name else state.layout.is_fixed.argmin()
    ax.set_title(messages.format_status_counts(state.status), size="medium", wrap=True)
    values, label = state.params[:, j], _escape_mathtext(state.layout.names[j])
    if len(fits.shape) == 2:
        grid = np.where(state.has_status(*CERTIFIED), values, np.nan).reshape(fits.shape)
        ax.figure.colorbar(ax.imshow(grid, origin="lower", aspect="auto"), ax=ax, label=label)
        ax.set(xlabel="axis 1", ylabel="axis 0")
    elif groups := {s.label: values[state.status == s] for s in CERTIFIED if s in state.status}:
        bin_count = int(np.clip(np.sqrt(len(state)), 10, 60))
        ax.hist(list(groups.values()), bin_count, stacked=True, label=list(groups))
        ax.set(xlabel=label, ylabel="datasets")
        if len(groups) > 1:
            ax.legend(frameon=False)
    return ax
