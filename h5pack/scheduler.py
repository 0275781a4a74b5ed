"""The one scheduler: it runs tasks on worker threads, and hands their results to the caller in order.

A task is a generator of steps, such as the blocks of one file. Workers take turns to call `next` on it
("drawing" a step), and then run the steps in parallel. The caller does only what must be done in order,
and leaves the rest to the workers as "chores", such as encoding and writing the rows.
"""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

from h5pack import system
from h5pack.errors import UsageError
from h5pack.signals import uninterrupted
from h5pack.units import MIB, parse_size

T = TypeVar("T")
Work: TypeAlias = Callable[[], None]

DEFAULT_MEMORY = "512M"

_STEPS_PER_WORKER = 4
# How long a run that has failed, or was interrupted, waits for steps that are still running.
_PATIENCE_AFTER_ERROR_SECONDS = 5.0
_PATIENCE_AFTER_SIGNAL_SECONDS = 0.3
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


@dataclass(frozen=True, slots=True)
class Step(Generic[T]):
    """Work that any thread may do, and the decoded bytes that its result holds until it is used."""

    run: Callable[[], T]
    nbytes: int = 0

    @classmethod
    def done(cls, result: T, nbytes: int = 0) -> Step[T]:
        """A step that only returns a result which is already computed."""
        return cls(lambda: result, nbytes)


@dataclass(frozen=True, slots=True)
class Task(Generic[T]):
    """A generator of steps, and the bytes that the generator itself holds, such as a loaded pickle."""

    steps: Generator[Step[T]]
    nbytes: int = 0
    #: Drawing a step is real work, so other workers should start on later tasks and not wait their turn.
    slow: bool = False


