"""Detecting numbers and dates that were passed as text, so that they do not become a factor."""

import re

from jaxreg.errors import InputError

_NUMBER = r"[<>~$€£\s]*[-+−]?[$€£]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?[%$€£\s]*"
_WITH_UNIT = _NUMBER + r"[^\d\s]{1,6}\s*"
_MAX_UNIT_LABELS = 12  # up to this count, "5 mg" and "10 mg" are taken as the levels of a factor
_MISSING_MARKERS = frozenset("- -- . ? na n/a #n/a nan nat nd null none missing".split())

_SEP = r"[-/.,'’_\s]"
_WORD = r"[^\W\d_]{3,}"  # the name of a month or a weekday, in any language
_MONTH_NAME = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_YEAR, _MONTH, _DAY = r"(1[6-9]|2[01])\d\d", r"(0?[1-9]|1[0-2])", r"[0-3]?\d(st|nd|rd|th|er)?"
_ANY_YEAR = rf"({_YEAR}|\d\d)"
_DATE_FORMS = (
    rf"(\d{{4}}[-/]|{_YEAR}{_SEP}+)\d\d?{_SEP}+\d\d?\.?",  # 2020-01-31
    rf"\d\d?[-/.]\d\d?[-/.]\d{{2,4}}|\d\d?{_SEP}+\d\d?{_SEP}+{_YEAR}",  # 31/01/20
    rf"{_YEAR}[01]\d[0-3]\d(t\d{{4,6}})?",  # 20200131T1200
    rf"{_DAY}{_SEP}*(of )?{_MONTH_NAME}({_SEP}*{_ANY_YEAR})?",  # 31-Jan-20, 31JAN2020, 31 Jan
    rf"{_MONTH_NAME}{_SEP}+{_DAY}({_SEP}+{_ANY_YEAR})?",  # Jan 31, 2020; SEPT2 is a gene
    rf"{_MONTH_NAME}({_SEP}*{_YEAR}|{_SEP}+\d\d)",  # January 2020, Jan-99
    rf"{_ANY_YEAR}{_SEP}*{_MONTH_NAME}({_SEP}*{_DAY})?",  # 2020-Jan-31
    rf"{_DAY}{_SEP}+(de )?{_WORD}{_SEP}+(de )?{_YEAR}",  # 31. März 2020
    rf"{_YEAR}([-/]|-?m){_MONTH}|{_MONTH}[-/]{_YEAR}",  # 2020-01, 2020M1, 01/2020
    rf"{_YEAR}{_SEP}?q[1-4]|(q[1-4]|[1-4]q){_SEP}?{_YEAR}|{_YEAR}-?w\d\d(-\d)?",  # 2020Q1, 2020-W05
    rf"{_YEAR}[年년]\s?\d\d?[月월](\s?\d\d?[日일])?",
)
_CLOCK = r"\d\d?:\d\d"
# Up to 40 characters cover the seconds, AM or PM, a time zone, and the year of C's asctime.
_TIME = rf"((t|[,:_\s]+(at )?)({_CLOCK}|\d\d?[.h]\d\d|\d\d? ?[ap]m).{{0,40}}|z| utc)"
_DATE = rf"(?i)({_WORD}[.,]+ |(mon|tue|wed|thu|fri|sat|sun)\w* )?({'|'.join(_DATE_FORMS)}){_TIME}?"
_TIME_OF_DAY = rf"(?i){_CLOCK}(:\d\d(\.\d+)?)?( ?[ap]m)?"


def create_not_numeric_error(name: str, kind: str, levels: tuple) -> InputError:
    """Return the error for labels where numbers are required, with a non-numeric example."""
    non_numeric = (level for level in levels if not re.fullmatch(r"-?\d+\.?\d*", str(level)))
    example = next(non_numeric, levels[0] if levels else None)
    return InputError(
        f"Column {name!r} must be numeric, but it is {kind}, with values such as {example!r}. "
        "Convert it to numbers, with NaN for missing values."
    )


def check_text_levels(name: str, levels: tuple) -> None:
    """Reject text if half its levels, ignoring markers like "n/a", are numbers or dates."""
    values = [" ".join(str(level).split()) for level in levels]
    values = [value for value in values if value.lower() not in _MISSING_MARKERS]
    has_many_labels = len(values) > _MAX_UNIT_LABELS

    def find_majority(pattern: str) -> str | None:
        """Return the first value that matches, if at least half do."""
        matches = list(filter(re.compile(pattern).fullmatch, values))
        return matches[0] if matches and 2 * len(matches) >= len(values) else None

    if not any(character.isdigit() for value in values for character in value):
        return  # avoids compiling the patterns
    advice = f"If they are labels, write factor({name}) in a formula, or make them categorical."
    if find_majority(_NUMBER) or (has_many_labels and find_majority(_WITH_UNIT)):
        raise InputError(f"{create_not_numeric_error(name, 'text', levels)} {advice}")
    if example := find_majority(_DATE) or (has_many_labels and find_majority(_TIME_OF_DAY)):
        raise InputError(
            f"Column {name!r} holds dates as text, such as {example!r}. Convert it, for example "
            f"with pandas.to_datetime. {advice}"
        )
