"""Explain an index that is out of range, or recover from an integer overflow."""

import jax
import numpy as np

from ..backends.chunk import Chunk, DatasetInputs
from ..backends.protocol import Backend
from ..data.columns import FLOAT, INTEGER
from ..errors import ModelError, format_list
from ..options import Fallbacks, RefitRequired
from ..tracing.runtime_checks import CheckKind, CheckSite, RuntimeChecks
from ..tracing.traced_model import TracedModel


def explain_violations(
    backend: Backend, chunk: Chunk, is_invalid: np.ndarray, x: np.ndarray, modes: np.ndarray
) -> list[str]:
    """Return `explain_violation` of each invalid dataset, at its row of `x` and of `modes`."""
    model = backend.model
    return [
        explain_violation(
            chunk.get_dataset(model, backend.shared, k), model.split_variables(x[k], modes[k])
        )
        for k in np.flatnonzero(is_invalid).tolist()
    ]


def explain_violation(dataset: DatasetInputs, variables: list, first_row: int = 0) -> str:
    """Return the message for a dataset that failed a runtime check at `variables`.

    Raises `RefitRequired` if floats avoid the overflow, or if only its padding is at fault.
    Raises `ModelError` if the function is at fault, whatever the dataset.
    """
    padding = dataset.model.padding
    # Padding repeats the last row, and so adds no index unless one counts or accumulates rows.
    dataset = dataset.remove_padding() if padding and not padding.is_additive else dataset
    model, checks = dataset.model, dataset.model.program.analyse(RuntimeChecks)
    find = model.program.compiled.get_or_create("violation", lambda: jax.jit(checks.find_violation))
    site_number, value, row = map(float, find([*variables, *dataset.program_inputs]))
    if site_number < 0:
        raise RefitRequired(Fallbacks(unpadded=True))
    site = checks.sites[int(site_number)]
    columns = model.list_source_columns(site.value)
    names = format_list([repr(model.specs[k].name) for k in columns])
    location = f" in row {first_row + int(row)}" if row >= 0 else ""
    if site.kind is CheckKind.OVERFLOW:
        _request_floats(model, columns)
        message = (
            f"Integer arithmetic{f' on {names}' if names else ''} reaches {value:.3g}{location}, "
            f"which overflows {site.value.dtype}. Convert to float first, with .astype(float)."
        )
    else:
        origin = f", from {names}{location}," if names else ""
        message = _format_index_error(site, int(value), origin)
    is_ragged = any(spec.is_ragged for spec in model.specs)
    if not (site.value.is_varying or is_ragged or set(columns) & set(model.dataset_columns)):
        raise ModelError(message)  # every dataset would fail alike
    return message


def _request_floats(model: TracedModel, columns: list[int]) -> None:
    integers = [k for k in columns if model.specs[k].dtype == INTEGER]
    integers = [k for k in integers if model.with_dtype([k], FLOAT).is_traceable]
    names = tuple(model.specs[k].name for k in integers)
    if not set(names) <= set(model.fallbacks.float_columns):
        raise RefitRequired(Fallbacks(float_columns=names))


def _format_index_error(site: CheckSite, index: int, origin: str) -> str:
    # JAX has already added the size to a negative index.
    return (
        f"Index {index - site.size if index < 0 else index}{origin} is out of range for an array "
        f"of {site.size} element{'s' * (site.size != 1)}. Indices count from 0: recode them, or "
        'make the array longer. If it is meant, use .at[index].get(mode="clip") or mode="fill".'
    )
