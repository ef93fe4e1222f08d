"""Matplotlib keywords that pass through a plot, the colors of its curves, and their legend."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.errors import InputError
from jaxreg.report.canvas import FIGURE_SIZE, escape_label
from jaxreg.report.types import Axes

type Style = dict[str, Any]

_MAX_INSIDE_ENTRIES, _ENTRIES_PER_COLUMN, _MAX_LABEL_LENGTH = 7, 18, 36


def read_line_style(style: Mapping[str, Any]) -> Style:
    """Return keywords of `Axes.plot` under their full names. None selects the default."""
    from matplotlib.lines import Line2D

    return _read_style(style, Line2D, ())


def read_point_style(style: Mapping[str, Any]) -> Style:
    """Return keywords of `Axes.scatter` under their full names."""
    from matplotlib.collections import PathCollection

    renamed = {"color" if key == "c" else key: value for key, value in style.items()}
    for key in renamed.keys() & {"markersize", "ms"}:
        renamed["s"] = renamed.pop(key) ** 2
    return _read_style(renamed, PathCollection, ("s", "marker"))


def take_color(ax: Axes) -> Any:
    """Advance the color cycle of `ax`, as drawing a line does."""
    [line] = ax.plot([], [], scalex=False, scaley=False)
    line.remove()
    return line.get_color()


def complete_style(ax: Axes, style: Style) -> Style:
    """Return `style` with a color."""
    return style if "color" in style else style | {"color": take_color(ax)}


def list_group_styles(ax: Axes, labels: Sequence[Any], style: Style) -> list[Style]:
    """Return a style for each group. A label of None stands for the only curve.

    The user's color may be one for all groups, a list, or a dict by label. The user's label
    precedes each group's.
    """
    colors = _list_colors(ax, labels, style.get("color"))
    styles = [style | {"color": color} for color in colors]
    for group_style, label in zip(styles, labels, strict=True):
        if label is not None:
            prefix = f"{style['label']}: " if "label" in style else ""
            group_style["label"] = prefix + escape_label(_shorten(str(label)))
    return styles


def add_legend(ax: Axes, title: str = "") -> None:
    """List the labelled artists, if any. A long legend goes beside the axes if there is room."""
    if not (labels := ax.get_legend_handles_labels()[1]):
        return
    old, figure = ax.get_legend(), ax.get_figure(root=True)
    title = escape_label(_shorten(title)) or (old.get_title().get_text() if old else "")
    options: Style = {"frameon": False, "fontsize": "small", "title_fontsize": "small"}
    if len(labels) > _MAX_INSIDE_ENTRIES:
        column_count = math.ceil(len(labels) / _ENTRIES_PER_COLUMN)
        options |= {"ncols": column_count, "fontsize": "x-small", "handlelength": 1.2}
        if figure.get_layout_engine() is not None and len(figure.axes) == 1:
            options |= {"loc": "upper left", "bbox_to_anchor": (1, 1), "alignment": "left"}
            if np.allclose(figure.get_size_inches(), FIGURE_SIZE):  # as jaxreg created it
                width = column_count * (0.5 + 0.06 * max(map(len, labels)))
                figure.set_figwidth(FIGURE_SIZE[0] + width)
    ax.legend(title=title, **options)


def _read_style(style: Mapping[str, Any], artist: type, extras: Sequence[str]) -> Style:
    from matplotlib.cbook import normalize_kwargs

    style = normalize_kwargs({k: v for k, v in style.items() if v is not None}, artist)
    for key in style:
        if key not in extras and not hasattr(artist, f"set_{key}"):
            raise InputError(
                f"{key!r} is neither an option of this plot nor a property of matplotlib's "
                f"{artist.__name__}."
            )
    return style


def _list_colors(ax: Axes, labels: Sequence[Any], color: Any) -> list[Any]:
    from matplotlib import colormaps
    from matplotlib.colors import is_color_like, to_hex

    count = len(labels)
    if color is None:
        colors = [take_color(ax) for _ in labels]
        if len(set(map(to_hex, colors))) == count:
            return colors
        return list(map(to_hex, colormaps["turbo"](np.linspace(0.04, 0.96, count))))
    if is_color_like(color):
        return [color] * count
    if isinstance(color, Mapping):
        colors = [color.get(label) for label in labels]
    else:
        colors = list(color) if np.iterable(color) and not isinstance(color, str) else []
    if len(colors) != count or not all(map(is_color_like, colors)):
        raise InputError(
            f"color must be a matplotlib color, or a list or dict with one for each of the {count} "
            f"curves, not {color!r}."
        )
    return colors


def _shorten(text: str) -> str:
    """Keep both ends, since long labels often differ only in their last characters."""
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:half]}…{text[1 - half :]}"
