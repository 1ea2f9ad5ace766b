"""One column of a user's table, read as numbers or as labels."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from pmjoint.data.labels import NUMBER, key_order, label_key, label_of, quoted, some
from pmjoint.data.levels import case_twins, level_key, twins_problems
from pmjoint.errors import DataError

_YES_NO = {"yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0}
# Digits with any decimal or thousands marks: "1,5", "1 200.5", "12%".
WRITTEN_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’ ]*([eE][-+]?\d+)?%?")
_STARTS_AS_NUMBER = re.compile(r"[<>≤≥=~$€£ ]*[-+−]?[.,]?\d")
MOST_NUMBERED_LABELS = 12
_AS_NUMBERS = (
    'Correct them or leave them blank; for decimal commas, read the file with decimal=",".'
)


class Problems(list[str]):
    """What is wrong with the tables so far, kept so that one error can report all of it."""

    def check(self) -> None:
        if self:
            raise DataError(*dict.fromkeys(self))


@dataclass(frozen=True)
class Column:
    """A column whose row ``r`` belongs to ``ids[owner[r]]``.

    Its readers add what is wrong to ``problems`` and return a blank in that place.
    """

    name: str
    values: pd.Series
    ids: np.ndarray
    owner: np.ndarray
    problems: Problems
    noun: str = "id"

    def report(self, rows: np.ndarray, fault: str, remedy: str, *, show: bool = False) -> None:
        """Record a fault of the masked rows, if there are any; ``show`` quotes their values."""
        if not rows.any():
            return
        found = f" ({quoted(self.values[rows].head(1000), 5)})" if show else ""
        who = some(self.ids[np.unique(self.owner[rows])])
        self.problems.append(f"Column {self.name!r} {fault}{found} for {self.noun} {who}. {remedy}")

    @cached_property
    def distinct(self) -> tuple[np.ndarray, list[str]]:
        """Each row's index into the distinct values' texts. The last text is that of a blank."""
        try:
            codes, uniques = pd.factorize(self.values)
        except (TypeError, NotImplementedError):
            raise DataError(f"Column {self.name!r} must hold one plain value per cell.") from None
        texts = [*map(label_of, uniques.to_numpy(dtype=object)), ""]
        return codes % len(texts), texts

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "biuf"

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.values.dtype, pd.CategoricalDtype)

    @cached_property
    def blank(self) -> np.ndarray:
        if self.is_numeric:
            return np.isnan(self._floats())
        if self.values.dtype.kind in "mM":
            return self.values.isna().to_numpy()
        codes, texts = self.distinct
        return np.array([not text for text in texts])[codes]

    def _floats(self) -> np.ndarray:
        return self.values.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)

    def require(self, remedy: str = "Fill it in, or remove those subjects yourself.") -> None:
        self.report(self.blank, "is blank", remedy)

    def numbers(self, *, yes_no: bool = True, remedy: str = _AS_NUMBERS) -> np.ndarray:
        """Float64, NaN where blank. ``yes_no`` admits True/False and yes/no as 1/0."""
        if self.is_numeric and (yes_no or self.values.dtype.kind != "b"):
            numbers = self._floats()
        else:
            codes, texts = self.distinct
            words = _YES_NO if yes_no else {}
            parsed = [
                float(text) if NUMBER.fullmatch(text) else words.get(text.casefold(), np.nan)
                for text in texts
            ]
            numbers = np.array(parsed)[codes]
            unread = np.isnan(numbers) & ~self.blank
            self.report(unread, "has values that are not numbers", remedy, show=True)
        infinite = np.isinf(numbers)
        self.report(infinite, "is infinite", "Correct those values.", show=True)
        numbers[infinite] = np.nan
        return numbers

    def labels(self) -> pd.Categorical:
        """The labels in use, whatever their letter case, each in its commonest spelling."""
        return self._grouped(label_key)

    def levels(self) -> pd.Categorical:
        """The labels in use, with those that differ in letter case kept apart."""
        return self._grouped(level_key)

    def _grouped(self, key_of: Callable[[object], str]) -> pd.Categorical:
        """One category for each key, in a Categorical's order or sorted."""
        codes, texts = self.distinct
        keys = [key_of(text) for text in texts]
        counts = np.bincount(codes, minlength=len(texts))
        # Rarest first, so that the commonest spelling is written last; ties go to lower case.
        spelling = {key: text for _, text, key in sorted(zip(counts, texts, keys, strict=True))}
        del spelling[""]
        if self.is_categorical:
            declared = dict.fromkeys(map(key_of, self.values.cat.categories.astype(object)))
            order = [key for key in declared if key in spelling]
        else:
            order = sorted(spelling, key=lambda key: (key_order(label_key(key)), key))
        position = {key: index for index, key in enumerate(order)}
        recode = np.array([position.get(key, -1) for key in keys])
        return pd.Categorical.from_codes(recode[codes], [spelling[key] for key in order])

    def covariate(self) -> np.ndarray | pd.Categorical:
        """Float64 or levels, whichever the column holds. Misread numbers never become levels.

        Levels are a Categorical, except that text stays text if letter case alone tells some of it
        apart: whoever uses it must then decide, and can see that the user has not.
        """
        if self.is_numeric:
            return self.numbers()
        if self.values.dtype.kind in "mM":
            return self.numbers(remedy="Turn dates and durations into numbers, such as years.")
        texts = [text for text in self.distinct[1] if text]
        if all(text.casefold() in ("true", "false") for text in texts):
            return self.numbers()
        if self.is_categorical:
            return self.levels()
        if not self._meant_as_numbers():
            levels = self.levels()
            return np.asarray(levels, dtype=object) if case_twins(texts) else levels
        return self.numbers(
            remedy=f"{_AS_NUMBERS} If they are groups, convert it with .astype('category')."
        )

    def _meant_as_numbers(self) -> bool:
        codes, texts = self.distinct
        filled = np.array([bool(text) for text in texts])
        numbered = np.array([bool(_STARTS_AS_NUMBER.match(text)) for text in texts])
        mostly = (
            2 * numbered.sum() >= filled.sum() or 2 * numbered[codes].sum() >= filled[codes].sum()
        )
        # A few labels such as "<65" and "10 mg" are groups; dozens of them are measurements.
        return bool(mostly) and (
            numbered.sum() > MOST_NUMBERED_LABELS or any(map(WRITTEN_NUMBER.fullmatch, texts))
        )

    def undeclared_twins(self) -> list[str]:
        """A message if letter case alone tells some labels apart, and they are plain text."""
        return [] if self.is_categorical else twins_problems(self.name, self.distinct[1])

    def comparable(self, *, any_case: bool = False) -> np.ndarray:
        """Float64 that is equal where the values mean the same, and NaN where they are blank."""
        if self.is_numeric:
            return self._floats()
        if self.values.dtype.kind in "mM":
            codes = pd.factorize(self.values)[0]
        else:
            codes = (self.labels() if any_case else self.levels()).codes
        return np.where(codes < 0, np.nan, codes)

    def varies(self, *, any_case: bool = False) -> bool:
        """Whether any subject has two different values, blanks aside."""
        return bool(self._collapse(self.comparable(any_case=any_case))[1].any())

    def per_subject(self, numbers: np.ndarray, advice: str = "") -> np.ndarray:
        """Each subject's one value among ``numbers`` (one per row), NaN if they have none."""
        single, differs = self._collapse(numbers)
        remedy = f"It must have one value per subject. {advice}".strip()
        self.report(differs, "varies between one subject's rows", remedy)
        single[self.owner[differs]] = np.nan
        return single

    def _collapse(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        filled = ~np.isnan(numbers)
        single = np.full(len(self.ids), np.nan)
        single[self.owner[filled]] = numbers[filled]
        return single, filled & (single[self.owner] != numbers)

    def subject_covariate(self) -> np.ndarray | pd.Categorical:
        """`covariate`, with one value per subject and no blanks."""
        self.require()
        values = self.covariate()
        advice = "A hazard's covariate that changes over follow-up goes in periods=."
        if values.dtype.kind == "f":
            return self.per_subject(np.asarray(values), advice)
        if self.varies() and not self.varies(any_case=True):
            self.problems.extend(self.undeclared_twins())
        levels = self.levels()
        codes = self.per_subject(np.where(levels.codes < 0, np.nan, levels.codes), advice)
        single = pd.Categorical.from_codes(
            np.nan_to_num(codes, nan=-1).astype(int), levels.categories
        )
        return single if isinstance(values, pd.Categorical) else np.asarray(single, dtype=object)
