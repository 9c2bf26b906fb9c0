"""Fits with `constraints=`, against closed forms and SciPy."""

import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from constrained_problems import PROBLEMS, Problem, compute_reduced_cov, solve_with_scipy
from fake_cuda import use_any_gpu
from jax.scipy import special, stats
from numpy.testing import assert_allclose
from scipy import linalg, optimize
from scipy.stats import norm
from support import NORMAL_START, ROOT, flatten_leaves, normal_loglik

import mlefit as ml
from mlefit.errors import InferenceError, ModelError, OptionError, ParameterError

pytestmark = pytest.mark.filterwarnings("ignore:.*boundary:mlefit.FitWarning")

MEANS, COUNTS = np.array([1.0, 2, 6]), np.array([3.0, 5, 12])
Y = np.random.default_rng(0).normal(1, 2, 50)
RESTRICTIONS, TARGETS = np.array([[1.0, 1, 1, 1], [1, -1, 0, 0]]), np.array([9.0, 0])
REGRESSION_START = {"beta": np.zeros(4), "sigma": ml.positive(1)}
RESTRICTED = [ml.equality(lambda p: RESTRICTIONS @ p["beta"] - TARGETS)]
MEAN_IS_SD = [ml.equality(lambda p: p["mu"] - p["sigma"])]


def means_loglik(mu, y):
    return stats.norm.logpdf(y, mu)


def fit_means(*constraints, start=(0.0, 0.0, 0.0), y=MEANS, **options):
    start = np.array(start) if isinstance(start, tuple) else start
    return ml.fit(means_loglik, start, np.array(y, float), constraints=constraints, **options)


def regression_loglik(p, d):
    return stats.norm.logpdf(d["y"], d["X"] @ p["beta"], p["sigma"])


def simulate_regression(rng, *batch_shape):
    X = rng.normal(size=(*batch_shape, 60, 4))
    return {"X": X, "y": X @ [1, 2, 3, 4] + rng.normal(size=X.shape[:-1])}


def solve_restricted_least_squares(X, y):
    inverse = np.linalg.inv(X.mT @ X)
    beta = np.matvec(inverse @ X.mT, y)
    gain = inverse @ RESTRICTIONS.T @ np.linalg.inv(RESTRICTIONS @ inverse @ RESTRICTIONS.T)
    beta = beta - np.matvec(gain, np.matvec(RESTRICTIONS, beta) - TARGETS)
    variance = ((y - np.matvec(X, beta)) ** 2).mean(axis=-1)
    return beta, variance[..., None, None] * (inverse - gain @ RESTRICTIONS @ inverse)


def solve_mean_is_sd(y):
    """Return the normal mean that is also the standard deviation, and its standard error."""
    mean, square = y.mean(axis=-1), (y**2).mean(axis=-1)
    mu = (np.sqrt(mean**2 + 4 * square) - mean) / 2
    return mu, (y.shape[-1] * (3 * square / mu**4 - 2 * mean / mu**3 - mu**-2)) ** -0.5


@pytest.mark.parametrize(
    "backend", ["llvm", *(pytest.param(x, marks=pytest.mark.slow) for x in ("xla", "cuda"))]
)
def test_restricted_least_squares(rng, backend):
    for fit_function, shape in ((ml.fit, ()), (ml.fit_many, (40,))):
        data, options = simulate_regression(rng, *shape), {"constraints": RESTRICTED}
        with use_any_gpu():
            fit = fit_function(
                regression_loglik, REGRESSION_START, data, backend=backend, **options
            )
        beta, cov = solve_restricted_least_squares(**data)
        assert np.all(fit.converged) and fit.backend == backend
        assert_allclose(fit.params["beta"], beta, rtol=1e-9)
        assert_allclose(fit.cov[..., :4, :4], cov, rtol=1e-6, atol=1e-12)
        assert_allclose(np.matvec(RESTRICTIONS, fit.params["beta"]) - TARGETS, 0, atol=1e-14)
        assert_allclose(fit.aic, 2 * 3 - 2 * fit.loglik)
        assert_allclose(fit.bic, np.log(60) * 3 - 2 * fit.loglik)


