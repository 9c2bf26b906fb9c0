"""Every translation and analysis against JAX's own evaluation, on generated programs.

Derivatives are compared along random directions, and no verification takes part. For a long run,
which prints the counts and every failure: `python tests/ir/test_generated_programs.py
COUNT SEED`, with `tests` on PYTHONPATH.
"""

import collections
import gc
import sys
import zlib
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from program_generator import (
    CONFIGURATIONS,
    ROW_COLUMNS,
    Generator,
    compile_program,
    simulate_data,
)

from mlefit.backends.codegen.binding import SolverCall
from mlefit.backends.codegen.support import plan_program
from mlefit.backends.llvm.executable import Executable
from mlefit.backends.xla import autodiff
from mlefit.backends.xla.laplace.joint import JointDensity
from mlefit.backends.xla.objective import DirectObjective
from mlefit.ir.kernel import find_kernel
from mlefit.options import FitOptions
from mlefit.solvers.bounds import Box
from mlefit.solvers.newton import SolverOptions
from mlefit.tracing import row_dependence
from mlefit.tracing.padding import prove_padding
from mlefit.tracing.runtime_checks import RuntimeChecks
from mlefit.tracing.sparsity import HessianSparsity
from mlefit.tracing.trace import trace_program

PADDED_ROW_COUNT = 40


@st.composite
def draw_program(draw, configurations):
    configuration = draw(st.sampled_from(configurations))
    random = draw(st.randoms(use_true_random=True))
    return Generator(random, configuration).generate_program(), configuration


def differentiate_twice(function, x, first, second):
    """Return the terms, their derivatives along `first`, and those derivatives along `second`."""
    (terms, first_order), (_, second_order) = jax.jvp(
        lambda x: jax.jvp(function, (x,), (first,)), (x,), (second,)
    )
    return np.array([terms, first_order, second_order])


def flatten_terms(outputs):
    return jnp.concatenate([jnp.ravel(output) for output in outputs])


class ProgramCase:
    """One program with its data, and JAX's results for it."""

    def __init__(self, source, configuration):
        self.configuration, self.is_extreme = configuration, "BIG" in source or "SHIFT" in source
        self.rng = rng = np.random.default_rng(zlib.crc32(source.encode()))
        self.data = simulate_data(rng, configuration)
        self.function = compile_program(source, configuration, is_extreme=True)
        self.moderate_function = compile_program(source, configuration, is_extreme=False)
        self.p, self.u = rng.normal(size=configuration.parameter_count), self.data["w"] / 2
        self.x = jnp.asarray(self.u if configuration.has_latent else self.p)
        self.directions = [jnp.asarray(rng.normal(size=len(self.x))) for _ in range(2)]
        self.expected = differentiate_twice(self.compute_terms, self.x, *self.directions)

    def compute_terms(self, x, data=None):
        p, u = (jnp.asarray(self.p), x) if self.configuration.has_latent else (x, None)
        data = jax.tree.map(jnp.asarray, data or self.data)
        return flatten_terms(self.moderate_function(p, data, u))

    def call_function(self, p, *arguments):
        u = arguments[0] if self.configuration.has_latent else None
        return self.function(p, dict(zip(self.data, arguments[-len(self.data) - 1 :])), u)

    def get_types(self, row_count):
        latent = [self.u] * self.configuration.has_latent
        shapes = [
            ((row_count, *array.shape[1:]) if name in ROW_COLUMNS else array.shape, array.dtype)
            for name, array in self.data.items()
        ]
        shapes = [*((array.shape, float) for array in [self.p, *latent]), *shapes, ((), int)]
        return [jax.ShapeDtypeStruct(*pair) for pair in shapes]

    def trace_rows(self, row_count, padding=None):
        """Return the program, and its inputs with the last row repeated up to `row_count`."""
        latent, real_count = (1,) * self.configuration.has_latent, self.configuration.row_count
        types, nonnegative = self.get_types(row_count), (False,) * len(self.p)
        program, constants = trace_program(self.call_function, types, nonnegative, padding, latent)
        rows = np.minimum(np.arange(row_count), real_count - 1)
        columns = [a[rows] if name in ROW_COLUMNS else a for name, a in self.data.items()]
        arguments = [*constants, *columns, real_count]
        return program, [jnp.asarray(arguments[k]) for k in program.input_indices]

    def assert_terms(self, actual):
        scale = 1 + np.abs(self.expected).max(axis=1, keepdims=True)
        np.testing.assert_allclose(actual / scale, self.expected / scale, rtol=0, atol=1e-8)

    def assert_totals(self, actual):
        scale = 1 + np.abs(self.expected).sum(axis=1)
        np.testing.assert_allclose(actual / scale, self.expected.sum(axis=1) / scale, 0, 1e-8)

    def assert_derivatives(self, value, gradient, hessian):
        first, second = map(np.asarray, self.directions)
        directional, curvature = np.asarray(gradient) @ first, first @ np.asarray(hessian) @ second
        self.assert_totals(np.array([value, directional, curvature]))


def check_kernel(case, program, inputs, counts):
    compare_derivatives(
        case, DirectObjective(program).bind_derivatives(inputs, None)(case.x), counts
    )


def compare_derivatives(case, derivatives, counts):
    """Compare a kernel with JAX, unless it overflows, where a fit would fall back to autodiff."""
    if case.is_extreme and not all(np.isfinite(part).all() for part in derivatives):
        counts["kernel overflow"] += 1
    else:
        case.assert_derivatives(*derivatives)


