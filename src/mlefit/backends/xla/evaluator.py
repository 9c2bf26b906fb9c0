"""The XLA implementation of `ChunkEvaluator`, whose methods are documented in the protocol."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...parameters.layout import ParameterLayout
from ...solvers import first_order
from ...solvers.bounds import Box
from ...solvers.newton import (
    MIN_TERM_COUNT,
    Solution,
    SolverOptions,
    list_solution_shapes,
    maximise,
)
from ...solvers.objective import Derivatives, StatefulObjective
from ...solvers.screen import is_regular
from ...tracing.derivative_guards import guard_program
from ...tracing.float_range import is_near_overflow
from ...tracing.program import Program
from ...trees import split_flat
from .. import protocol
from ..chunk import VIOLATION, Chunk, unpack_solution
from ..llvm.callback import solve_with_callback
from ..protocol import GradientStatistics, LatentPosterior, QuadraticPenalty, WhitenedDerivatives
from . import autodiff
from .autodiff import MAX_FORWARD_SIZE, Method
from .laplace.marginal import MarginalObjective
from .objective import DirectObjective, has_violation
from .runtime import LANE_AXIS, Arrays, RequestFunction, Shapes, XlaRuntime

# A diagnosis that has taken this many steps by callback may take far more, and repays compilation.
_MAX_CALLBACK_STEPS = 2000
# The preferred mode of differentiation, and then the other.
_BOTH_MODES = [True, False]


class XlaEvaluator:
    screen = staticmethod(is_regular)

    def __init__(self, runtime: XlaRuntime, chunk: Chunk) -> None:
        model = runtime.model
        self._runtime, self._model, self._objective = runtime, model, runtime.objective
        self._program, self._size = model.program, model.layout.coordinate_count
        inputs = zip(model.dataset_input_types, chunk.inputs)
        self._inputs = [runtime.load_input(name, array, dtype) for (name, dtype), array in inputs]
        self._term_counts, self._starts = np.fmax(chunk.nobs, MIN_TERM_COUNT), chunk.x
        # The Hessian methods to try in order, where None is the kernel.
        self._methods: list = [None] if runtime.has_kernel else self._objective.methods
        if model.fallbacks.differences:
            self._methods = [autodiff.finite_differences]
        self._used_methods: dict[Hashable, object] = {}
        self._callback_step_count = 0
        self.errors: dict[int, str] = {}
        self.is_nonlinear_regression = self._objective.is_nonlinear_regression

    @property
    def hessian_method(self) -> str:
        used = self._used_methods
        return autodiff.METHOD_NAMES[used["solve" if "solve" in used else "evaluate"]]

    @property
    def _autodiff_methods(self) -> list[Method]:
        return self._objective.methods if None in self._methods else self._methods

    def with_forward_mode(self, has_value: bool = True) -> XlaEvaluator | None:
        forward, methods = autodiff.forward_over_forward, self._autodiff_methods
        keeps_kernel = None in self._methods and (self._size > MAX_FORWARD_SIZE or not has_value)
        if keeps_kernel or self._methods[0] is forward or forward not in methods:
            return None
        return self._with_methods([forward, *methods])

    def with_differences(self) -> XlaEvaluator:
        return self._with_methods([autodiff.finite_differences])

    def _with_methods(self, methods: list[Method]) -> XlaEvaluator:
        evaluator = copy.copy(self)
        evaluator._methods, evaluator._used_methods = methods, {}
        return evaluator

    def solve(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        box: Box,
        options: SolverOptions,
        sign: float = 1.0,
        straggler_fraction: float = 0.0,
    ) -> Solution:
        layout, arrays = self._model.layout, [x, *box, self._term_counts[indices]]
        is_short = 0 < len(indices) < _MAX_CALLBACK_STEPS - self._callback_step_count
        if is_short and self._runtime.config.uses_callback:
            return self._solve_with_callback(indices, arrays, options, sign)

        def solve(method: Method | None, arrays: Arrays, inputs: Arrays, settings: Array) -> tuple:
            *options, sign, fraction = settings
            objective = self._objective.bind_objective(inputs, method).map_derivatives(
                lambda _, point: jax.tree.map(lambda part: sign * part, point)
            )
            result = self._maximise(objective, arrays, options, fraction)
            variables = self._model.split_variables(result.x, result.objective_state)
            is_invalid = has_violation(self._program, inputs, variables, result.value)
            return result._replace(termination=jnp.where(is_invalid, VIOLATION, result.termination))

        settings, shapes = [*options, sign, straggler_fraction], _get_solution_shapes(layout)
        outputs = self._call("solve", solve, self._methods, indices, arrays, shapes, settings)
        return unpack_solution(outputs)

    def _solve_with_callback(
        self, indices: np.ndarray, arrays: list[np.ndarray], options: SolverOptions, sign: float
    ) -> Solution:
        runtime, size = self._runtime, self._size
        config = replace(runtime.config, request_count=1, lane_count=1)
        shapes: tuple[Shapes, Shapes] = [(size,)], self._derivative_shapes
        compiled, self._used_methods["evaluate"] = runtime.compile_requests(
            "evaluate", self._differentiate, self._methods, shapes, 0, self._inputs, config
        )
        request, settings, violations = np.zeros((1, 1 + size)), np.ones(1), {}

        def evaluate(x: np.ndarray) -> Derivatives:
            request[0, 1:] = x
            row = np.asarray(runtime.run(compiled, request, settings, self._inputs))[0]
            violations[x.tobytes()] = row[0]
            return Derivatives._make(split_flat(sign * row[1:], shapes[1][1:]))

        solutions = []
        for index, x, lower, upper, term_count in zip(indices, *arrays):
            violations.clear()
            request[0, 0], box = index, Box(lower, upper)
            solution = solve_with_callback(evaluate, x, box, term_count, options, runtime.order)
            # The solver may end one short step beyond the last point that it evaluated.
            if violations.get(solution.x.tobytes(), next(reversed(violations.values()))):
                solution = solution._replace(termination=np.int64(VIOLATION))
            self._callback_step_count += int(solution.step_count) + 1
            solutions.append(solution)
        return Solution._make(map(np.stack, zip(*solutions)))

    def solve_penalised(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        box: Box,
        options: SolverOptions,
        penalty: QuadraticPenalty,
    ) -> tuple[Solution, np.ndarray]:
        def solve(methods: tuple, arrays: Arrays, inputs: Arrays, settings: Array) -> tuple:
            arrays, term = arrays[:4], QuadraticPenalty._make([penalty.quantities, *arrays[4:]])

            def compute_penalty(x: Array) -> Array:
                return term.evaluate(x)[1]

            objective = self._objective.bind_objective(inputs, methods[0]).map_derivatives(
                lambda x, point: jax.tree.map(jnp.subtract, point, methods[1](compute_penalty, x))
            )
            result = self._maximise(objective, arrays, list(settings), 0.0)
            return *result, term.evaluate(result.x)[0]

        quantity_shape = penalty.quantity_indices.shape[1:]
        name = "solve_penalised", penalty.quantities.key, quantity_shape
        methods = list(itertools.product(self._methods, autodiff.list_methods(self._size)))
        arrays = [x, *box, self._term_counts[indices], *penalty[1:]]
        shapes = [*_get_solution_shapes(self._model.layout), quantity_shape]
        *solution, quantities = self._call(name, solve, methods, indices, arrays, shapes, options)
        return unpack_solution(solution), quantities

    def _maximise(
        self, objective: StatefulObjective, arrays: Arrays, options: Arrays, fraction: Array | float
    ) -> Solution:
        """Run the solver until at most `fraction` of the lanes are still running."""
        (x, lower, upper, term_count), lane_count = arrays, self._runtime.config.lane_count

        def should_continue(is_running: Array) -> Array:
            if lane_count == 1:
                return is_running
            running_count = lax.psum(is_running.astype(int), LANE_AXIS)
            return is_running & (running_count > fraction * lane_count)

        box, settings, order = Box(lower, upper), SolverOptions._make(options), self._runtime.order
        return maximise(objective, x, box, term_count, settings, order, should_continue)

    def compute_values(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        if self._size <= protocol.MAX_PROBED_SIZE and not self._model.total_row_count:
            # The solver is compiled already, and evaluates once if it may take no step.
            unbounded = Box(np.full_like(x, -np.inf), np.full_like(x, np.inf))
            return self.solve(indices, x, unbounded, SolverOptions(1.0, 0, 1)).value

        def evaluate(_: None, arrays: Arrays, inputs: Arrays, settings: Array) -> Arrays:
            return [self._objective.bind_total(inputs)(arrays[0])]

        return self._call("values", evaluate, [None], indices, [x], [()])[0]

    def find_overflows(self, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        if self._program.latent:
            return np.zeros(len(indices), bool)

        def evaluate(_: None, arrays: Arrays, inputs: Arrays, settings: Array) -> Arrays:
            return [is_near_overflow(self._program, [*arrays, *inputs])]

        return self._call("overflows", evaluate, [None], indices, [x], [()])[0] == 1

    def evaluate(self, indices: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
        shapes = self._derivative_shapes
        return self._call("evaluate", self._differentiate, self._methods, indices, [x], shapes)

    @property
    def _derivative_shapes(self) -> Shapes:
        return [(), (), (self._size,), (self._size, self._size)]

    def _differentiate(self, method: Method | None, x: Arrays, inputs: Arrays, _: Array) -> tuple:
        point = self._program.analyse(DirectObjective).bind_derivatives(inputs, method)(x[0])
        return has_violation(self._program, inputs, x, point.value), *point

    def evaluate_in_basis(
        self, indices: np.ndarray, x: np.ndarray, basis: np.ndarray
    ) -> WhitenedDerivatives:
        def compute(name: str, program: Program, x: np.ndarray) -> list[np.ndarray]:
            objective = self._objective if program is self._program else DirectObjective(program)

            def evaluate(method: Method, arrays: Arrays, inputs: Arrays, _: Array) -> tuple:
                return objective.evaluate_in_basis(inputs, method, *arrays)

            shapes = [*self._derivative_shapes[1:], (self._size, self._size)]
            return self._call(name, evaluate, self._autodiff_methods, indices, [x, basis], shapes)

        return WhitenedDerivatives(*self._retry_with_guards(compute, "basis", indices, x))

    def compute_gradient_statistics(
        self, indices: np.ndarray, x: np.ndarray, draw_count: int = protocol.SIGN_DRAW_COUNT
    ) -> GradientStatistics:
        def evaluate(is_reverse: bool, arrays: Arrays, inputs: Arrays, settings: Array) -> tuple:
            value, *statistics = autodiff.compute_gradient_statistics(
                self._program, inputs, arrays[0], settings[0].astype(int), is_reverse
            )
            return has_violation(self._program, inputs, arrays, value), value, *statistics

        shapes: Shapes = [(), (), (self._size,), (self._size,)]
        outputs = self._call("gradient", evaluate, _BOTH_MODES, indices, [x], shapes, [draw_count])
        return GradientStatistics(outputs[0] == 1, *outputs[1:])

    def compute_scores(self, indices: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def compute(name: str, program: Program, x: np.ndarray) -> list[np.ndarray]:
            def evaluate(is_forward: bool, arrays: Arrays, inputs: Arrays, _: Array) -> tuple:
                compute_terms = autodiff.bind_terms(program, inputs)
                return autodiff.compute_jacobian(compute_terms, arrays[0], is_forward)

            shapes: Shapes = [(self._model.term_count,), (self._size, self._model.term_count)]
            return self._call(name, evaluate, _BOTH_MODES, indices, [x], shapes, is_large=True)

        terms, scores = self._retry_with_guards(compute, "scores", indices, x)
        return terms, scores.mT

    def _retry_with_guards(
        self, compute: Callable, name: str, indices: np.ndarray, x: np.ndarray
    ) -> list[np.ndarray]:
        """Return the values and derivatives of `compute`, guarded if only derivatives are NaN.

        The kernel avoids some products of 0 and infinity that autodiff does not.
        """
        outputs = compute(name, self._program, x)
        if self._model.fallbacks.guarded or self._program.latent:
            return outputs
        has_value, has_nan = _classify_outputs(outputs)
        if (needs_guards := has_value & has_nan).any():
            # A NaN that the start lacks is an overflow. Guards may take a minute to compile.
            starts = self._starts[indices]
            has_value, has_nan = _classify_outputs(compute(name, self._program, starts))
            needs_guards &= has_nan | ~has_value
        if not needs_guards.any():
            return outputs
        return compute(f"guarded {name}", self._program.analyse(guard_program), x)

    def run_optax(
        self, indices: np.ndarray, x: np.ndarray, box: Box, max_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        solver = self._runtime.options.optax
        term_count = max(1, sum(math.prod(output.shape) for output in self._program.outputs))

        def run(is_reverse: bool, arrays: Arrays, inputs: Arrays, settings: Array) -> tuple:
            total, box = self._objective.bind_total(inputs), Box(*arrays[1:])
            total = total if is_reverse else autodiff.with_forward_gradient(total)
            return first_order.run_solver(solver, total, term_count, arrays[0], box, settings[0])

        name, shapes = ("optax", self._runtime.optax_key), [x.shape[1:], ()]
        last, steps = self._call(name, run, _BOTH_MODES, indices, [x, *box], shapes, [max_steps])
        return np.where(np.isnan(last), x, last), np.nan_to_num(steps).astype(int)

    def compute_latent_posterior(
        self, indices: np.ndarray, solution: Solution
    ) -> LatentPosterior[np.ndarray]:
        marginal, arrays = self._objective, [solution.x, solution.objective_state]
        assert isinstance(marginal, MarginalObjective)

        def evaluate(_: None, arrays: Arrays, inputs: Arrays, settings: Array) -> tuple:
            return marginal.compute_posterior(inputs, *arrays)

        shapes = marginal.posterior_shapes
        outputs = self._call("latent", evaluate, [None], indices, arrays, shapes, is_large=True)
        return LatentPosterior(*outputs)

    def _call[Variant](
        self,
        name: Hashable,
        function: RequestFunction[Variant],
        methods: list[Variant],
        indices: np.ndarray,
        arrays: list[np.ndarray],
        shapes: Shapes,
        settings: Sequence[float] = (),
        is_large: bool = False,
    ) -> list[np.ndarray]:
        """Run `function` for each request, by the first of `methods` that JAX supports.

        Its outputs have `shapes`. If they are large, each call takes fewer requests.
        """
        if not len(indices):
            return [np.empty((0, *shape)) for shape in shapes]
        runtime, config = self._runtime, self._runtime.config
        config = config.limit_output(sum(map(math.prod, shapes))) if is_large else config
        requests = np.column_stack([indices, *(a.reshape(len(indices), -1) for a in arrays)])
        all_shapes = [array.shape[1:] for array in arrays], shapes
        compiled, self._used_methods[name] = runtime.compile_requests(
            name, function, methods, all_shapes, len(settings), self._inputs, config
        )

        def run(rows: np.ndarray) -> list[np.ndarray]:
            staged = runtime.stage("requests", rows, config.request_count, float)
            # Idle lanes repeat the last request, so they do nothing that an active one does not.
            staged[len(rows) : len(rows) + config.lane_count] = rows[-1]
            numbers = np.array([len(rows), *settings], float)
            outputs = runtime.run(compiled, staged, numbers, self._inputs)
            if isinstance(outputs, list):
                return [np.asarray(output)[: len(rows)] for output in outputs]
            return split_flat(np.asarray(outputs)[: len(rows)], shapes)

        size = config.request_count
        calls = (requests[start : start + size] for start in range(0, len(requests), size))
        return _concatenate([self._bisect_callback_errors(run, rows, shapes) for rows in calls])

    def _bisect_callback_errors(
        self, run: Callable[[np.ndarray], list[np.ndarray]], rows: np.ndarray, shapes: Shapes
    ) -> list[np.ndarray]:
        """Return `run(rows)`. In a batch, a request on which a callback raises gets NaN."""
        if self._runtime.cancelled.is_set():
            raise CancelledError
        try:
            return run(rows)
        except Exception as error:
            if not (self._runtime.options.is_batch and self._program.has_callbacks):
                raise
            if len(rows) > 1:
                halves = np.array_split(rows, 2)
                return _concatenate([self._bisect_callback_errors(run, h, shapes) for h in halves])
            self.errors[int(rows[0, 0])] = _summarise_error(error)
            return [np.full((1, *shape), np.nan) for shape in shapes]


def _concatenate(parts: list[list[np.ndarray]]) -> list[np.ndarray]:
    return parts[0] if len(parts) == 1 else list(map(np.concatenate, zip(*parts)))


def _summarise_error(error: Exception) -> str:
    """Return the line of XLA's message that names the exception of the callback."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    named = [line for line in lines if "Error: " in line or "Exception: " in line]
    return (named or lines or [type(error).__name__])[-1]


def _classify_outputs(outputs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return for each request whether its values are finite, and whether a derivative is NaN."""
    values, *derivatives = (a.reshape(len(a), math.prod(a.shape[1:])) for a in outputs)
    is_nan = np.isnan(np.hstack(derivatives))
    return np.isfinite(values).all(axis=1), is_nan.any(axis=1)


def _get_solution_shapes(layout: ParameterLayout) -> Shapes:
    state_size = layout.latent_count + layout.coordinate_count if layout.latent_leaves else 0
    return list(list_solution_shapes(layout.coordinate_count, state_size))
