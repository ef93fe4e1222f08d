"""Expanding the right side of a formula, with R's precedence and meaning of operators."""

from collections.abc import Iterable, Sequence

from jaxreg.data import limits
from jaxreg.errors import InputError

# Atoms are indices. A term is identified by its set of atoms, and keeps their first order.
Terms = dict[frozenset[int], tuple[int, ...]]
Token = str | tuple[int, ...]  # an operator or number, or the atom indices of an operand

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4}


class TermExpansion:
    """Parse `tokens` into `terms`, `has_intercept` and the `removed_atoms` that follow a minus."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self.has_intercept = True
        self.removed_atoms: set[int] = set()
        self._pending = list(reversed(tokens))
        self._depth = self._product_count = self._intercept_count = 0
        self.terms = self._parse_binary(1, is_removed=False)
        if self._pending:
            raise InputError("Its parentheses do not match.")

    def _peek_token(self) -> Token | None:
        return self._pending[-1] if self._pending else None

    def _parse_binary(self, min_precedence: int, is_removed: bool) -> Terms:
        intercept_count = self._intercept_count
        left = self._parse_unary(is_removed)
        while isinstance(operator := self._peek_token(), str):
            precedence = _PRECEDENCE.get(operator, 0)
            if precedence < min_precedence:
                break
            self._pending.pop()
            right = self._parse_binary(precedence + 1, is_removed != (operator == "-"))
            if operator in (":", "%in%") and self._intercept_count > intercept_count:
                raise InputError(f"A 1 inside {operator!r} is ambiguous. Write out the terms.")
            left = self._apply_operator(operator, left, right)
        return left

    def _parse_unary(self, is_removed: bool) -> Terms:
        minus_count = 0
        while self._peek_token() in ("+", "-"):
            minus_count += self._pending.pop() == "-"
        terms = self._parse_operand(is_removed != bool(minus_count % 2))
        if self._peek_token() in ("^", "**"):
            self._pending.pop()
            exponent = self._pending.pop() if self._pending else ""
            if not (isinstance(exponent, str) and exponent.isdecimal() and exponent.strip("0")):
                raise InputError("The power of terms must be a positive integer.")
            terms = self._raise_to_power(terms, float(exponent))
        if self._peek_token() not in (None, ")", *_PRECEDENCE):
            raise InputError("Check its operators, and put arithmetic inside I().")
        return {} if minus_count else terms

    def _parse_operand(self, is_removed: bool) -> Terms:
        token = self._pending.pop() if self._pending else ""
        if isinstance(token, tuple):
            self._count_products(len(token))
            self.removed_atoms.update(token if is_removed else ())
            return {frozenset([atom]): (atom,) for atom in token}
        if token in ("0", "1"):  # as in R, the last 0 or 1 applies, at any position
            self.has_intercept = (token == "1") != is_removed
            self._intercept_count += self.has_intercept
            return {}
        if token != "(":
            raise InputError("Check its operators, and put arithmetic inside I().")
        self._depth += 1
        if self._depth > limits.MAX_PARENTHESIS_DEPTH:
            raise InputError(f"It nests deeper than the limit of {limits.MAX_PARENTHESIS_DEPTH}.")
        terms = self._parse_binary(1, is_removed)
        if not self._pending or self._pending.pop() != ")":
            raise InputError("Its parentheses do not match.")
        self._depth -= 1
        return terms

    def _apply_operator(self, operator: str, left: Terms, right: Terms) -> Terms:
        """It may modify `left`, so that a long sum takes linear time."""
        if operator == "-":
            for key in right:
                left.pop(key, None)
            return left
        if operator == "+":
            return _extend_terms(left, right)
        if not (left and right):
            raise InputError(f"{operator!r} needs a term on each side. Put arithmetic inside I().")
        if operator == ":":
            return self._cross_terms(left, right)
        if operator == "%in%":
            return self._cross_terms(_merge_terms(right), left)
        products = self._cross_terms(_merge_terms(left) if operator == "/" else left, right)
        return _extend_terms(left if operator == "/" else _extend_terms(left, right), products)

    def _raise_to_power(self, base: Terms, exponent: float) -> Terms:
        terms = newest = self._cross_terms(base, base) if exponent > 1 else base
        while exponent > 2 and newest:  # older terms have been multiplied already
            products = self._cross_terms(newest, base)
            newest = {key: atoms for key, atoms in products.items() if key not in terms}
            terms, exponent = _extend_terms(terms, newest), exponent - 1
        return terms

    def _cross_terms(self, left: Terms, right: Terms) -> Terms:
        products: Terms = {}
        for left_key, left_atoms in left.items():
            for right_key, right_atoms in right.items():
                if (key := left_key | right_key) not in products:
                    products[key] = _join_atoms((left_atoms, right_atoms))
            check_term_count(len(products))
            self._count_products(len(right))
        return products

    def _count_products(self, count: int) -> None:
        self._product_count += count
        if self._product_count > limits.MAX_TERM_PRODUCTS:
            raise InputError(f"It exceeds the limit of {limits.MAX_TERM_PRODUCTS:,} products.")


def check_term_count(term_count: int) -> None:
    if term_count > limits.MAX_COLUMNS:
        raise InputError(f"It has more than the limit of {limits.MAX_COLUMNS:,} terms. Use fewer.")


def _extend_terms(terms: Terms, others: Terms) -> Terms:
    for key, atoms in others.items():
        terms.setdefault(key, atoms)
    check_term_count(len(terms))
    return terms


def _merge_terms(terms: Terms) -> Terms:
    """Return the one term that has all atoms of `terms`."""
    atoms = _join_atoms(terms.values())
    return {frozenset(atoms): atoms}


def _join_atoms(parts: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    atoms = tuple({atom: None for part in parts for atom in part})
    if len(atoms) > limits.MAX_INTERACTION_ORDER:
        raise InputError(f"A term exceeds the limit of {limits.MAX_INTERACTION_ORDER} atoms.")
    return atoms
