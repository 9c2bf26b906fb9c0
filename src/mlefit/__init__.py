"""Maximum-likelihood fits with standard errors, from a log-likelihood written in JAX."""

from . import errors, plot, stats
from .api.estimator import estimator
from .api.fit import fit, fit_many
from .api.load import load
from .api.model_comparison import compare, lr_test, score_test
from .data.pytree import shared
from .errors import FitWarning
from .inference.covariance import cluster, hac
from .parameters.constraint_functions import equality, inequality
from .parameters.constraints import (
    bounded,
    each,
    fixed,
    latent,
    ordered,
    positive,
    positive_definite,
    simplex,
)
from .results import Fit, Fits

__version__ = "0.1.0"

__all__ = [
    "Fit",
    "FitWarning",
    "Fits",
    "bounded",
    "cluster",
    "compare",
    "each",
    "equality",
    "errors",
    "estimator",
    "fit",
    "fit_many",
    "fixed",
    "hac",
    "inequality",
    "latent",
    "load",
    "lr_test",
    "ordered",
    "plot",
    "positive",
    "positive_definite",
    "score_test",
    "shared",
    "simplex",
    "stats",
]
