"""Constraints, and the map between the user's pytree and the solver's bounded vector."""
