"""Choosing, for each factor of each term, between contrasts and an indicator for every level.

A term spans one subspace for each subset of its factors. It is coded to span exactly those that no
earlier term does, which gives formulaic's columns, but in time proportional to their number.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from jaxreg.data.limits import MAX_COLUMNS
from jaxreg.errors import InputError

Product = tuple[tuple[str, bool], ...]  # pairs of a label and whether a level is dropped


def choose_codings(terms: Sequence[Sequence[str]], factors: Collection[str]) -> list[list[Product]]:
    """Return the products that span each term, which is given as the labels of its atoms."""
    spanned: set[frozenset[str]] = set()
    earlier_terms = defaultdict[str, list[frozenset[str]]](list)  # by each of their labels
    codings = []
    for term in terms:
        for label in filter(factors.__contains__, term):
            margin = [other for other in term if other != label]
            if margin and frozenset(margin) not in spanned:
                candidates = min(map(earlier_terms.__getitem__, margin), key=len)
                # R would take the margin to be present in that earlier term, and lose columns.
                if any(earlier_term.issuperset(margin) for earlier_term in candidates):
                    raise InputError(
                        f"The term {':'.join(term)} lacks its margin {':'.join(margin)}, which is "
                        "part of an earlier interaction. R and statsmodels read that as different "
                        f"models. Add the term {':'.join(margin)} to the formula."
                    )
        for label in term:
            earlier_terms[label].append(frozenset(term))
        subspaces = _add_subspaces(tuple(term), factors, spanned)
        order = {label: index for index, label in enumerate(term)}
        subspaces.sort(key=lambda labels: (len(labels), [order[label] for label in labels]))
        products = [tuple((name, name in factors) for name in labels) for labels in subspaces]
        codings.append(_merge_products(products))
    return codings


def _add_subspaces(
    term: tuple[str, ...], factors: Collection[str], spanned: set[frozenset[str]]
) -> list[tuple[str, ...]]:
    """Return `term` without each subset of its factors, unless in `spanned`, and add them to it."""
    subspaces, pending = [], [term]
    while pending:
        labels = pending.pop()
        if (key := frozenset(labels)) in spanned:  # then so are its margins
            continue
        spanned.add(key)
        if len(spanned) > MAX_COLUMNS:
            raise InputError(
                f"With the term {':'.join(term)}, the design would have more than the limit of "
                f"{MAX_COLUMNS:,} columns. Use fewer interactions."
            )
        subspaces.append(labels)
        factor_indices = (k for k, name in enumerate(labels) if name in factors)
        pending += [labels[:k] + labels[k + 1 :] for k in factor_indices]
    return subspaces


def _merge_products(products: list[Product]) -> list[Product]:
    """Replace a product and its product with a factor's contrasts by that with all indicators."""
    merged: dict[Product, int] = {}
    for position, product in enumerate(products):
        while matches := [
            (merged[margin], k, margin)
            for k, (_, is_reduced) in enumerate(product)
            if is_reduced and (margin := product[:k] + product[k + 1 :]) in merged
        ]:
            _, k, margin = min(matches)
            del merged[margin]
            product = (*product[:k], (product[k][0], False), *product[k + 1 :])
        merged[product] = position
    return list(merged)
