"""The typed IR of one row of a log-likelihood, with its gradient and Hessian."""
