"""The `Backend` and `DerivativeFunction` protocols, and their implementations."""
