"""A fit's covariance, and the standard errors and Wald statistics that follow from it."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxreg.arrays.types import Array, Scalar
from jaxreg.backends.solve_task import CovarianceDetail
from jaxreg.binding.solution import Solution
from jaxreg.core.grouping import is_nested
from jaxreg.data.auxiliary_columns import read_auxiliary_groups
from jaxreg.errors import InputError, format_list
from jaxreg.inference import contrasts, covariance
from jaxreg.inference.cluster_df import compute_cluster_df
from jaxreg.inference.covariance import CLUSTERED_COV_TYPES, normalize_rows
from jaxreg.inference.meat import Clustering, Meat, accumulate_hac_meat, choose_lags
from jaxreg.inference.stages import find_inestimable
from jaxreg.inference.wald import compute_wald_columns
from jaxreg.results.distribution import get_known_dispersion, has_robust_loss
from jaxreg.solvers.interfaces import Status

type Clusters = Mapping[str, np.ndarray]  # each row's label, by the name of the clustering


class Uncertainty:
    """The covariance of a solution, computed on demand as `_meat_factor`·root·meat·rootᵀ.

    A model with special covariances or degrees of freedom names a subclass in its result's
    `uncertainty_type`. `clusters` defaults to the model's cluster column.
    """

    def __init__(self, solution: Solution, cov_type: str, clusters: Clusters | None = None) -> None:
        self.solution, self.cov_type, self.clusters = solution, cov_type, clusters
        name = solution.spec.builder.weighting.cluster
        if clusters is None and name is not None:
            self.clusters = {name: solution.table.columns[name].reshape(-1)}

    def with_cov_type(self, cov: str, cluster: ArrayLike | None, lags: int | None) -> "Uncertainty":
        """Validate the arguments of `Fit.with_cov`, and return the uncertainty under them."""
        solution, builder = self.solution, self.solution.spec.builder
        covariance.check_leverage(cov, builder.traits)
        clusters = self.clusters if cluster is None else _read_clusters(solution, cluster)
        cov = covariance.resolve_cov_type(cov, clusters, lags, builder.weighting.frequencies)
        if cluster is not None and cov not in CLUSTERED_COV_TYPES and self.clusters is None:
            raise InputError(f"cov={cov!r} takes no cluster. Use 'CR0' to 'CR3'.")
        if cov in ("CR2", "CR3") and len(clusters or ()) == 2:
            raise InputError(f"Two-way clustering takes 'CR0' or 'CR1', not {cov!r}.")
        if builder.traits.has_dependent_rows and (cov != "model" or cluster is not None):
            _check_whole_groups(solution, cov, clusters or {})
        return type(self)(solution, cov, clusters)

    def require_model_based(self, feature: str) -> None:
        require_model_based(self.cov_type, feature)

    @property
    def lags(self) -> int:
        lags = covariance.parse_lags(self.cov_type)
        return int(choose_lags(self.solution.solve_result.nobs, np)) if lags is None else lags

    @property
    def cluster_counts(self) -> list[int]:
        return [int(meat.clusters or 0) for meat in self._cluster_meats[:2]]

    @property
    def has_contrast_df(self) -> bool:
        """True if the degrees of freedom vary by contrast."""
        return self.cov_type == "CR2" and not self.solution.spec.builder.weighting.df_rule

    @cached_property
    def df(self) -> Any:
        """The degrees of freedom of the coefficients' tests: a number, or an array."""
        if not self.has_contrast_df:
            return self._common_df
        return self._compute_satterthwaite_df(self.solution.root, np.isnan(self.stderr))

    @property
    def matrix(self) -> np.ndarray:
        flagged_mask = self.solution.estimates.flagged_mask[0]
        return np.where(flagged_mask | flagged_mask[:, None], np.nan, self._sandwich[0])

    @cached_property
    def stderr(self) -> np.ndarray:
        estimates = self.solution.estimates
        if self.cov_type == "model" and self.solution.spec.fit_options.dense:
            return estimates.stderr[0]
        return np.where(estimates.flagged_mask[0], np.nan, self._sandwich[1])

    def compute_wald_columns(
        self, level: float, null: Scalar = 0.0, alternative: str = "two-sided"
    ) -> dict[str, Array]:
        """Return the coefficients' tests and intervals, on the scales of their transforms."""
        params, codes = self.solution.estimates.params[0], self.solution.spec.fit_options.transforms
        return compute_wald_columns(params, self.stderr, self.df, level, null, alternative, codes)

    def is_inestimable(self, gradients: np.ndarray, of_mean: bool) -> np.ndarray:
        """Return, for each row of `gradients`, whether the data leave that function undetermined.

        A coefficient is estimable as reported, with the aliased ones at zero. If `of_mean`, the
        function is a prediction, which must not depend on that choice.
        """
        solution = self.solution
        uses_flagged = (gradients[:, solution.estimates.flagged_mask[0]] != 0).any(axis=1)
        is_deficient = solution.status in (Status.UNIDENTIFIED, Status.SEPARATED)
        if not is_deficient or (solution.drops_aliased_columns and not of_mean):
            return uses_flagged
        null_space = get_detail(solution).null
        return find_inestimable(gradients, null_space) if null_space.any() else uses_flagged

    @np.errstate(all="ignore")
    def propagate(self, gradients: np.ndarray, of_mean: bool) -> tuple[np.ndarray, Any]:
        """Return the delta-method standard errors and the df of functions with `gradients`."""
        arguments = gradients @ self.solution.root, self._meat, self._meat_factor
        stderr, directions, undefined = contrasts.compute_contrast_stderr(*arguments)
        undefined |= self.is_inestimable(gradients, of_mean)
        stderr = np.where(undefined, np.nan, stderr)
        if self.has_contrast_df:
            return stderr, self._compute_satterthwaite_df(directions, undefined)
        return stderr, self._common_df

    def compute_joint_wald(self, values: Array, whitened: Array) -> tuple[float, int, float]:
        """Return Wald's χ² for `values` = 0, its df, and the denominator df of F = χ²/df.

        `whitened` holds their gradients times the root. Redundant restrictions count once.
        """
        arguments = values, whitened, self._meat, self._meat_factor
        statistic, rank, basis = contrasts.compute_joint_wald(*arguments)
        df = self._common_df
        if self.cov_type == "CR2" and self.has_contrast_df and not np.isnan(statistic):
            wishart_df = self._clusterings[0].compute_df(basis[:rank].T[None])[0]
            statistic, hotelling_df = contrasts.apply_hotelling(statistic, rank, wishart_df)
            df = float(hotelling_df)
        return float(statistic), int(rank), df

    def _compute_satterthwaite_df(self, whitened: np.ndarray, undefined: np.ndarray) -> np.ndarray:
        directions, norms = normalize_rows(whitened, np)
        df, mask = np.where(undefined, np.nan, np.inf), ~undefined & (norms > 0)
        if mask.any():
            df[mask] = self._compute_contrast_df(directions[mask])
        return df

    def _compute_contrast_df(self, directions: np.ndarray) -> np.ndarray:
        return self._clusterings[0].compute_df(directions[:, :, None])

    @property
    def _common_df(self) -> float:
        builder, is_clustered = self.solution.spec.builder, self.cov_type in CLUSTERED_COV_TYPES
        if is_clustered and (rule := builder.weighting.df_rule):
            count, rank = min(self.cluster_counts), int(self.solution.solve_result.rank)
            if np.isnan(df := compute_cluster_df(rule, count, rank, np)):
                raise InputError(
                    f"df={rule!r} leaves no degrees of freedom with {count:,} clusters and "
                    f"{rank:,} coefficients."
                )
            return int(df)
        if get_known_dispersion(builder) is not None and not builder.traits.uses_t_tests:
            return math.inf
        df = min(self.cluster_counts) - 1 if is_clustered else self.solution.df_resid
        return df if df % 1 else int(df)

    @cached_property
    def _clusterings(self) -> list[Clustering]:
        """One for each set of labels. Two-way clustering adds their intersection as a third."""
        if self.cov_type not in CLUSTERED_COV_TYPES or not self.clusters:
            return []
        label_sets, solution = list(self.clusters.values()), self.solution
        if len(label_sets) == 2:
            label_sets.append(label_sets[0] * (label_sets[1].max() + 1) + label_sets[1])
        clusterings = [Clustering(labels, solution.spec.fit_options.size) for labels in label_sets]
        if self.cov_type in ("CR2", "CR3"):
            clusterings[0].add_rows(slice(None), scores := solution.compute_scores())
            clusterings[0].adjust_for_leverage(scores, self.cov_type)
            return clusterings
        for rows, scores in solution.iterate_scores():
            for clustering in clusterings:
                clustering.add_rows(rows, scores)
        return clusterings

    @cached_property
    def _cluster_meats(self) -> list[Meat]:
        return [clustering.meat for clustering in self._clusterings]

    @cached_property
    def _meat(self) -> Meat:
        solution, size = self.solution, self.solution.spec.fit_options.size
        if self.cov_type == "model":
            return Meat(np.eye(size), np.zeros(size))
        if self.cov_type.startswith("HAC"):
            if self.lags >= solution.solve_result.nobs > 1:
                raise InputError(f"lags must be below the {solution.solve_result.nobs:,.0f} rows.")
            return accumulate_hac_meat((chunk for _, chunk in solution.iterate_scores()), self.lags)
        if not (meats := self._cluster_meats):
            meat = solution.describe(self.cov_type)[0].meat
            assert meat
            return meat
        # Cameron, Gelbach and Miller (2011), with a separate correction for each term.
        count = min(self.cluster_counts)
        common = np.nan_to_num(self._compute_correction(count), nan=1)
        factors = [np.nan_to_num(self._compute_correction(meat.clusters), nan=1) for meat in meats]
        terms = [meat.squares * f / common for meat, f in zip(meats, factors, strict=True)]
        squares = terms[0] + terms[1] - terms[2] if terms[1:] else terms[0]
        magnitudes = np.sum([term.diagonal() for term in terms], axis=0)
        return meats[0]._replace(squares=squares, clusters=count, magnitudes=magnitudes)

    @property
    def _meat_factor(self) -> Scalar:
        if self.cov_type == "model":
            return self.solution.solve_result.dispersion
        return self._compute_correction(self._meat.clusters)

    def _compute_correction(self, cluster_count: Scalar | None) -> Scalar:
        return covariance.compute_correction(self.cov_type, cluster_count, self._sample_sizes, np)

    @property
    def _sample_sizes(self) -> covariance.SampleSizes:
        solution, spec = self.solution, self.solution.spec
        is_least_squares = spec.fit_options.least_squares or has_robust_loss(spec.builder)
        return solution.solve_result.nobs, solution.df_resid, is_least_squares

    @cached_property
    def _sandwich(self) -> tuple[np.ndarray, np.ndarray]:
        """The covariance and the standard errors."""
        root, cov_type = self.solution.root, self.cov_type
        if cov_type != "model":
            return covariance.compute_sandwich(self._meat, root, cov_type, self._sample_sizes, np)
        dispersion = self._meat_factor
        return dispersion * (root @ root.T), np.sqrt(dispersion) * normalize_rows(root, np)[1]


