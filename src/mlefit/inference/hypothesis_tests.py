"""The likelihood-ratio, Wald and score tests."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import diagonal
from numpy.typing import ArrayLike

from .. import linalg
from ..errors import InferenceError, format_list, warn
from ..fitting.constraint_algebra import ROUNDING_RATIO, linearise_constraints, project_cov
from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.starts import transform_start
from ..fitting.state import FitState
from ..status import CERTIFIED, COMPARABLE, Status
from .covariance import estimate_sum_cov, find_violations, report_violations
from .data_checksums import check_same_rows
from .delta_method import DerivedFunction, propagate_cov, zero_constrained_gradients
from .null_identifiability import find_unidentified_under_null, match_parameters
from .scores import compute_terms_and_scores

_MIN_EIGENVALUE = 1e-10  # of a correlation matrix
# The full model's log-likelihood may be this far below the null's through solver error alone.
_MAX_DECREASE = 1e-3
_CONSERVATIVE_WARNING = (
    "The null hypothesis lies on a limit of the parameter space, so the chi-square p-value is too "
    "large. Simulate the null with bootstrap(simulate=...) for an exact one."
)
_INEQUALITY_HINT = (
    " An inequality removes no degree of freedom, and its likelihood ratio is not chi-square: "
    "simulate that with bootstrap(simulate=...)."
)


class TestStatistics(NamedTuple):
    """A chi-square statistic for each fit."""

    statistic: np.ndarray
    df: np.ndarray
    pvalue: np.ndarray
    is_mixture: np.ndarray


def _add_pvalues(statistic: np.ndarray, df: ArrayLike, is_mixture: np.ndarray) -> TestStatistics:
    """Return the test results. A mixture has `df` or `df - 1` degrees of freedom, equally often."""
    from scipy.special import chdtrc

    df = np.full(len(statistic), df)
    reduced_pvalue = np.where(df > 1, chdtrc(np.maximum(df - 1, 1), statistic), statistic == 0)
    pvalue = chdtrc(df, statistic)
    pvalue = np.where(is_mixture, (pvalue + reduced_pvalue) / 2, pvalue)
    return TestStatistics(statistic, df, pvalue, is_mixture)


def _solve_singular(cov: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a scale-invariant generalised inverse of `cov` times `vectors`, and its rank."""
    scale = np.sqrt(np.where(diagonal(cov) > 0, diagonal(cov), np.inf))
    eigenvalues, eigenvectors = linalg.eigh(np.nan_to_num(cov / scale[:, None] / scale[..., None]))
    is_kept = eigenvalues > _MIN_EIGENVALUE
    weights = np.where(is_kept, ((vectors / scale)[:, None] @ eigenvectors)[:, 0] / eigenvalues, 0)
    solved = (eigenvectors @ weights[..., None])[..., 0] / scale
    return np.where(np.isnan(cov).any(axis=2), np.nan, solved), is_kept.sum(axis=1)


