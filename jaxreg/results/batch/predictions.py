"""The means of a chunk of data sets at given rows, and their intervals."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.interface import bind_static
from jaxreg.binding.batch_solution import FittedChunk, FittedDataset
from jaxreg.binding.builder import Columns, FormulaForm, ProblemBuilder
from jaxreg.inference.stages import compute_means, compute_predictor_and_gradient
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.results.predictions.intervals import compute_limits
from jaxreg.results.predictions.new_rows import NewRows, create_prediction_problem


class ChunkRows(NamedTuple):
    """Complete rows to predict, coded as the fitted ones. The default is the fitted rows."""

    common: Columns | None = None  # the same for all data sets
    own: Columns | None = None  # with a leading axis for the chunk's data sets
    form: Any = None  # like `state`, of a mean that couples rows and was traced for these
    state: PyTree = None
    model_inputs: Any = None  # whatever else a subclass of `Fits` reads from the rows

    @classmethod
    def from_new_rows(cls, rows: NewRows | None) -> "ChunkRows":
        if rows is None:
            return cls()
        traced = () if rows.form.rowwise else (rows.form, rows.state)
        return cls(dict(rows.columns), None, *traced)


def predict_means(uncertainty: ChunkUncertainty, rows: ChunkRows) -> np.ndarray:
    """Return the means by data set and row. Those that depend on aliased coefficients are NaN."""
    chunk, estimates, null_space = uncertainty.chunk, uncertainty.estimates, None
    is_aliased = estimates.flagged_mask & estimates.find_aliased_mask(chunk.spec)[:, None]
    if is_aliased.any():
        null_space = uncertainty.detail.null * is_aliased[:, None]
    return run_on_rows(chunk, _compute_means, rows, null_space)


def linearize_predictor(chunk: FittedChunk, rows: ChunkRows) -> tuple[np.ndarray, np.ndarray]:
    """Return the predictor by data set and row, and its gradient in the coefficients."""
    return run_on_rows(chunk, _linearize_predictor, rows)


def predict_limits(
    uncertainty: ChunkUncertainty, rows: ChunkRows, kind: str, level: float, weights: Any = 1.0
) -> np.ndarray:
    """Return the mean and its two limits, with the shape (3, data sets, rows)."""
    builder, estimates = uncertainty.chunk.spec.builder, uncertainty.estimates
    eta, gradients = linearize_predictor(uncertainty.chunk, rows)
    if isinstance(builder.form, FormulaForm):
        eta = np.where(uncertainty.is_inestimable(gradients, True) & np.isfinite(eta), np.nan, eta)
    stderr, df = uncertainty.propagate(gradients, of_mean=True)
    if kind == "prediction":
        weights = weights / builder.compute_variance_factors(eta, estimates.auxiliary)
    weights = np.broadcast_to(weights, eta.shape).ravel() if kind == "prediction" else None
    dispersion = estimates.dispersion.repeat(eta.shape[1])
    auxiliary = estimates.point[:, gradients.shape[2] :].repeat(eta.shape[1], axis=0).T
    arguments = eta.ravel(), stderr.ravel(), df.ravel(), level, weights, dispersion, auxiliary
    return compute_limits(builder, *arguments).reshape(3, *eta.shape)


def run_on_rows(chunk: FittedChunk, function: Any, rows: ChunkRows, arguments: Any = None) -> Any:
    """Return `function(problem, limit_params, arguments)`, where the problem has these `rows`."""
    builder = chunk.spec.builder
    stage = bind_static(_apply_to_rows, function, builder, rows.form or builder.form)
    return chunk.run_stage(stage, (rows.own, arguments), (rows.common, rows.state))


def _apply_to_rows(
    function: Any, builder: ProblemBuilder, form: Any, dataset: FittedDataset, own: Any, common: Any
) -> PyTree:
    (own_columns, arguments), (common_columns, state) = own, common
    columns = {**(common_columns or {}), **(own_columns or {})} or dataset.columns
    if state is None:
        state = dataset.form_state
    elif form.designs:  # whose state each data set has learned from its own rows
        state = dataset.form_state._replace(constants=state.constants)
    problem = create_prediction_problem(builder, form, columns, state, xp)
    coefficients = dataset.problem.split_params(dataset.fit.point)[0]
    return function(problem, (coefficients, dataset.fit.direction), arguments)


def _compute_means(problem: Any, params: tuple, null_space: Array | None) -> Array:
    return compute_means(problem, (params, null_space))[1]


def _linearize_predictor(problem: Any, params: tuple, _: None) -> tuple[Array, Array]:
    return compute_predictor_and_gradient(problem, params)[1]
