"""Distributions that JAX lacks, with SciPy's names and arguments.

Each is smooth through its limiting case to second derivatives, and compiles to generated code.
Outside its support a log-density is -inf, and for an invalid parameter every function is NaN.
Called on NumPy arrays or numbers, each function computes in float64 and returns a NumPy array.
"""

from . import bivariate_normal, crystalball, genextreme, genpareto, nbinom2, rice

__all__ = ["bivariate_normal", "crystalball", "genextreme", "genpareto", "nbinom2", "rice"]
