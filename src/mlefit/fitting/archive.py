"""A file of arrays and a JSON header, written atomically and read without running code."""

import contextlib
import json
import math
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import CorruptFileError, MlefitError

_HEADER_READERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


@contextlib.contextmanager
def report_as_damaged(path: str | os.PathLike) -> Iterator[None]:
    """Convert any failure to decode the content of `path` to `CorruptFileError`."""
    try:
        yield
    except (MemoryError, ImportError, Warning):
        raise
    except Exception as error:
        message = f"{path} is truncated or damaged, or was not written by mlefit."
        raise CorruptFileError(message) from error


def write(path: Path, header: dict, arrays: dict[str, Any]) -> None:
    encoded_header = np.frombuffer(json.dumps(header).encode(), np.uint8)
    temporary_path = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with open(temporary_path, "wb") as stream:
            np.savez(stream, header=encoded_header, **arrays)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _check_sizes(archive: zipfile.ZipFile, file_size: int) -> None:
    """Check the size in each array's header, which NumPy allocates before reading the array."""
    members: list[zipfile.ZipInfo] = archive.infolist()
    if sum(member.file_size for member in members) > file_size:
        raise ValueError("The members are larger than the file, and mlefit compresses none.")
    for member in members:
        with archive.open(member) as stream:
            major_version, _ = np.lib.format.read_magic(stream)
            shape, _, dtype = _HEADER_READERS[major_version](stream)
            if math.prod(shape) * dtype.itemsize != member.file_size - stream.tell():
                raise ValueError(f"{member.filename} does not hold an array of shape {shape}.")


def read(path: Path, max_version: int) -> tuple[dict, dict[str, np.ndarray]]:
    with open(path, "rb") as stream, report_as_damaged(path):
        with np.lib.npyio.NpzFile(stream, allow_pickle=False) as stored:
            assert stored.zip
            _check_sizes(stored.zip, os.fstat(stream.fileno()).st_size)
            arrays = dict(stored)
        header = json.loads(arrays.pop("header").tobytes())
        version = int(header["format"])
    if version > max_version:
        raise MlefitError(f"{path} has format {version}, newer than {max_version}. Upgrade mlefit.")
    return header, arrays
