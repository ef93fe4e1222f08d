"""The terms of the parameters' formulas, and the submodels that lack them."""

from collections.abc import Sequence

import numpy as np

from jaxreg.binding.solution import Solution
from jaxreg.binding.spec import ModelSpec
from jaxreg.data.terms import Term


def list_parameter_terms(spec: ModelSpec) -> list[tuple[str, list[int], Term]]:
    """Return each term's label, the indices of its coefficients, and its atoms."""
    if not (designs := spec.builder.form.designs):
        return []
    indices = {name: j for j, name in enumerate(spec.names)}
    terms = (term for entry in designs for term in entry.list_terms())
    return [(term.label, [indices[name] for name in term.names], term.atoms) for term in terms]


def find_submodel_starts(solution: Solution, omitted: Sequence[Sequence[int]]) -> np.ndarray:
    """For each set of `omitted` coefficients, return the parameters without them whose linear
    predictors best match the fitted ones."""
    designs, names = solution.spec.builder.form.designs, solution.spec.names
    assert designs
    starts, indices = np.tile(solution.coefficients, (len(omitted), 1)), np.arange(len(names))
    matrices = designs.compute_matrices(designs.sample_rows(solution.table), solution.state, np)
    for entry, matrix in zip(designs, matrices, strict=True):
        own = indices[np.isin(names, entry.names)]
        design, eta = matrix[:, : len(own)], matrix[:, : len(own)] @ solution.coefficients[own]
        for start, columns in zip(starts, omitted, strict=True):
            if not (is_kept := ~np.isin(own, columns)).all():
                start[own] = 0
                start[own[is_kept]] = np.linalg.lstsq(design[:, is_kept], eta)[0]
    return starts
