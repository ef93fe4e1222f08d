"""Least squares with several responses, each with its own residual standard deviation."""
