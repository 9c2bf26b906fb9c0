"""The memory that generated code reads: the caller's arrays, a context of words, and scratch.

Row counts, addresses and strides are all words of the context, so no code depends on them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.context import Element
from ...ir.kernel import LoweredProgram
from ...ir.nodes import Node
from ...ir.opcodes import Opcode
from ...tracing.program import Value

# The lanes of a stage of a loop, which is enough independent work to hide the latency of each.
STAGE_WIDTH = 16
# From this many rows on, the solver is a small part of the work, and a dataset in each lane would
# only multiply the scratch. A chunk would also hold too few datasets to occupy a GPU.
_MIN_LONG_ROW_COUNT = 1024
# A thread that shares a dataset takes at least this many rows, which outweigh the common sums.
_MIN_PART_ROW_COUNT = 32


class Lanes(NamedTuple):
    """How a function is vectorised."""

    width: int
    splits_rows: bool  # so that the lanes share one dataset, in place of having one each
    scratch_stride: int = 1  # in vectors. Threads of a GPU interleave their scratch.


class Header[Word](NamedTuple):
    """The first words of a context."""

    part_index: Word  # of the rows of one dataset, which several threads divide
    part_count: Word
    combine: Word  # a function (part index, array, length) that sums an array over the parts
    lengths: Word  # an array with the row count of each dataset, if they are padded


class DomainWords[Word](NamedTuple):
    """The words of one domain, whose longest axis is the outermost."""

    size: Word  # of that axis
    deficit: Word  # by which it is shorter than a padded dataset, so that it can end with its rows
    first_vector: Word  # of its columns in the scratch


class ArrayWords[Word](NamedTuple):
    """The words of one array. Strides are in bytes."""

    address: Word
    dataset_stride: Word  # 0 if all datasets share the array
    starts: Word  # for segments of a long array: the first row of each dataset
    order: Word  # and the permutation of the rows
    strides: Sequence[Word]


class ArrayFormat(NamedTuple):
    """What the code that reads an array is compiled for."""

    dtype: np.dtype
    is_segmented: bool = False
    is_permuted: bool = False


class MemoryPlan:
    """The arrays that a kernel reads, and the scratch in which it keeps its data-only nodes.

    The scratch is an array of vectors: the longest dataset's row count, then `scalars`, then for
    each domain its `columns`, row by row.
    """

    def __init__(self, lowered: LoweredProgram) -> None:
        self.lowered, (self.kernel, bindings, _) = lowered, lowered
        self.data_ops, elements = bindings.data_ops, list(bindings.columns)
        self.elements: dict[Node, Element] = {
            node: elements[node.immediates[0]]
            for node in self.kernel.nodes
            if node.opcode is Opcode.COLUMN
        }
        self.arrays: list[Value] = list(dict.fromkeys(x.value for x in self.elements.values()))
        self.row_shapes = dict(enumerate(bindings.domains, 1))
        hoisted = [node for node in self.kernel.hoisted_nodes if node.constant is None]
        self.scalars = [node for node in hoisted if not node.is_rowwise]
        self.columns = {k: [node for node in hoisted if node.domain == k] for k in self.row_shapes}
        row_counts = {k: math.prod(shape) for k, shape in self.row_shapes.items()}
        self.max_row_count = max(row_counts.values(), default=0)
        # Whether lanes or threads divide the rows of each dataset, even in a batch.
        self.has_long_datasets = (
            self.max_row_count >= _MIN_LONG_ROW_COUNT and not self.kernel.states
        )
        part_count = self.max_row_count // _MIN_PART_ROW_COUNT
        self.max_part_count = part_count if self.has_long_datasets else 1
        # The number of operations in one evaluation.
        self.work = sum(row_counts.get(x.domain, 1) for x in self.kernel.nodes if x.is_varying)

    def count_inner_rows(self, domain: int) -> int:
        """Return the number of rows for each position along the longest axis of `domain`."""
        return math.prod(sorted(self.row_shapes[domain])[:-1])

    def parse_context[Word](
        self, words: Iterator[Word]
    ) -> tuple[Header[Word], dict[int, DomainWords[Word]], dict[Value, ArrayWords[Word]]]:
        """Take the words of a context from `words`, in the order in which they are stored."""

        def take(count: int) -> list[Word]:
            return [next(words) for _ in range(count)]

        header = Header(*take(len(Header._fields)))
        domains = {k: DomainWords(*take(len(DomainWords._fields))) for k in self.row_shapes}
        arrays: dict[Value, ArrayWords[Word]] = {
            value: ArrayWords._make([*take(len(ArrayWords._fields) - 1), take(len(value.shape))])
            for value in self.arrays
        }
        return header, domains, arrays
