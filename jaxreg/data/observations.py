"""Responses that are not one real number a row: several columns, complex values, and images.

They are flattened to an ordinary table with one real observation in each row. A *component* is a
real response, or the real or imaginary part of a complex one. The flat table has all rows of the
first component, then all rows of the second, and so on.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.errors import InputError

COMPONENT_COLUMN = "(component)"  # present if there are several components
# Present if some observations are missing. Their rows stay, with a frequency of zero, so that a
# function that couples its rows still gets the whole grid.
OBSERVED_COLUMN = "(observed)"

type Shape = tuple[int, ...]


class JoinedNames(str):
    """The name of a flat column that holds one of the user's columns for each response."""

    names: tuple[str, ...]

    @classmethod
    def read(cls, option: str, value: Any) -> Any:
        """Join a list of column names, and return any other `value` unchanged."""
        if not isinstance(value, list | tuple):
            return value
        if not (value and all(isinstance(name, str) for name in value)):
            raise InputError(
                f"{option} must be the name of a column, or a list with a name for each response. "
                "The data go to fit()."
            )
        joined = cls(", ".join(value))
        joined.names = tuple(value)
        return joined


def list_source_names(names: Iterable[str]) -> list[str]:
    """Return the user's columns from which the flat columns `names` are built."""
    parts = (part for name in names for part in getattr(name, "names", (name,)))
    return [
        name for name in dict.fromkeys(parts) if name not in (COMPONENT_COLUMN, OBSERVED_COLUMN)
    ]


def restore_categoricals(flat: Mapping[str, Any], sources: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `flat` columns, as pandas categoricals where their `sources` are."""
    factors = {name: v for name, v in sources.items() if name in flat and hasattr(v, "categories")}
    return {**flat, **{name: type(v)(flat[name], dtype=v.dtype) for name, v in factors.items()}}


@dataclass(frozen=True)
class ResponseLayout:
    """The mapping between the user's arrays and the rows of the flat table."""

    response: str
    complex_mask: tuple[bool, ...]  # by response
    observation_columns: tuple[str, ...]  # the flat columns of responses, weights and known SDs
    shape: Shape = ()  # of an image; empty for a table, which may have any number of rows
    predictor_shapes: tuple[Shape, ...] = ()  # before broadcasting to `shape`

    @property
    def is_multiple(self) -> bool:
        """Whether the responses were given as a list."""
        return isinstance(self.response, JoinedNames)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the responses."""
        return getattr(self.response, "names", (self.response,))

    @property
    def joined_sources(self) -> list[str]:
        """The user's columns that are parts of a flat column with another name."""
        return [
            n
            for n in list_source_names(self.observation_columns)
            if n not in self.observation_columns
        ]

    @property
    def response_indices(self) -> tuple[int, ...]:
        """The response that each component belongs to."""
        pairs = enumerate(self.complex_mask)
        return tuple(index for index, is_complex in pairs for _ in range(1 + is_complex))

    @property
    def component_count(self) -> int:
        return len(self.response_indices)

    @property
    def has_components(self) -> bool:
        """Whether a row of the response is more than one real number, or may be."""
        return self.is_multiple or self.component_count > 1

    @property
    def component_names(self) -> tuple[str, ...]:
        suffixes = ((".real", ".imag") if is_complex else ("",) for is_complex in self.complex_mask)
        pairs = zip(self.names, suffixes, strict=True)
        return tuple(name + suffix for name, parts in pairs for suffix in parts)

    def flatten(
        self, columns: Mapping[str, Array], stacked_names: Collection[str] = (), xp: Any = np
    ) -> dict[str, Array]:
        """Return the flat columns. Those in `stacked_names` keep a leading axis of data sets."""
        rows = {name: self._ravel(columns[name], name in stacked_names, xp) for name in columns}
        names = [n for n in self.observation_columns if set(list_source_names([n])) <= rows.keys()]
        flat = {name: self._join_components(name, rows, stacked_names, xp) for name in names}
        if self.response in flat:
            flat |= self._mask_missing(flat, xp)
        consumed, count = list_source_names(names), self.component_count
        for name, values in rows.items():
            if name not in flat:
                axis = int(name in stacked_names)
                flat[name] = values if count == 1 else xp.concatenate([values] * count, axis)
        if count > 1:
            name = next(iter(consumed or rows))
            row_count = rows[name].shape[name in stacked_names]
            flat[COMPONENT_COLUMN] = np.repeat(np.arange(count, dtype=float), row_count)
        return flat

    def split_responses(self, values: np.ndarray) -> list[np.ndarray]:
        """Return each response's array, from `values` with the flat rows on their last axis."""
        parts = values.reshape(*values.shape[:-1], self.component_count, -1)
        components, responses = iter(np.moveaxis(parts, -2, 0)), []
        for is_complex in self.complex_mask:
            response = next(components)
            if is_complex:
                response = response.astype(complex)
                response.imag = next(components)  # multiplying by 1j would spread an infinity
            responses.append(response.reshape(*values.shape[:-1], *self.shape or (-1,)))
        return responses

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Return `values` in the response's shape, with a last axis of responses if several."""
        responses = self.split_responses(values)
        return np.stack(responses, axis=-1) if self.is_multiple else responses[0]

    def locate_row(self, position: int, flat_row_count: int) -> int | Shape:
        """Return the user's row, or the index in an image, of a row of the flat table."""
        if not self.shape:
            return position % (flat_row_count // self.component_count)
        return tuple(map(int, np.unravel_index(position % math.prod(self.shape), self.shape)))

    def _ravel(self, values: Array, is_stacked: bool, xp: Any) -> Array:
        if not self.shape:
            return values
        leading = values.shape[:is_stacked]
        return xp.broadcast_to(values, (*leading, *self.shape)).reshape(*leading, -1)

    def _join_components(
        self, name: str, rows: Mapping[str, Array], stacked_names: Collection[str], xp: Any
    ) -> Array:
        sources, parts = getattr(name, "names", (name,) * len(self.names)), []
        for source, is_complex in zip(sources, self.complex_mask, strict=True):
            values = rows[source].reshape(rows[source].shape[: 1 + (source in stacked_names)])
            if values.dtype.kind == "c":
                is_missing = xp.isnan(values)
                parts += [xp.where(is_missing, np.nan, x) for x in (values.real, values.imag)]
            else:
                parts += [values] * (1 + is_complex)
        return xp.concatenate(xp.broadcast_arrays(*parts), axis=-1) if parts[1:] else parts[0]

    def _mask_missing(self, flat: Mapping[str, Array], xp: Any) -> dict[str, Array]:
        """Return the columns with valid values in place of NaN, and `OBSERVED_COLUMN`."""
        with np.errstate(all="ignore"):
            if xp is np and all(np.isfinite(values.sum()) for values in flat.values()):
                return {}
        is_observed: Any = sum(xp.isnan(values) for values in flat.values()) == 0
        filled = {OBSERVED_COLUMN: is_observed.astype(float)}
        for name, values in flat.items():
            largest = xp.max(xp.where(xp.isfinite(values), values, -np.inf), -1, keepdims=True)
            filled[name] = xp.where(
                xp.isnan(values), xp.where(largest > -np.inf, largest, 1), values
            )
        if not self.shape:  # a row without any observation is dropped, like any incomplete row
            parts = is_observed.reshape(*is_observed.shape[:-1], self.component_count, -1)
            is_kept = xp.concatenate([parts.any(axis=-2)] * self.component_count, axis=-1)
            filled[self.response] = xp.where(is_kept, filled[self.response], np.nan)
        return filled
