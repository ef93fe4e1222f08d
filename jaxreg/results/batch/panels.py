"""The data and the fitted curves of some data sets of a batch, ready to be drawn."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.binding.batch_solution import FittedChunk
from jaxreg.binding.builder import Columns
from jaxreg.data.observations import COMPONENT_COLUMN
from jaxreg.errors import InputError, format_values
from jaxreg.report.axis_scales import AxisScale
from jaxreg.report.plots import COLORS
from jaxreg.results.batch.predictions import ChunkRows
from jaxreg.results.predictions.new_rows import NewRows, is_function_of_time

_GRID_SIZE = 120  # points of a curve
_MAX_CURVES = 12  # in one panel


class Panel(NamedTuple):
    """The complete rows of one data set."""

    columns: Columns
    y: np.ndarray  # NaN in rows that do not count
    weight: float  # of a typical row
    row_mask: np.ndarray  # true for those rows


class PanelData:
    """Reads the data sets at `indices`, and chooses their axis and their groups of rows."""

    def __init__(self, fits: Any, indices: np.ndarray, x: str | None, by: str | None) -> None:
        self._fits, self._indices, self._spec = fits, indices, fits._batch.spec
        self._table = fits._batch.datasets.get_table(0)
        self._mask = np.isin(np.arange(len(fits)), indices)
        self.panels = [self._read_panel(index) for index in indices]
        self.image_shape = self._find_image_shape() if x is None and by is None else None
        self.x = self._choose_x(x)
        self.by = self._choose_by(by)
        self.groups = self._list_groups()
        values = np.concatenate([self.get_x(panel) for panel in self.panels])
        is_numeric = len(values) and self.x not in self._table.levels
        self.scale = AxisScale.choose(values) if is_numeric else AxisScale("linear")

    @property
    def x_levels(self) -> tuple | None:
        return self._table.levels.get(self.x)

    @property
    def by_title(self) -> str | None:
        return None if self.by == COMPONENT_COLUMN else self.by

    def get_images(self, position: int, fitted: np.ndarray | None) -> tuple[np.ndarray, Any]:
        """Return a panel's response and its `fitted` values, if any, in the `image_shape`."""
        panel = self.panels[position]
        images = np.full((2, len(panel.row_mask)), np.nan)
        images[0, panel.row_mask], images[1, panel.row_mask] = (
            panel.y,
            np.nan if fitted is None else fitted,
        )
        image, fitted_image = images.reshape(2, *self.image_shape or ())
        return image, None if fitted is None else fitted_image

    def get_x(self, panel: Panel) -> np.ndarray:
        return panel.columns[self.x].reshape(-1)

    def select_rows(self, panel: Panel, code: float | None) -> np.ndarray:
        """Return the mask of the rows of one of the `groups`."""
        if self.by is None:
            return np.ones(len(panel.y), bool)
        return panel.columns[self.by].reshape(-1) == code

    @property
    def has_curves(self) -> bool:
        """False if the mean is only defined at the rows, or depends on further predictors."""
        form, solution = self._spec.builder.form, self._fits._solution
        if (
            set(form.variables) - {self.x, self.by}
            or self.x_levels
            or self.x not in self._real_names
        ):
            return False
        if self._fits._has_conditional_means:
            return False
        return (
            form.rowwise
            or not solution.solved_mask.any()
            or is_function_of_time(solution.representative)
        )

    def compute_fitted(self) -> dict[int, np.ndarray]:
        """Return the fitted values of each solved data set, by its index."""

        def describe(chunk: FittedChunk) -> dict[int, np.ndarray]:
            described = self._fits._describe(chunk)
            rows = zip(chunk.indices, described.fitted, described.row_mask, strict=True)
            return {index: fitted[row_mask] for index, fitted, row_mask in rows}

        parts = self._fits._solution.map_chunks(describe, self._mask)
        return {index: fitted for part in parts for index, fitted in part.items()}

    def compute_curves(self, kind: str | None, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the grids by panel, group and point, and the means and their limits in a further
        second axis. Without a `kind` of interval, the limits are NaN."""
        fits, order = self._fits, np.argsort(self._indices)
        grids = np.array(
            [[self._create_grid(p, code) for code in self.groups] for p in self.panels]
        )
        values = np.full((len(grids), 3, grids[0].size), np.nan)
        if not fits._solution.solved_mask[self._indices].any():
            return grids, values.reshape(len(grids), 3, *grids.shape[1:])
        flat_grids, weights = (
            grids.reshape(len(grids), -1),
            np.array([[p.weight] for p in self.panels]),
        )
        common = (
            {self.by: np.repeat(list(self.groups), _GRID_SIZE).astype(float)} if self.by else {}
        )
        columns, representative = common | {self.x: flat_grids[0]}, fits._solution.representative
        rows = NewRows.from_columns(representative, columns, grids[0].size).retrace()
        template = ChunkRows.from_new_rows(rows)._replace(common=common)

        def predict(chunk: FittedChunk) -> None:
            slots = order[np.searchsorted(self._indices[order], chunk.indices)]
            arguments = (
                fits._create_uncertainty(chunk),
                template._replace(own={self.x: flat_grids[slots]}),
            )
            if kind is None:
                values[slots, 0] = fits._predict_means(*arguments)
            else:
                limits = fits._predict_limits(*arguments, kind, level, weights[slots])
                values[slots] = limits.swapaxes(0, 1)

        fits._solution.map_chunks(predict, self._mask, grids[0].size)
        return grids, values.reshape(len(grids), 3, *grids.shape[1:])

    def _create_grid(self, panel: Panel, code: float | None) -> np.ndarray:
        x = self.get_x(panel)[self.select_rows(panel, code)]
        x = x if len(x) else self.get_x(panel)
        low, high = (x.min(), x.max()) if len(x) else (1, 1)
        return self.scale.create_grid(low, high, _GRID_SIZE)

    @np.errstate(all="ignore")
    def _read_panel(self, index: int) -> Panel:
        builder, columns = self._spec.builder, self._fits._batch.datasets.copy_table(index).columns
        masks = [np.isfinite(v).all(axis=tuple(range(1, v.ndim))) for v in columns.values()]
        row_mask = np.all(masks, axis=0)
        columns = {name: values[row_mask] for name, values in columns.items()}
        if not row_mask.any():
            return Panel(columns, np.empty(0), 1.0, row_mask)
        state = builder.learn_state(self._spec.mean.constants, columns, np)
        dataset = builder.build_dataset(columns, state, np)
        is_counted = (
            np.ones(len(dataset.y), bool)
            if dataset.frequencies is None
            else dataset.frequencies > 0
        )
        has_weights = dataset.weights is not None and is_counted.any()
        weight = np.median(dataset.weights[is_counted]) if has_weights else 1.0
        return Panel(columns, np.where(is_counted, dataset.y, np.nan), float(weight), row_mask)

    @property
    def _vector_names(self) -> list[str]:
        form, columns = self._spec.builder.form, self._table.columns
        names = (name for name in form.variables if name != COMPONENT_COLUMN)
        return [name for name in names if columns[name].size == len(columns[name])]

    @property
    def _real_names(self) -> list[str]:
        """The predictors that can take any value between the observed ones."""
        form, design = self._spec.builder.form, self._spec.design
        types = {} if design else form.get_column_types()
        discrete = {
            *self._table.levels,
            form.group_column,
            *(design.listed_levels if design else ()),
        }
        discrete |= {name for name, (_, dtype) in types.items() if dtype != "float64"}
        return [name for name in self._vector_names if name not in discrete]

    def _find_image_shape(self) -> tuple[int, ...] | None:
        layout = self._table.layout
        is_image = layout and len(layout.shape) == 2 and layout.component_count == 1
        return layout.shape if is_image else None

    def _choose_x(self, x: str | None) -> str:
        if not (names := self._vector_names):
            raise InputError("There is no single column to plot along. Use plot.params().")
        if x is not None and x not in names:
            raise InputError(f"x must be a predictor, one of {format_values(names)}; got {x!r}.")
        arguments = getattr(self._spec.builder.form.designs, "argument_names", ())
        return x or min(self._real_names or names, key=lambda name: name not in arguments)

    def _choose_by(self, by: str | None) -> str | None:
        """The default is the response, the column of `separate`, or the only other predictor if it
        has few values."""
        form, others = self._spec.builder.form, [n for n in self._vector_names if n != self.x]
        if by is not None and by not in others:
            raise InputError(
                f"by must be another predictor, one of {format_values(others)}; got {by!r}."
            )
        if by is not None or COMPONENT_COLUMN in form.variables:
            return by or COMPONENT_COLUMN
        if form.group_column in others:
            return form.group_column
        return (
            others[0]
            if len(others) == 1 and len(self._list_codes(others[0])) <= len(COLORS)
            else None
        )

    def _list_codes(self, name: str) -> np.ndarray:
        return np.unique(np.concatenate([panel.columns[name].reshape(-1) for panel in self.panels]))

    def _list_groups(self) -> dict[Any, Any]:
        """Return the label of each value of `by`."""
        if self.by is None or not len(codes := self._list_codes(self.by)):
            return {None: None}
        if len(codes) > _MAX_CURVES:
            raise InputError(
                f"Column {self.by!r} has {len(codes):,} values, and a panel shows at most "
                f"{_MAX_CURVES} curves. Use fits[key].plot.curve()."
            )
        is_component = self.by == COMPONENT_COLUMN
        levels = (
            self._table.layout.component_names if is_component else self._table.levels.get(self.by)
        )
        return {code: levels[int(code)] if levels else f"{code:g}" for code in codes.tolist()}
