"""How often the default fit of a sum of peaks reaches the optimum of a fit started at the truth.

    python -m benchmarks.components [--count 200] [--seed 0] [--verbose] [scenario ...]

Each random spectrum has two to eight peaks of unequal heights and widths, some as close as 1.5
mean widths, in random units. A miss has a chi-square more than 0.1 above the reference's.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxreg as jr
from jaxreg import curves


def area_gaussian(x: Any, area: Any, mean: Any, variance: Any) -> Any:
    """A user's peak, whose parameters have other names and roles than those of a built-in one."""
    return area * jnp.exp(-0.5 * (x - mean) ** 2 / variance) / jnp.sqrt(2 * np.pi * variance)


class Scenario(NamedTuple):
    shapes: tuple[Callable[..., Any], ...] = (curves.gaussian_peak,)  # repeated in this order
    background: Callable[..., Any] = curves.line
    dip_share: float = 0.0
    started_share: float = 0.0  # of the peaks, whose centre gets a rough start value


SCENARIOS = {
    "gaussian": Scenario(),
    "lorentzian": Scenario((curves.lorentzian_peak,)),
    "pseudo_voigt": Scenario((curves.pseudo_voigt_peak,)),
    "voigt": Scenario((curves.voigt_peak,)),
    "mixed": Scenario((curves.gaussian_peak, curves.lorentzian_peak)),
    "dips": Scenario(dip_share=0.4),
    "decay": Scenario(background=curves.exponential),
    "user": Scenario((area_gaussian,)),
    "partial": Scenario(started_share=0.5),
}


def draw_peak(shape: Any, x: Any, height: float, centre: float, width: float, rng: Any) -> tuple:
    """Return the parameters by name, and the values at `x` from formulas in NumPy."""
    params, z = {"height": height, "centre": centre, "width": width}, (x - centre) / width
    if shape is curves.lorentzian_peak:
        return params, height / (1 + z**2)
    if shape is curves.pseudo_voigt_peak:
        fraction = rng.uniform(0.2, 0.8)
        values = fraction / (1 + z**2) + (1 - fraction) * 2 ** -(z**2)
        return params | {"fraction": fraction}, height * values
    if shape is curves.voigt_peak:
        widths = width * rng.uniform(0.4, 0.8, 2)
        values = special.voigt_profile(x - centre, *widths) / special.voigt_profile(0, *widths)
        return params | {"width": widths[0], "lorentzian_width": widths[1]}, height * values
    if shape is area_gaussian:
        params = {"area": height * width * np.sqrt(2 * np.pi), "mean": centre, "variance": width**2}
    return params, height * np.exp(-0.5 * z**2)


def draw_spectrum(scenario: Scenario, rng: np.random.Generator) -> tuple[Any, dict, dict, dict]:
    """Return a curve, its data, the true parameters and a partial start."""
    count, extent, unit = rng.integers(2, 9), 10 ** rng.uniform(-6, 6), 10 ** rng.uniform(-6, 6)
    widths = np.exp(rng.uniform(0, np.log(3), count))
    gaps = (widths[1:] + widths[:-1]) / 2 * np.exp(rng.uniform(np.log(1.5), np.log(8), count - 1))
    centres = np.cumsum([rng.uniform(3, 10) * widths[0], *gaps])
    scale = extent / (centres[-1] + rng.uniform(3, 10) * widths[-1])
    origin = extent * rng.choice([0, -0.5, 5])
    x = origin + np.linspace(0, extent, 250 if count < 5 else 500)
    heights = unit * 5 ** rng.uniform(-1, 0, count)
    heights *= np.where(rng.random(count) < scenario.dip_share, -1, 1)

    level, slope = unit * rng.uniform(0.2, 2), rng.uniform(-1, 1) * unit / extent
    truth, mean = {"base.intercept": level - slope * origin, "base.slope": slope}, level
    if scenario.background is curves.line:
        mean = level + slope * (x - origin)
    else:
        rate = -rng.uniform(1, 5) / extent
        truth = {"base.a": level * np.exp(-rate * origin), "base.b": rate}
        mean = level * np.exp(rate * (x - origin))
    shapes = [scenario.shapes[index % len(scenario.shapes)] for index in range(count)]
    start = {}
    for position, index in enumerate(rng.permutation(count)):
        centre, width = origin + scale * centres[position], scale * widths[position]
        params, values = draw_peak(shapes[index], x, heights[position], centre, width, rng)
        truth |= {f"p{index}.{name}": value for name, value in params.items()}
        mean = mean + values
        if rng.random() < scenario.started_share:
            start[f"p{index}.centre"] = centre + width * rng.uniform(-0.7, 0.7)
    y = mean + unit * 10 ** rng.uniform(-2.7, -1.5) * rng.normal(size=len(x))
    peaks = {f"p{index}": shape for index, shape in enumerate(shapes)}
    return curves.sum_components(**peaks, base=scenario.background), {"x": x, "y": y}, truth, start


def run_scenario(name: str, count: int, first_seed: int, is_verbose: bool) -> None:
    excesses, seconds = [], []
    for seed in range(first_seed, first_seed + count):
        rng = np.random.default_rng([seed, list(SCENARIOS).index(name)])
        curve, data, truth, start = draw_spectrum(SCENARIOS[name], rng)
        reference = jr.NLS(curve, x="x", start=truth).fit(data)
        if reference.status not in ("converged", "boundary"):  # the data do not determine it
            continue
        began = time.process_time()
        fit = jr.NLS(curve, x="x", start=start).fit(data)
        seconds.append(time.process_time() - began)
        excesses.append((fit.deviance - reference.deviance) / reference.dispersion)
        if is_verbose and not excesses[-1] < 0.1:
            peak_count = len(curve.components) - 1
            print(f"  seed {seed}: {peak_count} peaks, {fit.status}, excess {excesses[-1]:.3g}")
    misses, gross_misses = (np.sum(~(np.array(excesses) < limit)) for limit in (0.1, 10))
    print(
        f"{name:13} {len(excesses):4} spectra {misses:3} misses, {gross_misses} by more than 10;"
        f" CPU seconds: median {np.median(seconds):.2f}, maximum {max(seconds):.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", choices=list(SCENARIOS))
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jr.FitWarning)
    for name in options.scenarios or SCENARIOS:
        run_scenario(name, options.count, options.seed, options.verbose)


if __name__ == "__main__":
    main()
