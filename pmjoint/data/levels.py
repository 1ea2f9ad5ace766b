"""The levels of a factor, in which letter case may count: CC, Cc and cc are three genotypes."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from pmjoint.data.labels import label_key, label_of, quoted


def level_key(value: object) -> str:
    """What tells levels apart: their text as written, with True as 1 and False as 0."""
    text = label_of(value)
    return label_key(text) if text.casefold() in ("true", "false") else text


def case_twins(labels: Iterable[object]) -> list[str]:
    """Those labels that differ from another only in letter case."""
    distinct = sorted(set(map(level_key, labels)), key=lambda key: (label_key(key), key))
    counts = Counter(map(label_key, distinct))
    return [key for key in distinct if counts[label_key(key)] > 1]


def twins_problems(column: str, labels: Iterable[object]) -> list[str]:
    """A message if some of a column's labels could be one level or several."""
    if not (twins := case_twins(labels)):
        return []
    return [
        f"Column {column!r} has levels that differ only in letter case ({quoted(twins, 12)}). "
        "If they are one level, spell them alike, as with .str.lower(). If they are different "
        "levels, declare that with .astype('category'), a polars Enum, or C() in a formula."
    ]


def level_codes(labels: Sequence[object], levels: Sequence[object]) -> np.ndarray:
    """Each label's position among ``levels``, or -1.

    Letter case is ignored unless it tells two of the levels, or two of the labels, apart.
    """
    key = level_key if case_twins(levels) or case_twins(labels) else label_key
    position = {key(level): code for code, level in enumerate(levels)}
    return np.array([position.get(key(label), -1) for label in labels], dtype=np.int64)
