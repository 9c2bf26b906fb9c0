"""Choose the row counts that datasets of different lengths are padded to."""

from collections.abc import Iterator

import numpy as np

# A bucket must save this many rows of padding to repay its compilation.
_ROWS_PER_COMPILATION, _MAX_BUCKET_COUNT = 6e5, 10


def choose_padded_lengths(lengths: np.ndarray) -> np.ndarray:
    """Return the row count that each of `lengths` is padded to.

    The candidates are 8, 16, 24, 32, 40, 48, 56, 64, 80, ... The one that saves the least padding
    is removed until each that remains repays its compilation.
    """
    if not len(lengths):
        return lengths
    powers = 8 << np.arange(max(int(lengths.max() - 1).bit_length() - 2, 1))
    candidates = np.unique(np.outer(powers, [4, 5, 6, 7]) // 32 * 8)
    frequencies = np.bincount(lengths)
    all_lengths = np.arange(len(frequencies))
    counts = np.bincount(np.searchsorted(candidates, all_lengths), frequencies)
    sizes, counts = candidates[np.flatnonzero(counts)], counts[counts > 0]
    while len(sizes) > 1:
        savings = counts[:-1] * np.diff(sizes)
        k = int(savings.argmin())
        if savings[k] > _ROWS_PER_COMPILATION and len(sizes) <= _MAX_BUCKET_COUNT:
            break
        counts[k + 1] += counts[k]
        sizes, counts = np.delete(sizes, k), np.delete(counts, k)
    return sizes[np.searchsorted(sizes, all_lengths)][lengths]


def split_into_buckets(
    lengths: np.ndarray, is_padded: np.ndarray
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the indices of each bucket's datasets, sorted by length, and its row count.

    A dataset that is not `is_padded` keeps its length, and an empty one is in no bucket.
    """
    row_counts = lengths.copy()
    row_counts[is_padded] = choose_padded_lengths(lengths[is_padded])
    order = np.argsort(lengths.astype(np.min_scalar_type(lengths.max())), kind="stable")
    buckets = (2 * row_counts + is_padded)[order]
    for indices in np.split(order, np.flatnonzero(np.diff(buckets)) + 1):
        if row_count := int(row_counts[indices[0]]):
            yield indices, row_count
