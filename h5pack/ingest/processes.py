"""Worker processes, for work that holds the GIL."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import warnings
from concurrent.futures import Future, ProcessPoolExecutor

from h5pack.files.source import Source
from h5pack.ingest.assembly import Assembler
from h5pack.ingest.pieces import Piece

_assembler: Assembler


class Processes:
    """Forked, so that they inherit the plan and any function at all as its transform."""

    def __init__(self, assembler: Assembler, count: int) -> None:
        context = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, context, _start, (assembler,))
        before = set(multiprocessing.active_children())
        with warnings.catch_warnings():
            # Python warns of forking beside threads. The children use none of the writer's threads or locks.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._pool.submit(int)
        self._children = set(multiprocessing.active_children()) - before

    def submit(self, units: list[list[Source]]) -> Future[list[Piece]]:
        return self._pool.submit(_convert, units)

    def close(self) -> None:
        for child in self._children:
            child.kill()  # a transform may be far from done, and nothing that it makes is wanted
        self._pool.shutdown(cancel_futures=True)


def _start(assembler: Assembler) -> None:
    global _assembler
    _assembler = assembler
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _convert(units: list[list[Source]]) -> list[Piece]:
    return _assembler.convert_units(units)
