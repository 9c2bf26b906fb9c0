"""The arithmetic of derivatives, in a factored form whose sum over rows is cheap and safe."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from typing import NamedTuple

from .nodes import Node
from .opcodes import Opcode

# A conjunction of conditions, each with the truth value that it must have.
Guard = frozenset[tuple[Node, bool]]
_NO_GUARD: Guard = frozenset()


class GuardedProduct(NamedTuple):
    """`scale * row` where `guard` holds, and exactly 0 elsewhere.

    `scale` is the same for all rows, so it multiplies a sum once. The guard is applied last,
    so a NaN in an untaken branch of `where` never reaches a derivative.
    """

    scale: Node
    row: Node
    guard: Guard = _NO_GUARD

    def multiply(self, other: GuardedProduct) -> GuardedProduct:
        if any((condition, not truth) in self.guard for condition, truth in other.guard):
            return factorise(self.scale.graph.zero)  # as for two entries of a lookup table
        guard = self.guard | other.guard
        return GuardedProduct(self.scale * other.scale, self.row * other.row, guard)

    def scale_by(self, factor: Node | float) -> GuardedProduct:
        return self._replace(scale=self.scale * factor)

    def guard_by(self, condition: Node, truth: bool = True) -> GuardedProduct:
        return self._replace(guard=self.guard | {(condition, truth)})

    def to_node(self) -> Node:
        return _apply_guard(self.scale * self.row, self.guard)


def factorise(node: Node) -> GuardedProduct:
    """Split `node` into the factors that are the same for all rows, and the others."""
    one = node.graph.one
    if not node.is_rowwise:
        return GuardedProduct(node, one)
    if node.opcode is Opcode.MUL:
        product = factorise(node.args[0]).multiply(factorise(node.args[1]))
        # The powers of an extreme constant would be folded to 0, and drop the whole term.
        if product.scale is not one and not product.scale.has_extreme_factor:
            return product
    return GuardedProduct(one, node)


def _build_condition(guard: Guard) -> Node:
    ordered = sorted(guard, key=lambda part: (part[0].number, part[1]))
    graph = ordered[0][0].graph
    parts = (node if truth else graph.emit(Opcode.NOT, node) for node, truth in ordered)
    return reduce(partial(graph.emit, Opcode.AND), parts)


def _apply_guard(node: Node, guard: Guard) -> Node:
    if not guard:
        return node
    graph, condition = node.graph, _build_condition(guard)
    if condition.is_rowwise and node.is_rowwise and node.is_varying and not condition.is_varying:
        return graph.emit(Opcode.MASKED, node, graph.emit(Opcode.MASK, condition))
    return graph.select(condition, node, graph.zero)


def join_guards(guards: list[Guard]) -> Guard:
    """Return a guard that holds at least wherever one of `guards` does."""
    singles = {part for guard in guards if len(guard) == 1 for part in guard}
    if not (guards and all(guards)) or any((node, not truth) in singles for node, truth in singles):
        return _NO_GUARD
    conditions = map(_build_condition, dict.fromkeys(guards))
    return frozenset({(reduce(lambda a, b: a.graph.emit(Opcode.OR, a, b), conditions), True)})


def _collect_like_terms(terms: Iterable[GuardedProduct]) -> list[GuardedProduct]:
    scales: dict[tuple[Node, Guard], Node] = {}
    for scale, row, guard in terms:
        scales[row, guard] = scales[row, guard] + scale if (row, guard) in scales else scale
    return [GuardedProduct(scale, row, guard) for (row, guard), scale in scales.items()]


def add_terms(terms: Iterable[GuardedProduct]) -> GuardedProduct:
    """Return the sum of `terms`, with their common scale and conditions factored out."""
    terms = _collect_like_terms(terms)
    if len(terms) == 1:
        return terms[0]
    common = frozenset.intersection(*(term.guard for term in terms))
    guards = [term.guard - common for term in terms]
    scale = terms[0].scale if len({term.scale for term in terms}) == 1 else terms[0].row.graph.one
    parts = (term.row if term.scale is scale else term.scale * term.row for term in terms)
    total = factorise(reduce(Node.__add__, map(_apply_guard, parts, guards))).scale_by(scale)
    return total._replace(guard=common | join_guards(guards))


def expand_sum(node: Node) -> list[GuardedProduct]:
    """Return terms whose sum is `node`, expanded as far as that adds no work per row."""
    term = factorise(node)
    graph, args, common = node.graph, term.row.args, factorise(term.scale)
    match term.row.opcode if term.row.is_varying else None:
        case Opcode.ADD:
            parts = args
        case Opcode.LOGADDEXP:
            parts = graph.emit(Opcode.MAX, *args[1:3]), graph.emit(Opcode.SMALL_LOG1P, args[3])
        case Opcode.SELECT if args[2] is graph.zero and _is_data_column(args[0]):
            parts, common = args[1:2], common.guard_by(args[0])
        case _:
            return [term]
    return [part.multiply(common) for arg in parts for part in expand_sum(arg)]


def _is_data_column(node: Node) -> bool:
    return node.is_rowwise and not node.is_varying


def sum_over_rows(terms: Iterable[GuardedProduct], domain: int) -> GuardedProduct:
    """Sum `terms` over `domain`: the varying ones together, and each other once for all steps."""
    separate, varying = list[GuardedProduct](), list[GuardedProduct]()
    for term in _collect_like_terms(terms):
        conditions = (condition for condition, _ in term.guard if condition.is_rowwise)
        is_varying = any(node.is_varying for node in (term.row, *conditions))
        is_merged = is_varying and term.row.opcode is not Opcode.SMALL_LOG1P
        (varying if is_merged else separate).append(term)
    parts = [*separate, add_terms(varying)] if varying else separate
    return add_terms(_sum_term(term, domain) for term in parts)


def _sum_term(term: GuardedProduct, domain: int) -> GuardedProduct:
    graph, is_log = term.scale.graph, term.row.opcode is Opcode.SMALL_LOG1P
    row_guard = frozenset(part for part in term.guard if part[0].is_rowwise)
    summand = _apply_guard(term.row.args[0] if is_log else term.row, row_guard)
    result = GuardedProduct(term.scale, graph.one, term.guard - row_guard)
    if not summand.is_rowwise:
        return result.scale_by(summand).scale_by(graph.count_rows(domain))
    total = graph.emit(Opcode.SUM_LOG1P if is_log else Opcode.SUM, summand, immediates=(domain,))
    if row_guard:  # If no row takes this branch, its scale may be NaN.
        result = result.guard_by(graph.compare(Opcode.EQ, total, 0.0), False)
    return result.scale_by(total)
