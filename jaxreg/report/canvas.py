"""Access to matplotlib, which is an optional dependency."""

from types import ModuleType

from jaxreg.errors import import_extra
from jaxreg.report.types import Axes

FIGURE_SIZE = (6, 4.2)  # inches
# Okabe and Ito's palette, which stays distinguishable with color blindness and in grayscale.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")


def import_pyplot() -> ModuleType:
    return import_extra("matplotlib.pyplot", "plot", "Plots")


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    return apply_palette(import_pyplot().subplots(figsize=FIGURE_SIZE, layout="constrained")[1])


def apply_palette(ax: Axes) -> Axes:
    """Give new axes the cycle `COLORS`, unless the user's style sheet sets one."""
    pyplot = import_pyplot()
    if pyplot.rcParams["axes.prop_cycle"] == pyplot.rcParamsDefault["axes.prop_cycle"]:
        ax.set_prop_cycle(color=COLORS)
    return ax


def escape_label(text: object) -> str:
    """Escape `text`: matplotlib reads $ as mathematics, and omits _names from legends."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped
