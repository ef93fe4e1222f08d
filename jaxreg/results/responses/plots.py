"""The plots of fits to several responses, to complex values, and to images."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreg.data.observations import COMPONENT_COLUMN, OBSERVED_COLUMN
from jaxreg.errors import InputError, check_choice
from jaxreg.report import plots, styles
from jaxreg.report.canvas import escape_label, get_or_create_axes
from jaxreg.report.types import Axes
from jaxreg.results.capabilities import Capability, requires
from jaxreg.results.interfaces import FitView
from jaxreg.results.plotting.plots import Plots
from jaxreg.results.predictions.new_rows import NewRows, is_function_of_time
from jaxreg.results.responses.observed_rows import RowArrangement
from jaxreg.results.responses.unavailable import reject_member

_GRID_SIZE, _MAX_GROUPS = 200, 50
_MIN_LOG_RATIO = 300  # of the largest to the smallest x, for a logarithmic axis


class ImagePlots(Plots):
    """Adds `image`, which is the default for a response with two axes."""

    def __init__(self, flat_fit: FitView, rows: RowArrangement) -> None:
        super().__init__(flat_fit)
        self._rows, self._layout = rows, rows.layout

    def __call__(self, ax: Axes = None, **options: Any) -> Axes:
        if len(self._layout.shape) == 2 and not options.keys() & {"x", "by"}:
            return self.image(ax=ax, **options)
        return super().__call__(ax, **options)

    @requires(Capability.SCALAR_MEAN)
    def image(self, *, ax: Axes = None, **style: Any) -> Axes:
        """Plot a response with two axes, its fit on the same color scale, and their difference.

        `ax` holds three axes for each real component. `style` goes to ``imshow``.
        """
        names, shape = self._layout.component_names, self._layout.shape
        if len(shape) != 2:
            raise InputError(
                f"image needs a response with two axes, not of shape {shape or '(n,)'}."
            )
        y, fitted = (self._rows.expand(v).reshape(-1, *shape) for v in self._read_values())
        axes = plots.create_panels(3 * len(names), ax)
        for name, panels, data, means in zip(names, axes.reshape(-1, 3), y, fitted, strict=True):
            low, high = np.nanmin([data, means]), np.nanmax([data, means])
            limit = np.nanmax(np.abs(data - means))
            scales = [{"vmin": low, "vmax": high}] * 2
            scales.append({"vmin": -limit, "vmax": limit, "cmap": "RdBu_r"})
            images = {f"{name}: data": data, "Fit": means, "Data − fit": data - means}
            for panel, (title, values), scale in zip(panels, images.items(), scales, strict=True):
                panel.figure.colorbar(panel.imshow(values, **scale | style), ax=panel, shrink=0.8)
                panel.set_title(escape_label(title), fontsize="medium")
                panel.locator_params(integer=True)
        return axes

    def _read_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat response, with NaN where it is missing, and the fitted values."""
        observed = self._solution.table.columns.get(OBSERVED_COLUMN, 1)
        return np.where(observed, self._solution.observed.y, np.nan), self._fit.fitted


