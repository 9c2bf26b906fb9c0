"""The exceptions and the warning that mlefit raises, and helpers that format their messages."""

import contextlib
import functools
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from .memory import get_memory_limit

_LIBRARY_PATHS = (os.path.dirname(__file__) + os.sep, contextlib.__file__, functools.__file__)


class MlefitError(ValueError):
    """The base class of the errors that mlefit raises for its input."""


class OptionError(MlefitError):
    """An argument has an invalid value, or conflicts with another."""


class DataError(MlefitError):
    """The data is invalid or ambiguous, or has changed since it was fitted."""


class ParameterError(MlefitError):
    """A starting value or a constraint is invalid."""


class ModelError(MlefitError):
    """The user's function cannot be traced or differentiated, or is not a log-likelihood."""


class BackendError(MlefitError):
    """The backend that was named cannot run the model."""


class InferenceError(MlefitError):
    """A covariance, interval or test is not defined for this fit."""


class CorruptFileError(MlefitError):
    """A file is truncated or damaged, or was not written by mlefit."""


class FitWarning(UserWarning):
    """A fit is not a regular maximum, or rests on something that the user should know."""


def warn(*messages: str | None) -> None:
    """Issue one `FitWarning` with all non-empty `messages`, attributed to the user's line."""
    if text := "\n".join(dict.fromkeys(filter(None, messages))):
        paths = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
        levels = (k for k, path in enumerate(paths, 1) if not path.startswith(_LIBRARY_PATHS))
        warnings.warn(text, FitWarning, stacklevel=next(levels, 1))


def format_list(items: Sequence[object], max_count: int = 8) -> str:
    """Join the first `max_count` of `items` with commas, and count the rest."""
    texts = map(str, items[:max_count])
    joined = ", ".join(text if text == text.strip() else repr(text) for text in texts)
    return joined if len(items) <= max_count else f"{joined} and {len(items) - max_count:,} more"


def format_rows(rows: Sequence[int]) -> str:
    """Return text such as "row 3" or "rows 3, 5"."""
    return f"row{'s' * (len(rows) > 1)} {format_list(rows, 5)}"


def check_memory(byte_count: float, subject: str, remedy: str) -> None:
    """Raise MemoryError if `subject` needs more bytes than this process may use."""
    if byte_count > (limit := get_memory_limit()):
        raise MemoryError(
            f"{subject} would need {byte_count / 1e9:,.1f} GB, and this process may use "
            f"{limit / 1e9:,.1f} GB. {remedy}"
        )
