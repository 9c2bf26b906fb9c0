"""Models with a kink in each of many parameters, against the conditions for a maximum."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from statsmodels.tools.numdiff import approx_fprime
from support import flatten_leaves, ignore_fit_warnings

import mlefit as ml

slow = pytest.mark.slow


class TemplateModel:
    """Binned counts of a signal, and of a background that each nuisance parameter distorts."""

    def __init__(self, size, is_exponential, seed=0):
        rng, x = np.random.default_rng(seed), np.linspace(0, 1, 60)
        self.is_exponential, self.size = is_exponential, size
        self.signal, self.background = 60 * np.exp(-50 * (x - 0.5) ** 2), 400 * np.exp(-x)
        self.up = rng.normal(0, 0.02, (size, len(x)))
        self.down = rng.normal(0, 0.02, (size, len(x))) - self.up / 2
        alpha = rng.normal(0, 0.5, size)
        self.counts = rng.poisson(self.predict(np, 1.0, alpha.clip(0), (-alpha).clip(0)))
        self.start = {"mu": 1.0, "alpha": np.zeros(size)}

    def predict(self, xp, mu, positive, negative):
        shift = positive @ self.up + negative @ self.down
        return mu * self.signal + self.background * (
            xp.exp(shift) if self.is_exponential else 1 + shift
        )

    def compute_total(self, xp, mu, alpha, counts):
        positive = xp.where(alpha.real > 0, alpha, 0)
        mean = self.predict(xp, mu, positive, positive - alpha)
        return counts * xp.log(mean / self.background) - mean + self.background, -0.5 * alpha**2

    def loglik(self, p, counts):
        terms, constraints = self.compute_total(jnp, p["mu"], p["alpha"], counts)
        return terms, constraints.sum()

    def check_fit(self, fit, counts):
        """Check the conditions for a maximum, and the standard errors, in NumPy."""

        def compute_total(x):
            return sum(map(np.sum, self.compute_total(np, x[0], x[1:], counts)))

        x, steps = np.r_[fit.params["mu"], fit.params["alpha"]], 1e-6 * np.eye(1 + self.size)
        is_kink = x == 0
        assert fit.status == ("nonsmooth" if is_kink.any() else "converged")
        assert set(fit.culprits) == {f"alpha[{j}]" for j in np.flatnonzero(is_kink[1:])}
        assert max(compute_total(x + step) for step in (*steps, *-steps)) < compute_total(x) + 1e-11

        def compute_gradient(free):
            point = x.astype(complex)
            point[~is_kink] = free
            return np.array([compute_total(point + 1j * h).imag / 1e-6 for h in steps[~is_kink]])

        hessian = approx_fprime(x[~is_kink], compute_gradient, 1e-6, centered=True)
        se = np.r_[fit.se["mu"], fit.se["alpha"]]
        np.testing.assert_allclose(se[~is_kink], np.diag(np.linalg.inv(-hessian)) ** 0.5, 1e-5)
        assert np.isnan(se[is_kink]).all()
        return is_kink.sum()


@slow
@pytest.mark.parametrize("is_exponential", [False, True])
def test_template_fit_with_a_hundred_parameters(is_exponential):
    model = TemplateModel(100, is_exponential)
    bounded = {"mu": ml.bounded(1, 0, 10), "alpha": ml.bounded(np.zeros(100), -5, 5)}
    with pytest.warns(ml.FitWarning, match="nonsmooth"):
        fit = ml.fit(model.loglik, bounded if is_exponential else model.start, model.counts)
    assert model.check_fit(fit, model.counts) >= 5


@pytest.mark.parametrize("backend", ["llvm", pytest.param("xla", marks=slow)])
def test_batch_of_small_template_fits(backend):
    model = TemplateModel(4, is_exponential=False)
    counts = np.random.default_rng(1).poisson(model.background + model.signal, (40, 60))
    with ignore_fit_warnings():
        fits = ml.fit_many(model.loglik, model.start, counts, backend=backend)
    kink_counts = [model.check_fit(fits[k], row) for k, row in enumerate(counts)]
    assert min(kink_counts) == 0 < 1 < max(kink_counts)


_rng = np.random.default_rng(2)
X = _rng.normal(size=(80, 8)) + _rng.normal(size=(80, 1))
Y = X[:, :3] @ [1, -2, 0.5] + _rng.normal(size=80)


def solve_lasso(X, y):
    """Return the coefficients and the cost, from their positive and negative parts."""
    signed = np.hstack([X, -X])

    def compute_cost(parts):
        residuals = y - signed @ parts
        return residuals @ residuals / 2 + 15 * parts.sum(), 15 - residuals @ signed

    start = np.ones(signed.shape[1])
    result = minimize(compute_cost, start, jac=True, bounds=[(0, None)] * len(start), tol=1e-15)
    return np.subtract(*np.split(result.x, 2)), result.fun


@pytest.mark.parametrize("centre", [0, pytest.param(1, marks=slow)])
def test_lasso_matches_a_bounded_problem(centre):
    expected, _ = solve_lasso(X, Y)
    with pytest.warns(ml.FitWarning, match="nonsmooth"):
        fit = ml.fit(
            lambda b, d: -0.5 * (d["y"] - d["X"] @ (b - centre)) ** 2,
            np.full(8, 0.3),
            {"X": X, "y": Y},
            penalty=lambda b: 15 * jnp.abs(b - centre),
        )
    np.testing.assert_allclose(fit.params - centre, expected, atol=1e-7)
    np.testing.assert_array_equal(np.isnan(flatten_leaves(fit.se)), expected == 0)


@slow
@pytest.mark.parametrize("mu", [1.0, 3.0])
def test_expected_counts_are_fitted_exactly_on_every_kink(mu):
    """The slope is 0 on both sides of each kink, and only the curvature differs."""
    model = TemplateModel(20, is_exponential=True)
    counts = model.signal + model.background
    with pytest.warns(ml.FitWarning, match="nonsmooth"):
        fit = ml.fit(model.loglik, model.start | {"mu": mu}, counts)
    assert len(fit.culprits) == 20
    expected = [1, (model.signal**2 / counts).sum() ** -0.5]
    np.testing.assert_allclose([fit.params["mu"], fit.se["mu"]], expected, rtol=1e-7)


def test_kink_along_a_diagonal_is_not_a_maximum_at_the_origin():
    """Along each coordinate alone the value decreases from (0, 0), and along a = b it increases."""
    with ignore_fit_warnings():
        fit = ml.fit(lambda x: -5 * jnp.abs(x[0] - x[1]) - ((x - 1.5) ** 2).sum(), np.zeros(2))
    assert fit.loglik > -0.01  # against -4.5 at the origin, and 0 at the maximum


def test_profile_interval_follows_the_kinks():
    with ignore_fit_warnings():
        fit = ml.fit(lambda b: (-0.5 * (Y - X @ b) ** 2, -15 * jnp.abs(b).sum()), np.full(8, 0.3))
    for limits in fit.confint(method="profile"):
        for j, limit in enumerate(limits):
            cost = solve_lasso(np.delete(X, j, axis=1), Y - X[:, j] * limit)[1] + 15 * abs(limit)
            assert cost + fit.loglik == pytest.approx(1.920729, abs=2e-3)
