"""A user's function of the parameters, and its standard errors by the delta method."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.linalg import diagonal

from ..backends.chunk import DatasetInputs
from ..backends.protocol import LatentPosterior, QuantityFunction
from ..backends.xla import autodiff
from ..backends.xla.laplace.marginal import MarginalObjective
from ..backends.xla.runtime import get_objective
from ..data.columns import has_missing_values
from ..data.pytree import apply_levels, split_columns
from ..data.sources import StackedDatasets
from ..diagnostics.violations import explain_violation
from ..errors import DataError, InferenceError, ModelError, OptionError, check_memory
from ..fitting.constraint_algebra import zero_constant_gradients
from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.problem import run_with_fallbacks
from ..fitting.state import FitState
from ..jax_settings import preserve_float64
from ..options import FitOptions
from ..parameters.layout import LeafSpec, ParameterLayout
from ..solvers.arrowhead import InverseCholeskyFactor
from ..status import CERTIFIED
from ..tracing.derivative_guards import guard_program
from ..tracing.fingerprint import digest_array
from ..tracing.program import Environment, Program
from ..tracing.runtime_checks import RuntimeChecks
from ..tracing.traced_model import sum_penalty
from ..tracing.validation import build_validated_model
from ..trees import PyTree, TreeTemplate, flatten_with_names, split_flat

_MAX_BLOCK_SIZE = 1 << 22  # in numbers


def get_parameter_function(layout: ParameterLayout) -> QuantityFunction:
    """Return the traceable map from the coordinates to the parameters of `layout`."""
    return QuantityFunction(
        lambda x, values: layout.to_parameters(x, values, jnp), tuple(layout.parameter_leaves)
    )


class DerivedFunction:
    """A traced `function(params)` or `function(params, data)`, whose values form a flat vector."""

    def __init__(
        self, function: Callable, layout: ParameterLayout, data: PyTree, levels: dict[str, list]
    ) -> None:
        if not callable(function):
            raise OptionError(f"Expected a function of the parameters, not {function!r}.")
        self._function, self._layout = function, layout
        template, columns = split_columns(apply_levels(data, levels))
        shared_columns = [replace(column, is_shared=True) for column in columns]
        self._datasets = StackedDatasets(template, shared_columns, (1,))
        self._trace_program(FitOptions())

    def _list_outputs(self, *arguments: PyTree) -> list[Array]:
        """Return the leaves of the function's output, and set `output_layout` from them."""
        names, values, structure = flatten_with_names(self._function(*arguments), "value")
        arrays = list(map(jnp.asarray, values))
        if not any(array.size for array in arrays):
            raise ModelError("The function returned no numbers.")
        specs = [LeafSpec(n, a.shape, (), "real", (False,) * a.size) for n, a in zip(names, arrays)]
        self.output_layout = ParameterLayout(TreeTemplate(structure, [None] * len(specs)), specs)
        return arrays

    def _trace_program(self, options: FitOptions) -> None:
        self._options, layout = options, self._layout.with_all_free(domain="real")
        try:
            source = self._datasets.with_float_columns(options.fallbacks.float_columns)
            model, datasets = build_validated_model(self._list_outputs, options, layout, source, 0)
            self._program = program = model.program
        except ValueError as error:
            error.args = (str(error).replace("log-likelihood", "function"),)
            raise
        used = {value for op in program.ops for value in op.inputs}.union(program.outputs)
        self.reads_latent = not used.isdisjoint(program.latent)
        arrays = {k: np.asarray(datasets.columns[k].values) for k in model.read_columns}
        for k, values in arrays.items():
            if has_missing_values(values) and (spec := model.specs[k]).dtype.kind != "f":
                raise DataError(f"Column {spec.name!r} has missing values. Drop those rows.")
        self._dataset = DatasetInputs(model, np.zeros(layout.parameter_count), arrays)

    def _run_checks(self, values: np.ndarray) -> None:
        """Run the runtime checks at the first finite row of parameters and any latent modes."""
        rows, count = values[np.isfinite(values).all(axis=1)][:1], self._layout.parameter_count

        def run_attempt(options: FitOptions) -> None:
            if options is not self._options:
                self._trace_program(options)
            model, program = self._dataset.model, self._program
            for row in rows if program.analyse(RuntimeChecks).sites else ():
                padded = np.pad(row, (0, count + self._layout.latent_count - len(row)))
                variables = model.split_variables(padded[:count], padded[count:])
                has_violation = program.compiled.get_or_create(
                    "has_violation", lambda: jax.jit(partial(_has_violation, program))
                )
                if has_violation([*variables, *self._load_inputs()]):
                    raise ModelError(explain_violation(self._dataset, variables))

        run_with_fallbacks(run_attempt, self._options)

    def _load_inputs(self) -> list[Array]:
        return [jnp.asarray(preserve_float64(array)) for array in self._dataset.program_inputs]

    @property
    def quantities(self) -> QuantityFunction:
        """The values as a traceable function of the coordinates, for a profile."""
        to_parameters, key = get_parameter_function(self._layout)

        def evaluate(x: Array, values: Array) -> Array:
            hoisted = self._program.hoist_invariants(self._load_inputs())
            return _evaluate_flat(self._program, hoisted, to_parameters(x, values))

        digests = map(digest_array, self._dataset.program_inputs)
        return QuantityFunction(evaluate, (key, self._program.key, *digests))

    def compute_values(self, params: np.ndarray) -> np.ndarray:
        return np.concatenate([values for _, values, _ in self.evaluate_blocks(params, False)])

    def compute_jacobian(self, params: np.ndarray) -> np.ndarray:
        return np.concatenate([jacobian for _, _, jacobian in self.evaluate_blocks(params)])

    def evaluate_blocks(
        self, params: np.ndarray, with_jacobian: bool = True
    ) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield slices of `params`, with their values and Jacobian (rows, values, parameters)."""
        if self.reads_latent:
            raise InferenceError(
                "This function reads a latent variable. That is possible only in derive, with Wald "
                "intervals: not in a penalty, a test, a profile or a bootstrap interval."
            )
        self._run_checks(params)
        program, is_fixed, inputs = self._program, self._layout.is_fixed, self._load_inputs()
        row_size = self.output_layout.parameter_count * (len(is_fixed) if with_jacobian else 1)
        size = min(max(1, _MAX_BLOCK_SIZE // row_size), 1 << math.ceil(math.log2(len(params) or 1)))

        def evaluate_block(program: Program, block: np.ndarray) -> list[np.ndarray]:
            evaluate = partial(_evaluate_program, program, is_fixed, with_jacobian)
            compiled = program.compiled.get_or_create(
                ("derived", with_jacobian, is_fixed.tobytes()),
                lambda: jax.jit(jax.vmap(evaluate, (0, None))),
            )
            outputs = compiled(np.resize(block, (size, len(is_fixed))), inputs)
            return [np.asarray(output)[: len(block)] for output in outputs]

        for start in range(0, len(params) or 1, size):
            values, gradients = evaluate_block(program, block := params[start : start + size])
            if with_jacobian and (np.isnan(gradients).any(axis=1) & np.isfinite(values)).any():
                values, gradients = evaluate_block(program.analyse(guard_program), block)
            yield slice(start, start + size), values, gradients.mT

    def predict_with_latent(self, state: FitState, with_cov: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the values of a function that `reads_latent`, with variances or a covariance."""
        self._run_checks(state.params_and_modes)
        program, inputs = self._program, self._load_inputs()
        # A value that changes along a random direction in these parameters has no standard error.
        probes = state.lacks_se * np.random.default_rng(0).normal(size=state.layout.parameter_count)

        def predict_chunk(evaluated: EvaluatedChunk) -> list[tuple[Array, Array]]:
            model, fits, params = evaluated.model, evaluated.fits, evaluated.chunk.values
            marginal = get_objective(model)
            assert isinstance(marginal, MarginalObjective)
            compiled = program.compiled.get_or_create(
                ("predicted", model.program.key, model.fallbacks, with_cov),
                lambda: jax.jit(partial(_propagate_posterior, program, marginal, with_cov)),
            )
            posterior = evaluated.evaluator.compute_latent_posterior(fits.indices, fits.solution)
            posteriors = (LatentPosterior(*fields) for fields in zip(*posterior))
            jacobian = model.layout.compute_jacobian(fits.solution.x, params)
            arrays = params, probes[evaluated.result_indices], jacobian, fits.solution.covariance
            return [compiled(inputs, *arguments) for arguments in zip(posteriors, *arrays)]

        values = np.full((len(state), self.output_layout.parameter_count), np.nan)
        variances = np.full(values.shape + values.shape[1:] * with_cov, np.nan)
        for indices, results in state.map_chunks(predict_chunk, state.has_status(*CERTIFIED)):
            values[indices], variances[indices] = zip(*results)
        return values, variances


