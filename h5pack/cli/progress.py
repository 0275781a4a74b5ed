"""Progress on stderr: a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import sys
import time
from typing import Any

from h5pack.cli.terminal import say
from h5pack.errors import Note
from h5pack.ingest.summary import Observer
from h5pack.units import format_duration, format_size

_BAR_AFTER_SECONDS = 0.5
_LOG_EVERY_SECONDS = 30.0


class Progress(Observer):
    def __init__(self, *, quiet: bool) -> None:
        super().__init__()
        self._quiet = quiet
        self._on_terminal = sys.stderr.isatty()
        self._bar: Any = None
        self._stage = ""
        self._began = self._logged = time.perf_counter()
        self._first_bytes = self._done_bytes = 0

    def announce(self, note: Note) -> None:
        if note.warning or (note.topic == "resume" and not self._quiet):
            if self._bar is not None:
                self._bar.clear()
            say(f"h5pack: warning: {note.text}" if note.warning else f"h5pack: {note.text}")

    def progress(self, stage: str, done_bytes: int, total_bytes: int) -> None:
        if self._quiet:
            return
        now = time.perf_counter()
        if stage != self._stage or done_bytes < self._done_bytes:
            self._close_bar()
            self._stage, self._began, self._first_bytes = stage, now, done_bytes
        self._done_bytes = done_bytes
        if self._on_terminal:
            if self._bar is None and now - self._began >= _BAR_AFTER_SECONDS:
                from tqdm import tqdm

                self._bar = tqdm(
                    desc=stage,
                    total=total_bytes or None,
                    initial=done_bytes,
                    unit="B",
                    unit_scale=True,
                    leave=False,
                )
            if self._bar is not None:
                self._bar.update(done_bytes - self._bar.n)
        elif now - self._logged >= _LOG_EVERY_SECONDS and done_bytes > self._first_bytes:
            self._logged = now
            rate = (done_bytes - self._first_bytes) / (now - self._began)
            line = f"{stage}: {format_size(done_bytes)}, {format_size(rate)}/s"
            if total_bytes:
                left = format_duration((total_bytes - done_bytes) / rate)
                line += f", {done_bytes / total_bytes:.0%}, {left} left"
            say(line)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()
