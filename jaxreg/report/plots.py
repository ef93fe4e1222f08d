"""The elements from which the plots of a fit are composed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri

from jaxreg.arrays.types import Array
from jaxreg.errors import InputError
from jaxreg.report.canvas import COLORS, FIGURE_SIZE, apply_palette, escape_label, import_pyplot
from jaxreg.report.styles import add_legend
from jaxreg.report.types import Axes, Index

POINT_COLOR = "0.25"
_MAX_POINTS, _MAX_ERROR_BARS = 20_000, 300
_GUIDE_STYLE = {"color": "0.55", "linewidth": 0.8, "linestyle": "--", "zorder": 1}


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def create_panels(count: int, axes: Axes | None) -> np.ndarray:
    """Return `axes` flattened or, if it is None, `count` axes of a new figure."""
    if axes is not None:
        if np.size(axes) != count:
            raise InputError(f"This plot needs {count} axes, not {np.size(axes)}.")
        return np.ravel(axes)
    column_count = 2 if count == 4 else min(count, 3)
    row_count = -(-count // column_count)
    size = (3.7 * column_count, 3.1 * row_count) if count > 1 else FIGURE_SIZE
    options = {"figsize": size, "layout": "constrained", "squeeze": False}
    grid = import_pyplot().subplots(row_count, column_count, **options)[1]
    for unused in grid.flat[count:]:
        unused.remove()
    for panel in grid.flat[:count]:
        apply_palette(panel)
    return grid.ravel()[:count]


def label_axes(ax: Axes, x: str, y: str, title: str = "", legend: str | None = None) -> Axes:
    """Set the labels and, unless `legend` is None, add a legend with that title.

    The title is matplotlib's default one, so that `set_title` replaces it. One that the user has
    already set is kept.
    """
    ax.set(xlabel=escape_label(x), ylabel=escape_label(y))
    ax.spines[["top", "right"]].set_visible(False)
    titles = {ax.get_title(location) for location in ("left", "center", "right")}
    if title and titles <= {"", ax.title.get_label()}:
        ax.title.set_label(
            ax.set_title(escape_label(title), fontsize="medium", wrap=True).get_text()
        )
    if legend is not None:
        add_legend(ax, legend)
    return ax


def draw_points(ax: Axes, x: Array, y: Array, color: Any = POINT_COLOR, **style: Any) -> None:
    """Draw the finite points; beyond `_MAX_POINTS`, a systematic sample and the extremes."""
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if len(rows) > _MAX_POINTS:
        extremes = [rows[np.argsort(values[rows])[np.r_[:200, -200:0]]] for values in (x, y)]
        rows = np.unique(np.concatenate([rows[:: len(rows) // _MAX_POINTS + 1], *extremes]))
    density = max(len(rows) / 200, 1)
    defaults = {"s": max(16 / density**0.4, 3), "alpha": max(0.7 / density**0.25, 0.2), "zorder": 3}
    defaults |= {"color": color, "rasterized": len(rows) > 5000}
    if style.keys().isdisjoint({"marker", "edgecolor", "facecolor"}):  # which may need an outline
        defaults["linewidth"] = 0
    ax.scatter(x[rows], y[rows], **defaults | style)


def draw_error_bars(ax: Axes, x: Array, y: Array, x_sd: Any, y_sd: Any, color: Any) -> None:
    """Draw ± one standard deviation in each direction whose SD is not None, for few points."""
    style = {"color": color, "linewidth": 0.7, "alpha": 0.6, "zorder": 2}
    if y_sd is not None and len(x) <= _MAX_ERROR_BARS:
        ax.vlines(x, y - y_sd, y + y_sd, **style)
    if x_sd is not None and len(x) <= _MAX_ERROR_BARS:
        ax.hlines(y, x - x_sd, x + x_sd, **style)


def draw_trend(ax: Axes, x: Array, y: Array, color: Any = COLORS[1]) -> None:
    """Draw a local linear regression, with tricube weights on the nearest 2/3 of the points."""
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    rows = rows[:: len(rows) // _MAX_POINTS + 1]
    if len(rows) < 10 or np.ptp(x[rows]) <= 1e-9 * np.abs(x[rows]).max():
        return
    x, y = x[rows], y[rows]
    grid = np.unique(np.quantile(x, np.linspace(0, 1, 60), method="nearest"))
    offsets = (x - grid[:, None]) / np.ptp(x)
    radius = np.quantile(np.abs(offsets), 2 / 3, axis=1, keepdims=True) + 1e-9
    weights = np.clip(1 - np.abs(offsets / radius) ** 3, 0, None) ** 3
    weights /= weights.sum(axis=1, keepdims=True)
    center = np.sum(weights * offsets, axis=1, keepdims=True)
    variance = np.sum(weights * (offsets - center) ** 2, 1) + 1e-12
    slope = (weights * (offsets - center)) @ y / variance
    ax.plot(grid, weights @ y - slope * center[:, 0], color=color, linewidth=1.3, zorder=4)


def draw_guide(ax: Axes) -> None:
    """Draw a reference line at y = 0."""
    ax.axhline(0, **_GUIDE_STYLE)


def label_extremes(ax: Axes, x: Array, y: Array, sizes: np.ndarray, labels: Index) -> None:
    """Label the three points with the largest `sizes`, unless their labels would overlap."""
    sizes = np.where(np.isfinite(sizes + x + y), sizes, -1)
    midpoint, labeled = np.mean(ax.get_xlim()), np.empty((0, 2))
    extent = np.array([0.12 * np.ptp(ax.get_xlim()), 0.04 * np.ptp(ax.get_ylim())])
    style = {"textcoords": "offset points", "fontsize": "x-small", "color": "0.3", "va": "center"}
    for row in np.argsort(-sizes)[:3]:
        position = (x[row], y[row])
        if sizes[row] > 0 and not (np.abs(labeled - position) < extent).all(axis=1).any():
            labeled = np.vstack([labeled, position])
            offset, alignment = (4, "left") if x[row] < midpoint else (-4, "right")
            ax.annotate(escape_label(labels[row]), position, (offset, 0), ha=alignment, **style)


def draw_band(ax: Axes, x: Array, values: Array, color: Any, **style: Any) -> None:
    """Draw a curve with its interval. `values` has the rows fit, lower and upper."""
    ax.plot(x, values[0], **{"color": color, "linewidth": 1.7, "zorder": 3.5} | style)
    alpha = 0.18 * style.get("alpha", 1)
    ax.fill_between(x, values[1], values[2], color=color, alpha=alpha, linewidth=0)


def draw_limits(ax: Axes, x: Array, values: Array, color: Any) -> None:
    ax.plot(x, values[1:].T, color=color, linewidth=0.9, linestyle="--")


def draw_bars(ax: Axes, x: Array, values: Array, color: Any, **style: Any) -> None:
    """Draw points with error bars, which is `draw_band` for a categorical axis."""
    ax.vlines(x, values[1], values[2], color=color, linewidth=2, zorder=4)
    defaults = {"color": color, "marker": "o", "linestyle": "none", "zorder": 5}
    ax.plot(x, values[0], **defaults | style)


def set_categories(ax: Axes, labels: Sequence[object]) -> None:
    is_long = sum(len(str(label)) for label in labels) > 50
    options = {"rotation": 40, "ha": "right"} if is_long else {}
    ax.set_xticks(range(len(labels)), [escape_label(label) for label in labels], **options)
    ax.set_xlim(-0.5, len(labels) - 0.5)


def add_jitter(positions: np.ndarray) -> np.ndarray:
    return positions + np.random.default_rng(0).uniform(-0.08, 0.08, len(positions))


def draw_normal_quantiles(ax: Axes, values: Array, labels: Index, **style: Any) -> None:
    rows = np.flatnonzero(np.isfinite(values))
    expected = np.full(len(values), np.nan)
    expected[rows[np.argsort(values[rows])]] = ndtri((np.arange(len(rows)) + 0.5) / len(rows))
    draw_points(ax, expected, values, **style)
    ax.axline((0, 0), slope=1, **_GUIDE_STYLE)
    label_extremes(ax, expected, values, np.abs(values), labels)


def draw_cook_contours(ax: Axes, rank: int) -> None:
    """The contours do not count as data, so that the limits still follow an overlay."""
    from matplotlib.lines import Line2D

    y_limits, x_max = ax.get_ylim(), min(ax.get_xlim()[1], 1)
    leverage = np.linspace(x_max / 200, x_max, 200)
    style = {"fontsize": "x-small", "color": "0.4", "ha": "right", "va": "top"}
    for distance in (0.5, 1):
        residuals = np.sqrt(distance * rank * (1 - leverage) / leverage)
        for contour in (residuals, -residuals):
            ax.add_artist(Line2D(leverage, contour, color="0.55", linewidth=0.8, linestyle=":"))
            if y_limits[0] < contour[-1] < y_limits[1]:
                ax.text(x_max, contour[-1], f"D = {distance}", **style)
    ax.set_xlim(0, x_max * 1.02, auto=None)


def draw_profile(
    ax: Axes, x: Array, roots: np.ndarray, wald: np.ndarray, cutoff: float, **style: Any
) -> None:
    """Draw the signed `roots` of the deviance, their Wald approximation, and ±`cutoff`."""
    is_first = not ax.lines
    [line] = ax.plot(x, roots, **{"linewidth": 1.7, "label": "profile"} | style)
    if np.isfinite(wald).all():
        ax.plot(
            x,
            wald,
            color=line.get_color(),
            linewidth=1,
            linestyle="--",
            label="Wald" if is_first else None,
        )
    for y in (-cutoff, cutoff):
        ax.axhline(y, **_GUIDE_STYLE | {"linestyle": ":"})
    ax.set_ylim(-1.6 * cutoff, 1.6 * cutoff)
    ax.locator_params(axis="x", nbins=5)
