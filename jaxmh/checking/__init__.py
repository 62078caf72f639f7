"""Tests of the parts that users write: proposals, rules, Gibbs draws and local changes."""
