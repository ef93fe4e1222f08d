"""Slopes of means that are step functions of a predictor."""

import re

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxreg as jr


def test_slope_of_a_step_function_is_its_jump(table):
    slopes = jr.OLS("y ~ x + I(age >= 65)").fit(table).slopes()
    expected = smf.ols("y ~ x + old", table.assign(old=1 * (table["age"] >= 65))).fit()
    assert re.fullmatch(r"age\[\[6\d, \d+\] - \[2\d, 6\d\]\]", slopes.index[1])
    assert_allclose(slopes[["estimate", "stderr"]].T, [expected.params[1:], expected.bse[1:]])


def test_steps_through_a_link_and_an_interaction(table):
    fit = jr.GLM("count ~ x * I(floor(age / 30))", "poisson").fit(table)
    means = np.array([fit.predict(table.assign(age=age)).mean() for age in (20, 30, 60, 90)])
    assert_allclose(fit.slopes("age")["estimate"], means[1:] - means[0])


def test_steps_that_depend_on_another_column_have_no_slope(table):
    with pytest.warns(jr.FitWarning, match="step function of 'age'"):
        slopes = jr.OLS("y ~ I(age > 50 + 9 * x)").fit(table).slopes("age")
    assert slopes[["estimate", "stderr"]].isna().all(axis=None)


def test_slope_that_averages_to_zero_is_no_step():
    fit = jr.OLS("y ~ I(x^2)").fit(x=[-2, -1, 0, 1, 2], y=[4, 2, 0, 1, 5])
    assert fit.slopes()["estimate"].to_dict() == pytest.approx({"x": 0})
