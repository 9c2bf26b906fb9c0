"""The traced function exactly as JAX evaluates it, against which every fit is verified."""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..jax_settings import use_jax_settings
from ..precision import is_rounded
from ..trees import split_flat
from . import jax_compat
from .callbacks import widen_callbacks
from .jax_compat import BETALN_NAME, JaxprEqn, get_body, iter_equations
from .primitives import CUMULATIVE, ELEMENTWISE, REDUCTIONS, SHAPE_OPERATIONS
from .program import Environment, Program
from .trace import get_rounded_literal

_POINT_COUNT = 3  # the estimate, and one point on either side
# JAX's own error in these functions is above rounding, and we replace them with more exact ones.
_INEXACT_FUNCTIONS = {BETALN_NAME, "igamma", "igammac", "regularized_incomplete_beta"}
_INEXACT_ERROR, _EPSILON = 1e-13, float(np.finfo(float).eps)
# From this many elements in an array on, optimisation saves more than it adds to the compile time.
_MIN_OPTIMISED_SIZE = 2000
_MAX_VECTORISED_SIZE = 1 << 23  # beyond which the temporaries of all points at once are too large
_VECTORISABLE = ELEMENTWISE | SHAPE_OPERATIONS | REDUCTIONS | CUMULATIVE | {
    "bitcast_convert_type", "custom_jvp_call", "dot_general", "dynamic_slice", "gather", "iota",
    "jit",
}  # fmt: skip
_compiler = ThreadPoolExecutor(thread_name_prefix="mlefit-reference")


def _find_epsilon(equations: Iterable[JaxprEqn]) -> float:
    """Return the largest machine epsilon of the results of `equations`, and of float64."""
    avals = (var.aval for equation in equations for var in equation.outvars)
    dtypes = {getattr(aval, "dtype", bool) for aval in avals}  # A token has no dtype.
    epsilons = [float(jnp.finfo(t).eps) for t in dtypes if jnp.issubdtype(t, jnp.floating)]
    return max([_EPSILON, *epsilons])


class Reference:
    """JAX's own jaxpr of a program. No rewrite is applied to it, except that float32 is widened.

    A `point` holds the coordinates and then the flattened latent arrays. The `inputs` are the
    closed-over arrays and then the other arguments, with None for one that is not read.
    """

    def __init__(self, program: Program) -> None:
        self._jaxpr = jax_compat.convert_constvars_jaxpr(program.original)
        self._equations = list(iter_equations(self._jaxpr.eqns))
        self._constant_count = program.constant_count
        self._variable_shapes = [value.shape for value in (program.coordinates, *program.latent)]
        self._input_specs = [value.spec for value in program.all_inputs]

    @cached_property
    def _widened(self) -> Program | None:
        """The function in float64 throughout, as mlefit computes it, if JAX would use less."""
        # Its first input is taken for the coordinates, which makes no difference to the values.
        is_narrow = _find_epsilon(self._equations) > _EPSILON
        return Program(self._jaxpr, is_literal=True) if is_narrow else None

    @cached_property
    def precision(self) -> float:
        """The relative error of the value of a term."""
        names = {str(eqn.params.get("name", eqn.primitive.name)) for eqn in self._equations}
        ops = [op for op in self._widened.ops if not op.is_widened] if self._widened else []
        epsilon = _find_epsilon(iter_equations(op.equation for op in ops))
        return max(epsilon, _INEXACT_ERROR * bool(names & _INEXACT_FUNCTIONS))

    def compute_outputs(self, point: Array, inputs: Sequence[Array | None]) -> list[Array]:
        arguments = [
            jnp.zeros(spec.shape, spec.dtype) if array is None else array
            for array, spec in zip(inputs, self._input_specs, strict=True)
        ]
        split = self._constant_count
        arguments[split:split] = split_flat(jnp.asarray(point), self._variable_shapes)
        if not (program := self._widened):
            return jax_compat.jaxpr_as_fun(self._jaxpr)(*arguments)
        values = [program.coordinates, *program.all_inputs]
        arrays = Environment(zip(values, arguments)).run(program.ops)
        return [arrays[output] for output in program.outputs]

    def compute_totals(self, point: Array, inputs: Sequence[Array | None]) -> Array:
        """Return the sum of the terms, and the sum of their absolute values."""
        terms = [jnp.asarray(output, float) for output in self.compute_outputs(point, inputs)]
        return jnp.stack([sum(map(jnp.sum, terms)), sum(jnp.abs(part).sum() for part in terms)])

    @cached_property
    def differentiate(self) -> Callable[..., Array]:
        """The map from a point, a direction and the inputs to JAX's first and second derivative."""

        def differentiate_twice(point: Array, direction: Array, inputs: list) -> Array:
            def differentiate_once(x: Array) -> Array:
                return jax.jvp(lambda x: self.compute_totals(x, inputs)[0], [x], [direction])[1]

            return jnp.stack(jax.jvp(differentiate_once, [point], [direction]))

        return jax.jit(differentiate_twice, compiler_options={"xla_backend_optimization_level": 0})

    def compile(self, device: jax.Device, is_read: tuple[bool, ...]) -> Callable:
        """Compile `compute_totals` at several points, for the inputs that `is_read` marks."""
        point_size = sum(map(math.prod, self._variable_shapes))
        specs = [s if flag else None for s, flag in zip(self._input_specs, is_read, strict=True)]
        arguments = jax.ShapeDtypeStruct((_POINT_COUNT, point_size), np.float64), specs
        results = (var.aval for equation in self._jaxpr.eqns for var in equation.outvars)
        size = max((math.prod(getattr(aval, "shape", ())) for aval in results), default=0)
        options = {"xla_backend_optimization_level": 2 * (size >= _MIN_OPTIMISED_SIZE)}
        names = {equation.primitive.name for equation in self._equations}

        def evaluate_points(points: Array, inputs: list) -> Array:
            # `vmap` does the work on the data alone once, but a callback may have no rule for it.
            if size <= _MAX_VECTORISED_SIZE and names <= _VECTORISABLE:
                return jax.vmap(self.compute_totals, (0, None))(points, inputs)
            return jax.lax.map(lambda point: self.compute_totals(point, inputs), points)

        with use_jax_settings(), jax.default_device(device):
            traced = jax.jit(evaluate_points).trace(*arguments)
            if widened := widen_callbacks(traced):
                traced = jax.jit(widened).trace(*arguments)
            return traced.lower().compile(options)


def start_compiling_reference(
    program: Program, device: jax.Device, is_read: tuple[bool, ...]
) -> Future:
    """Run `Reference.compile` on another thread, to overlap the compilation of the solver."""
    return _compiler.submit(program.analyse(Reference).compile, device, is_read)


def list_rounded_constants(program: Program) -> list[np.ndarray]:
    """Return the literals and the arrays of any nested `jit` that were rounded below float64."""
    constants = []
    for equation in iter_equations(program.original.eqns):
        constants += [x for x in map(get_rounded_literal, equation.invars) if x is not None]
        if equation.primitive.name == "jit":
            constants += filter(is_rounded, get_body(equation.params).consts)
    return constants
