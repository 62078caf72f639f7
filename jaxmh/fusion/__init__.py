"""A scan over many chains as one GPU kernel, generated from its jaxpr. It knows nothing of MCMC."""
