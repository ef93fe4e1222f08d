"""Generalized additive models."""
