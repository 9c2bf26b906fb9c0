"""Saved results. The format is described in docs/files.md."""

import math
import os
from collections import namedtuple
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..errors import CorruptFileError, OptionError
from ..fitting import archive
from ..fitting.state import FitState
from ..options import Cluster, ConstraintSet, FitOptions, Hac
from ..parameters.layout import LeafSpec, ParameterLayout
from ..trees import PyTree, TreeTemplate, flatten_with_names
from .attributes import ResultAttributes
from .encoding import Placeholder, decode_value, encode_value

FORMAT = 3
_SETTINGS = ("restarts", "seed", "tol", "max_steps", "hessian")
# Stored name -> field of `FitState`, and of `FitOptions`.
_STATE_FIELDS = {
    "dropped": "dropped", "positions": "dataset_indices", "penalty": "penalty",
    "robust": "robust_cov", "levels": "levels", "shape": "shape", "path": "path",
    "timings": "timings", "backend": "backend",
}  # fmt: skip
_DATA_OPTIONS = {"missing": "missing", "asides": "factors", "by": "by", "batch_dims": "batch_dims"}


def write_result(path: str | os.PathLike, result: ResultAttributes) -> None:
    arrays: dict[str, np.ndarray] = {}
    header = {"format": FORMAT, "results": encode_value(_export_result(result), arrays)}
    archive.write(Path(path).expanduser().resolve(), header, arrays)


def read_result(path: str | os.PathLike) -> ResultAttributes:
    header, arrays = archive.read(Path(path).expanduser(), FORMAT)
    if "identity" in header:
        raise OptionError(f"{path} is a checkpoint file. Repeat the call of fit_many to open it.")
    with archive.report_as_damaged(path):
        return _import_result(decode_value(header["results"], arrays))


def _export_result(result: ResultAttributes) -> dict[str, object]:
    state, layout, cov = result._state, result._state.layout, result._state.cov_type
    (arrays, notes), constraints = state.export_arrays(), state.options.constraints
    return {
        "tree": _strip_code(layout.template.fill(Placeholder() for _ in layout.all_leaves)),
        "leaves": [astuple(leaf) for leaf in layout.all_leaves],
        "outcome": arrays,
        "notes": notes,
        **{key: getattr(state, name) for key, name in _STATE_FIELDS.items()},
        "arrangement": {key: getattr(state.options, name) for key, name in _DATA_OPTIONS.items()},
        "settings": {name: getattr(state.options, name) for name in _SETTINGS},
        "cov": cov if isinstance(cov, str) else vars(cov),
        "constraints": constraints and [constraints.names, constraints.is_inequality],
        "keys": result._keys,
        "original": None if result._original is None else _export_result(result._original),
    }


def _import_result(stored: dict[str, Any]) -> ResultAttributes:
    stored = {"backend": "xla", "constraints": None} | stored  # added in formats 2 and 3
    leaves, count = [LeafSpec(*leaf) for leaf in stored["leaves"]], len(stored["positions"])
    has_invalid_leaf = any(len(leaf.is_fixed) != math.prod(leaf.shape) for leaf in leaves)
    if has_invalid_leaf or count != math.prod(stored["shape"]):
        raise CorruptFileError("The shapes in the header do not match its arrays.")
    _, items, structure = flatten_with_names(stored["tree"], "params")
    template = TreeTemplate(structure, [None if isinstance(x, Placeholder) else x for x in items])
    if isinstance(cov := stored["cov"], dict):
        cov = Hac(**cov) if "lags" in cov else Cluster(**cov)
    data_options = {name: stored["arrangement"][key] for key, name in _DATA_OPTIONS.items()}
    constraints = stored["constraints"] and ConstraintSet((), *stored["constraints"])
    options = FitOptions(**stored["settings"], **data_options, constraints=constraints)
    layout = ParameterLayout(template, leaves)
    state = FitState.allocate(0, layout, options)
    state = state.import_arrays(stored["outcome"], stored["notes"], count)
    state = replace(state, cov_type=cov, **{v: stored[k] for k, v in _STATE_FIELDS.items()})
    original = stored["original"] and _import_result(stored["original"])
    return ResultAttributes(state, stored["keys"], original)


def _strip_code(tree: PyTree) -> PyTree:
    """Replace each custom class in `tree` with a named tuple or dict, and functions with None."""
    if type(tree) is dict:
        return {key: _strip_code(child) for key, child in tree.items()}
    if jax.tree_util.all_leaves([tree]):
        return tree if isinstance(tree, Placeholder | str | bool | np.ndarray) else None
    pairs = jax.tree.leaves_with_path(tree, is_leaf=lambda child: child is not tree)
    keys, children = [path[0] for path, _ in pairs], [_strip_code(child) for _, child in pairs]
    if tree is None or type(tree) in (list, tuple):
        return tree and type(tree)(children)
    names = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    if all(isinstance(key, jax.tree_util.GetAttrKey) and key.name[0] != "_" for key in keys):
        return namedtuple(type(tree).__name__, names)(*children)
    return dict(zip(names, children))
