"""The two maps from coefficients to each row's predictor: a design matrix, or a user's function.

`row_mask` is `Dataset.active_mask`. The other rows may lie outside a function's domain, so their
derivatives are set to zero.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, wraps
from typing import Any, ClassVar

import jax

from jaxreg import linalg
from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.linalg import jacobians
from jaxreg.linalg.jacobians import BlockJacobian, Jacobian, JacobianLayout, create_jacobian
from jaxreg.linalg.reductions import RowMap
from jaxreg.solvers.interfaces import STATIC
from jaxreg.tracing.derivatives import compute_jvp, compute_partial, compute_vjp
from jaxreg.tracing.staging import run_traced, traced
from jaxreg.tracing.taylor import expand_by_entry, expand_by_series

# Up to this parameter count, each gets its own forward pass, which skips the zero tangents.
_MAX_SEPARATE_PASSES = 12


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LinearPredictor:
    """Xβ + offset, with X as blocks of shape (n,) or (n, k)."""

    blocks: tuple[Array, ...]
    offset: Array | None
    intercept: bool = field(metadata=STATIC)  # the first column is ones
    layout: JacobianLayout = field(default="tiled", metadata=STATIC)

    is_linear: ClassVar[bool] = True
    rowwise: ClassVar[bool] = True
    noise: ClassVar[float] = 0.0

    @property
    def column_count(self) -> int:
        return sum(1 if block.ndim == 1 else block.shape[1] for block in self.blocks)

    def evaluate(self, params: Array) -> Array:
        product = self.compute_jacobian(params).matvec(params)
        return product if self.offset is None else product + self.offset

    def compute_jacobian(self, params: Array | None, row_mask: Array | None = None) -> Jacobian:
        return self._host_jacobian if xp.is_on_host() else create_jacobian(self.blocks, self.layout)

    @cached_property
    def _host_jacobian(self) -> Jacobian:
        """NumPy would join the blocks again for every product. A trace must not be cached."""
        return create_jacobian(self.blocks)

    def linearize(
        self, params: Array, row_mask: Array | None, indices: tuple[int, ...] | None = None
    ) -> tuple[Array, Jacobian]:
        """Return the values and the Jacobian, or only its columns at `indices`."""
        jacobian = jacobians.select_columns(self.compute_jacobian(params), indices)
        return self.evaluate(params), jacobian

    def pull_back(self, params: Array, values: Array, row_mask: Array | None) -> Array:
        """Return Jᵀ·values, without forming a large Jacobian."""
        return self.compute_jacobian(params).rmatvec(values)

    def compute_gram_diagonal(self, params: Array, weights: Array, row_mask: Array | None) -> Array:
        """Return the diagonal of JᵀWJ, row by row: XLA would square a copy of the whole design."""

        def add_row(total: Array, row: tuple[Array, tuple[Array, ...]]) -> tuple[Array, None]:
            return total + row[0] * xp.hstack(row[1]) ** 2, None

        return xp.scan(add_row, 0 * params, (weights, self.blocks))[0]

    def map_rows(self, function: RowMap) -> "LinearPredictor":
        blocks = tuple(map(function, self.blocks))
        offset = None if self.offset is None else function(self.offset)
        return LinearPredictor(blocks, offset, self.intercept, self.layout)


class Row(tuple):
    """The columns of a single row, without the row axis."""


jax.tree_util.register_pytree_node(Row, lambda row: (tuple(row), None), lambda _, items: Row(items))


def _trace_by_row[Method: Callable[..., Any]](method: Method) -> Method:
    """Like `traced`, but on a single row if possible, so that one small trace serves all sizes."""

    @wraps(method)
    def call_by_row(predictor: "NonlinearPredictor", *arguments: Any) -> Any:
        if not (xp.is_on_host() and getattr(predictor.function, "accepts_row", False)):
            return run_traced(method, predictor, *arguments)

        def call_on_row(row: Row) -> Any:
            row_predictor = NonlinearPredictor(predictor.function, predictor.constants, row)
            return run_traced(method, row_predictor, *arguments)

        return xp.vmap(call_on_row)(Row(predictor.columns))

    return call_by_row  # type: ignore[return-value]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NonlinearPredictor:
    """`function(constants, columns, params)`, where `params` is an array or a list of scalars.

    The methods that `LinearPredictor` also has mean the same.
    """

    function: Any = field(metadata=STATIC)
    constants: PyTree
    columns: tuple[Array, ...]
    layout: JacobianLayout = field(default="tiled", metadata=STATIC)

    is_linear: ClassVar[bool] = False

    @property
    def rowwise(self) -> bool:
        return bool(self.function.rowwise)

    @property
    def noise(self) -> float:
        """The relative error of the values, if it may exceed that of rounding."""
        return float(getattr(getattr(self.function, "traced", None), "noise", 0.0))

    @_trace_by_row
    def evaluate(self, params: Array | list[Array]) -> Array:
        return self.function(self.constants, self.columns, params)

    def compute_jacobian(self, params: Array, row_mask: Array | None = None) -> Jacobian:
        if len(params) <= _MAX_SEPARATE_PASSES or self._prefers_reverse_pass:
            return self.linearize(params, row_mask)[1]
        jacobian = BlockJacobian([self._compute_jacobian_matrix(params)])
        return jacobian if row_mask is None else jacobian.mask_rows(row_mask)

    def linearize(
        self, params: Array, row_mask: Array | None, indices: tuple[int, ...] | None = None
    ) -> tuple[Array, Jacobian]:
        """The values and the Jacobian's columns share their intermediate results."""
        if self._prefers_reverse_pass:
            values, matrix = self._differentiate_in_reverse(params)
            jacobian = jacobians.select_columns(create_jacobian([matrix], self.layout), indices)
            return values, jacobian if row_mask is None else jacobian.mask_rows(row_mask)
        if len(params) > _MAX_SEPARATE_PASSES:
            jacobian, values = self.compute_jacobian(params, row_mask), self.evaluate(params)
            return values, jacobians.select_columns(jacobian, indices)
        values, columns = self._differentiate(params, indices or tuple(range(len(params))))
        jacobian = create_jacobian(linalg.apply_optimization_barrier(columns), self.layout)
        return values, jacobian if row_mask is None else jacobian.mask_rows(row_mask)

    @_trace_by_row
    def _differentiate(self, params: Array, indices: tuple[int, ...]) -> tuple[Array, list[Array]]:
        scalars = list(params)
        return self.evaluate(scalars), [compute_partial(self.evaluate, j, scalars) for j in indices]

    @_trace_by_row
    def _differentiate_in_reverse(self, params: Array) -> tuple[Array, Array]:
        if not isinstance(self.columns, Row):
            rows = Row(self.columns)
            return xp.vmap(
                lambda row: replace(self, columns=row)._differentiate_in_reverse(params)
            )(rows)
        gradient = compute_vjp(lambda vector: self.evaluate(list(vector)), params, xp.ones(()))
        return self.evaluate(list(params)), gradient

    @property
    def _prefers_reverse_pass(self) -> bool:
        """One pass serves all terms of a sum, where forward passes would each trace all of it."""
        has_terms = getattr(self.function, "has_independent_terms", False)
        return has_terms and getattr(self.function, "accepts_row", False)

    @_trace_by_row
    def differentiate_columns(
        self, params: Array, indices: tuple[int, ...]
    ) -> tuple[Array, list[Array]]:
        """Return the values of a row-wise function, and its slopes in the columns at `indices`."""

        def evaluate_with(index: int, column: Array) -> Array:
            columns = (*self.columns[:index], column, *self.columns[index + 1 :])
            return replace(self, columns=type(self.columns)(columns)).evaluate(params)

        def compute_slope(index: int) -> Array:
            column = self.columns[index]
            return compute_jvp(partial(evaluate_with, index), column, xp.ones_like(column))

        return self.evaluate(params), list(map(compute_slope, indices))

    @_trace_by_row
    def differentiate_twice(self, params: Array) -> list[Array]:
        """Return the values, each first derivative, and the lower triangle of the second ones."""
        if not isinstance(self.columns, Row):
            return xp.vmap(lambda row: replace(self, columns=row).differentiate_twice(params))(
                Row(self.columns)
            )
        arguments = (self.evaluate, range(len(params)), list(params), True)
        value, first, second = expand_by_series(*arguments) or expand_by_entry(*arguments)
        return [value, *first, *(entry for row in second for entry in row)]

    @traced
    def _compute_jacobian_matrix(self, params: Array) -> Array:
        def compute_row_gradient(row: tuple[Array, ...]) -> Array:
            row_predictor = replace(self, columns=tuple(value[None] for value in row))
            return compute_vjp(row_predictor.evaluate, params, xp.ones(1))

        if self.function.reverses_by_row:
            return xp.vmap(compute_row_gradient)(self.columns)
        compute_column = partial(compute_jvp, self.evaluate, params)
        return xp.vmap(compute_column, out_axes=1)(xp.eye(len(params)))

    @traced
    def compute_hessian(self, params: Array, weights: Array, row_mask: Array | None) -> Array:
        """Return the Hessian of the sum of the values times `weights`."""
        return jax.jacfwd(self.pull_back)(params, weights, row_mask)

    @traced
    def pull_back(self, params: Array, values: Array, row_mask: Array | None) -> Array:
        if len(params) <= _MAX_SEPARATE_PASSES or self.function.forward_only:
            return self.compute_jacobian(params, row_mask).rmatvec(values)
        return jax.vjp(self.evaluate, params)[1](values)[0]

    def compute_gram_diagonal(self, params: Array, weights: Array, row_mask: Array | None) -> Array:
        """Estimate it from 32 random combinations of the rows."""

        def square_combination(key: Array) -> Array:
            values = xp.sqrt(12 * weights) * (jax.random.uniform(key, weights.shape) - 0.5)
            return self.pull_back(params, values, row_mask) ** 2

        keys = jax.random.split(jax.random.key(0), 32)
        return xp.mean(xp.map_sequentially(square_combination, keys), axis=0)

    def map_rows(self, function: RowMap) -> "NonlinearPredictor":
        return replace(self, columns=tuple(map(function, self.columns)))

    def fix_params(self, values: Array) -> "NonlinearPredictor":
        """Substitute the `values` that are not NaN, so that no search or projection moves them."""
        function = _FixedParamsFunction(self.function)
        return NonlinearPredictor(function, (self.constants, values), self.columns, self.layout)


type Predictor = LinearPredictor | NonlinearPredictor


@dataclass(frozen=True)
class _FixedParamsFunction:
    function: Any

    def __call__(self, constants: tuple[PyTree, Array], columns: tuple, params: Any) -> Array:
        inner_constants, fixed = constants
        if isinstance(params, list):
            params = [xp.where(xp.isnan(fixed[j]), free, fixed[j]) for j, free in enumerate(params)]
        else:
            params = xp.where(xp.isnan(fixed), params, fixed)
        return self.function(inner_constants, columns, params)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "function"), name)
