"""A program as the JAX function that the solver maximises."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array

from ...solvers.objective import DerivativeFunction, StatefulObjective
from ...tracing.program import Program
from ...tracing.runtime_checks import RuntimeChecks
from . import autodiff, curvature
from .autodiff import Function, Method
from .kernel_evaluation import bind_kernel


class DirectObjective:
    """The sum of a program's outputs. `MarginalObjective` is its counterpart with latent variables.

    `methods` lists the autodiff methods in order of preference. The method None is the kernel.
    """

    def __init__(self, program: Program) -> None:
        self._program, self.methods = program, autodiff.list_methods(program.coordinate_count)
        self.is_nonlinear_regression = curvature.is_nonlinear_regression(program)

    def bind_derivatives(
        self, inputs: Sequence[Array], method: Method | None
    ) -> DerivativeFunction:
        if method is None:
            return bind_kernel(self._program, inputs)
        return partial(method, self.bind_total(inputs))

    def bind_objective(self, inputs: Sequence[Array], method: Method | None) -> StatefulObjective:
        return StatefulObjective.from_function(self.bind_derivatives(inputs, method))

    def bind_total(self, inputs: Sequence[Array]) -> Function:
        return autodiff.bind_total(self._program, inputs)

    def evaluate_in_basis(
        self, inputs: Sequence[Array], method: Method, x: Array, basis: Array
    ) -> tuple:
        return curvature.evaluate_in_basis(self._program, inputs, method, x, basis)


def has_violation(
    program: Program, inputs: Sequence[Array], variables: Sequence[Array], value: Array
) -> Array:
    """Return whether a runtime check fails at `variables`, where the objective is `value`."""
    arguments = [*variables, *inputs[: len(program.inputs)]]
    return program.analyse(RuntimeChecks).has_violation(arguments, jnp.isfinite(value))
