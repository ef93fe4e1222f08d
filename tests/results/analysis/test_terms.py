"""The remark on a test of a term that an interaction contains."""

import pytest

import jaxreg as jr


@pytest.mark.parametrize("method", ["wald", "lr", "score"])
def test_main_effect_states_its_condition(table, method):
    fit = jr.OLS("y ~ a * b + a * x").fit(table)
    remark = "only at the reference level of b and x = 0, as a:b, a:x is not tested"
    assert fit.test("a", method).remark == fit.test({"a[T.q]": 1}, method).remark == remark
    assert "reference level of a" in fit.test("x", method).to_latex()
    assert not fit.test(["a", "a:b", "a:x"], method).remark
    assert not fit.test("a:b", method).remark
    centred = jr.OLS("y ~ x * C(b, contr.helmert)").fit(table)
    assert "mean over the levels" in centred.test("x", method).remark


def test_resampling_test_states_its_condition(table):
    test = jr.OLS("y ~ a * b").fit(table).permutation_test("a", 19, seed=1)
    assert "reference level of b" in repr(test)
    assert "reference level of b" in test.summary()
