"""Start values for parameters that are linear predictors."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxreg.backends.interface import SCREENING_ROW_COUNT, Backend, bind_static
from jaxreg.regression.coefficients import (
    CoefficientFunction,
    fill_coefficients,
)
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.strategies.curves import multistart
from jaxreg.strategies.curves.aliasing import sum_design_grams
from jaxreg.strategies.curves.problems import get_curve
from jaxreg.strategies.curves.symmetries import relabel_params
from jaxreg.strategies.interface import FitOptions

_POOLED_BUDGET = multistart.SearchBudget(128, ((6, 10),))


def find_initial_params(backend: Backend, options: FitOptions, start: np.ndarray) -> np.ndarray:
    """Return `start` with its NaNs filled. Coefficients start from the best constant parameter."""
    if not isinstance(function := options.function, CoefficientFunction):
        return multistart.guess_initial_params(backend, options, start)
    reference = start[:, function.first_indices]
    reference[:, [link.position for link in function.links]] = np.nan
    grams = sum_design_grams(backend, function)
    for link, part, gram in zip(function.links, function.slices, grams, strict=True):
        with np.errstate(all="ignore"):
            means = gram[:, -1, :-1] / gram[:, -1, -1:]
            offsets = means[:, part.stop - part.start :].sum(axis=1)
            eta = (means[:, : part.stop - part.start] * start[:, part]).sum(axis=1) + offsets
            reference[:, link.position] = link.invert(eta, np)
    pooled = _search_pooled_params(backend, options, reference)
    params = np.where(np.isnan(start), pooled[:, function.inner_indices], start)
    for link, part, gram in zip(function.links, function.slices, grams, strict=True):
        eta = link.transform_start(pooled[:, link.position])
        params[:, part] = fill_coefficients(start[:, part], eta, gram)
    if options.lower is None or options.upper is None:
        return params
    return np.clip(params, options.lower[: options.size], options.upper[: options.size])


def _search_pooled_params(backend: Backend, options: FitOptions, start: np.ndarray) -> np.ndarray:
    """Return rough estimates of the inner function's parameters, each the same in all rows."""
    function, first = options.function, options.function.first_indices
    lower, upper = (
        np.full(len(first), end) if bounds is None else np.delete(bounds, _list_extras(function))
        for bounds, end in ((options.lower, -np.inf), (options.upper, np.inf))
    )
    for link in function.links:
        lower[link.position], upper[link.position] = link.domain
    pooled = replace(options, size=len(first), function=function.inner, lower=lower, upper=upper)
    pooled = replace(pooled, transforms=None, contrast_mask=None)
    backend = backend.transform_problems(bind_static(_pool_problem, function))
    points = multistart.guess_initial_params(backend, pooled, start)
    if pooled.size > multistart.MAX_SEARCH_PARAMS:
        return points
    indices = np.arange(backend.dataset_count)
    budget = None if function.periodic else _POOLED_BUDGET
    points = multistart.search_starts(backend, pooled, indices, points, start, False, budget)
    stage, bounds = bind_static(relabel_params, pooled.linear), pooled.tile_bounds(len(indices))
    return backend.map_problems(stage, indices, (points, start, bounds), 4, SCREENING_ROW_COUNT)


def _list_extras(function: CoefficientFunction) -> np.ndarray:
    """Return the indices of all coefficients but the first of each linear predictor."""
    return np.delete(np.arange(len(function.names)), function.first_indices)


def _pool_problem(function: CoefficientFunction, problem: Any) -> Any:
    curve = get_curve(problem)
    columns = curve.columns[: -len(function.links)]
    return problem.with_predictor(NonlinearPredictor(function.inner, curve.constants, columns))
