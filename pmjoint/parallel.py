"""Spread work on subjects over the cores. The compiled code and NumPy release the GIL.

How work is cut into parts never depends on the number of cores, so neither does any result.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from copy import deepcopy
from functools import cached_property

import numba
import numpy as np
import scipy.linalg  # noqa: F401 (loads SciPy's own BLAS before the libraries are listed)
from rich.console import Console
from rich.progress import Progress
from threadpoolctl import ThreadpoolController

from pmjoint.arguments import require_count

_MOST_CORES = 4_096
_MOST_NUMBERS = 200_000_000  # in all threads' working arrays together: 1.6 GB
_QUIET_SECONDS = 2.0  # a step that ends sooner shows no bar
_CORES: ContextVar[int | None] = ContextVar("cores", default=None)
_PROGRESSBAR = ContextVar("progressbar", default=True)


class _SerialBlas:
    """Holds BLAS to one thread while any caller is inside: the setting is the whole process's.

    Its own threads would compete with ours, and their number would change how sums are rounded.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._limit = ExitStack()

    @cached_property
    def _libraries(self) -> ThreadpoolController:
        """Found once, since the search takes milliseconds."""
        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._limit.enter_context(self._libraries.limit(limits=1, user_api="blas"))
            self._callers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._limit.close()


_SERIAL_BLAS = _SerialBlas()


def n_cores() -> int:
    """Those that were asked for, or else all that this process may run on."""
    return _CORES.get() or _available()


def _available() -> int:
    # numba reads the affinity only when it is imported.
    most = numba.config.NUMBA_NUM_THREADS
    return min(most, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else most


def require_cores(cores: int | None) -> None:
    if cores is not None:
        require_count("cores", cores, 1, _MOST_CORES)


def affordable(numbers_each: int) -> int:
    """As many of the cores as memory allows, if a thread holds that many numbers at a time."""
    return max(min(n_cores(), _MOST_NUMBERS // max(numbers_each, 1)), 1)


def streams(rng: np.random.Generator, count: int) -> list[np.random.Generator]:
    """Independent generators for ``count`` parts. The first is ``rng`` itself."""
    # ``rng.spawn`` would give the same streams however far the caller has advanced ``rng``.
    parent = np.random.default_rng(deepcopy(rng).integers(2**63))
    return [rng, *parent.spawn(count - 1)] if count else []


@contextmanager
def using(cores: int | None, progressbar: bool = True) -> Iterator[None]:
    """Work on that many cores, with BLAS on one thread. None leaves the number as it is.

    ``progressbar=False`` hides every bar inside, whatever an inner call asks for.
    """
    require_cores(cores)
    cores_token = _CORES.set(cores or _CORES.get())
    progressbar_token = _PROGRESSBAR.set(progressbar and _PROGRESSBAR.get())
    try:
        with _SERIAL_BLAS:
            yield
    finally:
        _PROGRESSBAR.reset(progressbar_token)
        _CORES.reset(cores_token)


def each[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], description: str | None = None
) -> list[Result]:
    """``function`` of each item, in order. Calls inside it share the cores that are left over.

    With a ``description``, a long step shows its progress, unless it is part of another.
    """
    items = list(items)
    n_threads = max(min(n_cores(), len(items)), 1)
    label = description if _PROGRESSBAR.get() else None
    with using(n_cores() // n_threads, progressbar=False):
        if n_threads == 1:
            return _collect(map(function, items), len(items), label)
        pool = ThreadPoolExecutor(n_threads)
        try:
            futures = [pool.submit(copy_context().run, function, item) for item in items]
            return _collect((future.result() for future in futures), len(items), label)
        finally:
            pool.shutdown(cancel_futures=True)  # after an error or an interrupt, start no more


def _collect[Result](pending: Iterator[Result], total: int, label: str | None) -> list[Result]:
    """Wait for every result. Under a ``label``, those that come late do so behind a bar."""
    results: list[Result] = []
    deadline = time.monotonic() + _QUIET_SECONDS
    for result in pending:
        results.append(result)
        if label and len(results) < total and time.monotonic() >= deadline:
            with _bar() as bar:
                task = bar.add_task(label, total=total, completed=len(results))
                for late in pending:
                    results.append(late)
                    bar.advance(task)
    return results


def _bar() -> Progress:
    console = Console(stderr=True)
    is_watched = console.is_terminal or console.is_jupyter
    # Redirecting would send the user's own output to stderr.
    return Progress(console=console, transient=True, redirect_stdout=False, disable=not is_watched)
