"""Reading new rows as the fit read its own, and evaluating the fitted mean on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from jaxreg.arrays.types import PyTree
from jaxreg.backends.blockwise import create_backend
from jaxreg.binding.builder import Columns, FormulaForm, FunctionForm, ProblemBuilder
from jaxreg.binding.mean_function import get_column_types, trace_for_rows
from jaxreg.binding.signature import Signature
from jaxreg.binding.solution import Solution
from jaxreg.core.dataset import Dataset
from jaxreg.data.column_lookup import is_column, list_column_names
from jaxreg.data.expressions import list_variables
from jaxreg.data.table import Table, read_table, require_numeric
from jaxreg.errors import InputError
from jaxreg.families.builtin import FAMILIES
from jaxreg.inference.stages import compute_means
from jaxreg.regression.problem import RegressionProblem
from jaxreg.report.types import Index
from jaxreg.results.distribution import get_link
from jaxreg.results.predictions.time_grids import separate_equal_times
from jaxreg.results.uncertainty import get_detail
from jaxreg.solvers.interfaces import Status
from jaxreg.tracing.foreign.closures import uses_ode_solver

_SOLVER_TOLERANCE = 1e-3  # relative; an ODE solver's steps may depend on its output times


@dataclass(frozen=True)
class NewRows:
    """Rows to predict. `columns` holds only the complete ones, coded as the fit's were."""

    solution: Solution
    form: FormulaForm | FunctionForm
    state: PyTree
    columns: Mapping[str, np.ndarray]
    complete: np.ndarray  # the indices of those rows among all `row_count`
    row_count: int
    index: Index | None = None
    source: tuple[Any, Mapping[str, Any]] = (None, {})  # the user's table and keywords
    origin_name: str | None = None  # the time column, if its first value is an ODE's initial time

    @classmethod
    def read(cls, solution: Solution, mean: Any, data: Any, keywords: Mapping) -> "NewRows":
        builder, form, state = solution.spec.builder, solution.spec.builder.form, solution.state
        is_array = isinstance(data, np.ndarray | jax.Array | list) or is_column(data)
        if is_array and len(form.variables) == 1:
            data = {form.variables[0]: data}
        source = data, keywords
        if data is None and not form.variables:  # the keywords give only the number of rows
            data = keywords
        unused = {*builder.weighting.columns, *solution.rows.table.columns} - set(form.variables)
        keywords = {name: values for name, values in keywords.items() if name not in unused}
        full = read_table(data, keywords, form.variables)
        complete = np.delete(np.arange(full.row_count), full.find_missing_rows())
        table = full.take(complete) if len(complete) < full.row_count else full
        columns = table.columns
        if len(complete) and isinstance(form, FormulaForm):
            columns = form.design.recode(table)
        elif len(complete) and isinstance(form, FunctionForm):
            columns = _check_function_columns(form, form.recode_table(table))
        rows = cls(solution, form, state, columns, complete, full.row_count, full.index, source)
        return rows if form.rowwise or not len(complete) else _prepare_times(rows)

    @classmethod
    def fitted(cls, solution: Solution) -> Self:
        """Return the rows that were fitted."""
        rows = cls.from_columns(solution, solution.table.columns, solution.row_count)
        return replace(rows, index=solution.rows.labels)

    @classmethod
    def from_columns(cls, solution: Solution, columns: Columns, count: int) -> Self:
        """Return `count` complete rows from columns that are already coded."""
        form = solution.spec.builder.form
        return cls(solution, form, solution.state, columns, np.arange(count), count)

    def retrace(self) -> Self:
        """Return the rows with a form for their number, if the mean couples its rows."""
        solution, row_count = self.solution, len(self.complete)
        if self.form.rowwise:
            return self
        assert isinstance(self.form, FunctionForm)
        assert solution.spec.mean.signature
        retrace = partial(_retrace_mean, solution, solution.spec.mean.signature)
        form, state = self.form.resize(self.state, self.columns, row_count, retrace)
        return replace(self, form=form, state=state)

    def build_problem(self, rows: slice | np.ndarray) -> RegressionProblem:
        """Return a problem for some of the complete rows. Only its predictor and link matter."""
        builder = self.solution.spec.builder
        columns = {name: values[rows] for name, values in self.columns.items()}
        return create_prediction_problem(builder, self.form, columns, self.state, np)

    def run_stage(self, stage: Callable, inputs: PyTree) -> tuple[PyTree, PyTree]:
        """Run a stage of `inference.stages` on the complete rows."""
        size = self.solution.spec.fit_options.size
        backend = create_backend(self.build_problem, len(self.complete), size, self.form.rowwise)
        return backend.map_reduce_rows(stage, inputs)

    def read_weights(self) -> np.ndarray | None:
        """Return the precision weights times the trials, or None if their columns are absent."""
        builder, design = self.solution.spec.builder, self.solution.design
        form, (data, keywords) = self.form, self.source
        names = [name for name in (builder.weighting.weights, builder.weighting.known_sd) if name]
        available, absent = list_column_names(data, keywords), []
        if has_trials := self.solution.copy_problem(slice(1)).dataset.trials is not None:
            response = list_variables(design.response_tree) if design else [self.form.response_name]
            absent = [name for name in response if name not in available]
            names += [name for name in response if name in available]
        if not (names or has_trials):
            return np.ones(self.row_count)
        if not (names and set(names) <= set(available)):
            return None
        table = read_table(data, {key: keywords[key] for key in names if key in keywords}, names)
        for name in names:
            require_numeric(table, name)
        precision = builder.weighting.read_weights(table.columns)
        weights = np.asarray(1 if precision is None else precision)
        if not has_trials:
            return weights
        if absent and not design:
            return None
        # The trials may not depend on the absent columns, as those of cbind(s, n - s) do not on s.
        ones = np.ones(self.row_count)
        completions = (table.columns | dict.fromkeys(absent, value * ones) for value in (0, 1))
        first, second = (np.array(form.read_response(c, self.state, np)[1]) for c in completions)
        return weights * first if np.allclose(first, second, equal_nan=True) else None

    def expand(self, values: np.ndarray) -> np.ndarray:
        """Expand the last axis from the complete rows to all rows, with NaN for the others."""
        expanded = np.full((*values.shape[:-1], self.row_count), np.nan)
        expanded[..., self.complete] = values
        return expanded


