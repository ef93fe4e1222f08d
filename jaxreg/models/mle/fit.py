"""The result of maximizing a log-density, and its plots."""

from typing import Any, ClassVar, cast

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.errors import InputError
from jaxreg.models.mle.builder import DensityForm
from jaxreg.models.mle.fits import MLEFits
from jaxreg.report.hypothesis import HypothesisTest
from jaxreg.report.types import Axes, DataFrame
from jaxreg.results.analysis.anova import tabulate_anova
from jaxreg.results.capabilities import ALL_CAPABILITIES, Capability
from jaxreg.results.fit import Fit
from jaxreg.results.plotting.plots import Plots
from jaxreg.results.predictions.new_rows import NewRows
from jaxreg.results.resampling.bootstrap import Bootstrap

_UNSUPPORTED = Capability.VARIANCE | Capability.NULL_MODEL | Capability.LINK
_NO_VARIANCE = "a log-density defines no variance, deviance or leverage for a row"
_NO_QUANTILES = "A prediction interval needs quantiles, which MLE lacks. Use kind='confidence'."


class MLEFit(Fit):
    """A `Fit` of a log-density. `deviance` is −2·`loglik`."""

    batch_type = MLEFits
    _capabilities = ALL_CAPABILITIES & ~_UNSUPPORTED
    _missing_reasons: ClassVar = {
        Capability.VARIANCE: _NO_VARIANCE,
        Capability.NULL_MODEL: "a log-density defines no null model. Fit one and use jr.compare",
        Capability.LINK: "a log-density has no link. Use delta()",
    }

    @property
    def fitted(self) -> np.ndarray:
        """The model's `mean` for each row that was used."""
        self._require_mean("A fitted value")
        return super().fitted

    def residuals(self, kind: str = "response") -> np.ndarray:
        """Return the response, or its first column, minus the model's `mean`."""
        if kind != "response":
            raise InputError(f"The only kind of residual is 'response', because {_NO_VARIANCE}.")
        self._require_mean("A residual")
        return super().residuals(kind)

    def test(self, hypothesis: Any = None, method: str = "wald") -> HypothesisTest:
        """As `Fit.test`, with a required `hypothesis` and the `method` ``"wald"`` or ``"lr"``."""
        if hypothesis is None:
            raise InputError("A log-density has no null model. State values, such as {'b': 0}.")
        return super().test(hypothesis, method)

    def anova(self, kind: str = "sequential") -> DataFrame:
        """As `Fit.anova`, by likelihood ratios for the terms of `formulas`."""
        if self._form.designs is None or kind == "total":
            return super().anova(kind)
        return tabulate_anova(self._uncertainty, kind)

    def slopes(self, *args: Any, **kwargs: Any) -> DataFrame:
        """As `Fit.slopes`, of the model's `mean`."""
        self._require_mean("A slope", new_rows=True, predictor=True)
        return super().slopes(*args, **kwargs)

    def bootstrap(
        self, reps: int, scheme: str | None = None, *args: Any, **kwargs: Any
    ) -> Bootstrap:
        """As `Fit.bootstrap`. Of the schemes that draw responses, only ``"parametric"`` applies."""
        if scheme == "parametric" and self._form.sampler is None:
            raise InputError("A parametric bootstrap needs MLE(..., sample=), to draw responses.")
        return super().bootstrap(reps, scheme, *args, **kwargs)

    @property
    def plot(self) -> Plots:
        """The plot `profile` and, if the model has a `mean`, `curve`, `residuals` and `slopes`."""
        return DensityPlots(self)

    @property
    def _form(self) -> DensityForm:
        return cast(DensityForm, self._solution.spec.builder.form)

    def _require_mean(self, feature: str, new_rows: bool = False, predictor: bool = False) -> None:
        if not self._form.has_mean:
            raise InputError(f"{feature} needs a mean, which a log-density lacks. Give MLE mean=.")
        if new_rows and not self._form.rowwise:
            raise InputError(f"{feature} needs new rows, but this log-density couples its rows.")
        if predictor and not self._form.has_predictor:
            raise InputError(f"{feature} needs a predictor, and this log-density has none.")

    def _read_new_rows(self, data: Any, columns: dict[str, Any]) -> NewRows | None:
        if data is not None or columns:
            self._require_mean("A prediction", new_rows=True)
        return super()._read_new_rows(data, columns)

    def _compute_bands(self, *args: Any) -> DataFrame:
        self._require_mean("A band", new_rows=True)
        return super()._compute_bands(*args)

    def _predict_limits(self, rows: NewRows | None, kind: str, level: float, weights: Any) -> Array:
        self._require_mean("An interval for the mean")
        if kind == "prediction":
            raise InputError(_NO_QUANTILES)
        return super()._predict_limits(rows or NewRows.fitted(self._solution), kind, level, weights)

    def _format_measures(self) -> list[str]:
        count, criteria = self._parameter_count, f"AIC {self.aic:.3f}; BIC {self.bic:.3f}"
        return [f"Log-likelihood {self.loglik:.3f} with {count:,} parameters; {criteria}"]

    def _contains_submodel(self, other: Fit) -> bool:
        """Like two mean functions, two densities are assumed to be nested."""
        return isinstance(other, MLEFit)

    def _check_comparable(self, other: Fit) -> None:
        first, second = (fit._solution.observed.weights for fit in (self, other))
        if isinstance(other, MLEFit) and not np.array_equal(first, second):
            raise InputError("The fits cannot be compared: they have different weights.")


class DensityPlots(Plots):
    _fit: MLEFit

    def __call__(self, ax: Axes | None = None, **options: Any) -> Axes:
        """Draw `curve` or, without a mean or a predictor, `profile`."""
        if not (self._fit._form.has_mean and self._fit._form.has_predictor):
            return self.profile(ax=ax, **options)
        return (
            self.curve(ax=ax, **options)
            if self._vector_predictors
            else self.residuals(ax=ax, **options)
        )

    def curve(self, *args: Any, prediction: bool = False, **options: Any) -> Axes:
        self._fit._require_mean("plot.curve", new_rows=True, predictor=True)
        if prediction:
            raise InputError(_NO_QUANTILES)
        return super().curve(*args, **options)

    def residuals(self, against: str = "fitted", kind: str | None = None, **options: Any) -> Axes:
        return super().residuals(against, kind or "response", **options)
