"""The predicted random effects of a chunk of data sets, whose groups are numbered consecutively."""

from typing import Any, NamedTuple, cast

import numpy as np

from jaxreg.arrays import xp
from jaxreg.backends.interface import bind_static
from jaxreg.binding.batch_solution import FittedChunk, FittedDataset
from jaxreg.binding.builder import Columns
from jaxreg.models.mixed.builder import Factor, MixedProblemBuilder
from jaxreg.models.mixed.conditional_variance import EffectPrecision
from jaxreg.models.mixed.effects import EffectModes, GroupedRows, compute_modes, needs_precision
from jaxreg.models.mixed.problem import MixedProblem


class NewGroups(NamedTuple):
    """The new rows of one factor."""

    labels: list[np.ndarray] | None  # its columns, coded as the fitted ones; None if not given
    variables: Columns  # of its random terms


class ChunkEffects(EffectModes):
    """Its `rows` are those of all data sets in turn: the fitted ones, or else the same new ones."""

    def __init__(self, chunk: FittedChunk, new_groups: list[NewGroups] | None) -> None:
        factors, estimates = cast(MixedProblemBuilder, chunk.spec.builder).factors, chunk.estimates
        is_precise = needs_precision(chunk.spec, estimates.point)
        variables = [groups.variables for groups in new_groups or ()]
        stage = bind_static(_compute_effects, factors, is_precise)
        modes, elimination, codes, blocks, labels = chunk.run_stage(stage, None, variables)
        if new_groups:
            arguments = zip(codes, labels, new_groups, strict=True)
            codes = [match_groups(*each, blocks[0].shape[1]) for each in arguments]
        slots = np.arange(len(chunk.indices))[:, None]
        pairs = zip(codes, modes, strict=True)
        codes = [np.where(c < 0, -1, c + slots * m.shape[1]).ravel() for c, m in pairs]
        self.rows = GroupedRows(codes, [block.reshape(-1, block.shape[2]) for block in blocks])
        self.shape = blocks[0].shape[:2]
        is_confounded = np.isnan(estimates.auxiliary[:, -1]).repeat(self.shape[1])
        merged = [values.reshape(-1, *values.shape[2:]) for values in modes]
        indices = cast(MixedProblemBuilder, chunk.spec.builder).nested_indices
        precision = EffectPrecision(elimination, None, indices).merge_datasets()
        super().__init__(merged, precision, is_confounded)


def _compute_effects(
    factors: tuple[Factor, ...], is_precise: bool, dataset: FittedDataset, _: None, variables: Any
) -> tuple:
    problem = cast(MixedProblem, dataset.problem)
    (loadings, modes, elimination), blocks = (
        compute_modes(is_precise, problem, dataset.fit)[0],
        problem.columns,
    )
    if variables:
        arguments = zip(factors, variables, dataset.form_state.by_factor, strict=True)
        blocks = tuple(
            factor.build_columns(columns, state, xp) for factor, columns, state in arguments
        )
    codes = [xp.where(problem.dataset.counts > 0, codes, -1) for codes in problem.codes]
    labels = [[dataset.columns[name].reshape(-1) for name in factor.groups] for factor in factors]
    is_nested = elimination.dense_lower is None  # otherwise no variances are computed
    levels = elimination.levels if is_nested else []
    return modes, levels, codes, list(map(xp.matmul, blocks, loadings)), labels


def match_groups(codes: np.ndarray, labels: list, new: NewGroups, row_count: int) -> np.ndarray:
    """Return each data set's codes of the new rows, with -1 for a group that it lacks."""
    import pandas as pd

    count, (slots, rows) = len(codes), np.nonzero(codes >= 0)
    if new.labels is None:
        return np.full((count, row_count), -1)
    known = pd.MultiIndex.from_arrays([slots, *(values[slots, rows] for values in labels)])
    is_first = ~known.duplicated()
    keys = [np.arange(count).repeat(row_count), *(np.tile(values, count) for values in new.labels)]
    matches = known[is_first].get_indexer(pd.MultiIndex.from_arrays(keys))
    return np.append(codes[slots, rows][is_first], [-1])[matches].reshape(count, row_count)
