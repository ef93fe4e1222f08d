import pickle
import re

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg.data.column_lookup import list_column_names
from jaxreg.data.design import check_design_fits
from jaxreg.data.formula import CategoricalFormula, Formula
from jaxreg.data.table import read_table
from jaxreg.errors import InputError

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "y": RNG.normal(size=24),
        "x": RNG.uniform(1, 3, 24),
        "z": RNG.normal(size=24),
        "k": np.tile([10, 2, 5], 8),
        "g": np.repeat(["b", "c", "a"], 8),
        "h": pd.Categorical(np.tile(["lo", "hi"], 12), categories=["lo", "hi"]),
        "b": RNG.normal(size=24) > 0,
        "body mass": RNG.uniform(1, 2, 24),
    }
)
x, y, z, k = (DATA[name].to_numpy() for name in "xyzk")
MATRIX = np.column_stack([x, z, k])


def bind_formula(text, data=DATA):
    formula, available = Formula(text), list_column_names(data, {})
    table = read_table(data, {}, formula.list_columns(available))
    return formula.bind(table, available), table.columns


def compute_matrix(design, columns, frequencies=None, xp=np):
    return xp.column_stack(
        design.compute_blocks(columns, design.learn_state(columns, frequencies, xp), xp)
    )


def compute_new_matrix(design, data, state=()):
    columns = design.recode(read_table(data, {}, design.predictor_variables))
    return np.column_stack(design.compute_blocks(columns, state, np))


@pytest.mark.parametrize(
    "right",
    [
        "1",
        ".",
        ". - g - k",
        "x*g*h",
        "0 + g + h",
        "g:h",
        "x:g - 1",
        "g/x + h + z %in% h",
        "(x + z + g)**2",
        "b*g + C(b):x",
        "C(k) + C(z > 0) + C(k // 5):x",
        "C(g, levels=['c', 'a', 'b']) + C(k, levels=[5, 10, 2])",
        'C(g, contr.treatment("b")) + C(k, contr.SAS)',
        "C(g, Treatment(reference='c'))",
        "C(g, contr.sum)*C(k, contr.helmert)",
        "C(g, contr.poly) + C(k, contr.diff)",
        "np.log(x) + I(x**2+1) + {z*x} + I((x > 2) & ~(z < 0)) + I(g == 'a')",
        "`body mass` + log(`body mass`):Q('body mass')",
        "center(x) + scale(z) + scale(k, center=False) + scale(center(x)**2)",
        "poly(x, 3)*h + poly(z, 2, raw=True)",
        "bs(x, df=6) + bs(z, knots=[0], degree=2)",
    ],
)
def test_names_and_values_match_formulaic(right):
    expected = formulaic.model_matrix(f"y ~ {right}", DATA).rhs
    design, columns = bind_formula(f"y ~ {right}")
    assert design.names == tuple(expected.columns)
    assert_allclose(compute_matrix(design, columns), expected.to_numpy(float), atol=1e-12)
    positions = [tuple(term) for term in expected.model_spec.term_indices.values()]
    assert [term[1] for term in design.terms] == positions


@pytest.mark.parametrize(
    ("term", "name", "expected"),
    [
        ("I(k^2)", "I(k^2)", k**2),
        ("I(2*x^2 + 1)", "I(2 * x^2 + 1)", 2 * x**2 + 1),
        ("I(-x^-2)", "I(-x^(-2))", -(x**-2)),
        ("sqrt((2*x)^3)", "sqrt((2 * x)^3)", (2 * x) ** 1.5),
        ("I(x > 2 & z < 0 | !(k > 2))", None, (x > 2) & (z < 0) | (k <= 2)),
        ("ifelse(z > 0, log(z), 0)", None, np.log(np.where(z > 0, z, 1))),
        ("pmax(z, 0)", None, z.clip(0)),
        ("log(x, base=2)", None, np.log2(x)),
        ("sin(2 * pi * x)", None, np.sin(2 * np.pi * x)),
        ("log(yield * Sepal.Length)", "log(yield * Sepal.Length)", np.log(x * k)),
        ("jnp.abs(`µg é`)", "jnp.abs(`µg é`)", abs(z)),
        ("X[:, -1]", "X[:, -1]", k),
    ],
)
def test_expressions(term, name, expected):
    data = dict(DATA) | {"yield": x, "Sepal.Length": k, "µg é": z, "X": MATRIX}
    design, columns = bind_formula(f"y ~ 0 + {term}", data)
    assert name is None or design.names == (name,)
    assert_allclose(compute_matrix(design, columns)[:, -1], expected)


