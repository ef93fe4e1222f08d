"""Adaptive finite differences, against derivatives in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxreg.tracing.foreign.differences import Section, differentiate_batch, differentiate_linear

GRID = np.linspace(-3, 3, 31)[:, None]


def compute_slopes(function, points, lower=-np.inf, upper=np.inf, is_linear=False):
    """`function` takes the indices of sets and their points, of shape (sets, 1, 1)."""
    points = np.reshape(points, (-1, 1, 1)).astype(float)
    with np.errstate(all="ignore"):
        values = function(np.arange(len(points)), points)
        section = Section(function, points, values, 2.0**-52, lower, upper)
        return differentiate_linear(section) if is_linear else differentiate_batch(section, 5e-8)


def test_peaks_of_any_position_and_width():
    rng = np.random.default_rng(0)
    widths = 10 ** rng.uniform(-9, 5, (300, 1, 1))
    centres = widths * 10 ** rng.uniform(-12, 8, (300, 1, 1)) * rng.choice([-1, 0, 1], (300, 1, 1))
    x = centres + widths * GRID

    def evaluate(sets, points):
        return 10 + np.exp(-0.5 * ((x[sets] - points) / widths[sets]) ** 2)

    z = (x - centres) / widths
    assert_allclose(compute_slopes(evaluate, centres) * widths, z * np.exp(-z * z / 2), atol=1e-6)


def test_a_narrow_peak_in_a_batch_of_wide_ones():
    centres, widths = np.full((50, 1, 1), 5.0), np.ones((50, 1, 1))
    widths[7], centres[8] = 1e-5, 1e-9
    x = centres + widths * GRID

    def evaluate(sets, points):
        return np.exp(-0.5 * ((x[sets] - points) / widths[sets]) ** 2)

    z = (x - centres) / widths
    assert_allclose(compute_slopes(evaluate, centres) * widths, z * np.exp(-z * z / 2), atol=1e-6)


def test_edge_of_the_domain():
    slopes = compute_slopes(lambda _, p: np.sqrt(p - 1) * GRID, 1 + 2.0**-24)
    assert_allclose(slopes[0], 2.0**11 * GRID, rtol=1e-6)


@pytest.mark.parametrize("bounds", [(2, 5), (0, 2), (2 - 1e-7, 2 + 1e-7)])
def test_points_stay_within_bounds(bounds):
    def evaluate(_, points):
        assert bounds[0] <= points.min() <= points.max() <= bounds[1]
        return np.exp(points * GRID)

    assert_allclose(compute_slopes(evaluate, 2, *bounds)[0], GRID * np.exp(2 * GRID), rtol=1e-6)


@pytest.mark.parametrize("point", [1.03, GRID[20, 0]])
def test_a_jump_adds_no_slope(point):
    assert not compute_slopes(lambda _, p: 1.0 * (p > GRID), point).any()
    slopes = compute_slopes(lambda _, p: (p > GRID) + p * GRID, point)
    assert_allclose(slopes[0], GRID, atol=1e-4)


def test_linear_parameter_that_is_small_beside_the_values():
    slopes = compute_slopes(lambda _, p: 1e12 + p * GRID, [0, 1e-20, 3], is_linear=True)
    assert_allclose(slopes, np.broadcast_to(GRID, slopes.shape), atol=1e-8)
