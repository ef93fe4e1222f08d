"""Gives the batch of any model the shapes of several responses, complex values or images."""

from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.binding.batches import GroupedDatasets
from jaxreg.data.observations import OBSERVED_COLUMN, ResponseLayout
from jaxreg.data.table import Table
from jaxreg.report.types import DataFrame, Series
from jaxreg.results.capabilities import UnavailableError
from jaxreg.results.fits import Fits
from jaxreg.results.responses.observed_rows import (
    RowArrangement,
    compute_response_r2,
    flatten_new_rows,
    label_components,
    repeat_weights,
)
from jaxreg.results.responses.unavailable import ONE_MEAN_REASON, check_cov_type, reject_member


class ShapedFits(Fits):
    """Precedes a model's batch class among the bases, and converts its flat inputs and outputs."""

    _flat_type: type[Fits]

    @property
    def _flat(self) -> Fits:
        """The same batch with a flat row for each observation."""
        flat = object.__new__(self._flat_type)
        vars(flat).update(vars(self))
        return flat

    @cached_property
    def _first_table(self) -> Table:
        return self._batch.datasets.get_table(0)

    @property
    def _layout(self) -> ResponseLayout:
        assert self._first_table.layout
        return self._first_table.layout

    @property
    def fitted(self) -> Any:
        """The fitted means. Stacked data keep their shape, with a last axis for any responses."""
        return self._arrange_fitted_rows(self._flat.fitted)

    def residuals(self, kind: str = "response") -> Any:
        """Return the residuals in the shape of `fitted`, with NaN where a response is missing."""
        values = self._flat.residuals(kind)
        if OBSERVED_COLUMN in self._first_table.columns:
            mask = self._collect_rows(lambda each: np.where(each.counts > 0, 0, np.nan))
            values = values + np.asarray(self._label_rows(mask))
        return self._arrange_fitted_rows(values)

    def predict(self, data: Any = None, *, retransform: str | None = None, **columns: Any) -> Any:
        """Return each data set's means of new rows, in the form of `fitted`."""
        import pandas as pd

        if data is None and not columns:
            return self._arrange_fitted_rows(self._flat.predict(retransform=retransform))
        rows, flat_columns = flatten_new_rows(self._first_table, self._batch.spec, data, columns)
        values = self._flat.predict(flat_columns, retransform=retransform)
        if isinstance(values, np.ndarray):
            return rows.layout.restore(values)
        if not rows.layout.is_multiple:
            return pd.DataFrame(rows.layout.restore(values.to_numpy()), values.index, rows.index)
        return self._arrange_table(pd.DataFrame({"fit": values.stack()}), rows)["fit"]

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
        """Return the columns of `Fit.predict_interval`, by data set and row."""
        rows = flat_columns = None
        if data is not None or columns:
            rows, flat_columns = flatten_new_rows(
                self._first_table, self._batch.spec, data, columns
            )
            weights = repeat_weights(weights, flat_columns, self._layout)
        options: dict[str, Any] = {"weights": weights, "retransform": retransform}
        table = self._flat.predict_interval(flat_columns, kind, level, **options)
        return self._arrange_table(table, rows)

    def _arrange_fitted_rows(self, values: Any) -> Any:
        if not isinstance(self._batch.datasets, GroupedDatasets):
            return self._layout.restore(values)
        result = self._arrange_table(values.to_frame("fit"), None)["fit"]
        return result if self._layout.is_multiple else result.rename(None)

    def _arrange_table(self, table: DataFrame, new_rows: RowArrangement | None) -> DataFrame:
        """`table` has the flat rows of each data set in turn: the fitted ones, or `new_rows`."""
        sizes = self._batch.datasets.count_complete_rows()
        sizes = np.full(len(self), len(table) // len(self)) if new_rows else sizes
        components = label_components(sizes, self._layout.component_count)
        index = table.index[components == 0]
        if new_rows and new_rows.index is not None:
            index = self._labels._create_product_index(new_rows.index, "row")
        rows = RowArrangement(replace(self._layout, shape=()), index)
        return rows.arrange_columns(table.iloc[np.argsort(components, kind="stable")])

    def __reduce__(self) -> tuple:
        """The class is created on demand, so it cannot be pickled by name."""
        arguments = self._flat_type, self._layout.has_components
        return _allocate_fits, arguments, self.__getstate__()


class ComponentFits(ShapedFits):
    """The batch for several responses or a complex one."""

    null_deviance = property(reject_member("null_deviance"))
    adj_r2 = property(reject_member("adj_r2"))
    original_r2 = property(reject_member("original_r2"))
    predict_inverse = reject_member("predict_inverse")
    estimate_effective_dose = reject_member("estimate_effective_dose")
    _test_constant = reject_member("pvalue_constant")

    @property
    def r2(self) -> Series | DataFrame:
        """The squared correlation of the response with its fit; for several, a column for each."""
        arrays = self._collect_rows(lambda d: np.stack([d.y, d.fitted, d.total_weights], -1), 3)
        sizes = self._batch.datasets.count_complete_rows()
        values = compute_response_r2(self._layout, arrays.T, sizes)
        if self._layout.is_multiple:
            return self._labels.label_vectors(values, self._layout.names)
        return self._label_scalars(values[:, 0], "r2")

    @property
    def residual_sd(self) -> Series | DataFrame:
        """The residual standard deviation; for several responses, a column for each."""
        values, names = self._flat.residual_sd, self._layout.names
        if values.ndim > 1 or not self._layout.is_multiple:
            return values
        return self._labels.label_vectors(np.column_stack([values] * len(names)), names)

    def test(self, hypothesis: Any = None, method: str = "wald") -> DataFrame:
        """Test several restrictions jointly, as `Fits.test` does. `hypothesis` is required."""
        if hypothesis is None:
            raise UnavailableError("A test against a constant mean", ONE_MEAN_REASON)
        return self._flat.test(hypothesis, method)

    def with_cov(self, cov: str, cluster: None = None, *, lags: int | None = None) -> Any:
        check_cov_type(cov)
        return super().with_cov(cov, cluster, lags=lags)


@cache
def create_shaped_batch_type(flat_type: type[Fits], has_components: bool) -> type[Fits]:
    """Return the subclass of a model's batch class for data with a `ResponseLayout`."""
    bases = (ComponentFits if has_components else ShapedFits, flat_type)
    return type(flat_type.__name__, bases, {"_flat_type": flat_type, "__doc__": flat_type.__doc__})


def _allocate_fits(flat_type: Any, has_components: bool) -> Fits:
    return object.__new__(create_shaped_batch_type(flat_type, has_components))
