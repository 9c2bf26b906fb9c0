"""Divide the datasets of a call into tasks, fit each task, and collect the results."""
