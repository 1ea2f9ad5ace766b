"""Spread work on subjects over the cores. The compiled code and NumPy release the GIL.

How work is cut into parts never depends on the number of cores, so neither does any result.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

import numba

from pmjoint.arguments import require_count

_MOST_CORES = 4_096
_CORES: ContextVar[int | None] = ContextVar("cores", default=None)


def n_cores() -> int:
    """Those that were asked for, or else all that this process may run on."""
    return _CORES.get() or numba.config.NUMBA_NUM_THREADS


@contextmanager
def using(cores: int | None) -> Iterator[None]:
    """Work on that many cores. None leaves the number as it is."""
    if cores is not None:
        require_count("cores", cores, 1, _MOST_CORES)
    token = _CORES.set(cores or _CORES.get())
    try:
        yield
    finally:
        _CORES.reset(token)


def each[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """``function`` of each item, in order. Calls inside it share the cores that are left over."""
    items = list(items)
    n_threads = min(n_cores(), len(items))
    if n_threads <= 1:
        return [function(item) for item in items]
    pool = ThreadPoolExecutor(n_threads)
    try:
        with using(n_cores() // n_threads):
            futures = [pool.submit(copy_context().run, function, item) for item in items]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)  # after an error or an interrupt, start no more
