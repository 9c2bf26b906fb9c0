"""`fit_many` on a local Dask cluster. For a remote one, give `Client` the scheduler's address."""

import numpy as np
from dask.distributed import Client
from jax.scipy import stats

import mlefit as ml


def loglik(p, y):
    return stats.gamma.logpdf(y, p["shape"], scale=p["scale"])


if __name__ == "__main__":
    samples = np.random.default_rng(0).gamma(3, 2, size=(20_000, 100))
    start = {"shape": ml.positive(1), "scale": ml.positive(1)}
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        fits = ml.fit_many(loglik, start, samples, executor=client.get_executor())
    print(fits)
