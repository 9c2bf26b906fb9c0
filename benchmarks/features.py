"""Time each public entry point, cold and warm, and any peer, on a small and a large logit."""

import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import statsmodels.api as sm
from harness import IS_CPU, format_seconds, run_parts, time_contenders
from matplotlib.figure import Figure

import mlefit as ml

RNG = np.random.default_rng(0)
START = np.zeros(5)


def logit_loglik(beta, d):
    eta = d["X"] @ beta
    return d["y"] * eta - jnp.logaddexp(0.0, eta)


def make_gradient_contenders(data):
    """Return mlefit's and optimistix's derivative of the first estimate with respect to `y`."""

    def estimate_with_optimistix(y):
        solver = optimistix.BFGS(1e-9, 1e-9)
        solution = optimistix.minimise(
            lambda b, d: -logit_loglik(b, d).mean(), solver, START, data | {"y": y}
        )
        return solution.value[0]

    def estimate_with_mlefit(y):
        return ml.estimator(logit_loglik, START)(data | {"y": y}).params[0]

    def sum_gradient(compute_gradient):
        with jax.enable_x64(True):
            return np.abs(compute_gradient(data["y"].view())).sum()

    estimators = estimate_with_mlefit, estimate_with_optimistix
    return [partial(sum_gradient, jax.jit(jax.grad(estimate))) for estimate in estimators]


def make_contenders(data, directory):
    """Return mlefit's call and any peer's, by feature. statsmodels has hand-derived derivatives."""
    X, y = data["X"], data["y"]
    ids, is_last = np.arange(len(y)) % 40, np.arange(5) == 4
    fit = ml.fit(logit_loglik, START, data)
    null = ml.fit(logit_loglik, ml.fixed(START, is_last), data)
    print(f"{len(y):,} rows: the first fit takes {format_seconds(sum(fit.timings.values()))}")
    full_peer, null_peer = sm.Logit(y, X).fit(disp=0), sm.Logit(y, X[:, :4]).fit(disp=0)

    def make_mlefit_call(**options):
        return lambda: ml.fit(logit_loglik, START, data, **options).se

    def make_statsmodels_call(cov_type="nonrobust", **cov_kwds):
        return lambda: sm.Logit(y, X).fit(disp=0, cov_type=cov_type, cov_kwds=cov_kwds).bse

    def save_and_load():
        fit.save(f"{directory}/fit")
        return ml.load(f"{directory}/fit").se

    return {
        "fit": [make_mlefit_call(), make_statsmodels_call()],
        "sandwich": [make_mlefit_call(cov="sandwich"), make_statsmodels_call("HC0")],
        "cluster": [
            make_mlefit_call(cov=ml.cluster(ids)),
            make_statsmodels_call("cluster", groups=ids, use_correction=False),
        ],
        "hac": [make_mlefit_call(cov=ml.hac(4)), make_statsmodels_call("HAC", maxlags=4)],
        "counts": [
            make_mlefit_call(counts=1 + ids % 3),
            lambda: sm.GLM(y, X, sm.families.Binomial(), freq_weights=1 + ids % 3).fit().bse,
        ],
        "optax.lbfgs": [make_mlefit_call(solver=optax.lbfgs()), make_statsmodels_call()],
        "restarts=8": [make_mlefit_call(restarts=8)],
        "penalty": [make_mlefit_call(penalty=lambda beta: beta @ beta)],
        "derive": [
            lambda: fit.derive(lambda beta, X: jax.nn.sigmoid(X @ beta), X).se,
            lambda: full_peer.get_prediction(X).se,
        ],
        "wald_test": [
            lambda: fit.wald_test(lambda beta: beta[4]).statistic,
            lambda: full_peer.wald_test(1.0 * is_last, scalar=True).statistic,
        ],
        "score_test": [
            lambda: ml.score_test(null).statistic,
            lambda: np.squeeze(null_peer.score_test(exog_extra=X[:, 4:])[0]),
        ],
        "lr_test": [lambda: ml.lr_test(null, fit)],
        "compare": [lambda: ml.compare([null, fit])],
        "profile": [lambda: fit.profile("params[1]")],
        "contour": [lambda: fit.contour("params[1]", "params[2]")],
        "bootstrap(100)": [lambda: fit.bootstrap(100)],
        "plot": [lambda: ml.plot.profile(fit, "params[1]", ax=Figure().subplots())],
        "save and load": [save_and_load],
        "grad of estimator": make_gradient_contenders(data),
    }


def benchmark_features(row_count):
    X = np.column_stack([np.ones(row_count), RNG.normal(size=(row_count, 4))])
    data = {"X": X, "y": (RNG.logistic(size=row_count) < X @ [0.3, 0.5, -0.5, 0.2, 0]) * 1.0}
    with tempfile.TemporaryDirectory() as directory:
        for name, contenders in make_contenders(data, directory).items():
            contenders = contenders if IS_CPU or "estimator" in name else contenders[:1]
            timings = time_contenders(5, **dict(zip(("mlefit", "peer"), contenders)))
            if len(contenders) > 1:
                timings.assert_results_close(1e-4)
            print(f"  {name:18} cold {format_seconds(timings.cold['mlefit']):>9}  {timings}")


PARTS = {"small": partial(benchmark_features, 200), "large": partial(benchmark_features, 100_000)}

if __name__ == "__main__":
    run_parts(PARTS)
