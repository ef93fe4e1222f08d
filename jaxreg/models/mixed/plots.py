"""The plots of a mixed model, whose `curve` can show the groups of a random term."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from jaxreg.models.mixed.builder import MixedProblemBuilder
from jaxreg.report import plots, styles
from jaxreg.report.canvas import get_or_create_axes
from jaxreg.report.types import Axes
from jaxreg.results.plotting.groups import MAX_CURVES, Grouping, group_rows
from jaxreg.results.plotting.plots import Plots

_GRID_SIZE = 60


class MixedPlots(Plots):
    def curve(
        self,
        x: str | None = None,
        by: str | Sequence[str] | None = None,
        *,
        level: float = 0.95,
        prediction: bool = False,
        adjusted: bool | None = None,
        ax: Axes = None,
        **style: Any,
    ) -> Axes:
        """As for other models, and `by` may also be the grouping column of a random term.

        Then each group's curve includes its predicted effects, under the population's curve. That
        is the default if no fixed factor gets curves and no point is `adjusted`.
        """
        x, builder = self._choose_x(x), cast(MixedProblemBuilder, self._solution.spec.builder)
        columns = [factor.groups[0] for factor in builder.factors if len(factor.groups) == 1]
        columns = [name for name in columns if name not in self._predictors.columns]
        if by is None and columns and not (adjusted or x in self._predictors.factors):
            by = None if group_rows(self._solution, self._predictors, x, None).names else columns[0]
        if not isinstance(by, str) or by not in columns or x in self._predictors.factors:
            options = {"level": level, "prediction": prediction, "adjusted": adjusted, "ax": ax}
            return super().curve(x, by, **options, **style)

        style, ax = styles.read_line_style(style), get_or_create_axes(ax)
        grid, x_values = self._set_up_axis(ax, x, _GRID_SIZE)
        [population] = group_rows(self._solution, self._predictors, x, []).groups
        label = f"{style['label']}: population" if "label" in style else "population"
        population_style = {"color": "black", "label": label, "linewidth": 2.2, "zorder": 5}
        self._draw_curve(
            ax, population.values | {x: grid}, grid, level, prediction, population_style
        )
        count = self._draw_groups(ax, x, by, x_values, style)
        omitted = Grouping(
            (by,), [population] * min(count, MAX_CURVES), count, []
        ).describe_omitted()
        title = self._format_title(level, prediction) + omitted
        return plots.label_axes(ax, x, self._response, title, by)

    def _draw_groups(self, ax: Axes, x: str, by: str, x_values: np.ndarray, style: dict) -> int:
        """Return the number of groups. Other columns take a group's mean, or its first level."""
        import pandas as pd

        table, y = self._solution.rows.table, self._read_response()
        codes, labels = pd.factorize(table.decode_column(by).ravel(), sort=True)
        masks = [codes == code for code in range(min(len(labels), MAX_CURVES))]
        data = {}
        for name, values in table.columns.items():
            if name == x:
                ranges = ((x_values[mask].min(), x_values[mask].max()) for mask in masks)
                data[name] = np.concatenate([np.linspace(*ends, _GRID_SIZE) for ends in ranges])
            elif name in self._predictors.numeric and name not in self._predictors.factors:
                data[name] = np.repeat([values[m].mean(axis=0) for m in masks], _GRID_SIZE, axis=0)
            else:
                first_rows = np.repeat([mask.argmax() for mask in masks], _GRID_SIZE)
                data[name] = table.decode_column(name)[first_rows]
        means = np.reshape(cast(Any, self._fit).predict(data), (-1, _GRID_SIZE))
        shown = [
            int(v) if isinstance(v, float) and v.is_integer() else v for v in labels[:MAX_CURVES]
        ]
        group_styles = styles.list_group_styles(ax, shown, style)
        curves = zip(masks, data[x].reshape(means.shape), means, group_styles, strict=True)
        for mask, grid, mean, group_style in curves:
            plots.draw_points(ax, x_values[mask], y[mask], group_style["color"])
            ax.plot(grid, mean, **{"linewidth": 1.0} | group_style)
        return len(labels)
