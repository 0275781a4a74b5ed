"""How a conversion tells its caller what is going on."""

from __future__ import annotations

import warnings

from h5pack.errors import H5packWarning, Note


class Observer:
    """Warnings become `H5packWarning`. The command line prints them, and shows progress, in a subclass."""

    def __init__(self) -> None:
        self.notes: dict[str, Note] = {}

    def note(self, note: Note) -> None:
        if note.topic not in self.notes:
            self.notes[note.topic] = note
            self.announce(note)

    def announce(self, note: Note) -> None:
        if note.warning:
            warnings.warn(note.text, H5packWarning, stacklevel=2)

    def progress(self, stage: str, done_bytes: int, total_bytes: int) -> None:
        """``total_bytes`` is 0 if it is not known."""
