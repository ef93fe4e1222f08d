"""`map_points` in a wide tile, where it is a loop."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxreg.strategies.curves.point_maps import map_points
from jaxreg.tracing.config import use_config
from jaxreg.tracing.lanes.mapping import vmap_lanes

WIDTH = 8


@pytest.mark.parametrize("count", [0, 3, 20])
def test_a_tile_evaluates_each_point_that_some_lane_needs(count):
    points = np.random.default_rng(0).normal(size=(WIDTH, count, 2))
    needed_mask = np.eye(WIDTH, count, dtype=bool) & (np.arange(count) != 1)

    def run_lane(batched, _):
        compute = partial(map_points, lambda point: jnp.sum(point**2), batched[0])
        return (compute(), compute(needed_mask=batched[1])), ()

    with use_config():
        complete, selected = jax.jit(partial(vmap_lanes, run_lane, WIDTH))(
            (points, needed_mask), ()
        )[0]
    expected = np.sum(points**2, axis=2)
    np.testing.assert_allclose(complete, expected)
    np.testing.assert_allclose(selected, expected * needed_mask.any(axis=0))
