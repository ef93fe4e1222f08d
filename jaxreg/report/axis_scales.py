"""The scale of a predictor's axis, and grids that are evenly spaced on it."""

from typing import NamedTuple, Self

import numpy as np

from jaxreg.arrays.types import Array
from jaxreg.report.types import Axes


class AxisScale(NamedTuple):
    name: str  # as in matplotlib
    smallest: float = 0.0  # the smallest positive value, on a "symlog" axis

    @classmethod
    def choose(cls, values: Array) -> Self:
        """A dilution series gets a log axis, which has a linear part if there is a zero dose."""
        distinct = np.unique(values)
        has_zero_dose = int(len(distinct) > 4 and distinct[0] == 0)
        low, median, high = np.quantile(distinct[has_zero_dose:], [0, 0.5, 1])
        if not (low > 0 and high > 100 * low and median < high / 10):
            return cls("linear")
        return cls("symlog", low) if has_zero_dose else cls("log")

    def apply(self, ax: Axes) -> None:
        if self.name == "symlog":
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(self.smallest)), linscale=0.5)
        elif self.name == "log":
            ax.set_xscale("log")

    def create_grid(self, low: float, high: float, count: int) -> np.ndarray:
        if self.name == "linear" or high <= 0:
            return np.linspace(low, high, count)
        if low > 0:
            return np.geomspace(low, high, count)
        return np.append(0, np.geomspace(self.smallest / 100, high, count - 1))
