"""Find the groups of a long table, for `by=`."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import DataError, format_list

if TYPE_CHECKING:
    import pandas as pd

type KeyArray = np.ndarray | pd.api.extensions.ExtensionArray

# The rows that one thread handles at a time.
_PACK_BLOCK_SIZE, _COMPARE_BLOCK_SIZE, _MAX_SORT_SIZE = 1 << 18, 1 << 20, 1 << 22


class Groups(NamedTuple):
    keys: pd.Index  # sorted
    first_rows: np.ndarray
    lengths: np.ndarray
    order: np.ndarray | None  # of the rows, unless those of each group are already contiguous


def _factorize_key(values: KeyArray) -> tuple[np.ndarray, KeyArray]:
    """Return the rank of each of `values` among the sorted distinct values, and those values."""
    import pandas as pd

    is_integer = isinstance(values, np.ndarray) and values.dtype.kind == "i"
    if not (is_integer and 0 <= values.min() <= values.max() < 4 * len(values)):
        return pd.factorize(values, sort=True)
    is_present = np.zeros(int(values.max()) + 1, bool)  # Dense integers need no hashing.
    is_present[values] = True
    ranks = values if is_present.all() else (np.cumsum(is_present) - 1).take(values)
    return ranks, np.flatnonzero(is_present)


def _find_run_starts(arrays: list[KeyArray]) -> np.ndarray | None:
    """Return the rows at which any of `arrays` changes, or None if most rows of a block do."""

    def find_changes(start: int) -> np.ndarray | None:
        blocks = (array[start : start + _COMPARE_BLOCK_SIZE + 1] for array in arrays)
        is_changed = reduce(np.logical_or, (np.asarray(v[1:] != v[:-1], bool) for v in blocks))
        is_sparse = 2 * np.count_nonzero(is_changed) < _COMPARE_BLOCK_SIZE
        return np.flatnonzero(is_changed) + (start + 1) if is_sparse else None

    with ThreadPoolExecutor() as pool:
        parts: list = list(pool.map(find_changes, range(0, len(arrays[0]), _COMPARE_BLOCK_SIZE)))
    return None if any(part is None for part in parts) else np.concatenate([[0], *parts])


def find_groups(columns: dict[Hashable, pd.Series]) -> Groups:
    """Group the rows by the key `columns`. A group keeps its row order, as a time series needs."""
    import pandas as pd

    for name, column in columns.items():
        is_integral = isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub"
        if not is_integral and column.hasnans:
            rows = format_list(np.flatnonzero(column.isna()).tolist(), 5)
            raise DataError(f"The key {name!r} is missing in rows {rows}. Fill or drop those rows.")
    arrays = [c.to_numpy() if isinstance(c.dtype, np.dtype) else c.array for c in columns.values()]
    # Only the first row of each run of equal keys is hashed. A sorted table has few runs.
    starts = _find_run_starts(arrays)
    factorized = (_factorize_key(array if starts is None else array[starts]) for array in arrays)
    codes, *levels = next(factorized)
    for ranks, distinct in factorized:
        codes, pairs = _factorize_key(codes.astype(np.int64) * len(distinct) + ranks)
        outer, inner = np.divmod(pairs, len(distinct))
        levels = [*(level[outer] for level in levels), distinct[inner]]
    parts = [pd.Index(level, name=name) for name, level in zip(columns, levels)]
    keys = parts[0] if len(parts) == 1 else pd.MultiIndex.from_arrays(parts)

    if starts is not None:
        run_lengths = np.diff(starts, append=len(arrays[0]))
        if len(starts) == len(keys):
            runs = np.argsort(codes)
            return Groups(keys, starts[runs], run_lengths[runs], None)
        codes = np.repeat(codes, run_lengths)
    order, offsets = _sort_rows(codes, len(keys))
    return Groups(keys, offsets[:-1], np.diff(offsets), order)


def _sort_rows(codes: np.ndarray, code_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices sorted by `codes`, and the offset of each code in them, on all cores.

    Sorting (code, row) as one integer is stable, and many times faster than a stable argsort.
    """
    pairs, row_bits = np.empty(len(codes), np.int64), len(codes).bit_length()

    def pack_block(start: int) -> None:
        block = pairs[start : start + _PACK_BLOCK_SIZE]
        np.left_shift(codes[start : start + len(block)], row_bits, out=block, dtype=np.int64)
        block |= np.arange(start, start + len(block))

    def split_at_median(part: np.ndarray) -> list[np.ndarray]:
        part.partition(len(part) // 2)
        return np.split(part, [len(part) // 2])

    with ThreadPoolExecutor() as pool:
        list(pool.map(pack_block, range(0, len(codes), _PACK_BLOCK_SIZE)))
        parts = [pairs]
        while len(parts[0]) > _MAX_SORT_SIZE:
            parts = list(itertools.chain(*pool.map(split_at_median, parts)))
        list(pool.map(np.ndarray.sort, parts))
    offsets = pairs.searchsorted(np.arange(code_count + 1) << row_bits)
    pairs &= (1 << row_bits) - 1
    return pairs, offsets
