"""Verify fits against JAX's own evaluation of the user's function, and choose a fallback."""

import math
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from typing import NamedTuple, cast

import jax
import numpy as np

from ..backends.chunk import Chunk
from ..backends.protocol import MAX_PROBED_SIZE, Backend, ChunkEvaluator, GradientStatistics
from ..linalg import get_generic_vector
from ..options import Fallbacks, RefitRequired
from ..solvers.bounds import Box
from ..solvers.newton import Solution, Termination
from ..solvers.screen import MIN_FLOAT_SPACINGS
from ..status import CERTIFIED, Status
from ..tracing.float_range import leaves_float_range, measure_rounding_error
from ..tracing.jax_errors import DifferentiationError, try_methods
from ..tracing.latent_checks import MAX_DENSE_SIZE
from .fit_batch import FitBatch, take_rows

# Above this, a fallback is tried: as a fraction of the curvature, and in standard errors.
TOLERANCE = 2e-4
# Above this, a fit is not certified where no fallback is left.
LAST_TOLERANCE = 2e-2
# Three points -> for each, the total and the sum of the absolute values of the terms.
Evaluate = Callable[[np.ndarray], np.ndarray]

# In standard errors. The first is the only step that a consistent fit takes.
_FIRST_STEP = 3e-3
_STEP_MULTIPLES, _MAX_STEP = (10.0, 3.0, 1.0, 0.3), 0.3
# A total is taken to be wrong by this many times the precision of its terms.
_ROUNDING_FACTOR = 8
# Fractions of the sum of absolute terms: for the first test of a value, and before a mismatch.
_FIRST_VALUE_TOLERANCE, _VALUE_TOLERANCE = 1e-11, 1e-8
# Under separation each term is what remains of a cancellation, and says nothing about its size.
_MIN_ERROR = 1e-9
# Relative changes of the point that change the rounding of the function, and nothing else.
_NOISE_STEPS, _NOISE_FACTOR = (1e-13, 1e-11, 1e-9), 30
# Differences have converged if they are this many times nearer to one another than to ours.
_CONVERGENCE_FACTOR = 3
_SIGNS = np.array([[0.0], [1.0], [-1.0]])
_DERIVATIVE_NOTE = (
    "The {} that JAX computes is not that of the log-likelihood's values. Check any "
    "stop_gradient, custom derivative rule or solver tolerance in the function."
)


class Mismatch(Enum):
    """What JAX's evaluation contradicts. Each value is the note of a fit that has it."""

    VALUE = (
        "The log-likelihood gives different values when it is evaluated twice. Remove any "
        "randomness or state from its callbacks."
    )
    GRADIENT = _DERIVATIVE_NOTE.format("gradient")
    HESSIAN = _DERIVATIVE_NOTE.format("Hessian")


class Expansion(NamedTuple):
    """A function near `point`, as `value + slope * t + curvature * t**2 / 2` along `direction`."""

    point: np.ndarray
    direction: np.ndarray
    value: float
    slope: float
    curvature: float  # NaN if there is no Hessian
    curvature_rounding: float = 0.0
    lag: float = 0.0  # the squared distance, in standard errors, from where these were evaluated


class Candidate(NamedTuple):
    """What mlefit computed for one dataset at `x`."""

    x: np.ndarray
    box: Box
    value: float
    gradient: np.ndarray
    hessian: np.ndarray | None
    hessian_diagonal: np.ndarray  # or an estimate of it, of either sign
    is_maximum: bool  # so that standard errors are reported
    covariance: np.ndarray | None = None
    lag: float = 0.0  # as in `Expansion`
    is_free: np.ndarray | bool = True  # not at an active bound

    @property
    def is_unresolved(self) -> bool:
        """Whether the function changes within a few floats of `x`, as on a collapsing spike."""
        spacing = MIN_FLOAT_SPACINGS * np.spacing(self.x)
        return not self.is_maximum and bool((np.abs(self.hessian_diagonal) * spacing**2 > 1).any())

    def expand_along(self, is_moved: np.ndarray | bool = True) -> Expansion:
        """Restrict the derivatives to a step of about one standard error in all of `is_moved`.

        With a covariance, half of the step is along the directions that dominate it.
        """
        max_step = np.minimum(self.x - self.box.lower, self.box.upper - self.x)
        if self.is_maximum:
            is_moved = is_moved & (self.hessian_diagonal != 0)
        else:  # where the curvature may be rounding error, and gives no scale
            max_step = np.fmin(max_step, np.fmax(np.abs(self.x), 1.0))
        max_step = np.where(is_moved & self.is_free, max_step, 0.0)
        weights = get_generic_vector(len(self.x))
        direction = weights / np.sqrt(np.abs(self.hessian_diagonal))
        if self.covariance is not None:
            scaled = weights / np.sqrt(np.fmax(self.covariance.diagonal(), sys.float_info.min))
            weak = self.covariance @ scaled
            direction = 0.5 * direction + weak / np.sqrt(scaled @ weak + sys.float_info.min)
        direction = np.fmax(np.fmin(direction, max_step), -max_step)
        line = self.x, direction, float(self.value), float(self.gradient @ direction)
        if self.hessian is None:
            return Expansion(*line, math.nan)
        curvature, lengths = float(direction @ self.hessian @ direction), np.abs(direction)
        rounding = 1e3 * math.ulp(1.0) * float(lengths @ np.abs(self.hessian) @ lengths)
        return Expansion(*line, curvature, rounding, self.lag)


