"""The documented import path of `ResamplingTest`."""

from jaxreg.results.resampling.null_tests import ResamplingTest as ResamplingTest
