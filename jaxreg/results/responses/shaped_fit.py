"""Gives the result of any model the shapes of several responses, complex values or an image."""

from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.binding.pandas_labels import create_named_series
from jaxreg.data.observations import OBSERVED_COLUMN, ResponseLayout
from jaxreg.report.markup import Section
from jaxreg.report.summary import format_number
from jaxreg.report.types import DataFrame
from jaxreg.results import summary as text
from jaxreg.results.capabilities import UnavailableError
from jaxreg.results.fit import Fit
from jaxreg.results.resampling.replicates import Replicates
from jaxreg.results.responses.observed_rows import (
    RowArrangement,
    compute_response_r2,
    flatten_new_rows,
    repeat_weights,
)
from jaxreg.results.responses.plots import ComponentPlots, ImagePlots
from jaxreg.results.responses.unavailable import ONE_MEAN_REASON, check_cov_type, reject_member


class ShapedFit(Fit):
    """Precedes a model's result class among the bases, and converts its flat inputs and outputs."""

    _flat_type: type[Fit]

    @cached_property
    def _flat(self) -> Fit:
        """The same fit with a flat row for each observation."""
        return self._flat_type(self.model, self._uncertainty)

    @property
    def _layout(self) -> ResponseLayout:
        return self._fitted_rows.layout

    @cached_property
    def _fitted_rows(self) -> RowArrangement:
        return RowArrangement.from_fitted_rows(self._solution.rows)

    @property
    def fitted(self) -> Any:
        """The fitted means in the response's shape; for several responses, with a column each."""
        return self._fitted_rows.arrange(self._flat.fitted)

    def residuals(self, kind: str = "response") -> Any:
        """Return the residuals in the shape of `fitted`, with NaN where a response is missing."""
        observed = self._solution.rows.table.columns.get(OBSERVED_COLUMN, 1)
        return self._fitted_rows.arrange(np.where(observed, self._flat.residuals(kind), np.nan))

    def predict(self, data: Any = None, *, retransform: str | None = None, **columns: Any) -> Any:
        """Return the means of new rows, in the form of `fitted`. An image's grids broadcast."""
        rows, flat_columns = self._flatten_rows(data, columns)
        return rows.arrange(self._flat.predict(flat_columns, retransform=retransform))

    def predict_interval(
        self,
        data: Any = None,
        kind: str = "confidence",
        level: float = 0.95,
        *,
        weights: ArrayLike | None = None,
        retransform: str | None = None,
        **columns: Any,
    ) -> DataFrame:
        """Return ``fit``, ``lower`` and ``upper``, each with a column by any listed response.

        The limits of a complex response are those of its real and imaginary parts. An image has a
        row for each pixel, in the order of ``ravel``.
        """
        rows, flat_columns = self._flatten_rows(data, columns)
        weights = repeat_weights(weights, flat_columns or self._solution.table.columns, rows.layout)
        options: dict[str, Any] = {"weights": weights, "retransform": retransform}
        return rows.arrange_columns(
            self._flat.predict_interval(flat_columns, kind, level, **options)
        )

    @property
    def r2(self) -> Any:
        """As for any fit; for several responses, a Series by response."""
        return self._flat.r2

    @property
    def original_r2(self) -> float:
        return self._flat.original_r2

    @property
    def press(self) -> float:
        return self._flat.press

    def cross_validate(self, folds: Any = 10, seed: int | None = None) -> Any:
        """Predict each fold from a refit on the others. Random folds are sets of observations."""
        result = self._flat.cross_validate(folds, seed)
        return replace(result, predictions=self._fitted_rows.arrange(result.predictions))

    @property
    def plot(self) -> Any:
        """The plots. The default shows the data, the fit and the residuals of a 2-D image."""
        return ImagePlots(self._flat, self._fitted_rows)

    def _flatten_rows(self, data: Any, columns: dict[str, Any]) -> tuple[RowArrangement, Any]:
        """Return the arrangement of new rows and their flat columns, or None for the fit's."""
        if data is None and not columns:
            return self._fitted_rows, None
        return flatten_new_rows(self._solution.rows.table, self._solution.spec, data, columns)

    def _compute_bands(
        self, replicates: Replicates, data: Any, columns: dict[str, Any], level: float, method: str
    ) -> DataFrame:
        flat_columns = self._flatten_rows(data, columns)[1]
        return self._flat._compute_bands(replicates, flat_columns, {}, level, method)

    def _arrange_limits(self, table: DataFrame, data: Any, columns: dict[str, Any]) -> DataFrame:
        return self._flatten_rows(data, columns)[0].arrange_columns(table)

    def _format_model_facts(self) -> list[str]:
        facts = [f"response of shape {self._layout.shape}"] * bool(self._layout.shape)
        return [*facts, *self._flat._format_model_facts()]

    def __reduce__(self) -> tuple:
        """The class is created on demand, so it cannot be pickled by name."""
        arguments = self._flat_type, self._layout.has_components
        return _allocate_fit, arguments, self.__getstate__()


