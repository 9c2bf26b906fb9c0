"""NumPy's factorisations of a stack of matrices, in which a failure gives that matrix NaN.

NumPy raises for the whole stack, which would let one bad dataset abort a batch.
"""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

type Factorisation[Result] = Callable[[np.ndarray], Result]


def _isolate_failures[Result](factorise: Factorisation[Result]) -> Factorisation[Result]:
    def try_factorise(matrices: np.ndarray) -> Result | None:
        with contextlib.suppress(np.linalg.LinAlgError):
            return factorise(matrices) if np.isfinite(matrices).all() else None
        return None

    def factorise_stack(matrices: np.ndarray) -> Result:
        if (result := try_factorise(matrices)) is not None:
            return result
        batch_shape, identity = matrices.shape[:-2], np.eye(*matrices.shape[-2:])
        failures = [try_factorise(matrices[index]) is None for index in np.ndindex(batch_shape)]
        is_failed = np.reshape(failures, batch_shape)
        result = factorise(np.where(is_failed[..., None, None], identity, matrices))
        for array in result if isinstance(result, tuple) else [result]:
            np.asarray(array)[is_failed] = np.nan
        return result

    return factorise_stack


cholesky = _isolate_failures(np.linalg.cholesky)
eigh = _isolate_failures(np.linalg.eigh)
eigvalsh = _isolate_failures(np.linalg.eigvalsh)
inv = _isolate_failures(np.linalg.inv)
pinv = _isolate_failures(np.linalg.pinv)
pinv_hermitian = _isolate_failures(functools.partial(np.linalg.pinv, hermitian=True))
svd = _isolate_failures(np.linalg.svd)


@functools.lru_cache
def get_generic_vector(size: int) -> np.ndarray:
    """Return a vector of about unit length, with no pattern that an error could share."""
    phases = np.arange(1, size + 1) ** 2 * (5**0.5 - 1) % 2.0 - 1.0
    return (phases + np.copysign(1.0, phases)) / (1.5 * size**0.5)


def make_diagonal(vectors: np.ndarray) -> np.ndarray:
    return vectors[..., None] * np.eye(vectors.shape[-1])
