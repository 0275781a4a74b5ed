"""One share of a cluster's work, in a process of its own.

A Dask worker's threads share one working folder and one GIL. A child process has the client's folder, so
that relative paths mean the same, and it ends when its worker does.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from contextlib import closing

from h5pack.errors import H5packError, Note
from h5pack.ingest.observer import Observer
from h5pack.ingest.pipeline import run_pipeline
from h5pack.ingest.plan import Plan
from h5pack.ingest.sink import Sink, open_destination
from h5pack.parallel import Workers


def run_share(pickled_plan: bytes, folder: str) -> list[Note] | BaseException:
    """Runs on a Dask worker. Returns the share's warnings, or its error."""
    if not os.path.isdir(folder):
        return H5packError(f"a Dask worker cannot see {folder}; all machines need the same shared storage")
    command = [sys.executable, "-m", __name__]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin is not None and child.stdout is not None
        pickle.dump(pickled_plan, child.stdin)
        child.stdin.flush()
        answer = child.stdout.read()
    if not answer:
        return H5packError(f"a share's process ended with code {child.returncode}; see its Dask worker's log")
    outcome: list[Note] | BaseException = pickle.loads(answer)
    return outcome


class _Collector(Observer):
    def announce(self, note: Note) -> None:
        """The client does that."""


def _convert(plan: Plan) -> list[Note] | BaseException:
    options, observer = plan.options, _Collector()
    try:
        with (
            Workers(options.workers, options.memory) as workers,
            open_destination(options) as destination,
            closing(Sink(destination, options, workers, observer)) as sink,
        ):
            run_pipeline(plan, sink, None, workers, observer)
    except H5packError as error:
        vars(error).pop("__notes__", None)
        return error
    return [note for note in observer.notes.values() if note.warning and note.topic != "resume"]


def _follow_worker() -> None:
    os.read(0, 1)  # returns when the worker's end of the pipe closes
    os._exit(1)


def _main() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # what a transform prints goes to the log
        plan = pickle.loads(pickle.load(sys.stdin.buffer))
        threading.Thread(target=_follow_worker, daemon=True).start()
        pickle.dump(_convert(plan), answer)


if __name__ == "__main__":
    _main()
