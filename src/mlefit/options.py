"""The validated options of one call, with the fallbacks and the timer that accompany them."""

from __future__ import annotations

import contextlib
import numbers
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Literal, get_args

from .errors import OptionError

if TYPE_CHECKING:
    from optax import GradientTransformation

# Standard errors are then right to about seven digits, and estimates to many more.
DEFAULT_TOL = 1e-14
DEFAULT_MAX_STEPS = 2000

BackendName = Literal["auto", "llvm", "cuda", "xla"]
type Missing = str | Mapping[Hashable, str]
type CovType = str | Cluster | Hac
type Solver = str | GradientTransformation


@dataclass(frozen=True, eq=False)
class Cluster:
    """A cluster-robust covariance, with an array or a column name of `ids` for each way."""

    ids: tuple[object, ...]
    adjust: bool

    def __str__(self) -> str:
        return "cluster" if len(self.ids) == 1 else "two-way cluster"


@dataclass(frozen=True)
class Hac:
    """The Newey-West covariance."""

    lags: int

    def __str__(self) -> str:
        return f"HAC, {self.lags} lag{'s' * (self.lags != 1)}"


@dataclass(frozen=True)
class Constraint:
    """An item of `constraints=`: `function(params)` is 0, or at least 0."""

    function: Callable
    is_inequality: bool

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OptionError(f"A constraint is a function of the parameters: {self.function!r}.")


@dataclass(frozen=True)
class ConstraintSet:
    """The `items` of `constraints=`, which a result omits, and each number that they return."""

    items: tuple[Constraint, ...]
    names: tuple[str, ...]
    is_inequality: tuple[bool, ...]


@dataclass(frozen=True)
class Fallbacks:
    """Each applies to all datasets of a call. Checkpoints store the names of the fields."""

    general: bool = False  # autodiff in place of the kernel
    literal: bool = False  # JAX's special functions, which can be slow to differentiate
    dense: bool = False  # no sparsity in the Hessian of the latent variables
    unpadded: bool = False  # one compilation for each dataset length, and no streaming
    differences: bool = False  # the Hessian from finite differences of the gradient
    verify_all: bool = False  # no fallback is left, so each mismatch becomes a status
    guarded: bool = False  # no derivative for locally constant values, which 0 * inf made NaN
    inlined: bool = False  # with the guards, no custom rule of the user's, which gave NaN
    float_columns: tuple[str, ...] = ()  # integer columns whose arithmetic overflowed

    def merge(self, other: Fallbacks) -> Fallbacks:
        names = (field.name for field in fields(self) if field.name != "float_columns")
        flags = {name: getattr(self, name) or getattr(other, name) for name in names}
        columns = tuple(sorted({*self.float_columns, *other.float_columns}))
        return Fallbacks(**flags, float_columns=columns)

    @property
    def reason(self) -> str | None:
        """Why the kernel is disabled, as `Fit.path` reports it."""
        if self.differences:
            return "a mismatch between the derivatives and the values"
        return "a mismatch with JAX's own evaluation" if self.general else None


class RefitRequired(Exception):
    """A check failed in some task, and the whole call must be repeated with more fallbacks."""

    def __init__(self, fallbacks: Fallbacks) -> None:
        super().__init__(fallbacks)
        self.fallbacks = fallbacks


