"""Diagnose the fits that an edge of the support has stopped, short of their maximum."""

from dataclasses import replace

import numpy as np
from numpy.linalg import diagonal

from ..linalg import get_generic_vector
from ..status import MAXIMA, Status
from .fit_batch import VALUE_TOL, Diagnoses, FitBatch
from .interior_point import run_interior_point
from .poles import detect_edge_poles, is_inside
from .whitening import zero_nonfinite

# Relative to a parameter: the shortest probe, the widest ridge, and the step off a vertex.
_MIN_RELATIVE_STEP, _MAX_RELATIVE_WIDTH, _VERTEX_STEP = 1e-10, 0.1, 1e-2
# The first weight of a barrier: from the start, for each row and at least 1; and from the fit.
_WEIGHT_PER_ROW, _LIGHT_WEIGHT = 0.02, 1e-3
# Interior points lie these fractions of the way back to the start, and this far from that line.
_FRACTIONS, _SPREADS = (1.0, 0.1, 1e-3), (1e-8, 1e-5, 1e-5, 1e-5, 1e-2, 1e-2, 1e-2, 1e-2)
# A search that ends with no status moves a fit only if it has gained this much.
_MIN_INCREASE = 0.1
# A parameter is on a plateau if its curvature times its square is below the first of these.
_MAX_PLATEAU_EFFECT, _SHRINK_FACTORS = 1e-2, 0.75 ** np.arange(1, 64)
_MAX_PLATEAU_RATIO = 1e4  # to the start, of the value from which such a parameter shrinks


def is_blocked(fits: FitBatch) -> np.ndarray:
    """Return whether a short step leaves the support."""
    solution, gradient = fits.solution, fits.solution.gradient * ~fits.is_fixed
    newton = np.matvec(solution.covariance, gradient)
    separate = zero_nonfinite(gradient / np.abs(diagonal(solution.hessian)))
    short_steps = (
        newton / np.fmax(solution.decrement, 1.0)[:, None],
        _MIN_RELATIVE_STEP * np.abs(fits.x) * np.sign(gradient),  # where others round to 0
    )
    # A negative pivot makes Newton's step tiny, so the last one is for a gain of 1.
    steepest = separate * (~solution.is_definite / np.vecdot(separate, gradient))[:, None]
    normal = _estimate_normal(fits)
    steps = np.stack([*short_steps, 3 * newton, 3 * separate, steepest, normal, -normal], axis=1)
    increases = fits.compute_increases(fits.x[:, None] + zero_nonfinite(steps))
    is_free = is_inside(increases[:, : len(short_steps)]).all(1) & np.isfinite(increases).all(1)
    return ~is_free & np.isfinite(fits.value)


def _estimate_normal(fits: FitBatch) -> np.ndarray:
    """Return a step of one conditional standard error across the narrowest ridge, if it is narrow.

    A fit creeps along such a ridge beside an edge at which the density only just falls to 0.
    """
    hessian = fits.solution.hessian
    widths = np.abs(diagonal(hessian)) ** -0.5
    ratios = np.nan_to_num(widths / np.abs(fits.x - fits.start), nan=np.inf)
    signs = np.sign(hessian[np.arange(len(fits)), ratios.argmin(axis=1)])
    return np.where(ratios < _MAX_RELATIVE_WIDTH, signs * widths, 0.0)


def follow_edges(fits: FitBatch) -> Diagnoses:
    """Find a maximum on an edge or inside the support, or else a pole.

    The first search is from the start, with a barrier that outweighs a pole, and so finds a maximum
    that a long step has passed. If it finds none as high as the fit, a second one is from the fit.
    """
    fits, start = _leave_plateaus(fits), _leave_plateaus(fits.evaluate_at(fits.start)).x
    diagnoses = detect_edge_poles(fits)
    first = _search(replace(fits, start=start), is_from_start=True)
    is_maximum, is_pole = np.isin(first.status, MAXIMA), first.status == Status.UNBOUNDED
    is_pending = diagnoses.is_undecided & ~is_pole & ~(is_maximum & _is_better(first, fits))
    second = Diagnoses(fits).run_test(_search, is_pending)
    for result in (first, second):
        is_kept = _is_better(result, diagnoses.fits) & (diagnoses.status != Status.UNBOUNDED)
        is_kept &= diagnoses.is_undecided | (result.fits.value > diagnoses.fits.value + VALUE_TOL)
        is_kept |= diagnoses.is_undecided & (result.status == Status.UNBOUNDED)
        diagnoses[is_kept] = result[is_kept]
    # The value at a pole means nothing, and a maximum on the way to it is the answer.
    is_interior = first.is_undecided & (first.fits.x != fits.x).any(axis=1)
    is_interior[is_interior] = ~is_blocked(first.fits[is_interior])
    is_kept = (diagnoses.status == Status.UNBOUNDED) & (is_maximum | is_interior)
    diagnoses[is_kept] = first[is_kept]

    i = np.flatnonzero(~np.isin(diagnoses.status, (Status.CONVERGED, Status.UNBOUNDED)))
    moved = _leave_plateaus(diagnoses.fits[i])
    if (is_moved := moved.value > diagnoses.fits.value[i]).any():
        diagnoses[i[is_moved]] = _search(moved[is_moved])
    return diagnoses


