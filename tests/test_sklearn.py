import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxreg as jr
from jaxreg.sklearn import Classifier, Regressor

RNG = np.random.default_rng(3)
X, WEIGHTS = RNG.normal(size=(60, 2)), RNG.uniform(0.5, 2, 60)
Y = 1 + X[:, 0] + 2 * X[:, 1] ** 2 + RNG.normal(size=60) / 4
LABELS = np.where(X[:, 0] + RNG.logistic(size=60) > 0, "yes", "no")


@pytest.mark.filterwarnings("ignore::jaxreg.FitWarning")  # some checks leave no residual df
@pytest.mark.parametrize("estimator", [Regressor, Classifier])
@pytest.mark.slow
def test_check_estimator(estimator):
    check_estimator(estimator(), on_skip=None)


@pytest.mark.parametrize(
    "features", [X, X + 1e8, np.column_stack([X, X.sum(axis=1), np.full(60, 0.1)])]
)
def test_the_default_regressor_is_least_squares(features):
    estimator = Regressor().fit(features, Y, WEIGHTS)
    expected = LinearRegression().fit(X, Y, WEIGHTS).predict(X)
    assert_allclose(estimator.predict(features), expected, atol=1e-7)
    assert_allclose(features @ estimator.coef_ + estimator.intercept_, expected, atol=1e-6)


def test_a_grid_search_over_models_in_a_pipeline():
    models = [jr.OLS(f"y ~ {terms}") for terms in ("x0 + x1", "x0 + I(x1^2)", "X")]
    pipeline = make_pipeline(StandardScaler(with_mean=False), Regressor())
    search = GridSearchCV(pipeline, {"regressor__model": models}, cv=3, error_score="raise")
    assert search.fit(X, Y).best_index_ == 1
    squared = np.column_stack([X[:, 0], X[:, 1] ** 2])
    assert_allclose(search.predict(X), LinearRegression().fit(squared, Y).predict(squared))


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_a_classifier_reads_factors_from_a_table(table):
    data = table({"dose": X[:, 0], "arm": np.where(X[:, 1] > 0, "b", "a")})
    estimator = Classifier(jr.GLM("cured ~ dose + arm", "binomial")).fit(data, LABELS)
    coded = np.column_stack([X[:, 0], X[:, 1] > 0])
    expected = LogisticRegression(alpha=0, tol=1e-12).fit(coded, LABELS)
    assert_allclose(estimator.predict_proba(data), expected.predict_proba(coded), atol=1e-6)
    assert estimator.predict(data).tolist() == expected.predict(coded).tolist()


@pytest.mark.slow
def test_the_default_classifier_solves_firths_equations_on_separable_data():
    features, labels = load_breast_cancer(return_X_y=True)
    rows = list(StratifiedKFold(3).split(features, labels))[1][0]  # over 300 iterations
    features, labels = features[rows], labels[rows]
    means = Classifier().fit(features, labels).predict_proba(features)[:, 1]
    design = np.column_stack([np.ones(len(rows)), StandardScaler().fit_transform(features)])
    leverage = np.sum(np.linalg.qr(np.sqrt(means * (1 - means))[:, None] * design)[0] ** 2, axis=1)
    assert_allclose(design.T @ (labels - means + leverage * (0.5 - means)), 0, atol=1e-5)


def test_a_transformed_response_is_predicted_on_its_own_scale():
    y, logs = np.exp(Y / 9), LinearRegression().fit(X, Y / 9).predict(X)
    actual = Regressor(jr.OLS("log(y) ~ X")).fit(X, y).predict(X)
    assert_allclose(actual, np.exp(logs) * np.mean(y / np.exp(logs)))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (Regressor("y ~ x0"), "must be a jaxreg model"),
        (Regressor(jr.OLS("y ~ x0")), "needs a model with weights"),
        (Regressor(jr.OLS("x1 ~ x0", weights="w")), "the model's response"),
        (Classifier(jr.OLS("y ~ x0")), "binomial"),
    ],
)
def test_invalid_input(estimator, message):
    with pytest.raises(jr.InputError, match=message):
        estimator.fit(X, Y > 2, WEIGHTS)


@pytest.mark.parametrize(
    ("estimator", "model", "y"),
    [(Regressor, jr.OLS("y ~ x1"), Y), (Classifier, jr.GLM("y ~ x1", "binomial"), LABELS)],
)
def test_a_refit_with_another_model_drops_the_coefficients(estimator, model, y):
    refitted = estimator().fit(X, y).set_params(model=model).fit(X, y)
    assert not {"coef_", "intercept_"} & set(vars(refitted))


def test_masked_values_are_missing():
    with pytest.raises(ValueError, match="NaN"):
        Regressor().fit(np.ma.masked_greater(X, 1), Y)
    with pytest.raises(ValueError, match="NaN"):
        Regressor().fit(X, Y).predict(np.ma.masked_greater(X, 1))
