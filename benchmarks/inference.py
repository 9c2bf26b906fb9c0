"""Time profile intervals and the bootstrap, warm, against iminuit and statsmodels."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from batches import NORMAL_START, make_gene_problem, make_logit_problem, normal_loglik
from harness import include_on_cpu, run_parts, time_contenders
from jax.scipy import stats

import mlefit as ml

RNG = np.random.default_rng(0)


def make_regressions(row_count):
    """Return (model, parameter count, data) by name.

    A model takes the modules `xp` and `special`, which are NumPy's and SciPy's, or JAX's.
    """
    X = np.column_stack([np.ones(row_count), RNG.normal(size=(row_count, 3))])
    eta = X @ [0.5, 0.3, -0.3, 0.2]

    def logit_loglik(p, d, xp, special):
        eta = d["X"] @ p
        return d["y"] * eta - xp.logaddexp(0.0, eta)

    def negbin_loglik(p, d, xp, special):
        eta, size, y = d["X"] @ p[:4], xp.exp(p[4]), d["y"]
        ratio = special.gammaln(y + size) - special.gammaln(size)
        return ratio + size * p[4] + y * eta - (size + y) * xp.log(size + xp.exp(eta))

    def weibull_loglik(p, d, xp, special):
        z = (d["y"] - d["X"] @ p[:4]) / xp.exp(p[4])
        return z - p[4] - xp.exp(z)

    return {
        "logit": (logit_loglik, 4, {"X": X, "y": (RNG.logistic(size=row_count) < eta) * 1.0}),
        "negbin": (
            negbin_loglik,
            5,
            {"X": X, "y": RNG.negative_binomial(2, 2 / (2 + np.exp(eta))) * 1.0},
        ),
        "weibull": (weibull_loglik, 5, {"X": X, "y": eta + np.log(RNG.weibull(2, row_count))}),
    }


def fit_regression(model, parameter_count, data):
    return ml.fit(lambda p, d: model(p, d, jnp, jax.scipy.special), np.zeros(parameter_count), data)


def benchmark_profiles(row_count=10_000):
    for name, (model, parameter_count, data) in make_regressions(row_count).items():
        compare_with_minos(name, model, parameter_count, data)


def compare_with_minos(name, model, parameter_count, data):
    from iminuit import Minuit

    fit = fit_regression(model, parameter_count, data)
    with jax.enable_x64(True):
        arrays = jax.device_put(data)
        compute_cost = jax.jit(lambda p, d: -model(p, d, jnp, jax.scipy.special).sum())
        compute_gradient = jax.jit(jax.grad(compute_cost))
        peers = {
            "NumPy": Minuit(lambda p: -model(p, data, np, scipy.special).sum(), fit.params),
            "JAX": Minuit(lambda p: compute_cost(p, arrays), fit.params),
            "JAX with gradient": Minuit(
                lambda p: compute_cost(p, arrays),
                fit.params,
                grad=lambda p: compute_gradient(p, arrays),
            ),
        }
        for peer in peers.values():
            peer.errordef, peer.strategy = Minuit.LIKELIHOOD, 0
            peer.migrad().hesse()
        seconds = time_contenders(
            7,
            mlefit=lambda: fit.confint(method="profile"),
            **{kind: lambda peer=peer: peer.minos(cl=0.95) for kind, peer in peers.items()},
        ).warm
    fastest = min(peers, key=seconds.get)
    peer_limits = [[e.min + e.lower, e.min + e.upper] for e in peers[fastest].merrors.values()]
    differences = np.abs(np.transpose(peer_limits) - fit.confint(method="profile")) / fit.se
    assert differences.max() < 0.01
    print(
        f"{name}, {len(data['y']):,} rows: all profile intervals in "
        f"{seconds['mlefit'] * 1e3:.1f} ms, {seconds[fastest] / seconds['mlefit']:.1f}x minos "
        f"({fastest}), within {differences.max():.0e} standard errors"
    )


def benchmark_bootstrap():
    for row_count in (200, 2000):
        for name, (model, parameter_count, data) in make_regressions(row_count).items():
            compare_with_bootstrap_loop(name, model, parameter_count, data)


def compare_with_bootstrap_loop(
    name, model, parameter_count, data, replicate_count=2000, peer_replicate_count=100
):
    """Time the bootstrap against a loop of `peer_replicate_count` fits from the estimate."""
    from statsmodels.base.model import GenericLikelihoodModel

    fit = fit_regression(model, parameter_count, data)
    row_count = len(data["y"])
    peer_estimates = []
    extra_names = ["extra"][: parameter_count - 4]

    class Model(GenericLikelihoodModel):
        def loglikeobs(self, p):
            return model(p, {"X": self.exog, "y": self.endog}, np, scipy.special)

    def run_loop():
        for indices in RNG.integers(row_count, size=(peer_replicate_count, row_count)):
            peer = Model(data["y"][indices], data["X"][indices], extra_params_names=extra_names)
            peer_estimates.append(
                peer.fit(fit.params, method="bfgs", disp=0, skip_hessian=True).params
            )

    seconds = time_contenders(3, mlefit=lambda: fit.bootstrap(replicate_count), loop=run_loop).warm
    ratio = seconds["loop"] * replicate_count / peer_replicate_count / seconds["mlefit"]
    sd_ratio = np.median(
        fit.bootstrap(replicate_count).params.std(axis=0) / np.std(peer_estimates, axis=0)
    )
    print(
        f"{name}, {row_count:,} rows: {replicate_count:,} replicates in "
        f"{seconds['mlefit'] * 1e3:.0f} ms, {ratio:.0f}x the loop, "
        f"with {sd_ratio:.2f} times its standard deviation"
    )


def benchmark_batch_inference(dataset_count=20_000):
    def gamma_loglik(p, y):
        return stats.gamma.logpdf(y, p[0], scale=p[1])

    problems = {
        "logit": make_logit_problem(dataset_count),
        "genes": make_gene_problem(dataset_count),
        "gamma": (gamma_loglik, ml.positive(np.ones(2)), RNG.gamma(2, size=(dataset_count, 50))),
        "gaussian": (normal_loglik, NORMAL_START, RNG.normal(size=(dataset_count, 200))),
    }
    for name, problem in problems.items():
        fits = ml.fit_many(*problem)
        seconds = time_contenders(
            fit=lambda problem=problem: ml.fit_many(*problem),
            profile=lambda fits=fits: fits.confint(method="profile"),
            sandwich=lambda fits=fits: fits.with_cov("sandwich"),
        ).warm
        print(
            f"{name}, {dataset_count:,} datasets: a profile interval costs "
            f"{seconds['profile'] / seconds['fit'] / len(fits.names):.1f} fits a parameter, and "
            f"the sandwich {seconds['sandwich'] / seconds['fit']:.1f} fits"
        )


if __name__ == "__main__":
    run_parts(
        {"batch": benchmark_batch_inference}
        | include_on_cpu(minos=benchmark_profiles, bootstrap=benchmark_bootstrap)
    )
