"""Handle JAX's errors in tracing and differentiating: retry, or give the cause and a remedy."""

import difflib
import os
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Sequence

import jax
from jax import errors

from ..data.columns import ColumnSpec, NonNumericColumn, describe_text
from ..errors import ModelError, format_list
from ..parameters.layout import ParameterLayout
from ..trees import PyTree, TreeTemplate

# What JAX and Equinox raise for a derivative that they cannot take.
_DIFFERENTIATION_ERRORS = (TypeError, ValueError, RuntimeError, AssertionError)
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_PATHS = _PACKAGE_DIRECTORY, sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")
_STRING_INDEX = re.compile(r"does not support string indexing.*")
_FLOAT_INDEX = re.compile(r"must (have|be)( of| an)? integer|Indexer must|must be of integer type")
_CHECK_ORDER = "Check the order of the arguments: loglik(params, data), fit(loglik, start, data)."
_CAUSES_AND_REMEDIES: dict[type | tuple[type, ...], tuple[str, str]] = {
    errors.TracerArrayConversionError: (
        "called NumPy or SciPy on a traced value, or indexed a NumPy array with one",
        "Use jax.numpy and jax.scipy: jnp.log, not np.log, and jnp.asarray(table)[index].",
    ),
    errors.NonConcreteBooleanIndexError: (
        "selected rows with a mask, which JAX cannot trace",
        "Use jnp.where(mask, terms, 0), or select the rows before fitting.",
    ),
    errors.TracerBoolConversionError: (
        "used Python's if, and, or, min or max on a traced value",
        "Use jnp.where, &, |, jnp.minimum or jnp.maximum.",
    ),
    (errors.ConcretizationTypeError, errors.TracerIntegerConversionError): (
        "needed a traced value as a Python number",
        "Use jax.numpy in place of math, float and int, and pass sizes as Python integers.",
    ),
}


def explain_trace_error(
    error: Exception, layout: ParameterLayout, template: TreeTemplate, specs: Sequence[ColumnSpec]
) -> ModelError:
    """Return an error that names the cause of `error`, or raise `error` if that is unknown."""
    location = _format_location(error)

    def build_error(cause: str, remedy: str) -> ModelError:
        return ModelError(f"The log-likelihood {cause}{location}. {remedy}")

    for error_type, (cause, remedy) in _CAUSES_AND_REMEDIES.items():
        if isinstance(error, error_type):
            return build_error(cause, remedy)
    data, text = template.fill(specs), str(error)
    leaves = jax.tree.leaves(data, is_leaf=lambda leaf: isinstance(leaf, NonNumericColumn))
    columns = [leaf for leaf in leaves if isinstance(leaf, NonNumericColumn)]
    if "__jax_array__" in text and columns:
        details = " ".join(column.message for column in columns[:4])
        return build_error("used a column that is not numbers", details)
    if isinstance(error, TypeError) and "list" in text and (detail := _describe_text_list(data)):
        return build_error("used a list as an array", detail)
    if isinstance(error, KeyError) and error.args:
        start = layout.template.fill(layout.all_leaves)
        return _explain_unknown_key(error.args[0], location, {"start": start, "data": data})
    if isinstance(error, AttributeError) and isinstance(error.obj, dict):
        remedy = f'Parameters and the columns of a table arrive as dicts: write ["{error.name}"].'
        return build_error(f"reads .{error.name} of a dict", remedy)
    if isinstance(error, TypeError | IndexError) and (match := _STRING_INDEX.search(text)):
        remedy = f"JAX {match.group()}. {_CHECK_ORDER} Only a dict or a table has string keys."
        return build_error("indexes an array with text", remedy)
    if isinstance(error, TypeError | ValueError | IndexError) and _FLOAT_INDEX.search(text):
        floats = [repr(spec.name) for spec in specs if spec.dtype.kind == "f" and not spec.role]
        return build_error(
            "uses floats as an index",
            "Convert them with .astype(int), or make the column categorical. The float columns "
            f"are {format_list(floats, 20) or 'none'}.",
        )
    if isinstance(error, TypeError) and "positional argument" in text and not location:
        call = "loglik(params), since there is no data" if data is None else "loglik(params, data)"
        return ModelError(f"The log-likelihood is called as {call}, but {text}.")
    if isinstance(error, TypeError | ValueError) and "shape" in text and specs:
        return ModelError(
            f"Shapes do not match in the log-likelihood{location}: {text.splitlines()[0]} One "
            f"dataset has {_format_shapes(specs)}. Check these against the shapes of the start."
        )
    raise error


