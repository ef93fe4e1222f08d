"""Intervals from fixed replicates: R's answers, their Monte Carlo error, and failures."""

import numpy as np
import pytest
from scipy import stats

from jaxreg.resampling.intervals import (
    METHODS,
    IntervalInputs,
    compute_interval,
    compute_interval_pvalue,
)

STEPS = np.arange(1, 1000)
VALUES = stats.expon.ppf(STEPS * 0.6180339887498949 % 1) + 0.3
INFLUENCE = np.array([3, -1, -1, -0.5, -0.5])
INPUTS = IntervalInputs(
    np.array([1.1]),
    VALUES[None],
    np.array([np.sum(INFLUENCE**3) / (6 * np.sum(INFLUENCE**2) ** 1.5)]),
    np.sqrt([0.9]),
    np.sqrt(0.5 + 0.2 * VALUES + STEPS * 0.37 % 1)[None],
)
BOOT_CI = {  # boot::boot.ci(conf = level, L = INFLUENCE) of R 4.2, on these replicates
    (0.95, "percentile"): (0.3254460148724, 4.013505961928),
    (0.95, "basic"): (-1.813505961928, 1.874553985128),
    (0.95, "normal"): (-1.063563785873, 2.861015670341),
    (0.95, "bca"): (0.3829396292245, 6.613994459797),
    (0.95, "studentized"): (-1.015826132287, 1.899151235919),
    (0.873, "percentile"): (0.3661405832836, 3.072085567631),
    (0.873, "basic"): (-0.8720855676314, 1.833859416716),
    (0.873, "normal"): (-0.6291245063229, 2.42657639079),
    (0.873, "bca"): (0.4475825273696, 4.426800131109),
    (0.873, "studentized"): (-0.3839877098515, 1.798383574548),
}


@pytest.mark.parametrize(("level", "method"), BOOT_CI)
def test_equal_to_boot_ci(level, method):
    actual = compute_interval(INPUTS, level, method)
    np.testing.assert_allclose(np.ravel(actual[:2]), BOOT_CI[level, method], rtol=1e-10)
    assert not actual.fragile.any()


@pytest.mark.parametrize("method", METHODS)
def test_pvalues_invert_the_intervals(method):
    for limit in compute_interval(INPUTS, 0.8, method)[:2]:
        assert compute_interval_pvalue(INPUTS, limit, method)[0] == pytest.approx(0.2, abs=0.008)


@pytest.mark.parametrize("method", METHODS)
def test_monte_carlo_errors_match_the_spread_over_reruns(method):
    rng, ones = np.random.default_rng(0), np.ones(600)
    values = rng.gamma(8, size=(600, 1999))
    actual = compute_interval(
        IntervalInputs(7.5 * ones, values, 0.03 * ones, 3 * ones, values**0.5), 0.9, method
    )
    assert actual.lower_mcse.mean() == pytest.approx(actual.lower.std(), rel=0.12)
    assert actual.upper_mcse.mean() == pytest.approx(actual.upper.std(), rel=0.12)


@pytest.mark.parametrize("method", METHODS)
def test_intervals_sensitive_to_failures_are_fragile(method):
    values = np.tile(10 + stats.norm.ppf(STEPS * 0.6180339887498949 % 1), (3, 1))
    values[1, :1], values[2, :40] = np.nan, np.nan
    inputs = IntervalInputs(np.full(3, 10.0), values, np.zeros(3), np.ones(3), np.ones_like(values))
    actual = compute_interval(inputs, 0.95, method)
    np.testing.assert_allclose(actual[:2], [[8.04] * 3, [11.96] * 3], atol=0.05)
    assert actual.failed.tolist() == [0, 1, 40]
    assert actual.fragile.tolist() == [False, False, True]
    assert (actual.lower_worst[2], actual.upper_worst[2]) == (-np.inf, np.inf)


def test_infinite_replicates_count_in_the_tails():
    values = np.tile(np.arange(1.0, 1000), (2, 1))
    values[0, -10:], values[1, -30:] = np.inf, np.inf
    actual = compute_interval(IntervalInputs(np.full(2, 500.0), values), 0.95, "percentile")
    assert (actual.lower.tolist(), actual.upper.tolist()) == ([25, 25], [975, np.inf])
    assert not actual.fragile.any()


def test_percentiles_are_order_statistics():
    values = np.random.default_rng(0).permutation(np.append(np.arange(1.0, 1000), np.nan))
    actual = compute_interval(IntervalInputs(np.array([500.0]), values[None]), 0.95, "percentile")
    assert (actual.lower.item(), actual.upper.item()) == (25, 975)
    scores = stats.norm.ppf(np.arange(1, 51) / 51)
    actual = compute_interval(IntervalInputs(np.zeros(1), scores[None]), 0.9, "percentile")
    assert actual.lower.item() == pytest.approx(stats.norm.ppf(0.05))