def run_likelihood_ratio_test(
    null: FitState, full: FitState, boundary: int | None
) -> TestStatistics:
    """Test `null` against `full`. `boundary` overrides the count of parameters on a bound."""
    for state in (null, full):
        state.require_unweighted("A likelihood-ratio test")
    null_counts, full_counts = null.free_parameter_counts, full.free_parameter_counts
    is_nested = full_counts > null_counts
    if not is_nested.all():
        k = is_nested.argmin()
        message = (
            f"The null model has {null_counts[k]} free parameters and the full one "
            f"{full_counts[k]}. Pass the smaller first; for non-nested models, use ml.compare."
        ) + _INEQUALITY_HINT * bool(null.is_inequality.any())
        if not is_nested.any():
            raise InferenceError(message)
        null.warn_if(~is_nested, message)
    has_same_rows = ~check_same_rows([null, full])
    is_comparable = null.has_status(*COMPARABLE) & full.has_status(*COMPARABLE)
    null.raise_if(
        ~is_comparable & ~null.has_status(Status.EMPTY),
        "A likelihood ratio needs both fits at a maximum, with every parameter identified. See "
        "their status.",
    )
    increase, is_valid = full.objective - null.objective, has_same_rows & is_comparable & is_nested
    null.raise_if(
        is_worse := is_valid & (increase < -_MAX_DECREASE),
        "The full model fits worse than the null. Either they are not nested, or the full fit is "
        "a local maximum: start it from the null's estimates.",
    )
    is_valid &= ~is_worse
    is_unidentified = find_unidentified_under_null(null, full, is_valid)
    names = format_list([full.layout.names[j] for j in np.flatnonzero(is_unidentified.any(axis=0))])
    null.warn_if(
        is_nonregular := is_unidentified.any(axis=1),
        f"Under the null, the log-likelihood does not depend on {names}, so the likelihood ratio "
        "is not chi-square (Davies' problem), and the p-value is NaN. Compare .statistic with its "
        "distribution over datasets drawn from the null, as by bootstrap(simulate=...).",
    )
    robust_types = {str(null.cov_type), str(full.cov_type)} - {"hessian", "opg", "none"}
    warn(
        "This is a ratio of penalised likelihoods. It is chi-square only if both fits have the "
        "same weak penalty." * (null.penalty is not None or full.penalty is not None),
        f"A likelihood ratio assumes a correct model, and makes no use of the {robust_types.pop()} "
        "covariance. Use wald_test or score_test." if robust_types else None,
    )  # fmt: skip
    counts = _count_fixed_on_bound(null, full) if boundary is None else np.full(len(null), boundary)
    null.warn_if(counts > 1, _CONSERVATIVE_WARNING)
    # The full fit stops just inside a bound, so an increase of 0 has a small error of either sign.
    statistic = np.where(is_valid, np.where(increase < 1e-9, 0.0, 2 * increase), np.nan)
    result = _add_pvalues(statistic, full_counts - null_counts, counts == 1)
    return result._replace(pvalue=np.where(is_nonregular, np.nan, result.pvalue))


def _count_fixed_on_bound(null: FitState, full: FitState) -> np.ndarray:
    """Return how many parameters `null` fixes on a bound of `full`. Warn if it may omit one."""
    null_constrained, full_constrained = (
        {leaf.name for leaf in leaves if leaf.domain != "real" and not all(leaf.is_fixed)}
        for leaves in (null.layout.parameter_leaves, full.layout.parameter_leaves)
    )
    absent = sorted(full_constrained - {leaf.name for leaf in null.layout.parameter_leaves})
    if absent and len(full_constrained) > len(null_constrained):
        warn(
            f"The null model has no {format_list(absent)}. If that is equivalent to fixing it on a "
            "bound, as with a variance of 0, the p-value is too large: pass boundary=1 for the "
            "mixture of chi-squares. Otherwise pass boundary=0."
        )
    null_indices, is_freed = match_parameters(null.layout, full.layout)
    values, bounds = null.params[:, null_indices], full.parameter_bounds
    is_on_bound = is_freed & (values == bounds).any(axis=0)
    if null.options.constraints:
        is_freed = _mask_determined(null)[:, null_indices] & (null_indices >= 0) & ~is_freed
        is_freed &= ~(_mask_determined(full) | full.layout.is_fixed)
        is_on_bound |= is_freed & np.isclose(
            values, bounds, 1e-12, 1e-9 * np.nan_to_num(full.se)
        ).any(axis=0)
    return is_on_bound.sum(axis=1) + _count_on_inequalities(null, full, null_indices)


def _mask_determined(state: FitState) -> np.ndarray:
    """Return the parameters whose values are fixed, or follow from the equalities."""
    return state.se == 0


def _count_on_inequalities(null: FitState, full: FitState, null_indices: np.ndarray) -> np.ndarray:
    """Return how many inequalities of `full` the hypothesis makes active. Warn if unknown."""
    if not full.is_inequality.any():
        return np.zeros(len(null), int)
    if not (full.problem and (null_indices >= 0).all()):
        warn(
            "If the null hypothesis makes an inequality of the full model active, the p-value is "
            "too large: pass boundary=1 for the mixture of chi-squares. Otherwise pass boundary=0."
        )
        return np.zeros(len(null), int)
    params, model = null.params[:, null_indices], full.problem.batches[0].model
    linear = linearise_constraints(model, full.x, full.params, params)
    scales = linear.magnitudes + np.matvec(
        np.abs(linear.parameter_jacobian), np.nan_to_num(full.se)
    )
    is_active = (np.abs(linear.values) <= 1e-9 * scales) & linear.jacobian.any(axis=2)
    # One that the null's own estimate has merely reached is not part of the hypothesis.
    reached_counts = null.is_binding[:, null.is_inequality].sum(axis=1)
    return np.maximum(is_active[:, full.is_inequality].sum(axis=1) - reached_counts, 0)


