"""Covariances that use the scores: the outer product, and the plain, cluster and HAC sandwiches."""

import copy
import numbers
from dataclasses import replace

import numpy as np
from numpy.linalg import diagonal

from .. import linalg
from ..data.pytree import CLUSTER_ROLES, FACTOR_ROLES
from ..errors import DataError, InferenceError, OptionError
from ..fitting.constraint_algebra import project_cov
from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.problem import FitProblem
from ..fitting.state import FitState
from ..options import Cluster, CovType, Hac, resolve_cov
from ..status import AT_SUPREMUM
from .independence import find_dependent_datasets, is_time_series
from .scores import compute_parameter_scores, compute_terms_and_scores, require_terms

MISSING_IDS = "Some cluster ids are missing. Give those rows unique ids, or drop them."


def cluster(ids: object, second: object = None, *, adjust: bool = False) -> Cluster:
    """Return a `cov=` option that allows any dependence among the terms of a cluster.

    Parameters
    ----------
    ids
        The name of a column, or an array with an id of any type for each term.
    second
        More ids, for two-way clustering. A list of two names as `ids` is equivalent.
    adjust
        Whether to multiply the covariance by G / (G - 1), for G clusters.

    Examples
    --------
    >>> data = {"y": [1, 3, 5, 7], "school": ["a", "a", "b", "b"]}
    >>> fit = ml.fit(lambda mu, d: -((d["y"] - mu) ** 2), 0, data, cov=ml.cluster("school"))
    >>> print(f"{fit.se**2:.3f}")
    2.000
    """
    if second is None and isinstance(ids, list | tuple) and list(map(type, ids)) == [str, str]:
        ids, second = ids
    return Cluster(tuple(map(copy.copy, [ids] if second is None else [ids, second])), bool(adjust))


def hac(lags: int) -> Hac:
    """Return a `cov=` option for Newey-West standard errors, with the terms in time order.

    Parameters
    ----------
    lags
        The largest lag at which terms may be correlated. Lag k has the weight 1 - k / (lags + 1).

    Examples
    --------
    >>> fit = ml.fit(lambda mu, y: -((y - mu) ** 2), 0, [1, 3, 5, 7], cov=ml.hac(1))
    >>> print(f"{fit.se**2:.4f}")
    1.5625
    """
    if not isinstance(lags, numbers.Integral) or lags < 0:
        raise OptionError(f"`lags` must be a whole number, 0 or more, not {lags!r}.")
    return Hac(int(lags))


def check_cov_type(problem: FitProblem, cov_type: CovType) -> None:
    """Raise if the shapes of the terms or of the cluster ids rule out `cov_type` for any fit."""
    for batch in problem.batches:
        require_terms(batch.model, f"The {cov_type} covariance")
        shapes = batch.model.term_shapes
        if isinstance(cov_type, Hac) and (len(shapes) > 1 or np.prod(shapes[0][1:]) > 1):
            raise InferenceError(
                f"ml.hac needs one flat array of terms in time order, not the shapes {shapes}. "
                "Sum the terms of each time point in the log-likelihood."
            )
        for role in CLUSTER_ROLES[: len(getattr(cov_type, "ids", ()))]:
            batch[:1].read_by_term(role)


def reject_missing_ids(problem: FitProblem) -> None:
    """Raise for a missing cluster id before a fit, when an error discards no results."""
    for datasets in {batch.datasets for batch in problem.batches}:
        if not datasets.roles.keys() <= set(CLUSTER_ROLES):
            continue  # a row of weight 0 may lack an id, which only `find_missing_ids` allows for
        lengths = np.ones(datasets.count) if datasets.lengths is None else datasets.lengths
        for k in datasets.roles.values():
            blocks = (ids[lengths[indices] > 0] for indices, (ids,) in datasets.iter_chunks([k]))
            arrays = [datasets.columns[k].values] if datasets.is_shared(k) else blocks
            if any(np.any(ids == -1) for ids in arrays):
                raise DataError(MISSING_IDS)


def attach_cluster_ids(state: FitState, cov_type: CovType) -> FitState:
    """Return `state` with a problem whose datasets have the cluster ids of `cov_type`, if any."""
    ids, problem = getattr(cov_type, "ids", ()), state.require_problem()
    if ids is problem.cluster_ids:
        return state
    return replace(state, problem=problem.replan(state.starts, ids))


