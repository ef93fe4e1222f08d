"""Stepwise selection of the terms of a formula."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from jaxreg.binding.means import FormulaMean
from jaxreg.binding.spec import NO_INITIAL_VALUES
from jaxreg.errors import FitError, InputError, check_choice, format_values, warn_fit
from jaxreg.modeling.model import Model
from jaxreg.results.analysis.anova import is_marginal
from jaxreg.results.fit import Fit, create_fit
from jaxreg.results.selection.candidates import Candidates, replace_terms
from jaxreg.results.selection.record import Selection
from jaxreg.results.selection.reselection import Reselection
from jaxreg.results.selection.search import Step, StepwiseSearch, Terms


def select(
    model: Model,
    data: Any = None,
    direction: str = "both",
    criterion: str = "aic",
    *,
    keep: str | Sequence[str] = (),
    start: str | None = None,
    enter: float = 0.05,
    remove: float = 0.10,
    **columns: Any,
) -> Fit:
    """Choose among the terms of a formula, one step at a time.

    Every candidate is fitted to the rows that are complete for the whole model. A factor's columns
    are added and removed together, and a term stays while an interaction contains it.

    Parameters
    ----------
    model : OLS or GLM
        Its formula has all candidate terms.
    data, **columns
        As for `fit`.
    direction : {"both", "backward", "forward"}
    criterion : {"aic", "bic", "pvalue", "adj_r2", "press"}
    keep : str or list of str
        Terms that are never removed.
    start : {"full", "intercept"}, optional
        By default ``"forward"`` starts from the intercept, and the others from the whole model.
    enter, remove : float
        With ``"pvalue"``, a term is added below `enter` and removed above `remove`.

    Returns
    -------
    Fit
        The selected model's fit, with the steps as `path`. Its `bootstrap`, `jackknife` and
        `cross_validate` repeat the selection in each resample.

    Examples
    --------
    >>> best = select(OLS("y ~ (a + b + c)^2"), table, criterion="bic", keep="a")
    >>> best.path
    """
    _check_options(model, direction, criterion, enter, remove)
    check_choice("start", "full" if start is None else start, ("full", "intercept"))
    table, available = model.read(data, columns, ())
    candidates = Candidates(model, table, available, criterion)
    spec, row_count = candidates.sample.spec, candidates.sample.row_count
    kept = _find_kept_terms(candidates, [keep] if isinstance(keep, str) else keep or ())
    starts_full = direction != "forward" if start is None else start == "full"
    first = candidates.terms if starts_full else kept
    thresholds = (enter, remove) if criterion == "pvalue" else None
    search = StepwiseSearch(spec.builder, candidates.terms, first, kept, direction, thresholds)
    steps, failure_count = _run_search(search, candidates)
    selected = steps[-1][0]
    if math.isinf(selected.score):
        raise FitError(
            f"No model that the search reached has a finite {criterion}. If the whole model has "
            "too many terms for the rows, use direction='forward'.",
            "too_few_rows" if row_count <= spec.fit_options.size else "non_finite",
        )
    if failure_count:
        warn_fit(f"{failure_count:,} candidates have no {criterion}, and were skipped.")
    submodel = replace_terms(model, selected.terms)
    fit = create_fit(submodel, submodel.solve(table, available, NO_INITIAL_VALUES))
    fit.path = _tabulate_steps(fit, steps, candidates, criterion)
    fit._selection = _record_selection(model, search, candidates, criterion, selected.terms)
    return fit


def _run_search(search: StepwiseSearch, candidates: Candidates) -> tuple[list[Step], int]:
    """Return the steps, and the number of candidates without a score."""
    steps, visited = [(candidates.fit([search.first])[0], math.nan)], {frozenset(search.first)}
    failures = set()
    while True:
        current = steps[-1][0]
        moves = search.list_moves(current.terms, visited)
        moves = [terms for terms in moves if candidates.may_improve(terms, current.score)]
        neighbours = candidates.fit(moves, current.terms)
        failures |= {frozenset(n.terms) for n in neighbours if n.terms and math.isinf(n.score)}
        if (step := search.choose_step(current, neighbours)) is None:
            return steps, len(failures)
        steps.append(step)
        visited.add(frozenset(step[0].terms))


def _record_selection(
    model: Model, search: StepwiseSearch, candidates: Candidates, criterion: str, selected: Terms
) -> Selection:
    """Return what resampling needs to repeat the search, with the terms' atoms as integers."""
    atoms = {atom: index for index, atom in enumerate({a for term in search.terms for a in term})}

    def encode(terms: Terms) -> Any:
        return tuple(tuple(atoms[atom] for atom in term) for term in terms)

    spec, encoded = candidates.sample.spec, encode(search.terms)
    columns = dict(zip(encoded, candidates.columns.values(), strict=True))
    search = replace(search, terms=encoded, first=encode(search.first), kept=encode(search.kept))
    options = replace(spec.fit_options, optimizer=None)
    options = options.fix_params(np.full(options.size, np.nan), spec.builder.auxiliary_count)
    reselection = Reselection(search, columns, criterion, options)
    fixed_values = reselection.build_fixed_values([encode(selected)])[0]
    return Selection(model, spec, fixed_values, reselection if candidates.are_nested else None)


