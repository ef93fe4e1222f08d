"""Finding the factors that are nested in each other, and so can be eliminated group by group."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from jaxreg.core.grouping import is_nested


def find_nesting(
    codes: Sequence[np.ndarray], effect_counts: Sequence[int]
) -> tuple[tuple[int, ...], int | None]:
    """Return the indices of a chain of nested factors from the innermost, and the index of any
    factor that contains all others. Of the chains through factor 0, it has the most effects."""
    indices = range(len(codes))
    contains = np.array([[is_nested(inner, outer) for inner in codes] for outer in codes])
    # Factors with the same groups are ordered by index, so that the relation has no cycle.
    encloses = contains & (~contains.T | np.greater.outer(indices, indices))

    @cache
    def extend_chain(index: int, is_outward: bool) -> tuple[int, ...]:
        neighbors = np.flatnonzero(encloses[:, index] if is_outward else encloses[index]).tolist()
        chains = [(other, *extend_chain(other, is_outward)) for other in neighbors]
        return max(chains, key=lambda chain: sum(effect_counts[j] for j in chain), default=())

    chain = (*extend_chain(0, False)[::-1], 0, *extend_chain(0, True))
    return chain, next((index for index in indices if contains[index].all()), None)


def order_factors(nested_indices: tuple[int, ...], factor_count: int) -> tuple[int, ...]:
    """Return the indices of all factors in the order of elimination."""
    return (*nested_indices, *(j for j in range(factor_count) if j not in nested_indices))
