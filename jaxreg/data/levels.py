"""Assigning integer codes to the distinct labels of a factor or grouping column."""

import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.data.label_text import check_spellings, fold_labels, is_blank, normalize_label
from jaxreg.errors import InputError


def factorize_labels(name: str, array: Any, keep_form: bool = False) -> tuple[np.ndarray, Any]:
    """Return each row's code (-1 where missing or blank), and the labels that occur as an Index.

    They are sorted, or in a categorical's declared order. Text is converted to the form NFC; with
    `keep_form`, only if the column has one label in several forms.
    """
    try:
        codes, distinct = pd.factorize(array, sort=True)
    except TypeError as error:
        raise InputError(f"Column {name!r} cannot label groups ({error}). Use text.") from None
    labels = pd.Index(distinct, tupleize_cols=False).infer_objects()
    is_categorical = isinstance(labels, pd.CategoricalIndex)
    label_values = labels.categories[labels.codes] if is_categorical else labels
    if label_values.dtype != object and not pd.api.types.is_string_dtype(label_values.dtype):
        return codes, labels
    originals = label_values.tolist()
    texts = list(map(str, originals))
    keys = set(fold_labels(texts))
    is_normalized = keep_form or unicodedata.is_normalized("NFC", "\n".join(texts))
    if len(keys) == len(originals) and "" not in keys and is_normalized:
        return codes, labels
    if not is_categorical:  # as in a factor, 1 beside "1" is that text
        known_texts = {label for label in originals if isinstance(label, str)}
        originals = [str(label) if str(label) in known_texts else label for label in originals]
    normalized = map(normalize_label, originals)
    cleaned = np.fromiter((None if is_blank(label) else label for label in normalized), object)
    new_codes, distinct = pd.factorize(cleaned, sort=not is_categorical)
    labels = pd.Index(distinct, tupleize_cols=False).infer_objects()
    if is_categorical:
        labels = pd.CategoricalIndex(labels, labels, array.ordered)
    else:
        check_spellings(name, distinct)
    return np.append(new_codes, -1)[codes], labels
