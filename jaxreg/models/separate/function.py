"""A mean function of all groups' parameters, and its predictor."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.core.parameters import ParameterLayout
from jaxreg.errors import InputError
from jaxreg.linalg.block_arrow import ArrowVector
from jaxreg.linalg.jacobians import Jacobian
from jaxreg.models.separate.groupwise import add_offsets
from jaxreg.regression.predictors import NonlinearPredictor
from jaxreg.tracing.functions import TracedFunction

_MAX_JACOBIAN_SIZE = 1 << 28  # elements of a dense Jacobian, which has columns for every group


@dataclass(frozen=True)
class OffsetFunction:
    """The `inner` function, with its last column added to the separate parameters. Its Jacobian
    holds the nonzero entries of the Jacobian in all groups' parameters."""

    inner: Any  # a row-wise `MeanFunction`, or a `GroupwiseFunction`
    separate_names: tuple[str, ...]

    reverses_by_row, linear = False, ()

    @property
    def rowwise(self) -> bool:
        return bool(self.inner.rowwise)

    @property
    def forward_only(self) -> bool:
        return bool(self.inner.forward_only)

    @cached_property
    def separate_indices(self) -> tuple[int, ...]:
        """Those of the separate parameters' elements, among the parameters of `inner`."""
        layout = ParameterLayout(self.inner.shapes)
        mask = layout.flatten(dict.fromkeys(self.separate_names, 1), 0)
        return tuple(np.flatnonzero(mask).tolist())

    def __call__(self, constants: PyTree, columns: tuple[Array, ...], params: Array) -> Array:
        if not self.rowwise:
            offsets = self.separate_indices, xp.asarray(columns[-1])
            return self.inner(constants, columns[:-1], params, offsets)

        def evaluate_row(row: tuple[Array, ...]) -> Array:
            values = add_offsets(params, self.separate_indices, row[-1])
            return self.inner.evaluate(constants, row[:-1], values)

        return xp.vmap(evaluate_row)(columns)


@dataclass(frozen=True)
class GroupedFunction(OffsetFunction):
    """A function of all groups' parameters, whose last column is each row's group index.

    The parameters keep the order of `inner`. Each separate one has a leading axis of groups.
    """

    group_count: int

    @property
    def width(self) -> int:
        """The number of parameters that one row depends on."""
        return len(self.inner.names)

    @property
    def traced(self) -> TracedFunction:
        return self.inner.traced

    @property
    def column_types(self) -> tuple:
        return (
            (*self.inner.column_types, ((), "label")) if self.rowwise else self.inner.column_types
        )

    @cached_property
    def inner_indices(self) -> np.ndarray:
        """For each parameter, its index among those of `inner`."""
        parts = (
            np.tile(
                np.arange(self.width)[where], self.group_count if name in self.separate_names else 1
            )
            for name, where in ParameterLayout(self.inner.shapes).slices.items()
        )
        return np.concatenate(list(parts))

    @cached_property
    def first_indices(self) -> np.ndarray:
        """For each parameter of `inner`, the index of its value in the first group."""
        return np.unique(self.inner_indices, return_index=True)[1]

    @cached_property
    def indices(self) -> ArrowVector:
        """The index of each shared parameter, and of each group's parameters."""
        order = np.argsort(self.inner_indices, kind="stable")
        is_separate = np.isin(self.inner_indices[order], self.separate_indices)
        return ArrowVector(order[~is_separate], order[is_separate].reshape(-1, self.group_count).T)

    def __call__(self, constants: PyTree, columns: tuple[Array, ...], params: Array) -> Array:
        params = xp.asarray(params)
        offsets = params[self.indices.per_group][columns[-1]]
        shared = params[self.first_indices].at[np.array(self.separate_indices)].set(0)
        return super().__call__(constants, (*columns[:-1], offsets), shared)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GroupedPredictor(NonlinearPredictor):
    """The predictor of a `GroupedFunction`."""

    @property
    def width(self) -> int:
        return int(self.function.width)

    def compute_jacobian(self, params: Array, row_mask: Array | None = None) -> Jacobian:
        """Only inference needs this dense matrix. Fitting does not."""
        if (row_count := len(self.columns[-1])) * len(params) > _MAX_JACOBIAN_SIZE:
            raise InputError(
                f"This needs a Jacobian of {row_count:,} rows by {len(params):,} parameters, which "
                "is too large. Use fewer groups or rows, or bootstrap with scheme='pairs'."
            )
        return super().compute_jacobian(params, row_mask)

    def fix_params(self, values: Array) -> "GroupedPredictor":
        """The solver and the search for start values read the problem's `fixed_values`."""
        return self
