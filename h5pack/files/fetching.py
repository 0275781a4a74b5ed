"""Getting small files that are slow to reach into memory before they are needed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TypeVar

from h5pack.errors import DataError
from h5pack.files.source import Origin, Source

T = TypeVar("T")

#: Requests in flight. They wait for the network, so the number of cores has no bearing on it.
CONNECTIONS = 64


def fetch_ahead(sources: Iterable[Source], *, budget_bytes: int, small_bytes: int) -> Iterator[Source]:
    """The same sources in the same order, with `data` filled for small remote files and archive members.

    A source that cannot be fetched comes without data, so that its error is raised when its turn comes.
    """
    remaining = iter(sources)
    for source in remaining:
        if source.origin and source.origin.is_remote:
            rest = chain([source], remaining)
            yield from concurrently((_plan(each, small_bytes) for each in rest), budget_bytes)
        else:
            yield _fetch(source) if _is_wanted(source, small_bytes) else source


def concurrently(requests: Iterable[tuple[Callable[[], T], int]], budget_bytes: int) -> Iterator[T]:
    """The results, in order, of calls that wait for a network, each given with the bytes it will hold.

    Unlike the scheduler's steps, they all start at once, and leaving early waits for none of them.
    """
    threads = ThreadPoolExecutor(CONNECTIONS, "h5pack-fetch")
    waiting: deque[tuple[Future[T], int]] = deque()
    held_bytes = 0
    try:
        for request, nbytes in requests:
            waiting.append((threads.submit(request), nbytes))
            held_bytes += nbytes
            # One result is passed on if it is ready, so that none waits for requests that are slow to come.
            due = waiting[0][0].done()
            while waiting and (due or len(waiting) > 2 * CONNECTIONS or held_bytes > budget_bytes):
                due, held_bytes = False, held_bytes - waiting[0][1]
                yield waiting.popleft()[0].result()
        while waiting:
            yield waiting.popleft()[0].result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _is_wanted(source: Source, small_bytes: int) -> bool:
    return source.origin is not None and source.data is None and 0 <= source.size <= small_bytes


def _plan(source: Source, small_bytes: int) -> tuple[Callable[[], Source], int]:
    if not _is_wanted(source, small_bytes):
        return lambda: source, 0
    if source.origin and source.origin.is_remote:
        return partial(_fetch, source), source.size
    fetched = _fetch(source)  # here and now, as an archive is best read in order
    return lambda: fetched, source.size


def _fetch(source: Source) -> Source:
    try:
        # The real origin is left behind, as it could drag a whole archive into a worker process.
        return replace(source, data=source.read_bytes(), origin=Origin())
    except DataError:
        return source
