"""The functions that attach a constraint to a starting value, and the record that they return."""

import numbers
from dataclasses import dataclass, field, replace

import jax
import numpy as np
from numpy.typing import ArrayLike

from ..errors import ParameterError
from ..trees import PyTree, flatten_with_names

_MAX_POINT_COUNT = 100  # of quadrature


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ParameterSpec:
    """A starting value and its constraint. It is a pytree, so `start(data)` can be vectorised."""

    value: PyTree
    lower: PyTree = None  # None, an array, or a `ParameterSpec` that is per dataset
    upper: PyTree = None
    domain: str = field(default="real", metadata={"static": True})
    # The shape and the flat values of `where`, since a static field must be hashable.
    fixed_mask: tuple = field(default=((), (False,)), metadata={"static": True})
    is_per_dataset: bool = field(default=False, metadata={"static": True})
    quadrature_points: int = field(default=0, metadata={"static": True})  # 0 unless it is latent


def as_spec(leaf: PyTree) -> ParameterSpec:
    return leaf if isinstance(leaf, ParameterSpec) else ParameterSpec(leaf)


def flatten_start(start: PyTree) -> tuple[list[str], list[PyTree], jax.tree_util.PyTreeDef]:
    """Return the leaf names, leaves and structure of `start`. A `ParameterSpec` is one leaf."""
    return flatten_with_names(start, "params", lambda item: isinstance(item, ParameterSpec))


def _update_specs(tree: PyTree, **changes: PyTree) -> PyTree:
    """Return `tree` with each leaf as a `ParameterSpec` that has the fields in `changes`."""
    _, leaves, structure = flatten_start(tree)
    specs = list(map(as_spec, leaves))
    for spec in specs:
        if "domain" in changes and spec.domain != "real":
            raise ParameterError(
                f"A parameter cannot be both {spec.domain} and {changes['domain']}. Keep one "
                "constraint, and write the other into the log-likelihood."
            )
    return structure.unflatten(replace(spec, **changes) for spec in specs)


def _as_leaf(value: PyTree) -> PyTree:
    """Convert a tuple, which is a container of leaves, to a list, which is read as one array."""
    return list(value) if type(value) is tuple else value


def positive(value: PyTree) -> PyTree:
    """Keep a parameter above 0.

    Examples
    --------
    >>> ml.fit(lambda rate: 3 * jnp.log(rate) - 6 * rate, ml.positive(1)).params.round(6)
    np.float64(0.5)
    """
    return _update_specs(value, domain="positive")


def bounded(value: PyTree, lower: PyTree = -np.inf, upper: PyTree = np.inf) -> PyTree:
    """Keep a parameter within bounds, which the estimate may reach.

    Parameters
    ----------
    value
        The starting value.
    lower, upper
        Numbers, or arrays that broadcast to the start. In `fit_many` they may be `each`.

    Examples
    --------
    >>> coin = ml.fit(lambda p: 3 * jnp.log(p) + 2 * jnp.log1p(-p), ml.bounded(0.5, 0, 1))
    >>> coin.params.round(6)
    np.float64(0.6)
    """
    return _update_specs(value, domain="bounded", lower=_as_leaf(lower), upper=_as_leaf(upper))


def simplex(value: PyTree) -> PyTree:
    """Keep a vector (or each row of a matrix) non-negative, with a sum of 1.

    Examples
    --------
    >>> counts = np.array([1, 3, 6])
    >>> ml.fit(lambda p: counts @ jnp.log(p), ml.simplex([0.3, 0.3, 0.4])).params.round(6)
    array([0.1, 0.3, 0.6])
    """
    return _update_specs(_as_leaf(value), domain="simplex")


def ordered(value: PyTree) -> PyTree:
    """Keep a vector (or each row of a matrix) increasing.

    Examples
    --------
    >>> ml.fit(lambda c: -((c - np.array([2, 5])) ** 2), ml.ordered([0, 1])).params.round(6)
    array([2., 5.])
    """
    return _update_specs(_as_leaf(value), domain="ordered")


def positive_definite(matrix: PyTree) -> PyTree:
    """Keep a matrix symmetric and positive definite.

    Examples
    --------
    >>> def loglik(cov, y):
    ...     return stats.multivariate_normal.logpdf(y, jnp.zeros(2), cov)
    >>> y = np.array([[2, 1], [-2, -1], [0, 1], [0, -1]])
    >>> ml.fit(loglik, ml.positive_definite(np.eye(2)), y).params.round(6)
    array([[2., 1.],
           [1., 1.]])
    """
    return _update_specs(matrix, domain="positive_definite")


def fixed(value: PyTree, where: ArrayLike = True) -> PyTree:
    """Fix a parameter at its start. Its standard error is 0, and AIC does not count it.

    Parameters
    ----------
    value
        The starting value, which may have a constraint.
    where
        True for the elements to fix.

    Examples
    --------
    >>> ml.fit(lambda b: -((b - 2) ** 2), ml.fixed([0, 0], where=[True, False])).params.round(6)
    array([0., 2.])
    """
    mask = np.asarray(where)
    if not np.isin(mask, (0, 1)).all():
        raise ParameterError("`where` takes True or False for each element, not indices or names.")
    return _update_specs(value, fixed_mask=(mask.shape, tuple(mask.astype(bool).flat)))


def latent(value: PyTree, quadrature: int = 1) -> PyTree:
    """Integrate a variable out. The log-likelihood returns its log density beside the terms.

    Parameters
    ----------
    value
        The starting value of the search for its conditional modes.
    quadrature
        1 for the Laplace approximation. More, for that many points of adaptive Gauss-Hermite
        quadrature, which needs one scalar effect for each group.

    Examples
    --------
    >>> def loglik(p, y):
    ...     return stats.norm.logpdf(y, p["u"][:, None]), stats.norm.logpdf(p["u"], 0, p["sd"])
    >>> start = {"sd": ml.positive(1), "u": ml.latent([0, 0, 0])}
    >>> fit = ml.fit(loglik, start, np.array([[1, 3], [-2, -2], [2, 2]]))
    >>> print(f"{fit.params['sd'] ** 2:.2f}", fit.params["u"].round(2))
    3.50 [ 1.75 -1.75  1.75]
    """
    if not (isinstance(quadrature, numbers.Integral) and 1 <= quadrature <= _MAX_POINT_COUNT):
        raise ParameterError(
            f"`quadrature` must be an integer from 1 to {_MAX_POINT_COUNT}, not {quadrature!r}."
        )
    return _update_specs(value, domain="latent", quadrature_points=int(quadrature))


def each(value: PyTree) -> PyTree:
    """In `fit_many`, give each dataset its own start, along the leading axis.

    Examples
    --------
    >>> fits = ml.fit_many(lambda mu, y: -((y - mu) ** 2), ml.each([0, 9]), [[1, 3], [7, 9]])
    >>> fits.params.round(6)
    array([2., 8.])
    """
    return _update_specs(value, is_per_dataset=True)
