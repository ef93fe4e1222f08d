"""Predictions, their intervals and slopes."""
