"""Iterative solvers. They see only an `Objective`, and know no model."""
