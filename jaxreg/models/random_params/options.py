"""Validation of `random`, `random_cov` and `quadrature_nodes`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jaxreg.binding.option_values import check_names
from jaxreg.binding.parameter_trees import is_under
from jaxreg.binding.signature import Signature
from jaxreg.errors import InputError, check_choice, format_values
from jaxreg.families.family import Family
from jaxreg.models.mixed.builder import Factor
from jaxreg.models.mixed.marginal_builder import check_node_count

_INCOMPATIBILITIES = {
    "loss": "a robust loss has no likelihood. Use MLE with a heavy-tailed log-density",
    "separate": "the effects' variance couples the groups. Use formulas= with a factor",
    "x_sd": "errors in x have no marginal likelihood here",
    "correlation": "the errors are independent given the effects",
    "cluster": "the clusters are the outermost groups. Give only cov='CR1'",
    "lags": "the rows of a group depend on each other. Use cov='CR1'",
    "solver": "the marginal likelihood is maximized by Newton's method",
}

type Groups = tuple[str, ...]  # the columns whose combinations are the groups of a factor


@dataclass(frozen=True)
class RandomOptions:
    terms: tuple[tuple[str, Groups], ...]  # each a parameter or a subtree, and a factor
    is_diagonal: bool
    node_count: int | None

    @classmethod
    def read(cls, random: Any, random_cov: Any, node_count: Any, **unsupported: Any) -> Self | None:
        """Return None without `random`. With it, each of the `unsupported` options must be None."""
        if random is None:
            if random_cov is not None or node_count is not None:
                option = "quadrature_nodes" if random_cov is None else "random_cov"
                raise InputError(f"{option}= needs random=, such as {{'ka': 'subject'}}.")
            return None
        for option, value in unsupported.items():
            if value is not None:
                reason = _INCOMPATIBILITIES[option]
                raise InputError(f"random= is unsupported with {option}=: {reason}.")
        if random_cov is not None:
            check_choice("random_cov", random_cov, ("full", "diagonal"))
        if not (isinstance(random, Mapping) and random):
            raise _create_type_error(random)
        terms = []
        for name, value in random.items():
            texts = value if isinstance(value, list | tuple) and value else [value]
            if not all(isinstance(text, str) and text for text in (name, *texts)):
                raise _create_type_error(random)
            terms += [(name, groups) for text in texts for groups in _parse_factors(text)]
        return cls(
            tuple(dict.fromkeys(terms)), random_cov == "diagonal", check_node_count(node_count)
        )

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(column for _, groups in self.terms for column in groups))

    def read_cov(self, cov: Any) -> str:
        """Return the covariance's name. The clusters are the outermost groups."""
        check_choice(
            "With random=, cov", cov := "model" if cov is None else cov, ("model", "CR0", "CR1")
        )
        return str(cov)

    def check_family(self, family: Family, has_formula: bool) -> None:
        if has_formula:
            raise InputError("random= is for a mean function. With a formula, use jr.Mixed.")
        if not family.has_likelihood:
            raise InputError(f"random= needs a likelihood, which the {family.name} family lacks.")

    def check_signature(self, signature: Signature, responses: Sequence[str]) -> None:
        """Raise an error for what is wrong on any data."""
        for column in {*signature.columns, *responses}.intersection(self.columns):
            raise InputError(
                f"Column {column!r} cannot both form the groups of random= and enter the "
                f"{signature.noun}. Copy it under another name."
            )
        for option, names in (("tied", signature.tied_names), ("fixed", signature.fixed)):
            for name in dict(self.terms).keys() & names:
                raise InputError(f"{name!r} is in both random and {option}. Leave one out.")
        known = signature.argument_names
        for name, _ in self.terms if known else ():  # else a fit's `start` names them
            if not any(is_under(name, argument) for argument in known):
                check_names("random", [name], known, signature.noun)

    def create_factors(self, names: Sequence[str]) -> list[Factor]:
        """Return a factor for each set of groups, given the `names` of the function's parameters.

        A factor's effects are in the order of `names`.
        """
        selected: dict[Groups, set[str]] = {}
        for path, groups in self.terms:
            if not (matches := [name for name in names if is_under(name, path)]):
                raise InputError(
                    f"random names {path!r}, which is not an estimated parameter. The parameters "
                    f"are {format_values(names)}."
                )
            selected.setdefault(groups, set()).update(matches)
        factors = []
        for groups, matches_by_factor in selected.items():
            block = tuple(name for name in names if name in matches_by_factor)
            blocks = tuple((name,) for name in block) if self.is_diagonal else (block,)
            factors.append(Factor(groups, blocks=blocks))
        return factors

    def serialize(self) -> dict[str, Any]:
        options = {
            "random_cov": self.is_diagonal and "diagonal",
            "quadrature_nodes": self.node_count,
        }
        return {"random": sorted(self.terms)} | {k: v for k, v in options.items() if v}


def _parse_factors(text: str) -> list[Groups]:
    """As in a formula, a/b stands for a and for b within a, and backticks quote a column."""
    if len(text) > 2 and text[0] == text[-1] == "`":
        return [(text[1:-1],)]
    columns = [column.strip() for column in text.split("/")] if "/" in text else [text]
    return [tuple(columns[: count + 1]) for count in range(len(columns))]


def _create_type_error(random: Any) -> InputError:
    return InputError(
        "random must map each parameter to a column of groups or a list of them, as in "
        f"{{'ka': 'subject'}} or {{'ka': 'site/subject'}}, not {random!r}."
    )
