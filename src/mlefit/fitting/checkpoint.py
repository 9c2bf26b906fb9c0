"""Finished tasks on disk. The format is described in docs/files.md."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ..errors import CorruptFileError, OptionError
from ..options import Fallbacks, RefitRequired
from . import archive
from .problem import FitProblem
from .run_fingerprint import ADDED_IN_FORMAT_2, fingerprint_run, infer_differences
from .state import FitState

FORMAT = 3
_SUFFIX = ".mlefit.npz"


class Checkpoint:
    """A directory of finished tasks. Each file identifies its run, and depends on no other."""

    def __init__(self, directory: str | os.PathLike) -> None:
        self._directory = Path(directory)
        self._fingerprint: dict[str, str] = {}

    def read_finished(self, problem: FitProblem) -> Iterator[tuple[np.ndarray, FitState]]:
        """Yield the indices and results of each file. Raise if one is of another run.

        A file that is damaged, or that predates a failed check, is skipped. Raises `RefitRequired`
        if the run needed a fallback that this attempt lacks.
        """
        self._directory.mkdir(parents=True, exist_ok=True)
        # That of the first attempt, since a fallback may change the batches.
        self._fingerprint = self._fingerprint or fingerprint_run(problem)
        for path in sorted(self._directory.glob(f"*{_SUFFIX}")):
            with contextlib.suppress(CorruptFileError):
                if finished := self._read_file(path, problem):
                    yield finished

    def _read_file(self, path: Path, problem: FitProblem) -> tuple[np.ndarray, FitState] | None:
        header, arrays = archive.read(path, FORMAT)
        with archive.report_as_damaged(path):
            is_format_1, stored = header["format"] == 1, dict(header["identity"])
            fallbacks = Fallbacks().merge(Fallbacks(**header.get("fallbacks", {})))
        options, expected = problem.options, self._fingerprint
        if is_format_1:
            stored = {name: expected[name] for name in ADDED_IN_FORMAT_2} | stored
        self._raise_for_differences([key for key in expected if stored.get(key) != expected[key]])
        if options.fallbacks.merge(fallbacks) != options.fallbacks:
            raise RefitRequired(fallbacks)
        with archive.report_as_damaged(path):
            indices = arrays.pop("positions")
            template = FitState.allocate(0, problem.layout, options)
            state = template.import_arrays(arrays, header["notes"], len(indices))
            if not (indices.min() >= 0 and indices.max() < problem.dataset_count):
                raise ValueError("An index is outside the batch.")
        if is_format_1:
            self._raise_for_differences(infer_differences(problem, indices, state))
        return (indices, state) if fallbacks == options.fallbacks else None

    def _raise_for_differences(self, names: list[str]) -> None:
        if names:
            raise OptionError(
                f"The checkpoint in {self._directory} is of a run with different "
                f"{' and '.join(names)}. Choose another directory, or delete it to start again."
            )

    def save(self, indices: np.ndarray, state: FitState) -> None:
        arrays, notes = state.export_arrays()
        header = {"format": FORMAT, "identity": self._fingerprint, "notes": notes}
        header["fallbacks"] = {k: v for k, v in asdict(state.options.fallbacks).items() if v}
        path = self._directory / f"{indices[0]:012}-{len(indices)}{_SUFFIX}"
        try:
            archive.write(path, header, arrays | {"positions": indices})
        except OSError as error:
            error.add_note(
                f"The checkpoint in {self._directory} could not be written. What it already holds "
                "is safe: free some space, and repeat the call to resume."
            )
            raise
