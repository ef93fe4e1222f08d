"""Calling foreign functions, which are written on NumPy, SciPy or `math`, from a JAX trace."""
