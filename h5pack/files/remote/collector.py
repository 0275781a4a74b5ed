"""Waiting for a server while h5py holds its lock, which it does whenever it reads from a file object.

h5py needs that lock to free any of its objects too. If the garbage collector found one while it ran in a
thread that fetches, that thread would wait for the lock, and the lock's holder for that thread.
"""

from __future__ import annotations

import asyncio
import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

# Not empty during a collection. A built-in fills it, as a Python callback could be interrupted by a thread.
_COLLECTING: dict[str, object] = {}


def _note_end(phase: str, _: object, collecting: dict[str, object] = _COLLECTING) -> None:
    if phase == "stop":
        collecting.clear()


gc.callbacks.extend([_COLLECTING.__setitem__, _note_end])


@contextmanager
def collector_paused() -> Iterator[asyncio.AbstractEventLoop | None]:
    """Let no collection begin. If one has begun, give an event loop that it cannot be holding up.

    Only one thread at a time may enter, which h5py's lock sees to.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        if not _COLLECTING:
            yield None
            return
        # It runs only here, so that no collection ever begins in it.
        loop = _spare_loop(os.getpid())
        thread = threading.Thread(target=loop.run_forever, name="h5pack-fetch", daemon=True)
        thread.start()
        try:
            yield loop
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
    finally:
        if was_enabled:
            gc.enable()


@cache
def _spare_loop(process: int) -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()
