"""`equality` and `inequality`, and the terms that they add to the objective."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..errors import ModelError, OptionError
from ..options import Constraint, ConstraintSet
from ..trees import PyTree
from .layout import LeafSpec, ParameterLayout


def equality(function: Callable) -> Constraint:
    """Require `function(params) == 0`, as an item of the `constraints` of a fit.

    Parameters
    ----------
    function
        A JAX function of the parameters, linear or not. Each number that it returns is constrained.

    Examples
    --------
    >>> def loglik(mu):
    ...     return stats.norm.logpdf(np.array([1, 2, 6]), mu)
    >>> ml.fit(loglik, np.zeros(3), constraints=[ml.equality(jnp.sum)]).params.round(6)
    array([-2., -1.,  3.])
    """
    return Constraint(function, is_inequality=False)


def inequality(function: Callable) -> Constraint:
    """Require `function(params) >= 0`. If that holds with equality, the status is "boundary".

    Parameters
    ----------
    function
        As in `equality`.

    Examples
    --------
    >>> def loglik(mu):
    ...     return stats.norm.logpdf(np.array([1, 2, 6]), mu)
    >>> ml.fit(loglik, np.zeros(3), constraints=[ml.inequality(jnp.diff)]).params.round(6)
    array([1., 2., 6.])
    """
    return Constraint(function, is_inequality=True)


class LagrangianTerms[Values: (np.ndarray, Array)](NamedTuple):
    """The coefficients of the augmented Lagrangian, with the constraints on the last axis.

    A constraint of value c adds r * (multiplier - weight * r / 2) to the objective, where r is c
    for an equality and min(c, cap) for an inequality. All zeros leave the objective as it is.
    """

    multipliers: Values
    weights: Values
    caps: Values


def _list_constraints(constraints: object) -> tuple[Constraint, ...]:
    """Validate the argument `constraints`, which may also be a single constraint or None."""
    constraints = () if constraints is None else constraints
    items: tuple = tuple(constraints) if isinstance(constraints, list | tuple) else (constraints,)
    for item in items:
        if not isinstance(item, Constraint):
            raise OptionError(
                f"`constraints` is a list of ml.equality(function) and ml.inequality(function), "
                f"but has {item!r}."
            )
    return items


def _evaluate_constraint(constraint: Constraint, index: int, params: PyTree) -> list[Array]:
    try:
        result = constraint.function(params)
    except Exception as error:
        error.add_note(f"It was raised by constraints[{index}], called as function(params).")
        raise
    arrays = [jnp.asarray(leaf) for leaf in jax.tree.leaves(result)]
    if not arrays or not all(jnp.issubdtype(a.dtype, jnp.floating) for a in arrays):
        description = " and ".join({f"{a.dtype} values": None for a in arrays}) or result
        raise ModelError(
            f"constraints[{index}] returned {description}, and must return real numbers. Write "
            "a == b as ml.equality of a - b, and a >= b as ml.inequality of a - b."
        )
    return arrays


def evaluate_constraints(items: Sequence[Constraint], params: PyTree) -> list[Array]:
    """Return the values of each of `items` as a vector."""
    outputs = (_evaluate_constraint(item, k, params) for k, item in enumerate(items))
    return [jnp.concatenate([array.ravel() for array in arrays]) for arrays in outputs]


def describe_constraints(constraints: object, layout: ParameterLayout) -> ConstraintSet | None:
    """Trace `constraints` for the name and kind of each element. Return None if there is none."""
    items = _list_constraints(constraints)

    def evaluate(values: Array) -> list[list[Array]]:
        params = layout.unflatten(values)
        return [_evaluate_constraint(item, k, params) for k, item in enumerate(items)]

    values = jax.ShapeDtypeStruct((layout.parameter_count + layout.latent_count,), float)
    names, kinds = list[str](), list[bool]()
    for k, (item, arrays) in enumerate(zip(items, jax.eval_shape(evaluate, values))):
        shape = arrays[0].shape if len(arrays) == 1 else (sum(array.size for array in arrays),)
        label = getattr(item.function, "__name__", "")
        suffix = f" ({label})" if label.isidentifier() else ""
        elements = LeafSpec(f"constraints[{k}]", shape, (), "real", ()).list_names()
        names += [name + suffix for name in elements]
        kinds += [item.is_inequality] * len(elements)
    return ConstraintSet(items, tuple(names), tuple(kinds)) if names else None


def sum_lagrangian_terms(constraints: ConstraintSet, params: PyTree, coefficients: Array) -> Array:
    """Return what `constraints` add to the objective, given the flat `LagrangianTerms`."""
    total, end = jnp.zeros(()), 0
    for item, values in zip(constraints.items, evaluate_constraints(constraints.items, params)):
        start, end = end, end + len(values)
        offsets = range(0, len(coefficients), len(constraints.names))
        multipliers, weights, caps = (coefficients[k + start : k + end] for k in offsets)
        residuals = jnp.where(values > caps, caps, values) if item.is_inequality else values
        total += (residuals * (multipliers - 0.5 * weights * residuals)).sum()
    return total