def test_poly_equals_r():
    design, columns = bind_formula("y ~ 0 + poly(x, 2)", {"x": np.arange(1, 6), "y": np.ones(5)})
    expected = np.array([[-2, -1, 0, 1, 2] / np.sqrt(10), [2, -1, -2, -1, 2] / np.sqrt(14)]).T
    assert_allclose(compute_matrix(design, columns), expected, atol=1e-15)
    state = design.learn_state(columns, None, np)
    assert_allclose(
        compute_new_matrix(design, {"x": [6]}, state), [[3 / np.sqrt(10), 7 / np.sqrt(14)]]
    )


def test_poly_beyond_the_distinct_values_is_zero_rather_than_noise():
    assert_array_equal(compute_matrix(*bind_formula("y ~ 0 + poly(k, 4)"))[:, 2:], 0)


def test_frequencies_repeat_rows_and_zero_is_padding():
    design, columns = bind_formula("y ~ scale(x) + poly(z, 3) + bs(x, df=5)")
    counts = np.tile([2, 0, 1, 3], 6)
    repeated = {name: values.repeat(counts) for name, values in columns.items()}
    weighted = compute_matrix(design, columns, counts.astype(float)).repeat(counts, axis=0)
    assert_allclose(weighted, compute_matrix(design, repeated), atol=1e-12)


def test_traced_columns_give_the_same_design():
    text = "y ~ C(g, contr.sum)*poly(x, 2) + factor(k/10) + bs(z, df=4) + ifelse(h == 'hi', z^2, 0)"
    design, columns = bind_formula(text)
    stacked = {name: np.stack([values, values[::-1]]) for name, values in columns.items()}
    traced = jax.jit(jax.vmap(lambda table: compute_matrix(design, table, np.ones(24), jnp)))(
        stacked
    )
    expected = compute_matrix(design, columns)
    assert_allclose(traced, [expected, expected[::-1]], atol=1e-12)


def test_matrix_columns_pass_through_as_blocks():
    design, columns = bind_formula(
        "y ~ X + x + I(X[:, :2] * x)", {"y": y[:, None], "X": MATRIX, "x": x}
    )
    ones, block, vector, product = design.compute_blocks(columns, (), np)
    assert design.names[:5] == ("Intercept", "X[0]", "X[1]", "X[2]", "x")
    assert block is MATRIX
    assert vector is x
    assert_array_equal(ones, np.ones(24))
    assert_array_equal(product, MATRIX[:, :2] * x[:, None])
    assert_array_equal(design.compute_response(columns, (), np)[0], y)
    with pytest.raises(InputError, match=r"'X' has shape \(24, 2\)"):
        compute_new_matrix(design, {"X": MATRIX[:, :2], "x": x})


def test_offsets_and_responses():
    design, columns = bind_formula("cbind(k, 12 - k) ~ z + offset(log(x)) + offset(z)")
    assert (design.names, design.predictor_variables) == (("Intercept", "z"), ("z", "x"))
    assert_allclose(design.compute_offset(columns, (), np), np.log(x) + z)
    assert_array_equal(design.compute_response(columns, (), np), [k, np.full(24, 12)])
    for left, levels, expected in [
        ("log(x)", None, np.log(x)),
        ("x / k", None, x / k),
        ("h", ("lo", "hi"), DATA.h == "hi"),
        ("factor(h, levels=c('hi', 'lo'))", ("hi", "lo"), DATA.h == "lo"),
        ("I(x > 2)", (False, True), x > 2),
    ]:
        design, columns = bind_formula(f"{left} ~ z")
        assert (design.response_name, design.response_levels) == (left, levels)
        assert_array_equal(design.compute_response(columns, (), np)[0], expected)


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (["2", "1", "3", "1"], ("1", "2", "3")),
        ([5, 3, 9, 3], (3, 5, 9)),
        (pd.Categorical([*"bcac"], categories=[*"cdba"]), ("c", "b", "a")),
    ],
)
def test_a_categorical_response_holds_level_indices(values, levels):
    table = read_table({"y": values, "x": x[:4]}, {}, ["y", "x"])
    formula = CategoricalFormula("y ~ x")
    design = formula.bind(table)
    assert (design.response_name, design.response_levels) == ("y", levels)
    assert_array_equal(design.compute_response(table.columns, (), np)[0], [1, 0, 2, 0])
    assert formula.with_terms([()]) == CategoricalFormula("y ~ 1") != Formula("y ~ 1")


