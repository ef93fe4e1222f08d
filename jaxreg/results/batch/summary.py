"""The printouts of a batch, with a row for each data set, and their notes."""

import numbers
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from jaxreg.binding.batch_solution import BatchSolution
from jaxreg.binding.batches import Batch
from jaxreg.binding.status_messages import format_status_counts
from jaxreg.errors import InputError
from jaxreg.report.summary import Summary, format_count, format_number, format_pvalue
from jaxreg.report.tables import format_with_errors, summarize_frame
from jaxreg.results.capabilities import UnavailableError
from jaxreg.results.summary import describe_equal_optimum
from jaxreg.solvers.interfaces import Status

_MAX_PRINTED_PARAMS = 8
# Each column of the frame, with its title and its format in the printout.
_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "r2": ("R2", "{:.3f}".format),
    "residual_sd": ("SD", lambda value: format_number(value, 3)),
    "pvalue_constant": ("p", format_pvalue),
}
_LEGENDS = {"SD": "SD: residual standard deviation", "p": "p: test against a constant mean"}


def summarize_fits(fits: Any, max_rows: int | None) -> Summary:
    import pandas as pd

    if not (max_rows is None or (isinstance(max_rows, numbers.Integral) and max_rows > 0)):
        raise InputError(f"max_rows must be a positive integer or None, not {max_rows!r}.")
    measures, notes = _compute_measures(fits)
    head = slice(max_rows), slice(_MAX_PRINTED_PARAMS)
    printed = format_with_errors(fits.params.iloc[head], fits.stderr.iloc[head].to_numpy(), (3, 2))
    columns = {"status": fits.status.iloc[head[0]]}
    for name, values in measures.items():
        measure, bracket, response = name.partition("[")
        (title, format_value), shown = _MEASURES[measure], values[head[0]].tolist()
        if not np.isnan(values).all():
            cells = ["" if np.isnan(value) else format_value(value) for value in shown]
            columns[title + bracket + response] = cells
    for title, cells in columns.items():
        printed.insert(printed.shape[1], title, cells, allow_duplicates=True)
    legends = ["Standard errors in parentheses", *filter(None, map(_LEGENDS.get, columns))]
    if (count := fits.params.shape[1]) > _MAX_PRINTED_PARAMS:
        notes.insert(0, f"The first {_MAX_PRINTED_PARAMS} of {count:,} parameters")
    heading = [f"{fits.model.title}: {fits.model.mean.text}", _format_counts(fits)]
    notes = [*notes, "; ".join(legends), *fits._list_notes()]
    if fits.cov_type != "model":
        notes.append(f"Robust ({fits.cov_type}) standard errors")
    if printed.index.names == [None]:
        printed = printed.rename_axis("data set")
    summary = summarize_frame(printed, heading, notes, max_rows, len(fits))
    table = pd.DataFrame(measures, fits.params.index)
    summary.table = pd.concat([fits.params, fits.status, table], axis=1)
    return summary


def summarize_estimates(fits: Any, max_rows: int | None) -> Summary:
    """Return a printout that needs no further pass over the data."""
    head = slice(max_rows)
    table = format_with_errors(fits.params.iloc[head], fits.stderr.iloc[head].to_numpy())
    table.insert(table.shape[1], "status", fits.status.iloc[head], allow_duplicates=True)
    counts = format_status_counts(fits._estimates.status)
    notes = ["Standard errors in parentheses", f"Fits: {counts}", *fits._list_notes()]
    heading = [f"{fits.model.title}: {fits.model.mean.text}"]
    return summarize_frame(table, heading, notes, max_rows, len(fits))


def describe_unlabelled_rows(batch: Batch[Any]) -> str:
    if not (count := batch.datasets.unlabelled_count):
        return ""
    columns = " or ".join(map(repr, batch.labels.names))
    return f"Dropped {format_count(count, 'row')} without a label in {columns}"


@np.errstate(all="ignore")
def describe_common_branch(solution: BatchSolution) -> str:
    """Name any equal optimum of the best-determined data set. Finding it takes a search."""
    estimates = solution.estimates
    converged = np.flatnonzero(estimates.status == Status.CONVERGED)
    if not (len(converged) and solution.may_have_equivalents):
        return ""
    errors = np.abs(estimates.stderr[converged] / estimates.params[converged])
    index = converged[np.nan_to_num(errors, nan=np.inf).max(axis=1).argmin()]
    with suppress(InputError):  # the data have changed since the fit
        for note in describe_equal_optimum(solution.solve_dataset(index)):
            return f"All fits keep to one branch. Data set {solution.batch.labels[index]}: {note}"
    return ""


def _compute_measures(fits: Any) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the measures, with NaN for those that the model lacks, and any note on those."""
    fits._batch.datasets.snapshot.verify()  # so that the errors below are only about the model
    measures, notes = {}, []
    for name in _MEASURES:
        try:
            values = fits._test_constant() if name == "pvalue_constant" else getattr(fits, name)
        except InputError as error:
            notes += [] if isinstance(error, UnavailableError) else [f"No {name}. {error}"]
            values = np.full(len(fits), np.nan)
        if values.ndim == 1:
            measures[name] = np.asarray(values)
        else:  # a column for each response
            measures |= {f"{name}[{key}]": column.to_numpy() for key, column in values.items()}
    return measures, notes


def _format_counts(fits: Any) -> str:
    nobs, statuses = fits._estimates.nobs, format_status_counts(fits._estimates.status)
    sizes = " to ".join(f"{size:,}" for size in dict.fromkeys((nobs.min(), nobs.max())))
    noun = "observation" + "s" * int(nobs.max() != 1)
    return f"{format_count(len(fits), 'data set')} of {sizes} {noun}: {statuses}"
