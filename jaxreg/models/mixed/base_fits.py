"""The members that the batches of all models with random effects share."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.arrays.types import Array
from jaxreg.backends.interface import bind_static
from jaxreg.binding.batch_solution import FittedChunk, FittedDataset
from jaxreg.inference.wald import check_level
from jaxreg.models.mixed.base_fit import check_marginal
from jaxreg.models.mixed.batch_effects import NewGroups
from jaxreg.models.mixed.components import assemble_covariance
from jaxreg.models.mixed.groups import read_new_groups
from jaxreg.models.mixed.variance_components import (
    ComponentLikelihood,
    ComponentTable,
    Expansion,
    invert_information,
)
from jaxreg.report.types import DataFrame, Series
from jaxreg.results.batch.mirroring import create_single_fit_error, mirrors
from jaxreg.results.batch.predictions import ChunkRows
from jaxreg.results.batch.uncertainty import ChunkUncertainty
from jaxreg.results.capabilities import Capability, requires
from jaxreg.results.fits import Fits
from jaxreg.results.predictions.new_rows import NewRows
from jaxreg.results.uncertainty import require_model_based


class RandomEffectsFits(Fits):
    """A `Fits` whose predictions include the effects of known groups."""

    _has_conditional_means = True

    @property
    @mirrors()
    def re_cov(self) -> DataFrame:
        """The covariance of the random effects, with a row for each data set and effect."""
        labels, matrices = assemble_covariance(self._builder.factors, self._estimates.auxiliary)
        matrices[~self._solution.solved_mask] = np.nan
        columns = dict(zip(map(str, labels), matrices.transpose(2, 0, 1), strict=True))
        return self._labels.tabulate(columns, labels, "effect").set_axis(labels, axis=1)

    @mirrors()
    def estimate_variance_components(
        self, level: float = 0.95, method: str = "wald", scale: str = "variance"
    ) -> DataFrame:
        """Return the Wald table of a single fit's method, for each data set and component."""
        if method != "wald":
            raise create_single_fit_error(f"estimate_variance_components(method={method!r})")
        table, level = ComponentTable(self._builder, scale), check_level(level)
        require_model_based(self.cov_type, "method='wald'")

        def compute(chunk: FittedChunk) -> np.ndarray:
            sensitivity = self._compute_component_sensitivity(chunk)
            columns = table.compute_wald_columns(chunk.estimates.auxiliary, *sensitivity, level)
            return np.stack(list(columns.values()), axis=1)

        values = self._solution.collect(compute, (4, len(table.names))).swapaxes(0, 1)
        columns = dict(zip(("estimate", "stderr", "lower", "upper"), values, strict=True))
        return self._labels.tabulate(columns, table.names)

    @property
    @requires(Capability.SCALAR_MEAN)
    @mirrors("fitted")
    def r2(self) -> Series:
        """The squared correlation of the response with `fitted`."""
        return self._label_scalars(self._squared_correlation, "r2")

    @mirrors("_predict_means", "_predict_marginal_means")
    def predict(
        self,
        data: Any = None,
        *,
        marginal: bool = False,
        retransform: str | None = None,
        **columns: Any,
    ) -> Any:
        """As `Fits.predict`. With `marginal`, the means are averaged over the random effects."""
        if not check_marginal(self._builder, marginal, retransform):
            return super().predict(data, retransform=retransform, **columns)
        rows = self._read_new_rows(data, columns)
        return self._label_rows(self._collect_predictions(self._predict_marginal_means, rows), rows)

    @mirrors()
    def predict_interval(
        self,
        data: Any = None,
        kind: str = "confidence",
        level: float = 0.95,
        *,
        marginal: bool = False,
        weights: ArrayLike | None = None,
        retransform: str | None = None,
        **columns: Any,
    ) -> DataFrame:
        """As `Fits.predict_interval`. Only a single fit takes `marginal`."""
        if check_marginal(self._builder, marginal, retransform):
            raise create_single_fit_error("predict_interval(marginal=True)")
        options: dict[str, Any] = {"weights": weights, "retransform": retransform}
        return super().predict_interval(data, kind, level, **options, **columns)

    def _get_likelihood(self, chunk: FittedChunk) -> ComponentLikelihood:
        raise NotImplementedError

    def _predict_marginal_means(self, uncertainty: ChunkUncertainty, rows: ChunkRows) -> Array:
        raise NotImplementedError

    @property
    def _builder(self) -> Any:
        return self._batch.spec.builder

    def _compute_component_sensitivity(self, chunk: FittedChunk) -> tuple[Array, Array]:
        """As a single fit's `_component_sensitivity`."""
        likelihood, estimates = self._get_likelihood(chunk), chunk.estimates
        params = likelihood.read_params(estimates.point, estimates.dispersion)
        expansion = chunk.run_stage(bind_static(_expand_likelihood, likelihood), params)
        lower, upper = likelihood.get_bounds(chunk.spec.fit_options)
        fixed_mask = (params == lower) | (params == upper)
        return expansion.jacobian, invert_information(expansion.hessian, fixed_mask)

    def _convert_rows(self, rows: NewRows) -> ChunkRows:
        """The `model_inputs` are the `NewGroups` of each factor."""
        import pandas as pd

        representative: Any = self._create_representative()
        representative._groups.encode_new_rows(rows)  # validates the labels
        levels, new_groups = rows.solution.rows.table.levels, []

        def encode(name: str, labels: np.ndarray) -> np.ndarray:
            if name in levels:
                return pd.Index(levels[name]).get_indexer(labels).astype(float)
            return np.asarray(pd.to_numeric(labels, errors="coerce"), float)

        for factor in self._builder.factors:
            labels, variables = read_new_groups(factor, rows)
            codes = labels and list(map(encode, factor.groups, labels))
            new_groups.append(NewGroups(codes, variables))
        return super()._convert_rows(rows)._replace(model_inputs=new_groups)


def _expand_likelihood(
    likelihood: ComponentLikelihood, dataset: FittedDataset, params: Array, _: None
) -> Expansion:
    return likelihood(dataset.problem, params, dataset.fit.direction)
