"""Many chains at once: one loop, and the drivers that feed it."""