@pytest.mark.filterwarnings("ignore::UserWarning:scipy")
@pytest.mark.parametrize(
    "name", [x if x == "hs14" else pytest.param(x, marks=pytest.mark.slow) for x in PROBLEMS]
)
def test_hock_schittkowski_problem_matches_trust_constr(name):
    problem = PROBLEMS[name]
    start = ml.bounded(np.array(problem.start, float), problem.lower, problem.upper)
    fit = ml.fit(lambda x: -problem.objective(x), start, constraints=problem.constraints)
    expected = solve_with_scipy(problem)
    assert fit.status == ("boundary" if problem.inequalities else "converged")
    assert_allclose(fit.params, expected.x, atol=1e-4)  # Its barrier keeps it this far inside.
    assert -fit.loglik <= expected.fun + 1e-8
    cov = compute_reduced_cov(problem, fit.params)
    assert_allclose(np.nan_to_num(fit.cov), cov, atol=1e-6 * np.abs(cov).max())


@pytest.mark.parametrize("backend", ["llvm", pytest.param("xla", marks=pytest.mark.slow)])
def test_order_restriction_is_isotonic_regression(rng, backend):
    y = np.arange(5) + rng.normal(size=(300, 5))
    constraints = [ml.inequality(jnp.diff)]
    fits = ml.fit_many(means_loglik, np.zeros(5), y, constraints=constraints, backend=backend)
    expected = np.array([optimize.isotonic_regression(row).x for row in y])
    block_sizes = (expected[:, :, None] == expected[:, None]).sum(axis=2)
    assert_allclose(fits.params, expected, atol=1e-12)
    assert_allclose(fits.se, block_sizes**-0.5, rtol=1e-9)
    assert (np.diff(fits.params) >= 0).all()
    assert list(fits.status) == ["boundary" if n > 1 else "converged" for n in block_sizes.max(1)]
    assert_allclose(fits.aic, 2 * 5 - 2 * fits.loglik)


@pytest.mark.slow
def test_degenerate_active_sets_match_nonnegative_least_squares(rng):
    y = np.linspace(0, 1, 8) ** 2 + 0.3 * rng.normal(size=(300, 8))
    shape = [ml.inequality(lambda mu: [jnp.diff(mu, 2), jnp.diff(mu), mu])]
    fits = ml.fit_many(means_loglik, np.zeros(8), y, constraints=shape)
    hinges = np.column_stack([np.ones(8), np.maximum(np.arange(8)[:, None] - np.arange(7), 0)])
    assert set(fits.status) <= {"boundary", "converged"}
    assert_allclose(fits.params, [hinges @ optimize.nnls(hinges, row)[0] for row in y], atol=1e-9)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:scipy")
@pytest.mark.parametrize("backend", ["llvm", "xla"])
def test_garch_stationarity_matches_trust_constr(rng, backend):
    def loglik(p, y):
        _, variances = jax.lax.scan(lambda v, e: (p[0] + p[1] * e**2 + p[2] * v, v), 1.0, y)
        return stats.norm.logpdf(y, 0, jnp.sqrt(variances))

    def stationarity(p):
        return 0.98 - p[1] - p[2]

    y, variances = np.empty((4, 500)), np.ones(4)
    for t in range(500):
        y[:, t] = variances**0.5 * rng.normal(size=4)
        variances = 0.02 + 0.15 * y[:, t] ** 2 + 0.84 * variances
    start, constraints = ml.positive([0.1, 0.4, 0.7]), [ml.inequality(stationarity)]
    fits = ml.fit_many(loglik, start, y, constraints=constraints, backend=backend)
    assert set(fits.status) == {"boundary", "converged"}
    for status in ("boundary", "converged"):
        k = list(fits.status).index(status)
        problem = Problem(
            lambda p, k=k: -loglik(p, y[k]).sum(), [0.1, 0.1, 0.7], None, stationarity, 0
        )
        assert_allclose(fits[k].params, solve_with_scipy(problem).x, atol=1e-5)
        assert_allclose(fits[k].cov, compute_reduced_cov(problem, fits[k].params), rtol=1e-5)
        assert ("constraints[0] (stationarity) is active" in fits.message[k]) == (
            status == "boundary"
        )


