"""The interface between the fitting pipeline and the code that evaluates a model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import ClassVar, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..options import FitOptions
from ..solvers.bounds import Box
from ..solvers.newton import Solution, SolverOptions
from ..tracing.traced_model import TracedModel
from .chunk import Chunk

# Above this parameter count, a Hessian for each probe costs too much time and memory.
MAX_PROBED_SIZE = 200
# Random sign vectors that estimate the variance of a gradient to its order of magnitude.
SIGN_DRAW_COUNT = 12
# The numbers that one call may return, for requests with large outputs such as scores.
MAX_OUTPUT_SIZE = 1 << 22
# The values of `Fit.hessian_method`. Files store the index.
HESSIAN_METHODS = (
    "none", "symbolic", "forward over forward", "forward over reverse", "reverse over reverse",
    "differences",
)  # fmt: skip


class WhitenedDerivatives(NamedTuple):
    """Derivatives along the columns of a basis."""

    value: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    curvature_model: np.ndarray  # Gauss-Newton or outer product, for -hessian far from a maximum


class GradientStatistics(NamedTuple):
    has_violation: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    variance: np.ndarray  # an estimate of the sampling variance of each element of the gradient


class LatentPosterior[Values: (np.ndarray, Array)](NamedTuple):
    """The Laplace approximation to the latent variables. The first three are in user order."""

    modes: Values
    variances: Values  # conditional on the parameters
    slopes: Values  # the derivatives of the modes in the coordinates
    # For verification: where the joint density was evaluated, a step of one standard deviation in
    # the latent variables, and the density's value, slope and curvature along that step.
    anchor: Values
    direction: Values
    expansion: Values
    blocks: Values  # this field and the next two are an `InverseCholeskyFactor`
    cross: Values
    corner: Values


class QuantityFunction(NamedTuple):
    """A vector function of the coordinates and the fixed values, with a cache key."""

    traced: Callable[..., Array]
    key: Hashable


class QuadraticPenalty(NamedTuple):
    """For each request, `weight * (quantities[quantity_indices] - target) ** 2 / 2`, summed."""

    quantities: QuantityFunction
    values: np.ndarray
    quantity_indices: np.ndarray
    target: np.ndarray
    weight: np.ndarray

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        """Return the selected quantities and the penalty, for the fields of one request."""
        quantities = self.quantities.traced(x, self.values)
        is_selected = self.quantity_indices[:, None] == jnp.arange(len(quantities))
        selected = jnp.where(is_selected, quantities, 0.0).sum(1)
        return selected, (self.weight * (selected - self.target) ** 2).sum() / 2


class Schedule(NamedTuple):
    """How a backend prefers its datasets to be divided."""

    chunk_size: int
    lane_count: int  # datasets that advance together, so that a task should be a multiple of it
    max_chunks_per_task: int
    max_thread_count: int | None
    straggler_fraction: float  # of a chunk's fits, which are cheaper to finish in a later chunk
    min_deferring_size: int  # of a task in which that is so
    uses_all_cores: bool = False  # for one chunk, so that a task need not be smaller
    verified_count: int = 2  # of the fits of each task


class Evaluator(Protocol):
    """Evaluates a model on the datasets of one chunk, with NumPy arrays in and out.

    Every array has a leading axis of requests. `indices` selects the chunk's dataset for each
    request, and may repeat one. `x` holds free parameters, in the coordinates of the solver.
    """

    # In a batch, the error of each dataset on which a callback raised. Its outputs are NaN.
    errors: dict[int, str]
    is_nonlinear_regression: bool

    @property
    def hessian_method(self) -> str:
        """The one of `HESSIAN_METHODS` that `solve` or `evaluate` has used."""

    def solve(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        box: Box,
        options: SolverOptions,
        sign: float = 1.0,
        straggler_fraction: float = 0.0,
    ) -> Solution:
        """Maximise `sign` times the objective from `x` within `box`, by Newton's method.

        If the model declares no constraint, `box` may only fix coordinates, by equal bounds.
        The slowest `straggler_fraction` of the requests may be returned as RUNNING.
        """

    def screen(self, solution: Solution, box: Box) -> np.ndarray:
        """Return `is_regular(solution, box)`, which generated code computes as it solves."""

    def compute_values(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the objective alone."""

    def evaluate_in_basis(
        self, indices: np.ndarray, x: np.ndarray, basis: np.ndarray
    ) -> WhitenedDerivatives:
        """Differentiate along the columns of `basis`, which keeps an ill-conditioned Hessian."""

    def find_overflows(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return whether an intermediate value of the function is close to overflow."""

    def compute_gradient_statistics(
        self, indices: np.ndarray, x: np.ndarray, draw_count: int = SIGN_DRAW_COUNT
    ) -> GradientStatistics: ...

    def run_optax(
        self, indices: np.ndarray, x: np.ndarray, box: Box, max_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the last point of the Optax solver from `x`, and its step count."""

    def with_forward_mode(self, has_value: bool = True) -> Evaluator | None:
        """Return an evaluator with more robust derivatives, or None if there is none.

        Forward mode tolerates a NaN in an untaken branch, unlike reverse mode. If the objective
        `has_value`, it also tolerates units above 1e77, where the kernel's sums overflow.
        """


class Barrier(NamedTuple):
    """The objective plus a barrier at the edges of its support. Dataset k is request k."""

    # Takes the barrier's weight for each dataset, and invalidates the evaluator that it gave last.
    load_evaluator: Callable[[np.ndarray], Evaluator]
    # (requests, x, bases, steps) -> the points of `tracing.curved_edges.bend_step`
    bend_steps: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    row_counts: np.ndarray  # of observations or of edges, whichever is larger


# (indices, points inside the support, generic points near them) -> None if there is no edge
type BarrierFactory = Callable[[np.ndarray, np.ndarray, np.ndarray], Barrier | None]


class ChunkEvaluator(Evaluator, Protocol):
    """An evaluator whose data is in memory whole, as inference needs. A streaming one is not."""

    def evaluate(self, indices: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        """Return whether a runtime check fails, and the value, the gradient and the Hessian."""

    def compute_scores(self, indices: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the terms, and their gradients shaped (requests, terms, coordinates)."""

    def solve_penalised(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        box: Box,
        options: SolverOptions,
        penalty: QuadraticPenalty,
    ) -> tuple[Solution, np.ndarray]:
        """Maximise the objective less `penalty`. Also return the penalised quantities there."""

    def compute_latent_posterior(
        self, indices: np.ndarray, solution: Solution
    ) -> LatentPosterior[np.ndarray]: ...

    def with_forward_mode(self, has_value: bool = True) -> ChunkEvaluator | None: ...

    def with_differences(self) -> ChunkEvaluator:
        """Return an evaluator that takes the Hessian by finite differences of the gradient."""


class Backend(Protocol):
    """Compiles one model for some devices, and creates an evaluator for each chunk of its data."""

    name: ClassVar[str]
    model: TracedModel
    options: FitOptions
    shared: list[np.ndarray]  # the columns that all datasets have in common

    @property
    def cpu_backend(self) -> Backend | None:
        """The one beside a GPU, for the few fits that need diagnosis."""

    @staticmethod
    def explain_unsupported(model: TracedModel) -> str | None:
        """Return why this backend cannot run `model`, or None if it can."""

    @classmethod
    def create(
        cls, model: TracedModel, options: FitOptions, dataset_count: int, chunk_size: int = 0
    ) -> Self:
        """Choose the devices, and a chunk size unless one is given. Compilation is lazy."""

    def bind(self, model: TracedModel, shared: list[np.ndarray]) -> Self:
        """Return a copy for one run over the data, which owns that run's device memory.

        `model` has the program of this backend's, and may differ in its constants.
        """

    def load_chunk(self, chunk: Chunk) -> ChunkEvaluator:
        """Transfer `chunk` to a device. This invalidates the thread's previous evaluator."""

    def cancel(self) -> None:
        """Make the evaluators of this run raise `CancelledError`, on any thread."""

    @property
    def path(self) -> str:
        """The value of `Fit.path`."""

    @property
    def has_kernel(self) -> bool:
        """Whether the derivatives come from the IR, and not from autodiff."""

    @property
    def checked_columns(self) -> Collection[int]:
        """The columns in which a missing value is sure to make the objective NaN."""

    @property
    def schedule(self) -> Schedule: ...

    def start_compiling_reference(self, model: TracedModel) -> Future:
        """Compile JAX's evaluation of `model` in the background, for verification."""

    def use_device(self) -> AbstractContextManager:
        """Return a context in which JAX code runs on this backend's device."""
