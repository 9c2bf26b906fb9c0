"""The traversals on which the analyses of a program are built.

An analysis supplies its rules by primitive name, and a default that proves nothing. `propagate`
runs them forward. `Dataflow` follows edges either way, through control flow and calls at any depth.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from .jax_compat import INDEXING, Jaxpr, get_body, jaxprs_in_params, list_bodies
from .primitives import SHAPE_OPERATIONS, SIGNED_SUMS
from .program import Op, Program, Value, count_scan_operands, create_value, inline_jaxpr

type Rule[Result] = Callable[..., Result]  # whose first argument is the operation
type Rules[Result] = Mapping[str, Rule[Result]]  # by the name of the primitive
# Maps an operation and the facts of its inputs to one fact for all outputs, or to a list of them.
type Transfer[Fact] = Callable[[Op, list], Fact | list[Fact | None] | None]
# Maps an operation and the index of an input to whether to follow that edge. None follows all.
type EdgeFilter = Callable[[Op, int], bool] | None
# For a value: a neighbour, the operation between them or None across scopes, and the input's index.
type _Edges = dict[Value, list[tuple[Value, Op | None, int]]]


def build_dispatcher[Result](rules: Rules[Result], default: Rule[Result]) -> Rule[Result]:
    """Return a rule that applies the entry of `rules` for an operation, or else `default`."""
    return lambda op, *arguments: rules.get(op.name, default)(op, *arguments)


def propagate[Fact](
    ops: Iterable[Op], transfer: Transfer[Fact], initial: Iterable[tuple[Value, Fact | None]] = ()
) -> dict[Value, Fact]:
    """Return the facts that `transfer` infers for `ops` from `initial`. None is no fact."""
    facts = dict(initial)
    for op in ops:
        result = transfer(op, list(map(facts.get, op.inputs)))
        results = result if isinstance(result, list) else [result] * len(op.outputs)
        facts.update(zip(op.outputs, results))
    return {value: fact for value, fact in facts.items() if fact is not None}


def propagate_call[Fact](op: Op, transfer: Transfer[Fact], facts: list) -> list[Fact | None]:
    """Return the facts of the outputs of the call `op`, from its body and its inputs' `facts`."""
    ops: list[Op] = []
    outputs = inline_jaxpr(get_body(op.params), op.inputs, ops)
    return list(map(propagate(ops, transfer, zip(op.inputs, facts)).get, outputs))


def search_values(
    roots: Iterable[Value], get_neighbours: Callable[[Value], Iterable[Value]]
) -> Iterator[Value]:
    """Yield `roots` and each value that `get_neighbours` leads to, once and depth first."""
    stack, visited = list(roots), set()
    while stack:
        if (value := stack.pop()) not in visited:
            visited.add(value)
            yield value
            stack += get_neighbours(value)


def is_index_operand(op: Op, index: int) -> bool:
    """Return whether `op.inputs[index]` is an index into the first input of `op`."""
    first = {"dynamic_slice": 1, "dynamic_update_slice": 2}.get(op.name)
    return index >= first if first else op.name.startswith(INDEXING) and index == 1


_LINEARITY_RULES: Rules[bool] = {
    **dict.fromkeys(SHAPE_OPERATIONS | SIGNED_SUMS, lambda *_: True),
    **dict.fromkeys(["add_any", "copy", "cumsum", "reduce_sum"], lambda *_: True),
    **dict.fromkeys(["dot_general", "mul"], lambda _, is_variable: not all(is_variable)),
    **dict.fromkeys(["div", "gather", "scatter-add"], lambda _, is_variable: not is_variable[1]),
    "select_n": lambda _, is_variable: not is_variable[0],
    "convert_element_type": lambda op, _: all(v.dtype.kind == "f" for v in op.inputs + op.outputs),
}


def is_linear(op: Op, is_variable: Sequence[bool]) -> bool:
    """Return whether `op` is affine in the inputs that `is_variable` marks, taken together."""
    return build_dispatcher(_LINEARITY_RULES, lambda *_: False)(op, is_variable)


