"""The documented import path of `CrossValidation`."""

from jaxreg.results.analysis.influence import CrossValidation as CrossValidation
