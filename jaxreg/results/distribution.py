"""The family and link of a fit, with defaults for a likelihood model that has neither."""

import math

from jaxreg.binding.builder import ProblemBuilder
from jaxreg.binding.solution import Solution
from jaxreg.families.family import Family
from jaxreg.families.links import LINKS, Link


def get_family(builder: ProblemBuilder) -> Family:
    """Return the family, in code that a capability or a trait restricts to regression models."""
    assert builder.family is not None
    return builder.family


def get_link(builder: ProblemBuilder) -> Link:
    return builder.link or LINKS["identity"]


def get_support(builder: ProblemBuilder) -> tuple[float, float]:
    return builder.family.support if builder.family else (-math.inf, math.inf)


def get_known_dispersion(builder: ProblemBuilder) -> float | None:
    """Return the dispersion, or None if the fit estimates it."""
    return builder.family.dispersion if builder.family else 1.0


def has_robust_loss(builder: ProblemBuilder) -> bool:
    return builder.family is not None and builder.family.is_robust


def get_categories(solution: Solution) -> tuple | None:
    """Return the levels of a formula's categorical response, unless a family codes it as 0/1."""
    spec = solution.spec
    return spec.mean.response_levels if solution.design and not spec.builder.family else None
