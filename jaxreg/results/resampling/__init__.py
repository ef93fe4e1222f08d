"""Bootstraps, jackknives and resampling tests of a fit."""
