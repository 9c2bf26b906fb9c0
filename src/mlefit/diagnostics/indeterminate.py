"""Detect derivatives that are NaN throughout a region, and request the guards that remove them."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backends.chunk import Chunk
from ..backends.protocol import Backend
from ..linalg import get_generic_vector
from ..options import Fallbacks, RefitRequired
from ..solvers.bounds import Box
from ..tracing.derivative_guards import guard_program
from ..tracing.jax_errors import DifferentiationError, try_methods
from ..tracing.program import Program

# Of the points tested, from the start. The first leaves an isolated singularity, as |x| has at 0.
# The others look for finite terms, if those that matter have no value at the start.
_SPREADS = (1e-3, 2.0, -2.0, 8.0, -8.0)
# Any other dataset that needs the guards will have no valid start, and be tested for that reason.
_MAX_DATASET_COUNT = 8


def request_guards(backend: Backend, chunk: Chunk, is_suspect: np.ndarray, has_value: bool) -> None:
    """Raise `RefitRequired` if a finite term has no derivative near the start of a suspect fit."""
    model = backend.model
    fallbacks = Fallbacks(guarded=True, inlined=model.fallbacks.guarded)
    is_exhausted = model.fallbacks.inlined or (
        fallbacks.inlined and not model.overrides_derivatives
    )
    if is_exhausted or not is_suspect.any():
        return
    if model.total_row_count:  # The rows of a streamed dataset are not in `chunk`.
        raise RefitRequired(fallbacks)
    weights = get_generic_vector(size := chunk.x.shape[1]) * size**0.5
    for k in np.flatnonzero(is_suspect)[:_MAX_DATASET_COUNT].tolist():
        inputs = chunk.get_dataset(model, backend.shared, k).program_inputs
        modes = chunk.inputs[-1][k] if model.layout.latent_leaves else np.empty(0)
        modes = modes + _SPREADS[0] * get_generic_vector(len(modes))
        box = Box(chunk.lower[k], chunk.upper[k])
        for spread in _SPREADS[: 1 if has_value else None]:
            x = box.constrain(box.unconstrain(chunk.x[k], xp=np) + spread * weights, np)
            variables = model.split_variables(np.where(np.isfinite(x), x, chunk.x[k]), modes)
            if _has_derivatives(model.program, variables, inputs) is not False:
                continue
            # The body of a function with a custom rule may have no derivative at all.
            if not fallbacks.inlined or _has_derivatives(
                model.program.analyse(guard_program, True), variables, inputs
            ):
                raise RefitRequired(fallbacks)


def _has_derivatives(program: Program, variables: list, inputs: list) -> bool | None:
    """Return whether the finite terms have finite derivatives, or None if JAX cannot take them."""

    def run(is_forward: bool) -> bool:
        function = partial(_differentiate_finite_terms, program, is_forward)
        jit = partial(jax.jit, function, compiler_options={"xla_backend_optimization_level": 0})
        compiled = program.compiled.get_or_create(("indeterminate", is_forward), jit)
        return all(np.isfinite(array).all() for array in compiled(variables, inputs))

    try:
        return try_methods(run, [True, False])
    except DifferentiationError:  # which includes a callback that rejects this point
        return None


def _differentiate_finite_terms(
    program: Program, is_forward: bool, variables: list[Array], inputs: list[Array]
) -> Sequence[Array]:
    """Return two directional derivatives of the sum of the finite terms, or else its gradient."""

    def compute_total(variables: list[Array]) -> Array:
        arrays = program.evaluate(variables + inputs)
        terms = [arrays[output].astype(float) for output in program.outputs]
        return sum((jnp.where(jnp.isfinite(x), x, 0.0).sum() for x in terms), jnp.zeros(()))

    def differentiate(variables: list[Array]) -> Array:
        return jax.jvp(compute_total, [variables], [direction])[1]

    if not is_forward:
        return jax.grad(compute_total)(variables)
    direction = list(map(jnp.ones_like, variables))
    return jax.jvp(differentiate, [variables], [direction])
