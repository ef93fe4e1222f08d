import numpy as np
import pytest

from jaxreg.core.median import compute_weighted_median
from jaxreg.runtime.programs import run_program


@pytest.mark.parametrize("row_count", [9, 3000], ids=["sort", "radix"])
@pytest.mark.parametrize("parity", [0, 1])
def test_weighted_median_equals_the_median_of_repeated_values(row_count, parity):
    rng = np.random.default_rng(0)
    values, counts = rng.normal(size=row_count), rng.integers(3, size=row_count)
    counts[0] += (counts.sum() + parity) % 2
    expected = np.median(values.repeat(counts))
    assert compute_weighted_median(values.repeat(counts), None, np) == expected
    assert compute_weighted_median(values, counts, np) == expected
    assert (
        run_program(compute_weighted_median, np.where(counts, values, np.nan), 1.0 * counts)
        == expected
    )
