"""Proposals, one family to a file."""
