"""Common curves, each with start values taken from the data.

They are ordinary mean functions whose predictor is called ``x``:

>>> jr.NLS(jr.curves.hill, x="dose", y="response", fixed={"bottom": 0}).fit(plate)
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxreg.arrays import xp
from jaxreg.binding.component_sum import ComponentSum
from jaxreg.core.parameters import DEFAULT_TRANSFORMS
from jaxreg.regression import guesses
from jaxreg.regression.components import DECLARED_ROLES, EXCHANGEABLE_RATES, Role
from jaxreg.regression.guesses import register_start_rule
from jaxreg.tracing.faddeeva import compute_voigt

__all__ = [
    "asymptotic",
    "biexponential",
    "damped_sine",
    "emax",
    "exponential",
    "gaussian_peak",
    "geometric",
    "gompertz",
    "hill",
    "line",
    "logistic3",
    "logistic4",
    "logistic5",
    "lorentzian_peak",
    "michaelis_menten",
    "oral_dose",
    "power",
    "pseudo_voigt_peak",
    "sum_components",
    "voigt_peak",
    "weibull",
]


@register_start_rule(lambda data: {"b": guesses.estimate_log_slope(data)})
def exponential(x: Any, a: Any, b: Any) -> Any:
    """a·e^(b·x)."""
    return a * jnp.exp(b * x)


@register_start_rule(lambda data: {"b": xp.exp(guesses.estimate_log_slope(data))})
def geometric(x: Any, a: Any, b: Any) -> Any:
    """a·b^x: the exponential, with b as the factor for one unit of x."""
    return a * jnp.exp(jnp.log(b) * x)


@register_start_rule(lambda data: {"b": guesses.estimate_log_slope(data.with_log_x())})
def power(x: Any, a: Any, b: Any) -> Any:
    """a·x^b."""
    return a * x**b


@register_start_rule(lambda data: {"rate": 1 / guesses.estimate_transition(data).spread})
def asymptotic(x: Any, asymptote: Any, initial: Any, rate: Any) -> Any:
    """From `initial` at x = 0 to `asymptote`, exponentially."""
    return asymptote + (initial - asymptote) * jnp.exp(-rate * x)


@register_start_rule(guesses.guess_sigmoid)
def logistic3(x: Any, top: Any, mid: Any, slope: Any) -> Any:
    """top / (1 + e^(−slope·(x − mid)))."""
    return top / (1 + jnp.exp(-slope * (x - mid)))


@register_start_rule(guesses.guess_sigmoid)
def logistic4(x: Any, bottom: Any, top: Any, mid: Any, slope: Any) -> Any:
    """From `bottom` to `top`. Without a start the slope is positive, and top may be the lower."""
    return bottom + (top - bottom) / (1 + jnp.exp(-slope * (x - mid)))


@register_start_rule(lambda data: {**guesses.guess_sigmoid(data), "asymmetry": 1.0})
def logistic5(x: Any, bottom: Any, top: Any, mid: Any, slope: Any, asymmetry: Any) -> Any:
    """bottom + (top − bottom) / (1 + e^(−slope·(x − mid)))^asymmetry."""
    return bottom + (top - bottom) * jnp.exp(-asymmetry * jnp.logaddexp(0, -slope * (x - mid)))


@register_start_rule(
    lambda data: dict(zip(("ec50", "slope"), guesses.guess_dose_response(data), strict=True))
)
def hill(x: Any, bottom: Any, top: Any, ec50: Any, slope: Any) -> Any:
    """bottom + (top − bottom) / (1 + (ec50/x)^slope), for doses x from zero up."""
    return bottom + (top - bottom) / (1 + jnp.exp(slope * (jnp.log(ec50) - jnp.log(x))))


@register_start_rule(lambda data: {"km": guesses.guess_dose_response(data)[0]})
def michaelis_menten(x: Any, vmax: Any, km: Any) -> Any:
    """vmax·x / (km + x)."""
    return vmax * x / (km + x)


@register_start_rule(guesses.guess_sigmoid)
def gompertz(x: Any, top: Any, mid: Any, slope: Any) -> Any:
    """top·exp(−e^(−slope·(x − mid))), which is steepest at `mid`."""
    return top * jnp.exp(-jnp.exp(-slope * (x - mid)))


@register_start_rule(
    lambda data: dict(zip(("scale", "shape"), guesses.guess_dose_response(data), strict=True))
)
def weibull(x: Any, bottom: Any, top: Any, scale: Any, shape: Any) -> Any:
    """top − (top − bottom)·exp(−(x/scale)^shape), for x from zero up."""
    return top - (top - bottom) * jnp.exp(-jnp.exp(shape * (jnp.log(x) - jnp.log(scale))))


@register_start_rule(
    lambda data: {
        "rate1": -guesses.estimate_log_slope(data) / 3,
        "rate2": -guesses.estimate_log_slope(data) * 3,
    }
)
def biexponential(x: Any, a1: Any, rate1: Any, a2: Any, rate2: Any) -> Any:
    """a1·e^(−rate1·x) + a2·e^(−rate2·x). Without start values, the slower rate comes first."""
    return a1 * jnp.exp(-rate1 * x) + a2 * jnp.exp(-rate2 * x)


@register_start_rule(guesses.guess_peak)
def gaussian_peak(x: Any, height: Any, centre: Any, width: Any, baseline: Any = 0.0) -> Any:
    """A bell with standard deviation `width`. Name `baseline` in `start` to estimate it."""
    return baseline + height * jnp.exp(-0.5 * ((x - centre) / width) ** 2)


@register_start_rule(guesses.guess_peak)
def lorentzian_peak(x: Any, height: Any, centre: Any, width: Any, baseline: Any = 0.0) -> Any:
    """height / (1 + ((x − centre)/width)²), where `width` is the half width at half maximum."""
    return baseline + height / (1 + ((x - centre) / width) ** 2)


@register_start_rule(guesses.guess_voigt_peak)
def voigt_peak(
    x: Any, height: Any, centre: Any, width: Any, lorentzian_width: Any, baseline: Any = 0.0
) -> Any:
    """A Gaussian with standard deviation `width`, convolved with a Lorentzian whose half width at
    half maximum is `lorentzian_width`, and scaled to `height` at its centre."""
    profile = compute_voigt(x - centre, width, lorentzian_width)
    return baseline + height * (profile / compute_voigt(0.0, width, lorentzian_width))


@register_start_rule(lambda data: {**guesses.guess_peak(data), "fraction": 0.5})
def pseudo_voigt_peak(
    x: Any, height: Any, centre: Any, width: Any, fraction: Any, baseline: Any = 0.0
) -> Any:
    """`fraction` of a Lorentzian plus the rest of a Gaussian, which have the same `height` and the
    same half width at half maximum, `width`."""
    square = ((x - centre) / width) ** 2
    gaussian = jnp.exp(-0.6931471805599453 * square)  # log 2
    return baseline + height * (gaussian + fraction * (1 / (1 + square) - gaussian))


@register_start_rule(lambda data: {})
def line(x: Any, intercept: Any, slope: Any) -> Any:
    """intercept + slope·x."""
    return intercept + slope * x


@register_start_rule(guesses.guess_damped_sine)
def damped_sine(
    x: Any, amplitude: Any, frequency: Any, phase: Any, rate: Any, baseline: Any = 0.0
) -> Any:
    """amplitude·e^(−rate·x)·sin(2π·frequency·x + phase), with `frequency` in cycles per unit."""
    return baseline + amplitude * jnp.exp(-rate * x) * jnp.sin(2 * jnp.pi * frequency * x + phase)


@register_start_rule(lambda data: {"ec50": guesses.guess_dose_response(data)[0]})
def emax(x: Any, baseline: Any, emax: Any, ec50: Any) -> Any:
    """baseline + emax·x / (ec50 + x)."""
    return baseline + emax * x / (ec50 + x)


@register_start_rule(guesses.guess_oral_dose)
def oral_dose(x: Any, scale: Any, ke: Any, ka: Any) -> Any:
    """scale·ka/(ka − ke)·(e^(−ke·x) − e^(−ka·x)): one compartment with first-order absorption.

    `scale` is the absorbed dose divided by the volume. The curve is zero before the dose at x = 0,
    and accurate where the rates are equal. Exchanging the rates gives the same curve at another
    scale (flip-flop), so without start values or bounds the absorption rate `ka` is the larger.
    """
    time, is_ordered = jnp.where(x < 0, 0.0, x), ka >= ke
    slow, fast = jnp.where(is_ordered, ke, ka), jnp.where(is_ordered, ka, ke)
    # (1 − e^(−u))/u by its series near zero, where the quotient's derivatives lose their digits.
    u = (fast - slow) * time
    series = 1 - u / 2 * (1 - u / 3 * (1 - u / 4 * (1 - u / 5 * (1 - u / 6))))
    safe_u = jnp.where(u < 0.01, 1.0, u)
    ratio = jnp.where(u < 0.01, series, -jnp.expm1(-safe_u) / safe_u)
    return scale * (ka * time * jnp.exp(-slow * time) * ratio)


def sum_components(**components: Callable[..., Any]) -> ComponentSum:
    """Return the sum of several curves as one curve, with parameters named `component.parameter`.

    Start values are found from the data. Components with the same function are reported in
    ascending order of their centres, unless `start` or `bounds` imply another order.

    Parameters
    ----------
    **components : callable
        Curves of this module, or any functions ``f(x, a, b, ...)`` of the same predictor.

    Examples
    --------
    >>> curve = sum_components(left=gaussian_peak, right=gaussian_peak, baseline=line)
    >>> fit = jr.NLS(curve, x="shift", y="intensity").fit(spectrum)
    >>> fit.params["left.centre"], fit.plot.components()
    """
    return ComponentSum.read(components)


# These tables are keyed by function, because an attribute would change a stored study's digest.
DEFAULT_TRANSFORMS.update(
    {
        emax: {"ec50": "log"},
        gaussian_peak: {"width": "log"},
        geometric: {"b": "log"},
        hill: {"ec50": "log"},
        lorentzian_peak: {"width": "log"},
        michaelis_menten: {"km": "log"},
        oral_dose: {"ke": "log", "ka": "log"},
        pseudo_voigt_peak: {"width": "log", "fraction": "logit"},
        voigt_peak: {"width": "log", "lorentzian_width": "log"},
        weibull: {"scale": "log"},
    }
)
EXCHANGEABLE_RATES[oral_dose] = ("ke", "ka")
_PEAK_ROLES = {"height": Role("amplitude"), "centre": Role("location"), "baseline": Role("linear")}
DECLARED_ROLES.update(
    {
        gaussian_peak: _PEAK_ROLES | {"width": Role("width")},
        line: {"intercept": Role("linear"), "slope": Role("linear")},
        lorentzian_peak: _PEAK_ROLES | {"width": Role("width")},
        pseudo_voigt_peak: _PEAK_ROLES | {"width": Role("width"), "fraction": Role("shape", 0.5)},
        voigt_peak: _PEAK_ROLES | dict.fromkeys(("width", "lorentzian_width"), Role("width", 0.6)),
    }
)