class Scheduler:
    """Worker threads, and the memory that they may fill. With one worker, the caller's thread does it all."""

    def __init__(self, workers: int | None = None, memory: str | int = DEFAULT_MEMORY) -> None:
        self.workers = usable_cores() if workers is None else workers
        self.memory_bytes = parse_size(memory, "--memory")
        if self.workers < 1:
            raise UsageError(f"--workers must be at least 1, not {workers}")
        if self.memory_bytes < MIB:
            raise UsageError(f"--memory must be at least 1M, not {memory}; without a suffix it counts bytes")
        self._lock = threading.Lock()
        self._work_waits = threading.Condition(self._lock)
        self._work_ended = threading.Condition(self._lock)
        self._threads = 0
        self._closed = False
        self._offered: list[_Queue] = []
        self._chores: deque[Work] = deque()
        self._running_chores = 0
        self._chore_error: BaseException | None = None

    def __enter__(self) -> Scheduler:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            self._work_waits.notify_all()

    def results(self, tasks: Iterable[Task[T]], alone: Callable[[], bool] = bool) -> Generator[T]:
        """The result of every step, in order. The first error in that order is raised in its place.

        The calling thread does the first step itself, and every further one while ``alone()`` is true.
        """
        with self._queue(tasks) as queue:
            while slot := self._next_slot(queue):
                yield slot.result()
                if queue in self._offered:
                    continue
                if self.workers == 1 or alone():
                    self.finish_chores()
                    continue
                with self._lock:
                    self._offered.insert(0, queue)  # a nested queue goes first, as the outer one waits for it

    def in_order(self, jobs: Iterable[tuple[Callable[[], T], int]]) -> Generator[T]:
        """Run (function, bytes that its result holds) pairs in parallel, and yield the results in order."""
        return self.results([Task(Step(*job) for job in jobs)])

    # Chores: work that the caller leaves behind, such as encoding. They start in order, before any step.

    def defer(self, chore: Work) -> None:
        """Queue a chore. The next free worker runs it before any step."""
        with self._lock:
            self._chores.append(chore)

    def hand_over_chores(self) -> None:
        """Outside `results`: wake workers for the chores, and do those that they cannot keep up with."""
        with self._lock:
            self._wake()
        self._do_chores(leaving=2 * (self.workers - 1))

    def finish_chores(self) -> None:
        """Do every chore or wait for it. Once a chore has failed, this always raises its error."""
        while self._chores or self._running_chores:
            self._do_chores(leaving=0)
            with self._lock:
                self._work_ended.wait_for(lambda: self._chores or not self._running_chores)
        self.check_chores()

    def check_chores(self) -> None:
        """Raise the error of a chore that has failed."""
        if self._chore_error is not None:
            raise self._chore_error

    def drop_chores(self) -> None:
        """Forget the chores that have not started, and wait for the others."""
        with self._lock:
            while self._chores or self._running_chores:
                self._chores.clear()
                self._work_ended.wait_for(lambda: self._chores or not self._running_chores)

    def _do_chores(self, *, leaving: int) -> None:
        while len(self._chores) > leaving:
            with uninterrupted():
                with self._lock:
                    chore = self._claim_chore()
                if chore:
                    chore()

    def _claim_chore(self) -> Work | None:
        if not self._chores:
            return None
        self._running_chores += 1
        return partial(self._do_chore, self._chores.popleft())

    def _do_chore(self, chore: Work) -> None:
        try:
            chore()
        except BaseException as error:
            self._chore_error = self._chore_error or error
        with self._lock:
            self._running_chores -= 1
            self._work_ended.notify_all()

    # Threads. Each one that finds work wakes the next, so only as many start as there is work for.

    def _wake(self) -> None:
        if self.workers > max(self._threads, 1):
            self._threads += 1
            threading.Thread(target=self._serve, name=f"h5pack-{self._threads}", daemon=True).start()
        self._work_waits.notify()

    def _serve(self) -> None:
        while True:
            with self._lock:
                while not (work := self._claim()):
                    if self._closed:
                        return
                    self._work_waits.wait()
                self._wake()
            work()
            del work

    def _claim(self) -> Work | None:
        if chore := self._claim_chore():
            return chore
        return next(filter(None, (queue.claim() for queue in self._offered)), None)

    def _next_slot(self, queue: _Queue) -> _Slot | None:
        """Wait for the queue's next result. This thread runs steps too, unless workers have just that one."""
        while True:
            with self._lock:
                queue.release()
                if queue in self._offered:
                    self._wake()
                helps = self._offered != [queue]
                while not (slot := queue.take()) and not (work := queue.claim() if helps else None):
                    if queue.finished:
                        return None
                    self._work_ended.wait(system.LONGEST_WAIT_SECONDS)
            if slot:
                return slot
            assert work is not None
            work()

    @contextmanager
    def _queue(self, tasks: Iterable[Task[Any]]) -> Iterator[_Queue]:
        depth = _STEPS_PER_WORKER * self.workers
        queue = _Queue(iter(tasks), depth, self.memory_bytes // 2, self._work_ended, self._work_waits)
        patience = _PATIENCE_AFTER_ERROR_SECONDS
        try:
            yield queue
        except BaseException as error:
            if not isinstance(error, Exception | GeneratorExit):
                patience = _PATIENCE_AFTER_SIGNAL_SECONDS
            raise
        finally:
            with self._lock:
                self._offered = [other for other in self._offered if other is not queue]
                queue.finished = True
                self._work_ended.wait_for(lambda: queue.busy <= {threading.get_ident()}, patience)
            queue.close()


@dataclass(eq=False, slots=True)
class _Slot:
    """The place in the order of one step's result."""

    nbytes: int
    filled: bool = False
    value: Any = None
    error: BaseException | None = None

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        value, self.value = self.value, None
        return value


@dataclass(eq=False, slots=True)
class _OpenTask:
    task: Task[Any]
    slots: deque[_Slot] = field(default_factory=deque)
    started: bool = False
    drawing: bool = False
    ended: bool = False


class _Queue:
    """The tasks of one run that are under way, oldest first. Public methods need the scheduler's lock."""

    def __init__(
        self,
        tasks: Iterator[Task[Any]],
        depth: int,
        budget_bytes: int,
        work_ended: threading.Condition,
        work_waits: threading.Condition,
    ) -> None:
        self.finished = False
        #: The threads that are at work for this queue.
        self.busy: set[int] = set()
        self._tasks: Iterator[Task[Any]] | None = tasks
        self._depth = depth
        self._budget_bytes = budget_bytes
        self._held_bytes = 0
        self._work_ended = work_ended
        self._work_waits = work_waits
        self._open: deque[_OpenTask] = deque()
        self._opening = False
        self._taken: _Slot | None = None

    def take(self) -> _Slot | None:
        """The next result in order, if it is there. It keeps its place and its bytes until `release`."""
        slots = self._open[0].slots if self._open else None
        if self._taken or not slots or not slots[0].filled:
            return None
        self._taken = slots[0]
        return self._taken

    def release(self) -> None:
        """Free the place and the bytes of the result that `take` gave."""
        if self._taken:
            self._held_bytes -= self._open[0].slots.popleft().nbytes
            self._taken = None
            self._tidy()

    def _tidy(self) -> None:
        """Forget the tasks that are finished, and set `finished` if none is left."""
        while self._open and self._open[0].ended and not self._open[0].slots:
            self._open.popleft()
        self.finished |= not self._open and self._tasks is None

    def claim(self) -> Work | None:
        """The next work that memory allows: a step, else opening another task."""
        work = None if self.finished else self._choose()
        if work is None:
            return None
        self.busy.add(threading.get_ident())
        return partial(self._do, work)

    def _choose(self) -> Work | None:
        for each in self._open:
            if each.ended or (each.drawing and each.task.slow):
                continue
            if each.drawing or not self._has_room(each):
                return None
            if not each.started:
                self._held_bytes += each.task.nbytes
            each.started = each.drawing = True
            return partial(self._step, each)
        if self._tasks is None or self._opening or len(self._open) >= self._depth:
            return None
        self._opening = True
        return partial(self._open_task, self._tasks)

    def _has_room(self, each: _OpenTask) -> bool:
        """Whether memory allows another step. The oldest task has its own budget, as all others wait."""
        if each is self._open[0]:
            own_bytes = sum(slot.nbytes for slot in each.slots)
            return len(each.slots) < self._depth and own_bytes < self._budget_bytes // 2
        return self._held_bytes + (0 if each.started else each.task.nbytes) <= self._budget_bytes

    def _do(self, work: Work) -> None:
        try:
            work()
        finally:
            with self._work_ended:
                self.busy.discard(threading.get_ident())
                self._tidy()
                self._work_ended.notify_all()

    def _open_task(self, tasks: Iterator[Task[Any]]) -> None:
        try:
            task = next(tasks, None)
        except Exception as error:
            task = Task(Step(partial(_raise, each)) for each in [error])
        with self._work_ended:
            self._opening = False
            if task is None:
                self._tasks = None
            else:
                self._open.append(_OpenTask(task))

    def _step(self, each: _OpenTask) -> None:
        try:
            step = next(each.task.steps, None)
        except Exception as error:
            step = Step(partial(_raise, error))
        slot = _Slot(step.nbytes if step else 0)
        with self._work_ended:
            each.drawing, each.ended = False, step is None
            if step is None:
                self._held_bytes -= each.task.nbytes
                return
            each.slots.append(slot)
            self._held_bytes += slot.nbytes
            self._work_waits.notify()
        if self.finished:
            each.task.steps.close()
            return
        try:
            slot.value = step.run()
        except Exception as error:
            slot.error = error
        slot.filled = True

    def close(self) -> None:
        """Close the generators, and so their files. One that is still being drawn is closed by its worker."""
        for generator in (*(each.task.steps for each in list(self._open)), self._tasks):
            if isinstance(generator, Generator):
                with suppress(ValueError):  # it is running
                    generator.close()


def _raise(error: BaseException) -> None:
    raise error
