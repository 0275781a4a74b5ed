"""Holding signals back, so that a write is never left half recorded."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from h5pack import system


class _Relay(threading.local):
    """A signal handler that calls the program's own handlers or, inside `uninterrupted`, queues signals."""

    def __init__(self) -> None:
        self.handlers: dict[int, Any] | None = None
        self.depth = 0
        self.held: list[int] = []

    def __call__(self, number: int, frame: object) -> None:
        if self.depth:
            self.held.append(number)
        elif self.handlers:
            self.handlers[number](number, frame)


_relay = _Relay()


@contextmanager
def relaying_signals() -> Iterator[None]:
    """Install `_Relay` once for a whole run, so that each `uninterrupted` need not swap handlers.

    Signals are handled as before. A swap takes about as long as writing a chunk.
    """
    if _relay.handlers is not None or threading.current_thread() is not threading.main_thread():
        yield
        return
    found = {number: signal.getsignal(number) for number in system.STOPPING}
    handlers = _relay.handlers = {number: handler for number, handler in found.items() if callable(handler)}
    try:
        for number in handlers:
            signal.signal(number, _relay)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        _relay.handlers = None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay the signals that stop a program until the block ends. Only the main thread gets them."""
    with relaying_signals():
        _relay.depth += 1
        try:
            yield
        finally:
            _relay.depth -= 1
            if _relay.held and not _relay.depth:
                number, _relay.held = _relay.held[0], []
                _relay(number, None)
