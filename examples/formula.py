"""A Poisson regression from a formula. formulaic builds the labelled design matrix."""

import jax.numpy as jnp
import pandas as pd
import statsmodels.api as sm
from formulaic import model_matrix
from jax.scipy import stats

import mlefit as ml

people = sm.datasets.randhie.load_pandas().data  # the RAND Health Insurance Experiment
y, X = model_matrix("mdvis ~ C(hlthp) * disea + lncoins", people)


def predict_rate(p, d):
    return jnp.exp(d["X"] @ p["beta"])


def loglik(p, d):
    return stats.poisson.logpmf(d["y"], predict_rate(p, d))


start = {"beta": pd.Series(0.0, X.columns)}
fit = ml.fit(loglik, start, {"X": X, "y": y["mdvis"]}, cov="sandwich")
print(fit, end="\n\n")
new_data = pd.DataFrame({"hlthp": [0, 1], "disea": 10, "lncoins": 0})
print(fit.derive(predict_rate, {"X": X.model_spec.get_model_matrix(new_data)}))
