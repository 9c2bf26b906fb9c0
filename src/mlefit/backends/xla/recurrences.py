"""The outputs of recurrences along the rows, with their first and second derivatives."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from ...tracing import indexing
from ...tracing.jax_compat import get_body
from ...tracing.primitives import ELEMENTWISE
from ...tracing.program import (
    Environment,
    Op,
    Program,
    Value,
    count_scan_operands,
    inline_jaxpr,
    widen_array,
)

# An array under (), and each nonzero derivative under its sorted coordinates.
Jet = dict[tuple[int, ...], Array]
# Arrays by their position among the inputs of a scan's body.
_Operands = dict[int, Array]
# In elements that a step computes, times pairs of parameters. More is slow to compile.
_MAX_SCALAR_STEP_SIZE = 400


def compute_jets(
    program: Program, arrays: Environment, x: Array, outputs: Collection[Value]
) -> dict[Value, Jet]:
    """Return the jets of `outputs` at the coordinates `x`, given the data-only `arrays`."""
    ops = dict.fromkeys(value.op for value in outputs)
    bodies = [_ScanBody(op, len(x)) for op in ops if op and op.name == "scan"]
    scans = {body.scan: body for body in bodies if body.is_small}
    targets = [value for value in outputs if value.op not in scans]
    targets += [value for scan in scans for value in scan.inputs if value.is_varying]
    compute_targets = partial(program.evaluate_targets, arrays, targets=targets)
    jets = dict(zip(targets, _differentiate_twice(compute_targets, x)))
    for scan, body in scans.items():
        jets |= {value: {(): arrays[value]} for value in scan.inputs if not value.is_varying}
        inputs = [_drop_zeros(jets[value], value) for value in scan.inputs]
        jets.update(zip(scan.outputs, body.run_scan(inputs)))
    return jets


def get_derivative(jet: Jet, coordinates: tuple[int, ...]) -> Array:
    return jet[coordinates] if coordinates in jet else jnp.zeros_like(jet[()])


def _list_jet_keys(size: int, orders: Sequence[int] = (0, 1, 2)) -> list[tuple[int, ...]]:
    return [key for k in orders for key in itertools.combinations_with_replacement(range(size), k)]


def _drop_zeros(jet: Jet, value: Value) -> Jet:
    """Drop the derivatives of a scalar in coordinates that it does not read, to speed every row."""
    if value.shape:
        return jet
    pending: list[tuple[Value, indexing.Index]] = [(value, ())]
    visited, coordinates = set(), set[object]()
    while pending:
        source, index = element = pending.pop()
        if element in visited or not source.is_varying:
            continue
        visited.add(element)
        if not (op := source.op):
            coordinates.update(index)
        elif op.name in ELEMENTWISE or not any(operand.shape for operand in op.inputs):
            pending += [
                (operand, indexing.broadcast_index(index, operand)) for operand in op.inputs
            ]
        else:
            try:
                pending.append(indexing.find_source_element(op, source, index))
            except indexing.UnsupportedOperationError:
                return jet
    return {key: derivative for key, derivative in jet.items() if coordinates.issuperset(key)}


def _differentiate_twice(function: Callable[[Array], list[Array]], x: Array) -> list[Jet]:
    def differentiate(x: Array) -> tuple:
        first, values = jax.jacfwd(lambda x: (function(x),) * 2, has_aux=True)(x)
        return first, (values, first)

    second, (values, first) = jax.jacfwd(differentiate, has_aux=True)(x)
    return [
        {key: orders[len(key)][(..., *key)] for key in _list_jet_keys(len(x))}
        for orders in zip(values, first, second)
    ]


class _ScanBody:
    """The body of `scan`, run with each derivative in `size` coordinates in a separate register.

    JAX would carry a small matrix, which XLA loops over and copies at every row.
    """

    def __init__(self, scan: Op, size: int) -> None:
        self.scan, self._size, jaxpr = scan, size, get_body(scan.params)
        constant_count, carry_count = count_scan_operands(scan)
        self._carry = slice(constant_count, constant_count + carry_count)
        self._inputs = [
            replace(value, shape=aval.shape, op=None, constant=None)
            for value, aval in zip(scan.inputs, jaxpr.in_avals)
        ]
        # A carry that never varies must have no tangent: 0 times an infinite derivative is NaN.
        while True:
            self._ops: list[Op] = []
            self._outputs = inline_jaxpr(jaxpr, self._inputs, self._ops)
            carries = zip(self._inputs[self._carry], self._outputs)
            reached = [old for old, new in carries if new.is_varying and not old.is_varying]
            if not reached:
                break
            for value in reached:
                value.is_varying = True

    @property
    def is_small(self) -> bool:
        work = sum(math.prod(v.shape) for op in self._ops if op.is_varying for v in op.outputs)
        is_float64 = all(v.dtype == float for v in self._inputs + self._outputs if v.is_varying)
        return is_float64 and work * len(_list_jet_keys(self._size, [2])) < _MAX_SCALAR_STEP_SIZE

    def _differentiate(
        self, arrays: list[Array], in_j: _Operands, in_k: _Operands, in_both: _Operands
    ) -> tuple[list[Array], list[Array], list[Array]]:
        """Return the varying outputs' derivatives in j and in (j, k), and all the outputs."""

        def evaluate(outer: _Operands, inner: _Operands) -> tuple[list[Array], list[Array]]:
            inputs = (inner.get(m, outer.get(m, array)) for m, array in enumerate(arrays))
            environment = Environment(zip(self._inputs, inputs)).run(self._ops)
            outputs = [widen_array(environment[value]) for value in self._outputs]
            return [array for array, v in zip(outputs, self._outputs) if v.is_varying], outputs

        def differentiate_in_j(outer: _Operands, tangents: _Operands) -> tuple:
            inner = {m: outer.get(m, arrays[m]) for m in in_j}
            return jax.jvp(partial(evaluate, outer), [inner], [in_j | tangents], has_aux=True)[1:]

        primals = {m: arrays[m] for m in in_k}, {m: in_j[m] for m in in_both}
        return jax.jvp(differentiate_in_j, primals, (in_k, in_both), has_aux=True)

    def run_scan(self, inputs: list[Jet]) -> list[Jet]:
        """Return the jets of the scan's outputs, from those of its `inputs`."""
        differentiate, all_keys = jax.jit(self._differentiate), _list_jet_keys(self._size)
        carry_keys = [all_keys if value.is_varying else [()] for value in self._inputs[self._carry]]

        def fill_carry(jets: list[Jet]) -> list[Jet]:
            pairs = zip(jets, carry_keys)
            return [{k: widen_array(get_derivative(jet, k)) for k in keys} for jet, keys in pairs]

        def advance(carry: list[Jet], row: list[Jet]) -> tuple[list[Jet], list[Jet]]:
            jets = inputs[: self._carry.start] + carry + row
            results: list[Jet] = [{} for _ in self._outputs]
            varying = [jet for jet, value in zip(results, self._outputs) if value.is_varying]
            for j, k in _list_jet_keys(self._size, [2]):
                keys = (j,), (k,), (j, k)
                tangents = ({m: v[key] for m, v in enumerate(jets) if key in v} for key in keys)
                first, second, values = differentiate([jet[()] for jet in jets], *tangents)
                for jet, array in zip(results, values):
                    jet.setdefault((), array)
                for jet, in_j, in_both in zip(varying, first, second):
                    jet.setdefault((j,), in_j)
                    jet[j, k] = in_both
            return fill_carry(results), results[len(carry) :]

        options = {name: self.scan.params[name] for name in ("length", "reverse")}
        initial, rows = fill_carry(inputs[self._carry]), inputs[self._carry.stop :]
        final, stacked = lax.scan(advance, initial, rows, **options)
        return final + stacked
