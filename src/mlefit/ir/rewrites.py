"""Rewrites of a graph, and patterns in it, that make its derivatives cheaper."""

import math
from collections.abc import Callable
from functools import partial

from .nodes import Node, list_ancestors
from .opcodes import WRAPPERS, Opcode

_SMOOTH_OPCODES = (Opcode.PARAMETER, Opcode.ADD, Opcode.MUL, Opcode.EXP, Opcode.SCALED_EXP)


def rebuild_node(node: Node, args: list[Node], rewrite: Callable[[Node], Node]) -> Node:
    """Return the active `node` with the operands `args`, and with its summand rewritten."""
    summand = node.summand and rewrite(node.summand)
    return node.graph.emit(
        node.opcode, *args, immediates=node.immediates, summand=summand, is_active=True
    )


def remove_infinite_branches(root: Node) -> Node:
    """Return a node with the derivatives of `root` wherever that is finite.

    Densities return -inf outside their support. Where such a branch can only make the whole
    result infinite, the derivatives of the other branch need no mask.
    """
    rewritten: dict[Node, Node] = {}
    for node in list_ancestors([root]):
        args = [rewritten[arg] for arg in node.args]
        match node.opcode if node.is_active else None:
            case Opcode.ADD:
                rewritten[node] = args[0] + args[1]
            case Opcode.MUL:
                rewritten[node] = args[0] * args[1]
            case Opcode.SELECT:
                finite = [arg for arg in args[1:] if math.isfinite(arg.constant or 0.0)]
                rewritten[node] = finite[0] if len(finite) == 1 else root.graph.select(*args)
            case Opcode.TOTAL:
                rewritten[node] = rebuild_node(node, args, remove_infinite_branches)
            case _:
                rewritten[node] = node
    return rewritten[root]


def strip_wrappers(targets: list[Node]) -> list[Node]:
    """Return nodes with the values of `targets`, without those that only define derivatives."""
    graph, stripped = targets[0].graph, dict[Node, Node]()
    for node in list_ancestors(targets):
        args = [stripped[arg] for arg in node.args]
        if node.opcode in WRAPPERS:
            stripped[node] = args[0]
        elif node.opcode is Opcode.MUL and graph.one in args:
            stripped[node] = args[args[0] is graph.one]
        else:
            emit = partial(graph.emit, node.opcode, immediates=node.immediates, dtype=node.dtype)
            stripped[node] = emit(*args) if args else node
    return [stripped[node] for node in targets]


def is_linear(node: Node) -> bool:
    """Return whether `node` is linear in its operands, with coefficients that are data."""
    if node.opcode is Opcode.SELECT:
        return not node.args[0].is_varying
    is_scaling = node.opcode is Opcode.MUL and not all(arg.is_varying for arg in node.args)
    return is_scaling or node.opcode is Opcode.ADD


def find_contrasts(summand: Node) -> set[Node]:
    """Return the additions that read one table on both sides, as skill[home] - skill[away] does."""
    entries: dict[Node, set[Node]] = {}
    contrasts = set()
    for node in list_ancestors([summand]):
        if node.is_rowwise and node.is_active and is_linear(node):
            sides = [entries.get(arg, set()) for arg in node.args]
            branches = node.args if node.opcode is Opcode.SELECT else ()
            entries[node] = {x for x in branches if x.is_active and not x.is_rowwise}.union(*sides)
            if node.opcode is Opcode.ADD and sides[0] & sides[1]:
                contrasts.add(node)
    return contrasts


def is_smooth(node: Node) -> bool:
    """Return whether the derivatives of `node` in the parameters are finite and need no mask."""
    return all(x.opcode in _SMOOTH_OPCODES for x in list_ancestors([node]) if x.is_active)