class Failure(NamedTuple):
    note: str
    is_wrong: np.ndarray  # for each coordinate, about its derivatives


def verify_fits(
    backend: Backend, chunk: Chunk, fits: FitBatch, is_selected: np.ndarray, statuses: np.ndarray
) -> dict[int, Failure]:
    """Verify the selected `fits` of `chunk`. Return by index those that no fallback can correct."""
    failures, uses_differences = {}, fits.evaluator.hessian_method == "differences"
    for k in np.flatnonzero(is_selected).tolist():
        fit, box = Solution(*(a[k] for a in fits.solution)), Box(*(a[k] for a in fits.box))
        is_maximum = statuses[k] in CERTIFIED
        derivatives = fit.value, fit.gradient, fit.hessian, fit.hessian.diagonal()
        cov = fit.covariance if is_maximum else None
        lag = float(fit.decrement) if fit.termination == Termination.STATIONARY else 0.0
        candidate = Candidate(fit.x, box, *derivatives, is_maximum, cov, lag, ~fit.is_active)
        verifier = Verifier(backend, chunk, fits.indices[k], uses_differences)
        if backend.model.layout.latent_leaves:
            failure = verifier.verify_marginal(candidate, fits[np.array([k])])
        else:
            failure = verifier.verify(candidate)
        if failure and (is_maximum or statuses[k] == Status.NOT_CONVERGED):
            failures[k] = failure
    return failures


def verify_gradients(
    backend: Backend, chunk: Chunk, statistics: GradientStatistics
) -> dict[int, Failure]:
    """Return the failures that no fallback can correct, for fits with no Hessian."""
    failures = {}
    for k in np.flatnonzero(chunk.to_verify & ~statistics.has_violation).tolist():
        _, value, gradient, variance = (array[k] for array in statistics)
        box = Box(chunk.lower[k], chunk.upper[k])
        candidate = Candidate(chunk.x[k], box, value, gradient, None, variance, is_maximum=False)
        if failure := Verifier(backend, chunk, k, uses_differences=False).verify(candidate):
            failures[k] = failure
    return failures


