"""Bad input gets an error that says what to change."""

import math

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxreg as jr

X, Y = np.arange(1.0, 9), np.array([1.0, 3, 2, 5, 4, 7, 9, 8])


def line(x, a, b):
    return a + b * x


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda x, a: a * math.log(-1 - x**2), "failed with TypeError"),
        (lambda x, a: np.exp(a * x[:3]), r"has shape \(3,\)"),
        (lambda x, a: jnp.sum(a * x), r"shape \(8,\), but its result has shape \(\)"),
        (lambda x, a: a * x[:, None] * x, r"has shape \(8, 8\)"),
        (lambda x, a: a * x[1:], r"has shape \(7,\)"),
        (lambda x, a: (a * x, x), "is a tuple"),
        (lambda x, a: a * x * 1j, "complex"),
        (lambda x, y: x * y, "both a column and a parameter"),
        (lambda dose, a: a * dose, "no column 'dose'"),
    ],
)
def test_bad_mean_functions(mean, message):
    with pytest.raises(jr.InputError, match=message):
        jr.NLS(mean).fit({"x": X, "y": Y})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jr.NLS(line, start={"c": 1}), "start names 'c'"),
        (lambda: jr.NLS(line, start={"a": np.nan}), "must be finite"),
        (lambda: jr.NLS(line, start={"a": 5}, bounds={"a": (0, 1)}), "outside its bounds"),
        (lambda: jr.NLS(line, bounds={"a": (1, 0)}), "low < high"),
        (lambda: jr.NLS(line, fixed={"a": 1, "b": 2}), "no parameter"),
        (lambda: jr.NLS(line, x=X), "x must be a column name"),
        (lambda: jr.NLS("y ~ x"), "must be a function"),
        (lambda: jr.NLS(line, solver="lm"), "solver must be one of"),
        (lambda: jr.OLS("y ~ x", cov="HC9"), "cov must be one of"),
        (lambda: jr.OLS("y ~ x", weights=Y), "weights must be the name of a column"),
        (lambda: jr.GLM("y ~ x", "logistic"), "family must be one of"),
        (lambda: jr.GLM("y ~ x", "poisson", "ln"), "link must be one of"),
        (lambda: jr.GLM("y ~ x", "poisson", theta=2), "negative_binomial"),
        (lambda: jr.GLM("y ~ x", "binomial", firth="no"), "firth must be True or False"),
        (lambda: jr.GAM("y ~ s(x)", cluster=["a", "b"]), "For two, fit first"),
        (lambda: jr.GLM("y ~ x", bounds={"x": (0, 1)}), "for a mean function"),
        (lambda: jr.OLS("y ~ x").fit(x=X, y=Y[1:]), "has 8 rows but column 'y' has 7"),
        (lambda: jr.OLS("y ~ x").fit(x=X, y=Y, z=X), "does not use the keyword column 'z'"),
        (lambda: jr.OLS("y ~ log(x)").fit(x=X - 1, y=Y), r"log\(x\) is -inf in row 0"),
        (lambda: jr.OLS("log(y) ~ x").fit(x=X, y=Y - 2), r"'log\(y\)' is nan in row 0"),
        (lambda: jr.OLS("y ~ x", weights="w").fit(x=X, y=Y, w=3 - X), "'w' is -1 in row 3"),
        (lambda: jr.OLS("y ~ x").fit(x=X, y=list("abababab")), "'y' must be numeric"),
        (lambda: jr.OLS("cbind(y, x) ~ 1").fit(x=X, y=Y), "need a binomial family"),
        (lambda: jr.GLM("y ~ x", "binomial").fit(x=X, y=Y), "is 3 in row 1.*from 0 to 1"),
        (lambda: jr.GLM("cbind(y, 8 - y) ~ x", "binomial").fit(x=X, y=Y), r"\(9, -1\) in row 6"),
        (
            lambda: jr.GLM("y ~ x", "poisson").fit(x=[np.nan, *X[1:]], y=Y - 3),
            "is -1 in row 2.*at least 0",
        ),
        (lambda: jr.GLM("y ~ x", "gamma").fit(x=X, y=Y - 1), "is 0 in row 0.*above 0"),
        (lambda: jr.NLS(line).fit(x=X, y=np.ones((8, 8))), "use fit_many"),
        (lambda: jr.NLS(line).fit_many(x=X, y=Y), r"shape \(data sets, rows\)"),
        (lambda: jr.NLS(line).fit_many(x=X, y=np.ones((8, 3))), "8 data sets of 3 rows"),
        (
            lambda: jr.GLM("y ~ x", "poisson").fit_many(x=X, y=-np.ones((3, 8))),
            "Data set 0: .* is -1",
        ),
        (lambda: jr.OLS("y ~ x").fit_many(pd.DataFrame({"x": X, "y": Y}), by="g"), "no column 'g'"),
    ],
)
def test_bad_arguments_and_data(call, message):
    with pytest.raises(jr.InputError, match=message):
        call()


def test_invalid_arguments_of_fit_methods():
    fit = jr.GLM("y ~ x", "quasipoisson").fit(x=X, y=Y)
    for request, message in [
        (lambda: fit.confint(95), "between 0 and 1"),
        (lambda: fit.bootstrap(0), "reps must be"),
        (lambda: fit.bootstrap(10, "cases"), "scheme must be"),
        (lambda: fit.bootstrap(10, "parametric"), "no distribution to draw from"),
        (lambda: fit.bootstrap(4 * 10**9), "GB of memory"),
        (lambda: fit.predict(z=X), "no column 'x'"),
    ]:
        with pytest.raises(jr.InputError, match=message):
            request()


def test_predictions_that_need_an_aliased_coefficient_are_nan():
    with pytest.warns(jr.FitWarning, match="aliased"):
        fit = jr.OLS("y ~ x + z").fit(x=X, z=2 * X, y=Y)
    with pytest.warns(jr.FitWarning, match="1 predictions are NaN"):
        np.testing.assert_allclose(
            fit.predict(x=[1, 1], z=[2, 5]), [np.polyval(np.polyfit(X, Y, 1), 1), np.nan]
        )


@pytest.mark.parametrize(
    ("pattern", "message"), [("2020-01-{:02}", "dates as text"), ("{} mg", "'1 mg'")]
)
def test_dates_and_measurements_in_text_are_rejected(pattern, message):
    with pytest.raises(jr.InputError, match=message):
        jr.OLS("y ~ x").fit(x=[pattern.format(1 + day % 20) for day in range(40)], y=np.arange(40))


def test_too_few_rows():
    with pytest.raises(jr.FitError, match="1 for 2 parameters") as caught:
        jr.OLS("y ~ x").fit(x=[1, 2], y=[1, np.nan])
    assert caught.value.status == "too_few_rows"


def test_a_model_is_immutable():
    start = {"a": 1.0, "b": 1.0}
    model = jr.NLS(line, start=start)
    start["a"] = 50.0
    assert model.fit(x=X, y=Y).history["a"][0] == 1
    with pytest.raises(AttributeError):
        model.cov = "HC3"


def test_names_are_escaped_in_html():
    fit = jr.OLS("y ~ `<b>x</b>`").fit({"<b>x</b>": X, "y": Y})
    html = fit.summary()._repr_html_()
    assert "&lt;b&gt;x&lt;/b&gt;" in html
    assert "<b>x" not in html
