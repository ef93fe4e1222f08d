"""The result of fitting generalized estimating equations."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar, cast

import numpy as np
from scipy.special import xlogy

from jaxreg.arrays.types import Array
from jaxreg.binding.pandas_labels import create_frame, create_named_series
from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import NO_INITIAL_VALUES
from jaxreg.inference.covariance import compute_meat
from jaxreg.inference.meat import Meat
from jaxreg.models.gee.builder import GEEProblemBuilder
from jaxreg.models.gee.correlations import Autoregressive, Exchangeable, Independent, Unstructured
from jaxreg.models.gee.fits import GEEFits
from jaxreg.models.gee.problem import GEEProblem
from jaxreg.report.summary import format_number
from jaxreg.report.types import DataFrame, Series
from jaxreg.results.capabilities import ALL_CAPABILITIES, Capability
from jaxreg.results.distribution import get_family
from jaxreg.results.fit import Fit
from jaxreg.results.uncertainty import Uncertainty
from jaxreg.runtime.programs import run_program, to_host


class GEEUncertainty(Uncertainty):
    """Sums the usual sandwich in a program, so that the host needs no score for each row."""

    @cached_property
    def _cluster_meats(self) -> list[Meat]:
        solution, builder = self.solution, cast(GEEProblemBuilder, self.solution.spec.builder)
        groups = solution.table.columns[str(builder.weighting.cluster)]
        matches = [np.may_share_memory(groups, labels) for labels in (self.clusters or {}).values()]
        if self.cov_type not in ("CR0", "CR1") or matches != [True]:
            return super()._cluster_meats
        alpha = builder.correlation.unpack_alpha(cast(Array, solution.solve_result.auxiliary)[1:])
        inputs = (solution.solve_result.point, alpha, solution.direction, solution.root)
        if solution.compact_problem is not None and solution.direction is None:
            return [to_host(run_program(_compute_group_meat, solution.compact_problem, inputs))[0]]
        return [solution.run_stage(_compute_group_meat, inputs)[0]]


def _compute_group_meat(problem: GEEProblem, inputs: tuple) -> tuple[Meat, None]:
    params, alpha, direction, root = inputs
    problem = problem if direction is None else problem.with_separation(direction)

    def compute_strip_meat(strip: GEEProblem) -> Meat:
        scores = strip.whiten_scores(strip.compute_pearson_rows(params), alpha)
        return compute_meat(scores, root, "CR0")

    return problem.sum_strips(compute_strip_meat), None


class GEEFit(Fit):
    """The `Fit` of a `GEE`. `dispersion` is its scale parameter; there is no likelihood."""

    uncertainty_type = GEEUncertainty
    batch_type = GEEFits
    _capabilities = ALL_CAPABILITIES & ~Capability.INDEPENDENT_ROWS
    _missing_reasons: ClassVar = {
        Capability.INDEPENDENT_ROWS: "the rows of a group depend on each other"
    }

    @property
    def alpha(self) -> float | DataFrame:
        """The working correlation: a number, or for ``"unstructured"`` a table by time.

        That of ``"ar1"`` is between rows `time_step` apart.
        """
        builder, entries = self._builder, self.auxiliary.to_numpy()[1:]
        if not isinstance(builder.correlation, Unstructured):
            return float(entries[0]) if len(entries) else 0.0
        matrix = builder.correlation.unpack_alpha(entries).reshape(len(builder.times), -1)
        return create_frame(matrix + np.eye(len(matrix)), builder.times, cast(tuple, builder.times))

    @property
    def time_step(self) -> float:
        """The time lag at which the ``"ar1"`` correlation equals `alpha`."""
        return self._builder.time_step

    @property
    def n_groups(self) -> int:
        """The number of independent groups."""
        return int(cast(GEEProblem, self._solution.copy_problem()).codes.max()) + 1

    @property
    def qic(self) -> float:
        """Pan's quasi-likelihood information criterion, as in geepack. Smaller is better."""
        return float(self.criteria["qic"])

    @cached_property
    def criteria(self) -> Series:
        """``qic``; ``qicu``, to choose terms; and ``cic``, to choose the correlation."""
        solution, capacity = self._solution, self._builder.correlation.group_capacity
        builder = replace(self._builder, correlation=Independent(capacity))
        refit = Solution(replace(solution.spec, builder=builder), solution.rows, NO_INITIAL_VALUES)
        naive, root = Uncertainty(refit, "model").matrix, solution.root
        robust = root @ GEEUncertainty(solution, "CR0")._meat.squares @ root.T  # keeps zeros
        estimable = np.ix_(*[~np.isnan(naive.diagonal())] * 2)
        cic = np.trace(np.linalg.solve(naive[estimable], robust[estimable]))
        y, weights = solution.response
        with np.errstate(all="ignore"):  # each row's quasi-likelihood in the saturated model
            saturated = {
                "poisson": xlogy(y, y) - y,
                "binomial": xlogy(y, y) + xlogy(1 - y, 1 - y),
                "gamma": -1 - np.log(y),
            }.get(get_family(builder).name.removeprefix("quasi"), 0 * y)
        misfit = self.deviance - 2 * weights @ saturated
        values = np.array([misfit + 2 * cic, misfit + 2 * solution.solve_result.rank, cic])
        return create_named_series(values, ("qic", "qicu", "cic"))

    @property
    def _builder(self) -> GEEProblemBuilder:
        return cast(GEEProblemBuilder, self._solution.spec.builder)

    def _format_measures(self) -> list[str]:
        correlation, entries = self._builder.correlation, self.auxiliary.to_numpy()[1:]
        line = f"Working correlation {self.model.correlation}"
        if isinstance(correlation, Exchangeable | Autoregressive):
            line += f", {format_number(entries[0], 4)}"
            line += f" at a lag of {self.time_step:.4g}" * isinstance(correlation, Autoregressive)
        elif len(entries):
            line += f", from {format_number(entries.min(), 3)} to {format_number(entries.max(), 3)}"
        line += f"; scale {format_number(self.dispersion)}"
        return [line, f"{self.n_groups:,} groups; QIC {self.qic:.3f}"]
