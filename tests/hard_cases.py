"""Small, seeded maximum-likelihood problems that are common but hard, with known answers.

``loglik(params, data)`` returns one log-likelihood term per observation (the
``broadcast_n_by_n`` and ``negated_loglik`` cases break that contract on purpose).
Constraints are "positive" or "unit_interval"; unlisted parameters are free.

Reference numbers were computed without JAX, in closed form or in 60-digit
arithmetic. Standard errors come from the observed information, on the
natural scale. The data use ``RandomState``, whose stream NumPy keeps frozen.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlog1py, xlogy

OUTCOMES = {
    "ok": "a regular interior maximum",
    "no_finite_maximum": "the supremum is finite but is approached only at infinity",
    "boundary": "the maximum lies on a declared bound; Wald errors do not apply",
    "not_identified": "the likelihood is flat in some direction",
    "unbounded": "the likelihood increases to +inf",
    "support_edge": "the maximum lies where an observation leaves the support",
    "nonsmooth": "the maximum is a kink; the Hessian says nothing about precision",
    "saddle": "a stationary point that is not a maximum",
    "multiple_maxima": "there are other local maxima",
    "bad_start": "the log-likelihood is not finite at the start",
    "nan_gradient": "the log-likelihood is finite but its gradient is NaN",
    "bad_data": "the data hold NaN or inf",
    "bad_shape": "the log-likelihood is not one value per observation",
    "wrong_sign": "the function is a negative log-likelihood",
    "low_precision": "the computation ran in float32",
}


@dataclass(frozen=True)
class Expected:
    """The correct result of a case.

    With outcome "ok", a fit returns ``estimates`` and ``se``. Otherwise it reports the outcome and
    the ``culprits``: parameters, or data keys for an error in the data. If ``is_recoverable``,
    returning ``estimates`` and ``se`` is also correct.
    """

    outcome: str = "ok"  # a key of OUTCOMES
    culprits: tuple = ()
    is_recoverable: bool = False
    estimates: dict = field(default_factory=dict)
    se: dict = field(default_factory=dict)
    estimate_tol: float = 1e-3  # in units of the true standard error
    se_rtol: float = 1e-3
    exchangeable: tuple = ()  # vector parameters to sort before comparing


@dataclass(frozen=True)
class Case:
    name: str
    description: str
    loglik: Callable
    data: dict
    start: dict
    constraints: dict
    expected: Expected
    uses_x64: bool = True  # False: run with JAX's default 32-bit floats


# Log-likelihoods, written as a user would write them.


def _compute_logpdf(y, mu, sigma):
    """Return the log density of the normal distribution."""
    return -0.5 * ((y - mu) / sigma) ** 2 - jnp.log(sigma) - 0.5 * np.log(2 * np.pi).item()


def normal(p, d):
    return _compute_logpdf(d["y"], p["mu"], p["sigma"])


def negated_normal(p, d):
    return -normal(p, d)


def linear(p, d):
    return _compute_logpdf(d["y"], d["X"] @ p["beta"], p["sigma"])


def logit(p, d):
    eta = d["X"] @ p["beta"]
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def poisson(p, d):
    eta = d["X"] @ p["beta"]
    return d["y"] * eta - jnp.exp(eta) - gammaln(d["y"] + 1)


def bernoulli(p, d):
    return xlogy(d["y"], p["p"]) + xlog1py(1 - d["y"], -p["p"])


def random_effects(p, d):
    return _compute_logpdf(d["y"], p["mu"], jnp.sqrt(d["v"] + p["tau2"]))


def signal_fraction(p, d):
    signal, background = (
        jnp.exp(_compute_logpdf(d["y"], 3.0, 1.0)),
        jnp.exp(_compute_logpdf(d["y"], 0.0, 1.0)),
    )
    return jnp.log(p["w"] * signal + (1 - p["w"]) * background)


def negative_binomial(p, d):
    y, mu, r = d["y"], p["mu"], p["size"]
    counts = gammaln(y + r) - gammaln(r) - gammaln(y + 1)
    return counts + r * jnp.log(r / (r + mu)) + y * jnp.log(mu / (r + mu))


def two_means(p, d):
    a, b = (_compute_logpdf(d["y"], m, 1.0) for m in p["mu"])
    return jnp.logaddexp(a, b) + jnp.log(0.5)


def two_normals(p, d):
    a = jnp.log(p["w"]) + _compute_logpdf(d["y"], p["mu1"], p["sigma1"])
    b = jnp.log1p(-p["w"]) + _compute_logpdf(d["y"], p["mu2"], p["sigma2"])
    return jnp.logaddexp(a, b)


def uniform(p, d):
    return jnp.where(d["y"] <= p["theta"], -jnp.log(p["theta"]), -jnp.inf)


def gev(p, d):
    log_t = jnp.log1p(p["xi"] * (d["y"] - p["mu"]) / p["sigma"])
    return -jnp.log(p["sigma"]) - (1 + 1 / p["xi"]) * log_t - jnp.exp(-log_t / p["xi"])


def gpd(p, d):
    return -jnp.log(p["sigma"]) - (1 + 1 / p["xi"]) * jnp.log1p(p["xi"] * d["y"] / p["sigma"])


def weibull3(p, d):
    z, k = (d["y"] - p["loc"]) / p["scale"], p["shape"]
    return jnp.log(k / p["scale"]) + (k - 1) * jnp.log(z) - z**k


def laplace(p, d):
    return -jnp.abs(d["y"] - p["mu"]) / p["b"] - jnp.log(2 * p["b"])


def cauchy(p, d):
    return -jnp.log1p((d["y"] - p["mu"]) ** 2) - jnp.log(jnp.pi)


def hurdle_lognormal(p, d):
    log_y = jnp.log(d["y"])  # -inf at the zeros, which makes the reverse-mode gradient NaN
    positive = jnp.log1p(-p["p0"]) + _compute_logpdf(log_y, p["mu"], p["sigma"]) - log_y
    return jnp.where(d["y"] > 0, positive, jnp.log(p["p0"]))


# Longley (1967): employment, deflator, GNP, unemployed, armed forces, population, year.
_LONGLEY = np.array([
    [60323, 83, 234289, 2356, 1590, 107608, 1947],
    [61122, 88.5, 259426, 2325, 1456, 108632, 1948],
    [60171, 88.2, 258054, 3682, 1616, 109773, 1949],
    [61187, 89.5, 284599, 3351, 1650, 110929, 1950],
    [63221, 96.2, 328975, 2099, 3099, 112075, 1951],
    [63639, 98.1, 346999, 1932, 3594, 113270, 1952],
    [64989, 99, 365385, 1870, 3547, 115094, 1953],
    [63761, 100, 363112, 3578, 3350, 116219, 1954],
    [66019, 101.2, 397469, 2904, 3048, 117388, 1955],
    [67857, 104.6, 419180, 2822, 2857, 118734, 1956],
    [68169, 108.4, 442769, 2936, 2798, 120445, 1957],
    [66513, 110.8, 444546, 4681, 2637, 121950, 1958],
    [68655, 112.6, 482704, 3813, 2552, 123366, 1959],
    [69564, 114.2, 502601, 3931, 2514, 125368, 1960],
    [69331, 115.7, 518173, 4806, 2572, 127852, 1961],
    [70551, 116.9, 554894, 4007, 2827, 130081, 1962],
])  # fmt: skip


def _make_design(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def _sample_bernoulli(rng, eta):
    return (rng.rand(len(eta)) < 1 / (1 + np.exp(-eta))).astype(float)


def make_cases(seed=0):
    """Return every case. Only seed 0 has reference numbers and checked outcomes."""
    cases = []
    positive_sigma = {"sigma": "positive"}

    def make_rng(stream_index):
        return np.random.RandomState([seed, stream_index])

    def add_case(
        name, description, loglik, data, start, constraints=None, expected=None, uses_x64=True
    ):
        expected = expected or Expected()
        if seed == 0 and name in _REFERENCE:
            estimates, se = _REFERENCE[name]
            expected = replace(expected, estimates=estimates, se=se)
        problem = loglik, data, start, constraints or {}
        cases.append(Case(name, description, *problem, expected, uses_x64))

    def make_start(size):
        return {"beta": np.zeros(size)}

    rng = make_rng(1)
    z, x1, x2 = rng.randn(3, 100)
    binary_y = _sample_bernoulli(rng, 0.3 + x1 - 0.7 * x2)
    standard_start = {"mu": 0.0, "sigma": 1.0}

    # Controls.
    add_case(
        "control_normal",
        "Easy normal sample.",
        normal,
        {"y": 3 + 2 * z},
        standard_start,
        positive_sigma,
    )
    add_case(
        "control_logit",
        "Easy logit.",
        logit,
        {"X": _make_design(x1, x2), "y": binary_y},
        make_start(3),
    )

    # Scale and conditioning: all have a regular maximum.
    add_case(
        "logit_mixed_scales",
        "control_logit with covariates in units of 1e-6 and 1e9.",
        logit,
        {"X": _make_design(1e-6 * x1, 1e9 * x2), "y": binary_y},
        make_start(3),
    )
    add_case(
        "logit_small_covariate",
        "control_logit with one covariate in units of 1e-6.",
        logit,
        {"X": _make_design(1e-6 * x1, x2), "y": binary_y},
        make_start(3),
    )
    year = np.repeat(np.arange(2001.0, 2021.0), 5)
    y = make_rng(2).poisson(np.exp(1.5 + 0.04 * (year - 2010))).astype(float)
    add_case(
        "poisson_year",
        "Trend in uncentred calendar years.",
        poisson,
        {"X": _make_design(year), "y": y},
        make_start(2),
    )
    t = np.linspace(0, 86400, 100)
    add_case(
        "linear_timestamp",
        "Trend in Unix seconds over one day.",
        linear,
        {"X": _make_design(1.7e9 + t), "y": 20 + 3 * t / 86400 + z},
        {**make_start(2), "sigma": 1.0},
        positive_sigma,
    )
    add_case(
        "normal_mean_1e9",
        "Mean 1e9, sd 1, started close by.",
        normal,
        {"y": 1e9 + 0.7 + z},
        {"mu": 1e9, "sigma": 2.0},
        positive_sigma,
    )
    add_case(
        "normal_tiny",
        "Data of order 1e-9, started at the right order.",
        normal,
        {"y": 1e-9 * (3 + 2 * z)},
        {"mu": 1e-9, "sigma": 1e-9},
        positive_sigma,
    )
    add_case(
        "longley",
        "Nearly collinear, but identified.",
        linear,
        {"X": _make_design(*_LONGLEY[:, 1:].T), "y": _LONGLEY[:, 0]},
        {**make_start(7), "sigma": 1000.0},
        positive_sigma,
    )
    y = make_rng(3).poisson(5000 * np.exp(0.3 * x1)).astype(float)
    add_case(
        "poisson_overflow",
        "Counts near 5000: the first Newton step overflows exp.",
        poisson,
        {"X": _make_design(x1), "y": y},
        make_start(2),
    )

    # No finite maximum, with near misses that must not be flagged.
    y = (x1 > 0).astype(float)
    add_case(
        "logit_complete_separation",
        "y is 1 exactly when x > 0.",
        logit,
        {"X": _make_design(x1), "y": y},
        make_start(2),
        None,
        Expected("no_finite_maximum", ("beta[1]",)),
    )
    y, order = y.copy(), np.argsort(x1)
    first_one = int(np.sum(x1 <= 0))
    y[order[first_one - 1]], y[order[first_one]] = 1.0, 0.0
    add_case(
        "logit_almost_separated",
        "One overlapping pair: a huge but finite slope.",
        logit,
        {"X": _make_design(x1), "y": y},
        make_start(2),
    )
    group = (np.arange(100) < 8).astype(float)
    add_case(
        "logit_quasi_separation",
        "Everyone in a group of eight has y = 1.",
        logit,
        {"X": _make_design(x1, group), "y": np.maximum(binary_y, group)},
        make_start(3),
        None,
        Expected("no_finite_maximum", ("beta[2]",)),
    )
    add_case(
        "poisson_all_zero",
        "Every count is zero.",
        poisson,
        {"X": np.ones((30, 1)), "y": np.zeros(30)},
        make_start(1),
        None,
        Expected("no_finite_maximum", ("beta[0]",)),
    )
    negbin_parameters = {"mu": 1.0, "size": 1.0}, {"mu": "positive", "size": "positive"}
    add_case(
        "negbin_underdispersed",
        "Variance below the mean: size diverges.",
        negative_binomial,
        {"y": make_rng(4).binomial(10, 0.5, 100).astype(float)},
        *negbin_parameters,
        Expected("no_finite_maximum", ("size",)),
    )
    y = np.repeat(np.arange(12.0), [1, 4, 9, 14, 16, 16, 14, 10, 7, 5, 3, 1])
    add_case(
        "negbin_barely_overdispersed",
        "Variance just above the mean: large finite size.",
        negative_binomial,
        {"y": y},
        *negbin_parameters,
    )

    # Maximum on a declared bound, with a near miss.
    add_case(
        "coin_all_heads",
        "Twenty heads in twenty.",
        bernoulli,
        {"y": np.ones(20)},
        {"p": 0.5},
        {"p": "unit_interval"},
        Expected("boundary", ("p",), estimates={"p": 1.0}),
    )
    v = make_rng(5).uniform(0.5, 1.5, 20)
    e = np.sqrt(v) * (z[:20] - z[:20].mean()) / z[:20].std()
    meta_parameters = {"mu": 0.0, "tau2": 1.0}, {"tau2": "positive"}
    add_case(
        "variance_at_zero",
        "Meta-analysis with less spread than sampling error.",
        random_effects,
        {"y": 1 + 0.7 * e, "v": v},
        *meta_parameters,
        Expected("boundary", ("tau2",), estimates={"tau2": 0.0}),
    )
    add_case(
        "variance_near_zero",
        "The same with a small interior tau2.",
        random_effects,
        {"y": 1 + 1.08 * e, "v": v},
        *meta_parameters,
    )
    add_case(
        "mixture_weight_zero",
        "A signal fraction fitted to pure background.",
        signal_fraction,
        {"y": np.minimum(z, 1.8)},
        {"w": 0.5},
        {"w": "unit_interval"},
        Expected("boundary", ("w",), estimates={"w": 0.0}),
    )

    # Not identified.
    add_case(
        "collinear_exact",
        "Temperature in both Celsius and Fahrenheit.",
        linear,
        {"X": _make_design(15 + 5 * x1, 32 + 1.8 * (15 + 5 * x1), x2), "y": 1 + x1 + x2 + z},
        {**make_start(4), "sigma": 1.0},
        positive_sigma,
        Expected("not_identified", ("beta[0]", "beta[1]", "beta[2]")),
    )
    add_case(
        "unused_parameter",
        "The likelihood never reads nu.",
        normal,
        {"y": 3 + 2 * z},
        {**standard_start, "nu": 5.0},
        positive_sigma,
        Expected("not_identified", ("nu",)),
    )
    rng = make_rng(6)
    add_case(
        "n_less_than_p",
        "Four rows, six coefficients (unbounded in sigma as well).",
        linear,
        {"X": _make_design(*rng.randn(5, 4)), "y": rng.randn(4)},
        {**make_start(6), "sigma": 1.0},
        positive_sigma,
        Expected("not_identified", tuple(f"beta[{j}]" for j in range(6))),
    )

    # Saddles, poles, edges, kinks and multiple maxima.
    add_case(
        "mixture_saddle",
        "Two clusters, both means started at the grand mean.",
        two_means,
        {"y": (y := z + np.repeat([-2.0, 2.0], 50))},
        {"mu": np.full(2, y.mean())},
        None,
        Expected("saddle", ("mu[0]", "mu[1]"), is_recoverable=True, exchangeable=("mu",)),
    )
    add_case(
        "mixture_collapse",
        "One component shrinks onto a lone outlier.",
        two_normals,
        {"y": np.append(z[:49], 6.3)},
        {"w": 0.9, "mu1": 0.0, "sigma1": 1.0, "mu2": 5.0, "sigma2": 1.0},
        {"w": "unit_interval", "sigma1": "positive", "sigma2": "positive"},
        Expected("unbounded", ("sigma2",)),
    )
    u = make_rng(7).rand(60)
    add_case(
        "uniform_endpoint",
        "Uniform(0, theta): the maximum is max(y).",
        uniform,
        {"y": 4 * u},
        {"theta": 10.0},
        {"theta": "positive"},
        Expected("support_edge", ("theta",), estimates={"theta": float(4 * u.max())}),
    )
    add_case(
        "gev_regular",
        "GEV with xi = -0.2: moving support, regular maximum.",
        gev,
        {"y": 30 + 5 * ((-np.log(u)) ** 0.2 - 1) / -0.2},
        {"mu": 30.0, "sigma": 5.0, "xi": 0.1},
        positive_sigma,
    )
    add_case(
        "weibull3_unbounded",
        "Shape below 1: infinite as loc reaches min(y).",
        weibull3,
        {"y": 10 + 2 * (-np.log(u)) ** (1 / 0.7)},
        {"loc": 9.0, "scale": 2.0, "shape": 1.0},
        {"scale": "positive", "shape": "positive"},
        Expected("unbounded", ("loc",)),
    )
    add_case(
        "laplace_location",
        "The maximum is the median; se is the asymptotic b / sqrt(n).",
        laplace,
        {"y": make_rng(8).laplace(2, 1.5, 101)},
        {"mu": 0.0, "b": 1.0},
        {"b": "positive"},
        Expected("nonsmooth", ("mu",), is_recoverable=True, estimate_tol=0.1, se_rtol=0.25),
    )
    add_case(
        "cauchy_multimodal",
        "Several modes; the sample mean lies in a minor one.",
        cauchy,
        {"y": (y := np.array([-31.0, -7.4, -6.6, 2.6, 3.0, 3.3, 4.1]))},
        {"mu": float(y.mean())},
        None,
        Expected("multiple_maxima", ("mu",), is_recoverable=True),
    )

    # User errors.
    add_case(
        "start_outside_support",
        "GPD started where the largest points give NaN.",
        gpd,
        {"y": 2 * (u**-0.1 - 1) / 0.1},
        {"sigma": 1.0, "xi": -0.2},
        positive_sigma,
        Expected("bad_start", is_recoverable=True),
    )
    add_case(
        "where_nan_gradient",
        "Finite value, NaN reverse-mode gradient through jnp.where.",
        hurdle_lognormal,
        {"y": np.where(x1 > 0.5, 0.0, np.exp(1 + 0.5 * z))},
        {"p0": 0.5, **standard_start},
        {"p0": "unit_interval", **positive_sigma},
        Expected("nan_gradient", ("mu", "sigma"), is_recoverable=True),
    )
    add_case(
        "nan_in_data",
        "Row 17 is missing.",
        normal,
        {"y": np.where(np.arange(100) == 17, np.nan, 3 + 2 * z)},
        standard_start,
        positive_sigma,
        Expected("bad_data", ("y",)),
    )
    add_case(
        "broadcast_n_by_n",
        "y of shape (n, 1) against a mean of shape (n,).",
        linear,
        {"X": _make_design(x1), "y": (1 + 2 * x1 + z)[:, None]},
        {**make_start(2), "sigma": 1.0},
        positive_sigma,
        Expected("bad_shape", ("y",)),
    )
    add_case(
        "negated_loglik",
        "A negative log-likelihood passed as a log-likelihood.",
        negated_normal,
        {"y": 3 + 2 * z},
        standard_start,
        positive_sigma,
        Expected("wrong_sign"),
    )
    add_case(
        "integer_start",
        "control_logit with integer starting values.",
        logit,
        {"X": _make_design(x1, x2), "y": binary_y},
        {"beta": np.array([0, 0, 0])},
    )
    add_case(
        "float32_million",
        "A million rows with JAX left in its 32-bit default.",
        normal,
        {"y": 170 + 10 * make_rng(9).randn(1_000_000)},
        {"mu": 150.0, "sigma": 20.0},
        positive_sigma,
        Expected("low_precision", is_recoverable=True, estimate_tol=0.01),
        uses_x64=False,
    )
    return cases


# name: (estimates, standard errors).
_REFERENCE = {
    "control_normal": (
        {"mu": 2.709835622734554, "sigma": 1.701149375259522},
        {"mu": 0.1701149375259522, "sigma": 0.1202894259057267},
    ),
    "control_logit": (
        {"beta": [0.264748922139704, 0.9047464692363109, -0.7885805389947829]},
        {"beta": [0.2299521023816977, 0.2644991320887048, 0.2703024013781331]},
    ),
    "logit_mixed_scales": (
        {"beta": [0.264748922139704, 904746.4692363109, -7.885805389947829e-10]},
        {"beta": [0.2299521023816977, 264499.1320887048, 2.703024013781331e-10]},
    ),
    "logit_small_covariate": (
        {"beta": [0.264748922139704, 904746.4692363109, -0.7885805389947829]},
        {"beta": [0.2299521023816977, 264499.1320887048, 0.2703024013781331]},
    ),
    "poisson_year": (
        {"beta": [-93.91128091823619, 0.04744989184094673]},
        {"beta": [16.65384850680986, 0.008277004115149453]},
    ),
    "linear_timestamp": (
        {"beta": [-63503.76257154, 3.736676661472565e-05], "sigma": 0.8479615678337089},
        {"beta": [5722.290710943649, 3.365967823826695e-06], "sigma": 0.05995993748007922},
    ),
    "normal_mean_1e9": (
        {"mu": 1000000000.554918, "sigma": 0.8505746867367587},
        {"mu": 0.08505746867367586, "sigma": 0.06014471288971854},
    ),
    "normal_tiny": (
        {"mu": 2.709835622734554e-09, "sigma": 1.701149375259522e-09},
        {"mu": 1.701149375259522e-10, "sigma": 1.202894259057267e-10},
    ),
    "longley": (
        {"beta": [-3482258.634595818, 15.06187227137332, -0.03581917929259102, -2.020229803816825,
                  -1.033226867173592, -0.05110410565358071, 1829.151464613552],
         "sigma": 228.6405551714736},
        {"beta": [667815.2877055295, 63.68619433107522, 0.02511825582918239, 0.3662997612387746,
                  0.1607056223712564, 0.1695549000520277, 341.608874356659],
         "sigma": 40.41832175400148},
    ),
    "poisson_overflow": (
        {"beta": [8.519601846953133, 0.2975431940229872]},
        {"beta": [0.001435002724585872, 0.001441868647072592]},
    ),
    "logit_almost_separated": (
        {"beta": [1.04589804303284, 24.66581762016662]},
        {"beta": [1.132561827623057, 11.11242898250464]},
    ),
    "negbin_barely_overdispersed": (
        {"mu": 5.04, "size": 51.97190679793353},
        {"mu": 0.2351330763677278, "size": 86.19762632457004},
    ),
    "variance_near_zero": (
        {"mu": 1.01087904950364, "tau2": 0.1406912966596564},
        {"mu": 0.2395204393623412, "tau2": 0.3681366954543307},
    ),
    "mixture_saddle": (
        {"mu": [-2.184192734762964, 1.821267267075868]},
        {"mu": [0.1522146427260489, 0.1494150264498008]},
    ),
    "gev_regular": (
        {"mu": 29.6734050816732, "sigma": 5.216135404886783, "xi": -0.2681435548241812},
        {"mu": 0.7382134063374292, "sigma": 0.5184131109856998, "xi": 0.07533275097288754},
    ),
    "laplace_location": (
        {"mu": 2.028486519436009, "b": 1.21722982061703},
        {"mu": 0.1211188940546579, "b": 0.1211188940546579},
    ),
    "cauchy_multimodal": (
        {"mu": 3.086042736013885},
        {"mu": 0.4638928011389061},
    ),
    "start_outside_support": (
        {"sigma": 2.139190168146198, "xi": 0.1468627061960475},
        {"sigma": 0.4565537455653067, "xi": 0.1710042679797985},
    ),
    "where_nan_gradient": (
        {"p0": 0.29, "mu": 0.8919133579343484, "sigma": 0.4122917072367536},
        {"p0": 0.04537620521815371, "mu": 0.04893002359740091, "sigma": 0.03459875148933998},
    ),
    "integer_start": (
        {"beta": [0.264748922139704, 0.9047464692363109, -0.7885805389947829]},
        {"beta": [0.2299521023816977, 0.2644991320887048, 0.2703024013781331]},
    ),
    "float32_million": (
        {"mu": 170.0056736178625, "sigma": 9.998430391441563},
        {"mu": 0.009998430391441562, "sigma": 0.007069957931009996},
    ),
}  # fmt: skip
