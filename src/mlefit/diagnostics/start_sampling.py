"""Random starts: near one at which the log-likelihood is not finite, and for `restarts`."""

from functools import partial

import numpy as np

from ..solvers.bounds import Box
from .fit_batch import FitBatch

# The nearest points are tried first. The first spread leaves a kink or a removable singularity.
_SPREADS = (1e-3, 0.1, 0.5, 1.0, 2.0)
# Further out, the start says nothing about the magnitude of the data, which a location must match.
_DISTANCES = 4.0 ** np.r_[1:12, 12:52:3]
_DRAW_COUNT = 24


def sample_starts(fits: FitBatch, scale: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return a point around each start for each row of `draws`, shaped (fits * draws, size).

    An unbounded parameter moves by `scale`, or 1 if that is 0, times its draw. A bounded one moves
    by the draw in its logarithm or its logit.
    """
    x, box = fits.start[:, None], Box(*(bound[:, None] for bound in fits.box))
    scale = np.where(np.isinf(fits.box).all(axis=0) & (scale > 0), scale, 1.0)[:, None]
    points = box.constrain(box.unconstrain(x, xp=np) + scale * draws, np)
    return np.where((points > box.lower) & (points < box.upper), points, x).reshape(-1, x.shape[2])


def find_feasible_start(fits: FitBatch) -> np.ndarray:
    """Return the best nearby point with finite value and derivatives, or else the old start."""
    rng, start, i = np.random.default_rng(0), fits.start.copy(), np.arange(len(fits))
    samplers = [partial(_sample_nearby, spread) for spread in _SPREADS]
    for sample in samplers + [partial(_sample_distant, distance) for distance in _DISTANCES]:
        part = fits[i]
        x = sample(part, rng)
        values = part.repeat_each(len(x) // len(i)).evaluate_at(x).valid_value.reshape(len(i), -1)
        is_feasible = np.isfinite(values).any(axis=1)
        best = values.shape[1] * np.arange(len(i)) + values.argmax(axis=1)
        start[i[is_feasible]] = x[best[is_feasible]]
        if not len(i := i[~is_feasible]):
            break
    return start


def _sample_nearby(spread: float, fits: FitBatch, rng: np.random.Generator) -> np.ndarray:
    draws = spread * rng.normal(size=(_DRAW_COUNT, fits.start.shape[1]))
    # Moving only some parameters, or all toward 0, finds what moving all at random misses.
    draws[: _DRAW_COUNT // 2] *= rng.random((_DRAW_COUNT // 2, fits.start.shape[1])) < 0.5
    x = sample_starts(fits, np.abs(fits.start), draws)
    x[::_DRAW_COUNT] = np.where(_is_unbounded(fits), fits.start * np.exp(-spread), fits.start)
    return x


def _sample_distant(distance: float, fits: FitBatch, rng: np.random.Generator) -> np.ndarray:
    """Move one, two or all parameters by about `distance`, or if bounded by that factor."""
    size = fits.start.shape[1]
    move_counts = np.resize([1, 2, 2, size], 2 * _DRAW_COUNT)[:, None]
    is_moved = rng.random((len(move_counts), size)).argsort(axis=1) < move_counts
    signs = rng.choice([-1.0, 1.0], is_moved.shape) * is_moved
    factors = distance * rng.uniform(0.5, 4.0, is_moved.shape)
    shifted = fits.start[:, None] + signs * factors * np.fmax(np.abs(fits.start), 1.0)[:, None]
    scaled = sample_starts(fits, fits.start, signs * np.log(factors)).reshape(shifted.shape)
    x = np.where(_is_unbounded(fits)[:, None], shifted, scaled)
    # A coefficient that is too large needs to shrink instead.
    x[:, 0] = np.where(_is_unbounded(fits), fits.start / distance**2, fits.start)
    return x.reshape(-1, size)


def _is_unbounded(fits: FitBatch) -> np.ndarray:
    return np.isinf(fits.box.lower) & np.isinf(fits.box.upper)
