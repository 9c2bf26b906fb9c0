"""Assign a status to each fit that fails the convergence screen, and retry it where that helps.

The fits are tested together, on the host, mostly by running the compiled solver from other points.
Throughout, `i` indexes fits and `j` parameters. Callers suppress NumPy's floating-point warnings.
"""
