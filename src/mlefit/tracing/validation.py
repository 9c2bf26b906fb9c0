"""Check the user's function and its use of the columns, and reject what is wrong or ambiguous.

Booleans and categoricals are recoded so that they mean in the trace what they mean to the user.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ..data.columns import BOOLEAN, INTEGER, Column, has_ambiguous_codes
from ..data.pytree import check_alignment
from ..data.sources import Datasets
from ..errors import DataError, ModelError, OptionError, ParameterError, format_list
from ..options import FitOptions
from ..parameters.constraints import ParameterSpec
from ..parameters.layout import ParameterLayout
from ..trees import PyTree
from . import static_checks
from .padding import Padding
from .row_dependence import group_by_shared_rows, reads_row_index
from .static_checks import ColumnUsage, RowSum, count_disjunctions, list_row_sums
from .traced_model import RecordedLoglik, TracedModel

ADJACENT_ROWS_WARNING = (
    "Rows with missing values were dropped, but the log-likelihood's rows may depend on one "
    "another, and those on either side of a dropped row are now neighbours. If that matters, pass "
    'missing="keep" and handle NaN in the log-likelihood.'
)
_DATA_NAMES = ("data", "dataset", "df", "obs", "table", "x", "y")
_PARAMETER_NAMES = ("parameters", "params", "theta")


def check_argument_order(loglik: Callable, data: PyTree) -> None:
    """Raise if the arguments of `fit` or of `loglik` are recognisably in the wrong order."""
    if not callable(loglik):
        raise OptionError("The first argument must be the log-likelihood: loglik(params, data).")
    if any(isinstance(x, ParameterSpec) for x in (data.values() if type(data) is dict else [data])):
        raise OptionError(
            "`data` holds a starting value such as ml.positive(...). The order of the arguments is "
            "fit(loglik, start, data), and shared data is marked with ml.shared."
        )
    code = getattr(loglik, "__code__", None)
    names: tuple[str, ...] = code.co_varnames[: code.co_argcount] if code else ()
    if len(names) == 2 and names[0] in _DATA_NAMES and names[1] in _PARAMETER_NAMES:
        raise ModelError(
            f"The log-likelihood takes ({', '.join(names)}), but it is called as "
            "loglik(params, data). Swap its arguments."
        )


def reject_wrong_scale(model: TracedModel) -> None:
    """Raise if `model` returns densities or a mean, whose inverse Hessian is not the covariance."""
    if model.program.analyse(static_checks.returns_density, model.data_input_indices):
        raise ModelError(
            "The log-likelihood returns densities and not their logarithms. Use logpdf or logpmf "
            "in place of pdf or pmf, or return jnp.log of the result. To maximise this function "
            'as it is, pass cov="sandwich".'
        )
    for index, row_sum in enumerate(model.program.analyse(list_row_sums, model.data_input_indices)):
        # A constant factor may happen to equal the reciprocal of the row count.
        if row_sum.is_averaged and _is_divided_by_row_count(model, index, row_sum):
            raise ModelError(
                f"The log-likelihood returns the mean of its {row_sum.shape[0]:,} terms, which "
                f"would make the standard errors {row_sum.shape[0] ** 0.5:.3g} times too large. "
                "Return the terms, or their sum."
            )


def _is_divided_by_row_count(model: TracedModel, index: int, old: RowSum) -> bool:
    """Return whether the sum `old` is a mean: its factor shrinks when the rows are doubled."""
    specs = (spec._replace(is_ragged=spec.shape[:1] == old.shape[:1]) for spec in model.specs)
    doubled = replace(model, specs=tuple(specs)).with_row_count(2 * old.shape[0], None)
    if not doubled.is_traceable:
        return True
    sums = doubled.program.analyse(list_row_sums, doubled.data_input_indices)
    new = sums[index] if index < len(sums) else old
    return new.shape == old.shape or abs(math.prod(new.factors)) < abs(math.prod(old.factors))


def build_validated_model(
    loglik: Callable | RecordedLoglik,
    options: FitOptions,
    layout: ParameterLayout,
    datasets: Datasets,
    row_count: int,
) -> tuple[TracedModel, Datasets]:
    """Trace `loglik` and check its use of the columns. Return `datasets` too, perhaps recoded."""
    model = _resolve_booleans(TracedModel.build(loglik, options, layout, datasets, row_count))
    for k in model.read_columns:
        if datasets.columns[k].dtype == BOOLEAN:
            _reject_mask_indexing(model, k)
    categoricals = [k for k in model.read_columns if model.specs[k].levels is not None]
    for k in categoricals:
        _reject_ambiguous_codes(model, k)
    for k in model.read_columns if any(leaf.labels for leaf in layout.all_leaves) else ():
        if levels := _order_levels_by_labels(model, k):
            recoded = datasets.recode_column(k, levels)
            return build_validated_model(loglik, options, layout, recoded, row_count)
    for pair in itertools.combinations(categoricals, 2):
        _reject_different_codes(model, *pair)
    columns = [datasets.columns[k] for k in model.read_columns]
    check_alignment(columns + [column for column in datasets.columns if column.role])
    _check_label_order(layout, columns)
    return model, datasets


def _get_usage(model: TracedModel, column: int) -> ColumnUsage:
    return model.program.analyse(static_checks.describe_usage, model.get_input_index(column))


def _format_columns(model: TracedModel, columns: Iterable[int]) -> str:
    return format_list([repr(model.specs[k].name) for k in columns])


def _resolve_booleans(model: TracedModel) -> TracedModel:
    """Give a boolean column the type int64, so that `a + b` counts, unless it must be boolean."""
    booleans = [k for k, spec in enumerate(model.specs) if spec.dtype == BOOLEAN]
    numeric = model.with_dtype(booleans, INTEGER) if booleans else model
    if not booleans or not (numeric.is_traceable or model.is_traceable):
        return numeric
    if not numeric.is_traceable:  # as with `jnp.sum(x, where=mask)`
        for k in sorted(set(booleans) & set(model.read_columns)):
            trial = model.with_dtype([k], INTEGER)
            model = trial if trial.is_traceable and not _get_usage(trial, k).is_negated else model
        return model
    read = (k for k in booleans if k in numeric.read_columns)
    if not (negated := [k for k in read if _get_usage(numeric, k).is_negated]):
        return numeric
    mixed = numeric.with_dtype(negated, BOOLEAN)
    if mixed.program.analyse(count_disjunctions) > numeric.program.analyse(count_disjunctions):
        raise ModelError(
            f"The log-likelihood applies ~ to {_format_columns(model, negated)}, and also adds "
            "booleans, which JAX takes as a logical or. Write 1 - x for ~x, or add x.astype(int)."
        )
    return mixed


def _reject_mask_indexing(model: TracedModel, column: int) -> None:
    """Raise if a boolean `column` selects rows: as integers, it would select the rows 0 and 1."""
    for lookup in _get_usage(model, column).lookups:
        is_contrast = lookup.size <= 2 and lookup.table.is_varying
        if lookup.index_shape[:1] == (lookup.size,) and not is_contrast:
            raise ModelError(
                f"The log-likelihood selected rows with the mask {model.specs[column].name!r}. "
                "JAX cannot trace that: use jnp.where(mask, terms, 0), or filter before fitting."
            )


def _reject_ambiguous_codes(model: TracedModel, column: int) -> None:
    """Raise if a categorical `column` is used as a number, and its levels are other numbers."""
    name, levels = model.specs[column].name, model.specs[column].levels or []
    if has_ambiguous_codes(levels) and _get_usage(model, column).is_numeric:
        raise DataError(
            f"{name!r} is a categorical with the numeric levels {format_list(levels)}, and the "
            "log-likelihood compares it or computes with it, so it may mean the levels or their "
            "codes 0, 1, ... Convert it: .astype(float) gives the levels, and .cat.codes the codes."
        )


def _reject_different_codes(model: TracedModel, *columns: int) -> None:
    """Raise if two `columns` code a level differently in `skill[a] - skill[b]` or `a == b`."""
    codes = [dict(zip(model.specs[k].levels or (), itertools.count())) for k in columns]
    if all(codes[0][level] == codes[1][level] for level in codes[0].keys() & codes[1].keys()):
        return
    first, second = (_get_usage(model, k) for k in columns)
    tables = [{lookup.table for lookup in usage.lookups} for usage in (first, second)]
    if first.comparisons & second.comparisons or tables[0] & tables[1]:
        names = " and ".join(repr(model.specs[k].name) for k in columns)
        raise DataError(
            f"{names} index the same array or are compared, but a level has a different code in "
            "each. Give both the same categories, as with .cat.set_categories."
        )


def _check_label_order(layout: ParameterLayout, columns: list[Column]) -> None:
    """Raise if coefficients have a table's column names in another order: they pair by index."""
    for leaf, column in itertools.product(layout.parameter_leaves, columns):
        labels, names = list((leaf.labels or [()])[0]), list(map(str, column.column_labels or ()))
        if labels != names and set(labels) == set(names):
            raise ParameterError(
                f"{leaf.name} is labelled {format_list(labels)}, but the columns of "
                f"{column.name!r} are in the order {format_list(names)}. Use the same order."
            )


