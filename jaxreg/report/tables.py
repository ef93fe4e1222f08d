"""Printouts of DataFrames."""

import math
from collections.abc import Callable

import numpy as np

from jaxreg.data.column_lookup import get_library_name
from jaxreg.errors import InputError
from jaxreg.report import summary
from jaxreg.report.markup import Lines, Page, Section
from jaxreg.report.summary import Summary, format_estimate, format_number, render_page
from jaxreg.report.types import DataFrame, Series

# The precision of these columns follows their row's standard error or interval.
_ESTIMATE_COLUMNS = {"estimate", "fit", "ratio", "lower", "upper", "lower_worst", "upper_worst"}
_ESTIMATE_COLUMNS |= {"percent", "percent_lower", "percent_upper"}


def printout(table: DataFrame | Series, title: str | None = None) -> Summary:
    """Format any table of results as a printout.

    Parameters
    ----------
    table : pandas DataFrame or Series
        Numbers get four significant digits, or more to resolve a row's standard error or interval
        or a column's range. Missing values are left blank.
    title : str, optional

    Returns
    -------
    Summary
        Text, with `to_markdown()`, `to_latex()` and `to_html()`.

    Examples
    --------
    >>> printout(fit.anova(), "Analysis of variance").to_latex()
    """
    if get_library_name(table) != "pandas" or not hasattr(table, "iloc"):
        raise InputError(
            f"printout takes a pandas DataFrame or Series, not {type(table).__name__}. A fit has "
            "its own to_markdown() and to_latex()."
        )
    if table.ndim == 1:
        table = table.to_frame("" if table.name is None else table.name)
    return summarize_frame(table, [str(title)] if title else [], [])


def summarize_frame(
    table: DataFrame, heading: Lines, notes: Lines, max_rows: int | None = None, total: int = 0
) -> Summary:
    """Return a printout of `table`. Pass the `total` number of rows if it is already truncated."""
    head, index = table.iloc[:max_rows], table.index
    columns = [(name, head.iloc[:, j]) for j, name in enumerate(head.columns)]
    has_default_index = index.name is None and np.array_equal(index, np.arange(len(index)))
    if not (has_default_index and columns):
        levels = map(head.index.get_level_values, range(index.nlevels))
        columns[:0] = [("" if level.name is None else level.name, level) for level in levels]
    cells: dict[str, list[str]] = {}
    for name, values in columns:
        title = " ".join(map(str, name)) if isinstance(name, tuple) else str(name)
        while title in cells:  # a duplicate name
            title += " "
        cells[title] = _format_column(title, values, head)
    if len(head) < (row_count := total or len(table)):
        notes = [f"The first {len(head):,} of {row_count:,} rows", *notes]
    title = next(iter(cells))
    return render_page(Page(heading, [Section(title, cells.pop(title), cells)], notes), table)


@np.errstate(invalid="ignore")  # a comparison with NaN sets the flag
def format_with_errors(values: DataFrame, errors: np.ndarray, digits: tuple = (4, 3)) -> DataFrame:
    """Return `values` as text, each followed by its standard error in parentheses."""

    def format_cell(value: float, error: float) -> str:
        if math.isnan(value):
            return ""
        text = format_estimate(value, error, digits[0])
        return text if math.isnan(error) else f"{text} ({format_number(error, digits[1])})"

    cells = np.frompyfunc(format_cell, 2, 1)(values.to_numpy(), errors)
    return type(values)(cells, values.index, values.columns)


@np.errstate(all="ignore")
def _find_resolution(title: str, values: Series, table: DataFrame) -> np.ndarray:
    """Return, for each row of a column, the smallest difference that its digits must show."""

    def read_column(name: str) -> np.ndarray:
        column = table.get(name)
        is_float = getattr(column, "ndim", 0) == 1 and column.dtype.kind == "f"
        return column.to_numpy(float, na_value=np.nan) if is_float else np.full(len(table), np.nan)

    if title in _ESTIMATE_COLUMNS:
        prefix = "percent_" if title.startswith("percent") else ""
        width = read_column(f"{prefix}upper") - read_column(f"{prefix}lower")
        errors = [width / 4, read_column("stderr")]
    else:
        errors = [read_column(f"{title}_mcse")]
    numbers = np.asarray(values, float)
    if title == "value" and "param" in table:  # a profile has a grid for each parameter
        errors.append(values.groupby(table["param"].to_numpy()).transform("std").to_numpy())
    elif np.isnan(errors).all() and len(finite := numbers[np.isfinite(numbers)]):
        errors.append(np.full(len(table), np.ptp(finite)))
    return np.fmin.reduce(errors)


def _format_column(title: str, values: Series, table: DataFrame) -> list[str]:
    missing_mask, items = np.asarray(values.isna()), values.tolist()
    present = [item for item, is_na in zip(items, missing_mask, strict=True) if not is_na]
    formatter: Callable[[float], str] = str
    if values.dtype.kind == "f":
        if title.startswith("pvalue"):
            formatter = summary.format_pvalue
        elif all(item == float(f"{item:.4g}") or item % 1 == 0 for item in present):
            formatter = "{:.15g}".format  # counts and options, which are exact
        else:
            items = list(map(format_estimate, items, _find_resolution(title, values, table)))
    pairs = zip(items, missing_mask, strict=True)
    return ["" if is_na else formatter(item) for item, is_na in pairs]
