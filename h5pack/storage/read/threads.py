"""Threads that share the decoding and checking of one large read, for as long as that makes it faster."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from multiprocessing import current_process

from h5pack.parallel import usable_cores
from h5pack.units import KIB

_MAX_THREADS = 8
# Below these, handing the GIL back and forth costs more than a second core gives.
_MIN_ITEM_BYTES = 32 * KIB
_MIN_SHARE_BYTES = 256 * KIB
_MAX_REST = 32

Work = Callable[[int, int], None]


class _Team:
    """On busy cores a helper only makes the reader wait, so after such reads the helpers rest for some."""

    def __init__(self) -> None:
        # Loader workers are daemons, and fill the cores between them.
        self._threads = 1 if current_process().daemon else min(usable_cores(), _MAX_THREADS)
        self._pool = ThreadPoolExecutor(max(self._threads - 1, 1), "h5pack-decode")
        self._resting = self._next_rest = 0

    def run(self, work: Work, items: int, shares: int) -> None:
        if self._threads == 1 or self._resting > 0:
            self._resting -= 1
            work(0, items)
            return
        # More shares than threads, so that a thread which starts late or is kept waiting takes fewer.
        shares = min(shares - shares % self._threads or shares, 4 * self._threads)
        waiting = iter([(items * n // shares, items * (n + 1) // shares) for n in range(shares)])

        def drain() -> int:
            done = 0
            for start, stop in waiting:
                work(start, stop)
                done += stop - start
            return done

        began, used = time.perf_counter(), time.thread_time()
        helpers: list[Future[int]] = []
        try:
            for _ in range(min(self._threads, shares) - 1):
                helpers.append(self._pool.submit(drain))
        except RuntimeError:  # the interpreter is exiting, or no thread can be started
            self._threads = 1
            self._pool.shutdown()  # which waits for a job that was queued all the same
        try:
            own, used = drain(), time.thread_time() - used
        finally:
            errors = [helper.exception() for helper in helpers if not helper.cancel()]
        for error in filter(None, errors):
            raise error
        helped = (time.perf_counter() - began) * own < 0.85 * used * items
        self._resting = 0 if helped else self._next_rest
        self._next_rest = self._next_rest // 2 if helped else min(2 * self._next_rest + 1, _MAX_REST)


@cache
def _team(process: int) -> _Team:
    """Each process has its own, since threads do not survive a fork."""
    return _Team()


def spread(work: Work, items: int, item_bytes: int, *, joined: bool = False) -> None:
    """Call ``work(start, stop)`` for shares of ``range(items)``, side by side if that pays.

    ``joined`` says that ``work`` gives up the GIL once for many items, and not for each.
    """
    shares = min(items, items * item_bytes // _MIN_SHARE_BYTES)
    if shares > 1 and (joined or item_bytes >= _MIN_ITEM_BYTES):
        _team(os.getpid()).run(work, items, shares)
    else:
        work(0, items)
