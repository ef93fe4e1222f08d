"""The installed SciPy's own tests of `curve_fit`, run unmodified on `jr.curve_fit`."""

import pytest
import scipy.optimize
from scipy.optimize.tests import test_minpack

import jaxreg as jr

pytestmark = pytest.mark.slow  # most tests compile a curve of their own


class TestCurveFit(test_minpack.TestCurveFit):
    test_gh13670 = None  # it asserts that SciPy's solver never repeats a call of the function
    test_gh4555b = None  # it pins the digits at which MINPACK stops early; see test_curve_fit.py

    @pytest.fixture(autouse=True)
    def _patch_curve_fit(self, monkeypatch):
        monkeypatch.setattr(test_minpack, "curve_fit", jr.curve_fit)
        monkeypatch.setattr(scipy.optimize, "curve_fit", jr.curve_fit)
