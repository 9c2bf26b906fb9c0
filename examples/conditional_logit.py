"""McFadden's choice model, on a long table with one row for each traveller and mode.

The data are Greene and Hensher's, on travel between Sydney, Canberra and Melbourne.
"""

import jax
import jax.numpy as jnp
import pandas as pd
import statsmodels.api as sm

import mlefit as ml

trips = sm.datasets.modechoice.load_pandas().data
traveller, travellers = pd.factorize(trips["individual"])
X = trips[["ttme", "invc", "invt"]].set_axis(["waiting", "cost", "riding"], axis=1)
X = X.assign(air=trips["mode"] == 1, train=trips["mode"] == 2, bus=trips["mode"] == 3).astype(float)


def loglik(beta, d):  # one term for each traveller
    def sum_groups(rows):
        return jax.ops.segment_sum(rows, d["traveller"], len(travellers))

    utility = d["X"] @ beta
    return sum_groups(d["chosen"] * utility) - jnp.log(sum_groups(jnp.exp(utility)))


data = {"X": X, "chosen": trips["choice"], "traveller": traveller}
fit = ml.fit(loglik, pd.Series(0.0, X.columns), data)
print(fit, end="\n\n")
print(fit.derive(lambda beta: {"dollars for an hour less of riding": 60 * beta[2] / beta[1]}))
