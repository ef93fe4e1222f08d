"""The functions behind the members of `Fits`, which work on all data sets at once."""