def _leave_plateaus(fits: FitBatch) -> FitBatch:
    """Shrink each parameter that has almost no effect, in case it gains one nearer to an edge."""
    effect = np.abs(diagonal(fits.solution.hessian)) * fits.x**2
    i, j = np.nonzero((effect < _MAX_PLATEAU_EFFECT) & ~fits.is_fixed)
    limit = _MAX_PLATEAU_RATIO * np.fmax(np.abs(fits.start), 1.0)
    x = fits[i].vary_parameter(j, np.clip(fits.x, -limit, limit)[i, j, None] * _SHRINK_FACTORS)
    best = fits[i].clip_to_box(x[np.arange(len(j)), fits[i].compute_increases(x).argmax(axis=1)])
    return fits.keep_best(fits[i].evaluate_at(best), VALUE_TOL, parents=i)


def _is_better(result: Diagnoses, fits: FitBatch) -> np.ndarray:
    return result.fits.value - fits.value > np.where(result.is_undecided, _MIN_INCREASE, -VALUE_TOL)


def _search(fits: FitBatch, is_from_start: bool = False) -> Diagnoses:
    """Locate the edges near each fit, and run the interior-point method."""
    points = _sample_points(fits)
    increases = fits.compute_increases(points)
    if len(i := np.flatnonzero(~np.isfinite(increases).any(axis=1))):
        points[i] = _leave_vertices(fits[i])[:, None]
        increases[i] = fits[i].compute_increases(points[i, :1])
    is_feasible = np.isfinite(increases)
    # The edges are located at a feasible point near the fit, if possible. The fit itself may be
    # outside the support where its margins are rounded differently.
    is_near_fit = np.arange(points.shape[1]) >= len(_SPREADS)
    ranks = is_feasible * (1 + 2 * is_inside(increases) + is_near_fit)
    has_interior, diagnoses = is_feasible.any(axis=1), Diagnoses(fits)
    anchors = points[np.arange(len(fits)), ranks.argmax(axis=1)]
    if is_from_start:
        points = np.where(is_feasible[..., None], points, anchors[:, None])[:, : len(_SPREADS)]
    part, x, create = fits[has_interior], anchors[has_interior], fits.create_barrier
    change = 1e-2 * get_generic_vector(x.shape[1]) * (np.abs(x) + np.abs(x - part.start))
    if len(part) and create and (barrier := create(part.indices, x, x + change)):
        heavy = np.maximum(_WEIGHT_PER_ROW * barrier.row_counts, 1.0)
        weights = np.where(is_from_start, heavy, _LIGHT_WEIGHT)
        diagnoses[has_interior] = run_interior_point(part, barrier, weights, points[has_interior])
    return diagnoses


def _sample_points(fits: FitBatch) -> np.ndarray:
    """Return points (fits, points, size) from each start to its fit. Both may be on an edge."""
    grids = np.meshgrid(_FRACTIONS, _SPREADS, indexing="ij")
    fractions, spreads = (grid.reshape(-1, 1) for grid in grids)
    draws = np.random.default_rng(0).normal(size=(len(spreads), fits.x.shape[1]))
    x = fits.x[:, None] + fractions * (fits.start - fits.x)[:, None]
    return _perturb(fits, x, spreads * draws)


def _leave_vertices(fits: FitBatch) -> np.ndarray:
    """Move the one parameter, such as an intercept, that takes each fit away from many edges."""
    size = fits.x.shape[1]
    moves = _VERTEX_STEP * (np.r_[np.eye(size), -np.eye(size)] + 1e-6 * get_generic_vector(size))
    x = _perturb(fits, fits.x[:, None], moves)
    return x[np.arange(len(fits)), np.isfinite(fits.compute_increases(x)).argmax(axis=1)]


def _perturb(fits: FitBatch, x: np.ndarray, relative_moves: np.ndarray) -> np.ndarray:
    scale = np.where(x == 0, 1.0, np.abs(x)) * (fits.box.lower < fits.box.upper)[:, None]
    return fits.clip_points(x + relative_moves * scale)
