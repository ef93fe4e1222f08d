"""A local smoother as an estimation problem."""

from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import ClassVar, NamedTuple, Self

import jax

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, Scalar
from jaxreg.core.problem import PER_ROW, STATIC, FitStatistics, Scores
from jaxreg.core.traits import ModelTraits
from jaxreg.families.family import Rows
from jaxreg.linalg.jacobians import BlockJacobian, JacobianLayout
from jaxreg.models.local.bandwidth import cross_validate_bandwidths
from jaxreg.models.local.neighbours import compute_trimmed_sd
from jaxreg.models.local.polynomials import list_terms
from jaxreg.models.local.row_fits import RowFit, fit_rows, fit_rows_robustly
from jaxreg.models.local.smoother import Smoother, count_neighbours
from jaxreg.regression.predictors import LinearPredictor, Predictor
from jaxreg.regression.wrapper import RegressionWrapper
from jaxreg.solvers.interfaces import Status


class SmootherConfig(NamedTuple):
    """The options that are compiled in. The span and the bandwidths are data."""

    has_span: bool  # tricube weights on a fraction of the rows, and not a Gaussian kernel
    degree: int
    robust: bool

    def count_min_rows(self, dimension: int, span: Scalar) -> Scalar:
        """One more than the polynomial has terms. Up to span 1, the farthest row has no weight."""
        return len(list_terms(dimension, self.degree)) + 1 + self.has_span * (span <= 1)


class SortedData(NamedTuple):
    """A data set sorted by its predictors. Subtracting `y_offset` from `y` preserves its digits."""

    smoother: Smoother
    y: Array
    y_offset: Array
    order: Array

    def unsort(self, values: Array) -> Array:
        """Restore the original order of the rows, along the last axis."""
        return xp.zeros_like(values).at[..., self.order].set(values, unique_indices=True)


def get_points(predictor: Predictor, xp: ModuleType) -> Array:
    """Return the transposed design without its intercept."""
    assert isinstance(predictor, LinearPredictor)
    blocks = [block.reshape(len(block), -1).T for block in predictor.blocks]
    return xp.concatenate(blocks)[int(predictor.intercept) :]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LocalProblem(RegressionWrapper):
    """The coefficients are the fitted values at the points `at`, and the auxiliary parameters are
    the span or the bandwidths. There is no objective: the fit is computed directly from the data.

    The Gaussian `regression` holds the data, and draws responses for the parametric bootstrap.
    """

    at: Array  # one point in each column
    width: Array | None  # the span or the bandwidths; None selects them by cross-validation
    original_counts: Array | None = field(metadata=PER_ROW)  # the frequencies before resampling
    config: SmootherConfig = field(metadata=STATIC)

    traits: ClassVar[ModelTraits] = ModelTraits()

    @property
    def auxiliary_count(self) -> int:
        return 1 if self.config.has_span else len(self.at)

    @property
    def span(self) -> Scalar:
        return self.width[0] if self.width is not None and self.config.has_span else 1

    def compute_status(self) -> Array:
        x, is_counted = get_points(self.predictor, xp), self.dataset.counts > 0
        has_range = xp.where(is_counted, x, xp.inf).min(1) < xp.where(is_counted, x, -xp.inf).max(1)
        is_finite = xp.isfinite(x).all(axis=0) & xp.isfinite(self.dataset.y)
        is_valid = xp.all(is_finite | ~is_counted) & xp.all(has_range) & xp.isfinite(self.at).all()
        count = count_neighbours(self.span, xp.round(self.dataset.counts.sum()), xp)
        status = xp.where(is_valid, Status.CONVERGED, Status.INVALID)
        minimum = self.config.count_min_rows(len(x), self.span)
        return xp.where(count < minimum, Status.TOO_FEW_ROWS, status)

    def sort_data(self, width: Array | None) -> SortedData:
        """Return the data, with the smoother for this value of the field `width`."""
        dataset = self.dataset
        x, y = (xp.where(xp.isfinite(v), v, 0) for v in (get_points(self.predictor, xp), dataset.y))
        order = xp.lexsort(x[::-1])
        x, y, counts = x[:, order], y[order], dataset.counts[order]
        weights = xp.ones(len(y)) if dataset.weights is None else xp.abs(dataset.weights[order])
        y_offset = y[xp.abs(y).argmin()]
        smoother = Smoother(x, counts, weights, xp.ones(len(x)), None, self.config.degree)
        if width is None:
            # A resample's copies of an observation are left out with it, or they would predict it.
            original = self.original_counts
            copies = counts / (1 if original is None else xp.maximum(original[order], 1))
            omitted_counts = xp.minimum(counts, xp.maximum(copies, 1))
            width = cross_validate_bandwidths(smoother, y - y_offset, omitted_counts)
        if self.config.has_span:
            scales = compute_trimmed_sd(x, counts) if len(x) > 1 else smoother.scales
            smoother = replace(smoother, scales=scales, span=width[0])
        else:
            smoother = replace(smoother, scales=width)
        return SortedData(smoother, y - y_offset, y_offset, order)

    def fit_rows(self, data: SortedData, may_sample: bool = False) -> RowFit:
        if self.config.robust:
            return fit_rows_robustly(data.smoother, data.y)
        return fit_rows(data.smoother, data.y, may_sample)

    def compute_final_smoother(self, data: SortedData) -> Smoother:
        """Return the smoother with any robustness weights, at a lower cost than `fit_rows`."""
        if not self.config.robust:
            return data.smoother
        row_fit = fit_rows_robustly(data.smoother, data.y, weights_only=True)
        return data.smoother.with_robustness(row_fit.robustness)

    def compute_rows(self, params: Array) -> Rows:
        data = self.sort_data(self.split_params(params)[1])
        fitted = data.y_offset + data.unsort(self.fit_rows(data).fitted)
        return self.regression.create_rows(fitted, params[:0])

    def compute_scores(self, params: Array) -> Scores:
        """The information is the identity, so a row's score is its effect on the coefficients."""
        data, counts = self.sort_data(self.split_params(params)[1]), self.dataset.counts
        row_fit, smoother = self.fit_rows(data), data.smoother
        totals = smoother.counts * smoother.weights
        operator = smoother.with_robustness(row_fit.robustness).compute_operator(self.at)
        effects, norms = (xp.where(totals > 0, v / totals, 0) for v in (operator, row_fit.leverage))
        slopes = xp.where(totals > 0, smoother.weights * (data.y - row_fit.fitted), 0)
        jacobian = _EffectJacobian([data.unsort(effects).T], row_norms=data.unsort(norms) * counts)
        return Scores(jacobian, data.unsort(slopes), data.unsort(smoother.weights), counts, None)

    def compute_gradient(self, params: Array) -> Array:
        coefficients, width = self.split_params(params)
        data = self.sort_data(width)
        operator = self.compute_final_smoother(data).compute_operator(self.at)
        return coefficients - data.y_offset - operator @ data.y

    def compute_statistics(
        self, params: Array, step: Array, observed: bool, factored: bool
    ) -> FitStatistics:
        return FitStatistics(information=xp.eye(len(params) - self.auxiliary_count))

    def with_layout(self, layout: JacobianLayout) -> Self:
        return self


@dataclass(frozen=True)
class _EffectJacobian(BlockJacobian):
    """A row's leverage comes from its own local fit, and not from its effects at `at`."""

    row_norms: Array = field(kw_only=True)

    def transform_columns(self, root: Array) -> "_EffectJacobian":
        return replace(self, blocks=[self.matrix @ root])

    def compute_squared_row_norms(self) -> Array:
        return self.row_norms
