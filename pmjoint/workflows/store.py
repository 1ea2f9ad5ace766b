"""Results that outlive the process: JSON in an SQLite file, whose writes are whole or not at all."""

import json
import os
import sqlite3
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

from pmjoint.errors import StorageError

_TABLE = "pmjoint_study_1"


class Store(MutableMapping):
    """Values by key, both JSON-ready. With no ``path`` they last only until ``close``."""

    def __init__(self, path: str | os.PathLike | None) -> None:
        self.path = ":memory:" if path is None else Path(path).expanduser().resolve()
        try:
            self._file = sqlite3.connect(self.path, autocommit=True)
        except sqlite3.Error as error:
            raise StorageError(f"Cannot open {self.path}: {error}.") from error
        if set(self._run("SELECT name FROM sqlite_master WHERE type = 'table'")) - {(_TABLE,)}:
            raise StorageError(f"{self.path} holds something other than a pmjoint study.")
        self._run(f"CREATE TABLE IF NOT EXISTS {_TABLE} (key TEXT PRIMARY KEY, value TEXT)")

    def _run(self, statement: str, *values: Any) -> list[tuple]:
        try:
            return self._file.execute(statement, list(map(json.dumps, values))).fetchall()
        except sqlite3.Error as error:
            raise StorageError(f"Cannot keep a study in {self.path}: {error}.") from error

    def __getitem__(self, key: Any) -> Any:
        for (value,) in self._run(f"SELECT value FROM {_TABLE} WHERE key = ?", key):
            return json.loads(value)
        raise KeyError(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._run(f"INSERT OR REPLACE INTO {_TABLE} VALUES (?, ?)", key, value)

    def __delitem__(self, key: Any) -> None:
        self._run(f"DELETE FROM {_TABLE} WHERE key = ?", key)

    def __iter__(self) -> Iterator[Any]:
        return (json.loads(key) for (key,) in self._run(f"SELECT key FROM {_TABLE}"))

    def __len__(self) -> int:
        return self._run(f"SELECT COUNT(*) FROM {_TABLE}")[0][0]

    def close(self) -> None:
        self._file.close()
