"""Hypothesis tests whose null distribution comes from resampling."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxreg.errors import InputError, check_choice
from jaxreg.inference.wald import ALTERNATIVES
from jaxreg.resampling.resampler import ReplicateChunk
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.interface import Estimates

MISSING_STATISTIC = (np.array(np.nan), np.array(Status.NON_FINITE, np.int8))  # with its status
_TIE_TOLERANCE = 1e-6  # statistics this close are equal, like those of a repeated sign pattern
_MAX_STATISTIC = 1e7  # larger ones come from exact fits, and are finite only through rounding
_MIN_GAIN = 1e-8  # a smaller likelihood ratio is rounding error, which its root would magnify


class PValue(NamedTuple):
    pvalue: np.ndarray
    mcse: np.ndarray
    failed: np.ndarray
    lowest: np.ndarray  # if no failed replicate were as extreme as the data
    highest: np.ndarray  # if all were


def check_alternative(alternative: str, tested_count: int) -> str:
    check_choice("alternative", alternative, ALTERNATIVES)
    if tested_count > 1 and alternative != "two-sided":
        raise InputError(f"A one-sided test needs one coefficient, not {tested_count}.")
    return alternative


@np.errstate(all="ignore")
def compute_wald(shift: np.ndarray, stderr: np.ndarray, cov: np.ndarray | None) -> np.ndarray:
    """Return each row's t statistic, or quadratic form. An infinite estimate counts as extreme."""
    scores = np.where(np.isinf(shift), shift, shift / stderr)
    if shift.shape[1] == 1:
        return scores[:, 0]
    assert cov is not None
    correlation = cov / stderr[:, :, None] / stderr[:, None]
    is_usable = np.isfinite(correlation).all(axis=(1, 2)) & np.isfinite(scores).all(axis=1)
    values, vectors = np.linalg.eigh(np.where(is_usable[:, None, None], correlation, 0))
    form = np.sum(np.einsum("rij,ri->rj", vectors, scores) ** 2 / values, axis=1)
    form = np.where(is_usable & (values[:, 0] > 1e-10), form, np.nan)
    return np.where(np.isinf(scores).any(axis=1), np.inf, form)


@np.errstate(all="ignore")
def compute_likelihood_ratio(
    full: Estimates, restricted: Estimates, null: np.ndarray, likelihood: str | None
) -> np.ndarray:
    """Return the statistic, or its signed root for one coefficient. `null` is NaN if untested."""
    tested_mask = ~np.isnan(null)
    gain = 2 * (restricted.solve_result.objective - full.solve_result.objective)
    gain = gain if likelihood == "exact" else gain / full.solve_result.dispersion
    is_valid = np.maximum(full.status, restricted.status) < Status.ITERATION_LIMIT
    is_valid &= full.solve_result.rank - restricted.solve_result.rank == tested_mask.sum()
    gain = np.where(is_valid & (gain > -1e-4), np.where(gain > _MIN_GAIN, gain, 0), np.nan)
    if tested_mask.sum() > 1:
        return gain
    return np.sqrt(gain) * np.where((full.params - null)[:, tested_mask][:, 0] < 0, -1, 1)


@dataclass(frozen=True, eq=False)
class ReplicateStatistic:
    """A `Measure` that returns each replicate's test statistic and status.

    The null hypothesis is that the coefficients equal those of the source fit: the restricted fit,
    or the original one if rows are resampled.
    """

    null: np.ndarray  # NaN for untested coefficients
    cov: str
    likelihood: str | None = None  # "exact" or "scaled"; None for a Wald statistic

    def __call__(self, chunk: ReplicateChunk) -> tuple[np.ndarray, np.ndarray]:
        null, tested = self.null, np.flatnonzero(~np.isnan(self.null))
        full = chunk.refit(self.cov, detailed=len(tested) > 1 and not self.likelihood)
        if self.likelihood:
            restricted = chunk.fix_params(null).refit(self.cov)
            return compute_likelihood_ratio(full, restricted, null, self.likelihood), full.status
        shift = full.params[:, tested] - chunk.points[:, tested]
        cov = compute_covariances(full)[:, tested[:, None], tested] if len(tested) > 1 else None
        return compute_wald(shift, full.stderr[:, tested], cov), full.status


def compute_covariances(estimates: Estimates) -> np.ndarray:
    """Return each fit's covariance matrix, with NaN for coefficients without a standard error."""
    detail, missing_mask = estimates.solve_result.detail, np.isnan(estimates.stderr)
    assert detail
    cov = detail.sandwich
    if cov is None:
        cov = detail.root @ detail.root.mT * estimates.solve_result.dispersion[:, None, None]
    return np.where(missing_mask[:, None] | missing_mask[:, :, None], np.nan, cov)


@np.errstate(all="ignore")
def compute_pvalue(
    observed: np.ndarray, replicates: np.ndarray, alternative: str, exact: bool
) -> PValue:
    """Return the fraction of `replicates` that are at least as extreme as `observed`.

    Unless they enumerate all outcomes (`exact`), the data count as one more replicate, so that the
    test has its nominal level for any number of them.
    """
    orient = {"two-sided": np.abs, "less": np.negative, "greater": np.positive}[alternative]
    threshold = np.clip(orient(observed), -_MAX_STATISTIC, _MAX_STATISTIC)[..., None]
    threshold = threshold - _TIE_TOLERANCE * (1 + np.abs(threshold))
    replicates = np.clip(replicates, -_MAX_STATISTIC, _MAX_STATISTIC)
    reps, extra, failed = replicates.shape[-1], int(not exact), np.isnan(replicates).sum(axis=-1)
    extreme = np.sum(orient(replicates) >= threshold, axis=-1) + extra
    extreme = np.where(np.isnan(observed) | (failed == reps), np.nan, extreme)
    pvalue, total = extreme / (reps - failed + extra), reps + extra
    mcse = extra * np.sqrt(pvalue * (1 - pvalue) / (reps - failed))
    return PValue(pvalue, mcse, failed, extreme / total, (extreme + failed) / total)