def test_prediction_keeps_the_levels_of_the_fit():
    design, _ = bind_formula("y ~ g + factor(k) + I(x > 2)")
    new = {"g": ["c", None], "k": [10, None], "x": [3, None]}
    assert_array_equal(compute_new_matrix(design, new), [[1, 0, 1, 0, 1, 1], [1, *[np.nan] * 5]])
    for change, message in [
        ({"g": ["c", "d"]}, "'g' has 'd'"),
        ({"g": [0, 1]}, "'g' has 0"),
        ({"k": [2, 7]}, "'k' has the level 7"),
        ({"x": ["a", "b"]}, "'x' must be numeric"),
    ]:
        with pytest.raises(InputError, match=message):
            compute_new_matrix(design, new | change)
    assert_array_equal(compute_new_matrix(bind_formula("y ~ 1")[0], new), [[1], [1]])


def test_unknown_number_gives_nan_in_a_factor():
    design, _ = bind_formula("y ~ 0 + factor(k)")
    assert_array_equal(compute_matrix(design, {"k": np.array([5.0, 6])}), [[0, 1, 0], [np.nan] * 3])


def test_designs_are_cached_and_equal_by_value():
    design, _ = bind_formula("y ~ g * poly(x, 2)")
    assert bind_formula("y ~ g * poly(x, 2)", DATA[::-1])[0] is design
    assert {design: 1}[pickle.loads(pickle.dumps(design))]
    assert (
        bind_formula("y~g*poly(x,2)")[0]
        == design
        != bind_formula("y ~ g * poly(x, 2)", DATA[:16])[0]
    )
    assert bind_formula("y ~ C(k)", DATA.assign(k=k + 1))[0].names[1] == "C(k)[T.6]"


@pytest.mark.parametrize("values", [["1,5", "2,5", "3"], [1.5, "n/a", 2], ["12 ", "3", "4"]])
def test_numbers_as_text_become_dummies_only_on_request(values):
    data = {"y": [1, 2, 3], "x": values}
    with pytest.raises(InputError, match=r"'x' must be numeric.*('1,5'|'n/a'|'12 ')"):
        bind_formula("y ~ x", data)
    assert len(bind_formula("y ~ factor(x)", data)[0].names) == 3
    assert len(bind_formula("y ~ x", data | {"x": pd.Categorical(map(str, values))})[0].names) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("~ x", "response ~ terms"),
        ("y ~", "response ~ terms"),
        ("y ~ 0", "no terms"),
        ("y + z ~ x", "one response"),
        ("y ~ x +", "Cannot read"),
        ("y ~ x z", "`x` and `z`"),
        ("y ~ log(x", "not closed"),
        ("y ~ x + (1 | g)", "'|' cannot stand"),
        ("y ~ 2:x", "inside I()"),
        ("y ~ y + x", "both sides"),
        ("y ~ x.mean()", "log1p"),
        ("y ~ I([v for v in x])", "Expressions may hold"),
        ("y ~ log(g)", "'g' must be numeric"),
        ("y ~ I(g == 'q')", "'q' is not among"),
        ("y ~ I(x & z)", "need conditions"),
        ("y ~ exp(x, z)", "takes the arguments"),
        ("y ~ poly(x, 0)", "degree must be"),
        ("y ~ x:offset(z)", "interaction"),
        ("y ~ x[:, 0]", "only a matrix"),
        ("y ~ I(2)", "uses no column"),
        ("y ~ C(x > 0)", "single level"),
        ("y ~ C(g, levels=['a', 'b'])", "also has 'c'"),
        ("y ~ C(g, contr.treatment('q'))", "'q' is not among"),
    ],
)
def test_invalid_formulas_are_rejected(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        bind_formula(text)


def test_oversized_designs_are_rejected():
    with pytest.raises(InputError, match=r"factor\(x\) has 30,000 levels"):
        bind_formula("y ~ factor(x)", {"x": np.arange(30_000), "y": np.ones(30_000)})
    design, _ = bind_formula("y ~ g")
    check_design_fits(design, 1000)
    with pytest.raises(InputError, match="memory"):
        check_design_fits(design, 10**14)
