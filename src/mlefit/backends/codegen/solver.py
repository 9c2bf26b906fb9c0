"""Generate the Newton solver of any objective, for requests that fill the lanes a tile at a time.

    solve(prepare, evaluate, context, scratch, requests, outputs, settings, stop, first, end, count)

For each tile it calls `prepare(context, scratch, dataset indices)` once, and at each step
`evaluate(context, scratch, point, derivatives)`, whose last arguments are arrays of vectors. The
derivatives are the value, the gradient, and the lower triangle of the Hessian by rows. The solver
is therefore compiled once for all models that have the same coordinates.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import jax
import numpy as np
from jax import Array

from ...ir.opcodes import FLOAT
from ...solvers.bounds import Box
from ...solvers.modified_cholesky import EliminationOrder
from ...solvers.newton import SolverOptions, list_solution_shapes, maximise
from ...solvers.objective import Derivatives, StatefulObjective
from ...solvers.screen import is_regular
from .arithmetic import ArithmeticBuilder
from .builder import INTEGER, Operand, Operands
from .scalarize import FlatFunction, Scalarizer

# The solver's code grows as the cube of the coordinate count.
MAX_COORDINATE_COUNT = 12
SETTING_COUNT = len(SolverOptions._fields) + 1


def count_derivatives(size: int) -> int:
    return 1 + size + size * (size + 1) // 2


@cache
def list_output_shapes(size: int) -> Sequence[tuple[int, ...]]:
    """Return the shape of each field of a `Solution`, and last that of the screen's verdict."""
    return *list_solution_shapes(size), ()


def _trace_solver(size: int, order: EliminationOrder) -> FlatFunction:
    shapes = (), (size,), (size, size)
    point: Derivatives = Derivatives._make(jax.ShapeDtypeStruct(shape, float) for shape in shapes)

    def solve(count: Array, x: Array, lower: Array, upper: Array, *settings: Array) -> tuple:
        objective = StatefulObjective.from_function(lambda x: jax.pure_callback(print, point, x))
        box = Box(lower, upper)
        solution = maximise(objective, x, box, count, SolverOptions._make(settings), order)
        return solution, is_regular(solution, box)

    return FlatFunction.trace(solve, (), *[(size,)] * 3, *[()] * (SETTING_COUNT - 1))


@lru_cache(maxsize=64)
def generate_solver(size: int, order: EliminationOrder, width: int, is_shared: bool) -> str:
    """Return the function `solve` for `size` coordinates, on vectors of `width` lanes.

    It runs the requests from `first` to `end`, of `count` in all, and returns early once the word
    `stop` is not 0. `requests` holds the number of boxes, which is `count` or 1, and then arrays of
    the dataset indices, the term counts, the starts, the lower bounds and the upper bounds.
    If `is_shared`, all lanes work on one request. `settings` holds the options and the sign of the
    objective. `outputs` has an array for each of `list_output_shapes`. All are floats.
    """
    # Scheduling for one model of processor adds a quarter to its compile time, and gains nothing.
    builder = ArithmeticBuilder("solve", ["ptr"] * 8 + ["i64"] * 3, width, '"tune-cpu"="generic"')
    prepare, evaluate, context, scratch, requests, outputs, settings, stop, first, end, count = (
        builder.parameters
    )
    field_sizes, request_size = list(map(math.prod, list_output_shapes(size))), 3 * size + 2
    buffer = builder.allocate(max(request_size, sum(field_sizes)))
    point, derivatives = builder.allocate(size), builder.allocate(count_derivatives(size))
    *options, sign = (
        builder.broadcast(builder.load(builder.offset(settings, k, "double"), "double"), FLOAT)
        for k in range(SETTING_COUNT)
    )

    box_count = builder.emit(f"fptosi {builder.load(requests, 'double')} to i64", "i64")
    starts = builder.offset(requests, 1, "double")
    boxes = builder.offset(starts, builder.compute_word("mul", count, size + 2), "double")

    def is_stopped() -> Operand:
        flag = builder.emit(f"load volatile i64, {stop}", "i64", is_pure=False)
        return builder.compute_word("icmp ne", flag, 0)

    def call_objective(x: Operands) -> Operands:
        builder.store_vectors(x, point)
        builder.invoke(evaluate, context, scratch, point, derivatives)
        loaded = builder.load_vectors(derivatives, count_derivatives(size))
        value, *rest = (builder.apply("mul", sign, operand) for operand in loaded)
        rows, columns = np.indices((size, size)).reshape(2, -1)
        high, low = np.maximum(rows, columns), np.minimum(rows, columns)
        return [value, *rest[:size], *(rest[size + k] for k in high * (high + 1) // 2 + low)]

    def solve_tile(state: Operands) -> Operands:
        start, previous = state

        def locate_request(lane: Operand) -> Operand:
            request = start if is_shared else builder.compute_word("add", start, lane)
            return builder.compute_word("smin", request, builder.compute_word("sub", end, 1))

        def locate_box(lane: Operand) -> Operand:
            last = builder.compute_word("sub", box_count, 1)
            return builder.compute_word("smin", locate_request(lane), last)

        _transpose(builder, buffer, starts, [1, 1, size], count, locate_request, False)
        bounds = builder.offset(buffer, size + 2)
        _transpose(builder, bounds, boxes, [size, size], box_count, locate_box, False)
        index, *inputs = builder.load_vectors(buffer, request_size)
        indices = builder.emit(f"fptosi {index} to {builder.get_type(INTEGER)}", INTEGER)
        builder.store(indices, point)
        is_new = builder.test_any(builder.apply("ne", indices, previous))
        builder.invoke_if(is_new, prepare, context, scratch, point)
        scalarizer = Scalarizer(builder, call_objective, is_stopped)
        solution = scalarizer.emit(_trace_solver(size, order), inputs + options)
        builder.store_vectors([builder.convert(x, FLOAT) for x in solution], buffer)
        _transpose(builder, buffer, outputs, field_sizes, count, locate_request, True)
        return [builder.compute_word("add", start, 1 if is_shared else width), indices]

    def has_tile(state: Operands) -> Operand:
        return builder.test_unless(builder.compute_word("icmp slt", state[0], end), is_stopped())

    builder.run_while([first, builder.lift(-1, INTEGER)], has_tile, solve_tile)
    return str(builder)


def _transpose(
    builder: ArithmeticBuilder,
    vectors: Operand,
    matrices: Operand,
    widths: Sequence[int],
    row_count: Operand,
    locate_row: Callable[[Operand], Operand],
    is_store: bool,
) -> None:
    """Copy between each lane of `vectors` and its row of consecutive `matrices` of `widths`."""
    compute = builder.compute_word

    def copy_lane(lane: Operand, _: Operands) -> Operands:
        first_column = 0
        for width in widths:
            row = compute("mul", locate_row(lane), width)
            start = compute("add", compute("mul", row_count, first_column), row)
            source = builder.offset(builder.offset(vectors, first_column), lane, "double")
            target = builder.offset(matrices, start, "double")
            for k in range(width):
                pointers = builder.offset(source, k), builder.offset(target, k, "double")
                read, write = pointers if is_store else pointers[::-1]
                builder.store(builder.load(read, "double"), write)
            first_column += width
        return []

    builder.run_range(0, builder.width, [], copy_lane)
