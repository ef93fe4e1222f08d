"""The elements from which the plots of a batch are composed."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.report.canvas import escape_label, import_pyplot
from jaxreg.report.plots import COLORS, create_panels
from jaxreg.report.styles import Style
from jaxreg.report.types import Axes

MAX_NAMED_ROWS = 60
_MAX_INTERVALS = 20_000  # beyond it a systematic sample is drawn
_MAX_POINTS = 5000  # in one panel, likewise
_PANEL_SIZE = (1.75, 1.45)  # inches
_TITLE_WIDTH, _LABEL_WIDTH = 22, 36  # characters
_STATUS_COLOR, _STATUS_ID = "#B3400A", "status"
_NOTE_HEIGHT = 0.22  # inches

type Points = tuple[Array, Array]


def create_grid(
    count: int, ncols: int | None, sharex: bool, sharey: bool, axes: Axes
) -> np.ndarray:
    """Return `axes` flattened or, if it is None, `count` small axes of a new figure."""
    if axes is not None:
        return create_panels(count, axes)
    column_count = min(ncols or (count if count < 4 else math.ceil(count**0.5)), count)
    row_count, zoom = -(-count // column_count), 1.6 if count < 7 else 1
    size = zoom * _PANEL_SIZE[0] * column_count + 0.7, zoom * _PANEL_SIZE[1] * row_count + 0.8
    grid = _create_axes(row_count, column_count, size, sharex=sharex, sharey=sharey)
    for index in range(count, grid.size):
        grid[index].remove()
        grid[index - column_count].tick_params(labelbottom=True)
    for ax in grid[:count]:
        ax.tick_params(labelsize="small")
    return grid[:count]


def create_columns(count: int, labels: Sequence[str] | None, axes: Axes) -> np.ndarray:
    """Return `axes` flattened or, if it is None, `count` new axes that share their rows."""
    if axes is not None:
        return create_panels(count, axes)
    height = 4.5 if labels is None else max(0.19 * len(labels) + 1, 2.2)
    margin = 0.7 + 0.07 * min(max(map(len, labels or [""])), _LABEL_WIDTH)
    return _create_axes(
        1, count, (margin + (2.3 if count > 1 else 4.5) * count, height), sharey=True
    )


def _create_axes(row_count: int, column_count: int, size: tuple, **options: bool) -> np.ndarray:
    figure = import_pyplot().figure(figsize=size, layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False, **options).ravel()
    for ax in axes:
        ax.set_prop_cycle(color=COLORS)
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def draw_curve(ax: Axes, points: Points, grid: Array, values: Array, style: Style) -> None:
    """`values` has the rows fit, lower and upper. The band does not widen the axes' limits."""
    from matplotlib.collections import PolyCollection

    color = ax.plot(grid, values[0], **{"linewidth": 1.4} | style)[0].get_color()
    if (is_finite := np.isfinite(values[1:]).all(axis=0)).any():
        edges = [np.column_stack([grid, limit])[is_finite] for limit in values[1:]]
        outline = np.concatenate([edges[0], edges[1][::-1]])
        band = PolyCollection([outline], facecolor=color, alpha=0.18, linewidth=0)
        ax.add_collection(band, autolim=False)
    _draw_points(ax, points, color)


def draw_fitted(ax: Axes, points: Points, fitted: Array, style: Style) -> None:
    defaults = {"linestyle": "none", "marker": "+", "markersize": 4, "markeredgewidth": 0.8}
    step = len(fitted) // _MAX_POINTS + 1
    line = ax.plot(points[0][::step], fitted[::step], **defaults | style)[0]
    _draw_points(ax, points, line.get_color() if "label" in style else "0.4")


def draw_image(ax: Axes, image: Array, fitted: Array | None, style: Style) -> None:
    """Draw the data, with contours at a quarter, half and three quarters of the fit's range."""
    ax.imshow(image, cmap="gray_r", interpolation="nearest")
    ax.set_axis_off()
    if fitted is not None and (span := np.nanmax(fitted) - np.nanmin(fitted)) > 0:
        levels = np.nanmin(fitted) + span * np.array([0.25, 0.5, 0.75])
        ax.contour(fitted, levels, colors=[style.get("color", COLORS[4])], linewidths=0.8)


