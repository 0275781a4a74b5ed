"""The bytes of one version of a remote object, fetched in ranges by many threads, into a cache or memory."""

from __future__ import annotations

import os
import threading
import time
import weakref
from bisect import bisect_right
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from operator import itemgetter
from queue import Empty, SimpleQueue
from typing import Literal

import numpy as np

from h5pack import system
from h5pack.errors import H5packError, StoreError
from h5pack.files.remote.cache import PAGE_BYTES, Entry
from h5pack.files.remote.clients import Client, File
from h5pack.files.remote.retries import Changed
from h5pack.schema import Array, spans
from h5pack.units import MIB

#: Queues of requests. Each has threads of its own,
#: so that what is needed now does not queue behind what is needed later.
#: "wide" is "ahead" for a file that will be read whole: it takes the surrounding bytes too.
Lane = Literal["now", "ahead", "wide", "sweep"]

# With 20 ms a request and 80 MB/s a connection, each of these passes 1 GB/s if its requests are full.
_THREADS = {"now": 32, "ahead": 64, "wide": 48, "sweep": 24}
_REQUEST_BYTES = {"now": MIB, "ahead": MIB, "wide": 2 * MIB, "sweep": 4 * MIB}
# Ranges are joined over their smallest gaps, until these add this share to what is wanted.
_WASTE = 1 / 32
_RECENT_BYTES = 32 * MIB
_IDLE_SECONDS = 10
# A process that claims a range for longer may have been stopped.
_CLAIM_SECONDS = 20
# A sweep that will end this soon is waited for, as requests for single rows would only slow it.
_SWEEP_END_SECONDS = 3
# The speed that a sweep is taken to have until each of its threads has had an answer.
_HOPED_BYTES_A_SECOND = 1e9


class Fetch:
    """The request for one range. Callers keep it until they have read it, or else it is dropped."""

    __slots__ = ("__weakref__", "data", "done", "error", "ranges", "span")

    def __init__(self, ranges: Ranges, span: range) -> None:
        self.ranges: Ranges | None = ranges
        self.span = span
        #: Its bytes, unless they went to the cache.
        self.data: memoryview | None = None
        self.error: str | None = None
        self.done = threading.Event()

    def wait(self) -> None:
        self.done.wait()
        if self.error is not None:
            raise StoreError(self.error)