def require_model_based(cov_type: str, feature: str) -> None:
    if cov_type != "model":
        raise InputError(
            f"{feature} requires cov='model'; got cov={cov_type!r}. Call "
            "with_cov('model') first, or use a Wald method."
        )


def get_detail(solution: Solution) -> CovarianceDetail:
    assert solution.solve_result.detail is not None  # only the results of a batch lack it
    return solution.solve_result.detail


def read_group_codes(solution: Solution, column: Any) -> np.ndarray:
    """Return an integer code for each row, from a column's name or an array of labels."""
    codes = read_auxiliary_groups(solution.table, column)
    if len(missing := np.flatnonzero(codes < 0)):
        name = f"Column {column!r}" if isinstance(column, str) else "A label"
        rows = solution.rows.describe_rows(missing)
        raise InputError(f"{name} is missing in {rows}. Drop those rows and fit again.")
    return codes


def _check_whole_groups(solution: Solution, cov_type: str, clusters: Clusters) -> None:
    groups, mask = solution.copy_problem().dataset.clusters, solution.observed.counts > 0
    are_whole = (groups is not None and is_nested(groups[mask], c[mask]) for c in clusters.values())
    if cov_type not in ("model", *CLUSTERED_COV_TYPES) or not all(are_whole):
        raise InputError(
            "The rows of a group depend on each other, so a robust covariance must be one of 'CR0' "
            "to 'CR3', and any clusters must hold whole groups."
        )


