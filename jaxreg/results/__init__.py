"""`Fit`, `Fits` and `Bootstrap`: facades over the functions in the subpackages."""
