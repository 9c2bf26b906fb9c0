"""The constraints' transforms and the parameter layout, without fitting."""

from dataclasses import astuple
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlefit as ml
from mlefit.errors import ParameterError
from mlefit.parameters.domains import Domain, Ordered, Positive, PositiveDefinite, Simplex
from mlefit.parameters.layout import ParameterLayout

INF = np.inf
MATRIX = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 1.5]])
INCREASING = [-1.0, 0.5, 1.5, 5.0]
# Each start, with its number of coordinates.
CASES = {
    "real": (ml.fixed([1.0, -2.0, 3.0], False), 3),
    "real_fixed": (ml.fixed([1.0, -2.0, 3.0], [0, 1, 0]), 2),
    "positive": (ml.positive([0.5, 2.0]), 2),
    "simplex": (ml.simplex([0.1, 0.2, 0.3, 0.4]), 3),
    "simplex_fixed": (ml.fixed(ml.simplex([0.1, 0.2, 0.3, 0.4]), [0, 1, 0, 0]), 2),
    "simplex_rows": (ml.simplex([[0.2, 0.3, 0.5], [0.6, 0.1, 0.3]]), 4),
    "ordered": (ml.ordered(INCREASING), 4),
    "ordered_first_fixed": (ml.fixed(ml.ordered(INCREASING), [1, 0, 0, 0]), 3),
    "ordered_inner_fixed": (ml.fixed(ml.ordered(INCREASING), [0, 0, 1, 0]), 3),
    "ordered_ends_fixed": (ml.fixed(ml.ordered(INCREASING), [1, 0, 0, 1]), 2),
    "covariance": (ml.positive_definite(MATRIX), 6),
    "covariance_diagonal_fixed": (ml.fixed(ml.positive_definite(MATRIX), np.eye(3)), 3),
    "covariance_entry_fixed": (ml.fixed(ml.positive_definite(MATRIX), np.eye(3, k=2)), 5),
}
parametrize_cases = pytest.mark.parametrize("name", CASES)


def build_point(spec) -> tuple[ParameterLayout, np.ndarray, np.ndarray]:
    """Return the layout, the coordinates and the parameters of `spec`, for one dataset."""
    layout, values = ParameterLayout.from_start(spec), np.reshape(spec.value, (1, -1)).astype(float)
    parts = [block.domain.to_coordinates(values[:, block.parameters]) for block in layout.blocks]
    return layout, np.concatenate(parts, axis=1), values


def build_domain(domain_type: type[Domain], is_fixed) -> Domain:
    return domain_type(np.shape(is_fixed), np.ravel(is_fixed).astype(bool))


def compute_domain_bounds(layout: ParameterLayout) -> tuple[np.ndarray, np.ndarray]:
    return layout.compute_coordinate_bounds(np.empty((1, 2, 0)))


@parametrize_cases
def test_parameters_round_trip(name):
    spec, coordinate_count = CASES[name]
    layout, x, values = build_point(spec)
    assert x.shape[1] == layout.coordinate_count == coordinate_count
    fixed_only = np.where(layout.is_fixed, values, np.nan)
    assert_allclose(layout.to_parameters(x, fixed_only), values, rtol=1e-13)


@parametrize_cases
def test_interior_coordinates_are_in_the_domain_and_round_trip(name):
    layout, x, values = build_point(CASES[name][0])
    lower, upper = compute_domain_bounds(layout)
    points = x * np.random.default_rng(0).uniform(0.7, 1.3, (20, x.shape[1]))
    assert ((lower < points) & (points < upper)).all()
    parameters = layout.to_parameters(points, values.repeat(20, axis=0))
    assert (parameters == values)[:, layout.is_fixed].all()
    for block in layout.blocks:
        block_values = parameters[:, block.parameters]
        assert block.domain.contains(block_values).all()
        assert_allclose(block.domain.to_coordinates(block_values), points[:, block.coordinates])


@parametrize_cases
def test_jacobian_matches_central_differences(name):
    layout, x, values = build_point(CASES[name][0])
    steps, repeated = 1e-6 * np.eye(x.shape[1]), values.repeat(x.shape[1], axis=0)
    forward, backward = (layout.to_parameters(x + sign * steps, repeated) for sign in (1, -1))
    assert_allclose(layout.compute_jacobian(x, values)[0], (forward - backward) / 2e-6, atol=1e-8)


