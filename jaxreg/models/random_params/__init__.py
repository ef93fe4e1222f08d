"""The option `random`: normal random effects on the parameters of a function."""
