"""The plots of random effects: their intervals, each group's curve, and a predictive check."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import ndtri

from jaxreg.arrays.types import Array
from jaxreg.errors import InputError, format_values
from jaxreg.inference.wald import check_level
from jaxreg.models.mixed.plots import MixedPlots
from jaxreg.models.mixed.simulation import simulate_responses
from jaxreg.report import batch_plots, plots, styles
from jaxreg.report.canvas import get_or_create_axes
from jaxreg.report.types import Axes
from jaxreg.results.capabilities import Capability, requires
from jaxreg.results.distribution import get_support

_GRID_SIZE, _DEFAULT_PANEL_COUNT, _MAX_PANEL_COUNT = 60, 36, 144
_MAX_DISCRETE_VALUES, _BIN_COUNT = 15, 10
_PERCENTILES = (10, 50, 90)


class RandomEffectsPlots(MixedPlots):
    """`factor` names a key of `Fit.random_effects`; by default the one with the most effects."""

    _fit: Any

    def random_effects(
        self, factor: str | None = None, *, level: float = 0.95, ax: Axes = None, **style: Any
    ) -> Axes:
        """Plot each group's predicted effects with their intervals, sorted by the first effect.

        `ax` holds one axes for each effect of the `factor`.
        """
        index, style = self._find_factor(factor), styles.read_line_style(style)
        grouping, cutoff = self._fit._builder.factors[index], ndtri((1 + check_level(level)) / 2)
        modes, stderr = self._fit._predict_group_effects(index)
        order, labels = np.argsort(-modes[:, 0], kind="stable"), None
        if len(order) <= batch_plots.MAX_NAMED_ROWS:
            labels = list(map(_format_label, self._fit._groups.labels[index][order]))
        axes = batch_plots.create_columns(len(grouping.names), labels, ax)
        for j, panel in enumerate(axes):
            values, margin = modes[order, j], cutoff * stderr[order, j]
            limits = values - margin, values + margin
            series = batch_plots.EstimateSeries(values, *limits, order >= 0, False)
            batch_plots.draw_estimates(panel, series, labels, style)
            panel.axvline(0, color="0.55", linewidth=0.8, linestyle="--", zorder=1)
            y_label = (grouping.label + ", by rank" * (labels is None)) * (j == 0)
            plots.label_axes(panel, grouping.names[j], y_label)
        if ax is None:
            batch_plots.add_note(
                axes[0].figure, [f"predicted effects with {100 * level:g}% limits"]
            )
        return axes if len(axes) > 1 else axes[0]

    @requires(Capability.SCALAR_MEAN)
    def groups(
        self,
        x: str | None = None,
        factor: str | None = None,
        *,
        labels: Sequence[Any] | None = None,
        level: float = 0.95,
        ncols: int | None = None,
        ax: Axes = None,
        **style: Any,
    ) -> np.ndarray:
        """Draw a panel for each group: its data, its curve with a band, and the population's curve.

        The population's curve has effects of zero. Other predictors take the group's mean, or the
        level of its first row.

        Parameters
        ----------
        x : str, optional
            As for `curve`.
        labels : list, optional
            The groups to show; by default the first 36.
        ncols : int, optional
            The number of panels in a row.
        """
        x, index, style = (
            self._choose_x(x),
            self._find_factor(factor),
            styles.read_line_style(style),
        )
        if not (ncols is None or (isinstance(ncols, numbers.Integral) and ncols > 0)):
            raise InputError(f"ncols must be a positive integer, not {ncols!r}.")
        all_labels, codes = self._fit._groups.labels[index], self._fit._groups.codes[index]
        shown, level = _select_groups(all_labels, labels), check_level(level)
        masks, is_factor = [codes == code for code in shown], x in self._predictors.factors
        axes, grids = batch_plots.create_grid(len(shown), ncols, True, True, ax), []
        for panel, mask in zip(axes, masks, strict=True):
            grid, x_values = self._set_up_axis(panel, x, self._count_grid_points(x))
            low, high = x_values[mask].min(), x_values[mask].max()
            inside = np.unique([low, *grid[(low < grid) & (grid < high)], high])
            grids.append(grid if is_factor or low == high else inside)
        data, y = self._create_group_data(x, masks, grids), self._read_response()
        stops = np.cumsum(list(map(len, grids)))[:-1]
        own = np.split(self._fit.predict_interval(data, level=level).to_numpy().T, stops, axis=1)
        population = np.split(self._fit.predict(self._omit_groups(data)), stops)
        for j, (panel, mask) in enumerate(zip(axes, masks, strict=True)):
            grid = np.arange(len(grids[j])) if is_factor else grids[j]
            own_style = {"label": "group", "marker": "_" if is_factor else ""} | style
            batch_plots.draw_curve(panel, (x_values[mask], y[mask]), grid, own[j], own_style)
            panel.plot(grid, population[j], "--", color="0.2", linewidth=1, label="population")
            batch_plots.label_panel(panel, _format_label(all_labels[shown[j]]), "")
        batch_plots.add_legend(axes, None, ax is None)
        if ax is None:
            batch_plots.label_grid(axes, x, self._response)
            notes = [f"{100 * level:g}% confidence bands"]
            notes += [f"{len(shown)} of {len(all_labels):,} groups"] * (
                len(shown) < len(all_labels)
            )
            batch_plots.add_note(axes[0].figure, notes)
        return axes

    def predictive_check(
        self,
        x: str | None = None,
        factor: str | None = None,
        *,
        reps: int = 200,
        level: float = 0.95,
        seed: int | None = 0,
        ax: Axes = None,
    ) -> Axes:
        """Compare the data with pointwise limits from `reps` simulations of the fitted model.

        Without `x`, two panels show the distribution of the response, and the groups' sorted means.
        With the predictor `x`, one panel shows the 10th, 50th and 90th percentiles of the response
        in up to 10 bins, or its mean if it is a proportion.
        """
        x, index = x and self._choose_x(x), self._find_factor(factor)
        tails = (1 - check_level(level)) / 2, (1 + level) / 2
        rows, simulated = simulate_responses(self._fit._uncertainty, reps, seed)
        responses = np.vstack([self._solution.observed.y[rows], simulated])  # the data first
        weights, legend = self._solution.observed.weights[rows], f"{100 * level:g}% of simulations"
        if x:
            ax = get_or_create_axes(ax)
            title = self._draw_binned_check(ax, x, rows, responses, weights, tails, legend)
            return plots.label_axes(ax, x, self._response, title, "")
        axes, label = plots.create_panels(2, ax), self._fit._builder.factors[index].label
        y_label = _draw_distribution_check(axes[0], responses, tails, legend)
        plots.label_axes(axes[0], self._response, y_label, "Responses", "")
        codes = self._fit._groups.codes[index][rows]
        sums = np.array([np.bincount(codes, weights * values) for values in responses])
        means = np.sort(sums / np.bincount(codes, weights), axis=1)
        _draw_check(axes[1], np.arange(means.shape[1]) + 1, means, tails)
        axes[1].locator_params(axis="x", integer=True)
        plots.label_axes(axes[1], f"{label}, by rank", f"Mean {self._response}", "Groups")
        return axes

    def _draw_binned_check(
        self,
        ax: Axes,
        x: str,
        rows: Array,
        responses: Array,
        weights: Array,
        tails: tuple,
        legend: str,
    ) -> str:
        """Return the title."""
        import pandas as pd

        positions = self._set_up_axis(ax, x, _GRID_SIZE)[1][rows]
        is_factor = x in self._predictors.factors
        positions = np.round(positions) if is_factor else positions  # remove the jitter
        distinct, bins = np.unique(positions, return_inverse=True)
        if len(distinct) > _MAX_DISCRETE_VALUES and not is_factor:
            bins = pd.qcut(positions, _BIN_COUNT, labels=False, duplicates="drop")
        masks = [bins == code for code in np.unique(bins)]
        centers = np.array([np.median(positions[mask]) for mask in masks])
        if get_support(self._fit._builder) == (0, 1):
            means = [np.average(responses[:, mask], 1, weights[mask]) for mask in masks]
            _draw_check(ax, centers, np.transpose(means), tails, legend, is_factor)
            return "Observed and simulated means"
        plots.draw_points(ax, positions, responses[0], "0.7", zorder=1)
        values = np.stack([np.percentile(responses[:, m], _PERCENTILES, axis=1) for m in masks], 2)
        for j, percentiles in enumerate(values):
            label, shift = legend if j == 1 else None, 0.12 * (j - 1) * is_factor
            color = plots.get_color(int(j == 1))
            _draw_check(ax, centers + shift, percentiles, tails, label, is_factor, color)
        return "Observed and simulated 10th, 50th and 90th percentiles"

    def _compute_curve(
        self, fixed: dict, count: int, level: float, kind: str = "confidence"
    ) -> Array:
        """The population's prediction limits are those of a response in a new group."""
        if kind == "confidence":
            return super()._compute_curve(fixed, count, level, kind)
        _, weights, counts = self._solution.observed
        columns = {n: np.repeat(v, count, 0) for n, v in self._summarize_rows(counts > 0).items()}
        data = self._omit_groups(self._decode_columns(columns | _broadcast_values(fixed, columns)))
        weight = np.median(weights[counts > 0])
        return self._fit.predict_interval(data, kind, level, weights=weight).to_numpy().T

    def _find_factor(self, factor: str | None) -> int:
        labels = [candidate.label for candidate in self._fit._builder.factors]
        if factor is not None and factor not in labels:
            raise InputError(f"factor must be one of {format_values(labels)}, not {factor!r}.")
        return 0 if factor is None else labels.index(factor)

    @property
    def _group_columns(self) -> set[str]:
        names = {name for factor in self._fit._builder.factors for name in factor.groups}
        return names - set(self._predictors.columns)

    def _omit_groups(self, data: dict[str, Array]) -> dict[str, Array]:
        return {name: values for name, values in data.items() if name not in self._group_columns}

    def _summarize_rows(self, mask: np.ndarray) -> dict[str, np.ndarray]:
        """Return one coded row: the mean of each continuous predictor, and else the first value."""
        predictors, columns = self._predictors, self._solution.table.columns
        row = {name: values[[mask.argmax()]] for name, values in columns.items()}
        for name in set(predictors.numeric) - set(predictors.factors):
            row[name] = columns[name][mask].mean(axis=0, keepdims=True)
        return row

    def _create_group_data(
        self, x: str, masks: list[Array], grids: list[Array]
    ) -> dict[str, Array]:
        """Return the groups' grids in turn, without the labels that vary within a group."""
        columns, rows = self._solution.table.columns, list(map(self._summarize_rows, masks))
        sizes = list(map(len, grids))
        data = {n: np.concatenate([row[n] for row in rows]).repeat(sizes, 0) for n in columns}
        for name in self._group_columns:
            if any(np.ptp(columns[name][mask]) for mask in masks):
                del data[name]
        return self._decode_columns(data | {x: np.concatenate(grids)})

    def _decode_columns(self, columns: dict[str, Array]) -> dict[str, Array]:
        levels = self._solution.table.levels
        return {
            name: np.array(levels[name], object)[v.astype(int).ravel()] if name in levels else v
            for name, v in columns.items()
        }


