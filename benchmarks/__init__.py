"""Timings of jaxreg and of other libraries, its peers. Run ``python -m benchmarks --help``."""
