"""The user's function, traced for one parameter layout and one dataset shape."""

from __future__ import annotations

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..data.columns import FLOAT, INTEGER, ColumnSpec
from ..data.pytree import CLUSTER_ROLES, broadcast_to_terms
from ..data.sources import Datasets
from ..errors import ModelError
from ..options import ConstraintSet, Fallbacks, FitOptions
from ..parameters import constraint_functions
from ..parameters.layout import ParameterLayout
from ..precision import find_coarsest_dtype, perturb_by_rounding
from ..trees import PyTree, TreeTemplate, split_flat
from . import latent_checks
from .derivative_guards import guard_program
from .jax_compat import ShapedArray
from .jax_errors import explain_output_shape, explain_trace_error
from .level_comparison import Categorical, compare_with_levels
from .padding import Padding, RowAxes, prove_padding
from .program import Program, Value
from .reference import Reference, list_rounded_constants
from .sparsity import HessianSparsity
from .static_checks import find_broadcast_column, overrides_derivatives
from .trace import trace_program
from .traversal import Dataflow


def _describe_columns(
    datasets: Datasets, row_count: int, dtypes: list[np.dtype]
) -> tuple[ColumnSpec, ...]:
    return tuple(
        ColumnSpec(
            column.name, datasets.get_shape(k, row_count), dtype, datasets.is_shared(k),
            k in datasets.ragged_columns, column.role, column.levels, column.coarsest_dtype,
        )
        for k, (column, dtype) in enumerate(zip(datasets.columns, dtypes))
    )  # fmt: skip


def _apply_weights(outputs: list[Array], factor: Array, role: str) -> list[Array]:
    """Multiply the terms, but no scalar, by `factor`. A weight of 0 masks even a NaN."""
    shapes = [output.shape for output in outputs if output.shape]
    weights = iter(broadcast_to_terms(factor, shapes, role, jnp))
    return [
        jnp.where((weight := next(weights)) == 0, 0.0, weight * output) if output.shape else output
        for output in outputs
    ]


def sum_penalty(penalty: Callable, params: PyTree) -> Array:
    if not (parts := jax.tree.leaves(penalty(params))):
        raise ModelError("`penalty` returned nothing. It must return a number.")
    return sum(map(jnp.sum, parts), jnp.zeros(()))


class RecordedLoglik(ABC):
    """Replaces a log-likelihood that has changed since it was traced."""

    @abstractmethod
    def replay(self, model: TracedModel, variables: list, values: Array, columns: list) -> list:
        """Return the unweighted outputs for the coordinates and latent arrays in `variables`."""


