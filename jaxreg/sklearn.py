"""A regressor and a classifier for scikit-learn, around any jaxreg model."""

from typing import Any, Self

import numpy as np

from jaxreg.data.column_lookup import as_mapping, is_table, list_column_names
from jaxreg.data.masks import fill_masked
from jaxreg.data.observations import list_source_names
from jaxreg.errors import InputError, import_extra
from jaxreg.modeling.model import Model
from jaxreg.models.glm.model import GLM
from jaxreg.models.ols.model import OLS
from jaxreg.results.fit import Fit

import_extra("sklearn", "sklearn", "The scikit-learn estimators")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import validation  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_RESPONSE, _WEIGHTS = "y", "sample_weight"


class _Estimator(BaseEstimator):
    def __init__(self, model: Model | None = None) -> None:
        self.model = model

    def _fit_responses(self, X: Any, responses: list[np.ndarray], sample_weight: Any) -> list[Fit]:
        weights = fill_masked(sample_weight)
        weights = validation._check_sample_weight(weights, responses[0], ensure_non_negative=True)
        if self.model is None:
            self._components = _find_components(X, weights)
        columns = self._create_columns(X)
        model = self.model or self._create_default_model(f"{_RESPONSE} ~ {'.' if columns else '1'}")
        weights_name = model.weighting.weights or model.weighting.frequencies
        if sample_weight is not None and weights_name is None:
            raise InputError("sample_weight needs a model with weights, such as weights='w'.")
        if weights_name is not None and (sample_weight is not None or weights_name not in columns):
            columns[weights_name] = weights
        [name] = model.mean.response_variables
        if name in columns:
            raise InputError(f"X has a column {name!r}, which is the model's response. Drop it.")
        return [model.fit(columns | {name: y}) for y in responses]

    def _create_default_model(self, formula: str) -> Model:
        raise NotImplementedError

    def _validate_input(self, X: Any, y: Any, y_numeric: bool) -> tuple[Any, np.ndarray]:
        for name in ("coef_", "intercept_", "_components"):  # only the default model sets them
            self.__dict__.pop(name, None)
        model, X, y = self.model, fill_masked(X), fill_masked(y)
        if not (model is None or isinstance(model, Model)):
            raise InputError(f"model must be a jaxreg model such as OLS('y ~ x'), not {model!r}.")
        if model is not None and len(list_source_names(model.mean.response_variables)) != 1:
            raise InputError(f"The response of {model!r} must be one column, which y becomes.")
        if not self._is_passed_as_table(X):
            return validation.validate_data(self, X, y, dtype=float, y_numeric=y_numeric)
        X, y = validation.validate_data(self, X, y, skip_check_array=True)
        validation.check_consistent_length(X, y := validation.column_or_1d(y, warn=True))
        return X, y

    def _predict_mean(self, fit: Fit, columns: dict[str, Any], row_count: int) -> np.ndarray:
        design = fit._solution.design
        is_transformed = design is not None and design.response_tree.operation != "column"
        # Without a column, a constant would not know the number of rows.
        columns = columns or {_WEIGHTS: np.ones(row_count)}
        return fit.predict(columns, retransform="smearing" if is_transformed else None)

    def _read_new_rows(self, X: Any) -> tuple[dict[str, Any], int]:
        validation.check_is_fitted(self)
        X, as_table = fill_masked(X), self._is_passed_as_table(X)
        X = validation.validate_data(self, X, reset=False, skip_check_array=as_table, dtype=float)
        return self._create_columns(X), X.shape[0]

    def _is_passed_as_table(self, X: Any) -> bool:
        """A user's model reads a table itself, factors and missing values included."""
        return self.model is not None and is_table(X) and "0" not in list_column_names(X, {})

    def _create_columns(self, X: Any) -> dict[str, Any]:
        if self.model is None and self._components:
            centre, axes = self._components
            return {f"component{j}": values for j, values in enumerate(((X - centre) @ axes).T)}
        if isinstance(X, np.ndarray):
            names = list(getattr(self, "feature_names_in_", ()))
            reserved = {_RESPONSE, _WEIGHTS, "Intercept"} if self.model is None else set()
            if not names or reserved & set(names):
                names = [f"x{j}" for j in range(X.shape[1])]
            columns = dict(zip(names, X.T, strict=True))
        else:
            columns = as_mapping(X)
        if self.model is not None:
            used = self.model.mean.list_variables(list(columns), ())
            columns |= {name: X for name in ("X", "x") if name in used and name not in columns}
        return columns

    def _set_coefficients(self, params: np.ndarray) -> None:
        self.intercept_, self.coef_ = params.T[0], params[..., 1:]
        if self._components:
            centre, axes = self._components
            self.coef_ = self.coef_ @ axes.T
            self.intercept_ = self.intercept_ - self.coef_ @ centre


class Regressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor.

    Parameters
    ----------
    model : Model, optional
        Any jaxreg model; by default least squares on all features, with an intercept. `y` becomes
        its response. It names the columns of a table, or those of an array as ``x0``, ``x1``,
        ...; ``X`` or ``x`` is the whole matrix.

    Attributes
    ----------
    fit_ : Fit
    coef_, intercept_ : array, float
        Of the default model only.

    Examples
    --------
    >>> models = [GLM(f"y ~ poly(x0, {degree})", "poisson") for degree in (1, 2, 3)]
    >>> GridSearchCV(Regressor(), {"model": models}).fit(X, y).best_estimator_.fit_.summary()
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. `sample_weight` fills the column that it names as `weights`."""
        X, y = self._validate_input(X, y, y_numeric=True)
        [self.fit_] = self._fit_responses(X, [y], sample_weight)
        if self.model is None:
            self._set_coefficients(self.fit_.params.to_numpy())
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean of y. A formula's ``log(y)`` or ``sqrt(y)`` is inverted by smearing."""
        columns, row_count = self._read_new_rows(X)
        return self._predict_mean(self.fit_, columns, row_count)

    def _create_default_model(self, formula: str) -> Model:
        return OLS(formula, weights=_WEIGHTS)


class Classifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier. Of more than two classes, each is fitted against the rest.

    Parameters
    ----------
    model : Model, optional
        A jaxreg model with a binomial family, which names columns as for `Regressor`. The default
        is logistic regression on all features with Firth's penalty, which stays finite where the
        classes can be separated.

    Attributes
    ----------
    classes_ : array
    fits_ : list of Fit
        One for each class; of two classes, only that of the second.
    coef_, intercept_ : array
        Of the default model only, with a row for each fit.

    Examples
    --------
    >>> Classifier(GAM("y ~ s(age) + sex", family="binomial")).fit(table, died).predict_proba(new)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit the model. `sample_weight` fills the column that it names as `weights`."""
        X, y = self._validate_input(X, y, y_numeric=False)
        if self.model is not None and getattr(self.model.family, "support", None) != (0, 1):
            raise InputError(f"A classifier needs a model with family='binomial': {self.model!r}.")
        check_classification_targets(y)
        self.classes_ = classes = np.unique(y)
        if len(classes) < 2:
            raise InputError(f"y has only one class, {classes[0]}. A classifier needs two or more.")
        events = [(y == label).astype(float) for label in classes[int(len(classes) == 2) :]]
        self.fits_ = self._fit_responses(X, events, sample_weight)
        if self.model is None:
            self._set_coefficients(np.array([fit.params for fit in self.fits_]))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class, in the order of `classes_`."""
        rows = self._read_new_rows(X)
        probabilities = np.column_stack([self._predict_mean(fit, *rows) for fit in self.fits_])
        if len(self.fits_) == 1:
            return np.column_stack([1 - probabilities, probabilities])
        probabilities[~probabilities.any(axis=1)] = 1  # separated fits may all give zero
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row."""
        probabilities = self.predict_proba(X)
        for row in np.flatnonzero(np.isnan(probabilities).any(axis=1))[:1]:
            raise InputError(
                f"Row {row} has no class: it lacks a value, or depends on an aliased coefficient."
            )
        return self.classes_[probabilities.argmax(axis=1)]

    def _create_default_model(self, formula: str) -> Model:
        return GLM(formula, "binomial", firth=True, weights=_WEIGHTS)


def _find_components(X: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the centre and the principal axes if the features are nearly collinear, else None.

    On the components every new row has a prediction, which it would not with aliased coefficients.
    """
    X, shares = X[weights > 0], weights[weights > 0] / weights.sum()
    centre, magnitude = shares @ X, np.abs(X).max(axis=0)
    centred = np.sqrt(shares)[:, None] * (X - centre)
    spread = np.linalg.norm(centred, axis=0)
    scale = np.where(spread > 1e-12 * magnitude, spread, np.inf)
    factor = np.linalg.qr(centred / scale, "r")
    _, singular_values, axes = np.linalg.svd(factor, full_matrices=False)
    # The change along each axis if every feature changes by its magnitude, which scales rounding.
    sensitivity = np.maximum(np.linalg.norm(axes * (magnitude / scale), axis=1), 1)
    if len(singular_values) == X.shape[1] and np.all(singular_values > 1e-6 * sensitivity):
        return None
    return centre, axes[singular_values > 1e-13 * sensitivity].T / scale[:, None]
