"""Documented import paths of result classes."""
