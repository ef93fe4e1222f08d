"""The result of a local smoother, and its plots."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, cast

import numpy as np

from jaxreg.binding.pandas_labels import create_frame, create_named_series
from jaxreg.errors import InputError, check_choice
from jaxreg.inference.wald import check_level, compute_critical_value
from jaxreg.models.local.bands import compute_bands
from jaxreg.models.local.row_fits import SAMPLE_SIZE
from jaxreg.models.local.surface import Surface
from jaxreg.report import plots
from jaxreg.report.hypothesis import HypothesisTest
from jaxreg.report.summary import (
    Summary,
    format_df,
    format_estimates,
    format_number,
    render_summary,
)
from jaxreg.report.types import Axes, DataFrame, Series
from jaxreg.results.analysis.influence import compute_press
from jaxreg.results.capabilities import ALL_CAPABILITIES, Capability
from jaxreg.results.fit import Fit
from jaxreg.results.plotting.plots import Plots
from jaxreg.results.predictions.intervals import resolve_new_weights
from jaxreg.results.predictions.new_rows import NewRows
from jaxreg.results.resampling.replicates import Replicates
from jaxreg.results.summary import format_heading, format_inference

_NO_LIKELIHOOD = "a smoother maximizes no likelihood. Compare fits by press"
_UNSUPPORTED = Capability.LIKELIHOOD | Capability.ITERATIONS | Capability.COEFFICIENTS


class LocalFit(Fit):
    """A `Fit` of `Loess` or `Kernel`, whose `params` are the fitted values at the points `at`.

    Intervals are for the expected fit, which differs from the true mean by the smoothing bias.
    """

    uncertainty_type = Surface
    _capabilities = ALL_CAPABILITIES & ~_UNSUPPORTED
    _missing_reasons: ClassVar = {
        Capability.LIKELIHOOD: _NO_LIKELIHOOD,
        Capability.ITERATIONS: "a smoother is computed without iterations",
        Capability.COEFFICIENTS: "it needs coefficients, and a smoother has none. Use GAM",
    }

    @property
    def at(self) -> DataFrame:
        """The points of `params`, with a column for each variable of the formula."""
        points = self._solution.spec.mean.constants.at
        return create_frame(np.column_stack(list(points.values())), self._names, tuple(points))

    @property
    def bandwidth(self) -> Series:
        """The bandwidth of each predictor, in a `Kernel` fit."""
        if (values := self._solution.solve_result.auxiliary) is None:
            raise AttributeError("Only a Kernel fit has a bandwidth. Loess has model.span.")
        return create_named_series(values, self._surface.builder.form.predictors)

    @property
    def trace_hat(self) -> float:
        """The trace of the hat matrix L, which is the effective number of parameters."""
        return float(self._surface.detail.row_fit.trace)

    @property
    def df_resid(self) -> float:
        """The trace of (I − L)(I − L)ᵀ, which is R's ``one.delta``."""
        return float(self._solution.solve_result.df)

    @property
    def fitted(self) -> np.ndarray:
        """The fitted value of each row that was used."""
        surface = self._surface
        return surface.unsort(surface.row_fit.fitted) + surface.detail.data.y_offset

    @property
    def leverage(self) -> np.ndarray:
        """The diagonal of the hat matrix; with frequencies, for one observation of each row."""
        leverage = self._surface.unsort(self._surface.row_fit.leverage)
        return np.where(self._solution.observed.counts > 0, leverage, 0)

    @property
    def robustness(self) -> np.ndarray:
        """The factor on each row's weight under `robust`: from 1 down to 0 for an outlier."""
        return self._surface.unsort(self._surface.detail.row_fit.robustness)

    @property
    def press(self) -> float:
        """The weighted sum of squared errors with each row left out of its own local fit."""
        return compute_press(self.residuals(), self._solution.response[1], self.leverage)

    @property
    def null_deviance(self) -> float:
        """The deviance of a constant mean."""
        y, weights = self._solution.response
        return float(weights @ (y - np.average(y, weights=weights)) ** 2)

    @property
    def adj_r2(self) -> float:
        """`r2`, adjusted for `df_resid`."""
        return 1 - (1 - self.r2) * (self.nobs - 1) / self.df_resid if self.df_resid else math.nan

    @property
    def plot(self) -> "LocalPlots":
        """The plots `curve`, `diagnostics`, `residuals`, `qq` and `scale_location`."""
        return LocalPlots(self)

    def residuals(self, kind: str = "response") -> np.ndarray:
        """Return the residual of each row that was used.

        Parameters
        ----------
        kind : {"response", "pearson", "deviance", "standardized"}
            Pearson and deviance residuals are multiplied by the root of the weight. Standardized
            ones are also divided by `residual_sd` and √(1 − leverage).
        """
        check_choice("kind", kind, ("response", "pearson", "deviance", "standardized"))
        y, weights, counts = self._solution.observed
        residuals = (y - self.fitted) * (1 if kind == "response" else np.sqrt(weights))
        if kind != "standardized":
            return residuals
        is_defined = ((leverage := self.leverage) < 1 - 1e-10) & (counts > 0)
        with np.errstate(all="ignore"):
            return residuals / np.sqrt(self.dispersion * np.where(is_defined, 1 - leverage, np.nan))

    def test(self, hypothesis: Any = None, method: str = "wald") -> HypothesisTest:
        """Return the Wald test of a `hypothesis` on `params`, stated as for `Fit.test`.

        Examples
        --------
        >>> fit.test(lambda p: p["age=60"] - p["age=40"])
        """
        if hypothesis is None or method != "wald":
            raise InputError("A smoother has only Wald tests of its params. State a hypothesis.")
        return super().test(hypothesis)

    def summary(self) -> Summary:
        """Return a printout, which has `to_markdown()`, `to_latex()` and `to_frame()`."""
        table = self.t_test()[["estimate", "stderr", "lower", "upper"]]
        titles = ("Fit", "Std. error", "Lower 95%", "Upper 95%")
        columns = {
            title: format_estimates(table[name], table["stderr"], 5 if name == "estimate" else 4)
            for title, name in zip(titles, table, strict=True)
        }
        inference = format_inference(self).replace("Wald tests and intervals", "intervals")
        notes = [*self._format_measures(), inference]
        notes.append("Intervals do not allow for the bias of smoothing")
        heading = format_heading(self, self._solution)
        return render_summary(heading, self._names, columns, notes, table)

    @property
    def _surface(self) -> Surface:
        return cast(Surface, self._uncertainty)

    def _format_measures(self) -> list[str]:
        if self._surface.builder.config.has_span:
            width = f"span {self.model.span:g}"
        else:
            values = (f"{format_number(v, 4)} in {name}" for name, v in self.bandwidth.items())
            width = f"Gaussian kernel; bandwidth {', '.join(values)}"
            width += ", by cross-validation" * (self.model.bandwidth is None)
        lines = [
            f"Local {('averages', 'lines', 'quadratics')[self.model.degree]}; {width}",
            f"Residual SD {format_number(self.residual_sd)} on {format_df(self.df_resid)} df; "
            f"trace of the hat matrix {self.trace_hat:.2f}; R-squared {self.r2:.4f}",
        ]
        if self._surface.detail.row_fit.is_sampled:
            lines.append(f"These three are estimated from the fit at {SAMPLE_SIZE:,} of the rows")
        if self.model.robust:
            outlier_count = self._solution.observed.counts @ (self.robustness == 0)
            lines.append(f"Outliers that were given no weight: {outlier_count:,.0f}")
        return lines

    def _map_points(self, rows: NewRows | None, function: Callable, size: int) -> np.ndarray:
        """Return `size` values for each row from `function(points)`; NaN for a non-finite point."""
        if rows and not len(rows.complete):
            return np.full((size, rows.row_count), np.nan)
        columns = rows.columns if rows else self._solution.table.columns
        points = self._surface.builder.form.build_points(columns, self._solution.state, np)
        is_finite = np.isfinite(points).all(axis=0)
        values = np.full((size, len(is_finite)), np.nan)
        if is_finite.any():
            values[:, is_finite] = function(points[:, is_finite])
        return rows.expand(values) if rows else values

    def _predict_means(self, rows: NewRows | None) -> np.ndarray:
        evaluate = partial(self._surface.evaluate, with_variance=False)
        return self._map_points(rows, evaluate, 3)[0] if rows else self.fitted

    def _predict_limits(
        self, rows: NewRows | None, kind: str, level: float, weights: Any
    ) -> np.ndarray:
        fitted, _, variance = self._map_points(rows, self._surface.evaluate, 3)
        if kind == "prediction":
            weights = np.asarray(resolve_new_weights(self._solution, rows, weights))
            with np.errstate(divide="ignore"):
                variance[rows.complete if rows else slice(None)] += self.dispersion / weights
        margin = compute_critical_value(level, self._surface.df) * np.sqrt(variance)
        return np.stack([fitted, fitted - margin, fitted + margin])

    def _compute_bands(
        self, replicates: Replicates, data: Any, columns: dict[str, Any], level: float, method: str
    ) -> DataFrame:
        rows, level = self._read_new_rows(data, columns), check_level(level)
        compute = partial(compute_bands, self._surface, replicates, level, method)
        values = self._map_points(rows, compute, 4)
        index = rows.index if rows else self._solution.rows.labels
        table = create_frame(values[:3].T, index, ("fit", "lower", "upper"))
        return table.assign(fragile=values[3] == 1)

    def _create_profiler(self) -> Any:
        raise InputError(f"There is no profile, because {_NO_LIKELIHOOD}.")

    def _check_comparable(self, other: Fit) -> None:
        raise InputError(f"There are no criteria to compare, because {_NO_LIKELIHOOD}.")


class LocalPlots(Plots):
    _fit: LocalFit

    def diagnostics(self, ax: Axes | None = None, **style: Any) -> np.ndarray:
        """Draw `residuals`, `qq` and `scale_location` on the three axes `ax`, and return them."""
        axes = plots.create_panels(3, ax)
        for draw, panel in zip((self.residuals, self.qq, self.scale_location), axes, strict=True):
            draw(ax=panel, **style)
        return axes

    def _get_influence(self, name: str) -> np.ndarray:
        return self._fit.residuals(name)

    def _compute_curve(
        self, fixed: dict, count: int, level: float, kind: str = "confidence"
    ) -> np.ndarray:
        columns = {**self._predictors.columns, **fixed}
        columns = {name: np.broadcast_to(np.ravel(v), count) for name, v in columns.items()}
        rows, (_, weights, counts) = self._fit._read_new_rows(columns, {}), self._solution.observed
        return self._fit._predict_limits(rows, kind, level, np.median(weights[counts > 0]))
