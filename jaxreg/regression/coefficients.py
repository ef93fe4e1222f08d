"""A row-wise function in which some parameters are linear predictors, as `formulas=` declares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array, PyTree
from jaxreg.core.parameters import TRANSFORM_DOMAINS, ParameterLayout, Shapes
from jaxreg.linalg.jacobians import Jacobian, create_jacobian, select_columns
from jaxreg.linalg.reductions import FEW_COLUMNS
from jaxreg.regression.predictors import NonlinearPredictor, Row

_MIN_START = 1e-3  # a start this close to an end of a domain would have no gradient


class ParameterLink(NamedTuple):
    """The map from a linear predictor to the element `position` of the function's parameters."""

    position: int
    transform: str | None
    is_positive: bool = False  # without a transform, other values are outside the function's domain

    @property
    def domain(self) -> tuple[float, float]:
        default = (0.0 if self.is_positive else -np.inf, np.inf)
        return TRANSFORM_DOMAINS.get(self.transform or "", default)

    def invert(self, eta: Array, xp: Any) -> Array:
        """Return the parameter on its natural scale."""
        if self.transform == "log":
            return xp.exp(eta)
        if self.transform == "logit":
            odds = xp.exp(xp.where(eta < 0, eta, -eta))  # at most 1, so that nothing overflows
            return xp.where(eta < 0, odds, 1) / (1 + odds)
        return eta * xp.where(eta > 0, 1, np.nan) if self.is_positive else eta

    @np.errstate(all="ignore")
    def transform_start(self, values: np.ndarray) -> np.ndarray:
        """Return start values on the scale of the linear predictor. NaN stays NaN."""
        if self.transform == "log":
            return np.log(np.where(values <= 0, _MIN_START, values))
        if self.transform == "logit":
            values = np.clip(values, _MIN_START, 1 - _MIN_START)
            return np.log(values / (1 - values))
        return values


@dataclass(frozen=True)
class _WrappedFunction:
    """A function whose last columns, one for each of `links`, set parameters of `inner` by row."""

    inner: Any
    links: tuple[ParameterLink, ...]

    rowwise, accepts_row, guess = True, True, None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __call__(self, constants: PyTree, columns: tuple[Array, ...], params: Any) -> Array:
        evaluate = partial(self.evaluate, constants, params=params)
        return evaluate(columns) if isinstance(columns, Row) else xp.vmap(evaluate)(columns)

    def evaluate(self, constants: PyTree, row: Sequence[Array], params: Any) -> Array:
        return self.inner.evaluate(constants, *self.get_inner_inputs(row, params))

    def convert_inputs(self, row: Sequence[Array], params: Any) -> tuple[list, list]:
        return self.inner.convert_inputs(*self.get_inner_inputs(row, params))

    def get_inner_inputs(self, row: Sequence[Array], params: Any) -> tuple[tuple, list[Array]]:
        """The last columns are linear predictors, to which the linked `params` are added."""
        values, count = list(params), len(self.links)
        for link, eta in zip(self.links, row[-count:], strict=True):
            values[link.position] = link.invert(eta + values[link.position], xp)
        # A function without predictors takes a placeholder, which gives it a row axis.
        return tuple(row[:-count] or row[-1:]), values


