"""Recover the function that was fitted, after a variable that it closes over has changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array

from ..errors import DataError
from ..tracing.fingerprint import digest_array
from ..tracing.traced_model import RecordedLoglik, TracedModel

CHANGED_INPUTS = (
    "The data, or something else that the log-likelihood reads, is not what was fitted. Restore "
    "it, or fit again."
)


def recover_loglik(
    loglik: Callable | RecordedLoglik, models: list[TracedModel]
) -> Callable | RecordedLoglik:
    """Return `loglik` if it still traces as it did for `models`, and otherwise their traces."""
    if not models or _describe_trace(replace(models[0])) == _describe_trace(models[0]):
        return loglik
    if models[0].penalty or models[0].constraints:
        raise DataError(CHANGED_INPUTS)
    return _Recording(models)


def _describe_trace(model: TracedModel) -> tuple | None:
    if not model.is_traceable:
        return None
    # As text, since the key of a function with a callback equals no other.
    return repr(model.program.key), *map(digest_array, model.constants)


@dataclass(frozen=True, eq=False)
class _Recording(RecordedLoglik):
    models: list[TracedModel]

    def replay(self, model: TracedModel, variables: list, values: Array, columns: list) -> list:
        data = [column for column, spec in zip(columns, model.specs) if not spec.role]
        for original in self.models:
            types = [(spec.shape, spec.dtype) for spec in original.specs if not spec.role]
            if original.layout is model.layout and types == [(a.shape, a.dtype) for a in data]:
                unit_weights = [jnp.ones(spec.shape) for spec in original.specs if spec.role]
                inputs: list = [*original.constants, values, *data, *unit_weights, None]
                point = jnp.concatenate([variable.ravel() for variable in variables])
                return original.reference.compute_outputs(point, inputs)
        raise DataError(CHANGED_INPUTS)
