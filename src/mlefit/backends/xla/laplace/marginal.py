"""The Laplace approximation, and adaptive Gauss-Hermite quadrature as a correction to it.

With joint log density f and its mode u in n latent variables, the marginal log-likelihood at x is
f(x, u) + (n log(2 pi) - log det(-Hessian of f in u)) / 2.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ....linalg import get_generic_vector
from ....solvers.arrowhead import Arrowhead, InverseCholeskyFactor, build_arrowhead_model
from ....solvers.bounds import Box
from ....solvers.newton import MIN_TERM_COUNT, SolverOptions, State, Termination, maximise_arrowhead
from ....solvers.objective import Derivatives, StatefulObjective
from ....tracing.program import Program
from ....tracing.sparsity import HessianSparsity
from ....trees import split_flat
from ...protocol import LatentPosterior
from .. import autodiff
from ..autodiff import Function, Method, compute_jacobian
from .boundary_extrapolation import evaluate_near_bounds, move_from_bounds
from .joint import JointDensity, unpack_latent

# A search that keeps drifting has no mode, so it runs to the step limit and is not certified.
_MODE_OPTIONS = SolverOptions(tol=1e-14, max_steps=500, max_stalled_steps=500)


class MarginalObjective:
    """The counterpart of `DirectObjective`, with the latent variables integrated out.

    Its state is the modes in the user's order, then the minimum distances from the bounds. The
    last input is the initial state, then the box.
    """

    is_nonlinear_regression = False

    def __init__(self, program: Program, sparsity: HessianSparsity, node_count: int) -> None:
        self._program, self._sparsity, self._node_count = program, sparsity, node_count
        self.methods: list[Method] = [autodiff.forward_over_reverse, autodiff.forward_over_forward]

    def _bind_inputs(self, inputs: Sequence[Array]) -> tuple[JointDensity, Array, Box]:
        state, box = jnp.split(inputs[-1], [self._sparsity.size + self._program.coordinate_count])
        return JointDensity(self._program, self._sparsity, inputs), state, Box(*jnp.split(box, 2))

    def _unpack_state(self, state: Array) -> tuple[Array, Array]:
        """Return the modes in the solver's order, and the minimum distances from the bounds."""
        latent = self._program.latent
        arrays = dict(zip(latent, split_flat(state, [value.shape for value in latent])))
        parts = [arrays[a.value].transpose(a.axis_order).ravel() for a in self._sparsity.arrays]
        return jnp.concatenate(parts), state[self._sparsity.size :]

    def to_user_order(self, u: Array) -> Array:
        arrays = unpack_latent(self._sparsity, u)
        return jnp.concatenate([arrays[value].ravel() for value in self._program.latent])

    def _expand_at(self, joint: JointDensity, x: Array, start: Array) -> tuple[Function, State]:
        """Return the marginal likelihood, exact to second order at `x`, and the mode there."""
        term_count = max(sum(math.prod(v.shape) for v in self._program.outputs), MIN_TERM_COUNT)
        x = lax.stop_gradient(x)
        objective = StatefulObjective.from_function(partial(joint.differentiate, x))
        zeros = Arrowhead(*map(jnp.zeros, self._sparsity.shapes))
        mode = maximise_arrowhead(objective, start, zeros, term_count, _MODE_OPTIONS)
        root, has_mode = mode.model.root, mode.termination == Termination.STATIONARY

        def compute_marginal(x: Array) -> Array:
            u = _refine_mode(joint, root, x, _refine_mode(joint, root, x, mode.x))
            information = jax.tree.map(jnp.negative, joint.compute_hessian(x, u))
            log_det = root.expand_log_determinant(information)
            value = joint.compute_total(x, u) + (len(u) * math.log(2 * math.pi) - log_det) / 2
            if self._node_count > 1:
                value += self._integrate_excess(joint, x, u, information.blocks[0, 0] ** -0.5)
            return value * jnp.where(has_mode, 1.0, jnp.nan)

        return compute_marginal, mode

    def _integrate_excess(self, joint: JointDensity, x: Array, u: Array, scales: Array) -> Array:
        """Return the sum over groups of log(integral by quadrature / Laplace approximation)."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(self._node_count)
        values = jax.vmap(lambda z: joint.sum_by_group(x, u + z * scales))(np.append(nodes, 0.0))
        log_weights = np.log(weights / weights.sum()) + nodes**2 / 2
        return jax.nn.logsumexp(values[:-1] - values[-1] + log_weights[:, None], axis=0).sum()

    def bind_objective(self, inputs: Sequence[Array], method: Method | None) -> StatefulObjective:
        assert method
        joint, initial_state, box = self._bind_inputs(inputs)

        def evaluate_exactly(x: Array, start: Array) -> tuple[Derivatives, Array, Array, Array]:
            marginal, mode = self._expand_at(joint, x, start)
            inflation = mode.model.root.compute_inflation(mode.point.hessian)
            return method(marginal, x), mode.x, jax.grad(joint.compute_total)(x, mode.x), inflation

        def evaluate(x: Array, state: Array) -> tuple[Derivatives, Array]:
            u, distances = self._unpack_state(state)
            point, u, distances = evaluate_near_bounds(evaluate_exactly, x, u, distances, box)
            return point, jnp.concatenate([self.to_user_order(u), distances])

        return StatefulObjective(evaluate, initial_state)

    def bind_total(self, inputs: Sequence[Array]) -> Function:
        joint, state, _ = self._bind_inputs(inputs)
        start, _ = self._unpack_state(state)
        return lambda x: self._expand_at(joint, x, start)[0](x)

    def evaluate_in_basis(
        self, inputs: Sequence[Array], method: Method, x: Array, basis: Array
    ) -> tuple[Array, ...]:
        evaluate, state = self.bind_objective(inputs, method)
        (value, gradient, hessian), _ = evaluate(x, state)
        hessian = basis.T @ hessian @ basis
        return value, gradient @ basis, hessian, -hessian

    def compute_posterior(self, inputs: Sequence[Array], x: Array, state: Array) -> LatentPosterior:
        """Return the latent variables' posterior at `x`, from the `state` after evaluating it."""
        joint, _, box = self._bind_inputs(inputs)
        u, min_distances = self._unpack_state(state)
        x = move_from_bounds(x, min_distances, box)
        point, reorder = joint.differentiate(x, u), self.to_user_order
        root, weights = build_arrowhead_model(point).root, get_generic_vector(len(u))
        direction = root.rmatvec(jnp.asarray(weights))
        expansion = jnp.stack([point.value, point.gradient @ direction, -weights @ weights])
        modes, jacobian = compute_jacobian(lambda x: reorder(_refine_mode(joint, root, x, u)), x)
        variances, direction = reorder(root.variances), reorder(direction)
        return LatentPosterior(modes, variances, jacobian, x, direction, expansion, *root)

    @property
    def posterior_shapes(self) -> list[tuple[int, ...]]:
        u, x = (self._sparsity.size,), (self._program.coordinate_count,)
        return [u, u, x + u, x, u, (3,), *self._sparsity.shapes]


def _refine_mode(joint: JointDensity, root: InverseCholeskyFactor, x: Array, u: Array) -> Array:
    """Take a Newton step with the mode's Hessian. Each makes one more derivative in `x` exact."""
    return u + root.rmatvec(root.matvec(jax.grad(joint.compute_total, 1)(x, u)))
