"""Maximisers of one dataset's log-likelihood over a box, as pure JAX functions."""
