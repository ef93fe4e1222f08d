"""The documented import path of `Curvature`."""

from jaxreg.results.analysis.curvature import Curvature as Curvature
