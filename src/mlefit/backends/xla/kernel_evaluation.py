"""Bind the slots of a kernel to a program's arrays, and assemble its gradient and Hessian."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from ...ir.kernel import DerivativeBlock, lower_program
from ...ir.opcodes import Opcode
from ...solvers.objective import DerivativeFunction, Derivatives
from ...tracing.program import Environment, Program
from . import autodiff
from .codegen import CodeGenerator, take_elements
from .recurrences import compute_jets


def bind_kernel(program: Program, inputs: Sequence[Array]) -> DerivativeFunction:
    """Do the work that depends on `inputs` alone, and return the function that each step calls."""
    lowered = program.analyse(lower_program)
    assert not isinstance(lowered, str), lowered
    kernel, bindings, _ = lowered
    functions, recurrences = bindings.parameter_functions, bindings.recurrences
    size, given = program.coordinate_count, Environment(zip(program.inputs, inputs))
    arrays = program.hoist_invariants(inputs) if functions or recurrences else given
    arrays = arrays.run(bindings.data_ops)
    hoisted = CodeGenerator(bindings, arrays, jnp.zeros(0), {}).evaluate(kernel.hoisted_nodes, {})
    has_vectors = any(block.node.opcode is Opcode.CONTRACT for block in kernel.blocks)

    def evaluate_kernel(parameters: Array) -> Derivatives:
        jets = compute_jets(program, arrays, parameters[:size], recurrences) if recurrences else {}
        values = CodeGenerator(bindings, arrays, parameters, jets).evaluate(kernel.outputs, hoisted)
        value, *parts = (jnp.asarray(values[node], float) for node in kernel.outputs)
        assemble = _scatter_blocks if has_vectors else _stack_scalars
        return Derivatives(value, *assemble(kernel.blocks, parts, len(parameters)))

    def compute_functions(x: Array) -> Array:
        sources = list(dict.fromkeys(element.value for element in functions))
        results = [array.ravel() for array in program.evaluate_targets(arrays, x, sources)]
        starts = dict(zip(sources, np.cumsum([0, *map(len, results)])))
        indices = tuple(
            int(starts[e.value] + np.ravel_multi_index(cast(tuple, e.index), e.value.shape))
            for e in functions
        )
        return take_elements(jnp.concatenate(results), indices)

    def apply_chain_rule(x: Array) -> Derivatives:
        values, jacobian = autodiff.compute_jacobian(compute_functions, x)
        value, gradient, hessian = evaluate_kernel(jnp.concatenate([x, values]))
        # Forward mode tolerates a NaN in an untaken branch, but its work grows with the pairs.
        is_small = size <= autodiff.MAX_FORWARD_SIZE
        method = autodiff.forward_over_forward if is_small else autodiff.forward_over_reverse
        curvature = method(lambda x: compute_functions(x) @ gradient[size:], x).hessian
        mixed = hessian[:size] + jacobian @ hessian[size:]
        hessian = mixed[:, :size] + mixed[:, size:] @ jacobian.T + curvature
        return Derivatives(value, gradient[:size] + jacobian @ gradient[size:], hessian)

    return apply_chain_rule if functions else evaluate_kernel


def _stack_scalars(blocks: list[DerivativeBlock], parts: list[Array], size: int) -> list[Array]:
    """Return the gradient and the Hessian from the values `parts` of scalar `blocks`."""
    cells = {tuple(sorted(j for (j,) in block.slots)): part for block, part in zip(blocks, parts)}
    slots, zero = range(size), jnp.zeros(())
    hessian = jnp.stack([cells.get((min(j, k), max(j, k)), zero) for j in slots for k in slots])
    return [jnp.stack([cells.get((j,), zero) for j in slots]), hessian.reshape(size, size)]


def _scatter_blocks(blocks: list[DerivativeBlock], parts: list[Array], size: int) -> list[Array]:
    """Return the gradient and the Hessian from the values `parts` of any `blocks`."""
    gradient, half = jnp.zeros(size), jnp.zeros((size, size))
    for block, part in zip(blocks, parts):
        axes = [np.array(slots) for slots in block.slots]
        if len(axes) == 1:
            gradient = gradient.at[axes[0]].add(part)
        elif block.is_symmetric and part.ndim == 1:
            half = half.at[tuple(axes)].add(part / 2)
        else:
            part = part / 2 if block.is_symmetric else part
            half = half.at[np.ix_(*axes)].add(part.reshape(*map(len, axes)))
    return [gradient, half + half.T]
