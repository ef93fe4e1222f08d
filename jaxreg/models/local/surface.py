"""A fitted smoother at arbitrary points, and the uncertainty of its values."""

from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.errors import InputError, check_choice
from jaxreg.inference.meat import Meat
from jaxreg.models.local.builder import LocalProblemBuilder
from jaxreg.models.local.polynomials import LocalValues
from jaxreg.models.local.row_fits import RowFit, compute_covariance, estimate_variances
from jaxreg.models.local.smoother import Smoother
from jaxreg.models.local.strategy import LocalDetail
from jaxreg.results.uncertainty import Uncertainty
from jaxreg.runtime import hardware
from jaxreg.runtime.programs import run_program
from jaxreg.runtime.threads import map_in_threads

_MAX_EXACT_DF_ROWS = 1024  # with more, the cubic cost changes the df by less than one
_BLOCK_SIZE = 128


def check_cov(cov: str | None, robust: bool) -> str:
    cov = "model" if cov is None else cov
    check_choice("A smoother's cov", cov, ("model", "HC0", "HC1", "HC2", "HC3"))
    if robust and cov != "model":
        raise InputError(f"With robust=True there is no {cov} covariance. Bootstrap the fit.")
    return cov


class Surface(Uncertainty):
    """The fitted values are linear in the response, so no information matrix is involved."""

    def with_cov_type(self, cov: str, cluster: Any, lags: int | None) -> "Surface":
        if cluster is not None or lags is not None:
            raise InputError("A smoother takes no cluster or lags. Use bootstrap(scheme='block').")
        return Surface(self.solution, check_cov(cov, self.builder.config.robust))

    @property
    def builder(self) -> LocalProblemBuilder:
        return cast(LocalProblemBuilder, self.solution.spec.builder)

    @property
    def detail(self) -> LocalDetail:
        return cast(LocalDetail, self.solution.solve_result.detail)

    @cached_property
    def row_fit(self) -> RowFit:
        """The fit at every row, even if its statistics come from a sample."""
        row_fit, smoother = self.detail.row_fit, self.detail.data.smoother
        if not row_fit.is_sampled:
            return row_fit
        is_new = np.append(True, (smoother.x[:, 1:] != smoother.x[:, :-1]).any(axis=0))
        values = self._evaluate_sorted(smoother.x[:, is_new], np.zeros(len(is_new)))
        fitted, unit_leverage, _ = values[:, np.cumsum(is_new) - 1]
        return row_fit._replace(fitted=fitted, leverage=unit_leverage * smoother.weights)

    def unsort(self, values: Array) -> np.ndarray:
        """Return a copy in the order of the fit's rows, without the padding."""
        result = np.empty(len(values))
        result[self.detail.data.order] = values
        return result[: self.solution.row_count]

    def evaluate(self, points: np.ndarray, with_variance: bool = True) -> LocalValues:
        data, order = self.detail.data, np.lexsort(points[::-1])
        variances = self._variances if with_variance else np.zeros(len(data.y))
        values = np.empty((3, len(order)))
        values[:, order] = self._evaluate_sorted(points[:, order], variances)
        return LocalValues(values[0] + data.y_offset, *values[1:])

    def _evaluate_sorted(self, points: Array, variances: Array) -> np.ndarray:
        """Return the stacked fields of `LocalValues`."""
        data, count, row_count = self.detail.data, points.shape[1], len(variances)
        step = max(hardware.round_up_rows(count), 256)
        if len(points) > 1:  # each point costs a pass over the rows, so keep each call short
            step = min(step, max(hardware.floor_power_of_two((1 << 27) // row_count), 256))
        inputs = data.smoother, self.detail.row_fit.robustness, data.y, variances

        def evaluate_chunk(first: int) -> np.ndarray:
            targets = np.take(points, np.arange(first, first + step), axis=1, mode="clip")
            with hardware.select_device(step * row_count):
                return np.asarray(run_program(_smooth_at, *inputs, targets))

        worker_count = hardware.get_worker_count(512 * row_count)
        parts = map_in_threads(evaluate_chunk, range(0, count, step), worker_count)
        return np.concatenate(parts, axis=1)[:, :count]

    @cached_property
    def _variances(self) -> Array:
        data, is_pooled = self.detail.data, self.cov_type == "model"
        row_fit = self.detail.row_fit if is_pooled else self.row_fit
        return estimate_variances(row_fit, data.smoother, data.y, self.cov_type, np)

    @cached_property
    def _sandwich(self) -> tuple[np.ndarray, np.ndarray]:
        operator, counts = self.detail.operator, self.detail.data.smoother.counts
        matrix = compute_covariance(operator, self._variances, counts, np)
        return matrix, np.sqrt(matrix.diagonal())

    @cached_property
    def _meat(self) -> Meat:
        return Meat(self._sandwich[0] / self._meat_factor, np.zeros(len(self._sandwich[0])))

    @property
    def _meat_factor(self) -> float:
        return self._sandwich[0].max() or 1.0

    @cached_property
    def _common_df(self) -> float:
        """δ₁²/δ₂, where δₖ is the trace of the k-th power of (I − L)(I − L)ᵀ (Cleveland and Devlin
        1988). That matrix is I + B, and the squares of B are summed block by block."""
        smoother, delta_1 = self.detail.data.smoother, float(self.detail.row_fit.df)
        if self.solution.row_count > _MAX_EXACT_DF_ROWS or not delta_1:
            return delta_1
        counts = smoother.counts[used := np.flatnonzero(smoother.counts)]
        blocks = np.split(np.arange(len(used)), range(_BLOCK_SIZE, len(used), _BLOCK_SIZE))

        def compute_hat_rows(rows: np.ndarray) -> np.ndarray:
            targets = smoother.x[:, np.resize(used[rows], _BLOCK_SIZE)]
            with hardware.select_device(_BLOCK_SIZE * len(used)):
                operator = np.asarray(run_program(Smoother.compute_operator, smoother, targets))
            return operator[: len(rows), used] / counts

        delta_2 = 2 * delta_1 - counts.sum()
        for index, rows in enumerate(blocks):
            left = compute_hat_rows(rows)
            for columns in blocks[index:]:
                right = left if columns is rows else compute_hat_rows(columns)
                block = left * counts @ right.T - left[:, columns] - right[:, rows].T
                delta_2 += (1 if columns is rows else 2) * counts[rows] @ block**2 @ counts[columns]
        return float(delta_1**2 / delta_2)


def _smooth_at(
    smoother: Smoother, robustness: Array, y: Array, variances: Array, at: Array
) -> Array:
    radii = smoother.compute_radii(at)
    return xp.stack(smoother.with_robustness(robustness).smooth(y, variances, at, radii))
