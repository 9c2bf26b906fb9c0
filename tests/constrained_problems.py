"""Minimisation problems in the style of Hock and Schittkowski, with SciPy's solution of each."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize

import mlefit as ml

ROOT_2, ROOT_3 = 2**0.5, 3**0.5


class Problem(NamedTuple):
    objective: Callable
    start: list
    equalities: Callable | None = None
    inequalities: Callable | None = None
    lower: object = -np.inf
    upper: object = np.inf

    @property
    def constraints(self):
        pairs = (ml.equality, self.equalities), (ml.inequality, self.inequalities)
        return [create(function) for create, function in pairs if function]


PROBLEMS = {
    "hs6": Problem(lambda x: (1 - x[0]) ** 2, [-1.2, 1], lambda x: [10 * (x[1] - x[0] ** 2)]),
    "hs7": Problem(
        lambda x: jnp.log1p(x[0] ** 2) - x[1],
        [2, 2],
        lambda x: [(1 + x[0] ** 2) ** 2 + x[1] ** 2 - 4],
    ),
    "hs10": Problem(
        lambda x: x[0] - x[1],
        [-10, 10],
        None,
        lambda x: [1 - 3 * x[0] ** 2 + 2 * x[0] * x[1] - x[1] ** 2],
    ),
    "hs11": Problem(
        lambda x: (x[0] - 5) ** 2 + x[1] ** 2, [4.9, 0.1], None, lambda x: [x[1] - x[0] ** 2]
    ),
    "hs12": Problem(
        lambda x: x[0] ** 2 / 2 + x[1] ** 2 - x[0] * x[1] - 7 * x.sum(),
        [0, 0],
        None,
        lambda x: [25 - 4 * x[0] ** 2 - x[1] ** 2],
    ),
    "hs14": Problem(
        lambda x: (x[0] - 2) ** 2 + (x[1] - 1) ** 2,
        [2, 2],
        lambda x: [x[0] - 2 * x[1] + 1],
        lambda x: [1 - x[0] ** 2 / 4 - x[1] ** 2],
    ),
    "hs18": Problem(
        lambda x: 0.01 * x[0] ** 2 + x[1] ** 2,
        [3, 2],
        None,
        lambda x: [x[0] * x[1] - 25, x @ x - 25],
        [2, 0],
        50,
    ),
    "hs21": Problem(
        lambda x: 0.01 * x[0] ** 2 + x[1] ** 2,
        [3, 40],
        None,
        lambda x: [10 * x[0] - x[1] - 10],
        [2, -50],
        50,
    ),
    "hs22": Problem(
        lambda x: (x[0] - 2) ** 2 + (x[1] - 1) ** 2,
        [2, 2],
        None,
        lambda x: [2 - x.sum(), x[1] - x[0] ** 2],
    ),
    "hs24": Problem(
        lambda x: ((x[0] - 3) ** 2 - 9) * x[1] ** 3 / (27 * ROOT_3),
        [1, 0.5],
        None,
        lambda x: [x[0] / ROOT_3 - x[1], x[0] + ROOT_3 * x[1], 6 - x[0] - ROOT_3 * x[1]],
        0,
    ),
    "hs27": Problem(
        lambda x: 0.01 * (x[0] - 1) ** 2 + (x[1] - x[0] ** 2) ** 2,
        [2, 2, 2],
        lambda x: [x[0] + x[2] ** 2 + 1],
    ),
    "hs28": Problem(
        lambda x: (x[0] + x[1]) ** 2 + (x[1] + x[2]) ** 2,
        [-4, 1, 1],
        lambda x: [x[0] + 2 * x[1] + 3 * x[2] - 1],
    ),
    "hs29": Problem(
        lambda x: -x[0] * x[1] * x[2],
        [1, 1, 1],
        None,
        lambda x: [48 - x[0] ** 2 - 2 * x[1] ** 2 - 4 * x[2] ** 2],
    ),
    "hs34": Problem(
        lambda x: -x[0], [0.1, 1.05, 2.9], None, lambda x: x[1:] - jnp.exp(x[:2]), 0, [100, 100, 10]
    ),
    "hs35": Problem(
        lambda x: x @ np.array([[2, 1, 1], [1, 2, 0], [1, 0, 1]]) @ x - np.array([8, 6, 4]) @ x,
        [0.5, 0.5, 0.5],
        None,
        lambda x: [3 - x[0] - x[1] - 2 * x[2]],
        0,
    ),
    "hs37": Problem(
        lambda x: -x[0] * x[1] * x[2],
        [10, 10, 10],
        None,
        lambda x: [72 - x[0] - 2 * x[1] - 2 * x[2]],
        0,
        42,
    ),
    "hs39": Problem(
        lambda x: -x[0],
        [2, 2, 2, 2],
        lambda x: [x[1] - x[0] ** 3 - x[2] ** 2, x[0] ** 2 - x[1] - x[3] ** 2],
    ),
    "hs40": Problem(
        lambda x: -x[0] * x[1] * x[2] * x[3],
        [0.8] * 4,
        lambda x: [x[0] ** 3 + x[1] ** 2 - 1, x[0] ** 2 * x[3] - x[2], x[3] ** 2 - x[1]],
    ),
    "hs43": Problem(
        lambda x: x @ x + x[2] ** 2 + np.array([-5, -5, -21, 7]) @ x,
        [0, 0, 0, 0],
        None,
        lambda x: (
            np.array([8, 10, 5])
            - np.array([[1, 1, 1, 1], [1, 2, 1, 2], [2, 1, 1, 0]]) @ x**2
            + np.array([[-1, 1, -1, 1], [1, 0, 0, 1], [-2, 1, 0, 1]]) @ x
        ),
    ),
    "hs60": Problem(
        lambda x: (x[0] - 1) ** 2 + (x[0] - x[1]) ** 2 + (x[1] - x[2]) ** 4,
        [2, 2, 2],
        lambda x: [x[0] * (1 + x[1] ** 2) + x[2] ** 4 - 4 - 3 * ROOT_2],
        None,
        -10,
        10,
    ),
    "hs63": Problem(
        lambda x: -x @ x - x[1] ** 2 - x[0] * (x[1] + x[2]),
        [2, 2, 2],
        lambda x: [8 * x[0] + 14 * x[1] + 7 * x[2] - 56, x @ x - 25],
        None,
        0,
    ),
    "hs65": Problem(
        lambda x: (x[0] - x[1]) ** 2 + (x[0] + x[1] - 10) ** 2 / 9 + (x[2] - 5) ** 2,
        [-4, 4, 0],
        None,
        lambda x: [48 - x @ x],
        [-4.5, -4.5, -5],
        [4.5, 4.5, 5],
    ),
    "hs71": Problem(
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        [1, 5, 5, 1],
        lambda x: [x @ x - 40],
        lambda x: [x[0] * x[1] * x[2] * x[3] - 25],
        1,
        5,
    ),
    "hs77": Problem(
        lambda x: (
            (x[0] - 1) ** 2
            + (x[0] - x[1]) ** 2
            + (x[2] - 1) ** 2
            + (x[3] - 1) ** 4
            + (x[4] - 1) ** 6
        ),
        [2] * 5,
        lambda x: [
            x[0] ** 2 * x[3] + jnp.sin(x[3] - x[4]) - 2 * ROOT_2,
            x[1] + x[2] ** 4 * x[3] ** 2 - 8 - ROOT_2,
        ],
    ),
    "hs78": Problem(
        lambda x: x[0] * x[1] * x[2] * x[3] * x[4],
        [-2, 1.5, 2, -1, -1],
        lambda x: [x @ x - 10, x[1] * x[2] - 5 * x[3] * x[4], x[0] ** 3 + x[1] ** 3 + 1],
    ),
    "hs100": Problem(
        lambda x: (
            (x[0] - 10) ** 2
            + 5 * (x[1] - 12) ** 2
            + x[2] ** 4
            + 3 * (x[3] - 11) ** 2
            + 10 * x[4] ** 6
            + 7 * x[5] ** 2
            + x[6] ** 4
            - 4 * x[5] * x[6]
            - 10 * x[5]
            - 8 * x[6]
        ),
        [1, 2, 0, 4, 0, 1, 1],
        None,
        lambda x: [
            127 - 2 * x[0] ** 2 - 3 * x[1] ** 4 - x[2] - 4 * x[3] ** 2 - 5 * x[4],
            282 - 7 * x[0] - 3 * x[1] - 10 * x[2] ** 2 - x[3] + x[4],
            196 - 23 * x[0] - x[1] ** 2 - 6 * x[5] ** 2 + 8 * x[6],
            3 * x[0] * x[1] - 4 * x[0] ** 2 - x[1] ** 2 - 2 * x[2] ** 2 - 5 * x[5] + 11 * x[6],
        ],
    ),
}


def flatten_outputs(function):
    return lambda x: jnp.hstack(jax.tree.leaves(function(x)))


def solve_with_scipy(problem):
    """Return the minimum that trust-constr finds from the start."""
    with jax.enable_x64(True):
        constraints = []
        for function, upper in ((problem.equalities, 0), (problem.inequalities, np.inf)):
            if function:
                flat = flatten_outputs(function)
                hessian = jax.jit(jax.hessian(lambda x, v, flat=flat: v @ flat(x)))
                functions = {"jac": jax.jit(jax.jacfwd(flat)), "hess": hessian}
                constraints.append(
                    optimize.NonlinearConstraint(jax.jit(flat), 0, upper, **functions)
                )
        start, objective = np.array(problem.start, float), problem.objective
        return optimize.minimize(
            jax.jit(objective), start, method="trust-constr", jac=jax.jit(jax.grad(objective)),
            hess=jax.jit(jax.hessian(objective)), constraints=constraints,
            bounds=optimize.Bounds(problem.lower + 0 * start, problem.upper + 0 * start),
            options={"gtol": 1e-12, "xtol": 1e-13, "barrier_tol": 1e-12, "maxiter": 3000},
        )  # fmt: skip


def compute_reduced_cov(problem, x):
    """Return the inverse Hessian of the Lagrangian on the null space of the active constraints."""

    def evaluate_constraints(x):
        functions = filter(None, [problem.equalities, problem.inequalities])
        bounds = x - np.array(problem.lower), np.array(problem.upper) - x
        return jnp.hstack([*(flatten_outputs(function)(x) for function in functions), *bounds])

    with jax.enable_x64(True):
        active = np.flatnonzero(np.abs(jax.jit(evaluate_constraints)(x)) < 1e-6)
        jacobian = np.array(jax.jit(jax.jacfwd(evaluate_constraints))(x))[active]
        gradient = jax.jit(jax.grad(problem.objective))(x)
        multipliers = np.linalg.lstsq(jacobian.T, gradient)[0]

        def evaluate_lagrangian(x):
            return problem.objective(x) - multipliers @ evaluate_constraints(x)[active]

        hessian = np.array(jax.jit(jax.hessian(evaluate_lagrangian))(x))
    basis = linalg.null_space(jacobian)
    return basis @ np.linalg.inv(basis.T @ hessian @ basis) @ basis.T
