"""R's spellings give the model of R's model.matrix, or are rejected; and the limits of formulas."""

import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg as jr
from jaxreg.data.formula import Formula
from jaxreg.data.table import read_table

RNG = np.random.default_rng(0)
X, Z, Y = RNG.uniform(1, 3, 60), 3 * RNG.normal(size=60), RNG.normal(size=60)
DATA = {"y": Y, "x": X, "z": Z, "a": np.tile(["p", "q"], 30), "b": Z > 0, "g": list("uuvv" * 15)}


def build_design(terms, data=DATA):
    formula = Formula(f"y ~ {terms}")
    table = read_table(data, {}, formula.list_columns(list(data)))
    return formula.bind(table, list(data)), table.columns


def join_names(count, operator="+"):
    return f" {operator} ".join(f"x{index}" for index in range(count))


@pytest.mark.parametrize(
    ("terms", "expected"),
    [
        ("(x - 1)", "x"),
        ("z + (x + 0)", "z x"),
        ("(x + z - 1)^2", "x z x:z"),
        ("0 + (x + 1)", "Intercept x"),
        ("x - 1 - (z - 1)", "Intercept x"),
        ("x + z + -z", "Intercept x z"),
        ("x %in% a", "Intercept a[p]:x a[q]:x"),
        ("z*x %in% a", "Intercept z a[p]:x a[q]:x z:a[p]:x z:a[q]:x"),
        ("x %in% (a + b) - 1", "a[p]:b[False]:x a[q]:b[False]:x a[p]:b[True]:x a[q]:b[True]:x"),
        ("b:x", "Intercept b[False]:x b[True]:x"),
        ("x + b:x", "Intercept x b:x"),
        ("b*x", "Intercept b x b:x"),
        ("0 + b + a", "b[False] b[True] a[T.q]"),
        ("x + I(x**2) - I(x^2)", "Intercept x"),
        (". - Q('a') - g - b", "Intercept x z"),
    ],
)
def test_columns_are_those_of_r(terms, expected):
    assert build_design(terms)[0].names == tuple(expected.split())


@pytest.mark.slow
def test_condition_in_an_interaction_has_a_slope_on_each_side():
    fit = jr.OLS("y ~ I(x > 2):z").fit(DATA)
    expected = np.linalg.lstsq(np.c_[np.ones(60), (X <= 2) * Z, (X > 2) * Z], Y)[0]
    assert_allclose(fit.params, expected)
    assert_allclose(fit.predict(x=[1, 3], z=[2, 2]), expected[0] + 2 * expected[1:])
    assert_allclose(fit.model.fit_many(x=X, z=Z, y=Y[None]).params.iloc[0], expected)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("x * z %% 2", X * (Z % 2)),
        ("x / -z %% 2 * x", X / (-Z % 2) * X),
        ("x * z^2 %% 3 %/% 0.5 - 1", X * (Z**2 % 3 // 0.5) - 1),
        ("x * (x * z) %% abs(2 * x %% 1)", X * ((X * Z) % (2 * (X % 1)))),
        ("x * z % 2", X * Z % 2),
    ],
)
def test_remainders_bind_tighter_than_products(expression, expected):
    design, columns = build_design(f"0 + I({expression})")
    assert_allclose(design.compute_blocks(columns, (), np)[0], expected)
    assert build_design(f"0 + {design.names[0]}")[0] == design


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("(1 + x):z", "ambiguous"),
        ("1*x", "needs a term on each side"),
        ("x - offset(z)", "offset cannot be subtracted"),
        (". - gg", "no column 'gg'"),
        ("x:z + x:a", "Add the term x"),
        ("(x + z)^0", "positive integer"),
        ("(x + z", "parentheses do not match"),
        ("x + z)", "parentheses do not match"),
        ("I(x %% )", "Cannot read"),
    ],
)
def test_ambiguous_formulas_are_rejected(terms, message):
    with pytest.raises(jr.InputError, match=re.escape(message)):
        jr.OLS(f"y ~ {terms}").fit(DATA)


@pytest.mark.parametrize(
    "terms",
    [
        f"({join_names(30)})^30",
        f"({join_names(3000)})^2",
        join_names(40, "*"),
        join_names(40, ":"),
        join_names(20_001),
        f"({join_names(12)})^12:({join_names(12)})^12",
        "(" * 2000 + "x" + ")" * 2000,
        "x + " * 200_000 + "x",
        f"I({join_names(3000)})",
        f"I({join_names(202)})",
        f"I({join_names(3000, '&')})",
        f"I({join_names(3000, '^')})",
        "I(" + "-" * 20_000 + "x)",
        "log(" * 300 + "x" + ")" * 300,
    ],
    ids=lambda terms: f"{terms[:12]}-{len(terms)}",
)
def test_formulas_over_a_limit_are_rejected(terms):
    with pytest.raises(jr.InputError, match="the limit of") as error:
        jr.OLS(f"y ~ {terms}")
    assert len(str(error.value)) < 400


def test_interaction_of_many_factors_is_rejected():
    data = {f"x{index}": DATA["a"] for index in range(25)} | {"y": Y}
    with pytest.raises(jr.InputError, match="the limit of 20,000 columns"):
        jr.OLS(f"y ~ {join_names(25, ':')}").fit(data)


def test_formulas_at_the_limits_work():
    data = {f"x{index}": X + index for index in range(200)} | {"y": Y}
    for power in (10, 10**30):
        assert len(build_design(f"({join_names(10)})^{power}", data)[0].names) == 2**10
    fit = pickle.loads(pickle.dumps(jr.OLS(f"y ~ I({join_names(200)})").fit(data)))
    assert_allclose(fit.params.iloc[1], np.polyfit(X, Y, 1)[0] / 200)


@pytest.mark.parametrize("contrast", ["treatment", "SAS", "sum", "helmert", "diff", "poly"])
def test_contrast_columns_are_recognized(contrast):
    design, _ = build_design(
        f"C(k, contr.{contrast}) + poly(x, 2)", DATA | {"k": np.arange(60) % 6}
    )
    assert design.contrast_mask.tolist() == [False, *[True] * 5, False, False]