def _evaluate_flat(program: Program, known: Environment, params: Array) -> Array:
    """Return the outputs of `program` as one vector, given the arrays that are already `known`."""
    outputs = program.evaluate_targets(known, params, program.outputs)
    return jnp.concatenate([output.ravel() for output in outputs])


def _has_violation(program: Program, arguments: list[Array]) -> Array:
    """Return whether a runtime check of `program` fails on `arguments`."""
    arrays = program.evaluate(arguments)
    is_finite = jnp.array([jnp.isfinite(arrays[value]).all() for value in program.outputs])
    return program.analyse(RuntimeChecks).has_violation(arguments, is_finite.all())


def _evaluate_program(
    program: Program, is_fixed: np.ndarray, with_jacobian: bool, params: Array, inputs: list[Array]
) -> tuple[Array, Array]:
    """Return the flat outputs, and their transposed Jacobian or else an empty matrix."""
    function = partial(_evaluate_flat, program, program.hoist_invariants(inputs))
    if not with_jacobian:
        return function(params), jnp.empty((0, 0))
    values, gradients = autodiff.compute_jacobian(function, params, not program.is_reverse_only)
    return values, jnp.where(is_fixed[:, None], 0.0, gradients)


def _propagate_posterior(
    program: Program,
    marginal: MarginalObjective,
    with_cov: bool,
    inputs: list[Array],
    posterior: LatentPosterior,
    params: Array,
    probe: Array,
    parameter_jacobian: Array,
    coordinate_cov: Array,
) -> tuple[Array, Array]:
    """Return the outputs of `program`, and their variance by the law of total variance.

    Given the parameters, the latent variables are normal about modes that depend on them.
    """
    hoisted, modes = program.hoist_invariants(inputs), posterior.modes
    root = InverseCholeskyFactor(*posterior[-3:])

    def evaluate(params: Array, modes: Array) -> Array:
        latent = dict(zip(program.latent, split_flat(modes, [v.shape for v in program.latent])))
        return _evaluate_flat(program, Environment(hoisted | latent), params)

    values, jvp = jax.linearize(evaluate, params, modes)
    gradients = jax.vmap(jvp)(parameter_jacobian, posterior.slopes)

    def push_noise(z: Array) -> Array:
        return jvp(0 * params, marginal.to_user_order(root.rmatvec(z)))

    count, size = len(values), len(modes)

    def map_unit_vectors(function: Callable[[Array], Array]) -> Array:
        indices, block_size = jnp.arange(count), _MAX_BLOCK_SIZE // max(count, size)
        batch_size = max(1, min(count, block_size))
        return lax.map(lambda j: function(1.0 * (indices == j)), indices, batch_size=batch_size)

    def add_variance(j: Array, total: Array) -> Array:
        return total + push_noise(1.0 * (jnp.arange(size) == j)) ** 2

    pull_noise, cross_cov = jax.linear_transpose(push_noise, modes), coordinate_cov @ gradients
    total = gradients.T @ cross_cov if with_cov else (gradients * cross_cov).sum(axis=0)
    if with_cov:
        total += map_unit_vectors(lambda unit: push_noise(pull_noise(unit)[0]))
    elif count <= size:
        total += map_unit_vectors(lambda unit: (pull_noise(unit)[0] ** 2).sum())
    else:
        total = lax.fori_loop(0, size, add_variance, total)
    zero_or_nan = jnp.where(jvp(probe, 0 * modes) == 0.0, 0.0, jnp.nan)
    return values, (total + zero_or_nan).T + zero_or_nan