class ComponentFit(ShapedFit):
    """The result for several responses or a complex one."""

    # No single constant, slope, sequence or inverse describes several components.
    null_deviance = property(reject_member("null_deviance"))
    adj_r2 = property(reject_member("adj_r2"))
    original_r2 = property(reject_member("original_r2"))
    anova = reject_member("anova")
    slopes = reject_member("slopes")
    durbin_watson = reject_member("durbin_watson")
    predict_inverse = reject_member("predict_inverse")
    estimate_effective_dose = reject_member("estimate_effective_dose")

    @property
    def r2(self) -> Any:
        """The squared correlation of the response with its fit; for several, a Series."""
        y, weights = self._solution.response
        arrays = y, self._flat.fitted, weights
        values = compute_response_r2(self._layout, arrays, np.array([len(y)]))[0]
        is_multiple = self._layout.is_multiple
        return create_named_series(values, self._layout.names) if is_multiple else float(values[0])

    @property
    def residual_sd(self) -> Any:
        """The residual standard deviation; for several responses, a Series."""
        values, names = self._flat.residual_sd, self._layout.names
        if not self._layout.is_multiple:
            return values
        return create_named_series(np.broadcast_to(values, len(names)), names)

    def with_cov(self, cov: str, cluster: Any = None, *, lags: int | None = None) -> Any:
        check_cov_type(cov)
        return super().with_cov(cov, cluster, lags=lags)

    def test(self, hypothesis: Any = None, method: str = "wald") -> Any:
        """Test several restrictions jointly, as `Fit.test` does. `hypothesis` is required."""
        if hypothesis is None:
            raise UnavailableError("A test against a constant mean", ONE_MEAN_REASON)
        return self._flat.test(hypothesis, method)

    def lack_of_fit(self, bins: int | None = None, by: str | None = None) -> Any:
        """Run the pure-error test, in which each component has its own mean in each group."""
        if bins is not None or by is not None:
            raise UnavailableError("A lack-of-fit test with bins or by", ONE_MEAN_REASON)
        return self._flat.lack_of_fit()

    def influence(self, exact: bool = False, *, columns: Any = None) -> DataFrame:
        """Return the measures of `Fit.influence` for each observation, by response and row."""
        import pandas as pd

        table, names = self._flat.influence(exact, columns=columns), self._layout.component_names
        rows = table.index[: len(table) // len(names)].to_flat_index()
        return table.set_axis(pd.MultiIndex.from_product([names, rows], names=["response", "row"]))

    @property
    def plot(self) -> Any:
        """The plots. The default has a panel for each response, or each part of a complex one."""
        return ComponentPlots(self._flat, self._fitted_rows)

    def _format_model_facts(self) -> list[str]:
        layout, row_count = self._layout, self._solution.row_count // self._layout.component_count
        kind = f"{len(layout.names)} responses" if layout.is_multiple else "a complex response"
        return [f"{kind} in {row_count:,} rows", *super()._format_model_facts()]

    def _format_measures(self) -> list[str]:
        pooled_lines = text.format_measures(self._flat)
        own_lines = [line for line in self._flat._format_measures() if line not in pooled_lines]
        return [*own_lines, *self._format_component_measures()]

    def _format_component_measures(self) -> list[str]:
        if not self._layout.is_multiple:
            return text.format_measures(self)
        measure = (
            "Chi-squared" if self._solution.spec.fit_options.least_squares else "Twice the loss"
        )
        lines = [f"{measure} {format_number(self.deviance)} on {self.df_resid:,} df"]
        lines *= self._solution.spec.builder.weighting.known_sd is not None
        return lines if np.isnan(self.loglik) else [*lines, text.format_criteria(self)]

    def _create_extra_sections(self) -> list[Section]:
        sections, layout = self._flat._create_extra_sections(), self._layout
        if not layout.is_multiple:
            return sections
        counts = self._fitted_rows.expand(self._solution.observed.counts)
        counts = np.nansum(counts.reshape(layout.component_count, -1), axis=1)
        columns = {
            "Observations": [f"{n:,.0f}" for n in np.bincount(layout.response_indices, counts)]
        }
        if self._solution.spec.builder.weighting.known_sd is None:
            columns["Residual SD"] = list(map(format_number, self.residual_sd))
        columns["Squared correlation"] = [f"{value:.4f}" for value in self.r2]
        return [*sections, Section("Responses", list(layout.names), columns)]


@cache
def create_shaped_type(flat_type: type[Fit], has_components: bool) -> type[Fit]:
    """Return the subclass of a model's result class for data with a `ResponseLayout`."""
    bases = (ComponentFit if has_components else ShapedFit, flat_type)
    return type(flat_type.__name__, bases, {"_flat_type": flat_type, "__doc__": flat_type.__doc__})


def _allocate_fit(flat_type: Any, has_components: bool) -> Fit:
    return object.__new__(create_shaped_type(flat_type, has_components))
