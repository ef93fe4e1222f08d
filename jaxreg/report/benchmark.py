"""The printout and the plot of `jr.benchmark`."""

import math
from collections.abc import Sequence

from jaxreg.report.canvas import escape_label, get_or_create_axes
from jaxreg.report.summary import Printable, Summary, format_number, render_summary
from jaxreg.report.types import Axes, DataFrame


class Benchmark(Printable):
    """The times and memory that `benchmark` measured. It prints as a table."""

    def __init__(self, table: DataFrame, title: str, notes: Sequence[str]) -> None:
        self._table, self._title, self._notes = table, title, notes

    def to_frame(self) -> DataFrame:
        """Return the measurements, with one row for each ``device`` and ``batch`` size.

        ``first``, ``filled`` and ``warm`` are seconds for the whole batch: a first call with an
        empty disk cache, a first call with a filled cache, and a compiled call. ``compile`` is the
        part of ``first`` in which JAX traced or compiled, and ``programs`` counts compilations.
        ``host_memory`` and ``device_memory`` are the peak bytes that a warm call adds, or NaN if
        the system does not report them. ``fits_per_second`` is the warm throughput, and
        ``converged`` is the fraction of the fits that converged.
        """
        return self._table.copy()

    def summary(self) -> Summary:
        """Return the printout."""
        table = self._table
        formats = {
            "Batch": ("batch", "{:,}".format),
            "Empty cache": ("first", format_duration),
            "Filled cache": ("filled", format_duration),
            "Warm": ("warm", format_duration),
            "Fits a second": ("fits_per_second", _format_rate),
            "Peak memory": ("host_memory", _format_megabytes),
            "On devices": ("device_memory", _format_megabytes),
        }
        if (table["converged"] < 1).any():
            formats["Converged"] = ("converged", "{:.1%}".format)
        columns = {
            title: [formatter(value) for value in table[name]]
            for title, (name, formatter) in formats.items()
            if table[name].notna().any()
        }
        return render_summary([self._title], table["device"].tolist(), columns, self._notes, table)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot warm and first-call throughput against the batch size, and return the axes."""
        ax = get_or_create_axes(ax)
        for device, rows in self._table.groupby("device", sort=False):
            sizes, label = rows["batch"], escape_label(device)
            [line] = ax.plot(sizes, rows["fits_per_second"], "o-", label=f"{label}, warm")
            style = {"color": line.get_color(), "markerfacecolor": "none"}
            ax.plot(sizes, sizes / rows["first"], "o--", label=f"{label}, first call", **style)
        ax.set(xscale="log", yscale="log", xlabel="Data sets in a batch", ylabel="Fits a second")
        ticks = self._table["batch"].unique()
        ax.set_xticks(ticks, [f"{size:,}" for size in ticks])
        ax.minorticks_off()
        ax.grid(axis="y", alpha=0.3)
        ax.set_title(escape_label(self._title), wrap=True)
        ax.legend(frameon=False, fontsize="small")
        return ax

    def __repr__(self) -> str:
        return str(self.summary())


def format_duration(seconds: float) -> str:
    if not seconds:
        return "none"
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{format_number(seconds * factor, 3)} {unit}"


def _format_rate(rate: float) -> str:
    return f"{float(f'{rate:.3g}'):,.0f}" if rate >= 100 else format_number(rate, 3)


def _format_megabytes(byte_count: float) -> str:
    return "" if math.isnan(byte_count) else f"{byte_count / 1e6:,.1f} MB"
