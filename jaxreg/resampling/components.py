"""Keeps the components of a row together: its several responses, or its two complex parts."""

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.core.dataset import Dataset


def find_row_codes(dataset: Dataset) -> np.ndarray | None:
    """Return the user's row of each observation of unpadded data, or None for one component."""
    if dataset.components is None:
        return None
    return np.arange(dataset.row_count) % np.count_nonzero(np.asarray(dataset.components) == 0)


def find_unit_labels(dataset: Dataset, scheme_name: str) -> Array | None:
    """Return labels of the observations that a scheme draws together, or None if each is alone."""
    has_clusters = dataset.clusters is not None and scheme_name != "pairs"
    return dataset.clusters if has_clusters else find_row_codes(dataset)
