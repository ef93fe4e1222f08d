"""Average marginal effects: derivatives of the mean, and differences between levels."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.interface import bind_static
from jaxreg.binding.builder import FunctionForm
from jaxreg.binding.solution import Solution
from jaxreg.errors import InputError, format_values, warn_fit
from jaxreg.families.links import Link
from jaxreg.inference.stages import compute_predictor
from jaxreg.inference.wald import check_finite_numbers, compute_wald_columns
from jaxreg.regression.predictors import Predictor
from jaxreg.report.types import DataFrame
from jaxreg.results.analysis.refits import get_linear_predictor
from jaxreg.results.distribution import get_categories, get_support
from jaxreg.results.predictions.new_rows import NewRows
from jaxreg.results.uncertainty import Uncertainty
from jaxreg.runtime import hardware
from jaxreg.runtime.programs import run_program
from jaxreg.solvers.interfaces import Status
from jaxreg.tracing.derivatives import compute_jvp, differentiate_elementwise
from jaxreg.tracing.staging import traced

_MAX_STEPS = 100  # of a step function
_PROBE_COUNT = 16  # rows that supply the other predictors when a step function is scanned

# From a predictor, the parameters and row weights to the weighted sum of the rows' means: its
# gradient, then its value. A mean with several outputs has a leading axis for them.
type SumMeans = Callable[[Predictor, Array, Array], Array]


class PredictorColumns:
    """`factors` maps each factor or 0/1 column to its codes by level, with the reference first."""

    def __init__(self, solution: Solution) -> None:
        form, table, design = solution.spec.builder.form, solution.table, solution.design
        self.columns = {name: table.columns[name] for name in form.variables}
        self.term_variables = design.term_variables if design else form.variables  # no offsets
        _, weights, counts = solution.observed
        is_proportion = get_support(solution.spec.builder) == (0, 1)
        self.counts = counts * weights if is_proportion or get_categories(solution) else counts
        declared = design.listed_levels if design else {}
        for entry in form.designs or ():
            declared |= entry.design.listed_levels
        types = form.get_column_types() if isinstance(form, FunctionForm) else {}
        integers = [name for name, (_, dtype) in types.items() if dtype != "float64"]
        self.numeric = [n for n in self.columns if n not in (*declared, *integers, *table.levels)]
        self.factors: dict[str, dict[Any, float]] = {}
        for name, values in self.columns.items():
            is_dummy = values.min() == 0 < values.max() and np.all((values == 0) | (values == 1))
            if values.size == len(values) and (is_dummy or name not in self.numeric):
                codes = declared.get(name) or np.unique(values).tolist()
                if name in table.levels:
                    self.factors[name] = {table.levels[name][int(c)]: c for c in codes if c >= 0}
                else:
                    self.factors[name] = {c if c % 1 else int(c): c for c in codes}

    def check_names(self, names: Any) -> list[str]:
        names = list(names) if isinstance(names, Mapping | list | tuple) else [names]
        for name in names:
            if not isinstance(name, str) or name not in self.columns:
                choices = format_values(self.columns)
                raise InputError(f"There is no predictor {name!r}. Use {choices}.")
        return names

    def compute_mean(self, name: str) -> np.ndarray:
        return np.asarray(np.average(self.columns[name], axis=0, weights=self.counts))

    def compute_typical_value(self, name: str) -> np.ndarray | float:
        """Return the mean, or the code of the most frequent level."""
        if name not in self.factors:
            return self.compute_mean(name)
        values = self.columns[name].reshape(-1)
        return max(self.factors[name].values(), key=lambda code: self.counts[values == code].sum())

    def resolve_values(self, name: str, at: Any) -> list[tuple[Any, Any]]:
        """Return (label, value or code) pairs for levels, numbers, "mean" or "sd"."""
        if name in self.factors and name not in self.numeric:
            levels, requested = self.factors[name], np.asarray(at, object).reshape(-1).tolist()
            if not requested or any(level not in levels for level in requested):
                raise InputError(f"The levels of {name!r} are {format_values(levels)}, not {at!r}.")
            return [(level, levels[level]) for level in requested]
        if isinstance(at, str) and at == "mean":
            mean = self.compute_mean(name)
            return [(mean.item() if mean.size == 1 else "mean", mean)]
        if self.columns[name].size > len(self.counts):
            raise InputError(f"The matrix {name!r} can only be set to its 'mean'.")
        if isinstance(at, str) and at == "sd":
            mean, total = self.compute_mean(name).item(), self.counts.sum()
            sd = np.sqrt(self.counts @ (self.columns[name].reshape(-1) - mean) ** 2 / (total - 1))
            at = [mean - sd, mean, mean + sd]
        argument = f"at[{name!r}], unless 'mean' or 'sd',"
        values = check_finite_numbers(argument, at, max(np.size(at), 1))
        return [(value, value) for value in values]


@dataclass(frozen=True)
class SumLinkedMeans:
    """The `SumMeans` of a mean that is the inverse `link` of the predictor."""

    link: Link

    def __call__(self, predictor: Predictor, params: Array, weights: Array) -> Array:
        pair = differentiate_elementwise(self.link.inverse, predictor.evaluate(params))
        mask = weights > 0
        means, slopes = (xp.where(mask, weights * values, 0) for values in pair)
        return xp.append(predictor.compute_jacobian(params, mask).rmatvec(slopes), means.sum())


def tabulate_slopes(
    uncertainty: Uncertainty,
    variables: Any,
    at: Any,
    level: float,
    sum_means: SumMeans,
    title: str,
    outputs: Sequence[Hashable] | None = None,
) -> DataFrame:
    """Implement `Fit.slopes`. `sum_means` must be hashable, and `title` names the response.

    `outputs` labels the outputs of a vector-valued mean, and becomes the first index level.
    """
    import pandas as pd

    solution, predictors = uncertainty.solution, PredictorColumns(uncertainty.solution)
    if not solution.spec.builder.form.rowwise:
        raise InputError("The mean function couples its rows, so it has no slope for a row.")
    if solution.status == Status.SEPARATED:
        advice = " Fit with firth=True." * solution.spec.builder.traits.is_standard_glm
        raise InputError(f"A separated fit has infinite slopes.{advice}")
    names = predictors.check_names(predictors.term_variables if variables is None else variables)
    if not names:
        raise InputError("The model has no predictor to take a slope in.")
    if isinstance(at, str) and at == "mean":
        at = dict.fromkeys(predictors.numeric, "mean")
    if not isinstance(at := {} if at is None else at, Mapping):
        raise InputError(f"at must be 'mean' or a dict such as {{'z': [0, 1]}}, not {at!r}.")
    grid = {name: predictors.resolve_values(name, at[name]) for name in predictors.check_names(at)}
    averager, effects = _Averager(solution, predictors, sum_means), defaultdict(list)
    for name, cell in itertools.product(names, itertools.product(*grid.values())):
        fixed = {column: value for column, (_, value) in zip(grid, cell, strict=True)}
        for label, effect in averager.compute_effects(name, fixed).items():
            effects[label].append(((label, *(key for key, _ in cell)), effect))
    keys, results = zip(*itertools.chain(*effects.values()), strict=True)
    rows, levels = np.stack(results, axis=-2), ["term", *grid]
    if outputs is not None:
        keys, levels = tuple((o, *key) for o in outputs for key in keys), [title, *levels]
        rows = rows.reshape(len(keys), -1)
    gradients, values = rows[:, :-1], rows[:, -1].copy()
    if solution.drops_aliased_columns:
        values[uncertainty.is_inestimable(gradients, of_mean=True)] = np.nan
    columns = compute_wald_columns(values, *uncertainty.propagate(gradients, of_mean=True), level)
    index = pd.MultiIndex.from_tuples(keys, names=levels)
    table = pd.DataFrame(columns, index if levels[1:] else index.get_level_values(0))
    return table if outputs is not None else table.rename_axis(columns=title)


class _Averager:
    """Averages over the rows, with some columns `fixed`. Results are laid out as by `SumMeans`."""

    def __init__(self, solution: Solution, predictors: PredictorColumns, sum_means: SumMeans):
        self._solution, self._predictors = solution, predictors
        self._stage = bind_static(_sum_with_derivative, solution.spec.builder.form, sum_means)
        self._state = jax.tree.map(np.asarray, solution.state)
        self._steps: dict[str, dict[str, float] | None] = {}

    def compute_effects(self, name: str, fixed: dict[str, Any]) -> dict[str, np.ndarray]:
        if levels := self._predictors.factors.get(name):
            return self._compare_levels(name, levels, fixed)
        shape = self._predictors.columns[name].shape[1:]
        tangents = np.eye(int(np.prod(shape))).reshape(-1, *shape)
        slopes = [self._average(fixed, {name: tangent})[1] for tangent in tangents]
        if len(tangents) > 1:
            return {f"{name}[{j}]": slope for j, slope in enumerate(slopes)}
        steps = None if slopes[0].any() else self._get_steps(name, tangents[0])
        if steps:
            return self._compare_levels(name, steps, fixed)
        return {name: slopes[0] if steps is None else slopes[0] * np.nan}

    def _compare_levels(self, name: str, levels: dict, fixed: dict) -> dict[str, np.ndarray]:
        means = {key: self._average({**fixed, name: code}, {})[0] for key, code in levels.items()}
        base, *others = levels
        return {f"{name}[{key} - {base}]": means[key] - means[base] for key in others}

    def _get_steps(self, name: str, tangent: np.ndarray) -> dict[str, float] | None:
        """Return `_find_steps` if the derivative in `name` is zero in every row, and else None."""
        if name not in self._steps:
            counts = self._predictors.counts
            generic_weights = counts * (1 + np.arange(len(counts)) ** 0.5 % 1)  # nothing cancels
            is_smooth = self._average({}, {name: tangent}, generic_weights)[1].any()
            self._steps[name] = None if is_smooth else _find_steps(self._solution, name)
        return self._steps[name]

    def _average(self, fixed: dict, tangents: dict, counts: np.ndarray | None = None) -> np.ndarray:
        """Return the average mean, and its derivative along the columns' `tangents`."""
        solution, columns, total = self._solution, self._predictors.columns, np.zeros(())
        if counts is None:
            counts = np.ones(1) if len(fixed) == len(columns) else self._predictors.counts
        block_size = hardware.choose_block_rows(solution.spec.fit_options.size)
        block_size = min(hardware.round_up_rows(solution.row_count), block_size)
        zeros = {name: np.zeros(values.shape[1:]) for name, values in columns.items()}
        tangents = jax.tree.map(np.asarray, zeros | tangents)
        for start in range(0, len(counts), block_size):
            rows = np.arange(start, start + block_size)
            block = {name: values.take(rows, 0, mode="clip") for name, values in columns.items()}
            for name, value in fixed.items():
                block[name][:] = value
            weights = counts.take(rows, mode="clip") * (rows < len(counts))
            inputs = block, tangents, weights, self._state, solution.coefficients
            total = total + np.asarray(run_program(self._stage, inputs))
        return np.asarray(total / counts.sum())


