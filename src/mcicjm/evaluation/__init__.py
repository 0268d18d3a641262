"""Judging a model: comparison, accuracy, checks and simulation studies."""
