"""Checks on what users pass, each with a message that says what would be valid."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from pmjoint.errors import SpecError


def choose(what: str, value: Any, valid: Iterable[Any]) -> None:
    """Refuse a value outside ``valid``, and list the valid ones."""
    valid = list(valid)
    if value not in valid:
        options = ", ".join(map(repr, valid)) or "none"
        raise SpecError(f"{value!r} is not a valid {what}. The valid ones are: {options}.")


def require_count(what: str, value: Any, low: int, high: int) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not low <= int(value) <= high
    ):
        raise SpecError(f"{what} must be a whole number from {low} to {high:,}, not {value!r}.")


def require_positive(what: str, value: Any, *, zero: bool = False) -> None:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (number and np.isfinite(value) and (value > 0 or (zero and value == 0))):
        raise SpecError(f"{what} must be a number above 0{', or 0' * zero}, not {value!r}.")


def require_flag(what: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise SpecError(f"{what} must be True or False, not {value!r}.")


def require_kind(what: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        hint = " Add () to make one." if isinstance(value, type) and issubclass(value, kind) else ""
        raise SpecError(
            f"{what} must be a {kind.__name__}, such as {example}, not {value!r}.{hint}"
        )


def distinct_times(what: str, values: Any, limit: int) -> tuple[float, ...]:
    """Sorted, with duplicates merged."""
    if not isinstance(values, tuple) or not all(
        isinstance(value, int | float) and np.isfinite(value) for value in values
    ):
        raise SpecError(f"{what} must be a list of finite numbers, not {values!r}.")
    require_count(f"The number of {what}", len(values), 0, limit)
    return tuple(sorted({float(value) for value in values}))


def require_probability(prob: float) -> None:
    if not isinstance(prob, float) or not 0 < prob < 1:
        raise SpecError(f"prob must lie between 0 and 1, such as 0.95, not {prob!r}.")