def create_prediction_problem(
    builder: ProblemBuilder, form: Any, columns: Columns, state: PyTree, xp: Any
) -> RegressionProblem:
    predictor = form.build_predictor(columns, state, xp)
    dataset = Dataset(xp.zeros(len(next(iter(columns.values())))))
    family = builder.family or FAMILIES["gaussian"]
    return RegressionProblem(predictor, dataset, family, get_link(builder))


def predict_means(rows: NewRows) -> np.ndarray:
    solution, null_space = rows.solution, None
    if not len(rows.complete):
        return rows.expand(np.empty(0))
    if solution.status == Status.UNIDENTIFIED and solution.drops_aliased_columns:
        null_space = get_detail(solution).null[:, solution.estimates.flagged_mask[0]]
    params = solution.coefficients, solution.direction
    means = rows.run_stage(compute_means, (params, null_space))[1]
    if null_space is not None and (count := np.isnan(means).sum()):
        solution.warn(
            f"{count:,} predictions are NaN, because they depend on aliased coefficients."
        )
    return rows.expand(means)


def _prepare_times(rows: NewRows) -> NewRows:
    """Adapt the rows to a function that, like an ODE solver, needs ordered and distinct times,
    and may take the first as the time of its initial state.

    A candidate column is monotonic in the fit. It is a time if each mean depends only on its value
    in the same row. Otherwise, as in a recursion, the rows are kept as they are.
    """
    solution, count = rows.solution, rows.solution.table.component_count
    if signs := _find_monotonic_columns(rows):
        name = next((name for name, sign in signs.items() if not _is_ordered(rows, name, sign)), "")
        if name and is_function_of_time(solution):
            times = signs[name] * rows.columns[name][: len(rows.complete) // count]
            rows = _take_rows(rows, _repeat_order(np.argsort(times, kind="stable"), count))
        name = name or next(iter(signs))
        if _uses_time_origin(solution, name):
            rows = _insert_origins(rows, name, signs[name])
    rows = rows.retrace()
    is_finite = np.isfinite(_evaluate_means(rows))
    if signs and not is_finite.all() and is_function_of_time(solution):
        rows = _separate_times(rows, name, signs[name])
        is_finite = np.isfinite(_evaluate_means(rows))
    if len(failed := np.unique(rows.complete[~is_finite])):
        raise InputError(
            f"The mean function is not finite in {len(failed):,} of the new rows, first in row "
            f"{failed.min()}. It couples its rows, so a solver inside it may have failed, as on "
            "times that are unsorted or outside its interval. Call the function on the columns to "
            "see its error."
        )
    return rows


def _find_monotonic_columns(rows: NewRows) -> dict[str, float]:
    """Return the direction, 1 or -1, of each predictor that is monotonic in the fitted groups."""
    table, signs = rows.solution.table, {}
    for name in () if table.layout and table.layout.shape else rows.form.variables:
        times = table.columns[name][: table.row_count // table.component_count]
        if times.ndim == rows.columns[name].ndim == 1:
            steps = _list_steps(rows.form, table.columns, times)
            if (sign := np.sign(steps.sum())) and (sign * steps >= 0).all():
                signs[name] = sign
    return signs


def _is_ordered(rows: NewRows, name: str, sign: float) -> bool:
    times = rows.columns[name][: len(rows.complete) // rows.solution.table.component_count]
    return bool((sign * _list_steps(rows.form, rows.columns, times) >= 0).all())


def _split_groups(rows: NewRows) -> dict[Any, np.ndarray]:
    """Return the indices of each group's rows within the first component, by the group's code."""
    name, count = rows.form.group_column, len(rows.complete) // rows.solution.table.component_count
    codes = np.zeros(count) if name is None else rows.columns[name].reshape(-1)[:count]
    order = np.argsort(codes, kind="stable")
    distinct, first_indices = np.unique(codes[order], return_index=True)
    return dict(zip(distinct, np.split(order, first_indices[1:]), strict=True))


def _replace_times(rows: NewRows, name: str, times: np.ndarray) -> NewRows:
    """`times` has the values of the first component, which the others repeat."""
    return replace(rows, columns={**rows.columns, name: np.resize(times, len(rows.complete))})


def _uses_time_origin(solution: Solution, name: str) -> bool:
    """Return True if an ODE's later fitted means depend on the first time, and on no other
    early one. Any other function, such as one of `x - x[0]`, is evaluated as it is written.
    """
    signature = solution.spec.mean.signature
    if signature is None or not uses_ode_solver(signature.roots):
        return False
    rows, count = NewRows.fitted(solution), solution.table.component_count
    times = rows.columns[name][: solution.row_count // count].astype(float)
    moved, is_first, is_late = times.copy(), *np.zeros((2, len(times)), bool)
    for indices in _split_groups(rows).values():
        early, late = np.split(indices, [len(indices) // 2])
        moved[early] = times[late[0]] + 1e-6 * (times[early] - times[late[0]])
        is_first[indices[0]], is_late[late] = True, True
    means = _evaluate_means(rows).reshape(count, -1)

    def compute_change(new_times: np.ndarray) -> float:
        new_means = _evaluate_means(_replace_times(rows, name, new_times)).reshape(count, -1)
        return np.abs(new_means - means)[:, is_late].max()

    tolerance = _SOLVER_TOLERANCE * np.ptp(means)
    if not compute_change(moved) > tolerance:
        return False
    return bool(compute_change(np.where(is_first, times, moved)) <= tolerance)


def _get_origins(solution: Solution, name: str) -> dict[Any, float]:
    """Return the first fitted time of each group, by its code."""
    rows = NewRows.fitted(solution)
    return {code: rows.columns[name][group[0]] for code, group in _split_groups(rows).items()}


def has_several_origins(solution: Solution, name: str) -> bool:
    """Return True if the groups' initial times, from the column `name`, differ."""
    return len(set(_get_origins(solution, name).values())) > 1 and _uses_time_origin(solution, name)


def _insert_origins(rows: NewRows, name: str, sign: float) -> NewRows:
    """Begin each group at its first fitted time, so that predictions lie on the fitted curve.

    An inserted row has the index of the next one, whose value replaces it in `NewRows.expand`.
    """
    solution, count = rows.solution, rows.solution.table.component_count
    times = rows.columns[name][: len(rows.complete) // count]
    origins, insertions = _get_origins(solution, name), {}
    for code, (first, *_) in _split_groups(rows).items():
        if sign * times[first] > sign * (origin := origins.get(code, times[first])):
            insertions[first] = origin
        elif times[first] != origin:
            solution.warn(
                f"The mean function takes its first {name} as the initial time, which is "
                f"{origin:g} in the fit and {times[first]:g} in the new rows. These predictions "
                "do not lie on the fitted curve. Use a constant initial time in the function."
            )
    positions = np.array(list(insertions), int)
    indices = np.insert(np.arange(len(times)), positions, positions)
    flat_indices = np.arange(count * len(times)).reshape(count, -1)[:, indices].ravel()
    rows = replace(_take_rows(rows, flat_indices), origin_name=name)
    return _replace_times(
        rows, name, np.insert(times.astype(float), positions, list(insertions.values()))
    )


def _separate_times(rows: NewRows, name: str, sign: float) -> NewRows:
    times = sign * rows.columns[name][: len(rows.complete) // rows.solution.table.component_count]
    end = (sign * rows.solution.table.columns[name]).max()
    for indices in _split_groups(rows).values():
        times[indices] = separate_equal_times(times[indices], end)
    return _replace_times(rows, name, sign * times)


def _pair_rows(
    form: FormulaForm | FunctionForm, columns: Columns, row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that have a next one, within their group if there are any, and that one."""
    name = form.group_column
    groups = np.zeros(row_count) if name is None else columns[name].reshape(-1)[:row_count]
    order = np.argsort(groups, kind="stable")
    has_next = groups[order[:-1]] == groups[order[1:]]
    return order[:-1][has_next], order[1:][has_next]


def _list_steps(form: FormulaForm | FunctionForm, columns: Columns, times: np.ndarray) -> Any:
    rows, next_rows = _pair_rows(form, columns, len(times))
    return times[next_rows] - times[rows]


def is_function_of_time(solution: Solution) -> bool:
    """Return True if each fitted row keeps its mean when every second row repeats the next."""
    rows, count = NewRows.fitted(solution), solution.table.component_count
    indices = np.arange(solution.row_count // count)
    current, following = _pair_rows(rows.form, rows.columns, len(indices))
    mask = np.isin(current, following)  # a group's first row may set the origin of time
    mask[::2] = False
    indices[current[mask]] = following[mask]
    indices = _repeat_order(indices, count)
    means = _evaluate_means(rows)
    changes = _evaluate_means(_take_rows(rows, indices)) - means[indices]
    if not np.isfinite(changes).all():  # SciPy's solvers reject equal times, so these nearly are
        columns = {n: v[indices] + 1e-6 * (v - v[indices]) for n, v in rows.columns.items()}
        changes = _evaluate_means(replace(rows, columns=columns)) - means[indices]
    return bool(np.all(np.abs(changes) <= _SOLVER_TOLERANCE * np.ptp(means)))


def _repeat_order(indices: np.ndarray, component_count: int) -> np.ndarray:
    """Return the flat rows that apply `indices` to each component."""
    return (np.arange(component_count)[:, None] * len(indices) + indices).ravel()


def _take_rows(rows: NewRows, indices: np.ndarray) -> NewRows:
    columns = {name: values[indices] for name, values in rows.columns.items()}
    return replace(rows, columns=columns, complete=rows.complete[indices])


def _evaluate_means(rows: NewRows) -> np.ndarray:
    return rows.run_stage(compute_means, ((rows.solution.coefficients, None), None))[1]


def _check_function_columns(form: FunctionForm, table: Table) -> dict[str, np.ndarray]:
    for name, (shape, dtype) in form.get_column_types().items():
        require_numeric(table, name)
        values = table.columns[name]
        if (values.shape[1:] or (1,)) != (shape or (1,)):
            raise InputError(f"Column {name!r} has shape {values.shape}; each row must be {shape}.")
        if dtype in ("int64", "bool") and np.any(values % 1):
            raise InputError(f"Column {name!r} has fractions, but the mean needs whole numbers.")
    return table.columns


def _retrace_mean(
    solution: Solution,
    signature: Signature,
    form: FunctionForm,
    state: PyTree,
    old_count: int | None,
    row_count: int,
) -> tuple[FunctionForm, PyTree]:
    """Return the form and the state of a mean that couples its rows, for another `row_count`."""
    if (old_count := old_count or solution.row_count) == row_count:
        return form, state
    types = get_column_types(solution.rows.table, form.variables)
    arguments = signature, form.function, types
    function, constants = trace_for_rows(*arguments, old_count)
    is_same = function == form.function
    if not (is_same and jax.tree.all(jax.tree.map(np.array_equal, constants, state))):
        raise InputError("The values that the mean function closes over have changed. Fit again.")
    function, constants = trace_for_rows(*arguments, row_count)
    return replace(form, function=function), constants