class Verifier:
    """Verifies dataset `index` of `chunk`, against the function of its rows without padding."""

    def __init__(self, backend: Backend, chunk: Chunk, index: int, uses_differences: bool) -> None:
        dataset = chunk.get_dataset(backend.model, backend.shared, index)
        self._backend = backend
        self._is_padded, self._uses_differences = dataset.is_padded, uses_differences
        self._dataset = dataset.remove_padding()
        self._model = model = self._dataset.model
        is_last = uses_differences or model.fallbacks.verify_all
        self._tolerance = LAST_TOLERANCE if is_last else TOLERANCE
        if model.read_columns != backend.model.read_columns:  # It branches on the row count.
            raise RefitRequired(Fallbacks(unpadded=True))
        if not (compiling := backend.start_compiling_reference(model)).done():
            with backend.options.timer.measure("compile"):
                compiling.result()
        self._compiled = compiling.result()

    def _evaluate(self, points: np.ndarray) -> np.ndarray:
        try:
            return np.asarray(self._compiled(points, self._dataset.reference_inputs))
        except (jax.errors.JaxRuntimeError, ValueError):
            if not self._model.program.has_callbacks:
                raise
            return np.full((len(points), 2), np.nan)  # The callback rejects a neighbouring point.

    def verify(self, candidate: Candidate, evaluate: Evaluate | None = None) -> Failure | None:
        """Raise `RefitRequired` on a mismatch, or return it if no fallback is left.

        `evaluate` replaces JAX's evaluation of the function, for a marginal likelihood.
        """

        def compare(is_moved: np.ndarray | bool) -> Mismatch | None:
            return self._compare(candidate.expand_along(is_moved), candidate.is_maximum, evaluate)

        if (mismatch := compare(True)) is None or candidate.is_unresolved:
            return None
        self._request_fallback(mismatch)
        units = np.eye(len(candidate.x), dtype=bool)
        is_wrong = [len(units) > MAX_PROBED_SIZE or bool(compare(unit)) for unit in units]
        return Failure(mismatch.value, np.array(is_wrong))

    def verify_marginal(self, candidate: Candidate, fit: FitBatch) -> Failure | None:
        """Verify the joint density at the modes, since JAX has no marginal likelihood."""
        if not np.isfinite(candidate.value):
            return None
        evaluator = cast(ChunkEvaluator, fit.evaluator)
        posterior = take_rows(evaluator.compute_latent_posterior(fit.indices, fit.solution), 0)
        modes = fit.solution.objective_state[0, : len(posterior.modes)]
        point = np.concatenate([posterior.anchor, modes])
        direction = np.concatenate([np.zeros_like(posterior.anchor), posterior.direction])
        expansion = Expansion(point, direction, *posterior.expansion.tolist())
        if mismatch := self._compare(expansion, candidate.is_maximum, None):
            self._request_fallback(mismatch)
            return Failure(mismatch.value, np.zeros(len(candidate.x), bool))

        def evaluate(points: np.ndarray) -> np.ndarray:
            values = evaluator.compute_values(fit.indices.repeat(len(points)), points)
            return np.column_stack([values, np.abs(values) + len(point)])

        return self.verify(candidate, evaluate) if self._model.overrides_derivatives else None

    def _compare(
        self, expansion: Expansion, is_maximum: bool, evaluate: Evaluate | None
    ) -> Mismatch | None:
        model = self._model

        def measure_rounding() -> float:
            if evaluate:
                return 0.0
            return measure_rounding_error(model.program, self._list_arguments(expansion))

        limits = model.reference.precision, self._tolerance
        mismatch = _find_mismatch(evaluate or self._evaluate, expansion, *limits, measure_rounding)
        if mismatch is Mismatch.VALUE and not evaluate:
            return None if self._exceeds_jax_range(expansion) else mismatch
        # Many small kinks, as in a quantile regression, have a curvature that no derivative shows.
        may_be_kinks = mismatch and not (is_maximum or model.overrides_derivatives)
        return None if may_be_kinks and self._agrees_with_autodiff(expansion) else mismatch

    def _list_arguments(self, expansion: Expansion) -> list:
        x, modes = np.split(expansion.point, [self._model.layout.coordinate_count])
        return self._model.split_variables(x, modes) + self._dataset.program_inputs

    def _exceeds_jax_range(self, expansion: Expansion) -> bool:
        """Return whether JAX has no value where the kernel, which cancels log(exp(x)), has one."""
        program, value = self._model.program, self._evaluate(np.tile(expansion.point, (3, 1)))[0, 0]
        if math.isfinite(value) or not math.isfinite(expansion.value):
            return False
        if program.has_callbacks and math.isnan(value):
            return True
        return leaves_float_range(program, self._list_arguments(expansion))

    def _agrees_with_autodiff(self, expansion: Expansion) -> bool:
        """Return whether JAX's derivatives are ours, or are not available."""
        arguments = expansion.point, expansion.direction, self._dataset.reference_inputs
        try:
            methods = [self._model.reference.differentiate]
            slope, curvature = try_methods(lambda method: method(*arguments).tolist(), methods)
        except DifferentiationError:
            return True
        scale = abs(slope) + abs(curvature) + math.sqrt(abs(curvature))
        error = max(abs(slope - expansion.slope), abs(curvature - expansion.curvature))
        return not error > LAST_TOLERANCE * scale

    def _request_fallback(self, mismatch: Mismatch) -> None:
        current = self._model.fallbacks
        for fallback in self._list_fallbacks(mismatch):
            if current.merge(fallback) != current:
                raise RefitRequired(fallback)

    def _list_fallbacks(self, mismatch: Mismatch) -> Iterator[Fallbacks]:
        """Yield the fallbacks that may correct `mismatch`, the most likely first."""
        model, layout = self._model, self._model.layout
        can_difference = mismatch is not Mismatch.VALUE and model.hessian
        can_difference &= not self._uses_differences
        if can_difference and model.overrides_derivatives:
            yield Fallbacks(differences=True)
        if model.allows_kernel and self._backend.has_kernel:
            yield Fallbacks(general=True)
        if self._is_padded:
            yield Fallbacks(general=True, unpadded=True)
        is_laplace = layout.latent_leaves and layout.latent_leaves[0].quadrature_points == 1
        if is_laplace and layout.latent_count <= MAX_DENSE_SIZE:
            yield Fallbacks(general=True, dense=True)
        if can_difference:
            yield Fallbacks(differences=True)
        yield Fallbacks(general=True, literal=True)
        yield Fallbacks(verify_all=True)


