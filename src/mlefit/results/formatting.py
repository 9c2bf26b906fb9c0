"""Results as data frames, plain text and HTML."""

from __future__ import annotations

import html
import math
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import format_list
from ..fitting.state import FitState
from ..inference import bootstrap, intervals
from ..jax_settings import use_jax_settings
from ..status import MAXIMA, Status
from .messages import CONVERGED, STATUS_LABELS, explain_status, format_status_counts

if TYPE_CHECKING:
    import pandas as pd

_LINE_WIDTH = 88
# With more parameters than the first number, a summary prints the second number of each leaf.
_MAX_PRINTED_PARAMETERS, _MAX_PRINTED_PER_LEAF = 100, 10


class Summary(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]] = ()  # the first is the header
    notes: Sequence[str] = ()  # empty ones are skipped


class SummaryMixin:
    """Renders `_build_summary` as plain text, and as HTML in a notebook."""

    def _build_summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        title, rows, notes = self._build_summary()
        rows = [[cell if cell.isprintable() else repr(cell)[1:-1] for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        )
        footer = "\n".join(textwrap.fill(note, _LINE_WIDTH) for note in notes if note)
        return "\n\n".join(filter(None, [title, table, footer]))

    def _repr_html_(self) -> str:
        title, rows, notes = self._build_summary()
        table, style = "", "text-align:right;padding-left:1em"
        for index, row in enumerate(rows):
            tag, (name, *cells) = "td" if index else "th", map(html.escape, row)
            values = "".join(f'<{tag} style="{style}">{cell}</{tag}>' for cell in cells)
            table += f'<tr><th style="text-align:left">{name}</th>{values}</tr>'
        footer = "".join(f"<p>{html.escape(note)}</p>" for note in notes if note)
        # The classes stop MathJax from interpreting a $ in a parameter's name.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(title)}</b></p>'
            f"<table>{table}</table>{footer}</div>"
        )


def tabulate_columns(keys: pd.Index | None, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """Return a long table of `keys` and `columns`, which broadcast to (datasets, rows of each)."""
    import pandas as pd

    dataset_count = 1 if keys is None else len(keys)
    shape = np.broadcast_shapes((dataset_count, 1), *map(np.shape, columns.values()))
    flat = {name: np.broadcast_to(column, shape).ravel() for name, column in columns.items()}
    return _prepend_keys(keys, pd.DataFrame(flat), shape[1])


def tabulate_rows(keys: pd.Index | None, names: list[str], rows: np.ndarray) -> pd.DataFrame:
    """Return a long table of `keys` and `rows`, which has shape (datasets, rows of each, names)."""
    import pandas as pd

    table = pd.DataFrame(rows.reshape(-1, len(names)), columns=names)
    return _prepend_keys(keys, table, rows.shape[1])


def _prepend_keys(keys: pd.Index | None, table: pd.DataFrame, rows_per_key: int) -> pd.DataFrame:
    if keys is None:
        return table
    key_table = keys.repeat(rows_per_key).to_frame(index=False)
    key_table.columns = [f"{name}_key" if name in table else name for name in key_table.columns]
    return key_table.join(table)


def _compute_wald_statistics(state: FitState) -> dict[str, np.ndarray]:
    from scipy.special import ndtr

    z = state.params / np.where(state.se > 0, state.se, np.nan)
    lower, upper = intervals.compute_clipped_wald_limits(state, 0.95)
    estimates = {"estimate": state.params, "se": state.se}
    return estimates | {"z": z, "p": 2 * ndtr(-np.abs(z)), "lower": lower, "upper": upper}


def tabulate_estimates(keys: pd.Index | None, state: FitState, **extra: np.ndarray) -> pd.DataFrame:
    """Return a row of Wald statistics for each fit and parameter, then the `extra` columns."""
    names = np.array([state.layout.names], object)
    return tabulate_columns(keys, {"parameter": names, **_compute_wald_statistics(state), **extra})


def format_numbers(values: Iterable[float], se: float) -> list[str]:
    """Format `values` with five digits, or as many more as reach the second digit of `se`."""

    def count_digits(value: float) -> int:
        exceeds_se = math.isfinite(value) and 0 < se < abs(value)
        return min(max(5, math.ceil(math.log10(abs(value) / se)) + 2), 16) if exceeds_se else 5

    return ["-" if math.isnan(value) else f"{value:.{count_digits(value)}g}" for value in values]


def summarise_fit(state: FitState) -> Summary:
    layout, nobs = state.layout, state.nobs[0]
    title = f"Maximum-likelihood fit: {STATUS_LABELS[state.status[0]]}, {state.steps[0]} steps"
    title += "" if np.isnan(nobs) else f", {nobs:,.12g} observations"
    is_long = layout.parameter_count > _MAX_PRINTED_PARAMETERS
    max_count = _MAX_PRINTED_PER_LEAF if is_long else _MAX_PRINTED_PARAMETERS
    indices_in_leaf = [k for leaf in layout.parameter_leaves for k in range(len(leaf.is_fixed))]
    printed = [j for j, k in enumerate(indices_in_leaf) if k < max_count]
    rows = [["", "estimate", "std. error", "z", "p", "[95%", "interval]"]]
    statistics = np.vstack(list(_compute_wald_statistics(state).values()))
    for j in printed:
        estimate, se, z, p, *limits = statistics[:, j]
        estimate, se, *limits = format_numbers([estimate, se, *limits], se)
        z_text = "-" if math.isnan(z) else f"{z:.2f}" if abs(z) < 1e5 else f"{z:.2g}"
        p_text = "-" if math.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}"
        cells = ["fixed", "", "", "", ""] if layout.is_fixed[j] else [se, z_text, p_text, *limits]
        rows.append([layout.names[j], estimate, *cells])

    notes = []
    if omitted_count := layout.parameter_count - len(printed):
        notes.append(f"{omitted_count:,} more parameters are in .to_frame().")
    if layout.latent_leaves:
        points = layout.latent_leaves[0].quadrature_points
        method = f"{points}-point quadrature" if points > 1 else "the Laplace approximation"
        names = [f"{leaf.name} ({len(leaf.is_fixed):,})" for leaf in layout.latent_leaves]
        notes.append(f"Integrated out by {method}: {format_list(names)}.")
    notes += [_format_criteria(state), _format_cov_type(state)]
    message = explain_status(state, 0)
    return Summary(title, rows, notes if message == CONVERGED else [*notes, message])