class StageTimer:
    """Divides the wall-clock time of a call into tracing, compiling and solving."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._intervals: list[tuple[float, float, str]] = []

    @contextlib.contextmanager
    def measure(self, stage: Literal["trace", "compile"]) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._intervals.append((start, time.perf_counter(), stage))

    def compute_timings(self) -> dict[str, float]:
        """Return the seconds in each stage so far. Overlapping intervals count once."""
        seconds, latest = {"trace": 0.0, "compile": 0.0}, self._start
        for start, end, stage in sorted(self._intervals):
            seconds[stage] += max(0.0, end - max(start, latest))
            latest = max(latest, end)
        return seconds | {"solve": time.perf_counter() - self._start - sum(seconds.values())}


@dataclass(frozen=True, eq=False)
class FitOptions:
    """The keyword arguments of `fit` and `fit_many`, and the fallbacks and timer of the call."""

    solver: Solver = "newton"
    restarts: int = 0
    seed: int = 0
    tol: float = DEFAULT_TOL
    max_steps: int = DEFAULT_MAX_STEPS
    penalty: Callable | None = None
    batch_size: int | None = None
    backend: BackendName = "auto"
    hessian: bool = True  # False for cov="none"
    missing: Missing = "raise"
    factors: Mapping[str, object] = field(default_factory=dict)  # "counts" and "weights", if given
    by: Hashable | Sequence[Hashable] | None = None
    batch_dims: int = 0  # 0 for a single dataset
    is_batch: bool = False  # so a dataset on which the user's function raises gets a status
    constraints: ConstraintSet | None = None
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    timer: StageTimer = field(default_factory=StageTimer, repr=False)

    def __post_init__(self) -> None:
        is_optax = hasattr(self.solver, "init") and hasattr(self.solver, "update")
        if not (is_optax or (isinstance(self.solver, str) and self.solver == "newton")):
            raise OptionError(
                f'`solver` is "newton" or an Optax transformation such as optax.adam(0.1), not '
                f"{self.solver!r}."
            )
        if self.backend not in get_args(BackendName):
            raise OptionError(
                f'`backend` is "auto", "llvm", "cuda" or "xla", not {self.backend!r}.'
            )
        if not (self.penalty is None or callable(self.penalty)):
            raise OptionError(
                f"`penalty` must be a function of the parameters, not {self.penalty!r}."
            )
        if self.batch_size is not None:
            if not isinstance(self.batch_size, numbers.Integral) or self.batch_size < 1:
                raise OptionError(f"`batch_size` must be a whole number, not {self.batch_size!r}.")
            if not is_optax:
                raise OptionError("`batch_size` needs an Optax solver, such as optax.adam(0.01).")
            if self.is_batch:
                raise OptionError(
                    "`batch_size` is for one large dataset, in ml.fit. Leave it out: fit_many "
                    "already reads its datasets a few at a time."
                )
        if self.constraints and (is_optax or not self.hessian):
            name = "`batch_size`" if self.batch_size else "an Optax solver" * is_optax
            raise OptionError(
                f"""`constraints` cannot be used with {name or 'cov="none"'}, since their """
                "multipliers need Newton's method and the Hessian. Leave one of the two out."
            )
        if self.restarts and not self.hessian:
            raise OptionError('`restarts` needs the Hessian. With cov="none", fit from each start.')
        for name in ("restarts", "seed", "max_steps"):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or value < 0:
                raise OptionError(f"`{name}` must be a whole number, 0 or more, not {value!r}.")
        if not (isinstance(self.tol, numbers.Real) and 0 < self.tol < 1):
            raise OptionError(f"`tol` must be above 0 and below 1, not {self.tol!r}.")

    @property
    def optax(self) -> GradientTransformation | None:
        """The first-order solver, if any. With no Hessian, L-BFGS replaces Newton's method."""
        if isinstance(self.solver, str) and not self.hessian:
            import optax

            return optax.lbfgs()
        return None if isinstance(self.solver, str) else self.solver

    @property
    def max_newton_steps(self) -> int:
        return DEFAULT_MAX_STEPS if self.optax else self.max_steps


def resolve_cov(cov: CovType, factors: Mapping[str, object], is_penalised: bool) -> CovType:
    """Validate a value of `cov=`, and return the covariance type that it selects."""
    if not isinstance(cov, Cluster | Hac) and not (
        isinstance(cov, str) and cov in ("auto", "hessian", "opg", "sandwich", "none")
    ):
        raise OptionError(
            '`cov` is "auto", "hessian", "opg", "sandwich", "none", ml.cluster(ids) or '
            f"ml.hac(lags), not {cov!r}."
        )
    if cov == "opg" and ("weights" in factors or is_penalised):
        raise OptionError('cov="opg" is not valid with `weights` or `penalty`. Use "sandwich".')
    if isinstance(cov, Hac) and "counts" in factors:
        raise OptionError("ml.hac needs one term for each point in time, and so no `counts`.")
    return ("sandwich" if "weights" in factors else "hessian") if cov == "auto" else cov
