"""Subject ids: one canonical order, and the join between the two tables."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pmjoint.data.columns import Column, Problems
from pmjoint.data.labels import quoted, some
from pmjoint.data.tables import Rows

_INTEGER = re.compile(r"-?[0-9]{1,40}")


@dataclass(frozen=True)
class _Ids:
    """A table's distinct ids as written, what each is matched by, and each row's (-1 if blank)."""

    texts: list[str]
    keys: list[int | str]
    codes: np.ndarray


def index_subjects(frame: pd.DataFrame, id: str, title: str, problems: Problems) -> Rows:
    """The table's rows by subject, with ids sorted: integers by value, then text."""
    found = _read(frame, id, title, problems)
    keys = found.keys
    numbers = [i for i, key in enumerate(keys) if isinstance(key, int)]
    words = [i for i, key in enumerate(keys) if isinstance(key, str)]
    order = sorted(numbers, key=keys.__getitem__) + sorted(words, key=keys.__getitem__)
    ids = np.array(found.texts, dtype=str)[order]
    if not words and all(
        text == str(key) and abs(int(key)) < 2**63
        for text, key in zip(found.texts, keys, strict=True)
    ):
        ids = np.array(keys, dtype=np.int64)[order]
    return _owned(title, frame, ids, np.argsort(order), found.codes)


def join_visits(
    frame: pd.DataFrame, id: str, ids: np.ndarray, problems: Problems, title: str = "visits"
) -> Rows:
    """The visits' rows, each tied to one of the subject table's ``ids``."""
    found = _read(frame, id, title, problems)
    known = ids.tolist() if ids.dtype.kind == "i" else map(_key, ids.tolist())
    position = {key: index for index, key in enumerate(known)}
    subject = np.array([position.get(key, -1) for key in found.keys], dtype=np.int64)
    if (subject < 0).any():
        strays = [found.texts[index] for index in np.flatnonzero(subject < 0)]
        problems.append(
            f"Column {id!r} of the {title} has ids that the subjects table lacks: {some(strays)}. "
            f"Add those subjects, or remove their {title}."
        )
    return _owned(title, frame, ids, subject, found.codes)


def _owned(
    title: str, frame: pd.DataFrame, ids: np.ndarray, subject: np.ndarray, codes: np.ndarray
) -> Rows:
    owner = np.append(subject, -1).astype(np.int64)[codes]
    return Rows(title, frame, ids, owner).take(np.flatnonzero(owner >= 0))


def _key(text: str) -> int | str:
    # A reader that takes "007" for 7 in one table only must not break the join.
    return int(text) if _INTEGER.fullmatch(text) else text.casefold()


def _read(frame: pd.DataFrame, id: str, title: str, problems: Problems) -> _Ids:
    rows = np.arange(len(frame))
    column = Rows(title, frame, rows, rows).column(id, problems)
    _check_precision(column, title)
    codes, written = column.distinct
    position: dict[str, int] = {"": -1}
    recode = [position.setdefault(text, len(position) - 1) for text in written]
    texts = list(position)[1:]
    found = _Ids(texts, [_key(text) for text in texts], np.array(recode)[codes])

    unowned = np.flatnonzero(found.codes < 0)
    filled = np.zeros(len(unowned), dtype=bool)
    for name, values in frame.take(unowned).items():
        filled |= ~Column(str(name), values, rows, unowned, problems).blank
    if filled.any():
        problems.append(
            f"Column {id!r} of the {title} is blank in row {some(unowned[filled])} "
            "(counting from 0). Fill in the id on every row, or remove those rows."
        )
    if len(set(found.keys)) < len(texts):
        twins = pd.Series(texts)[pd.Series(found.keys, dtype=object).duplicated(keep=False)]
        problems.append(
            f"Column {id!r} of the {title} has ids that differ only in letter case or leading "
            f"zeros ({quoted(sorted(twins, key=lambda text: str(_key(text))), 6)}). Spell them "
            "alike if they are one subject, or rename them if they are not."
        )
    return found


def _check_precision(column: Column, title: str) -> None:
    if column.values.dtype.kind != "f":
        return
    values = column.values.dropna().to_numpy()
    if (np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)).any():
        column.problems.append(
            f"Column {column.name!r} of the {title} holds floats too large to be exact, so "
            f"different ids may have merged. Read it as text, with dtype={{{column.name!r}: str}}."
        )
