"""Choosing a resampling scheme, and checking that the model allows it."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from jaxreg.core.traits import ModelTraits
from jaxreg.errors import InputError, check_choice
from jaxreg.families.family import Family
from jaxreg.resampling.schemes import MULTIPLIERS

CASE_SCHEMES = ("pairs", "cluster", "block", "bayesian")  # these reweight rows
RESPONSE_SCHEMES = ("residual", "wild", "parametric")  # these draw new responses
_ROW_SCHEMES = ("pairs", "block", "residual")  # these ignore clusters


@dataclass(frozen=True)
class Scheme:
    """`name` is a bootstrap scheme, "jackknife", "shuffled_residuals" or "shuffled_columns"."""

    name: str
    multipliers: str = "rademacher"
    block_length: int | None = None
    enumerated: bool = False  # the replicates are all sign patterns of a wild bootstrap
    tested: tuple[int, ...] = ()  # the indices of the columns to shuffle

    def get_block_length(self, row_count: int) -> int:
        """The default has the optimal order for a variance (Hall, Horowitz and Jing 1995)."""
        return self.block_length or max(math.ceil(row_count ** (1 / 3) - 1e-9), 2)

    def create_error(self, reason: str) -> InputError:
        advice = " Use scheme='pairs' or 'cluster'." * (self.name in RESPONSE_SCHEMES)
        return InputError(f"Resampling by {self.name!r} is impossible here: {reason}.{advice}")

    def __str__(self) -> str:
        if self.name == "wild":
            return f"wild ({self.multipliers.capitalize()})"
        return self.name + f" (length {self.block_length})" * bool(self.block_length)


def has_additive_errors(family: Family | None) -> bool:
    return family is not None and family.support == (-math.inf, math.inf)


def choose_scheme(
    name: str | None,
    traits: ModelTraits,
    family: Family | None,
    cov: str,
    clustered: bool,
    *,
    under_null: bool = False,
    stratified: bool = False,
    multipliers: str | None = None,
    block_length: Any = None,
) -> Scheme:
    """Validate the user's options and return their scheme.

    The default preserves dependence between rows, and assumes no more of the model than `cov` does.
    """
    is_dependent, is_additive = traits.has_dependent_rows, has_additive_errors(family)
    can_simulate = traits.can_simulate and (family is None or family.has_sampler)
    subject = f"the {family.name} family" if family else "this model"
    if name is None:
        name, under_null = "cluster" if clustered else "pairs", under_null and not stratified
        trusts_null_model = under_null and cov == "model"
        if cov.startswith("HAC"):
            name = "block"
        elif is_dependent and can_simulate and (not clustered or trusts_null_model):
            name = "parametric"
        elif under_null and is_additive and not traits.has_variance_function:
            name = "wild"
        elif trusts_null_model and not clustered and can_simulate:
            name = "parametric"
    check_choice("scheme", name, (*CASE_SCHEMES, *RESPONSE_SCHEMES))
    if is_dependent and name != "parametric" and (name in _ROW_SCHEMES or not clustered):
        allowed = " or ".join(["'cluster'"] * clustered + ["'parametric'"] * can_simulate)
        raise InputError(f"scheme={name!r} would break up dependent rows. Use {allowed}.")
    if name == "cluster" and not clustered:
        raise InputError("scheme='cluster' needs a model with cluster=, the name of a column.")
    if name in ("residual", "wild") and traits.has_variance_function:
        raise Scheme(name).create_error("with variance=, a residual's size depends on its mean")
    if name in ("residual", "wild") and not is_additive:
        raise InputError(
            f"scheme={name!r} adds residuals to the fit, which gives responses that {subject} "
            "does not allow. Use 'parametric', 'pairs' or 'cluster'."
        )
    if name == "parametric" and not can_simulate:
        subject = subject if traits.can_simulate else "this model"
        raise Scheme(name).create_error(f"{subject} has no distribution to draw from")
    for option, is_set, schemes in (
        ("strata", stratified, ("pairs", "cluster", "residual")),
        ("multipliers", multipliers is not None, ("wild",)),
        ("block_length", block_length is not None, ("block",)),
    ):
        if is_set and name not in schemes:
            allowed = " or ".join(map(repr, schemes))
            raise InputError(f"{option} is for scheme={allowed}, not {name!r}.")
    multipliers = "rademacher" if multipliers is None else multipliers
    multipliers = multipliers.lower() if isinstance(multipliers, str) else multipliers
    check_choice("multipliers", multipliers, tuple(MULTIPLIERS))
    is_integer = isinstance(block_length, numbers.Integral)
    if block_length is not None and not (is_integer and block_length >= 2):
        raise InputError(f"block_length must be a whole number from 2 up, not {block_length!r}.")
    return Scheme(name, multipliers, block_length and int(block_length))
