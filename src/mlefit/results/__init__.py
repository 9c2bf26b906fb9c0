"""The result classes, with their formatting and serialization."""

from .derived import Derived, HypothesisTest
from .fits import Bootstrap, Fit, Fits

__all__ = ["Bootstrap", "Derived", "Fit", "Fits", "HypothesisTest"]