def check_generated_code(case, program, inputs, counts, padding=None):
    """Compare the LLVM backend with JAX, with datasets in the lanes and with rows in them."""
    if isinstance(program.analyse(plan_program), str):
        return
    model = SimpleNamespace(
        program=program,
        layout=SimpleNamespace(coordinate_count=len(case.p), has_bounds=False),
        is_per_dataset=(False,) * len(inputs),
        specs=[SimpleNamespace(shape=(PADDED_ROW_COUNT,), is_ragged=True)],
        padding=padding,
        total_row_count=0,
    )
    options = FitOptions(is_batch=bool(case.rng.integers(2)))
    executable, lengths = Executable(model, options), np.array([case.configuration.row_count])
    arrays, _ = executable.load_arrays(list(map(np.asarray, inputs)), 1, options.timer)
    x, box = case.p[None], Box(case.p[None] - np.inf, case.p[None] + np.inf)
    call = SolverCall(np.zeros(1, int), x, box, np.ones(1), SolverOptions(1, 0, 1), 1.0)
    bound = executable.bind(model, arrays, lengths, options.timer)
    solution = bound.solve(call, np.zeros(1, int)).solution
    compare_derivatives(case, [array[0] for array in solution[1:4]], counts)
    counts["generated code"] += 1


def differentiate_with_autodiff(case, program, inputs):
    outputs = autodiff.bind_outputs(program, inputs)
    return differentiate_twice(lambda x: flatten_terms(outputs(x)), case.x, *case.directions)


def check_padding(case, counts):
    padding = prove_padding(case.call_function, case.get_types)
    if padding and padding.min_row_count <= case.configuration.row_count:
        program, inputs = case.trace_rows(PADDED_ROW_COUNT, padding)
        if find_kernel(program):
            check_kernel(case, program, inputs, counts)
        else:
            case.assert_totals(differentiate_with_autodiff(case, program, inputs).sum(axis=1))
        check_generated_code(case, program, inputs, counts, padding)
        counts["padded"] += 1


def check_independence(case, program, counts):
    """Assert that new data in one row change one row of terms, if independence is proved."""
    row_count = case.configuration.row_count
    arrays = program.analyse(row_dependence.find_row_arrays, row_count, ())
    is_proved = program.analyse(row_dependence.proves_independence, row_count, arrays)
    if is_proved and row_count > 1 and program.outputs[0].shape[:1] == (row_count,):
        other = simulate_data(case.rng, case.configuration)
        changed = {k: np.concatenate([other[k][:1], case.data[k][1:]]) for k in ROW_COLUMNS}
        size = np.prod(program.outputs[0].shape)
        change = np.asarray(case.compute_terms(case.x, case.data | changed)) - case.expected[0]
        assert (np.abs(change[:size]) > 1e-10).reshape(row_count, -1).any(axis=1).sum() <= 1
        counts["independent"] += 1


def check_latent_structure(case, program, inputs):
    joint = JointDensity(program, HessianSparsity(program), inputs)
    value, gradient, (blocks, _, corner) = joint.differentiate(jnp.asarray(case.p), case.x)
    case.assert_derivatives(value, gradient, np.diag(blocks[0, 0]) if blocks.size else corner)


def check_program(source, configuration, counts):
    with jax.enable_x64(True):
        case = ProgramCase(source, configuration)
        if not np.isfinite(case.expected).all():
            counts["not finite in JAX"] += 1
            return
        program, inputs = case.trace_rows(configuration.row_count)
        variables = [jnp.asarray(case.p), *[case.x] * configuration.has_latent]
        assert not program.analyse(RuntimeChecks).has_violation(
            [*variables, *inputs], jnp.array(True)
        )
        if configuration.has_latent and "while_loop" in source:
            counts["unsupported"] += 1  # since the modes are found in reverse mode
            return
        if configuration.has_latent:
            check_latent_structure(case, program, inputs)
            counts["latent"] += 1
            return
        case.assert_terms(differentiate_with_autodiff(case, program, inputs))
        counts["scores"] += 1
        if find_kernel(program):
            check_kernel(case, program, inputs, counts)
            counts["kernel"] += 1
        check_generated_code(case, program, inputs, counts)
        check_independence(case, program, counts)
        check_padding(case, counts)


def given_generated_programs(count, random_seed, configurations=CONFIGURATIONS):
    options = settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(random_seed)(options(given(draw_program(configurations))(test)))


@pytest.mark.slow
def test_generated_programs_match_jax():
    counts = collections.Counter()
    given_generated_programs(12, 0, CONFIGURATIONS[:1])(
        lambda program: check_program(*program, counts)
    )()
    assert counts["kernel"] and counts["padded"] and counts["generated code"]


def run_fuzzer(count, random_seed):
    counts, seen = collections.Counter(), set()
    gc.set_threshold(100_000)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)

    # One configuration a process, since each new shape costs a compilation of every primitive.
    @given_generated_programs(
        count, random_seed, [CONFIGURATIONS[random_seed % len(CONFIGURATIONS)]]
    )
    def check_and_continue(program):
        if program not in seen:
            seen.add(program)
            try:
                check_program(*program, counts)
            except Exception as error:
                counts["failed"] += 1
                print(f"FAILED {program!r}\n  {' '.join(repr(error).split())[:400]}", flush=True)

    check_and_continue()
    print(f"{len(seen)} distinct programs: {dict(counts)}")
    return counts["failed"]


if __name__ == "__main__":
    sys.exit(bool(run_fuzzer(*map(int, sys.argv[1:]))))
