"""Results on the original scale of a response that a link or the formula has transformed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxreg.binding.solution import Solution
from jaxreg.data.response_scale import ResponseScale, find_response_scale
from jaxreg.errors import InputError, check_choice
from jaxreg.results.analysis.terms import HasSpec
from jaxreg.results.distribution import get_link
from jaxreg.results.measures import compute_squared_correlation

_RATIO_NAMES = {"logit": "odds ratio", "log": "ratio of means", "cloglog": "hazard ratio"}


def get_response_scale(solution: HasSpec) -> ResponseScale | None:
    """Return the transformation in a response such as log(y), if there is one."""
    design = solution.spec.design
    return find_response_scale(design.response_tree) if design else None


def require_response_scale(solution: HasSpec) -> ResponseScale:
    scale, builder = get_response_scale(solution), solution.spec.builder
    if scale is None or builder.family is None or builder.family.name != "gaussian":
        raise InputError(
            "Only a least-squares fit whose formula takes a logarithm or root of the response, as "
            f"in log(y) or sqrt(y + 1), can be retransformed; got {builder.form.response_name}."
        )
    return scale


def retransform_means(solution: Solution, means: np.ndarray, method: str) -> np.ndarray:
    def get_errors() -> tuple[np.ndarray, np.ndarray]:
        return solution.observed.y - solution.describe()[1], solution.observed.counts

    dispersion = float(solution.solve_result.dispersion)
    return apply_retransform(solution, means, method, dispersion, get_errors)


def apply_retransform(
    solution: HasSpec, means: np.ndarray, method: str, dispersion: Any, get_errors: Callable
) -> np.ndarray:
    """`get_errors` returns the residuals and their counts, with the rows in the last axis."""
    check_choice("retransform", method, ("smearing", "normal", "median"))
    scale = require_response_scale(solution)
    if method == "median":
        return scale.invert(means)
    builder = solution.spec.builder
    if builder.weighting.weights or builder.traits.has_variance_function:
        option = "weights" if builder.weighting.weights else "variance="
        raise InputError(
            f"retransform={method!r} is unsupported with {option}, because the errors' variance "
            "differs by row. Use retransform='median', or a GLM with a log link."
        )
    if method == "normal":
        return scale.compute_normal_mean(means, dispersion)
    return scale.compute_smeared_mean(means, *get_errors())


def get_ratio_scale(solution: HasSpec) -> tuple[float, str]:
    """Return the factor that turns a coefficient into a log ratio, and the name of the ratio."""
    link, scale = get_link(solution.spec.builder).name, get_response_scale(solution)
    if link in _RATIO_NAMES:
        return 1.0, _RATIO_NAMES[link]
    if link == "identity" and scale and scale.rate:
        return scale.rate, "ratio of medians"
    raise InputError("Ratios need a logit, log or cloglog link, or a response such as log(y).")


def compute_original_r2(solution: HasSpec, y: Any, fitted: Any, weights: Any) -> np.ndarray:
    design = solution.spec.design
    if scale := get_response_scale(solution):
        y, fitted = scale.invert(y), scale.invert(fitted)
    elif design and design.response_tree.operation not in ("column", "cbind"):
        require_response_scale(solution)
    return compute_squared_correlation(y, fitted, weights)