@dataclass(frozen=True)
class TracedModel:
    """A function with its `program`, and the map between the program's inputs and the columns.

    The traced function takes the coordinates, any latent arrays, the values of the fixed
    parameters followed by any `LagrangianTerms`, each column, and the row count without padding.
    Equal traces share one `Program`, which caches the analyses. A pickle omits the trace, which a
    worker repeats.
    """

    loglik: Callable | RecordedLoglik
    penalty: Callable | None
    layout: ParameterLayout
    template: TreeTemplate
    specs: tuple[ColumnSpec, ...]
    hessian: bool = True
    fallbacks: Fallbacks = field(default_factory=Fallbacks)
    padding: Padding | None = None
    total_row_count: int = 0  # of a dataset that is streamed, whose blocks this model takes
    perturbed_as: np.dtype | None = None  # constants are moved by this dtype's rounding error
    constraints: ConstraintSet | None = None

    @staticmethod
    def build(
        loglik: Callable | RecordedLoglik,
        options: FitOptions,
        layout: ParameterLayout,
        datasets: Datasets,
        row_count: int,
    ) -> TracedModel:
        # Cluster ids come last and are omitted, so that they need no other compilation.
        dtypes = [column.dtype for column in datasets.columns if column.role not in CLUSTER_ROLES]
        specs, template = _describe_columns(datasets, row_count, dtypes), datasets.template
        return TracedModel(
            loglik, options.penalty, layout, template, specs, options.hessian, options.fallbacks,
            constraints=options.constraints,
        )  # fmt: skip

    def with_dtype(self, columns: list[int], dtype: np.dtype) -> TracedModel:
        specs = (s._replace(dtype=dtype) if k in columns else s for k, s in enumerate(self.specs))
        return replace(self, specs=tuple(specs))

    def with_columns_of(self, datasets: Datasets) -> TracedModel:
        """Return the model after dropped rows have changed which columns are shared or ragged."""
        return replace(self, specs=_describe_columns(datasets, 0, [s.dtype for s in self.specs]))

    def with_row_count(self, count: int, padding: Padding | None) -> TracedModel:
        specs = (s._replace(shape=(count, *s.shape[1:])) if s.is_ragged else s for s in self.specs)
        return replace(self, specs=tuple(specs), padding=padding)

    def get_unpadded(self, row_count: int) -> TracedModel:
        if row_count not in self._unpadded:
            self._unpadded[row_count] = self.with_row_count(row_count, None)
        return self._unpadded[row_count]

    @cached_property
    def _unpadded(self) -> dict[int, TracedModel]:
        return {}

    @cached_property
    def perturbed(self) -> TracedModel:
        """The model with its low-precision constants moved by their rounding error."""
        has_constants = self.constants or self.program.analyse(list_rounded_constants)
        return replace(self, perturbed_as=self.coarsest_dtype) if has_constants else self

    def with_closed_over(self, arrays: list[np.ndarray]) -> TracedModel:
        """Return the same trace, with other values for the `closed_over` arrays."""
        model = replace(self)
        vars(model).update(_trace=self._trace, closed_over=arrays)
        return model

    def __getstate__(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def _call_loglik(self, x: Array, *arguments: Array) -> list[Array]:
        """Return the weighted outputs of the user's function, and then any further terms."""
        latent = arguments[: len(self.layout.latent_leaves)]
        values, *columns, row_count = arguments[len(latent) :]
        params, data = self.layout.build_traced_tree(x, values, latent), self.template.fill(columns)
        if isinstance(self.loglik, RecordedLoglik):
            result = self.loglik.replay(self, [x, *latent], values, columns)
        else:
            pairs = zip(self.specs, columns)
            coded = [
                Categorical(spec.name, codes, spec.levels) for spec, codes in pairs if spec.levels
            ]
            with compare_with_levels(coded) if coded else contextlib.nullcontext():
                result = self.loglik(params) if data is None else self.loglik(params, data)
        outputs = [jnp.asarray(output) for output in jax.tree.leaves(result)]
        if not outputs or any(output.dtype.kind == "c" for output in outputs):
            raise ModelError(
                f"The log-likelihood returned {'complex numbers' if outputs else result}. It must "
                "return real numbers: one term for each observation, or their total."
            )
        for spec, factor in zip(self.specs, columns):
            if spec.role and latent:
                k = latent_checks.find_weighted_output(outputs, latent, factor, spec.role)
                outputs[k : k + 1] = _apply_weights([outputs[k]], factor, spec.role)
            elif spec.role:
                outputs = _apply_weights(outputs, factor, spec.role)
        outputs += [-sum_penalty(self.penalty, params)] if self.penalty else []
        if self.constraints:
            terms = values[self.layout.parameter_count :]
            outputs += [constraint_functions.sum_lagrangian_terms(self.constraints, params, terms)]
        if self.total_row_count:  # Each block contributes its fraction of a scalar.
            outputs = [y if y.shape else y * row_count / self.total_row_count for y in outputs]
        return outputs

    @property
    def value_count(self) -> int:
        """The length of the argument that holds the fixed parameters and any `LagrangianTerms`."""
        constraint_count = len(self.constraints.names) if self.constraints else 0
        return self.layout.parameter_count + 3 * constraint_count

    @cached_property
    def constraint_model(self) -> TracedModel:
        """The constraints alone, traced as a function of all the parameters."""
        assert self.constraints
        function = partial(constraint_functions.evaluate_constraints, self.constraints.items)
        layout, template = (
            self.layout.with_all_free("real"),
            TreeTemplate(jax.tree.structure(None), []),
        )
        model = TracedModel(function, None, layout, template, ())
        program = model.program
        read = {value for op in program.ops for value in op.inputs}.union(program.outputs)
        if not read.isdisjoint(program.latent):
            raise ModelError(
                "`constraints` cannot read a latent variable, which is integrated out."
            )
        return model

    def _list_argument_types(self, row_count: int | None = None) -> list[ShapedArray]:
        specs = self.specs if row_count is None else self.with_row_count(row_count, None).specs
        layout, latent = self.layout, [leaf.shape for leaf in self.layout.latent_leaves]
        shapes = (layout.coordinate_count,), *latent, (self.value_count,)
        vectors = [(shape, FLOAT) for shape in shapes]
        columns = [(spec.shape, spec.dtype) for spec in specs]
        return [ShapedArray(*pair) for pair in (*vectors, *columns, ((), INTEGER))]

    @cached_property
    def _trace(self) -> tuple[Program, list[np.ndarray]]:
        layout, dtype = self.layout, self.perturbed_as
        perturb = None if dtype is None else partial(perturb_by_rounding, dtype=dtype)
        points = tuple(leaf.quadrature_points for leaf in layout.latent_leaves)
        settings = layout.is_nonnegative, self.padding, points, self.fallbacks.literal, perturb
        types = self._list_argument_types()
        _ = self.constraints and self.constraint_model  # so that both see the same closures
        try:
            program, constants = trace_program(self._call_loglik, types, *settings)
        except Exception as error:
            raise explain_trace_error(error, layout, self.template, self.specs) from error
        return program, list(map(perturb, constants)) if perturb else constants

    @property
    def is_traceable(self) -> bool:
        """Whether the user's function accepts these dtypes and shapes."""
        try:
            return bool(self._trace)
        except Exception:
            return False

    @cached_property
    def program(self) -> Program:
        program, fallbacks = self._trace[0], self.fallbacks
        return program.analyse(guard_program, fallbacks.inlined) if fallbacks.guarded else program

    @property
    def constants(self) -> list[np.ndarray]:
        """All arrays that the function closes over."""
        return self._trace[1]

    @property
    def sparsity(self) -> HessianSparsity:
        return self.program.analyse(HessianSparsity, self.fallbacks.dense)

    @property
    def reference(self) -> Reference:
        return self.program.analyse(Reference)

    @property
    def overrides_derivatives(self) -> bool:
        return self.program.analyse(overrides_derivatives)

    @property
    def allows_kernel(self) -> bool:
        """Whether the options and the fallbacks permit symbolic derivatives."""
        return self.hessian and not (self.fallbacks.general or self.fallbacks.differences)

    @cached_property
    def closed_over(self) -> list[np.ndarray]:
        """The `constants` that the program reads, which are its first inputs."""
        return [self.constants[k] for k in self.program.input_indices if k < len(self.constants)]

    @cached_property
    def _read_arguments(self) -> list[int]:
        """Its other inputs, as indices in `specs`: -1 is the values, and len(specs) the rows."""
        offset = self.program.constant_count
        return [k - offset - 1 for k in self.program.input_indices if k >= offset]

    @cached_property
    def read_columns(self) -> list[int]:
        return [k for k in self._read_arguments if 0 <= k < len(self.specs)]

    @cached_property
    def dataset_columns(self) -> list[int]:
        """The `read_columns` that differ between datasets."""
        return [k for k in self.read_columns if not self.specs[k].is_shared]

    @cached_property
    def shared_columns(self) -> list[int]:
        return [k for k in self.read_columns if self.specs[k].is_shared]

    @cached_property
    def is_per_dataset(self) -> tuple[bool, ...]:
        """For each input of the program, and any latent state, whether it differs by dataset."""
        arguments = tuple(k not in self.shared_columns for k in self._read_arguments)
        latent_state = (True,) * bool(self.layout.latent_leaves)
        return (False,) * len(self.closed_over) + arguments + latent_state

    def order_dataset_inputs[Item](self, values: Item, columns: list, lengths: Item) -> list[Item]:
        """Return those of the per-dataset arguments that the program reads, in its order."""
        given = {-1: values, **dict(zip(self.dataset_columns, columns)), len(self.specs): lengths}
        return [given[k] for k in self._read_arguments if k in given]

    def merge_inputs[Item](self, per_dataset: Iterable[Item], shared: Iterable[Item]) -> list[Item]:
        """Interleave the per-dataset inputs with the closed-over arrays and the shared columns."""
        sources = {True: iter(per_dataset), False: iter(shared)}
        return [next(sources[flag]) for flag in self.is_per_dataset]

    @cached_property
    def dataset_input_types(self) -> list[tuple[int | str, np.dtype]]:
        """The column index or the name, and the dtype, of each per-dataset input."""
        columns = [(k, self.specs[k].dtype) for k in self.dataset_columns]
        types: list = self.order_dataset_inputs(("start", FLOAT), columns, ("lengths", INTEGER))
        return types + [("latent", FLOAT)] * bool(self.layout.latent_leaves)

    @cached_property
    def dataset_bytes(self) -> int:
        specs = (self.specs[k] for k in self.dataset_columns)
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)

    @cached_property
    def is_loaded(self) -> tuple[bool, ...]:
        """For each input of the `reference`, whether it is loaded. An unread column is not."""
        columns = (k in self.read_columns for k in range(len(self.specs)))
        return (*[True] * (len(self.constants) + 1), *columns, True)

    def get_input_index(self, column: int) -> int:
        """Return the index in the program's inputs of one of the `read_columns`."""
        return len(self.closed_over) + self._read_arguments.index(column)

    @cached_property
    def data_input_indices(self) -> tuple[int, ...]:
        """The program's inputs that are arrays of data, closed over or not, and not weights."""
        columns = (self.get_input_index(k) for k in self.read_columns if not self.specs[k].role)
        indices = *range(len(self.closed_over)), *columns
        return tuple(k for k in indices if self.program.inputs[k].shape)

    def list_source_columns(self, value: Value) -> list[int]:
        """Return the columns that a value of the program is computed from."""
        inputs = self.program.inputs
        ancestors = self.program.analyse(Dataflow).find_ancestors([value])
        return [k for k in self.read_columns if inputs[self.get_input_index(k)] in ancestors]

    def split_variables(self, x: Array | np.ndarray, modes: Array | np.ndarray) -> list:
        """Return the coordinates `x`, and each latent array from the start of the flat `modes`."""
        shapes = [leaf.shape for leaf in self.layout.latent_leaves]
        return [x, *split_flat(modes, shapes)]  # type: ignore[type-var]

    @cached_property
    def low_precision_inputs(self) -> dict[str, np.dtype]:
        """The arrays that are read and have fewer digits than float64, by their description."""
        dtypes = {self.specs[k].name: self.specs[k].coarsest_dtype for k in self.read_columns}
        for array in (*self.closed_over, *self.program.analyse(list_rounded_constants)):
            name = f"a closed-over array of shape {array.shape}"
            dtypes[name] = find_coarsest_dtype([array.dtype, dtypes.get(name)])
        return {name: dtype for name, dtype in dtypes.items() if dtype is not None}

    @cached_property
    def coarsest_dtype(self) -> np.dtype | None:
        return find_coarsest_dtype(self.low_precision_inputs.values())

    def prove_padding(self) -> Padding | None:
        return prove_padding(self._call_loglik, self._list_argument_types)

    @cached_property
    def _term_arrays(self) -> list[tuple[tuple[int, ...], RowAxes]]:
        """The shape and the padded axes of each array of terms. A latent density is not one."""
        outputs = self.program.outputs
        padded = self.padding.outputs if self.padding else [()] * len(outputs)
        arrays = [(output, axes) for output, axes in zip(outputs, padded) if output.shape]
        if self.layout.latent_leaves:
            densities = self.program.analyse(HessianSparsity, False).densities
            arrays = [(output, axes) for output, axes in arrays if output not in densities]
        return [(output.shape, axes) for output, axes in arrays]

    @property
    def term_shapes(self) -> list[tuple[int, ...]]:
        return [shape for shape, _ in self._term_arrays]

    @property
    def term_count(self) -> int:
        """The number of terms, with those of padding rows."""
        return sum(map(math.prod, self.term_shapes))

    @property
    def has_scalar(self) -> bool:
        """Whether the user's function returns a scalar that depends on the parameters."""
        outputs = self.program.outputs[: -(bool(self.penalty) + bool(self.constraints)) or None]
        return any(output.is_varying and not output.shape for output in outputs)

    def mask_real_terms(self, lengths: np.ndarray) -> np.ndarray:
        """Return for each dataset of these `lengths`, and each term, whether it is not padding."""
        if not (self.padding and self.term_count):
            return np.broadcast_to(True, (len(lengths), self.term_count))
        masks = []
        for shape, axes in self._term_arrays:
            masks.append(mask := np.ones((len(lengths), math.prod(shape)), bool))
            for axis, deficit in axes:
                mask &= np.indices(shape)[axis].ravel() < lengths[:, None] - deficit
        return np.concatenate(masks, axis=1)

    def count_real_terms(self, lengths: np.ndarray) -> np.ndarray:
        """Return the term count of each dataset, or NaN if the function returns only scalars."""
        counts = np.full(len(lengths), 0.0 if self._term_arrays else np.nan)
        for shape, axes in self._term_arrays:
            sizes = dict(enumerate(shape)) | {axis: lengths - deficit for axis, deficit in axes}
            counts += math.prod(sizes.values())
        return counts

    def check_output_shapes(self) -> None:
        """Raise if the terms have a shape that only unintended broadcasting explains."""
        if (column := self.program.analyse(find_broadcast_column)) is not None:
            names = [self.specs[k].name for k in self.list_source_columns(column)]
            raise explain_output_shape(column.shape[:1] * 2, self.specs, names)
        shapes = {value.shape for value in self.program.all_inputs}
        for shape in self.term_shapes:
            if sum(size > 1 for size in shape) > 1 and shape not in shapes:
                raise explain_output_shape(shape, [self.specs[k] for k in self.read_columns], [])
