"""The public model class of mixed models."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from jaxreg.binding.builder import Weighting
from jaxreg.binding.distributions import choose_family, choose_link
from jaxreg.binding.means import FormulaMean, ResolvedMean, StartShapes
from jaxreg.binding.spec import ModelSpec
from jaxreg.data.table import Table, check_exact_labels
from jaxreg.errors import InputError, check_choice
from jaxreg.families.family import Family
from jaxreg.families.links import Link
from jaxreg.inference.covariance import CLUSTERED_COV_TYPES, check_leverage
from jaxreg.modeling.model import Model
from jaxreg.models.mixed.builder import MixedProblemBuilder, create_factors
from jaxreg.models.mixed.fit import MixedFit
from jaxreg.models.mixed.formula import RandomTerm, split_random_terms
from jaxreg.models.mixed.generalized_fit import GeneralizedMixedFit
from jaxreg.models.mixed.marginal_builder import GeneralizedMixedBuilder, check_node_count
from jaxreg.profiled.strategy import create_profiled_options
from jaxreg.results.fit import Fit


@dataclass(frozen=True)
class MixedMean(FormulaMean):
    """Its `formula` is that of the fixed effects."""

    terms: tuple[RandomTerm, ...]
    full_text: str

    @property
    def text(self) -> str:
        return self.full_text

    def list_variables(self, available: Sequence[str], start: Collection[str]) -> tuple[str, ...]:
        random = (name for t in self.terms for name in (*t.effects.list_columns(()), *t.groups))
        return (*self.formula.list_columns(self._exclude_groups(available)), *random)

    def bind(
        self, table: Table, available: Sequence[str], start: StartShapes, binary: bool
    ) -> ResolvedMean:
        return super().bind(table, self._exclude_groups(available), start, binary)

    def _exclude_groups(self, names: Sequence[str]) -> list[str]:
        """A dot in the formula does not stand for the grouping columns."""
        return [name for name in names if all(name not in term.groups for term in self.terms)]


class Mixed(Model):
    """A linear or generalized linear model with normal random effects.

    Its `fit` returns a `MixedFit` if it is linear, and otherwise a `GeneralizedMixedFit`.

    Parameters
    ----------
    formula : str
        With random terms as in lme4: ``(1 | g)``; ``(1 + x | g)``, or ``(1 + x || g)`` without the
        correlation; ``(1 | school/class)`` if nested, ``(1 | a) + (1 | b)`` if crossed.
    family, link, theta
        As for `GLM`, but the family needs a likelihood.
    quadrature_nodes : int, optional
        The nodes for each effect of adaptive Gauss–Hermite quadrature; 1 gives the Laplace
        approximation. For one factor with up to three effects, the default adds nodes until the
        estimates stop changing. Otherwise it is 1. A linear model's likelihood is always exact.
    reml : bool, optional
        Use restricted maximum likelihood, which is the default for a linear model.
    weights, frequencies : str, optional
        Columns of weights as for `GLM`, and of repeat counts within a group.
    cov : str, optional
        ``"model"``, the default, with Satterthwaite's degrees of freedom; or ``"CR0"`` or
        ``"CR1"``, clustered by the outermost groups. A linear model also takes ``"CR2"`` and
        ``"CR3"``.

    Examples
    --------
    >>> Mixed("Reaction ~ Days + (Days | Subject)").fit(sleepstudy).summary()
    >>> Mixed("cured ~ arm + (1 | clinic)", "binomial").fit(trial).ratios()
    """

    needs_all_datasets = True
    mean: MixedMean
    reml: bool
    quadrature_nodes: int | None

    def __init__(
        self,
        formula: str,
        family: str | Family = "gaussian",
        link: str | Link | None = None,
        quadrature_nodes: int | None = None,
        *,
        reml: bool | None = None,
        theta: float | None = None,
        weights: str | None = None,
        frequencies: str | None = None,
        cov: str | None = None,
    ) -> None:
        if isinstance(second := cast(Any, family), int | np.bool_) and reml is None:
            family, reml = "gaussian", cast(bool, second)  # its position in release 0.2.0
        if reml not in (True, False, None):
            raise InputError(f"reml must be True or False, not {reml!r}.")
        check_choice("cov", cov := "model" if cov is None else cov, ("model", *CLUSTERED_COV_TYPES))
        family = choose_family(family, theta)
        link = choose_link(family.link if link is None else link)
        if family.is_least_squares(link):
            reml = reml is None or bool(reml)
            title = f"Linear mixed model by {'REML' if reml else 'maximum likelihood'}"
        else:
            _check_generalized_options(family, reml, cov)
            title = "Generalized linear mixed model"
        object.__setattr__(self, "reml", bool(reml))
        object.__setattr__(self, "quadrature_nodes", check_node_count(quadrature_nodes))
        mean = MixedMean(*split_random_terms(formula), formula)
        weighting = Weighting(weights, frequencies)
        super().__init__(title, mean, family, link, weighting, cov, "newton")

    @property
    def fit_type(self) -> type[Fit]:  # type: ignore[override]
        return MixedFit if self._is_linear else GeneralizedMixedFit

    @property
    def layout_columns(self) -> tuple[str, ...]:
        return tuple(name for term in self.mean.terms for name in term.groups)

    @property
    def no_estimate_reason(self) -> str | None:
        if self._is_linear:
            return None
        return (
            "estimate() is unsupported for a generalized mixed model, whose fit chooses its "
            "quadrature rule on the host. Use fit() or fit_many()."
        )

    def serialize(self) -> dict[str, Any]:
        if self._is_linear:
            name = f"Linear mixed model by {'REML' if self.reml else 'maximum likelihood'}"
            return super().serialize() | {"name": name, "options": {"reml": self.reml}}
        options = {"quadrature_nodes": self.quadrature_nodes} if self.quadrature_nodes else {}
        return super().serialize() | {"name": "Generalized linear mixed model", "options": options}

    def customize_spec(
        self, spec: ModelSpec, table: Table, dataset_indices: np.ndarray | None
    ) -> ModelSpec:
        check_exact_labels(table, self.layout_columns)
        factors, index = create_factors(self.mean.terms, table, dataset_indices)
        if self.cov != "model" and index is None:
            raise InputError(f"cov={self.cov!r} needs independent groups, but these are crossed.")
        fields: dict[str, Any] = {
            **vars(spec.builder),
            "factors": factors,
            "outermost_index": index,
        }
        if not self._is_linear:
            arguments = spec, table, dataset_indices, self.quadrature_nodes
            return GeneralizedMixedBuilder(**fields).create_spec(*arguments)
        builder = MixedProblemBuilder(**fields, reml=self.reml)
        options = create_profiled_options(spec.fit_options, builder.auxiliary_count)
        return ModelSpec(spec.mean, builder, options)

    @property
    def _is_linear(self) -> bool:
        return bool(self.family and self.link and self.family.is_least_squares(self.link))


def _check_generalized_options(family: Family, reml: bool | None, cov: str) -> None:
    if not family.has_likelihood:
        raise InputError(
            f"Random effects need a likelihood, which the {family.name} family lacks. For "
            "overdispersion use 'negative_binomial', an effect for each row, or jr.GEE."
        )
    if reml:
        raise InputError("reml=True requires the gaussian family with the identity link.")
    check_leverage(cov, GeneralizedMixedBuilder.traits)