def _normalise_label(label: object) -> float | str:
    """Return `label` as a float if it is a number, since 1 and 1.0 differ as stored text."""
    try:
        return float(str(label))
    except ValueError:
        return str(label)


def _iter_label_conflicts(model: TracedModel, column: int) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the name and the labels of each leaf that is not in the order of `column`'s codes."""
    spec = model.specs[column]
    if spec.dtype != INTEGER:
        return
    sizes = {lookup.size for lookup in _get_usage(model, column).lookups if lookup.table.is_varying}
    for leaf in model.layout.all_leaves:
        for texts in leaf.labels:
            labels = list(map(_normalise_label, texts))
            if labels == list(range(len(labels))):  # pandas' default
                continue
            if spec.levels is not None:
                levels = list(map(_normalise_label, spec.levels))
            elif len(labels) in sizes and all(isinstance(label, float) for label in labels):
                levels = sorted(labels, key=float)
            else:
                continue
            shared = [level for level in levels if level in labels]
            is_related = len(shared) == len(levels) or len(shared) == len(labels) > 1
            # A reference level may be left out of the labels.
            is_aligned = shared == labels or all(labels.index(x) == levels.index(x) for x in shared)
            if (is_related or len(labels) in sizes) and not is_aligned:
                yield leaf.name, texts


