"""The result of fitting generalized estimating equations to many data sets."""

from typing import cast

import numpy as np

from jaxreg.arrays import xp
from jaxreg.arrays.types import Array
from jaxreg.binding.batch_solution import FittedDataset
from jaxreg.models.gee.builder import GEEProblemBuilder
from jaxreg.models.gee.correlations import Unstructured
from jaxreg.models.gee.problem import GEEProblem
from jaxreg.report.types import DataFrame, Series
from jaxreg.results.fits import Fits


class GEEFits(Fits):
    """The `Fits` of a `GEE`."""

    @property
    def alpha(self) -> Series | DataFrame:
        """The working correlations; for ``"unstructured"``, a column for each pair of times."""
        entries = self.auxiliary.iloc[:, 1:]
        if isinstance(cast(GEEProblemBuilder, self._batch.spec.builder).correlation, Unstructured):
            return entries
        return self._label_scalars(np.sum(entries.to_numpy(), axis=1), "alpha")

    @property
    def time_step(self) -> float:
        """The time lag at which the ``"ar1"`` correlations equal `alpha`."""
        return cast(GEEProblemBuilder, self._batch.spec.builder).time_step

    @property
    def n_groups(self) -> Series:
        """The number of independent groups."""
        counts = self._solution.collect(lambda chunk: chunk.run_stage(_count_groups))
        return self._label_scalars(counts, "n_groups")


def _count_groups(dataset: FittedDataset, *_: None) -> Array:
    problem = cast(GEEProblem, dataset.problem)
    return xp.where(problem.dataset.counts > 0, problem.codes, 0).max() + 1
