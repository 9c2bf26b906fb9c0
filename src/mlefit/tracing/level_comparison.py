"""Compare a categorical column with one of its levels, where JAX would return a constant False."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..errors import ModelError, format_list
from .jax_compat import Tracer, intercept_method


class Categorical(NamedTuple):
    name: str
    codes: jax.Array
    levels: list


@contextlib.contextmanager
def compare_with_levels(columns: Sequence[Categorical]) -> Iterator[None]:
    """While the user's function is traced, make `codes == level` compare with the level's code."""

    def compare(operator: Callable, tracer: jax.Array, other: object) -> object:
        if (result := operator(tracer, other)) is not NotImplemented or other is None:
            return result
        if column := next((column for column in columns if column.codes is tracer), None):
            if other not in column.levels:
                raise ModelError(
                    f"{column.name!r} is compared with {other!r}, but its levels are "
                    f"{format_list(list(map(repr, column.levels)), 20)}."
                )
            # One-hot, which `describe_usage` distinguishes from a comparison with a number.
            codes = jnp.arange(len(column.levels))
            return operator(tracer[..., None], codes)[..., column.levels.index(other)]
        if column := next((column for column in columns if other in column.levels), None):
            # A `jit` would keep the code in its cache, for data with other levels too.
            raise ModelError(
                f"An array is compared with the level {other!r}, which works only on the column "
                f"{column.name!r} itself, outside jit, vmap and loops. Compare the column there, "
                f"or compare with the level's code, {column.levels.index(other)}."
            )
        if isinstance(other, str):
            raise ModelError(f"An array is compared with {other!r}, which is no column's level.")
        return result

    with intercept_method(Tracer, "__eq__", compare), intercept_method(Tracer, "__ne__", compare):
        yield
