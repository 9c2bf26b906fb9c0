import numpy as np
import pytest
from support import NORMAL_START, normal_loglik

import mlefit as ml

BOUNDED_START = NORMAL_START | {"mu": ml.bounded(1, lower=0)}
Y = np.array([[1.0, 2, 4], [-1, -2, -4], [-1, -3, 2], [1, np.nan, 4]])


def test_batch_warning_does_not_call_boundary_fits_unconverged():
    with pytest.warns(
        ml.FitWarning, match="2 of 3 fits reached a supremum.*: 2 boundary"
    ) as record:
        ml.fit_many(normal_loglik, BOUNDED_START, Y[:3])
    assert "did not converge" not in str(record[0].message)


def test_batch_warning_counts_failures_separately():
    expected = "^1 of 4 fits did not converge: 1 invalid_data. 2 of 4 fits reached.*: 2 boundary"
    with pytest.warns(ml.FitWarning, match=expected):
        ml.fit_many(normal_loglik, BOUNDED_START, Y)