class Ranges:
    """Fetches ranges of one object for the threads of one process, unless they are cached or on their way."""

    def __init__(self, client: Client, file: File, entry: Entry | None) -> None:
        self.process = os.getpid()
        self._entry = entry
        self._client = client
        self._file = file
        self._lock = threading.Lock()
        # The start and stop of each fetch, in order and without overlap.
        self._fetches: list[tuple[int, int, weakref.ref[Fetch]]] = []
        self._tidy_length = 0
        self._closed = False
        # Writes to one file take turns anyway, and in the kernel they spin while they wait.
        self._write_lock = threading.Lock()
        # When a sweep of this process is expected to end, and what it sets then.
        self._sweep_end: tuple[float, threading.Event] | None = None

    @property
    def entry(self) -> Entry | None:
        """None where bytes are kept in memory instead, as once the disk is full or the entry cut short."""
        if (entry := self._entry) is not None and not entry.is_whole():
            self._entry = None
        return self._entry

    def request(self, starts: Array, stops: Array, lane: Lane = "now") -> list[Fetch]:
        """Start fetching these ranges. Gives the fetches to wait for, and to keep until they are read."""
        if lane == "wide" and self.entry is not None:
            starts = np.unique(spans(starts // MIB, -(-stops // MIB) - starts // MIB)) * MIB
            stops = starts + MIB
        elif len(starts) > 1:  # a page comes as soon as a small row does, and may serve the next batches too
            small = (starts < stops) & (stops < starts + PAGE_BYTES // 16)
            starts, stops = starts - small * (starts % PAGE_BYTES), stops + small * (-stops % PAGE_BYTES)
        starts, stops = np.maximum(starts, 0), np.minimum(stops, self._file.size)
        starts, stops = starts[stops > starts], stops[stops > starts]
        if (entry := self.entry) is not None:
            starts = entry.untrusted(starts, stops)
            stops = np.minimum(starts + PAGE_BYTES, self._file.size)
        if not len(starts):
            return []
        with self._lock:
            if len(self._fetches) > 2 * self._tidy_length + 1024:
                self._fetches = [each for each in self._fetches if _alive(each[2])]
                self._tidy_length = len(self._fetches)
            return [fetch for span in join_ranges(starts, stops) for fetch in self._cover(span, lane)]

    def _cover(self, span: range, lane: Lane) -> list[Fetch]:
        """The fetches that hold a range, with new ones for what none holds."""
        found, start = [], span.start
        position = bisect_right(self._fetches, start, key=itemgetter(1))
        while start < span.stop:
            following = self._fetches[position] if position < len(self._fetches) else None
            if following is None or following[0] >= span.stop:
                fetch, stop = None, span.stop
            elif (fetch := _alive(following[2])) is None:
                del self._fetches[position]
                continue
            else:
                stop = following[0]
            if fetch is None or stop > start:
                fetch = Fetch(self, range(start, min(stop, start + _REQUEST_BYTES[lane])))
                self._fetches.insert(position, (start, fetch.span.stop, weakref.ref(fetch)))
                _threads(self.process, lane).submit(fetch)
            found.append(fetch)
            start, position = fetch.span.stop, position + 1
        return found

    def keep(self, fetches: Iterable[Fetch]) -> None:
        """Keep fetches for a while, as what was read last may be read again."""
        _recent(self.process).add(fetches)

    def wait(self, fetches: Collection[Fetch]) -> None:
        for fetch in fetches:
            fetch.wait()
        self.keep(fetch for fetch in fetches if fetch.data is not None)

    def copy(self, address: int, out: memoryview) -> bool:
        """Fill ``out`` from what has been requested, waiting for it. False if that does not cover it."""
        if (entry := self.entry) is not None:
            span = range(address, address + len(out))
            if not entry.trusts(span):
                for page in entry.untrusted(np.array([span.start]), np.array([span.stop])).tolist():
                    self._await(page)
            return entry.trusts(span) and system.read_into(entry.descriptor, out, address) == len(out)
        while len(out):
            if (fetch := self._await(address)) is None or fetch.data is None:
                return False
            part = fetch.data[address - fetch.span.start :][: len(out)]
            out[: len(part)] = part
            address, out = address + len(part), out[len(part) :]
        return True

    def _await(self, address: int) -> Fetch | None:
        """The fetch that holds an address, if there is one, once it has come."""
        with self._lock:
            position = bisect_right(self._fetches, address, key=itemgetter(1))
            fetch = _alive(self._fetches[position][2]) if position < len(self._fetches) else None
        if fetch is None or address not in fetch.span:
            return None
        fetch.wait()
        return fetch

    def expect_sweep(self) -> None:
        """Say that another thread is about to `sweep` the whole object."""
        self._sweep_end = time.monotonic() + self._file.size / _HOPED_BYTES_A_SECOND, threading.Event()

    def sweep(self, wanted: Iterable[tuple[Array, Array]], give_up: Callable[[], bool]) -> None:
        """Fill the cache with these starts and stops, in large requests. One process at a time does so."""
        beyond = self._file.size + PAGE_BYTES
        ended = expected[1] if (expected := self._sweep_end) else threading.Event()
        try:
            if (entry := self.entry) is None or entry.trusts(range(self._file.size)):
                return
            with entry.claim(range(beyond, beyond + 1), give_up):
                began = time.monotonic()
                for number, fetch in enumerate(self._request_in_turn(wanted)):
                    if give_up() or self._closed or self.entry is None:
                        return
                    fetch.wait()
                    if number >= _THREADS["sweep"]:
                        seconds = (time.monotonic() - began) * self._file.size / fetch.span.stop
                        self._sweep_end = began + seconds, ended
        finally:
            self._sweep_end = None
            ended.set()

    def _request_in_turn(self, wanted: Iterable[tuple[Array, Array]]) -> Iterator[Fetch]:
        """The fetches of a sweep. Enough of them are requested ahead to keep its threads busy."""
        step, fetches = _REQUEST_BYTES["sweep"], deque[Fetch]()
        for span in (span for starts, stops in wanted for span in join_ranges(starts, stops)):
            for start in span[::step]:
                fetches += self.request(np.array([start]), np.array([min(start + step, span.stop)]), "sweep")
                while len(fetches) > 2 * _THREADS["sweep"]:
                    yield fetches.popleft()
        yield from fetches

    def await_sweep(self) -> None:
        """Wait for the end of a sweep, if that is expected soon and is not long overdue."""
        if (expected := self._sweep_end) and (seconds := expected[0] - time.monotonic()) < _SWEEP_END_SECONDS:
            expected[1].wait(min(seconds, 0) + _SWEEP_END_SECONDS)

    def close(self) -> None:
        entry, self._entry, self._closed = self._entry, None, True
        if entry is not None:
            entry.release()
        with self._lock:
            fetches = [fetch for _, _, reference in self._fetches if (fetch := reference())]
        _recent(os.getpid()).remove(fetches)

    def load(self, fetch: Fetch, buffer: memoryview) -> None:
        """Make the request of a fetch, or note why it failed."""
        path = self._file.path
        try:
            if self._closed:
                fetch.error = f"{path} has been closed"
            elif (entry := self.entry) is None:
                fetch.data = self._client.read_range(self._file, fetch.span)
            else:
                self._fill(entry, fetch.span, buffer)
        except Changed:
            fetch.error = f"{path} has been replaced since it was opened; open it again"
        except Exception as error:
            fetch.error = str(error) if isinstance(error, H5packError) else f"{path}: {error!r}"

    def _fill(self, entry: Entry, span: range, buffer: memoryview) -> None:
        deadline = time.monotonic() + _CLAIM_SECONDS
        try:
            with entry.claim(span, lambda: entry.trusts(span) or time.monotonic() > deadline):
                starts = entry.lacking(span, buffer)
                for lacking in join_ranges(starts, np.minimum(starts + PAGE_BYTES, span.stop)):
                    self._client.read_range(self._file, lacking, buffer)
                    with self._write_lock:
                        entry.write(lacking, buffer)
        except OSError:  # the disk is full or failing; readers will ask again, for bytes in memory
            self._entry = None


def join_ranges(starts: Array, stops: Array) -> list[range]:
    """Ranges in order that cover these, joined where they overlap or where little lies between them."""
    if len(starts) <= 1:
        return list(map(range, starts.tolist(), stops.tolist()))
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    gaps = np.maximum(starts[1:] - stops[:-1], 0)
    by_size = gaps.argsort(kind="stable")
    wanted = stops[-1] - starts[0] - gaps.sum()
    cuts = np.sort(by_size[gaps[by_size].cumsum() > _WASTE * wanted])
    return list(map(range, starts[np.append(0, cuts + 1)].tolist(), stops[np.append(cuts, -1)].tolist()))


def _alive(reference: weakref.ref[Fetch]) -> Fetch | None:
    """The fetch, if it is on its way or has its bytes."""
    fetch = reference()
    return fetch if fetch is not None and (not fetch.done.is_set() or fetch.data is not None) else None


class _Threads:
    """Threads that load fetches in order. Unlike an executor's, they never delay the end of the process."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._queue: SimpleQueue[weakref.ref[Fetch]] = SimpleQueue()
        self._lock = threading.Lock()
        self._unstarted = _THREADS[lane]
        # The idle threads, less the fetches in the queue.
        self._spare = 0

    def submit(self, fetch: Fetch) -> None:
        with self._lock:
            if self._spare <= 0 and self._unstarted:
                threading.Thread(target=self._work, name="h5pack-fetch", daemon=True).start()
                self._unstarted, self._spare = self._unstarted - 1, self._spare + 1
            self._spare -= 1
            self._queue.put(weakref.ref(fetch))

    def _work(self) -> None:
        buffer = np.zeros(_REQUEST_BYTES[self._lane], np.uint8).data  # it takes memory only once it is used
        while True:
            try:
                self._load(self._queue.get(timeout=_IDLE_SECONDS)(), buffer)
            except Empty:
                with self._lock:
                    if self._spare > 0:
                        self._unstarted, self._spare = self._unstarted + 1, self._spare - 1
                        return
            else:
                with self._lock:
                    self._spare += 1

    @staticmethod
    def _load(fetch: Fetch | None, buffer: memoryview) -> None:
        if fetch is not None and fetch.ranges is not None:
            fetch.ranges.load(fetch, buffer)
            fetch.ranges = None  # or a fetch that is kept would keep the cache entry open
            fetch.done.set()


class _Recent:
    """The fetches that were read last, of all objects together."""

    def __init__(self) -> None:
        self._fetches: OrderedDict[Fetch, int] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def add(self, fetches: Iterable[Fetch]) -> None:
        with self._lock:
            for fetch in fetches:
                self._nbytes -= self._fetches.pop(fetch, 0)
                self._fetches[fetch] = len(fetch.span) + 2048  # and about what the objects take
                self._nbytes += self._fetches[fetch]
            while self._nbytes > _RECENT_BYTES:
                self._nbytes -= self._fetches.popitem(last=False)[1]

    def remove(self, fetches: Iterable[Fetch]) -> None:
        with self._lock:
            self._nbytes -= sum(self._fetches.pop(fetch, 0) for fetch in fetches)


@cache
def _threads(process: int, lane: Lane) -> _Threads:
    """Each process has its own, since threads do not survive a fork and locks may be left held."""
    return _Threads(lane)


@cache
def _recent(process: int) -> _Recent:
    return _Recent()


class ReadAhead:
    """Notices reads that follow one another, and asks for as much again beyond them, up to ``most``.

    Positions are in any unit. A read that skips no more than ``slack`` still follows.
    """

    def __init__(self, most: int, slack: int) -> None:
        self._most, self._slack = most, slack
        self._begin = self._end = self._asked = -1 - slack
        self._held: list[tuple[int, list[Fetch]]] = []

    def follows(self, start: int) -> bool:
        return max(self._begin, self._end - self._most) <= start <= self._end + self._slack

    def note(self, start: int, stop: int, request: Callable[[int, int], list[Fetch]]) -> None:
        if not self.follows(start):
            self._begin, self._end, self._asked, self._held = start, stop, stop, []
            return
        length = min(self._end - self._begin, self._most)
        self._end = end = max(self._end, stop)
        if self._asked - end <= length // 2:
            first, self._asked = max(self._asked, end), end + length
            held = [each for each in self._held if each[0] > start]
            self._held = [*held, (end + length, request(first, end + length))]
