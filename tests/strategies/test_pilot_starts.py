"""Large batches whose start values come from a pilot sample, and reflections of a curve."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.optimize import curve_fit

import jaxreg as jr
from jaxreg.binding import batches
from jaxreg.strategies.curves import fallback, multistart, pilot_starts
from jaxreg.strategies.curves.pilot_starts import LARGE_BATCH_SIZE, MIN_BATCH_SIZE, PILOT_SIZE

COUNT = LARGE_BATCH_SIZE
X = np.linspace(0, 10, 20)
IS_RARE = np.arange(COUNT)[:, None] % (COUNT // PILOT_SIZE) % 16 == 7  # none is in the pilot


def compute_peak(x, height, centre, width, base):
    return height * np.exp(-0.5 * ((x - centre) / width) ** 2) + base


def compute_tilted(x, height, centre, width, base, tilt):
    return compute_peak(x, height, centre, width, base) + tilt * x


def compute_wave(x, rate, cosine, sine):
    return cosine * np.cos(rate * x) + sine * np.sin(rate * x)


def compute_logistic(x, low, high, mid, slope):
    return low + (high - low) / (1 + np.exp(slope * (mid - x)))


def compute_gompertz(x, top, lag, rate, base):
    return base + top * np.exp(-np.exp(rate * (lag - x)))


def simulate_batch(mean, ranges, noise, rare_ranges=None):
    """Return parameters that are uniform in `ranges`, and the responses."""
    rng = np.random.default_rng(0)
    params = rng.uniform(*np.transpose(ranges), (COUNT, len(ranges)))
    if rare_ranges is not None:
        params = np.where(IS_RARE, rng.uniform(*np.transpose(rare_ranges), params.shape), params)
    return params, mean(X, *params.T[..., None]) + noise * rng.standard_normal((COUNT, len(X)))


def simulate_peaks_and_dips():
    """A wide peak beside a dip is a plausible local optimum."""
    ranges = [(1, 3), (4, 6), (1.5, 2), (1, 1)]
    return simulate_batch(compute_peak, ranges, 0.05, [(-3, -1), (1, 9), (1.5, 2), (1, 1)])[1]


def compute_scipy_deviance(mean, y, start):
    return np.sum((y - mean(X, *curve_fit(mean, X, y, start)[0])) ** 2)


def record_counts(monkeypatch, name):
    """Return a list that receives the number of data sets in each call of a `multistart` step."""
    counts, function = [], getattr(multistart, name)

    def record_call(backend, options, indices, *arguments):
        counts.append(len(indices))
        return function(backend, options, indices, *arguments)

    monkeypatch.setattr(multistart, name, record_call)
    return counts


@pytest.fixture
def candidate_counts(monkeypatch):
    return record_counts(monkeypatch, "choose_candidates")


@pytest.fixture
def search_counts(monkeypatch):
    return record_counts(monkeypatch, "search_starts")


@pytest.fixture
def check_against_search(monkeypatch):
    """A function that compares a batch's fits with those without a pilot."""

    def check_batch(model, *args, **kwargs):
        actual = model.fit_many(*args, **kwargs)
        monkeypatch.setattr(batches, "MIN_BATCH_SIZE", COUNT + 1)
        expected = model.fit_many(*args, **kwargs)
        assert list(actual.status) == list(expected.status)
        np.testing.assert_allclose(actual.deviance, expected.deviance, rtol=1e-7)
        np.testing.assert_allclose(actual.params, expected.params, rtol=1e-4, atol=1e-5)

    return check_batch


def test_similar_datasets_need_no_random_candidates(candidate_counts):
    params, ys = simulate_batch(compute_logistic, [(0, 1), (3, 4), (4, 6), (1, 2)], 0.05)
    fits = jr.NLS(compute_logistic).fit_many(x=X, y=ys)
    assert PILOT_SIZE <= sum(candidate_counts) < 2 * PILOT_SIZE
    assert (fits.status == "converged").all()
    expected = [curve_fit(compute_logistic, X, ys[i], params[i])[0] for i in range(0, COUNT, 21)]
    np.testing.assert_allclose(np.asarray(fits.params)[::21], expected, atol=1e-4)