def test_active_inequality_is_named_and_treated_as_a_bound():
    constraints = ml.inequality(lambda mu: mu[2]), ml.inequality(lambda mu: mu - 1.5)
    with pytest.warns(ml.FitWarning, match=r"boundary.*inequality constraints\[1\]\[0\] is active"):
        fit = fit_means(*constraints)
    assert (fit.status, fit.culprits, fit.params[0]) == ("boundary", ("params[0]",), 1.5)
    assert_allclose(fit.se, [np.nan, 1, 1])
    # The other limit is where (mu - 1)**2 exceeds its value at the estimate by the quantile.
    assert_allclose(np.array(fit.confint())[:, 0], [1.5, 1 + (0.25 + 3.841459) ** 0.5], rtol=1e-6)


def test_determined_parameter_is_treated_as_fixed():
    fit = fit_means(ml.equality(lambda mu: [mu[0] + mu[1] - 1, mu[0] - mu[1] - 1]))
    assert fit.converged and fit.se.tolist() == [0, 0, pytest.approx(1)]
    assert_allclose(fit.params, [1, 0, 6], atol=1e-15)
    assert_allclose(np.array(fit.confint(method="profile"))[:, 0], 1, rtol=1e-9)


@pytest.mark.parametrize(
    "constraints",
    [
        [ml.equality(lambda mu: mu - mu.mean()), ml.equality(lambda mu: 2 * (mu[0] - mu[1]))],
        [ml.equality(jnp.diff), ml.inequality(jnp.diff)],
        pytest.param(
            [ml.equality(lambda mu: (np.eye(3) - 1 / 3).astype(np.float32) @ mu)],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_redundant_constraints_count_once(constraints):
    fit = fit_means(*constraints)
    assert fit.converged and fit.aic == pytest.approx(2 - 2 * fit.loglik)
    assert_allclose([fit.params, fit.se], [[3] * 3, [3**-0.5] * 3], rtol=1e-6)


@pytest.mark.parametrize(
    ("constraints", "start", "names"),
    [
        (
            [
                ml.equality(lambda mu: mu[0] - 1),
                ml.equality(jnp.sum),
                ml.inequality(lambda mu: mu[0] - 2),
            ],
            np.zeros(3),
            r"constraints\[0\], constraints\[2\]\.",
        ),
        ([ml.equality(lambda mu: mu @ mu + 1)], np.zeros(3), r"constraints\[0\]\."),
        (
            [ml.equality(lambda mu: mu[:2] - 2)],
            ml.bounded(np.zeros(3), -3, [3, 1, 3]),
            r"constraints\[0\]\[1\]\.",
        ),
    ],
)
def test_contradictory_constraints_are_named(constraints, start, names):
    with pytest.raises(ParameterError, match=f"satisfy {names} The constraints contradict"):
        fit_means(*constraints, start=start)


@pytest.mark.slow
def test_contradiction_that_drives_a_scale_to_zero_is_named():
    constraints = [
        ml.inequality(lambda p: p["mu"] - 2),
        ml.inequality(lambda p: 9 - p["sigma"]),
        ml.inequality(lambda p: 1 - p["mu"] - p["sigma"]),
    ]
    y = np.random.default_rng(86).normal(size=20)
    with pytest.raises(ParameterError, match=r"satisfy constraints\[0\], constraints\[2\]\."):
        ml.fit(normal_loglik, NORMAL_START, y, constraints=constraints)


def test_contradiction_in_a_batch_is_a_status_unless_it_affects_all():
    def fit_given_means(means):
        start = {"mu": ml.fixed(ml.each(means)), "sigma": ml.positive(1)}
        return ml.fit_many(normal_loglik, start, Y.reshape(2, 25), constraints=MEAN_IS_SD)

    with pytest.warns(ml.FitWarning, match=r"satisfy constraints\[0\]"):
        fits = fit_given_means([2.0, -1.0])
    assert list(fits.status) == ["converged", "invalid_start"] and fits.params["sigma"][0] == 2
    with pytest.raises(ParameterError, match=r"satisfy constraints\[0\]"):
        fit_given_means([-2.0, -1.0])


@pytest.mark.slow
def test_effects_that_sum_to_zero_are_identified():
    def loglik(p, y):
        return stats.norm.logpdf(y, p["mu"] + p["effects"])

    y, start = Y.reshape(10, 5), {"mu": 0, "effects": np.ones(5)}
    fit = ml.fit(loglik, start, y, constraints=[ml.equality(lambda p: p["effects"].sum())])
    assert fit.converged and fit.aic == pytest.approx(2 * 5 - 2 * fit.loglik)
    assert_allclose(fit.params["effects"], y.mean(axis=0) - y.mean())
    assert_allclose(fit.cov, linalg.block_diag(1 / 50, (np.eye(5) - 1 / 5) / 10), atol=1e-12)
    with pytest.raises(InferenceError, match="no finite, definite information"):
        ml.score_test(fit)
    with pytest.warns(ml.FitWarning, match="not_identified"):
        ml.fit(loglik, start, y, constraints=[ml.equality(lambda p: jnp.diff(p["effects"][:2]))])


@pytest.mark.parametrize("start", [0.0, 5.0])
def test_unit_vector_has_the_curvature_of_its_constraint(rng, start):
    y, unit_norm = rng.normal(1, 1, (30, 3)), [ml.equality(lambda v: v @ v - 1)]
    fit = ml.fit(lambda v, y: y @ v, np.full(3, start), y, constraints=unit_norm)
    length = np.linalg.norm(y.sum(axis=0))
    direction = y.sum(axis=0) / length
    assert fit.converged and abs(fit.params @ fit.params - 1) < 2e-15
    assert_allclose(fit.params, direction, rtol=1e-9)
    assert_allclose(fit.cov, (np.eye(3) - np.outer(direction, direction)) / length, rtol=1e-6)


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_units_change_nothing(unit):
    mu, se = solve_mean_is_sd(Y)
    scaled = [ml.equality(lambda p: np.array([unit]) * (p["mu"] - p["sigma"]))]
    fit = ml.fit(normal_loglik, NORMAL_START, Y, constraints=scaled)
    assert_allclose([fit.params["mu"], fit.se["mu"]], [mu, se], rtol=1e-7)
    start = {"mu": 0, "sigma": ml.positive(unit)}
    fit = ml.fit(normal_loglik, start, unit * Y, constraints=MEAN_IS_SD)
    assert_allclose([fit.params["mu"], fit.se["mu"]], [unit * mu, unit * se], rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_start_far_from_the_scale_of_the_data(unit):
    fit = ml.fit(normal_loglik, NORMAL_START, unit * Y, constraints=MEAN_IS_SD)
    assert_allclose([fit.params["mu"], fit.se["mu"]], solve_mean_is_sd(unit * Y), rtol=1e-7)


def test_constraints_that_mix_very_different_standard_errors():
    sd = np.array([1, 1e-7, 1e-7])
    constraints = [ml.equality(lambda mu: mu[0] - mu[1:])]
    fit = ml.fit(lambda mu: stats.norm.logpdf(MEANS * sd, mu, sd), 0 * sd, constraints=constraints)
    assert_allclose(fit.params, np.average(MEANS * sd, weights=sd**-2), rtol=1e-9)
    assert_allclose(fit.se, (sd**-2).sum() ** -0.5, rtol=1e-7)


@pytest.mark.slow
def test_constraints_with_domains_and_penalties():
    def loglik(p, counts):
        return special.xlogy(counts, p)

    total = ml.equality(lambda p: p.sum() - 1)
    equilibrium = ml.equality(lambda p: p[1] ** 2 - 4 * p[0] * p[2])  # of Hardy and Weinberg
    q = (2 * COUNTS[0] + COUNTS[1]) / 40
    for start in (ml.simplex(np.ones(3) / 3), ml.positive(np.ones(3))):
        fit = ml.fit(loglik, start, COUNTS, constraints=[total, equilibrium])
        assert fit.converged and fit.aic == pytest.approx(2 - 2 * fit.loglik)
        assert_allclose(fit.params, [q**2, 2 * q * (1 - q), (1 - q) ** 2])
        assert_allclose(fit.se[0], 2 * q * (q * (1 - q) / 40) ** 0.5, rtol=1e-6)
    fit = ml.fit(loglik, ml.positive(np.ones(3)), np.array([0.0, 5, 15]), constraints=[total])
    assert (fit.status, fit.culprits, fit.params[0]) == ("boundary", ("params[0]",), 0)
    assert_allclose(fit.se[1:], (0.25 * 0.75 / 20) ** 0.5, rtol=1e-6)
    fit = fit_means(ml.equality(jnp.sum), penalty=lambda mu: mu @ mu / 2)
    assert_allclose([fit.params, fit.se], [(MEANS - 3) / 2, [3**-0.5] * 3])
    assert fit.loglik == pytest.approx(-((MEANS - fit.params) ** 2 + np.log(2 * np.pi)).sum() / 2)
    fit = fit_means(ml.equality(jnp.sum), start=ml.fixed([2.0, 0, 0], [True, False, False]))
    assert_allclose([fit.params, fit.se], [[2, -3, 1], [0, 0.5**0.5, 0.5**0.5]])


@pytest.mark.slow
def test_constraints_with_latent_variables(rng):
    def loglik(p, y):
        return stats.norm.logpdf(y, p["u"][:, None], p["sd"]), stats.norm.logpdf(
            p["u"], 0, p["tau"]
        )

    y = rng.normal(size=(12, 1)) + rng.normal(size=(12, 4))
    start = {"sd": ml.positive(1), "tau": ml.positive(3), "u": ml.latent(np.zeros(12))}
    fit = ml.fit(loglik, start, y, constraints=[ml.equality(lambda p: p["sd"] - p["tau"])])
    sd = np.sqrt(np.vecdot(y @ np.linalg.inv(np.eye(4) + 1), y).sum() / y.size)
    assert_allclose([fit.params["tau"], fit.se["tau"]], [sd, sd / (2 * y.size) ** 0.5], rtol=1e-6)
    with pytest.raises(ModelError, match="`constraints` cannot read a latent variable"):
        ml.fit(loglik, start, y, constraints=[ml.equality(lambda p: p["u"].sum())])


@pytest.mark.slow
def test_constraints_at_a_kink_and_at_an_edge(rng):
    X = rng.normal(size=(50, 3))
    data = {"X": X, "y": X @ [1, 2, 3] + rng.laplace(size=50)}
    with pytest.warns(ml.FitWarning, match="nonsmooth"):
        fit = ml.fit(
            lambda b, d: -jnp.abs(d["y"] - d["X"] @ b), np.zeros(3), data,
            constraints=[ml.equality(lambda b: b.sum() - 5)],
        )  # fmt: skip
    matrix = np.block([[X, np.eye(50), -np.eye(50)], [np.ones(3), np.zeros(100)]])
    bounds, costs = [(None, None)] * 3 + [(0, None)] * 100, np.arange(103) >= 3
    expected = optimize.linprog(costs, A_eq=matrix, b_eq=[*data["y"], 5], bounds=bounds)
    assert_allclose([*fit.params, -fit.loglik], [*expected.x[:3], expected.fun], rtol=1e-5)
    with pytest.warns(ml.FitWarning, match="nonsmooth"):
        fit = ml.fit(
            lambda p, y: stats.uniform.logpdf(y, *p), [0, 10], [2, 3, 5, 6],
            constraints=[ml.equality(lambda p: p[1] - 5 * p[0])],
        )  # fmt: skip
    assert_allclose(fit.params, [1, 5], rtol=1e-5)


@pytest.mark.slow
def test_parameter_that_diverges_under_a_constraint_has_no_finite_maximum():
    def loglik(p, y):
        return stats.t.logpdf(y, p["df"], p["mu"], p["sigma"])

    y, start = np.linspace(-1, 3, 20), NORMAL_START | {"df": ml.positive(5)}
    with pytest.warns(ml.FitWarning, match="no_finite_maximum"):
        fit = ml.fit(loglik, start, y, constraints=MEAN_IS_SD)
    assert fit.culprits == ("df",)
    assert_allclose([fit.params["mu"], fit.se["mu"]], solve_mean_is_sd(y), rtol=1e-4)
    fit = ml.fit(
        loglik, start, y, constraints=[*MEAN_IS_SD, ml.inequality(lambda p: 1e3 - p["df"])]
    )
    assert (fit.status, fit.culprits, fit.params["df"]) == ("boundary", ("df",), 1e3)


def test_restarts_find_each_constrained_maximum():
    def loglik(v):
        return 0.3 * v[0] - v[0] ** 2 - 3 * v[1] ** 2

    fit = ml.fit(loglik, [-1, 0.1], constraints=[ml.equality(lambda v: v @ v - 1)], restarts=8)
    assert_allclose(fit.params, [1, 0], atol=1e-9)
    assert_allclose(fit.maxima[["loglik", "params[0]"]], [[-0.7, 1], [-1.3, -1]])
    assert fit.maxima["starts"].sum() == 9


def test_ragged_batch_with_missing_values():
    datasets = [Y[:5], Y[:17], np.append(Y[:8], np.nan), Y[:30]]
    with pytest.warns(ml.FitWarning, match="missing value in row 8"):
        fits = ml.fit_many(normal_loglik, NORMAL_START, datasets, constraints=MEAN_IS_SD)
    assert_allclose(
        np.c_[fits.params["mu"], fits.se["mu"]], list(map(solve_mean_is_sd, datasets)), 1e-7
    )


def test_too_few_steps_are_not_converged():
    with pytest.warns(ml.FitWarning, match=r"not_converged.*violates constraints\[0\]"):
        fit = ml.fit(normal_loglik, NORMAL_START, Y, constraints=MEAN_IS_SD, max_steps=1)
    assert np.isnan(flatten_leaves(fit.se)).all()
    assert fit.loglik == pytest.approx(norm.logpdf(Y, *fit.params.values()).sum())


def test_large_dataset_is_not_streamed_without_its_constraints(monkeypatch):
    monkeypatch.setattr("mlefit.fitting.problem._MIN_STREAMED_BYTES", 1)
    fit = ml.fit(normal_loglik, NORMAL_START, Y, constraints=MEAN_IS_SD)
    assert fit.params["mu"] == pytest.approx(solve_mean_is_sd(Y)[0])


@pytest.mark.slow
def test_process_executor():
    y, constraints = Y.reshape(5, 10), [ml.equality(lambda p: p["mu"] - p["sigma"])]

    def loglik(p, y):
        return stats.norm.logpdf(y, p["mu"], p["sigma"])

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        fits = ml.fit_many(loglik, NORMAL_START, y, constraints=constraints, executor=executor)
    assert_allclose([fits.params["mu"], fits.se["mu"]], solve_mean_is_sd(y), rtol=1e-7)


STORED_Y = np.array([[1.0, 2, 6], [2, 4, 12], [5, 6, 7]])
STORED_CONSTRAINTS = [ml.inequality(lambda p: 2 * p["sigma"] - p["mu"])]


def assert_stored_results(fits):
    assert list(fits.status) == ["converged", "converged", "boundary"]
    assert "constraints[0] is active" in fits.message[2]
    # With mu = 2 sigma, the score is a quadratic in sigma.
    assert_allclose(fits.params["mu"], [3, 6, 2 * (np.sqrt(36 + 110 / 3) - 6)])


def test_stored_file_of_format_3_loads():
    path = ROOT / "tests" / "stored" / "fits-3.mlefit"
    assert_stored_results(ml.load(path))
    fits = ml.load(path, normal_loglik, STORED_Y, constraints=STORED_CONSTRAINTS)
    assert_allclose(fits.with_cov("sandwich").se["mu"][0], STORED_Y[0].std() / 3**0.5)


def test_stored_checkpoint_of_format_3_resumes(tmp_path, monkeypatch):
    if jax.__version__ != "0.12.2":
        pytest.skip("the stored checkpoints hash the model as JAX 0.12.2 traces it")
    shutil.copytree(ROOT / "tests" / "stored" / "checkpoint-3", tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("mlefit.fitting.pipeline.FitPipeline.run", None)
    arguments = normal_loglik, NORMAL_START, STORED_Y
    assert_stored_results(
        ml.fit_many(*arguments, constraints=STORED_CONSTRAINTS, checkpoint=tmp_path)
    )
    for constraints in ([], [ml.equality(STORED_CONSTRAINTS[0].function)]):
        with pytest.raises(OptionError, match="different model"):
            ml.fit_many(*arguments, constraints=constraints, checkpoint=tmp_path)


def test_saved_and_pickled_results_keep_their_constraints(tmp_path):
    fit = ml.fit(normal_loglik, NORMAL_START, Y, constraints=MEAN_IS_SD)
    fit.save(path := tmp_path / "fit")
    for restored in (ml.load(path), pickle.loads(pickle.dumps(fit))):
        assert restored.aic == pytest.approx(2 - 2 * fit.loglik)
    replicates = ml.load(path, normal_loglik, Y, constraints=MEAN_IS_SD).bootstrap(20)
    assert_allclose(replicates.params["mu"], replicates.params["sigma"], rtol=1e-15)
    with pytest.raises(OptionError, match=r"had constraints\[0\]\. Pass"):
        ml.load(path, normal_loglik, Y)
    with pytest.raises(ValueError, match="not what was fitted"):
        ml.load(path, normal_loglik, Y, constraints=[ml.equality(lambda p: p["mu"] - 1)])


def test_invalid_and_unsupported_arguments_are_named():
    valid = ml.equality(jnp.sum)
    for options, name in (
        ({"cov": "none"}, 'cov="none"'),
        ({"solver": optax.adam(0.1)}, "an Optax solver"),
        ({"solver": optax.adam(0.1), "batch_size": 2}, "`batch_size`"),
    ):
        with pytest.raises(OptionError, match=f"`constraints` cannot be used with {name}"):
            fit_means(valid, **options)
    with pytest.raises(TypeError, match="constraints"):
        ml.estimator(means_loglik, 0, constraints=[valid])
    with pytest.raises(OptionError, match=r"list of ml\.equality"):
        fit_means(jnp.sum)
    with pytest.raises(OptionError, match="function of the parameters"):
        ml.inequality(3)
    with pytest.raises(ModelError, match=r"constraints\[1\] returned bool values"):
        fit_means(valid, ml.inequality(lambda mu: mu[0] >= 1))
    with pytest.raises(TypeError, match=r"raised by constraints\[0\]"):
        fit_means(ml.equality(lambda mu, y: mu))
