"""Devices, threads, executors, and the choice between NumPy and a compiled program."""
