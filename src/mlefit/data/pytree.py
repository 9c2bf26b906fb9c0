"""Split the user's pytree into a template and columns, and add the auxiliary columns.

These are the counts, weights and cluster ids: aligned with the rows, but not passed to `loglik`.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import ModuleType

import jax
import numpy as np

from ..errors import DataError, ModelError, OptionError, format_list
from ..trees import PyTree, TreeTemplate, flatten_with_names, split_flat
from .columns import (
    FLOAT,
    INTEGER,
    Column,
    NonNumericColumn,
    as_series,
    compute_array,
    decode_leaf,
    get_table_columns,
)

FACTOR_ROLES = ("counts", "weights")
CLUSTER_ROLES = ("cluster", "second cluster")

type Auxiliary = Mapping[str, PyTree]  # for each role, an array, a list of them or a column's name


@dataclass(frozen=True)
class Shared:
    value: PyTree


def shared(value: PyTree) -> PyTree:
    """In `fit_many`, mark data that is the same for all datasets and has no dataset axis.

    Examples
    --------
    >>> def loglik(slope, d):
    ...     return stats.norm.logpdf(d["y"], slope * d["x"])
    >>> data = {"x": ml.shared([1, 2]), "y": np.array([[1, 2], [3, 6]])}
    >>> ml.fit_many(loglik, 0, data).params.round(6)
    array([1., 3.])
    """
    return Shared(value)


def _normalise_tree(data: PyTree) -> PyTree:
    """Move each `Shared` wrapper down to the leaves, and convert any other mapping to a dict."""
    if isinstance(data, Mapping):  # such as an .npz file, an HDF5 group or an xarray Dataset
        return {key: _normalise_tree(data[key]) for key in getattr(data, "variables", data)}
    if not isinstance(data, Shared):
        return data
    _, leaves, structure = flatten_with_names(_normalise_tree(data.value), "data")
    return structure.unflatten(x if isinstance(x, Shared) else Shared(x) for x in leaves)


def split_columns(data: PyTree) -> tuple[TreeTemplate, list[Column]]:
    """Separate the numeric arrays from `data`. A table at the root becomes a dict of columns."""
    table = get_table_columns(data)
    names, leaves, structure = flatten_with_names(data if table is None else table, "data")
    if any(isinstance(leaf, Shared | Mapping) for leaf in leaves):
        normalised = structure.unflatten(map(_normalise_tree, leaves))
        names, leaves, structure = flatten_with_names(normalised, "data")
    statics: list[object] = []
    columns = []
    for name, leaf in zip(names, leaves):
        item = leaf.value if isinstance(leaf, Shared) else leaf
        if isinstance(decoded := decode_leaf(name, item), Column):
            decoded.is_shared, decoded.is_in_table = isinstance(leaf, Shared), table is not None
            columns.append(decoded)
            statics.append(None)
        else:
            statics.append(item if decoded is None else decoded)
    return TreeTemplate(structure, statics), columns


def apply_levels(data: PyTree, levels: dict[str, list]) -> PyTree:
    """Return `data` with the columns in `levels` coded by the levels that they had in a fit."""
    if not levels:
        return data
    import pandas as pd

    def encode_leaf(name: str, item: object) -> object:
        series, known = as_series(item), pd.Index(levels[name])
        series = pd.Series(item) if series is None else series
        if series.dtype.kind in "iu" and known.dtype.kind not in "iuf":
            return item  # the codes themselves
        codes = known.get_indexer(series.astype(object))
        if len(unknown := series[(codes < 0) & series.notna()]):
            return NonNumericColumn(name, f"holds {unknown.iloc[0]!r}, a level that the fit lacks")
        return pd.Series(pd.Categorical.from_codes(codes, known), series.index)

    def is_text(item: object) -> bool:
        return isinstance(item, list) and any(isinstance(part, str) for part in item)

    names, leaves, tree = flatten_with_names(get_table_columns(data) or data, "data", is_text)
    return tree.unflatten(encode_leaf(n, x) if n in levels else x for n, x in zip(names, leaves))


def copy_container(data: PyTree) -> PyTree:
    """Return a shallow copy of `data`, which later assignments to its columns do not affect."""
    if hasattr(data, "iloc"):
        return data.copy(deep=False)
    if type(data) in (dict, list):
        return data.copy()
    return data.clone() if hasattr(data, "get_columns") else data


def check_alignment(columns: list[Column]) -> None:
    """Raise if pandas or xarray would pair the rows of `columns` other than by position."""
    for pair in itertools.combinations([column for column in columns if column.dimensions], 2):
        _check_dimensions(*pair)
    first_by_length: dict[int, Column] = {}
    for column in columns:
        if column.labels is None:
            continue
        first = first_by_length.setdefault(len(column.labels), column)
        if not column.labels.equals(first.labels):
            raise DataError(
                f"{first.name!r} and {column.name!r} have different pandas indexes, so it is "
                "unclear which rows belong together. Align them with .reindex or pd.concat, or "
                "pass .to_numpy() of each to pair them by position."
            )


def _check_dimensions(first: Column, second: Column) -> None:
    left, right = tuple(first.dimensions), tuple(second.dimensions)
    common = [dim for dim in left if dim in right]
    is_moved = first.shape == second.shape and any(left.index(d) != right.index(d) for d in common)
    if is_moved or common != [dim for dim in right if dim in left]:
        raise DataError(
            f"{first.name!r} has the dimensions {left} and {second.name!r} has {right}, but arrays "
            "are paired by position. Reorder them with .transpose, or pass .values of each."
        )
    for dim in common:
        index, other = first.dimensions[dim], second.dimensions[dim]
        if not (index is None or other is None or index.equals(other)):
            raise DataError(
                f"{first.name!r} and {second.name!r} have different coordinates along the "
                f"dimension {dim!r}. Match them with xarray.align, or pass .values of each."
            )


def read_auxiliary_column(role: str, argument: PyTree, data: PyTree) -> Column:
    """Return the column for `role`, from an `argument` that is an array or a name in `data`."""
    name = role
    if np.isscalar(argument):
        table = data if isinstance(data, Mapping) else get_table_columns(data) or {}
        if argument not in table:
            known = f" The data has {format_list(list(table), 20)}." if table else ""
            raise OptionError(
                f"`{role}` takes an array or the name of a column, and there is no column "
                f"{argument!r}.{known}"
            )
        name, argument = str(argument), table[argument]
    item = argument.value if isinstance(argument, Shared) else argument
    if role in CLUSTER_ROLES:
        column = _encode_ids(name, item)
    elif isinstance(leaf := decode_leaf(name, list(item) if type(item) is tuple else item), Column):
        column = replace(leaf, dtype=FLOAT)
    else:
        cause = f" {leaf.message}" if leaf is not None else ""
        raise DataError(f"`{role}` must hold numbers, and {name!r} does not.{cause}")
    if column.levels is not None:
        raise DataError(f"`{role}` must hold numbers, and {name!r} is categorical.")
    return replace(column, role=role, is_shared=isinstance(argument, Shared))


def _encode_ids(name: str, item: PyTree) -> Column:
    """Return ids of any type as a column of integer codes, with -1 for a missing id."""
    import pandas as pd

    if (series := as_series(item)) is not None:
        labels = series.index if series is item else None
        return Column(name, pd.factorize(series)[0], INTEGER, labels=labels)
    # As objects, so that NaN in a list of text does not become the text "nan".
    array = np.asarray(item, object) if isinstance(item, list | tuple) else load_native_array(item)
    codes = pd.factorize(np.asarray(array).ravel())[0].reshape(array.shape)
    return Column(name, np.where(np.ma.getmask(array), -1, codes), INTEGER)


def load_native_array(item: object) -> np.ndarray:
    """Return `item` in memory and in native byte order, as pandas needs it."""
    array = compute_array(item)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def broadcast_to_terms[Array: (np.ndarray, jax.Array)](
    array: Array, shapes: list[tuple[int, ...]], role: str, xp: ModuleType
) -> list[Array]:
    """Return `array`, which has a value for each row or for each term, in each of the `shapes`."""
    if not shapes:
        raise ModelError(
            f"`{role}` refers to terms, but the log-likelihood returns only a total. Return one "
            "term for each observation."
        )
    if array.ndim and all(shape[: array.ndim] == array.shape for shape in shapes):
        expanded = (array.reshape(array.shape + (1,) * (len(s) - array.ndim)) for s in shapes)
        return list(map(xp.broadcast_to, expanded, shapes))
    if array.size != sum(map(math.prod, shapes)) or array.size not in array.shape:
        raise DataError(
            f"`{role}` has shape {array.shape}, but the log-likelihood returns terms of shape "
            f"{format_list(shapes)}. Give one value for each term."
        )
    return split_flat(array.ravel(), shapes)
