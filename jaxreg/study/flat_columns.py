"""Flattens generated data whose response is several columns, complex, or an image."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.binding.stacks import has_non_finite
from jaxreg.data.observations import (
    OBSERVED_COLUMN,
    ResponseLayout,
    list_source_names,
    restore_categoricals,
)
from jaxreg.data.table import Table
from jaxreg.errors import InputError
from jaxreg.study.data_source import ResolvedModel


def list_random_columns(table: Table, random_names: Collection[str]) -> tuple[str, ...]:
    """Return the flat columns that differ between replicates. `random_names` are the sources."""
    assert table.layout
    if set(table.layout.names).isdisjoint(random_names):
        raise InputError(f"The response {table.layout.response!r} does not depend on the key.")
    sources = {name: set(list_source_names([name])) for name in table.columns}
    return tuple(n for n in sources if n == OBSERVED_COLUMN or sources[n] & set(random_names))


def flatten_stacks(
    columns: Mapping[str, Array], bound: ResolvedModel
) -> tuple[dict[str, np.ndarray], bool]:
    """Return the flat random columns of stacked replicates, and whether any value is missing."""
    assert bound.layout
    names = [name for name in bound.random_names if name != OBSERVED_COLUMN]
    sources = list_source_names([*names, *bound.layout.observation_columns])
    flat = bound.layout.flatten({name: np.asarray(columns[name]) for name in sources}, sources)
    if OBSERVED_COLUMN in bound.random_names:
        flat.setdefault(OBSERVED_COLUMN, np.ones(flat[bound.layout.response].shape))
    stacks = {name: flat[name] for name in (*names, OBSERVED_COLUMN) if name in flat}
    return stacks, has_non_finite({**stacks, **bound.shared_columns})


def flatten_tables(
    tables: Sequence[Mapping[str, Any]], layout: ResponseLayout, flat_names: Collection[str]
) -> list[dict[str, Any]]:
    """Return each replicate's flat columns, which always include `OBSERVED_COLUMN`."""
    source_names, flat_tables = list_source_names(flat_names), []
    for table in tables:
        sources = {name: table[name] for name in source_names}
        try:
            flat = layout.flatten({name: np.asarray(values) for name, values in sources.items()})
        except ValueError:
            shapes = {name: values.shape for name, values in sources.items()}
            raise InputError(f"The generated columns have mismatched shapes: {shapes}.") from None
        flat.setdefault(OBSERVED_COLUMN, np.ones(len(flat[layout.response])))
        flat = {
            name: flat[name]
            for name in flat
            if name not in layout.joined_sources or name in flat_names
        }
        flat_tables.append(restore_categoricals(flat, sources))
    return flat_tables
