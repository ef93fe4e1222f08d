"""The line scans and the restart queue of profiled criteria."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxreg.arrays import xp
from jaxreg.profiled.line_scans import find_other_basins
from jaxreg.profiled.restarts import RestartQueue
from jaxreg.runtime import programs

GRID = np.linspace(-3, 3, 13)


def scan_double_well(tilt):
    """Scan (x² − 1)² + tilt·x from its minimum near x = −1."""

    def compute_criterion(point):
        return ((point**2 - 1) ** 2 + tilt * point).sum()

    minimum, grids = xp.asarray([-1.0]), xp.asarray(GRID[None])
    return find_other_basins(compute_criterion, minimum, (grids[..., None], grids, minimum), 1)


@pytest.mark.parametrize(("tilt", "expected"), [(0.0, 1.0), (-0.5, 1.0), (2.5, np.nan)])
def test_scan_returns_the_best_probe_of_another_basin(tilt, expected):
    assert_array_equal(programs.run_program(scan_double_well, np.float64(tilt)), [[expected]])


def drain_queue(propose, module):
    """Return the starts for one data set, whose proposals depend on the number of solves."""
    queue, starts = RestartQueue.create((3, 1), module), []
    while (
        queue := queue.refill_restarts(module.asarray(propose(len(starts)))[:, None], module)
    ).pending_mask.any():
        start, queue = queue.pop_start(module.asarray([7.0, 0.0]), module)
        starts.append(start.tolist())
    return starts


@pytest.mark.parametrize("module", [np, jnp])
def test_queue_skips_missing_and_repeated_restarts(module):
    starts = drain_queue(lambda count: [1.0, np.nan, 5.0 if count else 2.0], module)
    assert starts == [[7, 1], [7, 2], [7, 5]]


def test_queue_ends_after_four_rounds():
    assert len(drain_queue(lambda count: [1.0 * count, np.nan, np.nan], np)) == 4


def test_data_sets_of_a_batch_advance_independently():
    proposals = np.array([[[1.0], [2.0]], [[np.nan], [3.0]], [[np.nan], [np.nan]]])
    queue = RestartQueue.create(proposals.shape, np).refill_restarts(proposals, np)
    starts, queue = queue.pop_start(np.zeros((3, 2)), np)
    assert_array_equal(starts[:2, 1], [1, 3])
    assert_array_equal(queue.refill_restarts(proposals, np).pending_mask.sum(axis=1), [1, 0, 0])
