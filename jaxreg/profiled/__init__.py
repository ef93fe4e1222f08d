"""Problems that solve for their coefficients at given variance parameters."""
