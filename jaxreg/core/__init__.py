"""The interfaces between models and shared code."""
