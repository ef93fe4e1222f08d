"""A fit with an error model, restated as weighted linear least squares for its diagnostics."""

from dataclasses import fields, replace

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.backends.blockwise import create_backend
from jaxreg.binding.builder import ProblemBuilder
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import ModelSpec
from jaxreg.core.dataset import Dataset
from jaxreg.linalg import compute_qr_factor, create_curvature
from jaxreg.models.error_model.problem import ErrorModelProblem
from jaxreg.regression.predictors import LinearPredictor
from jaxreg.regression.problem import RegressionProblem
from jaxreg.results.distribution import get_family, get_link


class DecorrelatedSolution(Solution):
    """The mean is linearized at the estimates, and the error parameters are held fixed. Its rows
    are independent, and its residuals are the decorrelated ones. It cannot be refitted."""

    def __init__(self, source: Solution) -> None:
        source.describe(), source.observed  # cached, to keep the data's own values
        vars(self).update(vars(source))
        vars(self).pop("residuals", None)
        builder, options, result = source.spec.builder, source.spec.fit_options, source.solve_result
        inputs = result.point, ~source.root.any(axis=1)
        root, (design, dataset) = source.run_stage(decorrelate_rows, inputs)
        # With zero coefficients, the residuals are the response and suffer no cancellation.
        self.root, self.solve_result = root, result._replace(point=np.zeros(options.size))
        if builder.weighting.known_sd is None:
            dispersion = result.deviance / (source.df_resid or np.nan)
            self.solve_result = self.solve_result._replace(dispersion=dispersion)
        self.spec = create_plain_spec(source.spec)
        problem = create_linear_problem(builder, design, dataset)
        self._backend = create_backend(
            lambda rows: problem.map_rows(lambda values: values[rows]),
            self.row_count,
            options.size,
            rowwise=True,
            splittable=False,
        )


def create_plain_spec(spec: ModelSpec) -> ModelSpec:
    """Return the spec of least squares without the error model."""
    plain = ProblemBuilder(*(getattr(spec.builder, item.name) for item in fields(ProblemBuilder)))
    return replace(spec, builder=plain, fit_options=replace(spec.fit_options, least_squares=True))


def create_linear_problem(
    builder: ProblemBuilder, design: Array, dataset: Dataset
) -> RegressionProblem:
    predictor = LinearPredictor((design,), None, False)
    return RegressionProblem(predictor, dataset, get_family(builder), get_link(builder))


def decorrelate_rows(problem: ErrorModelProblem, inputs: tuple[Array, Array]) -> tuple:
    """Return the root of the inverse information, the design and the data set."""
    params, fixed_mask = inputs
    likelihood, jacobian = problem.linearize(params)
    whitened, counts = likelihood.whiten(jacobian), likelihood.counts
    factor = compute_qr_factor(whitened * xp.sqrt(counts)[:, None])
    scales = xp.exp(likelihood.log_factors)
    dataset = Dataset(likelihood.decorrelated * scales, scales**-2.0, counts)
    root = create_curvature(factor, factored=True).invert(fixed_mask).root
    return root, (whitened * scales[:, None], dataset)
