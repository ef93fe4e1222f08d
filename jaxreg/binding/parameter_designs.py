"""The design matrices of the parameters that `formulas=` declares."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays.types import Array, PyTree
from jaxreg.core.parameters import Shapes
from jaxreg.data.design import Design
from jaxreg.data.table import Table
from jaxreg.data.terms import Term
from jaxreg.regression.coefficients import CoefficientFunction, ParameterLink

type Columns = Mapping[str, Array]
_SAMPLE_ROW_COUNT = 4096


class ParameterTerm(NamedTuple):
    label: str  # such as "top.sex"
    names: tuple[str, ...]  # of its coefficients
    atoms: Term  # labelled with the parameter, so that terms of two formulas are unrelated


@dataclass(frozen=True)
class ParameterDesign:
    """One parameter's formula, bound to the types of its columns."""

    parameter: str
    text: str
    design: Design
    link: ParameterLink
    fixed: tuple[tuple[int, float], ...]  # the columns with a known coefficient, and its value

    @cached_property
    def column_names(self) -> tuple[str, ...]:
        return tuple(f"{self.parameter}.{name}" for name in self.design.names)

    @cached_property
    def free_indices(self) -> list[int]:
        return sorted({*range(len(self.design.names))} - dict(self.fixed).keys())

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Those of the coefficients that are estimated."""
        return tuple(self.column_names[j] for j in self.free_indices)

    def describe(self) -> str:
        """Return a line such as ``log(ec50) ~ sex + age``."""
        name = f"{self.link.transform}({self.parameter})" if self.link.transform else self.parameter
        return f"{name} ~ {self.text}"

    def list_terms(self) -> Iterator[ParameterTerm]:
        free, prefix = set(self.free_indices), f"{self.parameter}."
        for (label, indices), atoms in zip(self.design.terms, self.design.atoms, strict=True):
            if names := tuple(self.column_names[j] for j in indices if j in free):
                labelled = tuple(atom._replace(label=prefix + atom.label) for atom in atoms)
                yield ParameterTerm(prefix + label, names, labelled)

    def compute_matrix(self, columns: Columns, state: tuple, xp: Any) -> Array:
        """Return the columns of the estimated coefficients, and then any offset."""
        matrix = xp.column_stack(self.design.compute_blocks(columns, state, xp))
        offset = self.design.compute_offset(columns, state, xp)
        if self.fixed:
            indices, values = map(np.array, zip(*self.fixed, strict=True))
            known = matrix[:, indices] @ values
            matrix = matrix[:, np.array(self.free_indices)]
            offset = known if offset is None else offset + known
        return matrix if offset is None else xp.column_stack([matrix, offset])


class DesignState(NamedTuple):
    """The state of a form that has `ParameterDesigns`."""

    constants: PyTree  # of the user's function
    transforms: tuple  # of each design's stateful transforms, such as `center`


@dataclass(frozen=True)
class ParameterDesigns:
    """All formulas of a function, in the order of its parameters. It holds no data."""

    designs: tuple[ParameterDesign, ...]
    shapes: Shapes  # of all parameters, with each formula's coefficients as scalars
    argument_names: tuple[str, ...]  # the columns that the function itself takes

    def __iter__(self) -> Iterator[ParameterDesign]:
        return iter(self.designs)

    @property
    def variables(self) -> tuple[str, ...]:
        """The function's columns, and then those that only the formulas read."""
        names = (name for entry in self for name in entry.design.predictor_variables)
        return tuple(dict.fromkeys((*self.argument_names, *names)))

    def wrap_function(self, function: Any) -> CoefficientFunction:
        links, widths = zip(*((entry.link, len(entry.names)) for entry in self), strict=True)
        return CoefficientFunction(function, links, widths, self.shapes)

    def learn_state(
        self, constants: PyTree, columns: Columns, counts: Array | None, xp: Any
    ) -> DesignState:
        return DesignState(
            constants, tuple(e.design.learn_state(columns, counts, xp) for e in self)
        )

    def compute_matrices(self, columns: Columns, state: DesignState, xp: Any) -> tuple[Array, ...]:
        pairs = zip(self, state.transforms, strict=True)
        return tuple(entry.compute_matrix(columns, learned, xp) for entry, learned in pairs)

    def sample_rows(self, table: Table) -> Columns:
        """Return evenly spaced rows, enough to compute start values from."""
        step = -(-table.row_count // _SAMPLE_ROW_COUNT)
        return {name: values[::step] for name, values in table.columns.items()}

    def recode_table(self, table: Table) -> Table:
        """Return new rows with their factors coded as in the fitted data."""
        columns = {name: values for e in self for name, values in e.design.recode(table).items()}
        recoded = {name: columns[name] for name in self.variables if name in columns}
        levels = {name: labels for name, labels in table.levels.items() if name not in recoded}
        return replace(table, columns=table.columns | recoded, levels=levels)

    def create_contrast_mask(self, names: Sequence[str]) -> np.ndarray:
        """Return True for the `names` of coefficients that compare levels of a factor."""
        contrasts = [np.array(entry.column_names)[entry.design.contrast_mask] for entry in self]
        return np.isin(names, np.concatenate(contrasts))
