"""The augmented Lagrangian of `constraints=`: its weights, and its maximum for given multipliers.

The traced objective has `LagrangianTerms`, which are inputs of each dataset, so the one Newton
solver maximises it on any backend. A weight is a *stiffness* times the curvature of the
log-likelihood across its constraint, so that weight * residual**2, the *violation*, is in units of
log-likelihood whatever those of the constraint.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from numpy.linalg import diagonal

from ..backends.chunk import Chunk
from ..backends.protocol import Backend, ChunkEvaluator
from ..data.sources import as_slice
from ..diagnostics.fit_batch import take_rows
from ..diagnostics.whitening import zero_nonfinite
from ..parameters.constraint_functions import LagrangianTerms
from ..solvers.bounds import Box
from ..solvers.newton import Solution, SolverOptions
from ..tracing.traced_model import TracedModel
from .constraint_algebra import Linearisation, linearise_constraints

# Large enough to make most Lagrangians concave, and small enough to follow a curved constraint.
INITIAL_STIFFNESS = 10.0
_MAX_SLACK = 100.0  # in standard errors
_NO_STEPS = SolverOptions(1.0, 0, 1)

# Runs the solver on an evaluator whose datasets are those of the given requests.
type InnerSolver = Callable[[ChunkEvaluator, np.ndarray, np.ndarray, Box, SolverOptions], Solution]


def insert_terms(model: TracedModel, chunk: Chunk, terms: LagrangianTerms) -> Chunk:
    """Return `chunk` with `terms` in its objective."""
    inputs = list(chunk.inputs)
    index = [name for name, _ in model.dataset_input_types].index("start")
    inputs[index] = np.hstack([chunk.values, *terms])
    return replace(chunk, inputs=inputs)


def _solve_unpenalised(
    evaluator: ChunkEvaluator, requests: np.ndarray, x: np.ndarray, box: Box, options: SolverOptions
) -> Solution:
    return evaluator.solve(np.arange(len(requests)), x, box, options)


class Iterate(NamedTuple):
    """The state of each request."""

    x: np.ndarray
    objective_state: np.ndarray  # of a marginal likelihood, which the next solve resumes from
    multipliers: np.ndarray
    stiffness: np.ndarray
    variances: np.ndarray  # of each coordinate given the others, without the constraints
    bound_variances: np.ndarray  # which replace them on a bound, and are NaN elsewhere
    step_count: np.ndarray
    is_converged: np.ndarray
    is_regular: np.ndarray  # converged, with a definite Hessian
    has_stalled: np.ndarray  # in some solve, as where a parameter diverges
    is_solved: np.ndarray  # at a maximum for the last multipliers
    is_infeasible: np.ndarray  # unless an edge or a kink has stopped the solver


def substitute_variances(variances: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return `variances`, with the squared magnitude of each coordinate of `x` that has none."""
    return np.where(variances > 0, variances, np.where(x == 0, 1.0, x**2))


