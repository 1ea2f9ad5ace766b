"""Labels (causes, factor levels, ids): how they are shown, matched and ordered."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pmjoint.arguments import choose

NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WHOLE = re.compile(r"(-?[0-9]+)\.0+")
_BOOLEAN_KEYS = {"true": "1", "false": "0"}


def label_of(value: Any) -> str:
    """The display text of a label: ``1``, ``1.0`` and ``" 1"`` give ``"1"``; a blank, ``""``."""
    if isinstance(value, int):
        return str(value)
    if not isinstance(value, str):
        if pd.isna(value) is True:
            return ""
        if isinstance(value, float | np.floating) and float(value).is_integer():
            return str(int(value))
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text


def label_key(value: Any) -> str:
    """What labels are matched by: their text in any letter case, with True as 1 and False as 0."""
    key = label_of(value).casefold()
    return _BOOLEAN_KEYS.get(key, key)


def key_order(key: str) -> tuple[bool, float, str]:
    """Sorts numbers by value, then words alphabetically."""
    return (False, float(key), key) if NUMBER.fullmatch(key) else (True, 0.0, key)


def listed(labels: Any) -> list[Any]:
    """An argument that is None, one label or several, as a list."""
    if labels is None:
        return []
    several = isinstance(labels, Iterable) and not isinstance(labels, str | bytes)
    return list(labels) if several else [labels]


def some(values: Iterable[Any], limit: int = 3) -> str:
    """The first few distinct values, for a message: ``"3, 17, 40 and 12 more"``."""
    distinct = list(dict.fromkeys(values))
    shown = ", ".join(label_of(value) for value in distinct[:limit])
    return shown if len(distinct) <= limit else f"{shown} and {len(distinct) - limit:,} more"


def quoted(labels: Iterable[Any], limit: int = 40) -> str:
    """Like `some`, with each label in quotes so that commas inside one stay readable."""
    return some((repr(label_of(label)[:80]) for label in labels), limit) or "none"


def short(times: Iterable[float]) -> list[str]:
    """Times as text, with as few digits as keep them apart."""
    times = list(times)
    for digits in range(4, 18):
        labels = [f"{time:.{digits}g}" for time in times]
        if len(set(labels)) == len(set(times)):
            break
    return labels


def position_of(what: str, label: Any, labels: Sequence[Any]) -> int:
    """Where a label is among ``labels``, however it is spelt."""
    keys = [label_key(known) for known in labels]
    if label_key(label) not in keys:
        choose(what, label, labels)
    return keys.index(label_key(label))