def _format_criteria(state: FitState) -> str:
    """Format the log-likelihood of one fit, with the penalty or else any valid AIC and BIC."""
    extra = state.criteria if state.penalty is None else {"penalty": state.penalty}
    values = {"log-likelihood": state.loglik, **extra}
    if state.is_weighted:
        values = {"weighted log-likelihood": state.loglik}
    return ", ".join(f"{name} {x:.3f}" for name, (x,) in values.items() if not np.isnan(x))


def _format_cov_type(state: FitState) -> str:
    return "" if state.cov_type == "hessian" else f"Standard errors: {state.cov_type}."


def summarise_fits(state: FitState) -> Summary:
    shape = " x ".join(f"{size:,}" for size in state.shape)
    title = f"{shape} maximum-likelihood fits: {format_status_counts(state.status) or 'none'}"
    if not (is_converged := state.status == Status.CONVERGED).any():
        return Summary(title)
    rows = [["", "5%", "median", "95%", "median std. error"]]
    for j, name in enumerate(state.layout.names):
        se = float(np.median(state.se[is_converged, j]))
        quantiles = np.quantile(state.params[is_converged, j], [0.05, 0.5, 0.95])
        rows.append([name, *format_numbers([*quantiles, se], se)])
    note = "" if is_converged.all() else "The quantiles are over the fits that converged."
    return Summary(title, rows, [_format_cov_type(state), note])


def summarise_bootstrap(original: FitState, replicates: FitState) -> Summary:
    draws = replicates.params[replicates.has_status(*MAXIMA)]
    title = f"Bootstrap: {len(replicates):,} replicates, {len(replicates) - len(draws):,} failed"
    if len(draws) < 2:
        return Summary(title)
    with use_jax_settings():
        limits = bootstrap.compute_limits(original, replicates, 0.95, "percentile", None)[:, 0]
    rows = [["", "estimate", "bias", "std. error", "[95%", "percentile]"]]
    for j, (name, estimate) in enumerate(zip(original.layout.names, original.params[0])):
        deviations = draws[:, j] - estimate
        se = deviations.std(ddof=1)
        rows.append([name, *format_numbers([estimate, deviations.mean(), se, *limits[:, j]], se)])
    return Summary(title, rows)