def _find_mismatch(
    evaluate: Evaluate,
    expansion: Expansion,
    precision: float,
    tolerance: float,
    measure_rounding: Callable[[], float],
) -> Mismatch | None:
    """Return what the values of `evaluate` contradict, beyond rounding and truncation error.

    `precision` is the relative error of a term. `tolerance` is relative for the curvature, and for
    the slope a distance in standard errors. `measure_rounding` bounds the error of the total from
    the function's operations, and is called only if the first test fails.
    """
    step = _choose_step(_ROUNDING_FACTOR * precision * abs(expansion.value), tolerance)
    totals, magnitudes = evaluate(expansion.point + _SIGNS * step * expansion.direction).T.tolist()
    noise = _ROUNDING_FACTOR * precision * magnitudes[0]
    if not (math.isfinite(totals[0]) and math.isfinite(expansion.value)):
        is_equal = math.isfinite(totals[0]) == math.isfinite(expansion.value)
        return None if is_equal or math.isinf(measure_rounding()) else Mismatch.VALUE
    error = abs(totals[0] - expansion.value) - expansion.lag - noise
    has_equal_value = error <= _FIRST_VALUE_TOLERANCE * magnitudes[0]
    slope, curvature = _differentiate(totals, step)
    slope_limit, curvature_limit = _compute_limits(expansion, tolerance, noise, step)
    # A comparison with NaN, from a step outside the support, is evidence of nothing.
    is_off = abs(slope - expansion.slope) > slope_limit
    is_off |= abs(curvature - expansion.curvature) > curvature_limit
    if has_equal_value and not is_off:
        return None
    noise = max(noise, _measure_noise(evaluate, expansion.point), measure_rounding())
    if error > _VALUE_TOLERANCE * magnitudes[0] + _NOISE_FACTOR * noise + _MIN_ERROR:
        return Mismatch.VALUE
    return _compare_derivatives(evaluate, expansion, tolerance, noise)


def _choose_step(noise: float, tolerance: float) -> float:
    """Return the shortest step at which `noise` leaves the curvature within `tolerance`."""
    step = math.sqrt(4 * noise / tolerance) if math.isfinite(noise) else 0.0
    return min(max(step, _FIRST_STEP), _MAX_STEP)


def _differentiate(totals: list[float], step: float) -> tuple[float, float]:
    centre, forward, backward = totals
    return (forward - backward) / (2 * step), ((forward - centre) + (backward - centre)) / step**2


def _compute_limits(
    expansion: Expansion, tolerance: float, noise: float, step: float
) -> tuple[float, float]:
    """Return by how much a difference may miss the slope, and the curvature."""
    curvature = 1.0 if math.isnan(expansion.curvature) else abs(expansion.curvature)
    fraction = tolerance + 10 * math.sqrt(expansion.lag)
    return (
        fraction * (abs(expansion.slope) + math.sqrt(curvature)) + noise / step,
        fraction * curvature + 4 * noise / step**2 + expansion.curvature_rounding,
    )


def _measure_noise(evaluate: Evaluate, point: np.ndarray) -> float:
    """Return the roughness of the total, which also shows the error of loops and callbacks."""
    weights = get_generic_vector(len(point)) * math.sqrt(len(point))
    totals = np.array([evaluate(point * (1 + _SIGNS * h * weights))[:, 0] for h in _NOISE_STEPS])
    changes = totals[:, 1:] - totals[:, :1]
    # At the edge of the support only one side is finite.
    roughness = np.where(np.isfinite(changes), changes, 0.0).sum(axis=1)
    return float(np.abs(roughness).max())


def _compare_derivatives(
    evaluate: Evaluate, expansion: Expansion, tolerance: float, noise: float
) -> Mismatch | None:
    """Return a mismatch if finite differences at several steps agree, but not with `expansion`.

    Noise, truncation error and a kink each make the differences vary with the step.
    """
    unit = min(_choose_step(noise, tolerance), _MAX_STEP / max(_STEP_MULTIPLES))
    steps = [unit * multiple for multiple in _STEP_MULTIPLES]
    points = (expansion.point + _SIGNS * step * expansion.direction for step in steps)
    totals = (evaluate(array)[:, 0].tolist() for array in points)
    estimates = np.array(list(map(_differentiate, totals, steps)))
    errors = np.abs(estimates - (expansion.slope, expansion.curvature)).min(axis=0)
    spreads = np.ptp(estimates, axis=0)
    limits = np.array(_compute_limits(expansion, tolerance, noise, steps[1]))
    is_slope_off, is_curvature_off = errors > limits + _CONVERGENCE_FACTOR * spreads
    # Across a kink the differences converge to the mean of two slopes, with a diverging curvature.
    if is_slope_off and errors[0] > limits[0] + steps[-1] * spreads[1]:
        return Mismatch.GRADIENT
    return Mismatch.HESSIAN if is_curvature_off else None
