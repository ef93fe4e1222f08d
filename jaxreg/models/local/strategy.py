"""Fitting a local smoother, which is one direct computation and needs no solver."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.custom_batching import custom_vmap

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.backends.interface import Backend
from jaxreg.backends.solve_task import CovarianceDetail, SolveResult
from jaxreg.errors import InputError
from jaxreg.models.local.problem import LocalProblem, SortedData
from jaxreg.models.local.row_fits import RowFit, compute_covariance, estimate_variances
from jaxreg.models.local.smoother import MAX_DIRECT_ROWS
from jaxreg.solvers.interfaces import Status
from jaxreg.strategies.interface import Estimates, FitOptions

type _DetailKind = Literal["rows", "covariance"] | None


class LocalDetail(NamedTuple):
    """What a single fit keeps in place of a `CovarianceDetail`. Its rows are sorted and padded."""

    data: SortedData
    row_fit: RowFit
    operator: Array  # maps the response to the coefficients
    root: Array  # the identity, as there is no information matrix to invert


@dataclass(frozen=True)
class LocalStrategy:
    """The `FitStrategy` of `Loess` and `Kernel`."""

    def fit_problems(
        self, backend: Backend, options: FitOptions, initial_params: np.ndarray | None
    ) -> Estimates:
        if options.lower is not None:
            raise InputError("A smoother cannot be refitted with fixed parameter values.")
        detail: _DetailKind = "rows" if initial_params is None else "covariance"  # of replicates
        cov = backend.cov if options.needs_stderr else None
        stage = _FitStage(cov, detail if backend.detailed else None)
        result = backend.map_problems(
            stage, np.arange(backend.dataset_count), None, 1, is_common=True
        )
        estimates = Estimates(result, options.size)
        estimates.finalize_statuses()
        return estimates


@dataclass(frozen=True)
class _FitStage:
    cov: str | None  # None computes only the coefficients and the bandwidths
    detail: _DetailKind

    def __call__(self, problem: LocalProblem, arguments: None) -> SolveResult:
        fit = partial(xp.jit(_fit_problem, static_argnames="stage"), stage=self)
        if xp.is_on_host():
            return fit(problem)
        batched = custom_vmap(fit)
        batched.def_vmap(partial(self._fit_batch, fit))
        return batched(problem)

    def _fit_batch(
        self, fit: Callable, size: int, is_batched: PyTree, problem: LocalProblem
    ) -> tuple[SolveResult, PyTree]:
        """Vectorize if the data sets share the work on the design, or if there is little of it.
        Otherwise loop, so that each one's blocks stay in the cache and its loops end early."""
        flags, (leaves, structure) = jax.tree.leaves(is_batched), jax.tree.flatten(problem)
        batched = [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)]

        def fit_dataset(values: list) -> SolveResult:
            merged = (old if new is None else new for old, new in zip(leaves, values, strict=True))
            return fit(jax.tree.unflatten(structure, merged))

        shares_design = sum(flags) == is_batched[0].dataset.y  # only the response differs
        is_direct = len(problem.at) > 1 or problem.dataset.y.shape[-1] <= MAX_DIRECT_ROWS
        is_linear = problem.width is not None and not problem.config.robust  # in the response
        if is_linear and (self.cov is None or (shares_design and is_direct)):
            results = xp.vmap(fit_dataset)(batched)
        else:
            results = xp.map_sequentially(fit_dataset, batched)
        return results, jax.tree.map(lambda _: True, results)


def _fit_problem(problem: LocalProblem, stage: _FitStage) -> SolveResult:
    data, zero, nobs = problem.sort_data(problem.width), xp.zeros(()), problem.dataset.counts.sum()
    smoother, detail = data.smoother, None
    if stage.cov is None:
        fitted = problem.compute_final_smoother(data).compute_fitted(data.y, problem.at)
        row_fit, stderr = RowFit(*[zero * xp.nan] * len(RowFit._fields)), fitted * xp.nan
    else:
        row_fit = problem.fit_rows(data, may_sample=stage.cov == "model")
        operator = smoother.with_robustness(row_fit.robustness).compute_operator(problem.at)
        variances = estimate_variances(row_fit, smoother, data.y, stage.cov, xp)
        covariance = compute_covariance(operator, variances, smoother.counts, xp)
        fitted, stderr = operator @ data.y, xp.sqrt(covariance.diagonal())
        root = xp.eye(len(fitted))
        details: dict[_DetailKind, PyTree] = {
            "rows": LocalDetail(data, row_fit, operator, root),
            "covariance": CovarianceDetail(root, 0 * root, xp.zeros(0), sandwich=covariance),
        }
        detail = details.get(stage.detail)
    params, status = data.y_offset + fitted, problem.compute_status()
    has_failed = (status == Status.CONVERGED) & ~xp.isfinite(params).all()
    no_flags = xp.zeros(len(params), bool)
    bandwidths = None if problem.config.has_span else smoother.scales
    return SolveResult(
        point=xp.append(params, problem.width if bandwidths is None else bandwidths),
        status=xp.where(has_failed, Status.INVALID, status).astype(int),
        iterations=xp.zeros((), int),
        objective=row_fit.deviance / 2,
        resolution=zero,
        deviance=row_fit.deviance,
        distance=zero,
        nobs=nobs,
        rank=nobs - row_fit.df,
        dispersion=row_fit.dispersion,
        stderr=stderr,
        df=row_fit.df,
        nonidentifiable_mask=no_flags,
        collinear=no_flags,
        flat=no_flags[0],
        detail=detail,
        auxiliary=bandwidths,
    )
