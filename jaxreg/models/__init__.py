"""The public models and their results."""
