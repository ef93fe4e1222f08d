"""Mean functions with parameters that are separate for each group."""