@parametrize_cases
def test_transformed_gradients_satisfy_the_chain_rule(name):
    layout, x, values = build_point(CASES[name][0])
    gradients = np.random.default_rng(0).normal(size=(1, 2, x.shape[1]))
    transformed = layout.transform_gradients(x, values, gradients)
    assert_allclose(transformed @ layout.compute_jacobian(x, values).mT, gradients)


@pytest.mark.parametrize("name", ["simplex_rows", "ordered_ends_fixed", "covariance_entry_fixed"])
def test_traced_transform_matches_numpy(name):
    spec = CASES[name][0]
    layout, x, values = build_point(spec)
    with jax.enable_x64(True):
        tree = jax.jit(layout.build_traced_tree)(jnp.array(x[0]), jnp.array(values[0]), ())
        assert_allclose(tree, spec.value, rtol=1e-13)


def test_closed_forms():
    layout, x, values = build_point(ml.simplex([0.2, 0.2, 0.6]))
    assert_allclose(x, [[0.2, 0.25]])
    assert_allclose(layout.compute_jacobian(x, values)[0], [[1, -0.25, -0.75], [0, 0.8, -0.8]])
    layout, x, values = build_point(ml.ordered([-1, 1, 4]))
    assert_allclose(x, [[-1, 2, 3]])
    random_walk_cov = [[1, 1, 1], [1, 2, 2], [1, 2, 3]]
    assert_allclose(layout.transform_cov(x, values, np.eye(3)[None])[0], random_walk_cov)
    assert_allclose(build_point(ml.positive_definite([[4, 2], [2, 3]]))[1], [[4, 0.5, 2]])


@pytest.mark.parametrize(
    ("domain_type", "members", "nonmembers"),
    [
        (Positive, [[1e-300, 1]], [[0, 1], [1, -1], [np.nan, 1]]),
        (Simplex, [[0, 0, 1], [0.333] * 3], [[0.5, 0.6, -0.1], [0.3, 0.3, 0.3]]),
        (Ordered, [[-2, 0, 1]], [[0, 0, 1], [0, 2, 1]]),
        (
            PositiveDefinite,
            [[[1, 0.9], [0.9, 1]], [[1e-20, 0], [0, 1e20]]],
            [[[1, 1], [1, 1]], [[1, 0.5], [0, 1]], [[-1, 0], [0, 1]], [[np.nan, 0], [0, 1]]],
        ),
    ],
)
def test_membership(domain_type, members, nonmembers):
    values = np.array(members + nonmembers, float)
    domain = build_domain(domain_type, np.zeros(values.shape[1:]))
    is_member = domain.contains(values.reshape(len(values), -1)).all(axis=1)
    assert is_member.tolist() == [True] * len(members) + [False] * len(nonmembers)


def test_fixed_positive_parameter_may_be_zero():
    assert build_domain(Positive, [1, 0]).contains(np.zeros((1, 2))).tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("name", "coordinate_bounds", "free_parameter_bounds"),
    [
        ("real_fixed", (-INF, INF), (-INF, INF)),
        ("positive", (0, INF), (0, INF)),
        ("simplex_fixed", (0, 1), (0, 0.8)),
        ("ordered", ([-INF, 0, 0, 0], INF), (-INF, INF)),
        ("ordered_inner_fixed", (0, INF), ([-INF, -INF, 1.5], [1.5, 1.5, INF])),
        ("ordered_ends_fixed", (0, 1), (-1, 5)),
        (
            "covariance",
            ([0, -INF, 0, -INF, -INF, 0], INF),
            (np.where(np.eye(3), 0, -INF).ravel(), INF),
        ),
    ],
)
def test_bounds(name, coordinate_bounds, free_parameter_bounds):
    layout, _, values = build_point(CASES[name][0])
    for actual, expected in zip(compute_domain_bounds(layout), coordinate_bounds):
        assert_array_equal(actual[0], expected)
    ranges = layout.compute_parameter_bounds(values, np.empty((1, 2, 0)))
    for actual, expected in zip(ranges, free_parameter_bounds):
        assert_allclose(actual[0, ~layout.is_fixed], expected)


