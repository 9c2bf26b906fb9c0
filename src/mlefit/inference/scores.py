"""The terms of the log-likelihood at the estimate, and their gradients, which are the scores."""

import numpy as np

from ..errors import InferenceError, check_memory
from ..fitting.evaluated_chunks import EvaluatedChunk
from ..fitting.state import FitState
from ..status import AT_SUPREMUM, Status
from ..tracing.traced_model import TracedModel

_ALTERNATIVES = 'Use cov="hessian", profile intervals, or bootstrap(simulate=...).'


def require_terms(model: TracedModel, subject: str, allow_scalar: bool = False) -> None:
    """Raise unless `model` returns one term for each observation, as `subject` needs."""
    if model.layout.latent_leaves:
        raise InferenceError(
            f"{subject} needs independent terms, and with ml.latent the rows that share a latent "
            f"variable are dependent. {_ALTERNATIVES}"
        )
    if not model.term_shapes:
        raise InferenceError(
            f"{subject} needs one term for each observation, but the log-likelihood returns only "
            "their total. Return the terms without summing them."
        )
    if model.has_scalar and not allow_scalar:  # whose variance the terms cannot estimate
        raise InferenceError(
            f"{subject} would ignore the scalar that the log-likelihood returns beside its terms. "
            f"{_ALTERNATIVES} If the scalar is a penalty, pass it as penalty=."
        )


def compute_terms_and_scores(evaluated: EvaluatedChunk) -> tuple[np.ndarray, np.ndarray]:
    """Return the terms, and the scores shaped (datasets, terms, coordinates)."""
    term_count, parameter_count = evaluated.model.term_count, evaluated.model.layout.parameter_count
    check_memory(
        32 * term_count * parameter_count,
        f"The scores of {term_count:,} terms and {parameter_count:,} parameters",
        'Use cov="hessian" or the bootstrap, or sum the terms by cluster in the log-likelihood.',
    )
    return evaluated.evaluator.compute_scores(evaluated.fits.indices, evaluated.chunk.x)


def compute_parameter_scores(evaluated: EvaluatedChunk) -> np.ndarray:
    """Return the scores (datasets, terms, parameters), times counts and weights; 0 for padding."""
    chunk, scores = evaluated.chunk, compute_terms_and_scores(evaluated)[1]
    return evaluated.model.layout.transform_gradients(chunk.x, chunk.values, scores)


def collect_terms(state: FitState, as_scores: bool) -> np.ndarray:
    """Return the terms of every fit, or their gradients, with NaN beyond the end of a dataset."""
    is_selected = state.has_status(*AT_SUPREMUM, Status.UNBOUNDED, Status.NOT_CONVERGED)
    models = [batch.model for batch in state.select_batches(is_selected)]
    padded_count = max((model.term_count for model in models), default=0)
    item_shape = (state.layout.parameter_count,) if as_scores else ()
    check_memory(
        8 * len(state) * padded_count * sum(item_shape, 1),
        f"The terms of {len(state):,} fits",
        "Take them from some of the fits at a time, as in fits[:1000].",
    )

    def compute_unpadded(evaluated: EvaluatedChunk) -> tuple[np.ndarray, np.ndarray]:
        require_terms(evaluated.model, "Each of .terms and .scores", allow_scalar=True)
        is_real = evaluated.is_real_term
        if as_scores:
            return compute_parameter_scores(evaluated)[is_real], is_real.sum(axis=1)
        return compute_terms_and_scores(evaluated)[0][is_real], is_real.sum(axis=1)

    result, max_count = np.full((len(state), padded_count, *item_shape), np.nan), 0
    for indices, (values, counts) in state.map_chunks(compute_unpadded, is_selected):
        datasets, terms = np.nonzero(np.arange(counts.max()) < counts[:, None])
        result[indices[datasets], terms], max_count = values, max(max_count, counts.max())
    distinct_shapes = {tuple(model.term_shapes) for model in models}
    term_shapes = distinct_shapes.pop() if len(distinct_shapes) == 1 else ()
    if not as_scores and max_count == padded_count and len(term_shapes) == 1:
        return result.reshape(len(state), *term_shapes[0])
    return result[:, :max_count]
