"""`sample` and its stages."""
