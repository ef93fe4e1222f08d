"""Caches of traces and compiled programs, in memory and on disk."""
