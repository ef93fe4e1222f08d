"""`predict_inverse` and `estimate_effective_dose`: their arguments, curves and tables."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from jaxreg.backends.chunks import split_range
from jaxreg.binding.pandas_labels import create_frame
from jaxreg.binding.solution import Solution
from jaxreg.data.observations import COMPONENT_COLUMN
from jaxreg.errors import InputError, format_list, format_values, warn_fit
from jaxreg.inference import inversion
from jaxreg.inference.curve_scan import CurveScan
from jaxreg.inference.inversion import Inversion, Outcome
from jaxreg.inference.stages import compute_predictor_and_gradient
from jaxreg.inference.wald import check_finite_numbers, check_level
from jaxreg.report.types import DataFrame, Index
from jaxreg.results.distribution import get_link
from jaxreg.results.predictions.intervals import invert_link, resolve_new_weights
from jaxreg.results.predictions.new_rows import NewRows, has_several_origins, is_function_of_time
from jaxreg.results.predictions.slopes import PredictorColumns
from jaxreg.results.predictions.time_grids import separate_equal_times
from jaxreg.results.uncertainty import Uncertainty

COLUMNS = Inversion._fields[:3]
_COUPLED_ROW_COUNT = 512  # of every call of a mean that couples its rows, which is traced for it
_MAX_CASES, _MAX_TARGETS = 1024, 16384  # in one block

type RowReader = Callable[[Any, dict[str, Any]], NewRows | None]


class Predictions(Protocol):
    """Those of some data sets. `x` replaces a column of `rows`, and has a row for each data set.
    So has the result, in which any other axes follow those of `x`."""

    def compute_means(self, rows: NewRows, name: str, x: np.ndarray) -> np.ndarray: ...
    def compute_limits(self, rows: NewRows, name: str, x: np.ndarray, *options: Any) -> Any: ...
    def linearize(self, rows: NewRows, name: str, x: np.ndarray) -> tuple[Any, Any]: ...
    def propagate(self, gradients: np.ndarray) -> tuple[Any, Any, Any]: ...


@dataclass(frozen=True)
class Query:
    """The values to invert. A case is one set of values of the other predictors, so one curve."""

    solution: Solution
    read_rows: RowReader
    predictor: str
    cases: Mapping[str, np.ndarray]  # the keyword columns, with an entry for each case
    weights: np.ndarray  # of each case's new response
    targets: np.ndarray  # by case; responses if there is a `kind`, and else fractions
    index: Index  # of the flattened `targets`
    kind: str | None
    level: float
    bounds: np.ndarray

    def solve(self, predictions: Predictions, ranges: np.ndarray) -> np.ndarray:
        """Return the fields of `Inversion` by data set and target. See `CurveScan` for `ranges`."""
        shape, is_rowwise = self.targets.shape, self.solution.spec.builder.form.rowwise
        results, requested = np.empty((len(ranges), *shape, 4)), self.bounds[:, None, None]
        bounds = np.broadcast_to(requested, (2, len(ranges), 1))
        if not is_rowwise:  # a solver inside the function may never finish at a distant time
            bounds = np.where(np.isfinite(bounds), bounds, ranges.T[:2, :, None])
        for cases in split_range(shape[0], _MAX_CASES if is_rowwise else 1):
            curves = _Curves(self, predictions, cases, ranges)
            extents = ranges.repeat(curves.case_count, 0), bounds.repeat(curves.case_count, 1)
            scan = CurveScan(curves.compute_means, *extents)
            for values in split_range(shape[1], _MAX_TARGETS // curves.case_count):
                targets = np.tile(self.targets[cases, values], (len(ranges), 1))
                block = np.stack(self._solve_block(scan, curves, targets), axis=-1)
                results[:, cases, values] = block.reshape(len(ranges), curves.case_count, -1, 4)
        results = results.reshape(len(ranges), -1, 4)
        limits = np.moveaxis(results[..., 1:3], 2, 0)
        np.copyto(limits, requested, where=limits == bounds)
        return results

    def describe_failures(self, outcomes: np.ndarray) -> dict[Outcome, str]:
        """Return a sentence for each failure in `outcomes`, whose last axis is of targets."""
        name, argument = self.predictor, "y" if self.kind else "fraction"
        causes = {
            Outcome.UNREACHED: f"The curve does not reach {argument} = {{}} at any {name}.",
            Outcome.AMBIGUOUS: f"The curve is not monotone, and reaches {argument} = {{}} at "
            f"several values of {name}. Choose a branch with bounds=(low, high).",
            Outcome.NO_SPAN: f"The curve has no span for {argument} = {{}}: it lacks an asymptote, "
            f"or ends where it begins. Give the range of {name} as bounds=(low, high), or use "
            "predict_inverse.",
            Outcome.UNDETERMINED: f"The {name} at {argument} = {{}} depends on parameters that the "
            "data do not determine; see the status.",
        }
        targets, messages = np.broadcast_to(self.targets.ravel(), outcomes.shape), {}
        for outcome, cause in causes.items():
            if len(values := np.unique(targets[(outcomes == outcome) & ~np.isnan(targets)])):
                messages[outcome] = cause.replace("{}", format_list(values, 5, "{:g}".format), 1)
        return messages

    def _solve_block(self, scan: CurveScan, curves: "_Curves", targets: np.ndarray) -> Inversion:
        if self.kind is None:
            arguments = curves.compute_gradients, curves.propagate, targets, self.level
            return inversion.compute_effective_doses(scan, *arguments)
        design = self.solution.design
        is_linear = design is not None and not design.smooths
        return inversion.invert_intervals(scan, curves.compute_limits, targets, is_linear)


class _Curves:
    """Some cases of a query in each data set, as functions of arrays with a row for each pair."""

    def __init__(self, query: Query, predictions: Predictions, cases: slice, ranges: np.ndarray):
        self._query, self._predictions, self._ranges = query, predictions, ranges
        self._keywords = {name: values[cases] for name, values in query.cases.items()}
        self._weights = query.weights[cases]
        self.case_count, self._is_rowwise = (
            len(self._weights),
            query.solution.spec.builder.form.rowwise,
        )
        count = self.case_count if self._is_rowwise else _COUPLED_ROW_COUNT
        observed = query.solution.table.columns[query.predictor]
        x = np.linspace(observed.min(), observed.max(), count)
        columns = {name: np.resize(values, count) for name, values in self._keywords.items()}
        self._rows = _read_complete_rows(query.read_rows, columns | {query.predictor: x})

    def compute_means(self, x: np.ndarray) -> np.ndarray:
        return self._evaluate(self._predictions.compute_means, x)

    def compute_limits(self, x: np.ndarray) -> np.ndarray:
        def compute(rows: NewRows, name: str, x: np.ndarray) -> np.ndarray:
            weights = self._weights.repeat(rows.row_count // self.case_count)
            options = self._query.kind, self._query.level, weights
            return self._predictions.compute_limits(rows, name, x, *options)

        return np.moveaxis(self._evaluate(compute, x), -1, 0)

    def compute_gradients(self, x: np.ndarray) -> np.ndarray:
        def compute(rows: NewRows, name: str, x: np.ndarray) -> np.ndarray:
            eta, gradients = self._predictions.linearize(rows, name, x)
            slopes = invert_link(get_link(self._query.solution.spec.builder), eta.ravel())[1]
            return gradients * slopes.reshape(*eta.shape, 1)

        return self._evaluate(compute, x)

    def propagate(self, gradients: np.ndarray) -> tuple[np.ndarray, ...]:
        by_dataset = gradients.reshape(len(self._ranges), -1, gradients.shape[2])
        arrays = np.broadcast_arrays(*self._predictions.propagate(by_dataset))
        return tuple(array.reshape(gradients.shape[:2]) for array in arrays)

    @np.errstate(all="ignore")
    def _evaluate(self, function: Callable, x: np.ndarray) -> np.ndarray:
        name, count = self._query.predictor, x.shape[1]
        if not self._is_rowwise:
            parts = split_range(count, _COUPLED_ROW_COUNT - 1)
            evaluate = partial(self._evaluate_in_order, function)
            return np.concatenate([evaluate(x[:, part]) for part in parts], axis=1)
        columns = {key: values.repeat(count, 0) for key, values in self._rows.columns.items()}
        keywords = {key: values.repeat(count) for key, values in self._keywords.items()}
        size = self.case_count * count
        changes: Any = {"complete": np.arange(size), "row_count": size, "source": (None, keywords)}
        rows = replace(self._rows, columns=columns, **changes)
        values = function(rows, name, x.reshape(-1, size))
        return values.reshape(*x.shape, *values.shape[2:])

    def _evaluate_in_order(self, function: Callable, x: np.ndarray) -> np.ndarray:
        """An ODE solver needs sorted times, and may take the first as that of the initial state."""
        padding = self._ranges[:, :1].repeat(_COUPLED_ROW_COUNT - x.shape[1], axis=1)
        order = (times := np.hstack([x, padding])).argsort(axis=1)
        times = separate_equal_times(np.take_along_axis(times, order, 1), self._ranges[:, 1:2])
        values = function(self._rows, self._query.predictor, times)
        return values[np.arange(len(x))[:, None], order.argsort(axis=1)[:, : x.shape[1]]]


def read_query(
    solution: Solution,
    read_rows: RowReader,
    values: Any,
    kind: str | None,
    level: float,
    bounds: Any,
    weights: Any,
    keywords: Mapping[str, Any],
) -> Query:
    """Validate the arguments of `predict_inverse`, or without a `kind` of the effective dose."""
    argument, level = "y" if kind else "fraction", check_level(level)
    targets, labels = _read_targets(argument, values)
    if kind is None and not np.all((targets > 0) & (targets < 1)):
        raise InputError(f"fractions must lie between 0 and 1, such as 0.5, not {values!r}.")
    if weights is not None and kind != "prediction":
        raise InputError("weights requires kind='prediction': the mean does not depend on it.")
    predictor, factors = _choose_predictor(solution, keywords)
    columns = {name: np.ravel(column) for name, column in keywords.items()}
    if weights is not None:
        weights = check_finite_numbers("weights", weights, len(targets))
    for name, column in columns.items():
        if len(column) not in (1, len(targets)):
            expected = f"one value, or one for each of the {len(targets)} values of {argument}"
            raise InputError(f"{name} must have {expected}; it has {len(column)}.")
    width = max(map(np.size, [weights, *columns.values()]))
    combinations = list(itertools.product(*factors.values()))
    count = len(combinations) * width
    cases = {name: np.resize(column, count) for name, column in columns.items()}
    for name, levels in zip(factors, zip(*combinations, strict=True), strict=True):
        cases[name] = _create_column(levels).repeat(width)
    bounds = _read_bounds(solution, predictor, bounds)
    new_weights: Any = 1.0 if weights is None else np.resize(weights, count)
    if kind == "prediction":
        first = solution.table.columns[predictor].ravel()[0]
        form = solution.spec.builder.form
        source = NewRows(solution, form, solution.state, {}, np.arange(count), count)
        source = replace(source, source=(None, cases | {predictor: np.full(count, first)}))
        new_weights = resolve_new_weights(
            solution, source, None if weights is None else new_weights
        )
    by_case = np.tile(targets, len(combinations)).reshape(count, -1)
    index = _create_index(factors, labels)
    arguments = np.resize(new_weights, count), by_case, index, kind, level, bounds
    return Query(solution, read_rows, predictor, cases, *arguments)


def compute_range(x: Any, mask: Any, xp: Any) -> Any:
    """Return the lowest, the highest and the smallest positive `x` in the rows of `mask`."""
    x = x.reshape(-1)
    low, high = xp.min(xp.where(mask, x, np.inf)), xp.max(xp.where(mask, x, -np.inf))
    return xp.stack([low, high, xp.min(xp.where(mask & (x > 0), x, np.inf))])


def tabulate_inversion(fit: Any, query: Query) -> DataFrame:
    """Return the table for a `Fit`. Raise if no curve has a result without `bounds`."""
    solution, predictions = query.solution, _FitPredictions(fit, fit._uncertainty)
    x = solution.table.columns[query.predictor]
    ranges = compute_range(x, solution.observed.counts > 0, np)[None]
    results = query.solve(predictions, ranges)[0]
    messages = query.describe_failures(outcomes := results[:, 3])
    for outcome in (Outcome.AMBIGUOUS, Outcome.NO_SPAN):
        if outcome in messages and np.all(outcomes != Outcome.SOLVED):
            raise InputError(messages[outcome])
    if messages:
        warn_fit(f"{' '.join(messages.values())} Those estimates are NaN.")
    return create_frame(results[:, :3], query.index, COLUMNS).rename_axis(columns=query.predictor)


@dataclass(frozen=True)
class _FitPredictions:
    """It uses the hooks of a `Fit`, so that it follows the model's own intervals."""

    fit: Any
    uncertainty: Uncertainty

    def compute_means(self, rows: NewRows, name: str, x: np.ndarray) -> np.ndarray:
        return self.fit._predict_means(_replace_column(rows, name, x))[None]

    def compute_limits(self, rows: NewRows, name: str, x: np.ndarray, *options: Any) -> np.ndarray:
        return self.fit._predict_limits(_replace_column(rows, name, x), *options)[1:].T[None]

    def linearize(self, rows: NewRows, name: str, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        params, rows = (rows.solution.coefficients, None), _replace_column(rows, name, x)
        eta, gradients = rows.run_stage(compute_predictor_and_gradient, params)[1]
        return eta[None], gradients[None]

    def propagate(self, gradients: np.ndarray) -> tuple[Any, Any, Any]:
        is_inestimable = self.uncertainty.is_inestimable(gradients[0], of_mean=True)
        return *self.uncertainty.propagate(gradients[0], of_mean=True), is_inestimable


def _replace_column(rows: NewRows, name: str, x: np.ndarray) -> NewRows:
    columns = {**rows.columns, name: x.reshape(rows.columns[name].shape)}
    return replace(rows, columns=columns, source=(None, {**rows.source[1], name: x[0]}))


def _read_complete_rows(read_rows: RowReader, columns: dict[str, np.ndarray]) -> NewRows:
    rows = read_rows(None, columns)
    assert rows
    if len(rows.complete) < rows.row_count:
        raise InputError(f"The values of {format_values(list(columns)[:-1])} cannot be missing.")
    return rows


def _read_targets(argument: str, values: Any) -> tuple[np.ndarray, Index]:
    """Return the values, and their labels: the index of a Series, or else the values."""
    import pandas as pd

    try:
        targets = np.atleast_1d(np.asarray(values).astype(float, casting="same_kind"))
    except (TypeError, ValueError):
        targets = np.empty(0)
    if targets.ndim != 1 or not len(targets) or np.isinf(targets).any():
        raise InputError(f"{argument} must be a finite number or a list of them, not {values!r}.")
    return targets, values.index if isinstance(values, pd.Series) else pd.Index(
        targets, name=argument
    )


def _choose_predictor(solution: Solution, keywords: Mapping) -> tuple[str, dict[str, list]]:
    """Return the one numeric predictor without a keyword, and the levels of such factors."""
    if COMPONENT_COLUMN in solution.table.columns:
        raise InputError("An inverse needs one real response, not several or a complex one.")
    predictors = PredictorColumns(solution)
    free = [name for name in predictors.columns if name not in keywords]
    numeric = [name for name in free if name not in predictors.factors]
    numeric = numeric or [name for name in free if name in predictors.numeric]
    if len(numeric) != 1:
        remedy = "Give all but one as keywords" if numeric else "Leave one out of the keywords"
        raise InputError(
            f"An inverse needs exactly one numeric predictor to solve for; there are "
            f"{format_values(numeric)}." + f" {remedy}." * bool(predictors.numeric)
        )
    if predictors.columns[name := numeric[0]].size > solution.row_count:
        raise InputError(f"Column {name!r} is a matrix, so a response does not determine it.")
    levels = predictors.factors | solution.table.levels  # a batch's levels are those of all members
    return name, {other: list(levels[other]) for other in free if other != name}


def _read_bounds(solution: Solution, predictor: str, bounds: Any) -> np.ndarray:
    try:
        pairs = zip((None, None) if bounds is None else bounds, (-np.inf, np.inf), strict=True)
        ends = np.array([default if end is None else end for end, default in pairs], float)
    except (TypeError, ValueError):
        ends = np.zeros(2)
    if ends.shape != (2,) or not ends[0] < ends[1]:
        raise InputError(
            f"bounds must be (low, high) with low < high and None for an open end, not {bounds!r}."
        )
    if solution.spec.builder.form.rowwise:
        return ends
    if not is_function_of_time(solution):
        raise InputError(
            f"The mean function couples its rows, so it is no function of {predictor} alone."
        )
    if has_several_origins(solution, predictor):
        raise InputError(
            f"The mean function takes its first {predictor} as the initial time, which differs "
            "between the groups. Use a constant initial time in the function."
        )
    if -np.inf < ends[0] < (first := solution.table.columns[predictor].min()):
        raise InputError(
            f"bounds cannot begin before the first {predictor}, {first:g}, because a mean function "
            "that couples its rows may take that as its origin."
        )
    return ends


def _create_column(labels: tuple) -> np.ndarray:
    is_uniform = len(set(map(type, labels))) == 1 and np.isscalar(labels[0])
    return np.array(labels) if is_uniform else np.fromiter(labels, object)


def _create_index(factors: Mapping[str, list], labels: Index) -> Index:
    import pandas as pd

    if not factors:
        return labels
    return pd.MultiIndex.from_product([*factors.values(), labels], names=[*factors, labels.name])