def with_cov(state: FitState, cov: CovType) -> FitState:
    """Return `state` with the covariance that the option `cov` selects, without refitting."""
    cov_type = resolve_cov(cov, state.options.factors, state.penalty is not None)
    if cov_type != "none":
        state.require_hessian()
    elif state.options.hessian:
        raise OptionError('cov="none" is an option of ml.fit, and this fit already has a Hessian.')
    if cov_type in ("hessian", "none"):
        return replace(state, cov_type=cov_type, robust_cov=None)

    def estimate_cov(evaluated: EvaluatedChunk) -> tuple[np.ndarray, np.ndarray]:
        if cov_type == "opg":
            robust = _invert_outer_product(evaluated, state)
        else:  # multiplying before squaring preserves the precision of an ill-conditioned design
            bread = state.hessian_cov[evaluated.result_indices]
            influence = compute_parameter_scores(evaluated) @ bread
            robust = estimate_sum_cov(evaluated, influence, cov_type)
        return robust, find_violations(evaluated, cov_type)

    robust, violations = np.full(state.hessian_cov.shape, np.nan), np.zeros((len(state), 2), bool)
    source = attach_cluster_ids(state, cov_type)
    check_cov_type(source.require_problem().in_memory, cov_type)
    for indices, result in source.map_chunks(estimate_cov):
        robust[indices], violations[indices] = result
    robust[is_invalid := report_violations(state, violations, cov_type)] = np.nan
    state.raise_if(
        np.isnan(robust).all(axis=(1, 2)) & state.has_status(*AT_SUPREMUM) & ~is_invalid,
        f"There are too few independent terms or clusters for the {cov_type} covariance, or "
        "their scores are not finite.",
    )
    state.warn_if(
        ((diagonal(robust) < 0) & ~state.lacks_se).any(axis=1),
        "A two-way variance came out negative, as it can with few clusters, and its standard "
        "error is NaN. Use one-way clustering.",
    )
    return replace(state, cov_type=cov_type, robust_cov=robust)


def estimate_sum_cov(
    evaluated: EvaluatedChunk, vectors: np.ndarray, cov_type: CovType
) -> np.ndarray:
    """Return the covariance of the sum of `vectors` (datasets, terms, k); NaN for one summand."""
    if isinstance(cov_type, Cluster):
        id_arrays, adjust = read_cluster_ids(evaluated), cov_type.adjust
        total = np.sum([_estimate_cluster_cov(vectors, ids, adjust) for ids in id_arrays], axis=0)
        if len(id_arrays) == 2:  # pairs in both clusters were counted twice
            first, second = id_arrays
            total -= _estimate_cluster_cov(vectors, first * (second.max() + 1) + second, adjust)
        return total
    total = _sum_outer_products(evaluated, vectors)
    if isinstance(cov_type, Hac):
        for lag in range(1, min(cov_type.lags + 1, vectors.shape[1])):
            product = vectors[:, lag:].mT @ vectors[:, :-lag]
            total += (1 - lag / (cov_type.lags + 1)) * (product + product.mT)
    return np.where(evaluated.chunk.nobs[:, None, None] > 1, total, np.nan)


def _sum_outer_products(evaluated: EvaluatedChunk, vectors: np.ndarray) -> np.ndarray:
    if (counts := evaluated.read_by_term("counts")) is None:
        return vectors.mT @ vectors
    # The vector of a term with a count of c is already the sum of c equal vectors.
    return (vectors / np.where(counts > 0, counts, 1)[..., None]).mT @ vectors


def read_cluster_ids(evaluated: EvaluatedChunk, unused_id: int = -1) -> list[np.ndarray]:
    """Return ids (datasets, terms) for each clustering; `unused_id` for padding and weight 0."""
    is_used = evaluated.is_real_term
    for factor in map(evaluated.read_by_term, FACTOR_ROLES):
        if factor is not None:
            is_used = is_used & (factor != 0)
    id_arrays = map(evaluated.read_by_term, CLUSTER_ROLES)
    return [np.where(is_used, ids, unused_id) for ids in id_arrays if ids is not None]


def find_missing_ids(evaluated: EvaluatedChunk) -> np.ndarray:
    """Return for each dataset whether a term of nonzero weight lacks a cluster id."""
    return np.any([(ids == -1).any(axis=1) for ids in read_cluster_ids(evaluated, 0)], axis=0)