def zero_constrained_gradients(state: FitState, rows: slice, jacobian: np.ndarray) -> np.ndarray:
    """Return `jacobian` with zeros for the values that the active constraints hold constant."""
    if not state.options.constraints:
        return jacobian
    lacks_se = state.lacks_se[rows, None]  # Their derivatives remain, and make the variance NaN.
    return np.where(lacks_se, jacobian, zero_constant_gradients(jacobian, state.hessian_cov[rows]))


def propagate_cov(jacobian: np.ndarray, cov: np.ndarray) -> np.ndarray:
    """Return `jacobian @ cov`, with NaN in rows that use a parameter with no standard error."""
    lacks_se = ((jacobian != 0) & np.isnan(diagonal(cov))[:, None]).any(axis=2)
    return np.where(lacks_se[..., None], np.nan, jacobian @ np.nan_to_num(cov))


def apply_delta_method(state: FitState, function: DerivedFunction) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of `function` and their standard errors, without forming a covariance."""
    size = function.output_layout.parameter_count
    check_memory(
        16 * len(state) * size,
        f"{size:,} values for each of {len(state):,} fits",
        "Derive them for some of the fits at a time, as in fits[:1000].",
    )
    if function.reads_latent:
        values, variances = function.predict_with_latent(state, with_cov=False)
        return values, np.sqrt(variances)
    if not state.options.hessian:
        return function.compute_values(state.params), np.full((len(state), size), np.nan)
    values, variances = np.empty((2, len(state), size))
    for rows, block_values, jacobian in function.evaluate_blocks(state.params):
        jacobian = zero_constrained_gradients(state, rows, jacobian)
        variance = (propagate_cov(jacobian, state.cov[rows]) * jacobian).sum(axis=2)
        # A two-way covariance may be indefinite. A negative variance is 0 only within rounding.
        scale = jacobian**2 @ np.nan_to_num(np.abs(diagonal(state.cov[rows])))[..., None]
        is_negative = variance < -1e-12 * scale[..., 0]
        values[rows], variances[rows] = block_values, np.where(is_negative, np.nan, variance)
    return values, np.sqrt(np.maximum(variances, 0))


def evaluate_penalty(state: FitState) -> FitState:
    """Return `state` with the penalty, if any, at each estimate. `loglik` adds it back."""
    if not (penalty := state.require_problem().options.penalty):
        return state
    function = DerivedFunction(partial(sum_penalty, penalty), state.layout, None, {})
    # At the solver's point just inside any bound, since a penalty may be NaN on the bound.
    params = state.layout.to_parameters(state.x, state.params)
    return replace(state, penalty=function.compute_values(params)[:, 0])
