"""Recognise the format of the data: one dataset, stacked arrays, a long table or a list."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import DataError, OptionError, format_list
from ..options import FitOptions
from ..precision import find_coarsest_dtype
from ..trees import PyTree, TreeTemplate
from . import pytree
from .columns import INTEGER, Column, as_series, decode_leaf, get_table_columns
from .groups import find_groups
from .pytree import Auxiliary, Shared, check_alignment, split_columns
from .sources import Datasets, GroupedDatasets, ListedDatasets, StackedDatasets

if TYPE_CHECKING:
    import pandas as pd


class DataSource(NamedTuple):
    """All datasets of one call, in `parts` of one structure each, with their result indices."""

    parts: list[tuple[Datasets, np.ndarray]]
    shape: tuple[int, ...]
    keys: pd.Index | None = None


def read_datasets(data: PyTree, options: FitOptions, cluster_ids: tuple = ()) -> DataSource:
    """Recognise the format of `data`, with any counts, weights and cluster ids as extra columns."""
    auxiliary, by = {**options.factors, **dict(zip(pytree.CLUSTER_ROLES, cluster_ids))}, options.by
    if not options.batch_dims:
        return read_single_dataset(data, auxiliary)
    if options.batch_dims > 1 and (by is not None or isinstance(data, list)):
        raise OptionError("`batch_dims` counts the leading axes of arrays, not of a list or table.")
    if by is not None:
        return _read_groups(data, auxiliary, list(by) if isinstance(by, list | tuple) else [by])
    if isinstance(data, list):
        return _read_list(data, auxiliary)
    return _read_stacked(data, auxiliary, options.batch_dims)


def _read_columns(data: PyTree, auxiliary: Auxiliary) -> tuple[TreeTemplate, list[Column]]:
    template, columns = split_columns(data)
    return template, columns + [
        pytree.read_auxiliary_column(*item, data) for item in auxiliary.items()
    ]


def read_single_dataset(data: PyTree, auxiliary: Auxiliary) -> DataSource:
    template, columns = _read_columns(data, auxiliary)
    dataset = StackedDatasets(template, [replace(c, is_shared=False) for c in columns], ())
    return DataSource([(dataset, np.arange(1))], ())


def _read_stacked(data: PyTree, auxiliary: Auxiliary, batch_dims: int) -> DataSource:
    """Read arrays whose first `batch_dims` axes index the datasets."""
    if get_table_columns(data) is not None:
        raise DataError(
            "fit_many was given one table. Name the column that tells its datasets apart with "
            "by=, or pass an array with one dataset a row."
        )
    template, columns = _read_columns(data, auxiliary)
    # The only axis of an auxiliary column indexes rows, so it is the same for all datasets.
    columns = [replace(c, is_shared=True) if c.role and len(c.shape) == 1 else c for c in columns]
    if not (unshared := [column for column in columns if not column.is_shared]):
        raise DataError("fit_many needs at least one array that is not ml.shared.")
    shape = unshared[0].shape[:batch_dims]
    if len(shape) < batch_dims or any(column.shape[:batch_dims] != shape for column in unshared):
        raise DataError(
            "The arrays must agree on their leading axis of datasets, but have shapes "
            f"{_format_shapes(unshared)}. Wrap an array that all datasets share in ml.shared."
        )
    if 0 in shape:
        raise DataError(f"The data is empty: {_format_shapes(unshared)}. There is no dataset.")
    datasets = StackedDatasets(template, columns, shape)
    return DataSource([(datasets, np.arange(datasets.count))], shape)


def _format_shapes(columns: list[Column]) -> str:
    return format_list([f"{column.name} {column.shape}" for column in columns])


def _read_groups(data: PyTree, auxiliary: Auxiliary, by: list[Hashable]) -> DataSource:
    """Read a long table, with one dataset for each distinct value of the columns `by`."""
    table = data if isinstance(data, Mapping) else get_table_columns(data)
    if table is None:
        raise OptionError("`by` needs a table, or a dict of columns.")
    if not by or (unknown := [n for n in by if not isinstance(n, Hashable) or n not in table]):
        raise OptionError(
            f"`by` takes names of columns, and {unknown[0] if by else by!r} is not one of "
            f"{format_list(list(table), 20)}."
        )
    template, columns = _read_columns(table, auxiliary)
    keys = {name: _load_key(table[name]) for name in by}
    if not (row_count := len(keys[by[0]])):
        raise DataError("The table is empty. There is no dataset to fit.")
    unshared = [column for column in columns if not column.is_shared]
    if invalid := [column for column in unshared if column.shape[:1] != (row_count,)]:
        raise DataError(
            f"With by=, each array needs the key's {row_count:,} rows, unlike "
            f"{_format_shapes(invalid)}. Wrap an array that all groups share in ml.shared."
        )
    if table is data:
        labelled = [(str(n), key) for n, key in keys.items() if hasattr(table[n], "iloc")]
        check_alignment([Column(n, s, INTEGER, labels=s.index) for n, s in labelled] + unshared)
    groups = find_groups(keys)
    datasets = GroupedDatasets(template, columns, groups)
    return DataSource([(datasets, np.arange(datasets.count))], (datasets.count,), groups.keys)


def _load_key(column: object) -> pd.Series:
    import pandas as pd

    if (series := as_series(column)) is not None:
        return series
    values = column if isinstance(column, list | tuple) else pytree.load_native_array(column)
    return pd.Series(values, copy=False)


def _read_list(data: list, auxiliary: Auxiliary) -> DataSource:
    """Read a list of datasets, in parts that share static leaves and all lengths but one."""
    if not data:
        raise DataError("The list is empty. There is no dataset to fit.")
    templates, datasets = map(list, zip(*map(split_columns, data)))
    for i, template in enumerate(templates):
        if template.structure != templates[0].structure:
            templates[i], datasets[i] = split_columns(_reorder_columns(data[i], data[0], i))
        for role, argument in auxiliary.items():
            selected = _select_auxiliary(role, argument, i, len(data))
            datasets[i].append(pytree.read_auxiliary_column(role, selected, data[i]))
        check_alignment(datasets[i])
    _promote_differing_numbers(templates, datasets)

    by_signature = defaultdict(list)
    for i, (template, columns) in enumerate(zip(templates, datasets)):
        statics = tuple(
            (type(x), x if isinstance(x, Hashable) else id(x)) for x in template.static_leaves
        )
        by_signature[statics, tuple(column.shape[1:] for column in columns)].append(i)
    parts: list[tuple[Datasets, np.ndarray]] = []
    for compatible in by_signature.values():
        for indices in _split_by_lengths(datasets, compatible):
            if not (by_column := list(zip(*(datasets[i] for i in indices)))):
                raise DataError(
                    f"Dataset {indices[0]} holds no array of numbers. A list is read as datasets."
                )
            arrays = [[column.values for column in columns] for columns in by_column]
            merged = list(map(_merge_columns, by_column))
            parts.append((ListedDatasets(templates[indices[0]], merged, arrays), np.array(indices)))
    return DataSource(parts, (len(data),))


def _select_auxiliary(role: str, argument: PyTree, index: int, dataset_count: int) -> PyTree:
    """Return `argument[index]` if it holds an array for each dataset, and otherwise `argument`."""
    is_name_or_shared = isinstance(argument, Shared) or np.isscalar(argument)
    if is_name_or_shared or np.isscalar(next(iter(argument), 0)):
        return argument
    if len(argument) != dataset_count:
        raise DataError(f"`{role}` has {len(argument):,} arrays, for {dataset_count:,} datasets.")
    return argument[index]


def _reorder_columns(dataset: PyTree, first: PyTree, index: int) -> dict:
    """Return the columns of the table or dict `dataset` in the order of `first`."""
    expected, actual = (get_table_columns(item) or item for item in (first, dataset))
    if isinstance(expected, dict) and isinstance(actual, dict) and expected.keys() == actual.keys():
        reordered = {key: actual[key] for key in expected}
        if split_columns(reordered)[0].structure == split_columns(first)[0].structure:
            return reordered
    raise DataError(f"Dataset {index} does not have the columns, or the structure, of dataset 0.")


def _promote_differing_numbers(templates: list[TreeTemplate], datasets: list[list[Column]]) -> None:
    """Turn each static Python number that differs between the `datasets` into a column."""
    for k in range(len(templates[0].static_leaves)):
        values = [template.static_leaves[k] for template in templates]
        if all(isinstance(v, numbers.Number) for v in values) and len(set(values)) > 1:
            for template, columns, value in zip(templates, datasets, values):
                column = decode_leaf(f"number {k}", np.asarray(value))
                assert isinstance(column, Column)
                columns.insert(sum(leaf is None for leaf in template.static_leaves[:k]), column)
                template.static_leaves[k] = None


def _split_by_lengths(datasets: list[list[Column]], indices: list[int]) -> Iterable[list[int]]:
    """Partition `indices` so that, within each part, at most one column length varies."""
    leading = np.array([[(*column.shape, -1)[0] for column in datasets[i]] for i in indices])
    varying: np.ndarray = leading[:, (leading != leading[0]).any(axis=0)]
    parts = defaultdict(list)
    for i, lengths in zip(indices, varying[:, (varying != varying[:, :1]).any(axis=0)].tolist()):
        parts[tuple(lengths)].append(i)
    return parts.values()


def _merge_columns(columns: tuple[Column, ...]) -> Column:
    """Return one description of the `columns`, which are the same column of several datasets."""
    first = columns[0]
    if any((c.levels, c.column_labels) != (first.levels, first.column_labels) for c in columns):
        raise DataError(
            f"{first.name!r} has different categories or column names in different datasets, so "
            "a parameter would not mean the same in each. Give all datasets the same ones."
        )
    dtype = np.result_type(*{column.dtype for column in columns})
    is_common = all(column.values is first.values for column in columns) and len(columns) > 1
    source = find_coarsest_dtype({t for c in columns for t in (c.values.dtype, c.source_dtype)})
    stored = next((c for c in columns if c.values.dtype.kind == "f"), first)
    return replace(stored, dtype=dtype, is_shared=is_common, labels=None, source_dtype=source)