def test_user_bounds_apply_per_dataset_and_skip_fixed_parameters():
    start = {"sd": ml.positive(1), "p": ml.fixed(ml.bounded([0, 0]), [1, 0])}
    layout = ParameterLayout.from_start(start)
    bounds = np.array([[[-1, -2], [1, 2]], [[-3, -4], [3, 4]]])
    lower, upper = layout.compute_coordinate_bounds(bounds)
    assert (lower.tolist(), upper.tolist()) == ([[0, -2], [0, -4]], [[INF, 2], [INF, 4]])
    assert layout.is_nonnegative == (True, False)


@pytest.mark.parametrize(
    ("spec", "x", "expected"),
    [
        (ml.positive([1, 1]), [2, 0], [0, 1]),
        (ml.simplex([0.2, 0.2, 0.6]), [0.5, 1], [0, 0, 1]),
        (ml.ordered([0, 1, 2]), [-1, 1, 0], [0, 1, 1]),
        (ml.positive_definite(np.eye(2)), [1, 0.5, 0], [0, 1, 1, 1]),
    ],
)
def test_coordinate_on_a_bound_marks_its_parameters(spec, x, expected):
    (layout, _, values), x = build_point(spec), np.array([x], float)
    lower, upper = compute_domain_bounds(layout)
    mask = layout.mask_on_bound(layout.to_parameters(x, values), (x == lower) | (x == upper))
    assert mask[0].tolist() == expected


def test_change_that_cancels_does_not_affect_a_parameter():
    layout, x, values = build_point(ml.ordered([0, 1, 2]))
    vectors = np.array([[[0, 1, -0.999]]])
    assert layout.mask_affected(x, values, vectors).tolist() == [[False, True, False]]


class Mean(NamedTuple):
    beta: pd.Series
    link: str


@pytest.fixture
def layout() -> ParameterLayout:
    start = {
        "sigma": ml.fixed(ml.positive(1)),
        "u": ml.latent([0, 0], quadrature=3),
        "mean": Mean(pd.Series(0, ["const", "age"]), "identity"),
        "w": ml.simplex([[0.5, 0.5]]),
    }
    return ParameterLayout.from_start(start)


def test_layout_names_and_counts(layout: ParameterLayout):
    assert layout.names == ["sigma", "mean.beta[const]", "mean.beta[age]", "w[0,0]", "w[0,1]"]
    assert (layout.parameter_count, layout.coordinate_count, layout.latent_count) == (5, 3, 2)
    assert layout.coordinate_indices.tolist() == [-1, 0, 1, -1, -1]
    assert layout.with_all_free().free_parameter_count == 4
    assert layout.with_all_free(domain="real").free_parameter_count == 5


def test_layout_finds_parameters_by_name(layout: ParameterLayout):
    assert layout.find_indices(["w", "mean.beta[age]"]).tolist() == [2, 3, 4]
    with pytest.raises(ParameterError, match="No parameter is named 'mu'"):
        layout.find_indices("mu")
    with pytest.raises(ParameterError, match="u is latent"):
        layout.find_indices("u[0]")


def test_pytree_round_trip_keeps_order_and_static_leaves(layout: ParameterLayout):
    tree = layout.unflatten(np.arange(7.0))
    assert (list(tree), tree["mean"].link) == (["sigma", "u", "mean", "w"], "identity")
    assert (tree["sigma"], tree["w"].tolist(), tree["u"].tolist()) == (0, [[3, 4]], [5, 6])
    specs = layout.list_specs(tree | {"u": ml.latent(tree["u"])})
    assert_array_equal(np.concatenate([np.ravel(spec.value) for spec in specs]), np.arange(7))


def test_leaf_fields_keep_the_order_of_saved_files(layout: ParameterLayout):
    assert [astuple(leaf) for leaf in layout.all_leaves[:3]] == [
        ("sigma", (), (), "positive", (True,), 0),
        ("u", (2,), (), "latent", (False, False), 3),
        ("mean.beta", (2,), (("const", "age"),), "real", (False, False), 0),
    ]


def test_fully_fixed_layout_has_one_coordinate_with_equal_bounds():
    layout = ParameterLayout.from_start(ml.fixed([1, 2]))
    assert (layout.free_parameter_count, layout.coordinate_count) == (0, 1)
    assert_array_equal(compute_domain_bounds(layout), np.zeros((2, 1, 1)))
    assert layout.to_parameters(np.zeros((1, 1)), np.array([[1.0, 2]])).tolist() == [[1, 2]]