@dataclass(eq=False)
class Body:
    """A function nested in an operation. `inputs` receive the operation's `arguments`."""

    arguments: list[Value]
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]
    carry: slice  # the `inputs` that a loop carries, which count as varying


def inline_body(op: Op, jaxpr: Jaxpr, arguments: list[Value]) -> Body:
    start, count = count_scan_operands(op) if op.name == "scan" else (0, 0)
    if op.name == "while":
        start, count = len(arguments) - len(op.outputs), len(op.outputs)
    inputs = [
        create_value(var, argument.is_varying or start <= k < start + count)
        for k, (var, argument) in enumerate(zip(jaxpr.invars, arguments, strict=True))
    ]
    ops: list[Op] = []
    outputs = inline_jaxpr(jaxpr, inputs, ops)
    return Body(arguments, inputs, ops, outputs, slice(start, start + count))


def _inline_bodies(op: Op) -> list[Body]:
    """Return the functions that `op` runs, or none if it is a leaf or of an unknown kind."""
    bodies, jaxprs = list_bodies(op.name, op.params, op.inputs), list(jaxprs_in_params(op.params))
    if not (bodies or op.rule) and len(jaxprs) == 1:  # a call, if it has the shapes of its body
        inner_shapes = [aval.shape for aval in jaxprs[0].in_avals + jaxprs[0].out_avals]
        is_call = inner_shapes == [value.shape for value in op.inputs + op.outputs]
        if is_call and len(jaxprs[0].invars) == len(op.inputs):
            bodies = [(jaxprs[0], op.inputs)]
    return [inline_body(op, jaxpr, arguments) for jaxpr, arguments in bodies]


class Dataflow:
    """The graph of a program's values. `ops` has every depth, less the operations with `bodies`."""

    def __init__(self, program: Program) -> None:
        self.ops: list[Op] = []
        self.bodies: dict[Op, list[Body]] = {}
        self._successors: _Edges = defaultdict(list)
        self._predecessors: _Edges = defaultdict(list)
        self._add_ops(program.ops)

    def _add_ops(self, ops: list[Op]) -> None:
        for op in ops:
            if bodies := _inline_bodies(op):
                self.bodies[op] = bodies
                self._add_bodies(op, bodies)
            else:
                self.ops.append(op)
            # All operands of control flow enter through a body, except the selector of a `cond`.
            for index, value in enumerate(op.inputs[: op.name == "cond"] if bodies else op.inputs):
                self._add_edges([value] * len(op.outputs), op.outputs, op, index)

    def _add_bodies(self, op: Op, bodies: list[Body]) -> None:
        for body in bodies:
            self._add_edges(body.arguments, body.inputs)
            self._add_edges(bodies[-1].outputs, body.inputs[body.carry])
            if op.name == "while" and body is bodies[0]:  # the condition, which may fail at once
                self._add_edges(body.outputs * len(op.outputs), op.outputs)
                self._add_edges(body.arguments[body.carry], op.outputs)
            else:
                self._add_edges(body.outputs, op.outputs)
            self._add_ops(body.ops)

    def _add_edges(
        self, sources: list[Value], targets: list[Value], op: Op | None = None, index: int = 0
    ) -> None:
        for source, target in zip(sources, targets):
            self._successors[source].append((target, op, index))
            self._predecessors[target].append((source, op, index))

    def find_dependents(self, sources: Iterable[Value], follows: EdgeFilter = None) -> set[Value]:
        """Return `sources` and all that is computed from them along the edges in `follows`."""
        return _search_edges(self._successors, sources, follows)

    def find_ancestors(self, targets: Iterable[Value], follows: EdgeFilter = None) -> set[Value]:
        """Return `targets` and all that they are computed from along the edges in `follows`."""
        return _search_edges(self._predecessors, targets, follows)


def _search_edges(edges: _Edges, roots: Iterable[Value], follows: EdgeFilter) -> set[Value]:
    def get_neighbours(value: Value) -> list[Value]:
        return [v for v, op, k in edges.get(value, ()) if not (op and follows) or follows(op, k)]

    return set(search_values(roots, get_neighbours))
