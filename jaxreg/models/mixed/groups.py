"""The labels of a fit's groups, and the groups to which new rows belong."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxreg.binding.builder import Columns
from jaxreg.binding.solution import Solution
from jaxreg.data.column_lookup import list_column_names
from jaxreg.data.label_text import check_spellings
from jaxreg.data.table import Table, read_table
from jaxreg.errors import InputError
from jaxreg.models.mixed.builder import Factor
from jaxreg.report.types import Index
from jaxreg.results.predictions.new_rows import NewRows


class FittedGroups:
    """Lists have an entry for each factor. A code of -1 stands for no fitted group."""

    def __init__(self, solution: Solution, codes: Sequence[np.ndarray]) -> None:
        builder: Any = solution.spec.builder
        self._solution, self._factors = solution, builder.factors
        self.codes = [np.where(solution.observed.counts > 0, values, -1) for values in codes]

    @cached_property
    def first_rows(self) -> list[np.ndarray]:
        """The index of each group's first row, in the order of the codes."""
        pairs = (np.unique(codes, return_index=True) for codes in self.codes)
        return [rows[values >= 0] for values, rows in pairs]

    @cached_property
    def labels(self) -> list[Index]:
        """The groups' labels, in the order of their codes."""
        import pandas as pd

        table, labels = self._solution.table, []
        for factor, rows in zip(self._factors, self.first_rows, strict=True):
            columns = []
            for name in factor.groups:
                column = table.decode_column(name).ravel()[rows]
                columns.append(column.astype(int) if name in table.integers else column)
            index = pd.MultiIndex.from_arrays(columns, names=factor.groups)
            labels.append(index if len(columns) > 1 else index.get_level_values(0))
        return labels

    def encode_new_rows(self, rows: NewRows) -> tuple[list[np.ndarray], list[Columns]]:
        """Return the complete `rows`' codes, and the variables of the random terms."""
        import pandas as pd

        all_codes, all_variables = [], list[Columns]()
        for factor, known in zip(self._factors, self.labels, strict=True):
            codes = np.full(len(rows.complete), -1)
            labels, variables = read_new_groups(factor, rows)
            if labels is not None:
                keys = pd.MultiIndex.from_arrays(labels) if len(labels) > 1 else labels[0]
                codes = known.get_indexer(keys)
                _check_label_types(factor.label, known, labels)
            all_codes.append(codes)
            all_variables.append(variables)
        return all_codes, all_variables


def read_new_groups(factor: Factor, rows: NewRows) -> tuple[list | None, dict[str, np.ndarray]]:
    """Return the complete rows' labels of `factor`, if given, and the variables of its terms."""
    (data, keywords), fitted_levels, labels = rows.source, rows.solution.rows.table.levels, None

    def read_columns(names: Sequence[str]) -> Table:
        selected = {name: keywords[name] for name in names if name in keywords}
        return read_table(data, selected, names).take(rows.complete, keep_levels=True)

    if set(factor.groups) <= set(list_column_names(data, keywords)):
        table = read_columns(factor.groups).convert_to_labels(fitted_levels)
        for name in factor.groups:
            if table.get_kind(name) == "text":
                check_spellings(name, table.levels[name], fitted_levels.get(name, ()))
        labels = [table.decode_column(name).ravel() for name in factor.groups]
    variables = {"": rows.complete}  # gives the row count to a term without variables
    for design in factor.designs:
        if design.predictor_variables:
            variables |= design.recode(read_columns(design.predictor_variables))
    return labels, variables


def _check_label_types(name: str, known: Index, labels: list[np.ndarray]) -> None:
    """The number 308 for the label "308" would otherwise be taken for a new group."""
    for level, new_labels in enumerate(labels):
        fitted_labels = known.get_level_values(level)
        unknown = _format_labels(set(new_labels) - set(fitted_labels))
        if unknown and unknown & _format_labels(fitted_labels):
            message = f"The groups of {name!r} were text in one table and numbers in the other."
            raise InputError(message)


def _format_labels(labels: Iterable[object]) -> set[str]:
    return {f"{label:.15g}" if isinstance(label, float) else str(label) for label in labels}
