"""The groups of rows that get a curve each, and the predictors' values along those curves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreg.binding.solution import Solution
from jaxreg.errors import InputError
from jaxreg.results.predictions.slopes import PredictorColumns

MAX_CURVES = 50
_MAX_DEFAULT_LEVELS = 12  # of the factors of a linear model, which get curves without `by`


class Group(NamedTuple):
    label: Any  # None for the only curve
    values: dict[str, Any]  # of the predictors other than x
    row_mask: np.ndarray | None  # None if no rows belong to the curve


class Grouping(NamedTuple):
    names: tuple[str, ...]
    groups: list[Group]  # at most `MAX_CURVES`
    group_count: int
    held_names: list[str]  # the predictors that are held at a typical value but vary in the rows

    def describe_omitted(self) -> str:
        """Return the end of the title."""
        is_cut = self.group_count > len(self.groups)
        return f"; {len(self.groups)} of {self.group_count:,} groups" * is_cut


def group_rows(
    solution: Solution,
    predictors: PredictorColumns,
    x: str,
    by: str | Sequence[str] | None,
    max_count: int | None = MAX_CURVES,
) -> Grouping:
    """A predictor that is constant within every group, such as a dose, takes the group's value."""
    names = _choose_default(solution, predictors, x) if by is None else predictors.check_names(by)
    if x in names:
        raise InputError(f"by must be a predictor other than {x!r}.")
    others = [name for name in predictors.columns if name != x and name not in names]
    typical = {name: predictors.compute_typical_value(name) for name in others}
    if len(names) == 1 and names[0] not in predictors.factors:
        values = (value for _, value in predictors.resolve_values(names[0], "sd"))
        groups = [Group(f"{value:.4g}", typical | {names[0]: value}, None) for value in values]
        return Grouping(tuple(names), groups, len(groups), others)
    if numeric := [name for name in names if name not in predictors.factors]:
        raise InputError(f"by can combine only factors, but {numeric[0]!r} is numeric.")

    first_rows, codes = _encode_combinations(predictors, names, solution.row_count)
    columns = predictors.columns
    nested = [n for n in others if np.array_equal(columns[n], columns[n][first_rows[codes]])]
    labels_by_code = [{c: label for label, c in predictors.factors[n].items()} for n in names]
    groups = []
    for code, row in enumerate(first_rows[:max_count]):
        pairs = zip(names, labels_by_code, strict=True)
        labels = [label_by_code[columns[name][row].item()] for name, label_by_code in pairs]
        label = ", ".join(map(str, labels)) if len(labels) > 1 else next(iter(labels), None)
        own = {name: columns[name][row] for name in (*names, *nested)}
        groups.append(Group(label, typical | own, codes == code))
    return Grouping(tuple(names), groups, len(first_rows), [n for n in others if n not in nested])


def _choose_default(solution: Solution, predictors: PredictorColumns, x: str) -> list[str]:
    """The column of `separate=`; all factors of a function; small ones if a design has no more."""
    others = [name for name in predictors.term_variables if name != x]
    if (group_column := solution.spec.builder.form.group_column) in others:
        return [group_column]
    factors = [name for name in others if name in predictors.factors]
    if solution.design is None:
        return factors
    count = len(_encode_combinations(predictors, factors, solution.row_count)[0])
    return factors if factors == others and count <= _MAX_DEFAULT_LEVELS else []


def _encode_combinations(
    predictors: PredictorColumns, names: Sequence[str], row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first row of each combination of levels, in their order, and each row's index."""
    first_rows, codes = np.zeros(1, int), np.zeros(row_count, int)
    for name in names:
        levels = np.array(list(predictors.factors[name].values()), float)
        order = np.argsort(levels)
        ranks = order[np.searchsorted(levels[order], predictors.columns[name].reshape(-1))]
        first_rows, codes = np.unique(codes * len(levels) + ranks, True, True)[1:]
    return first_rows, codes
