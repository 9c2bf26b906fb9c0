"""Logistic growth, solved by Diffrax with its default adjoint, which has no second derivative."""

import diffrax
import numpy as np
from jax.scipy import stats

import mlefit as ml

days = np.linspace(0, 10, 30)
sizes = 10 / (1 + 19 * np.exp(-0.8 * days)) + np.random.default_rng(0).normal(0, 0.3, 30)


def loglik(p, d):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, size, _: p["rate"] * size * (1 - size / p["capacity"])),
        diffrax.Tsit5(),
        t0=0,
        t1=10,
        dt0=0.1,
        y0=p["first"],
        saveat=diffrax.SaveAt(ts=d["day"]),
        stepsize_controller=diffrax.PIDController(rtol=1e-9, atol=1e-9),
        throw=False,  # a failed solve then gives inf, and the solver takes a shorter step
    )
    return stats.norm.logpdf(d["size"], solution.ys, p["noise"])


start = ml.positive({"first": 1, "rate": 0.5, "capacity": 8, "noise": 1})
fit = ml.fit(loglik, start, {"day": days, "size": sizes})
print(fit)
print("Hessian by", fit.hessian_method)
