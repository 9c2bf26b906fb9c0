import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same_fit

import mlefit as ml
from mlefit.ir.kernel import find_kernel
from mlefit.tracing.univariate import mark_univariate


def fit_and_count_nodes(mark, is_univariate):
    def loglik(p, y):
        u = p[0] * (y - p[1])
        value = jnp.log(
            ((u**2 + 2.0) * u**2 + 3.0) * u**2 + 1.0 + (0 if is_univariate else p[1] ** 2)
        )
        return jnp.log(p[0]) - mark(u, value) * (1.0 + p[0])

    fit = ml.fit(loglik, [ml.positive(1), 0.0], np.random.default_rng(0).normal(size=50))
    with jax.enable_x64(True):
        return fit, len(find_kernel(fit._state.problem.batches[0].model.program).nodes)


@pytest.mark.parametrize("is_univariate", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_mark_shortens_the_kernel_only_if_it_is_true(is_univariate):
    fit, node_count = fit_and_count_nodes(mark_univariate, is_univariate)
    expected, unmarked_count = fit_and_count_nodes(lambda x, y: y, is_univariate)
    assert_same_fit(fit, expected, rtol=1e-9)
    assert (node_count < unmarked_count) == is_univariate
