"""The groups of `separate`: their labels, and each row's group."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.builder import Columns
from jaxreg.data.table import Table
from jaxreg.errors import InputError, format_values


@dataclass(frozen=True)
class Groups:
    column: str
    labels: tuple[Any, ...]
    values: tuple[float, ...]  # that represent the labels in the table, in increasing order

    @classmethod
    def read(cls, table: Table, name: str) -> Self:
        """Return the groups that occur in the column `name`."""
        if (column := table.columns[name]).size > len(column):
            raise InputError(f"Column {name!r} must hold one label a row.")
        if not (values := tuple(np.unique(column[np.isfinite(column)]).tolist())):
            raise InputError(f"Column {name!r} has no labels.")
        if name in table.levels:
            return cls(name, tuple(table.levels[name][int(code)] for code in values), values)
        return cls(name, tuple(value if value % 1 else int(value) for value in values), values)

    def __len__(self) -> int:
        return len(self.labels)

    def find_codes(self, columns: Columns, xp: ModuleType) -> tuple[Array, Array]:
        """Return each row's group index, and a mask of the rows whose group is known."""
        column, values = columns[self.column].reshape(-1), xp.asarray(np.array(self.values))
        codes = xp.minimum(xp.searchsorted(values, column), len(values) - 1).astype(np.int32)
        return codes, values[codes] == column

    def recode_column(self, table: Table) -> np.ndarray:
        """Return the labels of new rows, represented as in the fitted data."""
        name, known = self.column, dict(zip(self.labels, self.values, strict=True))
        table = table.convert_to_labels([name])
        new = Groups.read(table, name)
        if unknown := [label for label in new.labels if label not in known]:
            raise InputError(
                f"Column {name!r} has {format_values(unknown)}, which the fit has no parameters "
                f"for. Its groups are {format_values(self.labels)}."
            )
        codes = new.find_codes(table.columns, np)[0]
        return np.array([known[label] for label in new.labels])[codes]
