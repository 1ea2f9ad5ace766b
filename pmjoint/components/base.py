"""What all components share: frozen fields, checks on construction, and a JSON record."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, dataclass_transform

import numpy as np

from pmjoint.arguments import choose
from pmjoint.errors import SpecError

REGISTRY: dict[str, type["Part"]] = {}
"""Every component class by recorded name. Loading a fit looks here, and imports nothing."""


class FrozenMap(Mapping):
    """A mapping that cannot change, so that a component that holds one stays frozen."""

    def __init__(self, items: Any = ()) -> None:
        self._items = dict(items)

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def frozen(value: Any) -> Any:
    """``value`` with tuples for its lists and arrays, and Python's numbers for NumPy's."""
    if isinstance(value, Mapping):
        return FrozenMap({key: frozen(item) for key, item in value.items()})
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        return value.item()
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(frozen(item) for item in value)
    return value


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Part:
    """Subclasses are frozen dataclasses, and are registered, without any decorator."""

    def __init_subclass__(cls) -> None:
        own_init = "__init__" in vars(cls)
        dataclasses.dataclass(frozen=True, repr=False, init=not own_init)(cls)
        # Part's own methods keep it frozen, and a user's @dataclass(frozen=True) then does no harm.
        del cls.__setattr__, cls.__delattr__
        REGISTRY[cls.recorded_name()] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        cls.check_keywords(kwargs)
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"Components are frozen: use .replace({name}=...).")

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError("Components are frozen.")

    def __post_init__(self) -> None:
        for name in self.field_names():
            self.normalise(name, frozen(getattr(self, name)))
        self.check()

    @classmethod
    def recorded_name(cls) -> str:
        """A user's class never takes the place of a built-in one of the same name."""
        return cls.__name__ if cls.__module__.startswith("pmjoint.") else f"user.{cls.__name__}"

    @classmethod
    def field_names(cls) -> list[str]:
        fields = sorted(dataclasses.fields(cls), key=lambda field: bool(field.kw_only))  # type: ignore[arg-type]
        return [field.name for field in fields]

    @classmethod
    def check_keywords(cls, keywords: Iterable[str]) -> None:
        for keyword in keywords:
            choose(f"keyword of {cls.__name__}", keyword, cls.field_names())

    def check(self) -> None:
        """Raise ``SpecError`` if the fields make no sense."""

    def normalise(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return type(self)(**{name: getattr(self, name) for name in self.field_names()} | changes)

    def __repr__(self) -> str:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}  # type: ignore[arg-type]
        shown = [
            f"{name}={getattr(self, name)!r}"
            for name in self.field_names()
            if getattr(self, name) != defaults[name]
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


def to_record(value: Any) -> Any:
    """A component, or anything that one holds, as JSON-ready data."""
    if isinstance(value, Part):
        fields = {name: to_record(getattr(value, name)) for name in value.field_names()}
        return {"component": value.recorded_name(), "fields": fields}
    if isinstance(value, Mapping):
        return {"mapping": {key: to_record(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        return [to_record(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise SpecError(
        f"A component's fields hold numbers, text, lists of them or other components, not "
        f"{value!r}, so that a fit can be saved. Put functions in the class, as methods."
    )


def from_record(record: Any) -> Any:
    if isinstance(record, list):
        return tuple(from_record(item) for item in record)
    if not isinstance(record, dict):
        return record
    if "mapping" in record:
        return FrozenMap({key: from_record(item) for key, item in record["mapping"].items()})
    if record["component"] not in REGISTRY:
        raise SpecError(
            f"This fit uses the component {record['component'].removeprefix('user.')!r}, which is "
            "not defined here. Run the code that defines that class first."
        )
    fields = {name: from_record(item) for name, item in record["fields"].items()}
    return REGISTRY[record["component"]](**fields)
