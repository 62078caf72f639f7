"""`warmup` and its estimators."""
