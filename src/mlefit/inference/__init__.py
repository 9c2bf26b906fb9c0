"""Covariances, intervals, tests and the bootstrap, each for a batch of fits at once."""
