"""The values of a program as linear combinations of others, and edits of its operations.

Equal subexpressions are identified, and values combine by NumPy's rule for broadcasting.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .program import Op, Value, inline_jaxpr

# The coefficient of each value, and at None the constant term. No coefficient is 0.
type LinearForm = dict[Value | None, float]
# A longer sum is left as one value, so that an unrolled loop takes linear time.
MAX_TERM_COUNT = 32


def combine_terms[Key](terms: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    """Add the coefficients of equal keys, and omit those that cancel."""
    totals: dict[Key, float] = {}
    for key, coefficient in terms:
        totals[key] = totals.get(key, 0.0) + coefficient
    return {key: total for key, total in totals.items() if total}


def add_forms(a: LinearForm, b: LinearForm, scale: float = 1.0) -> LinearForm:
    """Return `a + scale * b`."""
    return combine_terms([*a.items(), *((key, scale * c) for key, c in b.items())])


def is_varying(values: Iterable[Value | None]) -> bool:
    return any(value and value.is_varying for value in values)


def is_identity(op: Op) -> bool:
    """Return whether `op` copies its operand, or broadcasts it as NumPy would."""
    if op.name == "broadcast_in_dim":
        axes, rank = tuple(op.params["broadcast_dimensions"]), len(op.outputs[0].shape)
        return axes == tuple(range(rank - len(axes), rank))
    is_copy = op.name in ("convert_element_type", "copy")
    return is_copy and op.inputs[0].dtype == op.outputs[0].dtype


class ProgramEditor:
    """Builds the list `ops` in order, and knows the linear form of every result so far."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._forms: dict[Value, LinearForm] = {}
        self._originals: dict[Value, Value] = {}  # the first value that equals each
        self._results: dict[Hashable, list[Value]] = {}  # by the operation and its operands

    def get_original(self, value: Value) -> Value:
        """Return the first value that equals `value` after broadcasting."""
        return self._originals.get(value, value)

    def get_form(self, value: Value) -> LinearForm:
        if (number := self._get_literal(value := self.get_original(value))) is not None:
            return combine_terms([(None, number)])
        return self._forms.get(value, {value: 1.0})

    def get_constant(self, value: Value) -> float | None:
        return form.get(None, 0.0) if (form := self.get_form(value)).keys() <= {None} else None

    def get_scales(self, op: Op) -> tuple[float, ...] | None:
        """Return the coefficient of each operand if `op` is linear, or else None."""
        if len(op.outputs) != 1 or op.outputs[0].dtype != np.float64:
            return None
        match op.name, [*map(self.get_constant, op.inputs)]:
            case "add" | "sub" | "neg", _:
                return {"add": (1.0, 1.0), "sub": (1.0, -1.0), "neg": (-1.0,)}[op.name]
            case "mul", [float(factor), _] if factor:
                return 0.0, factor
            case "mul" | "div", [_, float(factor)] if factor:
                return factor if op.name == "mul" else 1 / factor, 0.0
            case "convert_element_type", [float()]:
                return (1.0,)
        return None

    def append_op(self, op: Op) -> None:
        self.ops.append(op)
        if is_identity(op):
            self._originals[op.outputs[0]] = self.get_original(op.inputs[0])
            return
        if not op.has_effects:
            operands = tuple((self._get_key(value), value.shape) for value in op.inputs)
            with suppress(TypeError):  # from a parameter that has no hash
                key = op.primitive, tuple(op.params.items()), operands
                self._originals.update(zip(op.outputs, self._results.setdefault(key, op.outputs)))
        if scales := self.get_scales(op):
            form: LinearForm = {}
            for value, scale in zip(op.inputs, scales):
                form = add_forms(form, self.get_form(value), scale)
            if len(form) <= MAX_TERM_COUNT:
                self._forms[op.outputs[0]] = form

    def apply_function(self, function: Callable[..., Array], *inputs: Value) -> Value:
        """Append the operations of `function(*inputs)`, and return its result."""
        ops: list[Op] = []
        (result,) = inline_jaxpr(jax.make_jaxpr(function)(*(x.spec for x in inputs)), inputs, ops)
        for op in ops:
            self.append_op(op)
        return result

    def build_polynomial(self, terms: Iterable[tuple[tuple[Value, ...], float]]) -> Value:
        """Return the sum of `terms`, each of which is its factors and a coefficient."""
        terms = list(terms)
        inputs = list(dict.fromkeys(value for factors, _ in terms for value in factors))

        def add_products(*arrays: Array) -> Array:
            known, total = dict(zip(inputs, arrays)), None
            for factors, coefficient in terms:
                parts = [known[value] for value in factors]
                if coefficient != 1 or not parts:
                    parts.insert(0, jnp.asarray(coefficient, float))
                product = functools.reduce(jnp.multiply, parts)
                total = product if total is None else total + product
            return jnp.asarray(0.0 if total is None else total, float)

        return self.apply_function(add_products, *inputs)

    def build_form(self, form: LinearForm) -> Value:
        return self.build_polynomial(((value,) if value else (), c) for value, c in form.items())

    def replace_op(self, op: Op, result: Value) -> None:
        """Define the output of `op` as `result`, in place of appending `op`."""
        (output,) = op.outputs
        self.apply_function(lambda x: jnp.broadcast_to(x, output.shape).copy(), result)
        output.op, self.ops[-1].outputs = self.ops[-1], [output]
        self._originals[output] = self.get_original(result)

    def _get_literal(self, value: Value) -> float | None:
        is_number = value.literal is not None and value.dtype.kind in "iuf"
        number = float(np.asarray(value.literal)) if is_number else math.nan
        return number if math.isfinite(number) else None

    def _get_key(self, value: Value) -> Hashable:
        value = self.get_original(value)
        is_literal = isinstance(value.literal, np.ndarray)
        return (value.dtype, np.asarray(value.literal).tobytes()) if is_literal else value
