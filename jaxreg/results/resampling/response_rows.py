"""A replicate of several responses or of a complex one, with a row for each of the user's."""

from dataclasses import replace

import numpy as np

from jaxreg.data.table import Table


def restore_resample(
    table: Table, rows: np.ndarray, counts: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the drawn rows and their responses. `rows` are the replicate's in the flat `table`."""
    assert table.layout
    counts, responses = counts[: len(rows)], np.full(table.row_count, np.nan)
    responses[rows[counts > 0]] = y[: len(rows)][counts > 0]
    draws = (
        np.bincount(rows, counts, table.row_count).reshape(table.component_count, -1).max(axis=0)
    )
    drawn = np.repeat(np.arange(len(draws)), draws.astype(int))
    return drawn, replace(table.layout, shape=()).restore(responses)[drawn]