def _broadcast_values(values: dict[str, Any], columns: dict[str, Array]) -> dict[str, Array]:
    """Return `values`, each for one row or for all, with the shapes of `columns`."""
    shapes = {name: columns[name].shape for name in values}
    return {
        name: np.broadcast_to(np.reshape(values[name], (-1, *shape[1:])), shape)
        for name, shape in shapes.items()
    }


def _format_label(label: Any) -> str:
    if isinstance(label, tuple):
        return ":".join(map(_format_label, label))
    return f"{label:.15g}" if isinstance(label, float) else str(label)


def _select_groups(all_labels: Any, labels: Sequence[Any] | None) -> list[int]:
    if labels is None:
        return list(range(min(len(all_labels), _DEFAULT_PANEL_COUNT)))
    requested = [labels] if isinstance(labels, str) or not np.iterable(labels) else list(labels)
    if not 0 < len(requested) <= _MAX_PANEL_COUNT:
        raise InputError(f"labels must list 1 to {_MAX_PANEL_COUNT} groups, not {len(requested)}.")
    codes = {label: code for code, label in enumerate(all_labels)}
    for label in requested:
        if label not in codes:
            raise InputError(f"There is no group {label!r}. Use {format_values(codes)}.")
    return [codes[label] for label in requested]


def _draw_distribution_check(ax: Axes, responses: Array, tails: tuple, legend: str) -> str:
    """Draw the frequencies of few values, or else the distribution function. Return the label."""
    ordered = np.sort(responses, axis=1)
    values = np.unique(ordered[0])
    is_discrete = len(values) <= _MAX_DISCRETE_VALUES and np.isin(responses, values).mean() > 0.9
    if not is_discrete:
        values = np.unique(np.quantile(ordered[0], np.linspace(0, 1, 200), method="nearest"))
    counts = np.array([np.searchsorted(row, values, "right") for row in ordered])
    if is_discrete:
        counts -= np.array([np.searchsorted(row, values, "left") for row in ordered])
    _draw_check(ax, values, counts / ordered.shape[1], tails, legend, bool(is_discrete))
    return "Fraction of rows" if is_discrete else "Cumulative fraction of rows"


def _draw_check(
    ax: Axes,
    x: Array,
    values: Array,
    tails: tuple[float, float],
    legend: str | None = None,
    is_discrete: bool = False,
    color: str = plots.get_color(0),
) -> None:
    """Draw the first row of `values`, and the quantiles of the others at the `tails`."""
    lower, upper = np.quantile(values[1:], tails, axis=0)
    if is_discrete:
        ax.vlines(x, lower, upper, color=color, alpha=0.35, linewidth=7, label=legend)
    else:
        ax.fill_between(x, lower, upper, color=color, alpha=0.25, linewidth=0, label=legend)
    style = {"marker": "o" if len(x) <= 30 else "", "linestyle": "none" if is_discrete else "-"}
    label = legend and "observed"
    ax.plot(x, values[0], color="black", linewidth=1.1, markersize=3, label=label, **style)
