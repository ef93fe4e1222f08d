"""Stepwise selection on one data set."""

import itertools

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxreg as jr


@pytest.mark.parametrize("criterion", ["bic", "adj_r2", "press", "pvalue"])
def test_backward_selection_matches_a_loop_of_fits(criterion, read_table):
    table = read_table("swiss").rename(columns={"Infant_Mortality": "Infant deaths"})
    table.loc[4, "Examination"] = np.nan
    names, rows = (
        ["Agriculture", "Examination", "Education", "Catholic", "Infant deaths"],
        table.dropna(),
    )

    def fit_terms(terms):
        return sm.OLS(rows["Fertility"], sm.add_constant(rows[terms])).fit()

    def compute_score(terms):
        result = fit_terms(terms)
        press = np.sum(result.get_influence().resid_press ** 2)
        return {"bic": result.bic, "adj_r2": -result.rsquared_adj}.get(criterion, press)

    terms = names
    while True:
        if criterion == "pvalue":
            pvalues = fit_terms(terms).pvalues[1:]
            best = [name for name in terms if not pvalues[name] == pvalues.max() > 0.1]
        else:
            best = min(
                [terms, *map(list, itertools.combinations(terms, len(terms) - 1))],
                key=compute_score,
            )
        if best == terms:
            break
        terms = best
    model = jr.OLS("Fertility ~ " + " + ".join(f"`{name}`" for name in names))
    selected = jr.select(model, table, "backward", criterion)
    assert dict(selected.params[1:]) == pytest.approx(dict(fit_terms(terms).params[1:]))
    assert selected.dropped_rows == [4]
    if criterion != "pvalue":
        assert_allclose(selected.path[criterion].iloc[-1], getattr(selected, criterion))


def test_selection_respects_margins_and_kept_terms():
    rng = np.random.default_rng(0)
    columns = dict(zip("abcdef", rng.standard_normal((6, 18)), strict=True))
    y = 5 * columns["a"] * columns["b"] + 0.1 * rng.standard_normal(18)
    model = jr.OLS("y ~ (a + b + c + d + e + f)^2")  # more columns than rows
    selected = jr.select(model, columns, "forward", "pvalue", keep="a:b", enter=1e-4, y=y)
    assert list(selected.params.index) == ["Intercept", "a", "b", "a:b"]
    selected = jr.select(
        jr.OLS("y ~ a * b + c"), columns, criterion="bic", y=y + 0.1 * columns["d"]
    )
    assert {"a", "b", "a:b"} <= set(selected.params.index)
