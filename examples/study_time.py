"""Grade on study time, simulated. A Gaussian likelihood gives the least-squares line."""

import numpy as np
import pandas as pd
from jax.scipy import stats

import mlefit as ml

rng = np.random.default_rng(0)
hours = rng.uniform(0, 20, 100)
exams = pd.DataFrame({"hours": hours, "grade": 45 + 2.2 * hours + rng.normal(0, 6, 100)})


def predict_grade(p, d):
    return p["intercept"] + p["slope"] * d["hours"]


def loglik(p, d):
    return stats.norm.logpdf(d["grade"], predict_grade(p, d), p["sigma"])


fit = ml.fit(loglik, {"intercept": 0, "slope": 0, "sigma": ml.positive(1)}, exams)
print(fit)
print("least squares: slope {:.4f}, intercept {:.3f}".format(*np.polyfit(hours, exams["grade"], 1)))
ml.plot.band(fit, predict_grade, exams, x="hours", y="grade").figure.savefig("study_time.png")