@dataclass(frozen=True)
class Lagrangian:
    """Solves requests, of which number k is for the dataset `indices[k]` of `chunk`.

    Its methods invalidate the thread's current evaluator.
    """

    backend: Backend
    chunk: Chunk
    indices: np.ndarray
    options: SolverOptions
    solve_inner: InnerSolver = _solve_unpenalised

    @property
    def is_inequality(self) -> np.ndarray:
        assert self.backend.model.constraints
        return np.array(self.backend.model.constraints.is_inequality)

    def get_starts(self, requests: np.ndarray) -> np.ndarray:
        indices: np.ndarray = self.indices[requests]
        return self.chunk.x[indices]

    def linearise(self, requests: np.ndarray, x: np.ndarray) -> Linearisation:
        values = self.chunk.values[self.indices[requests]]
        return linearise_constraints(self.backend.model, x, values)

    def compute_weights(self, iterate: Iterate, linear: Linearisation) -> np.ndarray:
        """Return the stiffness over the variance of each constraint, or over a substitute."""
        squares, variances = linear.jacobian**2, iterate.bound_variances
        variances = np.where(np.isnan(variances), iterate.variances, variances)
        result = np.matvec(squares, variances)
        if not result.all():
            substitutes = (
                np.matvec(squares, substitute_variances(variances, iterate.x)),
                zero_nonfinite(linear.drop_rounding(linear.values, True) ** 2),
                1.0,
            )
            for substitute in substitutes:
                result = np.where(result > 0, result, substitute)
        # Far inside an inequality, its gradient says nothing about that on its boundary.
        slack = zero_nonfinite(np.maximum(linear.values * self.is_inequality, 0.0))
        return iterate.stiffness[:, None] / np.maximum(result, (slack / _MAX_SLACK) ** 2)

    def create_terms(self, multipliers: np.ndarray, weights: np.ndarray) -> LagrangianTerms:
        """Return terms in which an inequality is inactive beyond the peak of its parabola."""
        caps = np.where(self.is_inequality, zero_nonfinite(multipliers / weights), np.inf)
        return LagrangianTerms(multipliers, weights, caps)

    def build_chunk(self, requests: np.ndarray, iterate: Iterate, terms: LagrangianTerms) -> Chunk:
        """Return the datasets of `requests`, which start from `iterate` and have `terms`."""
        chunk = insert_terms(
            self.backend.model, self.chunk[as_slice(self.indices[requests])], terms
        )
        if size := iterate.objective_state.shape[1]:
            *inputs, latent = chunk.inputs
            chunk.inputs = [
                *inputs,
                np.hstack([iterate.objective_state, np.asarray(latent)[:, size:]]),
            ]
        return replace(chunk, x=iterate.x)

    def solve(
        self, requests: np.ndarray, iterate: Iterate, terms: LagrangianTerms, options: SolverOptions
    ) -> Solution:
        """Maximise the augmented Lagrangian once, for one or more `requests`."""
        size, solutions = self.backend.schedule.chunk_size, []
        for part in (slice(start, start + size) for start in range(0, len(requests), size)):
            rows = take_rows(iterate, part), take_rows(terms, part)
            chunk = self.build_chunk(requests[part], *rows)
            evaluator = self.backend.load_chunk(chunk)
            solution = self.solve_inner(evaluator, requests[part], chunk.x, chunk.box, options)
            solutions.append(solution)
        if len(solutions) == 1:
            return solutions[0]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *solutions)

    def create_iterate(self, x: np.ndarray) -> Iterate:
        """Return the state of all requests at their starts `x`."""
        count, layout, flags = len(x), self.backend.model.layout, np.zeros(len(x), bool)
        state = x[:, :0]
        if layout.latent_leaves:
            size = layout.latent_count + layout.coordinate_count
            state = np.asarray(self.chunk.inputs[-1])[self.indices, :size]
        iterate = Iterate(
            x, state, np.zeros((count, len(self.is_inequality))), np.full(count, INITIAL_STIFFNESS),
            x, x + np.nan, np.zeros(count, int), *[flags] * 5,
        )  # fmt: skip
        return self.update_variances(np.arange(count), iterate)

    def update_variances(self, requests: np.ndarray, iterate: Iterate) -> Iterate:
        """Evaluate the curvature of the objective without the constraints, at `iterate`."""
        zeros = np.zeros(iterate.multipliers.shape)
        point = self.solve(requests, iterate, LagrangianTerms(zeros, zeros, zeros), _NO_STEPS)
        curvature, x = np.abs(diagonal(point.hessian)), iterate.x
        # With no curvature at all, only the magnitudes suggest a scale.
        guess = np.abs(x * point.gradient).sum(axis=1, keepdims=True)
        guess = np.where(guess > 0, guess, 1.0) / point.gradient**2
        sizes = np.fmax(np.abs(x), np.abs(self.get_starts(requests)))
        guess = np.minimum(zero_nonfinite(guess), np.where(sizes > 0, sizes**2, 1.0))
        variances = np.where(curvature > 0, 1 / curvature, guess)
        return iterate._replace(variances=zero_nonfinite(variances))


def compute_residuals(
    linear: Linearisation, terms: LagrangianTerms, is_independent: np.ndarray | bool = True
) -> np.ndarray:
    """Return what must be 0 at a constrained maximum, with 0 in place of rounding error."""
    return linear.drop_rounding(np.minimum(linear.values, terms.caps), is_independent)


def update_first_order(linear: Linearisation, terms: LagrangianTerms) -> np.ndarray:
    """Return the multipliers that make the Lagrangian stationary at a maximum with `terms`."""
    updated = terms.multipliers - terms.weights * compute_residuals(linear, terms)
    return np.where(linear.values < terms.caps, updated, 0.0)
