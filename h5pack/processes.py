"""Worker processes, for work that holds the GIL.

Each is a fresh interpreter. A fork would inherit locks whose threads are gone, and `multiprocessing` would
run the caller's ``__main__`` again and refuse to start from a daemon process.
"""

from __future__ import annotations

import os
import pickle
import random
import subprocess
import sys
import threading
from multiprocessing.connection import Pipe
from typing import Any

from h5pack import system
from h5pack.errors import H5packError

_START = "import sys; sys.path[:] = sys.argv[3:]; from h5pack.processes import serve; serve(*sys.argv[1:3])"


class Unsendable(Exception):
    """A function cannot be rebuilt in another process."""


class WorkerDied(H5packError):
    """A worker process ended without an answer."""


class Process:
    """Calls one pickled function in a child process, which ends when this one does."""

    def __init__(self, pickled_function: bytes, folder: str | None = None) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            handle = theirs.fileno()
            self._child = subprocess.Popen(
                [sys.executable, "-c", _START, str(handle), str(os.getpid()), *map(os.fspath, sys.path)],
                stdin=subprocess.PIPE,
                cwd=folder,
                **system.child_options(handle),
            )
        self._pickled_function: bytes | None = pickled_function

    def __call__(self, *arguments: Any) -> Any:
        """The function's result. What it raises is raised here."""
        try:
            if self._pickled_function is not None:
                self._connection.send_bytes(self._pickled_function)
                self._pickled_function = None
            self._connection.send(arguments)
            error, result = self._connection.recv()
        except (EOFError, OSError):
            raise WorkerDied(
                "a worker process died, most likely for lack of memory or in a transform's native code; "
                "fewer --workers need less memory"
            ) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """End the process at once, whatever it is doing."""
        self._child.kill()
        self._child.communicate()


class Processes:
    """Calls one function in child processes: one for each thread that is calling at a time."""

    def __init__(self, pickled_function: bytes) -> None:
        self._pickled_function = pickled_function
        self._lock = threading.Lock()
        self._all: list[Process] | None = []
        self._idle: list[Process] = []

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            if self._all is None:
                raise WorkerDied("the worker processes have been stopped")
            if not self._idle:
                self._all.append(Process(self._pickled_function))
                self._idle.append(self._all[-1])
            process = self._idle.pop()
        try:
            return process(*arguments)
        finally:
            self._idle.append(process)

    def close(self) -> None:
        with self._lock:
            processes, self._all = self._all or [], None
        for process in processes:
            process.close()


def serve(handle: str, parent: str) -> None:
    """The child's side: take the function, and then answer calls."""
    threading.Thread(target=_exit_with_parent, args=[int(parent)], daemon=True).start()
    connection = system.child_connection(int(handle))
    try:
        function = _load(connection.recv_bytes())
        while True:
            arguments = connection.recv()
            try:
                answer = None, function(*arguments)
            except Exception as error:
                answer = error, None  # type: ignore[assignment]
            sys.stdout.flush()  # this process ends by being killed, which would lose what a transform printed
            connection.send_bytes(pickle.dumps(answer, pickle.HIGHEST_PROTOCOL))
    except (EOFError, OSError):
        os._exit(1)


def _load(pickled_function: bytes) -> Any:
    """Unpickle the function, and reseed random numbers. If it cannot load, each call raises `Unsendable`."""
    try:
        function = pickle.loads(pickled_function)
    except Exception as error:
        reason = str(error)

        def function(*_: object) -> None:
            raise Unsendable(reason)

    # A module that seeds these when it is imported would give every process the same numbers.
    random.seed()
    for module in ("numpy.random", "torch"):
        if module in sys.modules:
            sys.modules[module].seed()
    return function


def _exit_with_parent(parent: int) -> None:
    system.wait_for_parent(parent)
    os._exit(1)