def find_violations(evaluated: EvaluatedChunk, cov_type: CovType) -> np.ndarray:
    """Return for each dataset whether it lacks cluster ids, and whether its terms are dependent."""
    violations = np.zeros((len(evaluated.chunk), 2), bool)
    if isinstance(cov_type, Cluster):
        masks = [find_dependent_datasets(evaluated, ids) for ids in read_cluster_ids(evaluated)]
        violations[:, 0], violations[:, 1] = find_missing_ids(evaluated), np.all(masks, axis=0)
    elif cov_type in ("opg", "sandwich") and not is_time_series(evaluated.model):
        violations[:, 1] = find_dependent_datasets(evaluated, None)
    return violations


def report_violations(state: FitState, violations: np.ndarray, cov_type: CovType) -> np.ndarray:
    """Raise or warn for the results of `find_violations`, and return which fits are invalid."""
    lacks_ids, is_dependent = violations.T
    state.raise_if(lacks_ids, MISSING_IDS)
    state.raise_if(
        is_dependent & ~lacks_ids,
        f"The {cov_type} covariance needs independent terms, but these depend on other rows"
        f"{', outside their cluster' * isinstance(cov_type, Cluster)}, as through risk sets, "
        'ranks or mean(y). Use cov="hessian", or compute such values beforehand. For dependence '
        "within groups, use ml.cluster(groups), and for terms in time order, ml.hac(lags).",
    )
    return lacks_ids | is_dependent


def sum_by_cluster(vectors: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each dataset's cluster sums of `vectors`, padded with zeros, and its cluster count."""
    order = np.argsort(-ids, axis=1, kind="stable")
    ids = np.take_along_axis(ids, order, axis=1)
    is_first = np.diff(ids, axis=1, prepend=ids[:, :1] + 1) != 0
    ordered = vectors[np.arange(len(ids))[:, None], order].reshape(ids.size, -1)
    group_counts = is_first.sum(axis=1)
    is_group = np.arange(group_counts.max()) < group_counts[:, None]
    sums = np.zeros((*is_group.shape, vectors.shape[2]))
    sums[is_group] = np.add.reduceat(ordered, np.flatnonzero(is_first))
    return sums, (is_first & (ids >= 0)).sum(axis=1)


def _estimate_cluster_cov(vectors: np.ndarray, ids: np.ndarray, adjust: bool) -> np.ndarray:
    sums, count = sum_by_cluster(vectors, ids)
    factor = np.where(count > 1, count / (count - 1) if adjust else 1.0, np.nan)
    return factor[:, None, None] * (sums.mT @ sums)


def _invert_outer_product(evaluated: EvaluatedChunk, state: FitState) -> np.ndarray:
    """Return the "opg" covariance of the parameters, or NaN where the outer product is singular."""
    chunk, cov = evaluated.chunk, evaluated.fits.solution.covariance
    # The basis whitens the Hessian, and omits active bounds and null directions.
    scale = np.sqrt(np.where(diagonal(cov) > 0, diagonal(cov), 1.0))[..., None]
    eigenvalues, eigenvectors = linalg.eigh(np.nan_to_num(cov / scale / scale.mT))
    is_kept = eigenvalues > np.finfo(float).eps * eigenvalues[:, -1:]
    basis = scale * eigenvectors * np.sqrt(np.where(is_kept, eigenvalues, 0.0))[:, None, :]
    identity = np.eye(is_kept.shape[1])
    projector = is_kept[:, None] * identity
    if state.options.constraints:  # It also omits the directions that leave the active ones.
        jacobian = evaluated.linearise_constraints().jacobian @ basis
        projector = project_cov(projector, jacobian, state.is_binding[evaluated.result_indices])
        basis = basis @ projector
    outer = _sum_outer_products(evaluated, compute_terms_and_scores(evaluated)[1] @ basis)
    outer = np.nan_to_num(outer) + (identity - projector)
    eigenvalues, eigenvectors = linalg.eigh(outer)
    root = basis @ eigenvectors / np.sqrt(eigenvalues)[:, None, :]
    root[eigenvalues[:, 0] <= 1e-10 * eigenvalues[:, -1]] = np.nan
    parameter_root = evaluated.model.layout.apply_jacobian(chunk.x, chunk.values, root.mT)
    if state.options.constraints:
        parameter_root = (
            parameter_root * (diagonal(state.hessian_cov[evaluated.result_indices]) != 0)[:, None]
        )
    return np.where(np.isnan(root[:, :1, :1]), np.nan, parameter_root.mT @ parameter_root)
