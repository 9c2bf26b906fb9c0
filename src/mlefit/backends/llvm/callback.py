"""Run the generated solver on an objective that Python evaluates."""

import ctypes
from collections.abc import Callable

import numpy as np

from ...solvers.bounds import Box
from ...solvers.modified_cholesky import EliminationOrder
from ...solvers.newton import Solution, SolverOptions
from ...solvers.objective import Derivatives
from ..codegen.binding import SolverCall, get_address
from ..codegen.solver import count_derivatives
from .executable import run_solver, start_compiling_solver
from .jit import start_compiling

# The context is a Python callback, and the scratch is the solver's word `stop`. Only a callback
# that completes clears that word, since ctypes discards an exception.
_CALLBACK_OBJECTIVE = """define void @evaluate(ptr %callback, ptr %stop, ptr %x, ptr %derivatives) {
    store volatile i64 1, ptr %stop
    call void %callback(ptr %x, ptr %derivatives)
    ret void
}"""
_EMPTY_PREPARE = "define void @prepare(ptr %context, ptr %scratch, ptr %indices) { ret void }"
_Callback = ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_double)] * 2)


def solve_with_callback(
    evaluate: Callable[[np.ndarray], Derivatives],
    start: np.ndarray,
    box: Box,
    term_count: float,
    options: SolverOptions,
    order: EliminationOrder,
) -> Solution:
    """Do as `maximise_from_host` does, for few coordinates, with no wait for XLA to compile."""
    size, stop, errors = len(start), np.zeros(1, np.int64), list[BaseException]()
    triangle = np.tril_indices(size)

    @_Callback
    def callback(x: ctypes.Array, derivatives: ctypes.Array) -> None:
        try:
            value, gradient, hessian = evaluate(np.array(x[:size]))
            outputs = np.concatenate([[value], gradient, hessian[triangle]], dtype=float)
            ctypes.memmove(derivatives, get_address(outputs), 8 * count_derivatives(size))
            stop[0] = 0
        except BaseException as error:
            errors.append(error)

    texts = {"prepare": _EMPTY_PREPARE, "evaluate": _CALLBACK_OBJECTIVE}
    functions = [start_compiling(text, name).result() for name, text in texts.items()]
    # `ctypes.cast` would put the callback, and so the data, in a reference cycle.
    addresses = ctypes.c_void_p.from_buffer(callback).value or 0, get_address(stop)
    box = Box(box.lower[None], box.upper[None])
    call = SolverCall(np.zeros(1, int), start[None], box, np.array([term_count]), options, 1.0)
    solver = start_compiling_solver(size, order).result()
    outputs = call.create_outputs()
    run_solver(
        call, solver, [*(function.address for function in functions), *addresses], outputs, stop
    )
    if stop[0]:  # Only a signal can raise outside the `try`.
        raise errors[0] if errors else KeyboardInterrupt
    return Solution._make(array[0] for array in call.unpack_outputs(outputs).solution)
