"""The acceleration of BCa intervals: a sixth of the skewness of the estimate's linear part."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.core.problem import Problem
from jaxreg.resampling import preparation
from jaxreg.resampling.components import find_unit_labels
from jaxreg.resampling.preparation import SourceFit, get_row_counts
from jaxreg.resampling.resampler import ReplicateChunk, Resampler
from jaxreg.resampling.scheme_selection import Scheme
from jaxreg.runtime import hardware
from jaxreg.runtime.programs import run_program, to_host


class Influence(NamedTuple):
    """Independent terms whose sum is the error of the coefficients, to first order."""

    terms: np.ndarray
    counts: np.ndarray  # the expected number of times that each term occurs in the sum
    skewness: float | None = None  # of exchangeable errors, if the terms are their multipliers

    @np.errstate(all="ignore")
    def compute_acceleration(self, gradients: np.ndarray | None) -> np.ndarray:
        """Return it for each coefficient, or for the functions with `gradients` (Efron 1987)."""
        terms, counts = self.terms if gradients is None else self.terms @ gradients.T, self.counts
        terms = terms / np.abs(terms).max(axis=0)
        terms = terms / np.sqrt(counts @ terms**2)
        if self.skewness is None:
            return counts @ terms**3 / 6
        # In general it is half the standardized covariance of the estimate with its variance, minus
        # a third of its skewness. Pooling the residuals changes the first term.
        return self.skewness * (counts @ terms / (2 * counts.sum()) - counts @ terms**3 / 3)


def compute_influences(resampler: Resampler, reps: int) -> list[Influence | None]:
    """Return each source fit's empirical influence values, which need no refit.

    Under a parametric scheme they come from each replicate's score at the source fit.
    """
    fill, scheme = np.full(resampler.fit_options.size, np.nan), resampler.scheme
    if scheme.name == "parametric":
        [gradients] = replace(resampler, select=None).run(reps, _measure_gradients, [fill])

    def compute_influence(index: int, source: SourceFit) -> Influence:
        effects, slopes, weights, root = linearize_fit(source)
        if scheme.name == "parametric":
            terms = -gradients[index] @ root @ root.T
            return Influence(terms - terms.mean(axis=0), np.full(reps, 1 / reps))
        if scheme.name != "residual":
            return _sum_by_unit(source, effects * slopes[:, None], scheme)
        counts, scales = get_row_counts(source.problem), np.sqrt(np.maximum(weights, 0))
        errors = slopes / np.where(scales > 0, scales, 1)
        errors -= np.average(errors, weights=counts)
        third, second = (np.average(errors**power, weights=counts) for power in (3, 2))
        return Influence(effects * scales[:, None], counts, third / max(second**1.5, 1e-300))

    sources = enumerate(resampler.source_fits)
    return [compute_influence(index, source) if source else None for index, source in sources]


def linearize_fit(source: SourceFit) -> tuple[np.ndarray, ...]:
    """Return each row's effect on the coefficients per unit slope, its slope and its weight,
    followed by a root of the inverse information."""
    problem, row_count = source.problem, source.problem.dataset.row_count
    problem = problem.pad_rows(hardware.round_up_rows(row_count)) if problem.is_rowwise else problem
    with hardware.select_device(row_count * len(source.point)):
        *arrays, root = to_host(run_program(_linearize, problem, source.point, source.aliased))
    return *(values[:row_count] for values in arrays), root


def _sum_by_unit(source: SourceFit, terms: np.ndarray, scheme: Scheme) -> Influence:
    """Sum the rows' terms over each block or cluster, and center them in each stratum."""
    counts = get_row_counts(source.problem)
    labels = find_unit_labels(source.problem.dataset, scheme.name)
    strata, mask = np.zeros(len(counts)) if source.strata is None else source.strata, counts > 0
    terms, strata, counts = terms[mask], strata[mask], counts[mask]
    if scheme.name == "block":
        terms = np.repeat(terms, counts.astype(int), axis=0)
        length = scheme.get_block_length(len(terms))
        sums = np.cumsum(np.concatenate([terms, terms[:length]]), axis=0)
        terms = sums[length:] - sums[:-length]
        counts, strata = np.full(len(terms), 1 / length), np.zeros(len(terms))
    elif labels is not None:
        clusters, cluster_count = preparation.number_clusters(labels[mask], counts)
        terms, counts = _sum_by_code(clusters, terms * counts[:, None]), np.ones(cluster_count)
        strata = strata[np.unique(clusters, return_index=True)[1]]
    codes = np.unique(strata, return_inverse=True)[1]
    means = _sum_by_code(codes, terms * counts[:, None]) / np.bincount(codes, counts)[:, None]
    return Influence(terms - means[codes], counts)


def _sum_by_code(codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(codes, column) for column in rows.T])


def _linearize(problem: Problem, params: Array, fixed_mask: Array) -> tuple[Array, ...]:
    scores = problem.compute_scores(params)
    root = preparation.compute_information_root(problem, params, fixed_mask)
    effects = scores.jacobian.transform_columns(root).matrix @ root.T
    return effects, scores.slopes, scores.weights, root


def _measure_gradients(chunk: ReplicateChunk) -> tuple[np.ndarray]:
    indices, size = np.arange(chunk.backend.dataset_count), chunk.fit_options.size
    return (chunk.backend.map_problems(_compute_gradient, indices, chunk.points, 1)[:, :size],)


def _compute_gradient(problem: Problem, params: Array) -> Array:
    return problem.compute_gradient(params)
