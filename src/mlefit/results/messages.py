"""The message for each status, which names its cause and remedies, and warnings about batches."""

from collections.abc import Callable

import numpy as np

from ..errors import format_list
from ..fitting.state import FitState
from ..status import AT_SUPREMUM, MAXIMA, Status

STATUS_LABELS = np.array([status.label for status in Status])
CONVERGED = "The estimates are a regular local maximum."
PENALISED_CRITERIA = (
    "Under a penalty, AIC and BIC use the unpenalised log-likelihood at the penalised estimate, "
    "and count every parameter in full, although the penalty reduces the degrees of freedom."
)
_TEMPLATES = {
    Status.CONVERGED: CONVERGED,
    Status.BOUNDARY: (
        "The maximum is on a bound, at {values}. No standard error applies there, and the other "
        "standard errors treat {names} as fixed. Widen the bound if it is arbitrary, or report the "
        "simpler model with ml.fixed."
    ),
    Status.NOT_IDENTIFIED: (
        "The log-likelihood is flat along {names}, so the data cannot determine {pronoun}. Look "
        "for an unused parameter, collinear columns, or parameters that enter only in "
        "combination; then remove one, or fix it with ml.fixed."
    ),
    Status.NO_FINITE_MAXIMUM: (
        "The log-likelihood keeps increasing toward infinite values of {names}, as under "
        "separation or when a simpler limiting model fits best. The estimates shown for {pronoun} "
        "are only the last iterate. Remove the term, merge sparse categories, or pass a `penalty`."
    ),
    Status.UNBOUNDED: (
        "The log-likelihood increases without bound in {names}, so it has no maximum here. A "
        "scale may be tending to 0 at a single point, or a density may be infinite at the edge of "
        "its support. Constrain the parameter with ml.bounded, or try another start."
    ),
    Status.NONSMOOTH: (
        "The maximum is at a kink, or at the edge of the support, in {names}, so the Hessian gives "
        "no standard error there. The other standard errors are conditional on that kink or edge. "
        "Use .bootstrap, or a smooth log-likelihood."
    ),
    Status.NOT_CONVERGED: (
        "No maximum could be certified after {steps} steps{unconverged}. Try a better start, "
        "restarts=20 or a larger max_steps, and constrain parameters that have bounds."
    ),
    Status.EMPTY: "The dataset has no complete row.",
}


def list_culprits(state: FitState, index: int) -> tuple[str, ...]:
    """Return the names of the parameters that caused the status of the fit at `index`."""
    return tuple(state.layout.names[j] for j in np.flatnonzero(state.culprits[index]))


def get_maxima(state: FitState, index: int) -> np.ndarray:
    """Return the rows of `state.maxima` for the fit at `index`, without the NaN padding."""
    return state.maxima[index][~np.isnan(state.maxima[index][:, 0])]


def _describe_active_constraints(state: FitState, index: int) -> str:
    constraints = state.options.constraints
    if not (constraints and (is_active := state.is_binding[index] & state.is_inequality).any()):
        return ""
    names = [constraints.names[j] for j in np.flatnonzero(is_active)]
    noun, verb, pronoun = ("ies", "are", "them") if len(names) > 1 else ("y", "is", "it")
    return (
        f"The inequalit{noun} {format_list(names)} {verb} active at the estimates, and the "
        f"standard errors treat {pronoun} as {'equalities' if len(names) > 1 else 'an equality'}."
    )


def explain_status(state: FitState, index: int) -> str:
    """Return the `message` of the fit at `index`."""
    status, is_culprit = Status(state.status[index]), state.culprits[index]
    if status == Status.BOUNDARY and state.options.constraints:
        is_culprit = is_culprit & state.lacks_se[index]  # The others are in an active inequality.
    names = [state.layout.names[j] for j in np.flatnonzero(is_culprit)]
    values = state.params[index][is_culprit]
    template = "" if status == Status.BOUNDARY and not names else _TEMPLATES.get(status, "")
    text = template.format(
        names=format_list(names) or "the parameters",
        pronoun="it" if len(names) == 1 else "them",
        values=format_list([f"{name} = {value:.6g}" for name, value in zip(names, values)]),
        steps=state.steps[index],
        unconverged=f", with {format_list(names)} furthest from convergence" if names else "",
    )
    if not state.options.hessian:  # Both the test of a maximum and `restarts` need the Hessian.
        text = text.replace(CONVERGED, "").replace("restarts=20", "another solver")
    sentences = [str(state.note[index] or ""), text, _describe_active_constraints(state, index)]
    if len(maxima := get_maxima(state, index)) == 1:
        ratio = f"{maxima[0, 1]:.0f} of {state.maxima.shape[1]}"
        sentences.append(f"{ratio} starts reached it, and none reached another.")
    elif count := len(maxima):
        logliks = format_list([f"{value:.6g}" for value in maxima[:, 0]], 4)
        sentences.append(f"Restarts found {count} distinct maxima, with log-likelihoods {logliks}.")
    if dropped := state.dropped[index]:
        noun, verb = ("rows", "were") if dropped > 1 else ("row", "was")
        sentences.append(f"{dropped:,} {noun} with missing values {verb} dropped.")
    return " ".join(filter(None, sentences))


def format_status_counts(statuses: np.ndarray) -> str:
    """Return text such as "5 converged, 1 empty" for an array of status codes."""
    counts = zip(np.bincount(statuses), STATUS_LABELS)
    return ", ".join(f"{count:,} {label}" for count, label in counts if count)


def format_batch_warning(state: FitState, get_key: Callable[[int], object]) -> str | None:
    """Return a warning that counts the irregular fits, and explains the commonest status."""
    if not len(statuses := state.status[~state.has_status(Status.CONVERGED, Status.EMPTY)]):
        return None
    is_at_supremum = np.isin(statuses, AT_SUPREMUM)
    groups = {
        "did not converge": statuses[~is_at_supremum],
        "reached a supremum at which some standard errors do not apply": statuses[is_at_supremum],
    }
    counts = " ".join(
        f"{len(group):,} of {len(state):,} fits {outcome}: {format_status_counts(group)}."
        for outcome, group in groups.items()
        if len(group)
    )
    index = int(np.argmax(state.status == np.bincount(statuses).argmax()))
    return (
        f"{counts} See .status, .culprits and .message. For dataset {get_key(index)}: "
        f"{explain_status(state, index)}"
    )


def format_bootstrap_warning(state: FitState) -> str | None:
    """Return a warning that counts the replicates with no estimate, if there are any."""
    if not len(failures := state.status[~state.has_status(*MAXIMA, Status.EMPTY)]):
        return None
    return (
        f"{len(failures):,} of {len(state):,} replicates failed: {format_status_counts(failures)}. "
        "Intervals exclude them, and so are too narrow if they are the extreme replicates."
    )
