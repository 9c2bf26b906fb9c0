"""The gradient and the Hessian of a graph, in one reverse sweep.

This is edge pushing (Gower and Mello, 2012, "A new framework for the computation of Hessians"):
each node propagates its first and second derivatives to its operands. All that lies between a
linear predictor and the row's term is thereby differentiated once, in that predictor, and the
predictor's nodes then turn the result into X' W X.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Container

from ..tracing.indexing import UnsupportedOperationError
from .adjoint_terms import GuardedProduct, add_terms, factorise, join_guards, sum_over_rows
from .nodes import GraphTooLargeError, Node
from .opcodes import PARAMETER_READS, VECTOR_READS, Opcode
from .rewrites import find_contrasts, is_linear, is_smooth

# Each pair of scalars that the rows read takes a separate sum.
_MAX_SUM_COUNT = 600
# The active nodes whose derivatives do not come from their operands.
_SOURCE_OPCODES = PARAMETER_READS | {Opcode.STATE, Opcode.FINAL, Opcode.TOTAL}

# The first partial derivatives, as (operand, term), and the second, where (a, b, term) adds
# term * (grad a grad b' + grad b grad a') to the Hessian.
Partials = tuple[list[tuple[Node, GuardedProduct]], list[tuple[Node, Node, GuardedProduct]]]


class EdgePushingPass:
    """The derivatives of `root` in the nodes at which `is_leaf` stops the sweep."""

    def __init__(
        self, root: Node, is_leaf: Callable[[Node], bool], contrasts: Container[Node] = ()
    ) -> None:
        self.adjoints: dict[Node, list[GuardedProduct]] = defaultdict(list)
        # Each edge is stored under its later node, which the sweep reaches first.
        self._edges: dict[Node, dict[Node, list[GuardedProduct]]] = defaultdict(dict)
        self._is_leaf, self._contrasts = is_leaf, contrasts
        self._queue: list[tuple[int, Node]] = []
        self._queued: set[Node] = set()
        self._add_adjoint(root, factorise(root.graph.one))
        while self._queue:
            self._push_node(heapq.heappop(self._queue)[1])

    def list_edges(self) -> list[tuple[Node, Node, list[GuardedProduct]]]:
        """Return each pair of leaves with the terms of its second derivative, as in `Partials`."""
        return [(a, b, terms) for a, row in self._edges.items() for b, terms in row.items()]

    def _enqueue(self, *nodes: Node) -> None:
        for node in nodes:
            if node not in self._queued and not self._is_leaf(node):
                self._queued.add(node)
                heapq.heappush(self._queue, (-node.number, node))

    def _add_adjoint(self, node: Node, term: GuardedProduct) -> None:
        if node.is_active and term.scale is not node.graph.zero:
            self.adjoints[node].append(term)
            self._enqueue(node)

    def _add_edge(self, a: Node, b: Node, term: GuardedProduct) -> None:
        if a.is_active and b.is_active and term.scale is not a.graph.zero:
            a, b = sorted((a, b), key=lambda node: (self._is_leaf(node), -node.number))
            self._edges[a].setdefault(b, []).append(term)
            self._enqueue(a, b)

    def _push_node(self, node: Node) -> None:
        """Propagate the edges and the adjoint of `node` to its operands."""
        is_in_loop = node.opcode is Opcode.FINAL or (node.is_rowwise and node in node.graph.jets)
        differentiate = _differentiate_contrast if node in self._contrasts else _differentiate_node
        first, second = (_read_jet if is_in_loop else differentiate)(node)
        first = [(arg, partial) for arg, partial in first if arg.is_active]
        has_vector = node.opcode is Opcode.TOTAL and any(x.opcode in VECTOR_READS for x, _ in first)
        for other, terms in self._edges.pop(node, {}).items():
            if has_vector and (other is node or other.opcode in VECTOR_READS):
                raise UnsupportedOperationError("a nonlinear function of a sum over rows")
            weight = _add_weights(terms, node)
            if other is not node:
                for arg, partial in first:
                    self._add_edge(arg, other, weight.multiply(partial))
                continue
            for a, b in itertools.combinations_with_replacement(first, 2):
                term = weight.multiply(a[1]).multiply(b[1])
                self._add_edge(a[0], b[0], term if a is b else term.scale_by(2.0))
        if node in self.adjoints:
            adjoint = _add_weights(self.adjoints.pop(node), node)
            for arg, partial in first:
                self._add_adjoint(arg, adjoint.multiply(partial))
            if node.opcode is Opcode.RECIPROCAL and not is_in_loop:
                # Its cube could underflow without the adjoint.
                adjoint = adjoint.multiply(factorise(node))
            for left, right, partial in second:
                self._add_edge(left, right, adjoint.multiply(partial))


def collapse_derivatives(x: Node, y: Node) -> Node:
    """Return `y` as one step from `x`, or unchanged if it has any other active input."""
    if not (x.is_active and y.is_active):
        return y
    graph = y.graph
    sweep = EdgePushingPass(y, lambda node: node is x or node.opcode in _SOURCE_OPCODES)
    if set(sweep.adjoints).union(*(edge[:2] for edge in sweep.list_edges())) != {x}:
        return y
    zero = [factorise(graph.zero)]
    first = add_terms(sweep.adjoints.get(x, zero)).to_node()
    second = add_terms(next((terms for *_, terms in sweep.list_edges()), zero)).scale_by(2.0)
    value, first, second_node = map(graph.stop_gradient, (y, first, second.to_node()))
    return graph.emit(Opcode.TAYLOR, value, x, first, second_node)


def _add_weights(terms: list[GuardedProduct], node: Node) -> GuardedProduct:
    """Return the sum of `terms`, which are the weights of a derivative in `node`."""
    total = add_terms(terms)
    if node.opcode is Opcode.RECIPROCAL and node.is_rowwise:
        # A large numerator in the scale must cancel the powers of the reciprocal in each row.
        return GuardedProduct(node.graph.one, total.scale * total.row, total.guard)
    return total


def _differentiate_node(node: Node) -> Partials:
    """Return the partial derivatives of `node` in its operands."""
    graph, args = node.graph, node.args
    one, a, b = factorise(graph.one), args[0], args[-1]

    def make_unary(x: Node, first: Node, second: Node) -> Partials:
        return [(x, factorise(first))], [(x, x, factorise(second * 0.5))]

    match node.opcode:
        case Opcode.ADD:
            return [(a, one), (b, one)], []
        case Opcode.MUL if a is b:
            return [(a, factorise(a * 2.0))], [(a, a, one)]
        case Opcode.MUL:
            return [(a, factorise(b)), (b, factorise(a))], [(a, b, one)]
        case Opcode.SELECT:
            return [(args[1], one.guard_by(a)), (b, one.guard_by(a, False))], []
        case Opcode.ABS:
            return [(a, factorise(graph.select(graph.compare(Opcode.GE, a, 0.0), 1.0, -1.0)))], []
        case Opcode.MAX:
            weight = factorise(graph.select(graph.compare(Opcode.EQ, a, b), 0.5, 1.0))
            orders = (a, b), (b, a)
            return [(x, weight.guard_by(graph.compare(Opcode.GE, x, y))) for x, y in orders], []
        case Opcode.RECIPROCAL:  # `_push_node` applies the third factor of the second derivative
            return make_unary(a, -(node * node), node * node * 2.0)
        case Opcode.QUOTIENT:
            value, numerator = factorise(a), args[1]
            first = [(numerator, one), (b, value.scale_by(-1.0))]
            return first, [(b, b, value), (numerator, b, one.scale_by(-1.0))]
        case Opcode.TAYLOR:
            return make_unary(*args[1:])
        case Opcode.EXP | Opcode.SCALED_EXP:
            return make_unary(b, node, node)
        case Opcode.SQRT:
            inverse = graph.reciprocal(node)
            return make_unary(a, inverse * 0.5, inverse * inverse * inverse * -0.25)
        case Opcode.LOG | Opcode.LOG1P:
            inverse = graph.reciprocal(a if node.opcode is Opcode.LOG else a + 1.0)
            return make_unary(a, inverse, -(inverse * inverse))
        case Opcode.LGAMMA:
            return make_unary(a, graph.emit(Opcode.DIGAMMA, a), graph.emit(Opcode.TRIGAMMA, a))
        case Opcode.LOGADDEXP:
            _, x, y, tail = args
            larger = graph.reciprocal(tail + 1.0)
            smaller, is_x_larger = tail * larger, graph.compare(Opcode.GT, x, y)
            in_x = factorise(graph.select(is_x_larger, larger, smaller))
            in_y = factorise(graph.select(is_x_larger, smaller, larger))
            half = factorise(smaller * larger * 0.5)
            return [(x, in_x), (y, in_y)], [(x, x, half), (y, y, half), (x, y, half.scale_by(-2.0))]
        case Opcode.CUSTOM_RULE:
            pairs, half = list(zip(args[1::2], args[2::2])), one.scale_by(0.5)
            return [(x, factorise(p)) for x, p in pairs], [(x, p, half) for x, p in pairs]
        case Opcode.TOTAL if node.summand:
            return _differentiate_total(node.summand, *node.immediates)
    raise AssertionError(node.opcode)


def _read_jet(node: Node) -> Partials:
    """Return the derivatives in the coordinates that `differentiate_states` has defined."""
    graph, is_final = node.graph, node.opcode is Opcode.FINAL
    jet = graph.jets[node.args[0] if is_final else node]
    if is_final:
        jet = {k: graph.emit(Opcode.FINAL, x, immediates=node.immediates) for k, x in jet.items()}
    first, second = [], []
    for key, derivative in jet.items():
        if len(key) == 1:
            first.append((key[0], factorise(derivative)))
        else:
            a, b = key
            second.append((a, b, factorise(derivative).scale_by(0.5 if a is b else 1.0)))
    return first, second


def _differentiate_contrast(node: Node) -> Partials:
    """Give each table entry one column, as in a design matrix, in place of a mask for each pair."""
    jets = node.graph.jets
    sweep = EdgePushingPass(node, lambda x: x in jets or not (x.is_rowwise and is_linear(x)))
    partials = {leaf: add_terms(terms) for leaf, terms in sweep.adjoints.items()}
    entries = [leaf for leaf in partials if not leaf.is_rowwise and is_smooth(leaf)]
    guard = join_guards([partials[leaf].guard for leaf in entries])
    for leaf in entries:
        partials[leaf] = factorise(partials[leaf].to_node())._replace(guard=guard)
    return list(partials.items()), []


def _differentiate_total(summand: Node, domain: int) -> Partials:
    """Return the derivatives of the sum of `summand` in the scalars and vectors that it reads."""

    def is_leaf(node: Node) -> bool:
        factors = {arg.opcode for arg in node.args} if node.opcode is Opcode.MUL else None
        is_normalised_exp = factors == {Opcode.STOP_GRADIENT, Opcode.SCALED_EXP}  # see `rescale`
        return not (node.is_rowwise or is_normalised_exp) or node.opcode in VECTOR_READS

    def sum_terms(terms: list[GuardedProduct], *leaves: Node) -> GuardedProduct:
        is_weight = any(leaf.opcode in VECTOR_READS for leaf in leaves)
        return add_terms(terms) if is_weight else sum_over_rows(terms, domain)

    sweep = EdgePushingPass(summand, is_leaf, find_contrasts(summand))
    if len(edges := sweep.list_edges()) > _MAX_SUM_COUNT:
        reason = f"more than {_MAX_SUM_COUNT} pairs of parameters that meet in a row"
        raise GraphTooLargeError(reason)
    first = [(leaf, sum_terms(terms, leaf)) for leaf, terms in sweep.adjoints.items()]
    return first, [(a, b, sum_terms(terms, a, b)) for a, b, terms in edges]
