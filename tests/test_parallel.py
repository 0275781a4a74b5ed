"""The bounded queue between the caller and its workers."""

import time
from concurrent.futures import Future

import pytest

from h5pack.parallel import Queue


@pytest.mark.parametrize(("pause", "most"), [(0, 3), (0.06, 0)])
def test_results_keep_their_order_and_do_not_wait_for_a_slow_source(pause, most):
    made = []

    def finished_jobs():
        for number in range(6):
            time.sleep(pause)
            made.append(number)
            future = Future()
            future.set_result(number)
            yield future, 10

    seen = [(number, made[-1]) for number in Queue(100, 30).results(finished_jobs())]
    assert [number for number, _ in seen] == made
    assert all(latest - number <= most for number, latest in seen)
