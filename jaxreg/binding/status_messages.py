"""Messages that explain the status of a fit or of a batch."""

from typing import Any

import numpy as np

from jaxreg.binding.pandas_labels import create_frame, create_named_series
from jaxreg.binding.solution import Solution
from jaxreg.errors import FitError, warn_fit
from jaxreg.solvers.interfaces import STATUS_NAMES, Status


def raise_if_failed(solution: Solution) -> None:
    if solution.status >= Status.ITERATION_LIMIT:
        last_params = create_named_series(solution.coefficients, solution.spec.names)
        message = solution.message_prefix + describe_fit_status(solution)
        raise FitError(message, STATUS_NAMES[solution.status], last_params)


def describe_fit_status(solution: Solution) -> str:
    """Explain a status other than "converged"."""
    builder, function = solution.spec.builder, solution.spec.fit_options.function
    if message := builder.describe_status(solution):
        return message
    names, result = np.array(solution.spec.names), solution.solve_result
    params, flagged_mask = solution.estimates.params[0], solution.estimates.flagged_mask[0]
    flagged_names, remark = ", ".join(names[flagged_mask]), builder.remarks.get(solution.status)
    match solution.status:
        case Status.BOUNDARY:
            boundaries = "; ".join(_list_boundaries(solution))
            if remark and not boundaries:
                return f"The optimum lies on a boundary: {remark}."
            return (
                f"The optimum lies on a boundary: {boundaries}. Wald tests and intervals do not "
                "hold there."
            )
        case Status.SEPARATED:
            limits = ", ".join(
                f"{name} {'has no determined value' if np.isnan(value) else f'is {value:+}'}"
                for name, value in zip(names[flagged_mask], params[flagged_mask], strict=True)
            )
            return f"The data are separated, so some estimates are infinite: {limits}."
        case Status.UNBOUNDED:
            return (
                "The fit is unbounded: it has no finite optimum, and improves as these "
                f"diverge: {describe_limits(solution)}. The fitted values are those of the limit. "
                "Add bounds or use a simpler curve."
            )
        case Status.UNIDENTIFIED if remark and not flagged_names:
            return remark
        case Status.UNIDENTIFIED if function is None:
            return (
                "These columns are aliased with earlier ones, so their coefficients are "
                f"unidentified: {flagged_names}."
            )
        case Status.UNIDENTIFIED:
            return (
                "These parameters are unidentified, being redundant or having no derivative: "
                f"{flagged_names}. They have no standard errors."
            )
        case Status.TOO_FEW_ROWS:
            return f"There are too few rows: {result.nobs:g} for {len(names)} parameters."
        case Status.NON_FINITE if function is not None and function.forward_only:
            return (
                "The function or its derivatives are not finite at any start that was tried. A "
                "solver inside it may have failed, as diffrax does on unsorted times. Call the "
                "function on the columns to see its own error."
            )
        case Status.NON_FINITE:
            return (
                "The mean or its derivatives are not finite, or the mean lies outside the family's "
                "range, at every start that was tried. Check the model's domain, rescale "
                "columns of extreme size, or give other start values."
            )
    return (
        f"The solver reached its iteration limit or stopped improving after {result.iterations} "
        "iterations, short of an optimum. Give better start values, or centre and scale the "
        "predictors."
    )


def describe_limits(solution: Solution) -> str:
    """List the divergent and the undetermined parameters of an unbounded fit."""
    estimates = solution.estimates
    rows = zip(solution.spec.names, estimates.params[0], estimates.flagged_mask[0], strict=True)
    return ", ".join(
        f"{name} ({'undetermined' if np.isnan(value) else f'to {value:.4g}'})"
        for name, value, is_flagged in rows
        if is_flagged
    )


def format_status_counts(status: np.ndarray) -> str:
    counts = ((np.count_nonzero(status == code), name) for code, name in enumerate(STATUS_NAMES))
    return ", ".join(f"{count:,} {name}" for count, name in counts if count)


def tabulate_statuses(status: np.ndarray) -> Any:
    """Return a DataFrame with the counts in each row of `status`, for the statuses that occur."""
    counts = np.stack([(status == code).sum(axis=1) for code in range(len(STATUS_NAMES))], axis=1)
    return create_frame(counts, None, STATUS_NAMES).loc[:, counts.any(axis=0)]


def warn_about_statuses(status: np.ndarray, noun: str, note: str = "", prefix: str = "") -> None:
    """Warn once with the counts of all statuses but "converged", between `prefix` and `note`."""
    sentences = []
    if status.any():
        counts = format_status_counts(status[status > 0])
        sentences.append(f"Of {status.size:,} {noun}: {counts}. See their status.")
    if (status == Status.NON_FINITE).any():
        hint = "non_finite can also mean invalid values; fitting that data set alone names them."
        sentences.append(hint)
    if message := " ".join([*sentences, note]).strip():
        warn_fit(prefix + message)


def _list_boundaries(solution: Solution) -> list[str]:
    """Describe each constraint that is active at the optimum."""
    options, params, boundaries = solution.spec.fit_options, solution.solve_result.point, []
    lower, upper = options.lower, options.upper
    for index, (name, value) in enumerate(zip(solution.spec.names, params, strict=False)):
        if lower is not None and upper is not None and value in (lower[index], upper[index]):
            side = "lower" if value == lower[index] else "upper"
            boundaries.append(f"{name} is at its {side} bound, {value:g}")
        elif solution.estimates.flagged_mask[0, index]:
            boundaries.append(f"{name} is at the edge of the mean function's domain")
    if (solution.family_params == 0).any():
        boundaries.append("theta is infinite, which gives the Poisson fit")
    family, link = solution.spec.builder.family, solution.spec.builder.link
    if family and link and (options.function is None or options.can_reach_edge):
        fitted, y = solution.describe()[1], solution.observed.y
        for edge in family.support:
            rows = np.flatnonzero((y == edge) & (np.abs(fitted - y) < 1e-5))
            if len(rows) and edge not in link.limits:
                location = solution.rows.describe_rows(rows)
                boundaries.append(f"the fitted mean is {edge:g} in {location}")
    return boundaries
