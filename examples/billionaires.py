"""Which countries have more billionaires than their economies predict?

After Treisman (2016), "Russia's Billionaires", American Economic Review 106(5). Give the path or
URL of fp.dta, from the QuantEcon lecture on maximum likelihood, or of a CSV with its columns.
"""

import argparse

import jax.numpy as jnp
import matplotlib.pyplot as plt
import pandas as pd
from jax.scipy import stats

import mlefit as ml

ECONOMY = ["const", "lngdppc", "lnpop", "gattwto08"]
MARKETS = [*ECONOMY, "lnmcap08", "rintr", "topint08"]
INSTITUTIONS = [*MARKETS, "nrrents", "roflaw"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source")
source = parser.parse_args().source
countries = (pd.read_stata if ".dta" in source.lower() else pd.read_csv)(source)
countries = countries[countries["year"] == 2008].assign(const=1.0)


def loglik(p, d):
    return stats.poisson.logpmf(d["count"], jnp.exp(d["X"] @ p["beta"]))


fits = []
for columns in (ECONOMY, MARKETS, INSTITUTIONS):
    data = {"X": countries[columns], "count": countries["numbil0"]}
    fits.append(ml.fit(loglik, {"beta": pd.Series(0.0, columns)}, data, missing="drop"))
    # The counts are overdispersed for a Poisson model, so use White's standard errors (HC0).
    print(fits[-1].with_cov("sandwich"), end="\n\n")

predicted = (
    fits[-1].derive(lambda p, X: jnp.exp(X @ p["beta"]), countries[INSTITUTIONS].values).value
)
ranking = countries[["country", "numbil0"]].assign(
    predicted=predicted, excess=countries["numbil0"] - predicted
)
ranking = ranking.nlargest(15, "excess")
print(ranking.round(2).to_string(index=False))

figure, (histogram, bar_chart) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
histogram.hist(countries["numbil0"].dropna(), bins=40, log=True)
histogram.set(xlabel="billionaires in 2008", ylabel="countries")
bar_chart.barh(ranking["country"], ranking["excess"])
bar_chart.set(xlabel="actual minus predicted billionaires", ylim=(14.6, -0.6))
figure.savefig("billionaires.png")
