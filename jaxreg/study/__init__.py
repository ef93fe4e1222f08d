"""Simulation studies: generators, methods, performance measures and the store."""