def _order_levels_by_labels(model: TracedModel, column: int) -> list | None:
    """Return the levels of `column` in the order of the leaf that they index, if that differs."""
    if not (conflict := next(_iter_label_conflicts(model, column), None)):
        return None
    spec, usage, (leaf_name, labels) = model.specs[column], _get_usage(model, column), conflict
    levels, size = {_normalise_label(level): level for level in spec.levels or ()}, len(labels)
    # Any other array of that length could be in either order.
    axes = (
        (leaf.labels or [None] * len(leaf.shape))[axis]
        for leaf in model.layout.all_leaves
        for axis, length in enumerate(leaf.shape)
        if length == size
    )
    data = (model.program.inputs[k] for k in model.data_input_indices)
    is_unambiguous = (
        all(other == labels for other in axes)
        and all(size not in value.shape[value.shape[:1] == spec.shape[:1] :] for value in data)
        and all(lookup.table.is_varying and lookup.size == size for lookup in usage.lookups)
        and not usage.is_numeric
    )
    if is_unambiguous and levels and levels.keys() <= set(map(_normalise_label, labels)):
        return [levels.get(_normalise_label(label), label) for label in labels]
    order = format_list(spec.levels) if spec.levels else "its values, from the lowest"
    raise ParameterError(
        f"{leaf_name} is labelled {format_list(labels)}, but {spec.name!r} looks it up by "
        f"position, in the order of {order}. Put the labels in that order."
    )


def reject_ambiguous_drop(
    model: TracedModel, original: Datasets, dropped: Datasets, padding: Padding | None
) -> None:
    """Raise if `model`, traced for `original`, has no single meaning on the rows of `dropped`."""
    if not (ragged := [k for k in model.read_columns if k in dropped.ragged_columns]):
        return
    program, row_count = model.program, model.specs[ragged[0]].shape[0]
    # The columns of a table, and arrays whose lengths vary together, are known to share rows.
    if original.lengths is None and not all(original.columns[k].is_in_table for k in ragged):
        input_indices = tuple(map(model.get_input_index, ragged))
        if len(groups := program.analyse(group_by_shared_rows, input_indices, row_count)) > 1:
            names = [_format_columns(model, (ragged[k] for k in group)) for group in groups]
            raise DataError(
                f'missing="drop" cannot tell whether the {row_count:,} rows of {names[0]} are also '
                f"those of {names[1]}, since the log-likelihood never pairs them. Pass a table if "
                "they are, and otherwise drop the missing values before fitting."
            )
    if dropped.has_shifted_rows and (
        padding.reads_row_index
        if padding
        else program.analyse(reads_row_index, len(model.closed_over), row_count)
    ):
        raise DataError(
            'The log-likelihood reads each row\'s position, as with arange, and missing="drop" '
            "would renumber the rows that remain. Pass the position as a column of the data."
        )
