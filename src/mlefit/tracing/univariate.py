"""Mark a long computation as a function of one array, which the IR then differentiates alone."""

from jax import Array

from . import jax_compat
from .jax_compat import Zero


def mark_univariate(x: Array, y: Array) -> Array:
    """Return `y`, each element of which should depend on the parameters only through that of `x`.

    Otherwise the reverse sweep carries, through every step from `x` to `y`, a mixed derivative with
    each other variable of the row. A mark that is wrong has no effect.
    """
    return univariate_p.bind(x, y)


def _differentiate(primals: list[Array], tangents: list[Array | Zero]) -> tuple:
    return mark_univariate(*primals), tangents[1]


univariate_p = jax_compat.define_elementwise_primitive("univariate", lambda x, y: y, _differentiate)
