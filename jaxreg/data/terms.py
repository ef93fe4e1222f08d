"""Splitting a formula into its response, terms and offsets."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from jaxreg.data.expressions import Node, list_variables
from jaxreg.data.limits import MAX_FORMULA_LENGTH
from jaxreg.data.syntax import TOKEN, Atom, parse_atom, prefix_errors, quote_source
from jaxreg.data.term_expansion import TermExpansion, check_term_count
from jaxreg.errors import InputError

Term = tuple[Atom, ...]  # the intercept is the empty term
_PRECHECK_ATOM_COUNT = 1000
_SYMBOL = re.compile(r"[-+*/:^().]|\*\*|%in%|\d+")


class ParsedFormula(NamedTuple):
    response: Atom
    terms: tuple[Term, ...]
    offsets: tuple[Atom, ...]
    variables: tuple[str, ...]
    has_dot: bool
    removed_variables: tuple[str, ...]  # those after a minus


@lru_cache(maxsize=256)
def parse_formula(text: str, available: tuple[str, ...]) -> ParsedFormula:
    """Split a formula into its parts, with `.` standing for the other `available` columns."""
    check_formula_length(text)
    pieces, quoted = list(_split_formula(text)), quote_source(text)
    sources = [source for source, _ in pieces]
    if sources.count("~") != 1 or "~" in (sources[0], sources[-1]):
        raise InputError(f"Write the formula {quoted} as 'response ~ terms', such as 'y ~ x'.")
    tilde_index = sources.index("~")
    if "+" in sources[:tilde_index]:
        raise InputError(f"The formula {quoted} must have one response. For a sum write I(a + b).")
    response = parse_atom(" ".join(sources[:tilde_index]))
    excluded = list_variables(response.tree)
    dot_atoms = [Atom(x, Node("column", value=x)) for x in available if x not in excluded]
    expanded, removed_atoms = _expand_terms(text, pieces[tilde_index + 1 :], dot_atoms)
    terms, offsets = _separate_offsets(expanded)
    if any(atom.tree.operation == "offset" for atom in removed_atoms):
        raise InputError("An offset cannot be subtracted. Write + offset(-x).")
    if not terms and not offsets and "." not in sources:
        raise InputError(f"The formula {quoted} has no terms. For an intercept alone write ~ 1.")
    if (response,) in terms:
        raise InputError(f"{response.label} is on both sides of {quoted}. Remove it on the right.")
    atoms = [response, *(atom for term in terms for atom in term), *offsets]
    variables = list_variables(*(atom.tree for atom in atoms))
    removed_variables = list_variables(*(atom.tree for atom in removed_atoms))
    return ParsedFormula(response, terms, offsets, variables, "." in sources, removed_variables)


def check_formula_length(text: str) -> None:
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(
            f"The formula has {len(text):,} characters, over the limit of {MAX_FORMULA_LENGTH:,}. "
            "Use a dot or a matrix column."
        )


def format_formula(parsed: ParsedFormula, terms: Sequence[Term]) -> str:
    """Return the text of the formula with `terms` in place of its own. Offsets are kept."""
    right = [":".join(map(_format_atom, term)) for term in terms if term]
    right = (right or ["1"]) if () in terms else ["0", *right]
    right += map(_format_atom, parsed.offsets)
    return f"{_format_atom(parsed.response)} ~ {' + '.join(right)}"


def _format_atom(atom: Atom) -> str:
    label = atom.label
    if atom.tree == Node("column", value=label):
        return label if re.fullmatch(r"[^\W\d][\w.]*", label) else f"`{label}`"
    return label if list(_split_formula(label)) == [(label, True)] else f"{{{label}}}"


def _split_formula(text: str) -> Iterator[tuple[str, bool]]:
    """Yield the operators and atoms of a formula as `(source, is_atom)`."""
    tokens = list(TOKEN.finditer(text))
    start, depth = None, 0
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        symbol = token.group()
        if start is None and (token.lastgroup in ("name", "quoted") or symbol == "{"):
            start = token.start()
        if start is None:
            yield symbol, False
            continue
        depth += (symbol in ("(", "[", "{")) - (symbol in (")", "]", "}"))
        if not depth and not (following and following.group() in ("(", "[")):
            source, start = text[start : token.end()], None
            yield source[1:-1] if symbol == "}" else source, True
    if start is not None:
        raise InputError(f"A bracket in the formula's {quote_source(text[start:])} is not closed.")


def _expand_terms(
    text: str, pieces: list[tuple[str, bool]], dot_atoms: list[Atom]
) -> tuple[list[Term], list[Atom]]:
    """Return the terms of the right side, ordered by degree, and the atoms that follow a minus."""
    for (source, is_atom), (following, precedes_atom) in pairwise([*pieces, ("", False)]):
        if not is_atom and not _SYMBOL.fullmatch(source):
            raise InputError(
                f"{source!r} cannot stand between the terms of {quote_source(text)}. Join terms "
                "with + - * : / ^ or %in%, and put arithmetic and conditions inside I()."
            )
        if is_atom and precedes_atom:
            raise InputError(f"The formula has no operator between `{source}` and `{following}`.")
    error_prefix = f"Cannot read the formula {quote_source(text)}. "
    atoms: list[Atom] = []
    indices: dict[Atom | Node, int] = {}
    has_minus = ("-", False) in pieces  # a removal must match any spelling, such as x^2 for x**2

    def get_index(atom: Atom) -> int:
        index = indices.setdefault(atom.tree if has_minus else atom, len(atoms))
        if index == len(atoms):
            atoms.append(atom)
        return index

    sources = dict.fromkeys(source for source, is_atom in pieces if is_atom)
    if len(sources) > _PRECHECK_ATOM_COUNT:  # parsing is slow, so check the limits first
        placeholders = {(source, True): (index,) for index, source in enumerate(sources)}
        placeholders[".", False] = (-1,)
        with prefix_errors(error_prefix):
            check_term_count(len(sources))
            TermExpansion([placeholders.get(piece, piece[0]) for piece in pieces])
    operands: dict[tuple[str, bool], tuple[int, ...]]
    operands = {(source, True): (get_index(parse_atom(source)),) for source in sources}
    if (".", False) in pieces:
        operands[".", False] = tuple(map(get_index, dot_atoms))
    with prefix_errors(error_prefix):
        expansion = TermExpansion([operands.get(piece, piece[0]) for piece in pieces])
    terms = [tuple(atoms[index] for index in term) for term in expansion.terms.values()]
    removed_atoms = [atoms[index] for index in sorted(expansion.removed_atoms)]
    return [()] * expansion.has_intercept + sorted(terms, key=len), removed_atoms


def _separate_offsets(terms: list[Term]) -> tuple[tuple[Term, ...], tuple[Atom, ...]]:
    offsets = [term for term in terms if any(atom.tree.operation == "offset" for atom in term)]
    for term in offsets:
        if len(term) > 1:
            label = ":".join(atom.label for atom in term)
            raise InputError(f"{label} has an offset in an interaction. Add offsets with +.")
    excluded = set(offsets)
    return tuple(term for term in terms if term not in excluded), tuple(term[0] for term in offsets)
