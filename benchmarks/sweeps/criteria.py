"""What the sweeps of `Mixed` and `GAM` share: awkward predictors, and the report on criteria."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

TOLERANCE = 1e-4  # on the scale of minus twice a log-likelihood


class Comparison(NamedTuple):
    """The criterion that each program minimized, or None where it failed."""

    options: dict[str, Any]
    status: str
    criterion: float | None
    reference: float | None


def draw_predictor(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return symmetric, skewed, heavy-tailed, clustered or far from centred values."""
    normal = rng.normal(size=size)
    return [
        normal,
        rng.uniform(0, 10, size),
        np.exp(normal * rng.choice([1, 2])),
        rng.standard_t(2, size),
        normal + 30 * rng.integers(2, size=size),
        2000 + 5 * normal,
    ][rng.integers(6)]


def report_comparisons(comparisons: Iterable[Comparison], package: str) -> int:
    """Print each miss and the totals. Return the exit status, which is 1 after a miss."""
    totals = Counter(dict.fromkeys(("better", "equal", "worse", "failed"), 0))
    statuses: Counter[str] = Counter()
    for index, (options, status, criterion, reference) in enumerate(comparisons):
        if criterion is None:
            result = "failed"
        elif reference is None:
            result = f"not fitted by {package}"
        elif abs(criterion - reference) <= TOLERANCE:
            result = "equal"
        else:
            result = "better" if criterion < reference else "worse"
        totals[result] += 1
        statuses[status] += 1
        if result in ("worse", "failed"):
            print(f"Design {index}, {status}: {criterion} against {reference}; {options}")
    for title, counts in ((f"Against {package}", totals), ("Statuses", statuses)):
        print(f"{title}: {', '.join(f'{count} {name}' for name, count in counts.items())}")
    return int(totals["worse"] + totals["failed"] > 0)
