"""Comparing text labels: Unicode normal forms, blanks, and differences in case or spaces."""

import unicodedata
from collections.abc import Iterable
from typing import Any

from jaxreg.errors import InputError

# Control characters, the soft hyphen, zero-width characters, direction marks and the BOM.
_INVISIBLE = dict.fromkeys(
    [*range(0x20), 0xAD, *range(0x200B, 0x2010), *range(0x202A, 0x202F), 0x2060, 0xFEFF]
)


def normalize_label(label: Any) -> Any:
    """Return text in Unicode's form NFC, and any other label unchanged."""
    return unicodedata.normalize("NFC", label) if isinstance(label, str) else label


def fold_label(label: str) -> str:
    """Return `label` without case, spaces or compatibility characters; empty if it is blank."""
    if not (label.isascii() and label.isprintable()):
        decomposed = unicodedata.normalize("NFKD", label.translate(_INVISIBLE))
        label = unicodedata.normalize("NFKD", decomposed.casefold())
    return "".join(label.lower().split())


def fold_labels(labels: list[str]) -> list[str]:
    """Return `fold_label` of each label, in one string operation if all are printable ASCII."""
    if labels and (joined := "".join(labels)).isascii() and joined.isprintable():
        return "\n".join(labels).lower().replace(" ", "").split("\n")
    return list(map(fold_label, labels))


def is_blank(label: Any) -> bool:
    return isinstance(label, str) and not fold_label(label)


def check_spellings(name: str, labels: Iterable[Any], known_labels: Iterable[Any] = ()) -> None:
    """Reject one of `labels` that differs only in case or spaces from another or a known one."""
    known = dict.fromkeys(label for label in known_labels if isinstance(label, str))
    spellings = {fold_label(label): label for label in known}
    for label in labels:
        if isinstance(label, str) and label not in known:
            other = spellings.setdefault(fold_label(label), label)
            if other != label:
                raise InputError(
                    f"Column {name!r} has the labels {other!r} and {label!r}, which differ only in "
                    "case, white space or a character's variant. Use one spelling or, if they are "
                    "distinct, make the column categorical."
                )
