"""Orthogonal distance regression: least squares with errors in the predictors."""
