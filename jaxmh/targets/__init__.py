"""Ready-made targets, and changes of variable for any target."""