def run_wald_test(state: FitState, function: DerivedFunction) -> TestStatistics:
    """Test that all values of `function` are 0, with the covariance of `state`."""
    state.require_hessian()
    statistic, df = np.full(len(state), np.nan), np.zeros(len(state), int)
    is_singular, is_on_bound = np.zeros((2, len(state)), bool)
    params, bounds = state.params, state.parameter_bounds
    for rows, values, jacobian in function.evaluate_blocks(params):
        if state.options.constraints:  # A restriction that they imply is 0 only within rounding.
            errors = 1e-9 * np.matvec(np.abs(jacobian), np.nan_to_num(state.se[rows]))
            errors += ROUNDING_RATIO * np.matvec(np.abs(jacobian), np.abs(params[rows]))
            jacobian = zero_constrained_gradients(state, rows, jacobian)
            values = np.where(~jacobian.any(axis=2) & (np.abs(values) <= errors), 0.0, values)
        cross_cov = propagate_cov(jacobian, state.cov[rows])
        solved, rank = _solve_singular(cross_cov @ jacobian.mT, values)
        statistic[rows] = (values * solved).sum(axis=1)
        hessian_cov = jacobian @ np.nan_to_num(state.hessian_cov[rows]) @ jacobian.mT
        df[rows] = _solve_singular(hessian_cov, values)[1]
        has_constant = ((diagonal(hessian_cov) == 0) & (values != 0)).any(axis=1)
        is_singular[rows] = (rank < df[rows]) | (rank == 0) | has_constant
        step = (solved[:, None] @ cross_cov)[:, 0]  # from the restricted estimate
        distances = np.abs(params[rows] - step - bounds[:, rows])
        is_on_bound[rows] = (distances < 1e-9 * np.abs(step)).any(axis=(0, 2))
    state.raise_if(
        np.isnan(statistic) & ~state.has_status(Status.EMPTY),
        "The hypothesis involves a parameter that has no standard error. Use ml.lr_test.",
    )
    state.raise_if(
        is_singular & ~np.isnan(statistic),
        "The covariance of the hypothesis is singular: it involves only fixed parameters or "
        "active constraints, or has too many restrictions for the number of clusters.",
    )
    state.warn_if(is_on_bound, _CONSERVATIVE_WARNING)
    return _add_pvalues(np.where(is_singular, np.nan, statistic), df, np.zeros(len(df), bool))


def run_score_test(null: FitState) -> TestStatistics:
    """Test the fixed parameters of `null`, or else its equalities, by one Newton step."""
    layout, is_fixed, cov_type = null.layout.with_all_free(), null.layout.is_fixed, null.cov_type
    freed_count = layout.free_parameter_count - null.layout.free_parameter_count
    is_tested = ~null.is_inequality & (freed_count == 0)
    if not (freed_count or is_tested.any()):
        raise InferenceError(
            "Nothing is ml.fixed in this fit, and it has no ml.equality, so there is no hypothesis "
            "to test."
        )
    df = freed_count + null.is_binding[:, is_tested].sum(axis=1)
    if cov_type == "hessian":
        null.require_unweighted('A score test with cov="hessian"')
    is_certified = null.has_status(*CERTIFIED)
    null.raise_if(
        ~is_certified & ~null.has_status(Status.EMPTY), "A score test needs a null at its maximum."
    )
    x = transform_start(layout, null.params_and_modes, null.bounds).x
    freed = replace(null, layout=layout, x=x, min_bound_distances=np.empty((len(null), 0)))
    problem = null.require_problem().replan(freed.starts, getattr(cov_type, "ids", ()))
    multipliers, weights = null.multipliers * ~is_tested, null.constraint_weights * ~is_tested
    freed = replace(freed, problem=problem, multipliers=multipliers, constraint_weights=weights)

    def test_chunk(evaluated: EvaluatedChunk) -> tuple[np.ndarray, ...]:
        step, cov, uses_scores = _compute_newton_step(null, evaluated, is_tested)
        solved, rank = _solve_singular(cov, step)
        statistic = np.where(
            (rank == df[evaluated.result_indices]) & (rank > 0), (step * solved).sum(axis=1), np.nan
        )
        return (
            statistic,
            step[:, : is_fixed.sum()],
            uses_scores,
            find_violations(evaluated, cov_type),
        )

    statistic, steps = np.full(len(null), np.nan), np.zeros((len(null), is_fixed.sum()))
    uses_scores, violations = np.zeros(len(null), bool), np.zeros((len(null), 2), bool)
    for indices, result in freed.map_chunks(test_chunk, is_certified):
        statistic[indices], steps[indices], uses_scores[indices], violations[indices] = result
    statistic[is_invalid := report_violations(null, violations, cov_type)] = np.nan
    null.raise_if(
        is_certified & np.isnan(statistic) & ~is_invalid,
        "The freed parameters have no finite, definite information at the null. Use ml.lr_test.",
    )
    null.warn_if(
        uses_scores & (cov_type == "hessian"),
        "The Hessian is not definite at the null, so the score test uses the outer product of the "
        "scores, which rejects too often in small samples.",
    )
    warn(None if null.penalty is None else "This tests the score of the penalised log-likelihood.")

    is_at_lower, is_at_upper = (null.params == freed.parameter_bounds)[..., is_fixed]
    is_on_bound = (is_at_lower | is_at_upper).any(axis=1)
    null.warn_if(is_on_bound & (df > 1), _CONSERVATIVE_WARNING)
    is_outward = ((is_at_lower & (steps < 0)) | (is_at_upper & (steps > 0))).any(axis=1)
    statistic = np.where(is_outward & (df == 1), 0 * statistic, statistic)
    return _add_pvalues(statistic, df, is_on_bound & (df == 1))


