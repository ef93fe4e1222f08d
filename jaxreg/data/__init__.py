"""Converting tables and formulas to validated arrays."""