@dataclass(frozen=True)
class CoefficientFunction(_WrappedFunction):
    """Its parameters are those of `inner`, with each linked one replaced by its coefficients.

    Its last columns are their design matrices, which have one more column if there is an offset.
    """

    widths: tuple[int, ...]  # the number of coefficients of each link
    shapes: Shapes

    @cached_property
    def names(self) -> tuple[str, ...]:
        return ParameterLayout(self.shapes).names

    @cached_property
    def inner_indices(self) -> np.ndarray:
        """For each parameter, the index of the parameter of `inner` that it sets."""
        counts = np.ones(len(self.inner.names), int)
        counts[[link.position for link in self.links]] = self.widths
        return np.repeat(np.arange(len(counts)), counts)

    @cached_property
    def first_indices(self) -> np.ndarray:
        """For each parameter of `inner`, its index or that of its first coefficient."""
        return np.searchsorted(self.inner_indices, np.arange(len(self.inner.names)))

    @cached_property
    def slices(self) -> list[slice]:
        """The coefficients of each link."""
        firsts = (int(self.first_indices[link.position]) for link in self.links)
        return [slice(first, first + w) for first, w in zip(firsts, self.widths, strict=True)]

    @cached_property
    def linear(self) -> tuple[int, ...]:
        curved = {link.position for link in self.links if link.transform or link.is_positive}
        is_linear = np.isin(self.inner_indices, [*set(self.inner.linear) - curved])
        return tuple(np.flatnonzero(is_linear).tolist())

    @cached_property
    def reduced(self) -> _WrappedFunction:
        """The function of the results of `reduce_inputs`. It does not depend on the designs."""
        return _WrappedFunction(self.inner, self.links)

    def reduce_inputs(self, columns: Sequence[Array], params: Any) -> tuple[tuple, list[Array]]:
        """Replace the designs by linear predictors, and their coefficients by shifts of zero."""
        values, etas, count = [params[j] for j in self.first_indices.tolist()], [], len(self.links)
        for link, part, matrix in zip(self.links, self.slices, columns[-count:], strict=True):
            coefficients, width = params[part], part.stop - part.start
            if isinstance(params, list):
                coefficients = xp.stack(coefficients)
            eta = xp.asarray(matrix[..., :width]) @ coefficients
            etas.append(eta if matrix.shape[-1] == width else eta + matrix[..., width])
            values[link.position] = xp.zeros(())
        return (*columns[:-count], *etas), values

    def get_inner_inputs(self, row: Sequence[Array], params: Any) -> tuple[tuple, list[Array]]:
        return self.reduced.get_inner_inputs(*self.reduce_inputs(row, params))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CoefficientPredictor(NonlinearPredictor):
    """The predictor of a `CoefficientFunction`. It differentiates once for each linear predictor,
    not for each coefficient, and applies the chain rule."""

    @property
    def is_narrow(self) -> bool:
        """Whether the inner function has few enough parameters for a pass for each pair."""
        return len(self.function.first_indices) <= FEW_COLUMNS

    def evaluate(self, params: Array | list[Array]) -> Array:
        reduced, values = self.reduce(params)
        return reduced.evaluate(values)

    def compute_jacobian(self, params: Array, row_mask: Array | None = None) -> Jacobian:
        return self.linearize(params, row_mask)[1]

    def linearize(
        self, params: Array, row_mask: Array | None, indices: tuple[int, ...] | None = None
    ) -> tuple[Array, Jacobian]:
        reduced, values = self.reduce(params)
        means, jacobian = reduced.linearize(values, row_mask)
        slopes = jacobian.matrix
        blocks = [slopes[:, j, None] * design for j, design in enumerate(self._list_designs())]
        return means, select_columns(create_jacobian(blocks, self.layout), indices)

    def reduce(self, params: Array | list[Array]) -> tuple[NonlinearPredictor, Array]:
        """Return the predictor of `CoefficientFunction.reduced`, and its parameters."""
        constants, fixed = self._split_constants()
        if fixed is not None:
            params = xp.where(xp.isnan(fixed), xp.asarray(params), fixed)
        columns, values = self.function.reduce_inputs(self.columns, params)
        reduced = NonlinearPredictor(self.function.reduced, constants, columns, self.layout)
        return reduced, xp.stack(values)

    def fix_params(self, values: Array) -> "CoefficientPredictor":
        fixed = super().fix_params(values)
        return replace(self, function=fixed.function, constants=fixed.constants)

    def _split_constants(self) -> tuple[PyTree, Array | None]:
        """Return the function's own constants, and the values from all calls of `fix_params`."""
        function, constants, fixed = self.function, self.constants, None
        while not isinstance(function, CoefficientFunction):
            function, (constants, values) = function.function, constants
            fixed = values if fixed is None else xp.where(xp.isnan(values), fixed, values)
        return constants, fixed

    def sum_derivatives(self, first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, ...]:
        """Return the gradient and the Hessian of a sum over rows, given the derivatives of its
        terms as `differentiate_twice` of the reduced predictor orders them."""
        designs, pairs = self._list_designs(), iter(second)
        gradient = xp.concatenate([slope @ x for slope, x in zip(first, designs, strict=True)])
        lower = [
            [(left * next(pairs)[:, None]).T @ right for right in designs[: i + 1]]
            for i, left in enumerate(designs)
        ]
        rows = ([*row, *(later[i].T for later in lower[i + 1 :])] for i, row in enumerate(lower))
        hessian = xp.concatenate([xp.concatenate(row, axis=1) for row in rows])
        return gradient, (hessian + hessian.T) / 2

    def _list_designs(self) -> list[Array]:
        """Return a design for each parameter of the inner function: ones, unless it is linked.
        The columns of fixed coefficients are zero."""
        function, matrices = self.function, self.columns[-len(self.function.links) :]
        designs = [xp.ones((len(matrices[0]), 1))] * len(function.first_indices)
        for link, width, matrix in zip(function.links, function.widths, matrices, strict=True):
            designs[link.position] = xp.asarray(matrix[:, :width])
        if (fixed := self._split_constants()[1]) is None:
            return designs
        pairs = zip(designs, function.first_indices.tolist(), strict=True)
        return [x * xp.isnan(fixed[first : first + x.shape[1]]) for x, first in pairs]


def create_predictor(function: Any, constants: PyTree, columns: tuple) -> NonlinearPredictor:
    """Return the fastest predictor of `function`."""
    has_coefficients = isinstance(function, CoefficientFunction)
    predictor_type = CoefficientPredictor if has_coefficients else NonlinearPredictor
    return predictor_type(function, constants, columns)


def compute_design_gram(matrix: Array, counts: Array, xp: Any) -> Array:
    """Return the cross-products of a design's columns and a last column of ones."""
    columns = xp.where(counts[:, None] > 0, xp.column_stack([matrix, xp.ones(len(matrix))]), 0)
    return (columns * counts[:, None]).T @ columns


def fill_coefficients(coefficients: np.ndarray, eta: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Replace the NaN `coefficients` by those that make the linear predictor nearly constant, with
    the mean `eta`. `gram` is from `compute_design_gram`. Leading axes are broadcast."""
    width, is_missing = coefficients.shape[-1], np.isnan(coefficients)
    with np.errstate(all="ignore"):
        gram = np.nan_to_num(gram / gram[..., -1:, -1:], posinf=0, neginf=0)
    means, known = gram[..., -1, :width], np.nan_to_num(coefficients)
    remainder = eta - (means * known).sum(axis=-1) - gram[..., -1, width:-1].sum(axis=-1)
    mean_squares = np.diagonal(gram, 0, -2, -1)[..., :width]
    if np.all((np.abs(means - 1) + np.abs(mean_squares - 1))[..., 0] < 1e-12):
        direction = np.eye(1, width)[0]  # the intercept
    else:
        scales = is_missing / np.sqrt(np.where(mean_squares > 0, mean_squares, 1))
        scaled = gram[..., :width, :width] * scales[..., None] * scales[..., None, :]
        direction = scales * (np.linalg.pinv(scaled, 1e-10) @ (scales * means)[..., None])[..., 0]
    return np.where(is_missing, direction * remainder[..., None], coefficients)
