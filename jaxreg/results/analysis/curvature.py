"""The nonlinearity of a least-squares curve, which Wald inference assumes to be small."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, fdtri

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.binding.pandas_labels import create_frame
from jaxreg.binding.solution import Solution
from jaxreg.core.problem import Problem
from jaxreg.errors import InputError
from jaxreg.inference.covariance import normalize_rows
from jaxreg.inference.stages import FitState
from jaxreg.inference.wald import check_level
from jaxreg.report.summary import Printable, Summary, format_numbers, render_summary
from jaxreg.report.types import DataFrame
from jaxreg.results.distribution import get_known_dispersion
from jaxreg.solvers.interfaces import STATUS_NAMES, Status
from jaxreg.tracing.derivatives import compute_jvp
from jaxreg.tracing.staging import traced

_MAX_PARAMS = 200


@dataclass(frozen=True, repr=False)
class Curvature(Printable):
    """Measures of nonlinearity, from `Fit.curvature`.

    Attributes
    ----------
    parameter_effects, intrinsic : float
        Bates and Watts' root-mean-square curvatures times √F, as in R's ``MASS::rms.curv``.
    table : DataFrame
        For each parameter: Box's ``bias`` and ``percent_bias``, and Hougaard's ``skewness``.
    """

    parameter_effects: float
    intrinsic: float
    table: DataFrame

    def summary(self) -> Summary:
        """Return the printout."""
        heading = [
            "Nonlinearity of the fit",
            f"RMS curvature times sqrt(F): parameter effects {self.parameter_effects:.4f}, "
            f"intrinsic {self.intrinsic:.4f}",
        ]
        columns = {
            "Box's bias": format_numbers(self.table["bias"], 4),
            "Bias, %": [f"{percent:.2f}" for percent in self.table["percent_bias"]],
            "Skewness": [f"{skewness:.3f}" for skewness in self.table["skewness"]],
        }
        note = (
            "Wald intervals are doubtful above a curvature of 0.3, a bias of 1% or a skewness of "
            "0.25. Profile intervals need only the intrinsic curvature to be small."
        )
        return render_summary(heading, list(self.table.index), columns, [note], self.table)

    def __repr__(self) -> str:
        return str(self.summary())


def measure_curvature(solution: Solution, level: float) -> Curvature:
    size, variance = solution.spec.fit_options.size, float(solution.solve_result.dispersion)
    if not solution.spec.fit_options.least_squares:
        raise InputError(
            "Curvature is defined for least squares. For this model, compare confint() with "
            "confint(method='profile')."
        )
    if solution.status != Status.CONVERGED:
        status = STATUS_NAMES[solution.status]
        raise InputError(f"Curvature needs an interior optimum, but the fit is {status}.")
    if size > _MAX_PARAMS:
        raise InputError(f"Curvature is limited to {_MAX_PARAMS} parameters, not {size:,}.")
    tangential, squares, traces = solution.map_reduce_rows(_sum_accelerations, solution.root)[0]
    trace = np.trace(tangential, axis1=0, axis2=2)
    parallel = 2 * np.sum(tangential**2) + trace @ trace
    normal = max(2 * squares + traces - parallel, 0)
    if get_known_dispersion(solution.spec.builder) is None:
        quantile = fdtri(size, solution.df_resid, check_level(level))
    else:
        quantile = chdtri(size, 1 - check_level(level)) / size
    scale = quantile * variance / (size + 2)
    bias = -variance / 2 * solution.root @ trace  # Box (1971)
    axes = normalize_rows(solution.root, np)[0]
    cubes = np.einsum("abc,ja,jb,jc->j", tangential, axes, axes, axes, optimize=True)
    with np.errstate(all="ignore"):
        columns = [bias, 100 * bias / solution.coefficients, -3 * variance**0.5 * cubes]
    values = np.column_stack(columns) + 0.0  # which turns -0.0 into 0.0
    table = create_frame(values, solution.spec.names, ("bias", "percent_bias", "skewness"))
    return Curvature(math.sqrt(scale * parallel), math.sqrt(scale * normal), table)


@traced
def _sum_accelerations(problem: Problem, fit: FitState) -> tuple[tuple[Array, ...], None]:
    """Return three sums over the rows' whitened Hessians H: of their projections on the tangent
    plane (indexed [a, axis, b] for H[a, b]), of their squares, and of their squared traces."""
    params, root = fit.point, fit.root
    assert root is not None

    def compute_tangents(params: Array) -> Array:
        return problem.compute_scores(params).jacobian.transform_columns(root).matrix

    scores = problem.compute_scores(params)
    weights, tangents = scores.counts * scores.weights, compute_tangents(params)

    def add_axis(traces: Array, axis: Array) -> tuple[Array, tuple[Array, Array]]:
        hessians = compute_jvp(compute_tangents, params, root[:, axis])
        weighted = weights[:, None] * hessians
        return traces + hessians[:, axis], (tangents.T @ weighted, xp.sum(weighted * hessians))

    traces, (tangential, squares) = xp.scan(add_axis, xp.zeros(len(weights)), xp.arange(len(root)))
    return (tangential, squares.sum(), weights @ traces**2), None
