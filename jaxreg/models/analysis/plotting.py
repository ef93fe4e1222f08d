"""The documented import path of `Plots`."""

from jaxreg.results.plotting.plots import Plots as Plots
