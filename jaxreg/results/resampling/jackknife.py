"""The jackknife of a fit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.binding import pandas_labels
from jaxreg.binding.pandas_labels import create_frame, create_named_series, create_series
from jaxreg.binding.spec import ModelSpec
from jaxreg.binding.status_messages import format_status_counts
from jaxreg.data.auxiliary_columns import read_auxiliary_column
from jaxreg.errors import InputError
from jaxreg.report import summary
from jaxreg.report.summary import Printable, Summary, format_estimates, format_numbers
from jaxreg.report.types import Series
from jaxreg.resampling.components import find_row_codes
from jaxreg.resampling.preparation import get_row_counts
from jaxreg.results.quantities import resolve_quantity
from jaxreg.results.resampling.replicates import Replicates, ResamplingRun
from jaxreg.runtime.pickling import Picklable


class Jackknife(Printable, Picklable):
    """The refits that each leave out one row or one cluster, from `Fit.jackknife`.

    Attributes
    ----------
    estimate : Series
        The values of the original fit.
    params : DataFrame
        One row for each unit that was left out.
    status : Series
    stderr, bias : Series
        NaN for a parameter that is not finite in some refit.
    """

    def __init__(self, spec: ModelSpec, replicates: Replicates, units: Series, function: Any):
        self._spec, self._replicates, self._units = spec, replicates, units
        (quantity, names), counts = (
            resolve_quantity(spec, function, replicates.estimate[0]),
            units.to_numpy(),
        )
        inputs, total = replicates.prepare_interval("percentile", quantity), counts.sum()
        self.estimate = create_named_series(inputs.estimate[0], names)
        values = replicates.evaluate(quantity).replicates[0].T
        self.params = create_frame(values.copy(), units.index, names)
        status = pandas_labels.decode_statuses(replicates.status[0])
        self.status = create_series(status, units.index, "status")
        values = np.where(np.isfinite(inputs.replicates[0].T), inputs.replicates[0].T, np.nan)
        mean = counts @ values / total
        self.bias = (total - 1) * (create_named_series(mean, names) - self.estimate)
        variance = (1 - 1 / total) * counts @ (values - mean) ** 2
        self.stderr = create_named_series(np.sqrt(variance), names)

    def apply(self, function: Callable[..., Any]) -> "Jackknife":
        """Return the jackknife of a function of the parameters, written as for `Fit.delta`."""
        return Jackknife(self._spec, self._replicates, self._units, function)

    def summary(self) -> Summary:
        """Return a printout of the bias and the standard errors."""
        columns = {
            "Estimate": format_estimates(self.estimate, self.stderr, 5),
            "Bias": format_numbers(self.bias, 3),
            "Std. error": format_numbers(self.stderr, 4),
        }
        heading = f"Jackknife: each {self.params.index.name} left out in turn"
        notes = [f"Refits: {format_status_counts(self._replicates.status)}"]
        table = self.estimate.to_frame("estimate").assign(bias=self.bias, stderr=self.stderr)
        return summary.render_summary([heading], list(table.index), columns, notes, table)

    def __repr__(self) -> str:
        return f"<Jackknife: {format_status_counts(self._replicates.status)}>"


def count_units(run: ResamplingRun) -> Series:
    """Return the frequency of each row or cluster to leave out, indexed by its label."""
    import pandas as pd

    counts, clusters = get_row_counts(run.source.problem), run.clusters
    rows = np.flatnonzero(counts)
    if clusters is None and run.source.problem.traits.has_dependent_rows:
        raise InputError(
            "Crossed groups, or a single series, have no independent units to leave out."
        )
    if clusters is None and (codes := find_row_codes(run.source.problem.dataset)) is not None:
        return pd.Series(1.0, pd.Index(np.unique(codes[rows]), name="row"))
    if clusters is None:
        return pd.Series(counts[rows], pd.Index(rows, name="row"))
    [name], table = run.uncertainty.clusters or {}, run.uncertainty.solution.table
    is_derived = name == "labels" or (":" in name and name not in table.columns)
    labels = clusters if is_derived else read_auxiliary_column(table, name)
    first_rows = rows[np.unique(clusters[rows], return_index=True)[1]]
    return pd.Series(1.0, pd.Index(labels.ravel()[first_rows], name=name))
