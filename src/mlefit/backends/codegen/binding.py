"""Bind generated code, for any device, to the arrays of one call."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from ...data.segments import Rows, Segments
from ...ir.kernel import order_coordinates
from ...options import FitOptions, StageTimer
from ...solvers.bounds import Box
from ...solvers.modified_cholesky import EliminationOrder
from ...solvers.newton import Solution, SolverOptions
from ...tracing.program import Value, widen_dtype
from ...tracing.traced_model import TracedModel
from ..chunk import unpack_solution
from .builder import ELEMENT_TYPES
from .memory import STAGE_WIDTH, ArrayFormat, ArrayWords, DomainWords, Lanes, MemoryPlan
from .missing import add_missing_check
from .preprocessing import Preprocessor
from .solver import list_output_shapes
from .support import plan_program

# The deficit of a domain that is never shortened.
_NO_DEFICIT = -(1 << 62)


def get_address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


class KernelArray(NamedTuple):
    """The `rows` that hold `value` for `dataset_count` datasets, or if that is None for all."""

    rows: Rows
    value: Value
    dataset_count: int | None


def get_rows(known: Mapping[Value, Rows], value: Value) -> Rows:
    return known[value] if value in known else np.asarray(value.constant)


class StoredArray(NamedTuple):
    """An array as generated code reads it, with the `buffers` that must outlive its `words`."""

    format: ArrayFormat
    words: ArrayWords[int]
    buffers: list[np.ndarray]

    @staticmethod
    def describe(array: Rows, value: Value, count: int | None) -> "StoredArray":
        """Describe `array`, which holds `value` for `count` datasets, or if None for all."""
        # Every index in the code is within the shape of `value`.
        assert array.shape == (value.shape if count is None else (count, *value.shape))
        if array.dtype not in ELEMENT_TYPES:  # such as float16, or another byte order
            array = np.asarray(array, widen_dtype(value.dtype))
        if not isinstance(array, Segments):
            array = np.asarray(array)
            dataset_stride, *strides = (0,) * (count is None) + array.strides
            words = ArrayWords(get_address(array), dataset_stride, 0, 0, strides)
            return StoredArray(ArrayFormat(array.dtype), words, [array])
        is_permuted = array.order is not None
        starts, order = (
            np.ascontiguousarray(x, np.int64)
            for x in (array.starts, array.order if is_permuted else ())
        )
        addresses = get_address(array.values), 0, get_address(starts), get_address(order)
        words = ArrayWords(*addresses, array.values.strides)
        return StoredArray(
            ArrayFormat(array.dtype, True, is_permuted), words, [array.values, starts, order]
        )


def flatten_words(arrays: Iterable[ArrayWords[int]]) -> list[int]:
    return [word for *fields, strides in arrays for word in (*fields, *strides)]


def describe_domains(plan: MemoryPlan, model: TracedModel, lanes: Lanes) -> tuple[list[int], int]:
    """Return the words of all domains, and the number of vectors in the scratch."""
    rows_per_vector = lanes.width if lanes.splits_rows else 1
    words, vector_count = list[int](), 1 + len(plan.scalars)
    for domain, shape in plan.row_shapes.items():
        deficit = _NO_DEFICIT
        if model.padding and max(shape) > model.padding.max_static_size:
            deficit = next(s.shape[0] for s in model.specs if s.is_ragged) - max(shape)
        words += DomainWords(max(shape), deficit, vector_count)
        vector_count += len(plan.columns[domain]) * -(-math.prod(shape) // rows_per_vector)
    # A stage of a loop may read a few rows beyond the end, whose results are ignored.
    return words, vector_count + STAGE_WIDTH // lanes.width * max(
        map(len, [[], *plan.columns.values()])
    )


def explain_unsupported(model: TracedModel) -> str | None:
    if not model.hessian:
        return 'it has cov="none"'
    if model.layout.latent_leaves:
        return "it has latent variables"
    reason = model.fallbacks.reason or model.program.analyse(plan_program)
    return f"it has {reason}" if isinstance(reason, str) else None


def get_plan(model: TracedModel) -> MemoryPlan:
    """Return the plan of a `model` that generated code supports."""
    plan = model.program.analyse(plan_program)
    assert isinstance(plan, MemoryPlan), plan
    return plan


def _checks_missing(options: FitOptions) -> bool:
    """Return whether no column may hold NaN, and the solver is the first to read the data."""
    return options.is_batch and options.missing == "raise" and options.solver == "newton"


class ProgramCode:
    """What code for any device starts from. It must not refer to `model`, which holds user data."""

    def __init__(self, model: TracedModel, options: FitOptions) -> None:
        program, plan = model.program, get_plan(model)
        order = order_coordinates(program, plan.kernel)
        self.size = model.layout.coordinate_count
        self.order = EliminationOrder(order, range(0), model.layout.has_bounds)
        self.checked_arrays: set[Value] = set()  # in which NaN makes the value NaN
        if _checks_missing(options):
            arrays = list(compress(program.inputs, model.is_per_dataset))
            plan, self.checked_arrays = add_missing_check(plan, arrays)
        self.plan, self._inputs = plan, program.inputs
        self._preprocessor = Preprocessor(program, plan, model.is_per_dataset, options.is_batch)

    @classmethod
    def get_cached(cls, model: TracedModel, options: FitOptions) -> Self:
        flags = model.layout.has_bounds, options.is_batch, _checks_missing(options)
        key = cls.__name__, model.is_per_dataset, flags
        return model.program.compiled.get_or_create(key, lambda: cls(model, options))

    def load_arrays(
        self, inputs: Sequence[Rows], count: int, timer: StageTimer
    ) -> tuple[list[KernelArray], list[np.ndarray]]:
        """Return the arrays of `count` datasets, and any flags of `RuntimeChecks.compute_flags`."""
        known, flags = dict(zip(self._inputs, inputs, strict=True)), []
        if (preprocessor := self._preprocessor).derived or preprocessor.has_checks:
            has_error, has_fill, *derived = preprocessor.run(inputs, count, timer)
            known.update(zip(preprocessor.derived, derived))
            flags = [has_error, has_fill] if preprocessor.has_checks else []
        arrays = (
            KernelArray(
                get_rows(known, value), value, count if value in preprocessor.unshared else None
            )
            for value in self.plan.arrays
        )
        return list(arrays), flags


class ScreenedSolution(NamedTuple):
    solution: Solution[np.ndarray]
    is_regular: np.ndarray


class SolverCall:
    """The arrays of one call of a generated solver. `term_counts` has one for each dataset."""

    def __init__(
        self,
        indices: np.ndarray,
        x: np.ndarray,
        box: Box,
        term_counts: np.ndarray,
        options: SolverOptions,
        sign: float,
    ) -> None:
        # Indexing raises for a dataset out of range, which native code would not notice.
        datasets = np.arange(len(term_counts))[indices]
        self.count, size = x.shape
        is_common = not (box.lower.strides[0] or box.upper.strides[0])  # as a broadcast is
        lower, upper = (bound[:1] if is_common else bound for bound in box)
        assert len(datasets) == self.count and lower.shape == upper.shape == (len(lower), size)
        assert len(lower) in (1, self.count)
        fields = [len(lower)], datasets, term_counts[datasets], x, lower, upper
        self.requests = np.concatenate(fields, axis=None, dtype=float)
        self.settings, self._shapes = np.array([*options, sign], float), list_output_shapes(size)

    def create_outputs(self) -> np.ndarray:
        """Return the solver's `outputs`, with a last word that counts the requests begun."""
        outputs = np.empty(self.output_size + 1)
        outputs[-1] = 0
        return outputs

    @property
    def output_size(self) -> int:
        return self.count * sum(map(math.prod, self._shapes))

    def unpack_outputs(self, outputs: np.ndarray) -> ScreenedSolution:
        fields, start = [], 0
        for shape in self._shapes:
            end = start + self.count * math.prod(shape)
            fields.append(outputs[start:end].reshape(self.count, *shape))
            start = end
        return ScreenedSolution(unpack_solution(fields[:-1]), fields[-1] == 1)
