"""Start values estimated from the data, for curves whose parameters have known roles.

Only nonlinear parameters need one. A guess competes with the search's other candidates.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.regression.base import PredictorProblem
from jaxreg.regression.predictors import NonlinearPredictor

_MAX_FREQUENCY_COUNT = 512


class Points(NamedTuple):
    x: Array
    y: Array
    counts: Array

    def with_log_x(self) -> "Points":
        is_positive = self.x > 0
        return Points(xp.log(xp.where(is_positive, self.x, 1)), self.y, self.counts * is_positive)

    def compute_mean(self, values: Array, weights: Scalar = 1) -> Array:
        return xp.sum(self.counts * weights * values) / xp.sum(self.counts * weights)


type StartRule = Callable[[Points], Mapping[str, Scalar]]
START_RULES: dict[Callable[..., Any], StartRule] = {}  # by mean function


def register_start_rule[Mean: Callable[..., Any]](rule: StartRule) -> Callable[[Mean], Mean]:
    def register(function: Mean) -> Mean:
        START_RULES[function] = rule
        return function

    return register


def find_start_rule(function: Callable[..., Any]) -> StartRule | None:
    """Compare by identity, because a user's callable may be unhashable."""
    return next((rule for curve, rule in START_RULES.items() if curve is function), None)


@dataclass(frozen=True)
class Guess:
    """Applies `rule` to a problem, and returns a value for each of the parameters `names`."""

    rule: StartRule
    names: tuple[str, ...]
    exchangeable_indices: tuple[int, ...] = ()  # of two estimated rates that can change roles

    def __call__(self, problem: PredictorProblem, defaults: Array) -> Array:
        assert isinstance(problem.predictor, NonlinearPredictor)
        counts, columns = problem.dataset.counts, (problem.predictor.columns[0], problem.dataset.y)
        x, y = (xp.where(counts > 0, column.ravel(), 0) for column in columns)
        values = self.rule(Points(x, y, counts))
        return xp.stack([values.get(name, defaults[j]) for j, name in enumerate(self.names)])


class Transition(NamedTuple):
    centre: Array
    spread: Array
    direction: Array


def estimate_log_slope(data: Points) -> Array:
    """Return the slope of log|y| on x, weighted to approximate least squares on y."""
    weights, logs = data.y**2, xp.log(xp.where(data.y == 0, 1, xp.abs(data.y)))
    x = data.x - data.compute_mean(data.x, weights)
    return data.compute_mean(x * logs, weights) / data.compute_mean(x**2, weights)


def estimate_transition(data: Points) -> Transition:
    """Return the mean and standard deviation of x where the response is between its extremes."""
    row_mask = data.counts > 0
    low = xp.min(data.y, where=row_mask, initial=xp.inf)
    fraction = (data.y - low) / (xp.max(data.y, where=row_mask, initial=-xp.inf) - low)
    weights = (fraction * (1 - fraction)) ** 2 + 1e-6
    centre = data.compute_mean(data.x, weights)
    trend = data.compute_mean((data.x - data.compute_mean(data.x)) * xp.abs(data.y))
    spread = xp.sqrt(data.compute_mean((data.x - centre) ** 2, weights))
    return Transition(centre, spread, xp.sign(trend))


def guess_sigmoid(data: Points) -> dict[str, Array]:
    centre, spread, direction = estimate_transition(data)
    return {"mid": centre, "slope": 1.2 * direction / spread}


def guess_dose_response(data: Points) -> tuple[Array, Array]:
    """Return the half-maximal dose, and the slope in log(dose)."""
    centre, spread, _ = estimate_transition(data.with_log_x())
    return xp.exp(centre), 1.2 / spread


def guess_peak(data: Points) -> dict[str, Array]:
    excess = xp.where(data.counts > 0, data.y - data.compute_mean(data.y), 0)
    peak_index = xp.argmax(xp.abs(excess))
    centre, is_above_half = data.x[peak_index], excess / excess[peak_index] > 0.5
    max_distance = xp.max(xp.where(data.counts > 0, xp.abs(data.x - centre), 0))
    width = 1.5 * xp.sqrt(data.compute_mean((data.x - centre) ** 2, is_above_half))
    return {"centre": centre, "width": xp.maximum(width, max_distance / xp.sum(data.counts > 0))}


def guess_voigt_peak(data: Points) -> dict[str, Array]:
    peak = guess_peak(data)
    return peak | dict.fromkeys(("width", "lorentzian_width"), 0.6 * peak["width"])


def guess_damped_sine(data: Points) -> dict[str, Array]:
    """Take the frequency and the phase from the highest peak of the periodogram."""
    is_counted = data.counts > 0
    low = xp.min(data.x, where=is_counted, initial=xp.inf)
    extent = xp.max(data.x, where=is_counted, initial=-xp.inf) - low
    frequency_count = min(len(data.x), _MAX_FREQUENCY_COUNT)
    frequencies = xp.arange(1, frequency_count + 1) * xp.sum(is_counted) / extent / 2
    frequencies = frequencies / xp.maximum(frequency_count, 2 * xp.sum(is_counted))
    excess = data.counts * (data.y - data.compute_mean(data.y))
    angles = 2 * xp.pi * frequencies[:, None] * data.x
    sines, cosines = xp.sin(angles) @ excess, xp.cos(angles) @ excess
    best = xp.argmax(sines**2 + cosines**2)
    # The energy of a wave that decays within the data has its mean at 1/(2·rate).
    centroid = data.compute_mean(data.x - low, excess**2)
    rate = xp.maximum(0.5 / centroid - 1 / extent, 0.1 / extent)
    phase = xp.arctan2(cosines[best], sines[best]) % (2 * xp.pi)
    return {"frequency": frequencies[best], "phase": phase, "rate": rate}


def guess_oral_dose(data: Points) -> dict[str, Array]:
    """Rates in the ratio 8 peak at the time log(8)/(ka − ke)."""
    is_dosed = (data.counts > 0) & (data.x > 0)
    peak_time = data.x[xp.argmax(xp.where(is_dosed, xp.abs(data.y), -1))]
    return {"ke": 0.3 / peak_time, "ka": 2.4 / peak_time}
