"""Studies agree with single fits, and their measures with theory."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxreg as jr

LINE = jr.OLS("y ~ x")


def generate_line(key, n, slope=0.0, sd=1.0):
    x = jnp.linspace(-1, 1, n)
    return {"x": x, "y": 1 + slope * x + sd * jax.random.normal(key, (n,))}


def test_measures_match_exact_theory():
    study = jr.Study(
        generate_line, LINE, {"n": [8], "slope": [0.0, 1.5]}, lambda slope: {"x": slope}
    )
    summary = study.run(20_000, seed=1).summary().query("param == 'x'")
    error, critical = np.sum(np.linspace(-1, 1, 8) ** 2) ** -0.5, stats.t.ppf(0.975, 6)
    assert summary["slope"].tolist() == [0, 1.5]
    for row in summary.to_dict("records"):
        shift = row["slope"] / error
        power = stats.nct.sf(critical, 6, shift) + stats.nct.cdf(-critical, 6, shift)
        exact = {"bias": 0, "coverage": 0.95, "rejection": power} | dict.fromkeys(
            ("empirical_se", "model_se", "rmse"), error
        )
        for name, value in exact.items():
            assert abs(row[name] - value) < 3.5 * row[f"{name}_mcse"], name
        factors = {"bias": 1, "empirical_se": 2**-0.5, "rmse": 2**-0.5, "model_se": 12**-0.5}
        for name, factor in factors.items():
            assert row[f"{name}_mcse"] == pytest.approx(factor * error / 20_000**0.5, rel=0.05)


@pytest.mark.slow
def test_formulas_give_the_same_design_as_on_a_table():
    def generate(key):
        x, z, noise, uniform = jax.random.uniform(key, (4, 60))
        return {
            "x": jnp.where(uniform < 0.05, jnp.nan, x),
            "dose": (3 * z).astype(int) * 5,
            "flag": uniform > 0.5,
            "site": ["east", "west"] * 30,
            "y": jnp.exp(x + noise),
        }

    methods = {
        "wide": jr.OLS(
            "log(y) ~ poly(x, 2) + factor(dose) + flag:center(sqrt(x)) + site", cov="HC2"
        ),
        "curve": jr.NLS(lambda x, a, b: a * jnp.exp(b * x), start=[1, 1]),
    }
    result = jr.Study(generate, methods).run(300, seed=2)
    replicates = (
        result.replicates()
        .set_index(["method", "rep", "param"])
        .sort_index(level=[0, 1], sort_remaining=False)
    )
    for rep in range(0, 300, 30):
        for name, model in methods.items():
            fit, actual = model.fit(pd.DataFrame(result.data(rep))), replicates.loc[name, rep]
            assert sorted(actual.index) == sorted(fit.params.index)
            assert ((actual["estimate"] - fit.params).abs() / fit.stderr).max() < 1e-5
            assert (actual["stderr"] / fit.stderr - 1).abs().max() < 1e-5


def test_draws_depend_only_on_the_seed_the_cell_and_the_replicate(monkeypatch):
    first = jr.Study(generate_line, LINE, {"n": [8], "sd": [2.0]}).run(100, seed=3).replicates()
    monkeypatch.setenv("JAXREG_TILE", "24")
    monkeypatch.setenv("JAXREG_THREADS", "3")
    longer = (
        jr.Study(generate_line, LINE, {"sd": [1.0, 2.0], "n": [8]}).run(9000, seed=3).replicates()
    )
    np.testing.assert_allclose(
        longer.query("sd == 2 and rep < 100")["estimate"], first["estimate"], atol=1e-12
    )
    assert not longer["estimate"].duplicated().any()


def test_values_that_set_no_shape_share_a_program(compilations, compiled_tier):
    jr.Study(generate_line, LINE, {"n": [8], "slope": [0.3], "sd": [1.0]}).run(50, seed=1)
    compilations.clear()
    jr.Study(generate_line, LINE, {"n": [8], "slope": [0.0, 0.5, 2.2], "sd": [1.0, 3.0]}).run(
        70, seed=2
    )
    assert not compilations


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lambda key: jax.random.normal(key, (5,)), LINE), "must return a dict"),
        (
            (lambda key: {"x": np.arange(5), "y": np.ones(5)}, LINE),
            "depends on the generator's key",
        ),
        (
            (lambda key: {"x": np.arange(5), "y": np.random.default_rng().random(5)}, LINE),
            "do not repeat",
        ),
        ((lambda key: 1 / 0, LINE), "ZeroDivisionError"),
        ((generate_line, lambda x, z: z.mean(), {"n": [8]}), "failed on each.*no column 'z'"),
        ((lambda key: {**generate_line(key, 8), "x": np.ones(7)}, LINE), "unequal lengths"),
        ((generate_line, jr.OLS("y ~ z"), {"n": [8]}), "no column 'z'"),
        ((generate_line, LINE, {"n": [8]}, {"slope": 1}), "truth names 'slope'"),
        ((generate_line, LINE, {"size": [8]}), "cannot take a key and the cell {'size': 8}"),
        ((generate_line, LINE, {"method": [8]}), "cannot use the name 'method'"),
        ((generate_line, jr.GLM("y ~ x", "binomial"), {"n": [8]}), "Replicate 0: .*from 0 to 1"),
    ],
)
def test_invalid_studies_are_rejected(arguments, message):
    with pytest.raises(jr.InputError, match=message):
        jr.Study(*arguments).run(10, seed=1)