def _format_location(error: Exception) -> str:
    """Return the innermost line of the user's code in the traceback of `error`, or ""."""
    frames = traceback.extract_tb(error.__traceback__)[::-1]
    frame = next((x for x in frames if not x.filename.startswith(_LIBRARY_PATHS)), None)
    return f" (line {frame.lineno}: {frame.line})" if frame and frame.line else ""


def _format_shapes(specs: Sequence[ColumnSpec]) -> str:
    return format_list([f"{spec.name} {spec.shape}" for spec in specs], 12)


def _explain_unknown_key(key: object, location: str, trees: dict[str, PyTree]) -> ModelError:
    """Return the error for a failed lookup of `key`. `trees` has the start and the data by name."""
    keys = {name: items for name, tree in trees.items() if (items := _list_keys(tree))}
    listed = " ".join(f"The {name} has {format_list(items, 20)}." for name, items in keys.items())
    candidates = [str(item) for items in keys.values() for item in items]
    cause = "but there is no such column or parameter"
    if source := next((name for name, items in keys.items() if key in items), None):
        cause, remedy = f"from the wrong object: it is in the {source}", _CHECK_ORDER
    elif padded := [item for item in candidates if item.strip() == key]:
        cause = f"but the name is {padded[0]!r}, with a space"
        remedy = "Strip the names, as with table.rename(columns=str.strip)."
    elif similar := difflib.get_close_matches(str(key), candidates, 1):
        remedy = f"Did you mean {similar[0]!r}?"
    else:
        remedy = "Check the order of fit(loglik, start, data), or add it to one of them."
    return ModelError(f"The log-likelihood reads {key!r}{location}, {cause}. {listed} {remedy}")


def _describe_text_list(data: PyTree) -> str | None:
    """Describe a list in `data` that has a string, and so was not converted to an array."""
    for name, item in data.items() if isinstance(data, dict) else [("data", data)]:
        if isinstance(item, list) and any(isinstance(cell, str) for cell in item):
            return describe_text(str(name), item).message
    return None


def _list_keys(tree: PyTree) -> list[object]:
    """Return the keys of a dict, and of the dicts in it."""
    if not isinstance(tree, dict):
        return []
    return [*tree, *(key for subtree in tree.values() for key in _list_keys(subtree))]


def explain_output_shape(
    shape: tuple[int, ...], specs: Sequence[ColumnSpec], names: list[str]
) -> ModelError:
    """Return the error for terms of an unexpected `shape`, computed from the columns `names`."""
    if len(shape) == 2 and shape[0] == shape[1]:
        column_shape = (shape[0], 1)
        candidates = (spec.name for spec in specs if spec.shape == column_shape)
        subject = format_list([repr(name) for name in candidates if not names or name in names])
        return ModelError(
            f"{subject or 'An array'} of shape {column_shape} met an array of shape {shape[:1]}, "
            f"and the two were broadcast to {shape}, pairing every row with every other. Flatten "
            "it with .ravel(). If all pairs are meant, write x[:, None] on a flat x, and sum them."
        )
    return ModelError(
        f"The log-likelihood returned shape {shape}, which no array in the data has "
        f"({_format_shapes(specs) or 'none'}). Return one term for each observation: check for "
        "unintended broadcasting, or sum over the other axes."
    )


class DifferentiationError(ModelError):
    """JAX supports none of the ways of differentiating that were tried."""


def try_methods[Method, Result](
    run_attempt: Callable[[Method], Result], methods: Iterable[Method]
) -> Result:
    """Return `run_attempt(method)` for the first of `methods` with which JAX can differentiate."""
    errors = []
    for method in methods:
        try:
            return run_attempt(method)
        except _DIFFERENTIATION_ERRORS as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            is_internal = frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY)
            if is_internal and isinstance(error, AssertionError):
                raise
            errors.append(error)
    raise DifferentiationError(
        f"JAX cannot differentiate the log-likelihood: {str(errors[0]).partition('\n')[0]} "
        "Write that part with other functions, or give it a jax.custom_jvp rule."
    ) from errors[0]
