"""The limits of a fit's first solve, after which the diagnosis takes over."""

from ..backends.protocol import Evaluator
from ..solvers.newton import SolverOptions

# A healthy fit needs far fewer. One that takes more is better served by the fallback solvers.
_MAX_INITIAL_STEPS = 60
# A nonlinear regression that runs for longer often ends at a poor local maximum.
_MAX_REGRESSION_STEPS = 40
# Separation shows after this many, while the log-likelihood is still far above its rounding error.
_MAX_STALLED_STEPS = 4


def get_initial_options(evaluator: Evaluator, tol: float, max_steps: int) -> SolverOptions:
    step_count = _MAX_REGRESSION_STEPS if evaluator.is_nonlinear_regression else _MAX_INITIAL_STEPS
    return SolverOptions(tol, min(max_steps, step_count), _MAX_STALLED_STEPS)
