"""The marginal likelihood of a joint log density, with its latent variables integrated out."""