def test_a_small_batch_searches_widely_only_in_its_pilot(search_counts):
    """Random candidates miss about half of these peaks."""
    ranges = [(2, 3), (2, 8), (0.6, 1.3), (0, 1), (0, 0.2)]
    params, ys = (
        part[: 2 * MIN_BATCH_SIZE] for part in simulate_batch(compute_tilted, ranges, 0.05)
    )
    fits = jr.NLS(compute_tilted).fit_many(x=X, y=ys)
    assert 0 < sum(search_counts) <= PILOT_SIZE
    expected = [
        compute_scipy_deviance(compute_tilted, *pair) for pair in zip(ys, params, strict=True)
    ]
    np.testing.assert_allclose(fits.deviance, expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Of 2,048 fits")  # the statuses are compared
@pytest.mark.parametrize(
    "options", [{}, {"start": {"width": -1.0}}, {"bounds": {"width": (0.5, 1.9)}}], ids=str
)
def test_atypical_datasets_match_the_search(options, check_against_search):
    check_against_search(jr.NLS(compute_peak, **options), x=X, y=simulate_peaks_and_dips())


@pytest.fixture
def check_against_review(monkeypatch):
    """A function that compares a batch with one whose fits are all reviewed, and returns the share
    of the fits that were not."""
    clear_masks, find_clear_fits = [], fallback.find_clear_fits

    def record_call(*arguments):
        clear_masks.append(find_clear_fits(*arguments))
        return clear_masks[-1]

    def check_batch(mean, ys):
        monkeypatch.setattr(fallback, "find_clear_fits", record_call)
        actual = jr.NLS(mean).fit_many(x=X, y=ys)
        monkeypatch.setattr(pilot_starts, "find_clear_limits", lambda *_: None)
        expected = jr.NLS(mean).fit_many(x=X, y=ys)
        assert list(actual.status) == list(expected.status)
        np.testing.assert_allclose(actual.params, expected.params, rtol=1e-6)
        return sum(map(np.sum, clear_masks)) / COUNT

    return check_batch


@pytest.mark.filterwarnings("ignore:Of 2,048 fits")
def test_only_precise_fits_skip_the_review(check_against_review):
    """The pilot sample has peaks that are barely significant, as have the rare data sets."""
    ranges = [(1, 3), (4, 6), (1, 2), (1, 1)]
    params, ys = simulate_batch(compute_peak, ranges, 0.05, [(0.03, 0.2), *ranges[1:]])
    ys[:: COUNT // 2] = ys[[7, 23]]
    assert 0.7 < check_against_review(compute_peak, ys) < np.mean(params[:, 0] > 0.2)


def test_a_broken_line_is_always_reviewed(check_against_review):
    def compute_broken_line(x, base, slope, change, knot):
        return base + slope * x + change * np.maximum(x - knot, 0)

    ys = simulate_batch(compute_broken_line, [(0, 1), (0.2, 0.5), (1, 2), (3, 7)], 0.15)[1]
    assert check_against_review(compute_broken_line, ys) == 0


def test_fits_with_a_close_reflection_are_always_reviewed(check_against_review):
    ys = simulate_batch(compute_gompertz, [(1, 2), (4, 6), (0.7, 1.2), (0.1, 0.1)], 0.03)[1]
    assert check_against_review(compute_gompertz, ys) == 0


def test_an_imperfect_model_needs_few_wide_searches(search_counts):
    """A Gaussian leaves a pattern in the residuals of each Lorentzian peak. A few are dips."""
    rng, x = np.random.default_rng(0), np.linspace(0, 10, 48)
    truth = rng.uniform((3, 4, 0.5, 0), (6, 6, 1, 1), (MIN_BATCH_SIZE, 4))
    truth[[1, 50, 99], 0] *= -1
    height, centre, width, base = truth.T[..., None]
    ys = base + height / (1 + ((x - centre) / width) ** 2) + rng.normal(0, 0.01, (len(truth), 48))
    expected = [curve_fit(compute_peak, x, *pair)[0] for pair in zip(ys, truth, strict=True)]
    np.testing.assert_allclose(jr.NLS(compute_peak).fit_many(x=x, y=ys).params, expected, atol=1e-3)
    assert PILOT_SIZE < sum(search_counts) < 1.5 * PILOT_SIZE


def fit_waves(x, rates, noise):
    """Return the estimates, and SciPy's from the true values."""
    rng = np.random.default_rng(0)
    truth = np.array([rates, *rng.uniform(0.5, 3, (2, len(rates)))])
    ys = compute_wave(x, *truth[..., None]) + noise * rng.standard_normal((len(rates), len(x)))
    expected = [curve_fit(compute_wave, x, *pair)[0] for pair in zip(ys, truth.T, strict=True)]
    return jr.NLS(compute_wave).fit_many(x=x, y=ys).params, expected


def test_similar_waves_need_no_wide_search(search_counts):
    """A few waves are much slower than the pilot's, or near the Nyquist limit of 5.97."""
    rates = np.random.default_rng(1).uniform(4.8, 5.6, MIN_BATCH_SIZE)
    rates[[1, 50, 99, 101, 102]] = 0.7, 2, 3, 5.8, 5.9
    np.testing.assert_allclose(*fit_waves(X, rates, 0.05), rtol=1e-4)
    assert PILOT_SIZE < sum(search_counts) < 1.5 * PILOT_SIZE


def test_waves_with_plausible_aliases_are_all_searched(search_counts):
    x, rng = np.r_[np.linspace(0, 2, 10), np.linspace(18, 20, 10)], np.random.default_rng(1)
    rates, noise = rng.uniform(7, 8, MIN_BATCH_SIZE), rng.uniform(0.02, 0.3, (MIN_BATCH_SIZE, 1))
    fit_waves(x, rates, noise)
    assert sum(search_counts) == PILOT_SIZE + MIN_BATCH_SIZE


def test_a_wave_with_a_gap_that_the_pilot_lacks_is_searched():
    rng, x = np.random.default_rng(0), np.linspace(0, 20, 60)
    truth = rng.uniform((4, 1, 1), (4.6, 3, 3), (MIN_BATCH_SIZE, 3))
    ys = compute_wave(x, *truth.T[..., None]) + rng.normal(0, 0.3, (len(truth), len(x)))
    ys[3::8, 7:53] = np.nan
    rates = jr.NLS(compute_wave).fit_many(x=x, y=ys).params["rate"]
    expected = [jr.NLS(compute_wave).fit(x=x, y=y).params["rate"] for y in ys[3::8]]
    np.testing.assert_allclose(rates[3::8], expected, rtol=1e-6)


def test_a_trend_does_not_hide_a_larger_second_peak():
    def compute_mean(x, height, centre, width, tilt):
        return compute_tilted(x, height, centre, width, 0, tilt)

    rng, x = np.random.default_rng(0), np.linspace(0, 10, 60)
    truth = rng.uniform((2, 2.8, 0.4, 2), (10, 3.2, 0.5, 3), (MIN_BATCH_SIZE, 4))
    second_heights = truth[:, :1] * rng.uniform(0.2, 0.5, (len(truth), 1))
    truth[5, 0], second_heights[5] = 2.5, 4
    ys = compute_mean(x, *truth.T[..., None]) + compute_peak(x, second_heights, 7.5, 0.45, 0)
    ys += rng.normal(0, 0.05, ys.shape)
    expected = curve_fit(compute_mean, x, ys[5], [4, 7.5, 0.45, 2.5])[0]
    actual = jr.NLS(compute_mean).fit_many(x=x, y=ys).params.iloc[5]
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_ragged_groups_match_the_search(check_against_search):
    ys = simulate_peaks_and_dips()
    group, row = np.nonzero(np.random.default_rng(1).random(ys.shape) < 0.95)
    table = {"group": group, "x": X[row], "y": ys[group, row]}
    check_against_search(jr.NLS(compute_peak), table, by="group")


@pytest.mark.filterwarnings("ignore:Of 2,048 fits")
@pytest.mark.parametrize("value", [0, np.nan])
def test_uninformative_pilot_is_not_used(value, check_against_search):
    ys = simulate_batch(compute_logistic, [(0, 1), (3, 4), (4, 6), (1, 2)], 0.05)[1]
    ys[:: COUNT // PILOT_SIZE] = value
    check_against_search(jr.NLS(compute_logistic), x=X, y=ys)


def test_robust_scale_takes_no_pilot(candidate_counts):
    ys = simulate_batch(compute_logistic, [(0, 1), (3, 4), (4, 6), (1, 2)], 0.05)[1]
    jr.NLS(compute_logistic, loss="huber").fit_many(x=X, y=ys)
    assert sum(candidate_counts) == COUNT


def test_results_do_not_depend_on_workers(monkeypatch):
    model, ys = jr.NLS(compute_peak), simulate_peaks_and_dips()
    monkeypatch.setenv("JAXREG_THREADS", "1")
    expected = model.fit_many(x=X, y=ys)
    monkeypatch.setenv("JAXREG_THREADS", "2")
    with ThreadPoolExecutor(2) as executor:
        actual = pickle.loads(pickle.dumps(model.fit_many(x=X, y=ys, executor=executor)))
    np.testing.assert_array_equal(actual.params, expected.params)
    np.testing.assert_allclose(actual[7].params, model.fit(x=X, y=ys[7]).params, rtol=1e-5)


@pytest.mark.parametrize("top_range", [(1, 2), (-2, -1)])
def test_asymmetric_sigmoid_has_the_better_orientation(top_range):
    """With `top` and `rate` negated, this curve has a second, plausible optimum."""
    ranges = [top_range, (3, 7), (0.7, 1.2), (0.1, 0.1)]
    (params, ys), model = simulate_batch(compute_gompertz, ranges, 0.03), jr.NLS(compute_gompertz)
    limits = [compute_scipy_deviance(compute_gompertz, ys[i], params[i]) for i in range(100)]
    limits = np.array(limits) * (1 + 1e-7)
    assert (np.asarray(model.fit_many(x=X, y=ys).deviance)[:100] <= limits).all()
    assert ([model.fit(x=X, y=y).deviance for y in ys[:8]] <= limits[:8]).all()


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
def test_a_robust_fit_without_start_values_avoids_the_reflected_optimum(loss):
    x, truth = np.linspace(0, 24, 48), [1.4, 9, 0.4, 0.1]
    ys = compute_gompertz(x, *truth) + 0.04 * np.random.default_rng(0).standard_normal((12, 48))
    ys[:, 7] += 0.6
    expected = jr.NLS(compute_gompertz, start=truth, loss=loss).fit_many(x=x, y=ys).params
    model = jr.NLS(compute_gompertz, loss=loss)
    np.testing.assert_allclose(model.fit_many(x=x, y=ys).params, expected, rtol=1e-4)
    np.testing.assert_allclose(model.fit(x=x, y=ys[0]).params, expected.iloc[0], rtol=1e-4)
