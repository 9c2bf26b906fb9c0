"""From the user's function to its value, gradient and Hessian. Only here are jaxprs read."""
