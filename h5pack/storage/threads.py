"""Threads that share the decoding and checking of one large read."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing import current_process

from h5pack.parallel import usable_cores
from h5pack.units import KIB

_MAX_THREADS = 8
# Below these, handing the GIL back and forth costs more than a second core gives.
_MIN_ITEM_BYTES = 32 * KIB
_MIN_SHARE_BYTES = 256 * KIB


@cache
def _pool(process: int) -> tuple[ThreadPoolExecutor, int]:
    """Each process has its own, since threads do not survive a fork."""
    # Loader workers are daemons, and fill the cores between them.
    threads = 1 if current_process().daemon else min(usable_cores(), _MAX_THREADS)
    return ThreadPoolExecutor(max(threads - 1, 1), "h5pack-decode"), threads


def spread(work: Callable[[int, int], None], items: int, item_bytes: int, *, joined: bool = False) -> None:
    """Call ``work(start, stop)`` for shares of ``range(items)``, side by side if that pays.

    ``joined`` says that ``work`` gives up the GIL once for many items, and not for each.
    """
    shares = min(items, items * item_bytes // _MIN_SHARE_BYTES)
    if shares <= 1 or not (joined or item_bytes >= _MIN_ITEM_BYTES):
        return work(0, items)
    pool, threads = _pool(os.getpid())
    # More shares than threads, so that a thread which starts late or is kept waiting takes fewer.
    shares = min(shares - shares % threads or shares, 4 * threads)
    waiting = iter([(items * n // shares, items * (n + 1) // shares) for n in range(shares)])

    def drain() -> None:
        for start, stop in waiting:
            work(start, stop)

    helpers: list[Future[None]] = []
    with suppress(RuntimeError):  # the interpreter is exiting, or no thread can be started
        for _ in range(min(threads, shares) - 1):
            helpers.append(pool.submit(drain))
    try:
        drain()
    finally:
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
    return None