def _compute_newton_step(
    null: FitState, evaluated: EvaluatedChunk, is_tested: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Return the step, its covariance, and whether that used the scores.

    The step is in the freed parameters, and in the constraints that are `is_tested`.
    """
    solution, model, cov_type = evaluated.fits.solution, evaluated.model, null.cov_type
    jacobian = model.layout.compute_jacobian(evaluated.chunk.x, evaluated.chunk.values)
    # A nuisance parameter on a bound stays there.
    is_culprit = null.culprits[evaluated.result_indices, None]
    is_active = ((jacobian != 0) & is_culprit).any(axis=2) & solution.is_active
    jacobian, stiffening = jacobian[..., null.layout.is_fixed], 0.0
    if null.options.constraints:
        gradients, is_binding = (
            evaluated.linearise_constraints().jacobian,
            null.is_binding[evaluated.result_indices],
        )
        jacobian = np.dstack([jacobian, (gradients * is_binding[..., None])[:, is_tested].mT])
        weights = null.constraint_weights[evaluated.result_indices] * ~is_tested
        stiffening = gradients.mT @ (weights[..., None] * gradients)  # which the Hessian has
    inverse, is_definite = _invert_information(-solution.hessian, is_active)
    has_scores = model.term_count > 0 and not (model.has_scalar or model.layout.latent_leaves)
    uses_scores = (cov_type == "opg") | ((cov_type == "hessian" and has_scores) & ~is_definite)
    if uses_scores.any():
        outer = estimate_sum_cov(evaluated, compute_terms_and_scores(evaluated)[1], "opg")
        information = np.where(uses_scores[:, None, None], outer + stiffening, -solution.hessian)
        inverse, is_definite = _invert_information(information, is_active)
    if null.options.constraints:
        # The step keeps the other constraints. One that only identifies the model cannot be tested.
        inverse = project_cov(inverse, gradients, is_binding & ~is_tested)
        inverse[~is_definite] = np.nan
    bread = inverse @ jacobian
    if cov_type in ("hessian", "opg"):
        cov = np.where(is_definite[:, None, None], jacobian.mT @ bread, np.nan)
    else:
        cov = estimate_sum_cov(evaluated, compute_terms_and_scores(evaluated)[1] @ bread, cov_type)
    return (solution.gradient[:, None] @ bread)[:, 0], cov, uses_scores


def _invert_information(matrix: np.ndarray, is_active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverse without the active coordinates, and whether it is positive definite."""
    scale = np.where(is_active, 0.0, np.abs(diagonal(matrix)) ** -0.5)
    outer = scale[:, None] * scale[..., None]
    scaled = np.nan_to_num(matrix * outer, posinf=0, neginf=0) + linalg.make_diagonal(is_active)
    return linalg.pinv_hermitian(scaled) * outer, linalg.eigvalsh(scaled)[:, 0] > 1e-13
