"""The fitted function on some rows, as pure functions of one data set."""

from typing import Any, NamedTuple

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.marginal.algebra import contract
from jaxreg.models.random_params.function import LocalPredictor
from jaxreg.models.random_params.problem import RandomParamsProblem
from jaxreg.regression.predictors import NonlinearPredictor

NODE_BATCH_SIZE = 32


class RowModel(NamedTuple):
    """`effects` are always the values b of each row, as (row, effect)."""

    problem: RandomParamsProblem
    params: Array
    predictor: NonlinearPredictor  # of the mean on those rows

    def evaluate(self, effects: Array) -> Array:
        view = self._view
        return view.function.evaluate_rows(view.columns, self._shift(effects))

    def linearize(self, effects: Array) -> tuple[Array, Array, Array]:
        """Return the values, and their derivatives in the coefficients and in the effects."""
        view, targets = self._view, np.array(self.problem.random.targets)
        slopes = view.function.differentiate_rows(view.columns, self._shift(effects))
        gradients = view.compute_gradients(self._coefficients, slopes)
        return self.evaluate(effects), gradients, slopes[:, targets]

    def compute_natural_params(self, effects: Array) -> Array:
        """Return the arguments of the user's function, as (row, parameter)."""
        return xp.stack(self._view.function.to_natural(self._shift(effects).T), axis=1)

    def evaluate_draws(self, modes: Array, roots: Array, scores: Array) -> Array:
        """Return the values as (draw, row), at the effects `modes` + `roots`·`scores`[draw]."""

        def evaluate_draw(score: Array) -> Array:
            return self.evaluate(modes + contract("ief,f->ie", roots, score))

        return xp.map_sequentially(evaluate_draw, xp.asarray(scores), batch_size=NODE_BATCH_SIZE)

    def integrate_means(self, link: Any, nodes: Array, weights: Array) -> tuple[Array, Array]:
        """Return the weighted sum of the means that are not NaN, and the sum of their weights.

        The rule is for the standard normal distribution, in batches along its first axis.
        """
        loadings = self.problem.compute_loadings(self.params)
        shape = len(self.predictor.columns[0]), len(loadings)

        def evaluate_node(node: Array) -> Array:
            return link.inverse(self.evaluate(xp.broadcast_to(loadings @ node, shape)))

        def add_batch(totals: Array, batch: tuple[Array, Array]) -> tuple[Array, None]:
            means = xp.vmap(evaluate_node)(batch[0])
            is_valid = ~xp.isnan(means) & (batch[1][:, None] > 0)
            sums = batch[1] @ xp.where(is_valid, means, 0), batch[1] @ (1.0 * is_valid)
            return totals + xp.stack(sums), None

        batches = xp.asarray(nodes), xp.asarray(weights)
        totals = xp.scan(add_batch, xp.zeros((2, shape[0])), batches)[0]
        return totals[0], totals[1]

    @property
    def _view(self) -> LocalPredictor:
        return LocalPredictor(self.predictor, self.problem.scales)

    @property
    def _coefficients(self) -> Array:
        return self.problem.split_params(self.params)[0]

    def _shift(self, effects: Array) -> Array:
        local = self._view.compute_local_params(self._coefficients)
        return local + self.problem.sum_effects(xp.asarray(effects))
