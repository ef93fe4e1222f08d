"""Integrating normal random effects out of a conditional likelihood."""
