"""`Model`, the base class of all models, and the functions that take any model."""
