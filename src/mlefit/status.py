"""The status of a fit, and the sets of statuses that other modules test for."""

from enum import IntEnum


class Status(IntEnum):
    """Users see the names, in lower case. Files store the numbers."""

    CONVERGED = 0
    BOUNDARY = 1
    NOT_IDENTIFIED = 2
    NO_FINITE_MAXIMUM = 3
    UNBOUNDED = 4
    NONSMOOTH = 5
    NOT_CONVERGED = 6
    INVALID_DATA = 7
    INVALID_START = 8
    RAISED = 9
    EMPTY = 10

    @property
    def label(self) -> str:
        return self.name.lower()


# Each set contains the one before it.
# A maximum that the Hessian certifies, with standard errors.
CERTIFIED = (Status.CONVERGED, Status.BOUNDARY)
# A maximum at a unique, finite estimate.
MAXIMA = (*CERTIFIED, Status.NONSMOOTH)
# The log-likelihood is at its local supremum, and each free parameter is a degree of freedom.
COMPARABLE = (*MAXIMA, Status.NO_FINITE_MAXIMUM)
# The log-likelihood is at its local supremum.
AT_SUPREMUM = (*COMPARABLE, Status.NOT_IDENTIFIED)
