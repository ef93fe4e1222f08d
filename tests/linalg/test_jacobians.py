"""Every form of the Jacobian, and the sums over rows, against NumPy."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg import linalg
from jaxreg.linalg.jacobians import create_jacobian, select_columns
from jaxreg.linalg.reductions import sum_vectors
from jaxreg.runtime.programs import run_program

RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class ApplyMethods:
    layout: str

    def __call__(self, blocks, vector, weights):
        jacobian = create_jacobian(blocks, self.layout)
        return (
            jacobian.matvec(vector),
            jacobian.rmatvec(weights),
            jacobian.compute_gram(weights),
            jacobian.compute_squared_row_norms(),
            select_columns(jacobian, [2, 0]).matrix,
            jacobian.mask_rows(weights > 0).matrix,
        )


@pytest.mark.parametrize(("width", "layout"), [(3, "tiled"), (130, "tiled"), (3, "shared")])
def test_products_match_numpy(each_tier, width, layout):
    matrix, vector, weights = (RNG.normal(size=size) for size in ((9, width), width, 9))
    expected = (
        matrix @ vector,
        weights @ matrix,
        matrix.T * weights @ matrix,
        (matrix**2).sum(axis=1),
        matrix[:, [2, 0]],
        matrix * (weights > 0)[:, None],
    )
    actual = run_program(ApplyMethods(layout), [matrix[:, 0], matrix[:, 1:]], vector, weights)
    for pair in zip(actual, expected, strict=True):
        assert_allclose(*pair, atol=1e-12)


def sum_by_each_method(values):
    def add_strip(total, get_strip):
        return total + get_strip(values).sum()

    return linalg.fold_strips(add_strip, 0.0, len(values), 256), *sum_vectors([values])


@pytest.mark.parametrize("row_count", [2048, 2049])
def test_sums_include_every_row_once(each_tier, row_count):
    values = RNG.uniform(size=row_count)
    assert_allclose(run_program(sum_by_each_method, values), values.sum())
