"""The plots of a batch: small multiples of its fits, and its estimates with their intervals."""

import numbers
from typing import Any

import numpy as np

from jaxreg.errors import InputError
from jaxreg.inference.wald import check_level
from jaxreg.report import batch_plots
from jaxreg.report.batch_plots import EstimateSeries
from jaxreg.report.canvas import escape_label
from jaxreg.report.styles import list_group_styles, read_line_style
from jaxreg.report.types import Axes
from jaxreg.results.analysis.terms import find_param_indices
from jaxreg.results.batch.mirroring import check_mirrored
from jaxreg.results.batch.panels import PanelData
from jaxreg.results.capabilities import Capability, requires
from jaxreg.results.interfaces import Names
from jaxreg.solvers.interfaces import STATUS_NAMES, Status
from jaxreg.solvers.transforms import LOG

_DEFAULT_PANEL_COUNT, _MAX_PANEL_COUNT = 36, 400
_DEFAULT_PARAM_COUNT = 8


class BatchPlots:
    """The plots of a batch. Each method draws on `ax`, or on a new figure, and returns the axes.

    Further keywords, such as `color` and `label`, go to matplotlib's ``plot``. Without a `color`,
    a plot on the same axes takes the next one.
    """

    def __init__(self, fits: Any) -> None:
        self._fits, self._spec, self._status = fits, fits._batch.spec, fits._estimates.status
        self._capabilities, self._missing_reasons = fits._capabilities, fits._missing_reasons

    def __call__(self, *arguments: Any, **options: Any) -> Axes:
        """Draw `grid`."""
        return self.grid(*arguments, **options)

    @requires(Capability.SCALAR_MEAN | Capability.COEFFICIENTS)
    def grid(
        self,
        keys: Any = None,
        x: str | None = None,
        by: str | None = None,
        *,
        level: float | None = 0.95,
        prediction: bool = False,
        ncols: int | None = None,
        sharex: bool = True,
        sharey: bool = True,
        ax: Axes = None,
        **style: Any,
    ) -> np.ndarray:
        """Draw each data set in a panel, with its fitted curve and confidence band.

        A panel shows any status other than ``"converged"``. A mean with further predictors is
        drawn as crosses at the rows. An image is drawn with the contours of its fit.

        Parameters
        ----------
        keys : list, slice or mask, optional
            The data sets, in the order of the panels; at most 400. By default the first 36.
        x : str, optional
            The predictor on the horizontal axis, which is logarithmic for a dilution series.
        by : str, optional
            Draw a curve for each value of this predictor.
        level : float or None
            Of the bands; None draws none.
        prediction : bool
            Draw the bands for a new response, and not for the mean.
        ncols : int, optional
            The number of columns of panels.
        sharex, sharey : bool
            Whether all panels have the same limits.
        ax : array of Axes, optional
            One for each data set.

        Examples
        --------
        >>> fits.plot.grid(hits.index[:12], ncols=4)
        """
        fits, count = self._fits, _DEFAULT_PANEL_COUNT if ax is None else np.size(ax)
        indices = self._find_indices(slice(count) if keys is None else keys)
        if len(indices) > _MAX_PANEL_COUNT:
            raise InputError(
                f"A grid has at most {_MAX_PANEL_COUNT} panels; got {len(indices):,} keys."
            )
        if not (ncols is None or (isinstance(ncols, numbers.Integral) and ncols > 0)):
            raise InputError(f"ncols must be a positive integer, not {ncols!r}.")
        kind = None if level is None else "prediction" if prediction else "confidence"
        level = 0.95 if level is None else check_level(level)
        check_mirrored(
            fits.model.fit_type, "plot.grid", "_predict_limits", "fitted", "uncertainty_type"
        )
        fits._check_interval(kind)
        style = read_line_style(style)
        data = PanelData(fits, indices, x, by)
        has_curves = not data.image_shape and data.has_curves
        results: Any = data.compute_curves(kind, level) if has_curves else data.compute_fitted()
        axes = batch_plots.create_grid(len(indices), ncols, sharex, sharey, ax)
        for position, (index, panel) in enumerate(zip(indices, axes, strict=True)):
            if data.image_shape:
                batch_plots.draw_image(panel, *data.get_images(position, results.get(index)), style)
            elif has_curves:
                _draw_groups(
                    panel, data, position, results[0][position], results[1][position], style
                )
            else:
                _draw_groups(panel, data, position, None, results.get(index), style)
            is_regular = self._status[index] == Status.CONVERGED
            status = "" if is_regular else STATUS_NAMES[self._status[index]]
            status = f"{style['label']}: {status}" if status and "label" in style else status
            batch_plots.label_panel(panel, self._format_key(index), status)
        notes = [f"{100 * level:g}% {kind} bands"] * (has_curves and kind is not None)
        notes += ["Crosses are fitted values"] * (not (has_curves or data.image_shape))
        notes += [f"the first {count} of {len(fits):,} data sets"] * (
            keys is None and len(fits) > count
        )
        if ax is None and not data.image_shape:
            response = self._spec.builder.form.response_name
            response = "proportion" if response.startswith("cbind(") else response
            batch_plots.label_grid(axes, data.x, response)
        batch_plots.add_legend(axes, data.by_title, is_own_figure=ax is None)
        if ax is None:
            batch_plots.add_note(axes[0].figure, notes)
        return axes

    def params(
        self,
        params: Names = None,
        keys: Any = None,
        *,
        level: float = 0.95,
        method: str = "wald",
        sort: str | None = None,
        ax: Axes = None,
        **style: Any,
    ) -> Axes:
        """Plot the estimates with their confidence intervals, in a panel for each parameter.

        An open marker has a status other than ``"converged"``. A triangle lies beyond the axis, or
        is infinite. A parameter with a log transform has a log axis.

        Parameters
        ----------
        params : str or list of str, optional
            Parameters or terms; by default the first eight parameters.
        keys : list, slice or mask, optional
            The data sets, from top to bottom; by default all. Up to 60 are named.
        level, method
            As for `confint`.
        sort : str, optional
            A parameter by whose estimates to order the data sets.
        ax : Axes or array of Axes, optional
            One for each parameter.

        Examples
        --------
        >>> fits.plot.params("ec50", hits.index, sort="ec50")
        """
        fits, names, codes = self._fits, self._spec.names, self._spec.fit_options.transforms
        columns = find_param_indices(fits._solution, params)[
            : None if params else _DEFAULT_PARAM_COUNT
        ]
        indices, estimates = (
            self._find_indices(slice(None) if keys is None else keys),
            fits._estimates.params,
        )
        if sort is not None:
            indices = indices[
                np.argsort(
                    estimates[indices, find_param_indices(fits._solution, sort)[0]], kind="stable"
                )
            ]
        mask, style = np.isin(np.arange(len(fits)), indices), read_line_style(style)
        limits = fits._compute_limits(columns, level, method, mask)[np.cumsum(mask)[indices] - 1]
        is_named = len(indices) <= batch_plots.MAX_NAMED_ROWS
        labels = list(map(self._format_key, indices)) if is_named else None
        axes = batch_plots.create_columns(len(columns), labels, ax)
        is_regular = self._status[indices] == Status.CONVERGED
        for panel, j, column_limits in zip(axes, columns, limits.swapaxes(0, 1), strict=True):
            is_log = codes is not None and codes[j] == LOG
            lower, upper = column_limits.T
            series = EstimateSeries(estimates[indices, j], lower, upper, is_regular, is_log)
            batch_plots.draw_estimates(panel, series, labels, style)
            panel.set_xlabel(escape_label(names[j]))
        key_name = (
            ", ".join(str(name) for name in fits._batch.labels.names if name is not None)
            or "data set"
        )
        axes[0].set_ylabel(
            escape_label(
                key_name + (f", by rank of {sort}" if sort else ", by position") * (not is_named)
            )
        )
        batch_plots.add_legend(axes, None, is_own_figure=ax is None)
        if ax is None:
            notes = [f"{100 * level:g}% {'Wald' if method == 'wald' else method} intervals"]
            notes += ["open markers have not converged"] * (not is_regular.all())
            notes += [f"the first {len(columns)} of {len(names):,} parameters"] * (
                not params and len(columns) < len(names)
            )
            batch_plots.add_note(axes[0].figure, notes)
        return axes if len(axes) > 1 else axes[0]

    def _find_indices(self, keys: Any) -> np.ndarray:
        """Return the indices of distinct data sets. A slice selects by position."""
        from jaxreg.data.groups import find_group  # imports pandas

        labels = self._fits._batch.labels
        is_mask = getattr(keys, "dtype", None) == bool and labels.dtype != bool  # noqa: E721
        if is_mask and hasattr(keys, "reindex"):
            keys = keys.reindex(labels, fill_value=False)
        if is_mask and len(keys) != len(labels):
            raise InputError(
                f"The mask keys has {len(keys):,} entries for {len(labels):,} data sets."
            )
        if is_mask or isinstance(keys, slice):
            indices = np.arange(len(labels))[np.asarray(keys) if is_mask else keys]
        else:
            is_one_key = isinstance(keys, str) or not np.iterable(keys)
            is_one_key |= (
                isinstance(keys, tuple) and labels.nlevels > 1 and not isinstance(keys[0], tuple)
            )
            try:
                indices = [find_group(labels, key) for key in ([keys] if is_one_key else keys)]
            except KeyError as error:
                raise InputError(f"There is no data set with the key {error.args[0]!r}.") from None
        if not len(indices):
            raise InputError("keys selects no data set.")
        return np.array(list(dict.fromkeys(indices)))

    def _format_key(self, index: int) -> str:
        key = self._fits._batch.labels[index]
        return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _draw_groups(
    ax: Axes, data: PanelData, position: int, grids: Any, values: Any, style: dict[str, Any]
) -> None:
    """`values` are the curves on `grids` or, without those, any fitted values of the rows."""
    panel = data.panels[position]
    if ax.get_xscale() != data.scale.name:  # an overlay keeps the ticks
        data.scale.apply(ax)
    if data.x_levels:
        ax.set_xticks(range(len(data.x_levels)), list(map(escape_label, data.x_levels)))
    styles = list_group_styles(ax, list(data.groups.values()), style)
    for group, (code, options) in enumerate(zip(data.groups, styles, strict=True)):
        mask = data.select_rows(panel, code)
        x = data.get_x(panel)[mask]
        if grids is not None:
            curve = np.where(mask.any(), values[:, group], np.nan)
            batch_plots.draw_curve(ax, (x, panel.y[mask]), grids[group], curve, options)
        else:
            fitted = np.nan * x if values is None else values[mask]
            batch_plots.draw_fitted(ax, (x, panel.y[mask]), fitted, options)
