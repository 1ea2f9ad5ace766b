"""Replace a file all at once, and clear up after earlier attempts that were killed.

Each attempt writes a hidden file of its own, and holds a lock beside it. The system frees the lock
however the process ends, so a hidden file whose lock is free has been abandoned.
"""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PATIENCE = 30  # seconds; another save may hold a new lock for a moment, to test it


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of ``path`` if the block ends without an error."""
    if not path.parent.is_dir():  # which the lock would create
        raise FileNotFoundError(f"There is no folder {path.parent}.")
    # A hash is short enough for any name, and holds nothing that glob would interpret.
    prefix = "." + hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    for found in list(path.parent.glob(f"{prefix}-*")):
        # It stays if its save is still running, or if it is another user's.
        with suppress(OSError), _claimed(found.with_suffix(".tmp"), timeout=0):
            pass
    temporary = path.with_name(f"{prefix}-{uuid.uuid4().hex}.tmp")
    with _claimed(temporary, timeout=_PATIENCE):
        # Creating it first gives the new file the old one's permissions before it holds any data.
        temporary.touch(path.stat().st_mode if path.exists() else 0o666)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)


@contextmanager
def _claimed(temporary: Path, timeout: float) -> Iterator[None]:
    """Hold a hidden file's lock, and afterwards remove both. HDF5 locks the file itself."""
    lock = FileLock(temporary.with_suffix(".lock"))
    lock.acquire(timeout)
    try:
        yield
    finally:
        temporary.unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):  # on Windows, another save may have it open
            os.unlink(lock.lock_file)
