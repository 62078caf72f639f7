"""What executes the sampling loop."""
