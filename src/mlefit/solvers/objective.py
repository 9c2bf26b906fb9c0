"""The function that a solver maximises, as the solver sees it."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array


class Derivatives[Hessian](NamedTuple):
    value: Array
    gradient: Array
    hessian: Hessian  # a matrix, or an `Arrowhead` for latent variables


DerivativeFunction = Callable[[Array], Derivatives]


class StatefulObjective(NamedTuple):
    """Derivatives at successive points. Each evaluation passes a state vector to the next."""

    evaluate: Callable[[Array, Array], tuple[Derivatives, Array]]
    initial_state: Array

    @staticmethod
    def from_function(evaluate: DerivativeFunction) -> "StatefulObjective":
        return StatefulObjective(lambda x, state: (evaluate(x), state), jnp.zeros(0))

    def map_derivatives(self, adjust: Callable[[Array, Derivatives], Derivatives]) -> Self:
        """Return an objective whose derivatives at `x` are `adjust(x, derivatives)`."""

        def evaluate(x: Array, state: Array) -> tuple[Derivatives, Array]:
            derivatives, state = self.evaluate(x, state)
            return adjust(x, derivatives), state

        return self._replace(evaluate=evaluate)