def _draw_points(ax: Axes, points: Points, color: Any) -> None:
    step, density = len(points[0]) // _MAX_POINTS + 1, max(len(points[0]) / 40, 1)
    style = {"s": max(10 / density**0.5, 1.5), "alpha": 0.75, "linewidths": 0, "zorder": 3}
    ax.scatter(points[0][::step], points[1][::step], color=color, rasterized=density > 20, **style)


def label_panel(ax: Axes, key: str, status: str) -> None:
    if not ax.get_title():
        ax.set_title(escape_label(_shorten_text(key, _TITLE_WIDTH)), fontsize="small", pad=3)
    if status:  # below those of earlier plots on these axes
        offset = -2 - 10 * sum(text.get_gid() == _STATUS_ID for text in ax.texts)
        style = {"fontsize": "x-small", "color": _STATUS_COLOR, "va": "top", "gid": _STATUS_ID}
        coordinates = {"xycoords": "axes fraction", "textcoords": "offset points"}
        box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5}
        ax.annotate(escape_label(status), (0, 1), (4, offset), bbox=box, **coordinates, **style)


def label_grid(axes: np.ndarray, x: str, y: str) -> None:
    """Label the outer panels of a grid from `create_grid`, and thin out its ticks."""
    column_count = axes[0].get_subplotspec().get_gridspec().ncols
    for index, ax in enumerate(axes):
        if index >= len(axes) - column_count:
            ax.set_xlabel(escape_label(_shorten_text(x, _TITLE_WIDTH)), fontsize="small")
        if index % column_count == 0:
            ax.set_ylabel(escape_label(_shorten_text(y, _TITLE_WIDTH)), fontsize="small")
        if ax.get_xscale() == "log":
            ax.xaxis.get_major_locator().set_params(numticks=4)
            ax.minorticks_off()
        elif ax.get_xscale() == "symlog":
            first, last = np.log10([ax.xaxis.get_transform().linthresh, ax.get_xlim()[1]])
            ticks = 10.0 ** np.arange(np.floor(last), first + 0.5, -1)
            ax.set_xticks([0, *ticks[:: len(ticks) // 4 + 1][::-1]])
            ax.minorticks_off()


def add_legend(axes: np.ndarray, title: str | None, is_own_figure: bool) -> None:
    """Add one legend for all `axes`, if anything in them has a label."""
    handles, labels = axes[0].get_legend_handles_labels()
    style = {"title": title and escape_label(title), "frameon": False, "fontsize": "small"}
    if handles and is_own_figure:
        figure = axes[0].figure
        figure.set_figwidth(figure.get_figwidth() + 0.6 + 0.07 * max(map(len, labels)))
        figure.legend(handles, labels, loc="outside right upper", **style)
    elif handles:
        for legend in list(axes[0].figure.legends):  # of an earlier plot, which this one extends
            if {text.get_text() for text in legend.get_texts()} <= set(labels):
                legend.remove()
                axes[0].figure.legend(handles, labels, loc="outside right upper", **style)
                return
        axes[0].legend(**style)


def add_note(figure: Any, notes: Sequence[str]) -> None:
    """Write `notes` in a strip that the layout reserves at the bottom of the figure."""
    if text := "; ".join(notes):
        height = _NOTE_HEIGHT / figure.get_figheight()
        figure.get_layout_engine().set(rect=(0, height, 1, 1 - height))
        style = {"fontsize": "x-small", "color": "0.35", "ha": "right", "va": "center"}
        figure.text(0.995, height / 2, text[0].upper() + text[1:], **style)


def _shorten_text(text: str, width: int) -> str:
    """Keep both ends, since long names often differ only in a prefix or a suffix."""
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-(width // 2) :]}"


class EstimateSeries(NamedTuple):
    """One parameter's estimates, with an entry for each data set."""

    estimates: Array
    lower: Array
    upper: Array
    is_regular: Array
    is_log: bool

    @np.errstate(all="ignore")
    def choose_range(self) -> np.ndarray | None:
        """Return limits that show the regular estimates and their intervals, but no outliers."""
        values = np.array([self.estimates, self.lower, self.upper])
        values = np.log(values) if self.is_log else values
        is_finite = np.isfinite(values[0])
        if not is_finite.any():
            return None
        values = values[:, is_finite & (self.is_regular | ~(is_finite & self.is_regular).any())]
        low, high = np.quantile(values[0], [0.25, 0.75])
        widths = (values[2] - values[1])[np.isfinite(values[2] - values[1])]
        reach = 4 * max(high - low, np.median(widths) if len(widths) else 0)
        shown = values[(values >= low - reach) & (values <= high + reach)]
        ends = np.array([shown.min(), shown.max()])
        ends += np.array([-0.04, 0.04]) * (np.ptp(ends) or abs(low) or 1)
        return np.exp(ends) if self.is_log else ends


def _set_log_ticks(ax: Axes) -> None:
    """The default labels of a narrow log axis overlap in a small panel."""
    from matplotlib import ticker

    ratio = ax.get_xlim()[1] / ax.get_xlim()[0]
    locator = ticker.LogLocator(subs=(1, 3) if ratio < 100 else (1,), numticks=6)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(4) if ratio < 10 else locator)
    ax.xaxis.set_major_formatter("{x:g}" if ratio < 100 else ticker.LogFormatterMathtext())
    ax.xaxis.set_minor_locator(ticker.NullLocator())


def _widen_range(ends: Array) -> Array:
    return ends + np.array([-5, 5]) * np.ptp(ends)


def draw_estimates(
    ax: Axes, series: EstimateSeries, labels: Sequence[str] | None, style: Style
) -> None:
    """Draw a marker and an interval in each row, from top to bottom."""
    count, ends = len(series.estimates), series.choose_range()
    overlay_count = sum(line.get_gid() == "estimates" for line in ax.lines)
    if series.is_log and ends is not None:
        ax.set_xscale("log")
    if ends is None or overlay_count:
        ends = (
            np.array(ax.get_xlim()) if ends is None else np.sort([*ends, *ax.get_xlim()])[[0, -1]]
        )
    step = count // _MAX_INTERVALS + 1
    rows, is_regular = np.arange(count)[::step] + 0.22 * overlay_count, series.is_regular[::step]
    # Values beyond the axis keep their position, in case its limits are changed later.
    far = (
        np.exp(_widen_range(np.log(ends)).clip(-600, 600))
        if series.is_log and ends[0] > 0
        else _widen_range(ends)
    )
    x, lower, upper = (np.clip(values[::step], *far) for values in series[:3])
    size = 4.5 if labels else max(4.5 * (MAX_NAMED_ROWS / count) ** 0.35, 1)
    common = {"linestyle": "none", "markersize": size, "rasterized": count > 2000, "zorder": 3}
    defaults = common | {"marker": "o", "markeredgewidth": 0, "gid": "estimates"}
    color = ax.plot(x[is_regular], rows[is_regular], **defaults | style)[0].get_color()
    common |= {"color": color, "markeredgewidth": size / 6, "markerfacecolor": "none"}
    if not is_regular.all():
        ax.plot(x[~is_regular], rows[~is_regular], marker="o", **common)
    for side, (marker, mask) in enumerate((("<", x < ends[0]), (">", x > ends[1]))):
        if mask.any():
            options = {"marker": marker, "transform": ax.get_yaxis_transform(), "clip_on": False}
            ax.plot(np.full(mask.sum(), side), rows[mask], **options, **common)
    mask = ~np.isnan(lower + upper)
    options = {"linewidth": size / 4, "alpha": 0.8 if labels else 0.35, "rasterized": count > 2000}
    ax.hlines(rows[mask], lower[mask], upper[mask], color=color, **options)
    margin = 0.7 if labels else 0.01 * count
    ax.set(xlim=ends, ylim=(count - 1 + margin + 0.22 * overlay_count, -margin))
    if ax.get_xscale() == "log":
        _set_log_ticks(ax)
    if labels:
        shortened = [escape_label(_shorten_text(label, _LABEL_WIDTH)) for label in labels]
        ax.set_yticks(range(count), shortened, fontsize="small")
