"""Flatten pytrees in the order that the user wrote them, with readable names for their leaves."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import tree_util

# Any nesting of containers and arrays, as the user wrote it.
type PyTree = Any


class _OrderedNode(dict):
    """A dict that flattens in insertion order, where JAX would sort its keys."""


tree_util.register_pytree_with_keys(
    _OrderedNode,
    lambda node: ([(tree_util.DictKey(k), v) for k, v in node.items()], tuple(node)),
    lambda keys, values: dict(zip(keys, values)),  # type: ignore[arg-type, return-value]
)


def is_list_of_numbers(item: object) -> bool:
    """Return whether `item` is an array written as a list, perhaps nested or with None or NA."""
    if not isinstance(item, list):
        return isinstance(item, range)
    kinds = set(map(type, item))
    if kinds == {list}:
        return len(set(map(len, item))) == 1 and all(map(is_list_of_numbers, item))
    return all(
        issubclass(kind, numbers.Number) or kind.__name__ in ("NoneType", "NAType", "bool")
        for kind in kinds
    )


def flatten_with_names(
    tree: PyTree, root: str, is_leaf: Callable[[PyTree], bool] = lambda item: False
) -> tuple[list[str], list[PyTree], tree_util.PyTreeDef]:
    """Return the leaf names, leaves and structure of `tree`. `root` names a tree with no keys."""

    def is_terminal(item: PyTree) -> bool:
        return is_leaf(item) or is_list_of_numbers(item)

    pairs, structure = jax.tree.flatten_with_path(_wrap_dicts(tree, is_terminal), is_terminal)
    return [_format_path(path, root) for path, _ in pairs], [leaf for _, leaf in pairs], structure


def _wrap_dicts(tree: PyTree, is_leaf: Callable[[PyTree], bool]) -> PyTree:
    if type(tree) is dict:
        return _OrderedNode({key: _wrap_dicts(value, is_leaf) for key, value in tree.items()})
    if type(tree) is np.ndarray:
        return tree
    return jax.tree.map(
        lambda node: _wrap_dicts(node, is_leaf) if type(node) is dict else node,
        tree,
        is_leaf=lambda node: type(node) is dict or is_leaf(node),
    )


def _format_path(path: tree_util.KeyPath, root: str) -> str:
    name = ""
    for key in path:
        if isinstance(key, tree_util.DictKey | tree_util.GetAttrKey):
            name += ("." if name else "") + tree_util.keystr((key,), simple=True)
        else:
            name = f"{name or root}[{tree_util.keystr((key,), simple=True)}]"
    return name or root


class TreeTemplate:
    """A pytree without its arrays. `static_leaves` has None at the index of each array."""

    def __init__(self, structure: tree_util.PyTreeDef, static_leaves: list[PyTree]) -> None:
        self.structure, self.static_leaves = structure, static_leaves

    def fill(self, arrays: Iterable[object]) -> PyTree:
        """Return the pytree with `arrays` inserted in order."""
        arrays = iter(arrays)
        leaves = (next(arrays) if leaf is None else leaf for leaf in self.static_leaves)
        return self.structure.unflatten(leaves)


def split_flat[Array: (np.ndarray, jax.Array)](
    flat: Array, shapes: Sequence[tuple[int, ...]]
) -> list[Array]:
    """Split the last axis of `flat` into consecutive arrays of the given `shapes`."""
    ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [
        flat[..., start:end].reshape(flat.shape[:-1] + shape)
        for start, end, shape in zip(ends, ends[1:], shapes)
    ]
