"""Worker pools, and a queue that keeps their results in order within a budget of bytes."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from h5pack.errors import UsageError
from h5pack.units import MIB, parse_size

T = TypeVar("T")

DEFAULT_MEMORY = "512M"

_SLOW_SECONDS = 0.05
_CPU_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # cgroup 2, cgroup 1


def usable_cores() -> int:
    """The cores that this process may use, by its affinity and its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _CPU_QUOTAS:
        with suppress(OSError, ValueError):  # no such cgroup, or the quota is "max"
            words = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split()
            quota, period = map(int, words)
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


class Workers(Executor):
    """Threads, and the memory they may fill. One worker means no thread: jobs run as they are submitted."""

    def __init__(self, count: int | None = None, memory: str | int = DEFAULT_MEMORY) -> None:
        self.count = usable_cores() if count is None else count
        self.memory_bytes = parse_size(memory, "--memory")
        if self.count < 1:
            raise UsageError(f"--workers must be at least 1, not {count}")
        if self.memory_bytes < MIB:
            raise UsageError(f"--memory must be at least 1M, not {memory}; without a suffix it counts bytes")
        self._threads = ThreadPoolExecutor(self.count, "h5pack") if self.count > 1 else None

    @property
    def depth(self) -> int:
        """Jobs to keep in flight. On two cores, half as many left workers idle while the caller wrote."""
        return 0 if self._threads is None else 6 * self.count

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if self._threads is not None:
            return self._threads.submit(fn, *args, **kwargs)
        future: Future[T] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        if self._threads is not None:
            self._threads.shutdown(wait, cancel_futures=cancel_futures)

    def in_order(self, jobs: Iterable[tuple[Callable[[], T], int]]) -> Iterator[T]:
        """Run jobs, each given with the bytes it will hold, and yield their results in order."""
        queue: Queue[T] = Queue(self.depth, self.memory_bytes // 4)
        return queue.results((self.submit(job), nbytes) for job, nbytes in jobs)


class Queue(Generic[T]):
    """Jobs in flight, oldest first, bounded in number and in bytes.

    It is kept full: workers would run dry while the caller handled a burst of results.
    """

    def __init__(self, depth: int, budget_bytes: int) -> None:
        self._depth = depth
        self._budget_bytes = budget_bytes
        self._held_bytes = 0
        self._futures: deque[tuple[Future[T], int]] = deque()

    def put(self, future: Future[T], nbytes: int) -> None:
        self._futures.append((future, nbytes))
        self._held_bytes += nbytes

    def ready(self, *, finished: bool = False, drain: bool = False) -> Iterator[T]:
        """As many results as it takes to get back within bounds, and with ``finished`` any that are so."""
        while self._futures and (
            drain
            or (finished and self._futures[0][0].done())
            or len(self._futures) > self._depth
            or self._held_bytes > self._budget_bytes
        ):
            self._held_bytes -= self._futures[0][1]
            yield self._futures.popleft()[0].result()

    def results(self, futures: Iterable[tuple[Future[T], int]]) -> Iterator[T]:
        """Pull futures only as there is room for them.

        Where they are slow to come, results do not wait for more, or they would miss a checkpoint.
        """
        try:
            asked = time.monotonic()
            for item in futures:
                self.put(*item)
                del item  # or its result would stay alive while the next job is made
                yield from self.ready(finished=time.monotonic() - asked > _SLOW_SECONDS)
                asked = time.monotonic()
            yield from self.ready(drain=True)
        finally:
            for future, _ in self._futures:
                future.cancel()
