"""Find the terms and the coordinates that make a value, or its derivative, infinite or NaN."""

from collections.abc import Iterator
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import indexing
from .derivative_guards import guard_program
from .primitives import ELEMENTWISE, SHAPE_OPERATIONS
from .program import Environment, Program, Value

type _Element = tuple[Value, tuple]
# Relative to 1 + |x|, for the test of whether an element depends on a coordinate.
_PERTURBATION = 1e-4
_MAX_PERTURBED_COUNT = 500  # each of which takes an evaluation


def find_value_culprits(
    program: Program, arguments: list, arrays: Environment, output: Value
) -> np.ndarray:
    """Return a mask of the coordinates that cause the first nonfinite element of `output`."""
    x, elements = np.asarray(arguments[0]), list(_find_causes(arrays, output))
    if not elements or len(x) > _MAX_PERTURBED_COUNT or program.has_callbacks:
        return np.zeros(len(x), bool)

    def compute_elements(x: Array) -> Array:
        arrays = program.evaluate([x, *arguments[1:]])
        return jnp.concatenate([arrays[value][index].ravel() for value, index in elements])

    steps = np.vstack([0 * x, np.diag(_PERTURBATION * (1 + np.abs(x)))])
    unperturbed, *perturbed = np.asarray(lax.map(compute_elements, x + steps))
    return (np.array(perturbed) != unperturbed)[:, np.isfinite(unperturbed)].any(axis=1)


def _find_causes(arrays: Environment, value: Value) -> Iterator[_Element]:
    """Yield the finite operands, or those of the condition, from which the failure arises."""
    index = tuple(np.argwhere(~np.isfinite(np.asarray(arrays[value])))[0].tolist())
    condition: list[_Element] = []
    while value.is_varying and value.op:
        operands = _list_operands(value, index)
        if value.op.name == "select_n":
            selector, *cases = operands
            condition, (value, index) = [selector], cases[int(arrays[selector[0]][selector[1]])]
            continue
        for source, position in (x for x in operands if _is_float(x[0])):
            if len(offsets := np.argwhere(~np.isfinite(np.asarray(arrays[source])[position]))):
                value, index = source, (*position, *offsets[0].tolist())
                break
        else:
            yield from _list_float_sources(operands)
            return
    yield from _list_float_sources(condition)


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _list_operands(value: Value, index: tuple) -> list[_Element]:
    """Return the elements that `value[index]` reads. An empty index stands for a whole array."""
    assert value.op
    if len(index) == len(value.shape) and value.op.name in ELEMENTWISE:
        return [(x, indexing.broadcast_index(index, x)) for x in value.op.inputs]
    if len(index) == len(value.shape) and value.op.name in SHAPE_OPERATIONS:
        with suppress(indexing.UnsupportedOperationError):
            return [indexing.find_source_element(value.op, value, index)]
    return [(x, ()) for x in value.op.inputs]


def _list_float_sources(elements: list[_Element]) -> Iterator[_Element]:
    """Yield the varying floats among `elements`, and those that the others are computed from."""
    for value, index in elements:
        if value.is_varying and _is_float(value):
            yield value, index
        elif value.is_varying and value.op:
            yield from _list_float_sources(_list_operands(value, index))


def find_nonfinite_derivatives(
    program: Program, arguments: list
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return masks of the terms of each output, and of the coordinates, with such a derivative."""
    guarded, x = program.analyse(guard_program), jnp.asarray(arguments[0])

    def compute_terms(x: Array) -> list[Array]:
        arrays = guarded.evaluate([x, *arguments[1:]])
        return [arrays[output].astype(float) for output in guarded.outputs]

    def differentiate(x: Array) -> list[Array]:
        return jax.jvp(compute_terms, [x], [jnp.ones_like(x)])[1]

    def find_masks(x: Array) -> tuple[list[Array], Array]:
        # Only reverse mode keeps an infinite derivative in one coordinate out of the others.
        compute_gradient = jax.grad(lambda x: sum(map(jnp.sum, compute_terms(x))))
        gradient, product = jax.jvp(compute_gradient, [x], [jnp.ones_like(x)])
        first, second = jax.jvp(differentiate, [x], [jnp.ones_like(x)])
        is_culprit = ~jnp.isfinite(jnp.where(jnp.isfinite(gradient).all(), product, gradient))
        return [~jnp.isfinite(a + b) for a, b in zip(first, second)], is_culprit

    return jax.device_get(jax.jit(find_masks)(x))
