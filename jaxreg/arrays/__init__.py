"""One array namespace, `xp`, with two implementations: JAX, and NumPy with implicit batch axes."""
