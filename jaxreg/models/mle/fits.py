"""The result of maximizing a log-density on many data sets."""

from typing import Any

from jaxreg.report.types import DataFrame, Series
from jaxreg.results.fits import Fits


class MLEFits(Fits):
    """The `Fits` of an `MLE`. Its `Fit` decides what a log-density supports."""

    @property
    def fitted(self) -> Any:
        """The model's `mean`, as `Fits.fitted`."""
        self._require_mean("A fitted value")
        return super().fitted

    @property
    def original_r2(self) -> Series:
        """The squared correlation of the response with the model's `mean`."""
        self._require_mean("A fitted value")
        return super().original_r2

    def residuals(self, kind: str = "response") -> Any:
        """Return the response, or its first column, minus the model's `mean`."""
        self._create_representative().residuals(kind)  # raises if it is unavailable
        return super().residuals(kind)

    def test(self, hypothesis: Any = None, method: str = "wald") -> DataFrame:
        """As `Fits.test`, with a required `hypothesis`."""
        if hypothesis is None:
            self._create_representative().test()  # raises
        return super().test(hypothesis, method)

    def _check_interval(self, kind: str | None) -> None:
        self._require_mean("An interval for the mean" if kind else "A fitted value")
        if kind == "prediction":
            self._create_representative().predict_interval(kind=kind)  # raises

    def _require_mean(self, feature: str) -> None:
        if not self._batch.spec.builder.form.has_mean:  # type: ignore[union-attr]
            self._create_representative()._require_mean(feature)  # type: ignore[attr-defined]
