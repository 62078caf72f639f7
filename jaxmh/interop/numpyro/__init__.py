"""NumPyro models. NumPyro itself is imported only when one is sampled."""
