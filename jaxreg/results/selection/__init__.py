"""Stepwise selection, and its repetition on resamples."""