def _read_clusters(solution: Solution, cluster: Any) -> Clusters:
    are_names = isinstance(cluster, list | tuple) and all(isinstance(name, str) for name in cluster)
    columns = list(cluster) if are_names and len(cluster) < solution.row_count else [cluster]
    if not 1 <= len(columns) <= 2:
        raise InputError(f"cluster takes one column or two, not {len(columns)}.")
    return {c if isinstance(c, str) else "labels": read_group_codes(solution, c) for c in columns}


def warn_of_undefined_stderr(uncertainty: Uncertainty, df_resid: float) -> None:
    solution, cov_type = uncertainty.solution, uncertainty.cov_type
    if cov_type == "model" and df_resid:
        return
    undefined = np.isnan(uncertainty.stderr) & ~solution.estimates.flagged_mask[0]
    if (penalized := solution.spec.fit_options.penalized) is not None:
        undefined &= ~penalized  # a coefficient that is shrunk to zero has no robust variance
    if not undefined.any():
        return
    counts = uncertainty.cluster_counts
    if not df_resid:
        cause = "there are no residual degrees of freedom"
    elif not counts:
        cause = "a row has leverage one, or the residuals that determine them are zero"
    elif min(counts) < 2:
        cause = "there is only one cluster"
    else:
        cause = "the variance is negative or zero" if counts[1:] else "one cluster determines them"
    names = format_list(np.array(solution.spec.names)[undefined])
    solution.warn(f"The {cov_type} standard errors of {names} are undefined: {cause}.")
