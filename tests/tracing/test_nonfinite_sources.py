import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mlefit as ml

Y = np.array([1.0, -2, 3, -4])
START = {"rate": ml.positive(2), "mean": 0.5}


@jax.custom_jvp
def square_with_nan_rule(x):
    return jax.pure_callback(np.square, jax.typeof(x), x, vmap_method="expand_dims")


square_with_nan_rule.defjvps(lambda dx, _, x: dx * 2 * jnp.sqrt(x) ** 2)


@pytest.mark.parametrize(
    ("compute_term", "subject"),
    [
        (lambda rate, y: jnp.log(rate * y), "it"),
        (lambda rate, y: jnp.where(y + rate / (1 + rate) < 0, -jnp.inf, -rate), "it"),
        pytest.param(
            lambda rate, y: -square_with_nan_rule(rate * y),
            "its derivative",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_error_names_the_rows_and_the_parameter(compute_term, subject):
    expected = f"start {subject} is not finite in rows 1, 3. The failing operation .* on rate = 2.$"
    with pytest.raises(ValueError, match=expected):
        ml.fit(lambda p, y: compute_term(p["rate"], y) - (y - p["mean"]) ** 2, START, Y)
