"""The generalized linear problem, which other problems contain."""
