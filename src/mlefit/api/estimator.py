"""`estimator`: a fit as a pure JAX function."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..backends.xla import implicit
from ..data import input_formats
from ..errors import MlefitError
from ..fitting.starts import is_start_function, transform_traced_start
from ..jax_settings import preserve_float64, use_jax_settings
from ..options import DEFAULT_TOL, FitOptions
from ..parameters.layout import ParameterLayout
from ..solvers.bounds import Box
from ..solvers.newton import Solution
from ..solvers.screen import is_possibly_saturated, is_rounding_dominated
from ..tracing import latent_checks
from ..tracing.traced_model import sum_penalty
from ..tracing.validation import build_validated_model, reject_wrong_scale
from ..trees import PyTree


class Estimate(NamedTuple):
    """`se` is NaN for a parameter on a bound, and for all if there is no regular maximum."""

    params: PyTree
    se: PyTree
    loglik: Array
    converged: Array
    cov: Array


def estimator(
    loglik: Callable,
    start: PyTree,
    *,
    penalty: Callable | None = None,
    tol: float = DEFAULT_TOL,
    max_steps: int = 200,
) -> Callable[..., Estimate]:
    """Return a pure function from data to estimates, for your own `jit`, `vmap`, `scan` and `grad`.

    It runs the Newton solver of `fit`, with the same arguments, but no diagnostics or fallback
    solvers. It is differentiated implicitly with respect to the data, fixed values, bounds and
    anything that the functions close over. JAX's 64-bit mode must be on.

    Returns
    -------
    function
        From data to a named tuple of `params`, `se`, `loglik`, `converged` and `cov`.

    Examples
    --------
    >>> mean = ml.estimator(lambda mu, y: stats.norm.logpdf(y, mu), 0)
    >>> with jax.enable_x64(True):
    ...     print(jax.grad(lambda y: mean(y).params)(jnp.array([1.0, 2, 3, 6])))
    [0.25 0.25 0.25 0.25]
    """
    options = FitOptions(tol=tol, max_steps=max_steps, penalty=penalty)

    def estimate(data: PyTree = None) -> Estimate:
        if not jax.config.values["jax_enable_x64"]:
            raise MlefitError(
                "ml.estimator needs JAX's 64-bit mode, since it runs inside your own "
                'transformations. Call jax.config.update("jax_enable_x64", True) first.'
            )
        with use_jax_settings():
            return _fit_traced(loglik, start, data, options)

    return estimate


def _fit_traced(loglik: Callable, start: PyTree, data: PyTree, options: FitOptions) -> Estimate:
    ((datasets, _),) = input_formats.read_single_dataset(data, {}).parts
    if is_start_function(start):
        start = start(datasets.template.fill(column.values for column in datasets.columns))
    layout = ParameterLayout.from_start(start)
    latent_checks.reject_unsupported_options(layout, {"ml.estimator": True})
    model, datasets = build_validated_model(loglik, options, layout, datasets, 0)
    model.check_output_shapes()
    reject_wrong_scale(model)
    x, box, values = transform_traced_start(layout, layout.list_specs(start))
    columns = {k: datasets.columns[k].values for k in model.dataset_columns}
    arrays = [_convert_to_jax(column).astype(model.specs[k].dtype) for k, column in columns.items()]
    dataset_inputs = model.order_dataset_inputs(values, arrays, jnp.zeros((), int))
    inputs = [_convert_to_jax(array) for array in (*model.closed_over, *dataset_inputs)]
    # The cast to an integer would turn a missing category code into 0, so make the fit fail.
    has_missing = any(isinstance(a, np.ndarray) and np.isnan(a).any() for a in columns.values())
    x = jnp.add(x, np.nan if has_missing else 0)
    maximum = implicit.find_maximum(model, options, _screen_solution, x, Box(*box), inputs)

    to_params = partial(layout.to_parameters, values=values, xp=jnp)
    params, jacobian = layout.unflatten(to_params(maximum.x)), jax.jacfwd(to_params)(maximum.x)
    cov = jacobian @ maximum.covariance @ jacobian.T
    is_on_bound = ((jacobian != 0) & maximum.is_on_bound).any(axis=1)
    lacks_se = (is_on_bound | ~maximum.is_certified) & ~layout.is_fixed
    # The square root of a variance of 0 would have a derivative of NaN.
    variance = jnp.diag(cov)
    se = jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1.0)), 0.0)
    return Estimate(
        params,
        layout.unflatten(jnp.where(lacks_se, jnp.nan, se)),
        maximum.value + (sum_penalty(options.penalty, params) if options.penalty else 0.0),
        maximum.is_certified & ~maximum.is_on_bound.any(),
        jnp.where(lacks_se[:, None] | lacks_se, jnp.nan, cov),
    )


def _screen_solution(solution: Solution) -> Array:
    """Return which coordinates of `solution` have an unreliable standard error."""
    return jnp.asarray(is_rounding_dominated(solution) | is_possibly_saturated(solution))


def _convert_to_jax(array: object) -> Array:
    return array if isinstance(array, Array) else jnp.asarray(preserve_float64(np.asarray(array)))
