"""Splitting the random terms, such as (1 + x | g), from a formula."""

import re
from typing import NamedTuple

from jaxreg.data.formula import Formula
from jaxreg.data.syntax import TOKEN, quote_source
from jaxreg.data.terms import check_formula_length, parse_formula
from jaxreg.errors import InputError


class RandomTerm(NamedTuple):
    effects: Formula  # its columns vary by group
    groups: tuple[str, ...]  # the columns whose combinations are the groups
    is_correlated: bool  # otherwise each column has an independent effect


def split_random_terms(text: str) -> tuple[Formula, tuple[RandomTerm, ...]]:
    """Return the formula of the fixed effects, and the random terms."""
    if not isinstance(text, str):
        Formula(text)  # raises an InputError that describes the wrong type
    check_formula_length(text)
    tokens, fixed_text, matches = list(TOKEN.finditer(text)), "", []
    bars, source = list[re.Match](), quote_source(text)
    depth = opening_index = offset = 0
    for index, token in enumerate(tokens):
        symbol = token.group()
        if symbol == "(" and not depth:
            opening_index, bars = index, []
        depth += (symbol in "([{") - (symbol in ")]}")
        if symbol == "|" and depth == 1:
            bars.append(token)
        before = tokens[opening_index - 1] if opening_index else None
        if symbol == ")" and not depth and bars and before and before.lastgroup != "name":
            after = tokens[index + 1].group() if index + 1 < len(tokens) else "+"
            if before.group() not in "+~" or after not in "+-":
                raise InputError(f"Join the random terms of {source} to the others with +.")
            effects = text[tokens[opening_index].end() : bars[0].start()]
            matches.append((effects, text[bars[-1].end() : token.start()], len(bars) == 1))
            fixed_text += text[offset : before.start()] + "~ 1" * (before.group() == "~")
            offset = token.end()
    if not matches:
        raise InputError(f"The formula {source} has no random term, such as (1 | group).")
    fixed = Formula(fixed_text + text[offset:])
    response = fixed.text.partition("~")[0]
    return fixed, tuple(term for match in matches for term in _parse_terms(response, *match))


def _parse_terms(response: str, effects: str, groups: str, is_correlated: bool) -> list[RandomTerm]:
    """Return one term for each grouping factor in `groups`: a/b stands for a and a:b."""
    formula, terms = Formula(f"{response} ~ {effects}"), []
    parsed = parse_formula(formula.text, ())
    if parsed.offsets or parsed.has_dot:
        raise InputError(f"The random effects {effects.strip()!r} cannot hold an offset or a dot.")
    for atoms in filter(None, parse_formula(Formula(f"{response} ~ {groups}").text, ()).terms):
        trees = [a.tree.arguments[0] if a.tree.operation == "C" else a.tree for a in atoms]
        if any(tree.operation != "column" for tree in trees):
            raise InputError(f"Groups are columns, joined by : or /, not {groups.strip()!r}.")
        terms.append(RandomTerm(formula, tuple(tree.value for tree in trees), is_correlated))
    if not terms:
        raise InputError(f"Name the column of the groups after the bar, not {groups.strip()!r}.")
    return terms
