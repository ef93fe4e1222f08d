"""Tests, profiles and diagnostics, as functions of a `Solution` or its `Uncertainty`."""
