"""Special functions in JAX, which the interpreter of programs and the code generators share."""