@traced
def _sum_with_derivative(form: Any, sum_means: SumMeans, inputs: tuple) -> Array:
    columns, tangents, weights, state, params = inputs

    def sum_shifted(step: Array) -> Array:
        shifted = {name: values + step * tangents[name] for name, values in columns.items()}
        return sum_means(form.build_predictor(shifted, state, xp), params, weights)

    zero = xp.zeros(())
    return xp.stack([sum_shifted(zero), compute_jvp(sum_shifted, zero, zero + 1)])


def _find_steps(solution: Solution, name: str) -> dict[str, float]:
    """For a mean that is a step function of `name`, return a value in each constant range.

    The keys are labels such as "[20, 64]". The result is empty, with a warning, unless there are 2
    to `_MAX_STEPS` ranges that do not depend on the other columns.
    """
    predictors = solution.table.columns
    values, patterns = np.unique(predictors[name]), []
    for row in np.unique(np.linspace(0, solution.row_count - 1, _PROBE_COUNT).astype(int)):
        columns = {key: column[[row] * len(values)] for key, column in predictors.items()}
        columns[name] = values.reshape(columns[name].shape)
        probe = NewRows.from_columns(solution, columns, len(values))
        if solution.design and solution.spec.names != solution.design.names:  # several outputs
            outputs = np.column_stack(get_linear_predictor(probe.build_problem(slice(None))).blocks)
        else:
            outputs = probe.run_stage(compute_predictor, (solution.coefficients, None))[1][:, None]
        is_jump = np.abs(np.diff(outputs, axis=0)) > 1e-13 * np.abs(outputs).max(axis=0)
        patterns.append(np.flatnonzero(is_jump.any(axis=1)))
    jumps = max(patterns, key=len)
    if not (0 < len(jumps) < _MAX_STEPS and all(np.isin(other, jumps).all() for other in patterns)):
        warn_fit(
            f"The mean is a step function of {name!r}, but does not have 2 to {_MAX_STEPS} steps "
            "that all rows share, so its slope is NaN. Compare predictions instead."
        )
        return {}
    lows, highs = values[np.append(0, jumps + 1)], values[np.append(jumps, -1)]
    return {_format_range(low, high): low for low, high in zip(lows, highs, strict=True)}


def _format_range(low: float, high: float) -> str:
    """Use enough digits to distinguish the two limits."""
    if low == high:
        return f"{low:.15g}"
    digits = 5 + max(int(np.log10(max(abs(low), abs(high)) / (high - low))), 0)
    return f"[{low:.{digits}g}, {high:.{digits}g}]"
