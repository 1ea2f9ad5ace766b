"""Which columns hold ids and times, so that new patients are read as the fitted ones were."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from pmjoint.errors import SpecError

DAYS_PER_UNIT = {"hours": 1 / 24, "days": 1.0, "weeks": 7.0, "months": 30.4375, "years": 365.25}


@dataclass(frozen=True)
class Layout:
    """Column names, and the unit of time.

    With ``time_zero``, times are dates, counted from that column in ``time_unit`` (years unless
    given). Without it, times are numbers and ``time_unit`` only names their unit.
    """

    id: str
    time: str | None = None
    event_time: str | None = None
    entry_time: str | None = None
    time_zero: str | None = None
    time_unit: str | None = None
    start: str = "start"
    stop: str = "stop"

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not isinstance(value, str) and (
                value is not None or name in ("id", "start", "stop")
            ):
                kind = "a unit's" if name == "time_unit" else "a column's"
                raise SpecError(f"{name}= must be {kind} name, not {type(value).__name__}.")
        unit = self.time_unit
        if unit is None and self.time_zero is not None:
            unit = "years"
        if unit is not None and (plural := unit.lower().removesuffix("s") + "s") in DAYS_PER_UNIT:
            unit = plural
        if self.time_zero is not None and unit not in DAYS_PER_UNIT:
            raise SpecError(f"time_unit={unit!r} is not one of {', '.join(DAYS_PER_UNIT)}.")
        object.__setattr__(self, "time_unit", unit)

    def to_record(self) -> dict[str, str | None]:
        return asdict(self)

    @classmethod
    def from_record(cls, record: Any) -> "Layout":
        names = [field.name for field in fields(cls)]
        if not isinstance(record, dict) or set(record) != set(names):
            raise SpecError(f"A layout's record must have exactly the keys {', '.join(names)}.")
        return cls(**record)
