"""Types from libraries that are slow to import. The aliases are evaluated lazily."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

type Axes = Any  # matplotlib's `Axes`, or an array of them; the package may not be installed
type DataFrame = pd.DataFrame
type Index = pd.Index
type Series = pd.Series
