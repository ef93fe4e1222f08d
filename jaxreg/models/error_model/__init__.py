"""Least squares whose errors have a variance function, a correlation, or both."""