class ComponentPlots(ImagePlots):
    """`curve` draws each response, or each part of a complex one."""

    def __call__(self, ax: Axes = None, **options: Any) -> Axes:
        return (self.image if len(self._layout.shape) == 2 else self.curve)(ax=ax, **options)

    def curve(  # type: ignore[override]
        self,
        x: str | None = None,
        *,
        level: float = 0.95,
        prediction: bool = False,
        ax: Axes = None,
        **style: Any,
    ) -> Axes:
        """Plot each component in a panel, with a curve for each setting of the other predictors.

        Parameters
        ----------
        x : str, optional
            The predictor on the horizontal axis; by default the first.
        prediction : bool
            Also draw the limits for a new response, dashed.
        ax : axes, or one for each component
            On a single axes, each component gets its own color.
        **style
            Options of the curves, such as ``color`` and ``label``.
        """
        names, x = self._layout.component_names, self._choose_predictor(x)
        is_overlay = ax is not None and np.size(ax) == 1
        axes = [*np.ravel(ax)] * len(names) if is_overlay else plots.create_panels(len(names), ax)
        positions, (y, _) = self._solution.table.columns[x].reshape(-1), self._read_values()
        labels, groups = zip(*self._iterate_groups(x), strict=True)
        curves = [self._compute_curves(x, rows, level, prediction) for rows in groups]
        for k, (panel, name) in enumerate(zip(axes, names, strict=True)):
            entries = [
                ", ".join(filter(None, [name * is_overlay, text])) or None for text in labels
            ]
            group_styles = styles.list_group_styles(panel, entries, styles.read_line_style(style))
            for rows, (grid, bands), options in zip(groups, curves, group_styles, strict=True):
                plots.draw_points(panel, positions[rows[k]], y[rows[k]], options["color"])
                plots.draw_band(panel, grid, bands[0][:, k], **options)
                if prediction:
                    plots.draw_limits(panel, grid, bands[1][:, k], options["color"])
            if _spans_decades(positions):
                panel.set_xscale("log")
            legend = "" if k == len(names) - 1 else None
            plots.label_axes(panel, x, self._layout.response if is_overlay else name, legend=legend)
        return axes[0] if is_overlay else axes

    def nyquist(self, x: str | None = None, *, ax: Axes = None, **style: Any) -> Axes:
        """Plot minus the imaginary part against the real part, along the predictor `x`."""
        if self._layout.complex_mask != (True,):
            raise InputError("nyquist needs one complex response.")
        x, ax, (y, _) = self._choose_predictor(x), get_or_create_axes(ax), self._read_values()
        labels, groups = zip(*self._iterate_groups(x), strict=True)
        entries, style = [label or None for label in labels], styles.read_line_style(style)
        for rows, options in zip(groups, styles.list_group_styles(ax, entries, style), strict=True):
            real, imaginary = self._compute_curves(x, rows, 0.95, False)[1][0][0]
            plots.draw_points(ax, y[rows[0]], -y[rows[1]], options["color"])
            ax.plot(real, -imaginary, **{"linewidth": 1.7} | options)
        ax.set_aspect("equal", "datalim")
        real_name, imaginary_name = self._layout.component_names
        return plots.label_axes(ax, real_name, f"−{imaginary_name}", legend="")

    slopes = reject_member("slopes")
    components = reject_member("components")

    @property
    def _predictor_names(self) -> list[str]:
        return [n for n in self._solution.spec.builder.form.variables if n != COMPONENT_COLUMN]

    def _choose_predictor(self, x: str | None) -> str:
        table = self._solution.table
        names = [n for n in self._predictor_names if table.columns[n].size == table.row_count]
        if not (names := [name for name in names if name not in table.levels]):
            raise InputError("curve needs a numeric predictor with one value a row.")
        check_choice("x", x := names[0] if x is None else x, names)
        return x

    def _iterate_groups(self, x: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the label and the flat rows, by component, of each setting of other predictors."""
        table, others = self._solution.table, [name for name in self._predictor_names if name != x]
        rows = np.arange(table.row_count).reshape(self._layout.component_count, -1)
        settings = np.column_stack([0 * rows[0], *(table.columns[n][rows[0]] for n in others)])
        first_rows, codes = np.unique(settings, True, True, axis=0)[1:]
        if len(first_rows) > _MAX_GROUPS:
            raise InputError(
                f"curve draws one line for each setting of the predictors other than {x!r}, but "
                f"there are {len(first_rows):,}; the limit is {_MAX_GROUPS}. Use diagnostics()."
            )
        for code, row in enumerate(first_rows):
            values = {name: table.take([row], True).decode_column(name)[0] for name in others}
            parts = (
                f"{n} = {v:g}" if isinstance(v, float) else f"{n} = {v}" for n, v in values.items()
            )
            yield ", ".join(parts), rows[:, codes.ravel() == code]

    def _compute_curves(
        self, x: str, rows: np.ndarray, level: float, prediction: bool
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return a grid and, for each kind of interval, an array by limit, component and point."""
        solution, table = self._solution, self._solution.table
        grid = table.columns[x].reshape(-1)[rows[0]]
        is_whole = rows.size == table.row_count and not self._layout.shape
        if solution.spec.builder.form.rowwise or (is_whole and is_function_of_time(solution)):
            space = np.geomspace if _spans_decades(table.columns[x]) else np.linspace
            grid = space(grid.min(), grid.max(), _GRID_SIZE)
            columns = {name: table.columns[name] for name in solution.spec.builder.form.variables}
            columns = {n: v[rows[:, 0].repeat(_GRID_SIZE)] for n, v in columns.items()}
            columns[x] = np.tile(grid, len(rows)).reshape(columns[x].shape)
            selection: Any = slice(None)
            new_rows = NewRows.from_columns(solution, columns, len(columns[x])).retrace()
        else:  # the mean is defined only on the fitted rows
            new_rows, selection, grid = None, rows[:, grid.argsort()].ravel(), np.sort(grid)
        kinds = [("confidence", None)] + [("prediction", 1.0)] * prediction
        bands = (self._fit._predict_limits(new_rows, kind, level, weight) for kind, weight in kinds)
        return grid, [band[:, selection].reshape(3, len(rows), -1) for band in bands]


def _spans_decades(values: np.ndarray) -> bool:
    return bool(0 < values.min() * _MIN_LOG_RATIO < values.max())
