"""How many programs are compiled for new functions, row counts and formulas."""

import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import jaxreg as jr

pytestmark = pytest.mark.usefixtures("compiled_tier")


def simulate_data(n):
    rng = np.random.default_rng(n)
    x = np.linspace(0, 3, n)
    return {"x": x, "y": 4 / (1.5 + x) + 0.05 * rng.standard_normal(n)}


def test_a_new_but_identical_lambda_compiles_nothing(compilations):
    def run_analysis(mean):
        fit = jr.NLS(mean, start=[1, 1]).fit(simulate_data(40))
        return fit.summary(), fit.bootstrap(50, seed=1)

    scale = 1.3
    run_analysis(lambda x, a, b: a / (b + jnp.tanh(x) * scale))
    assert compilations
    compilations.clear()
    run_analysis(lambda x, a, b: a / (b + jnp.tanh(x) * scale))
    run_analysis(lambda x, a, b: a / (b + jnp.tanh(x) * 1.7))
    assert not compilations


@pytest.mark.parametrize(
    "model",
    [
        jr.NLS(lambda x, a, b: a / (b + x), start=[1, 1]),
        pytest.param(jr.NLS(lambda x, a, b: a / (x + b)), marks=pytest.mark.slow),
        pytest.param(
            jr.GLM("y ~ x + sqrt(x) + center(x):x", "gamma", "sqrt", cov="HC1"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["curve", "curve_without_start", "formula"],
)
def test_every_n_from_20_to_1000_takes_at_most_8_programs(model, compilations):
    for n in range(20, 1001):
        assert np.isfinite(model.fit(simulate_data(n)).stderr).all()
    assert 0 < len(compilations) <= 8


def test_twenty_formulas_share_a_few_programs(compilations):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(150, 5)), columns=list("abcde"))
    table = table.assign(g=np.arange(150) % 3, y=rng.poisson(np.exp(table["a"] / 2)))
    first_terms = ["a", "a + b", "a * b", "0 + a + I(a**2)", "a * C(g)"]
    for first, rest in itertools.product(first_terms, ["", " + c", " + c:d + e", " + C(g) + d"]):
        formula = f"y ~ {first}{rest}"
        actual = jr.GLM(formula, "poisson").fit(table)
        expected = smf.poisson(formula, table).fit(disp=False)
        np.testing.assert_allclose(np.sort(actual.params), np.sort(expected.params), atol=1e-7)
        np.testing.assert_allclose(np.sort(actual.stderr), np.sort(expected.bse), rtol=1e-6)
    assert len(compilations) <= 5
