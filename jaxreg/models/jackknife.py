"""The documented import path of `Jackknife`."""

from jaxreg.results.resampling.jackknife import Jackknife as Jackknife
