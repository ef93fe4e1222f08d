"""Seeded sweeps of awkward designs, which compare jaxreg's results with those of R packages."""
