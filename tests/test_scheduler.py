"""The scheduler's promises: order, the first error, the memory budget, and chores."""

import random
import threading
import time
from contextlib import closing
from functools import partial

import pytest

from h5pack.scheduler import Scheduler, Step, Task

WORKERS = [1, 2, 7]


def run(scheduler, tasks, use):
    with closing(scheduler.results(tasks)) as results:
        for result in results:
            use(result)


def slowly(value):
    time.sleep(random.Random(str(value)).random() / 1000)
    if isinstance(value, Exception):
        raise value
    return value


def tasks_of(values, nbytes=0):
    return [
        Task((Step(partial(slowly, each), nbytes) for each in own), slow=n % 2)
        for n, own in enumerate(values)
    ]


@pytest.mark.parametrize("workers", WORKERS)
def test_results_come_in_order(workers):
    values = [[(task, step) for step in range(task % 5)] for task in range(60)]
    with Scheduler(workers) as scheduler:
        assert list(scheduler.results(tasks_of(values))) == [each for own in values for each in own]


@pytest.mark.parametrize("workers", WORKERS)
def test_the_first_error_in_order_is_raised_and_nothing_after_it_is_committed(workers):
    seen = []
    with Scheduler(workers) as scheduler, pytest.raises(KeyError):
        run(scheduler, tasks_of([[0, 1, 2], [3, KeyError()], [ValueError()], [4]]), seen.append)
    assert seen == [0, 1, 2, 3]


def test_steps_of_one_task_run_side_by_side():
    together = threading.Barrier(3, timeout=30)
    steps = (Step(work) for work in [int, together.wait, together.wait, together.wait])
    seen = []
    with Scheduler(3) as scheduler:
        run(scheduler, [Task(steps)], seen.append)
    assert sorted(seen) == [0, 0, 1, 2]


def test_a_slow_commit_holds_the_workers_within_memory():
    step_bytes, made, ahead = 100_000, [], []

    def commit(number):
        time.sleep(0.002)
        ahead.append(len(made) - number)

    def steps(task):
        for number in range(10 * task, 10 * task + 10):
            made.append(number)
            yield Step.done(number, step_bytes)

    with Scheduler(4, 2_000_000) as scheduler:
        run(scheduler, (Task(steps(task), slow=True) for task in range(10)), commit)
    assert 2 < max(ahead) <= 2_000_000 // step_bytes


@pytest.mark.parametrize("workers", WORKERS)
def test_the_files_of_unfinished_tasks_are_closed(workers):
    opened = set()

    def steps(task):
        opened.add(task)
        try:
            while True:
                yield Step.done(task)
        finally:
            opened.remove(task)

    with Scheduler(workers) as scheduler, pytest.raises(ZeroDivisionError):
        counts = iter(range(20, -1, -1))
        run(scheduler, (Task(steps(task), slow=True) for task in range(9)), lambda _: 1 / next(counts))
    assert not opened


@pytest.mark.parametrize("workers", WORKERS)
def test_chores_are_all_done_and_a_failed_one_is_never_forgotten(workers):
    done = []
    with Scheduler(workers) as scheduler:
        run(scheduler, tasks_of([range(40)]), lambda value: scheduler.defer(partial(done.append, value)))
        scheduler.finish_chores()
        assert sorted(done) == list(range(40))
        scheduler.defer(partial(slowly, OSError("full")))
        for _ in range(2):
            with pytest.raises(OSError, match="full"):
                scheduler.finish_chores()
