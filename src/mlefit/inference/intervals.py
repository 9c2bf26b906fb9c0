"""Wald confidence intervals, and the choice between them and profile intervals.

Confidence limits are shaped (2, fits, values), with the lower limits first.
"""

import numbers
from statistics import NormalDist

import numpy as np

from ..errors import OptionError
from ..fitting.state import FitState
from ..status import Status
from . import profiles


def check_level(level: float) -> None:
    if not (isinstance(level, numbers.Real) and 0 < level < 1):
        raise OptionError(f"`level` must be between 0 and 1, such as 0.95, not {level!r}.")


def check_method(method: str, *choices: str) -> None:
    if method not in choices:
        raise OptionError(f"`method` is {' or '.join(map(repr, choices))}, not {method!r}.")


def compute_critical_value(level: float) -> float:
    """Return the two-sided standard normal critical value for the confidence `level`."""
    check_level(level)
    return NormalDist().inv_cdf((1 + level) / 2)


def compute_wald_limits(values: np.ndarray, se: np.ndarray, level: float) -> np.ndarray:
    return values + np.multiply.outer([-1, 1], compute_critical_value(level) * se)


def compute_clipped_wald_limits(state: FitState, level: float) -> np.ndarray:
    """Return Wald limits clipped to the domain. An estimate on a bound gets that bound, and NaN."""
    params, bounds = state.params, state.parameter_bounds
    limits = np.clip(compute_wald_limits(params, state.se, level), *bounds)
    return np.where(params == bounds, bounds, limits)


def compute_parameter_limits(
    state: FitState, level: float, method: str, names: str | list[str] | None
) -> np.ndarray:
    """Return limits of the parameters and then the latent modes, with NaN outside `names`."""
    check_method(method, "wald", "profile")
    z = compute_critical_value(level)
    is_selected = np.isin(np.arange(state.layout.parameter_count), state.layout.find_indices(names))
    mode_limits = compute_wald_limits(state.modes, state.mode_se, level)
    mode_limits = np.where(method == "wald" and names is None, mode_limits, np.nan)
    if method == "profile":
        profiles.check_profile_assumptions(state)
        return np.dstack([profiles.find_parameter_limits(state, is_selected, z), mode_limits])
    limits = np.where(is_selected, compute_clipped_wald_limits(state, level), np.nan)
    # An estimate on a bound has no standard error, so a valid profile gives its other limit.
    is_on_bound = state.lacks_se & state.has_status(Status.BOUNDARY)[:, None] & is_selected
    has_profile = state.problem and state.cov_type == "hessian" and not state.is_weighted
    if has_profile and is_on_bound.any():
        profiled = profiles.find_parameter_limits(state, is_on_bound.any(0), z, is_on_bound.any(1))
        limits = np.where(is_on_bound, profiled, limits)
    return np.dstack([limits, mode_limits])
