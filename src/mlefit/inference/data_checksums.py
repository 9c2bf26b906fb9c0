"""Check that fits used the same rows, as any comparison of their likelihoods requires."""

import itertools
from collections import defaultdict

import numpy as np

from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.state import FitState

_REMEDY = "Fit every model to the same rows, dropping any with missing values beforehand."
# By column name, and whether the column is a matrix, which may validly differ between models.
type Checksums = dict[tuple[str, bool], np.ndarray]


def check_same_rows(states: list[FitState]) -> np.ndarray:
    """Raise if single fits used different rows. For batches, warn, and return which ones did."""
    is_different = np.zeros(len(states[0]), bool)
    checksums = list(map(_compute_checksums, states))

    def report_difference(is_unequal: np.ndarray, message: str) -> None:
        states[0].raise_if(is_unequal & ~is_different, f"The fits are on different rows: {message}")
        is_different[is_unequal] = True

    for (a, left), (b, right) in itertools.combinations(zip(states, checksums), 2):
        is_unequal = (np.abs(a.nobs - b.nobs) > 1e-6) & ~np.isnan(a.loglik + b.loglik)
        k = (is_unequal & ~is_different).argmax()
        counts = f"{a.nobs[k]:,.0f} observations against {b.nobs[k]:,.0f}"
        report_difference(is_unequal, f"{counts}. {_REMEDY}")
        for key in left.keys() & right.keys():
            name, is_matrix = key
            pairs = itertools.product(left.values(), right.values())
            matches = [x == y for x, y in pairs] if is_matrix else [left[key] == right[key]]
            report_difference(
                ~np.any(matches, axis=0) & (left[key] != 0) & (right[key] != 0),
                f"their values of {name!r} differ. {_REMEDY} If it is a different covariate, give "
                "it a different name.",
            )
    return is_different


def _compute_checksums(state: FitState) -> Checksums:
    """Return a checksum for each dataset of each column of rows that is read, or 0 if unknown."""
    checksums: Checksums = defaultdict(lambda: np.zeros(len(state), np.uint64))
    if state.problem and state.options.hessian:
        for indices, chunk_checksums in state.map_chunks(_compute_chunk_checksums):
            for key, values in chunk_checksums.items():
                checksums[key][indices] = values | np.uint64(1)
    return checksums


def _compute_chunk_checksums(evaluated: EvaluatedChunk) -> Checksums:
    batch, model, specs = evaluated.batch, evaluated.model, evaluated.model.specs
    arrays = batch.datasets.take(model.dataset_columns, batch.source_indices, batch.row_count)
    columns = dict(zip(model.shared_columns, (a[None] for a in batch.read_shared_columns())))
    columns |= zip(model.dataset_columns, arrays)
    entries = [(specs[k].name, a, a.ndim > 2, specs[k].is_ragged) for k, a in columns.items()]
    if not entries:
        names = (f"closed-over array {k}" for k in itertools.count())
        ignored = model.constraint_model.closed_over if model.constraints else []
        arrays = [a for a in model.closed_over if not any(np.array_equal(a, b) for b in ignored)]
        entries = [(name, a[None], True, False) for name, a in zip(names, arrays)]
    min_row_count, checksums = min((shape[0] for shape in model.term_shapes), default=1), {}
    for name, array, is_matrix, is_padded in entries:
        if array.ndim > 1 and array.shape[1] >= min_row_count and array.dtype.kind in "fiub":
            # A sum of bit patterns does not depend on the order of the rows.
            rows = np.asarray(array, float).reshape(*array.shape[:2], -1)
            bits: np.ndarray = rows.view(np.uint64).sum(axis=2)
            if is_padded:
                bits *= np.arange(array.shape[1]) < batch.lengths[:, None]
            checksums[name, is_matrix] = (bits ^ (bits >> np.uint64(31))).sum(axis=1)
    return checksums
