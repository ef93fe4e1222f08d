"""A model's predictions at fixed rows, as a method of a study."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends import batch_loop
from jaxreg.backends.interface import bind_static
from jaxreg.binding.builder import FormulaForm
from jaxreg.binding.problem_factory import ColumnProblemFactory, SharedInputs
from jaxreg.data.table import read_table
from jaxreg.errors import InputError, check_choice
from jaxreg.modeling.model import Model, check_model
from jaxreg.resampling.hypotheses import compute_covariances
from jaxreg.study.data_source import DataChunk, DataSource
from jaxreg.study.measures import Block, Targets
from jaxreg.study.methods import Method, ModelMethod, WaldMethod, create_block
from jaxreg.tracing.derivatives import differentiate_elementwise
from jaxreg.tracing.fingerprints import compute_digest


@dataclass(frozen=True, eq=False)
class Predictions(ModelMethod):
    """A study's method: a model's mean at fixed rows, as parameters ``fit[0]``, ``fit[1]``, ...

    It suits a model whose coefficients are hard to interpret, such as a `GAM`.

    Parameters
    ----------
    model : model
    at : table or dict of arrays
        The predictors, without missing values.
    scale : {"response", "link"}

    Examples
    --------
    >>> method = Predictions(GAM("y ~ s(x)"), {"x": [0, 1]})
    >>> Study(generate, method, {"n": [100]}, truth={"fit": [1, 3]})
    """

    model: Model
    at: Any
    scale: str = "response"

    def __post_init__(self) -> None:
        check_model(self.model)
        check_choice("scale", self.scale, ("response", "link"))

    def _bind(self, label: str, source: DataSource) -> Method:
        return _PredictionMethod(label, self, source)


class _PredictionMethod(WaldMethod):
    detailed = True

    def __init__(self, label: str, options: Predictions, source: DataSource) -> None:
        super().__init__(label, options.model, source)
        form, self._scale = self.spec.builder.form, options.scale
        has_scalar_mean = self.names == form.names and getattr(form, "has_mean", True)
        if not has_scalar_mean or form.group_column is not None:
            raise InputError(
                "Predictions need one mean per row that depends only on the parameters. Give a "
                "smoother at= and use it as the method itself; give MLE a mean=."
            )
        if self.bound.layout and self.bound.layout.has_components:
            raise InputError("Predictions need one real response, not several or a complex one.")
        table = read_table(options.at, {}, form.variables)
        if len(table.find_missing_rows()) or not form.rowwise:
            raise InputError("Predictions need complete rows, and a mean that is row-wise.")
        self._at = (
            form.design.recode(table)
            if isinstance(form, FormulaForm)
            else form.recode_table(table).columns
        )
        self.names = tuple(f"fit[{row}]" for row in range(table.row_count))

    def run(self, chunk: DataChunk, targets: Targets) -> Block:
        fits, (stacks, has_missing) = self.fit(chunk), chunk.stack_columns(self.bound)
        spec, block, indices = self.spec, create_block(fits), np.arange(len(chunk.reps))
        factory = ColumnProblemFactory(spec.builder, has_missing, False)
        stage = bind_static(_predict, factory, self._scale == "link")
        shared = SharedInputs(spec.mean.constants, self.bound.shared_columns), self._at
        layout = chunk.layout._replace(width=max(chunk.layout.width // 4, 1))
        params = fits.solve_result.point[:, : spec.fit_options.size]
        [(outputs, count)] = batch_loop.map_batch(stage, layout, shared, stacks, indices, params)
        means, gradients = (np.asarray(values)[:count] for values in outputs)
        is_missing = ((gradients != 0) & np.isnan(fits.stderr)[:, None]).any(axis=2)
        variances = np.sum(gradients @ np.nan_to_num(compute_covariances(fits)) * gradients, axis=2)
        block["estimate"] = np.where(is_missing, np.nan, means).T
        block["stderr"] = np.where(is_missing, np.nan, variances**0.5).T
        return block | {"df": np.fmin.reduce(block["df"], keepdims=True)}

    def serialize_options(self, targets: Targets) -> Any:
        return self._scale, compute_digest(sorted(self._at.items()))


def _predict(
    factory: ColumnProblemFactory, on_link: bool, shared: tuple, dataset: PyTree, params: Array
) -> tuple[Array, Array]:
    """Return one replicate's predictions, and their gradients in the coefficients `params`."""
    builder, (inputs, new_columns) = factory.builder, shared
    columns, row_mask, _ = factory.mask_missing_rows(inputs, dataset)
    state = builder.learn_state(inputs.constants, columns, xp, row_mask)
    predictor = builder.form.build_predictor(new_columns, state, xp)
    eta, gradients = predictor.evaluate(params), predictor.compute_jacobian(params).matrix
    if on_link or builder.link is None:
        return eta, gradients
    means, slopes = differentiate_elementwise(builder.link.inverse, eta)
    return means, gradients * slopes[:, None]