def _check_options(model: Any, direction: str, criterion: str, enter: Any, remove: Any) -> None:
    if not isinstance(model, Model) or not isinstance(model.mean, FormulaMean):
        raise InputError(
            "select takes a model with a formula, such as OLS('y ~ a + b'). To choose among mean "
            "functions, fit each and use compare."
        )
    if model.fit_type is not Fit or (family := model.family) is None:
        name = type(model).__name__
        raise InputError(
            f"select is for OLS and GLM with their usual errors. Fit each {name} and use compare."
        )
    check_choice("direction", direction, ("both", "backward", "forward"))
    check_choice("criterion", criterion, ("aic", "bic", "pvalue", "adj_r2", "press"))
    if criterion in ("aic", "bic") and not family.has_likelihood:
        raise InputError(f"The {family.name} family has no {criterion}. Use criterion='pvalue'.")
    if criterion == "adj_r2" and family.auxiliary_count:
        raise InputError("Deviances at different thetas cannot be compared. Use criterion='aic'.")
    if criterion != "pvalue":
        return
    if model.cov != "model":
        raise InputError(
            f"criterion='pvalue' requires cov='model'; got cov={model.cov!r}. Select without it, "
            "and call with_cov on the result."
        )
    if not all(isinstance(level, Real) and 0 < float(level) < 1 for level in (enter, remove)):
        raise InputError(f"enter and remove must lie between 0 and 1, not {enter!r}, {remove!r}.")
    if direction == "both" and enter > remove:
        raise InputError("enter must not exceed remove, or a term could be added and then removed.")


def _find_kept_terms(candidates: Candidates, names: Sequence[str]) -> Terms:
    """Return the intercept, the named terms and their margins."""
    by_label = {label.replace(" ", ""): term for term, label in candidates.labels.items()}
    named = []
    for name in names:
        if (term := by_label.get(str(name).replace(" ", ""))) is None:
            terms = format_values(candidates.labels.values())
            raise InputError(f"keep names {name!r}, but the terms are {terms}.")
        named.append(term)
    return tuple(t for t in candidates.terms if not t or t in named or is_marginal(t, named))


def _tabulate_steps(fit: Fit, steps: list[Step], candidates: Candidates, criterion: str) -> Any:
    import pandas as pd

    models = [candidate for candidate, _ in steps]
    moves = [""]
    for before, after in pairwise(models):
        (term,) = set(before.terms) ^ set(after.terms)
        moves.append(f"{'+' if term in after.terms else '-'} {candidates.labels[term]}")
    scores = np.array([model.score for model in models])
    df_resid = [int(fit.nobs - model.rank) for model in models]
    path = {"step": moves, "df_resid": df_resid, "pvalue": [pvalue for _, pvalue in steps]}
    if criterion == "adj_r2":
        total = fit.nobs - candidates.sample.spec.builder.form.has_constant
        path[criterion] = 1 - scores * total / fit.null_deviance
    elif criterion != "pvalue":  # the scores lack a constant
        path[criterion] = scores - scores[-1] + getattr(fit, criterion)
    table = pd.DataFrame(path)
    table.attrs["criterion"] = criterion
    return table
