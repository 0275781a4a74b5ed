"""The exceptions h5pack raises, and the one place where a location becomes text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

_Error = TypeVar("_Error", bound="DataError")


class H5packError(Exception):
    """The base of every error that h5pack raises on purpose."""


class UsageError(H5packError, ValueError):
    """An option is wrong, whatever the data. The command line exits with 2."""


class StoreError(H5packError):
    """An HDF5 file cannot be read or written: it is damaged, in use, in the way or too new."""


class DataError(H5packError, ValueError):
    """Source data is bad. ``line`` counts from 1, as editors do, and ``row`` from 0, as NumPy does."""

    def __init__(
        self,
        problem: str,
        *,
        path: str | None = None,
        line: int | None = None,
        row: int | None = None,
        column: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = problem
        self.path = path
        self.line = line
        self.row = row
        self.column = column

    def within(self: _Error, path: str, *, lines: int = 0, rows: int = 0) -> _Error:
        """Place an error found in a piece of a file, after that many lines and rows, in the whole file."""
        self.path = self.path or path
        if self.line is not None:
            self.line += lines
        if self.row is not None:
            self.row += rows
        return self

    def __str__(self) -> str:
        place = [self.path] if self.path else []
        if self.line is not None:
            place.append(f"line {self.line}")
        if self.row is not None:
            place.append(f"row {self.row}")
        if self.column is not None:
            place.append(f"column {quote(self.column)}")
        return f"{', '.join(place)}: {self.problem}" if place else self.problem


class H5packWarning(UserWarning):
    """Something was guessed or passed over, and deserves a look."""


class Note(NamedTuple):
    """Something the user should know. Of notes with one ``topic``, only the first is shown."""

    topic: str
    text: str
    warning: bool = True


def quote(value: object, limit: int = 60) -> str:
    """A user's name or value, short and safe to print."""
    text = repr(str(value) if isinstance(value, str) else value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def quote_some(values: Iterable[object], limit: int = 6) -> str:
    """The first few of many names."""
    shown = [quote(value) for value in islice(values, limit + 1)]
    return ", ".join(shown[:limit] + ["..."] * (len(shown) > limit))


def describe_difference(missing: Sequence[str], extra: Sequence[str]) -> str:
    """``lacks 'a' and adds 'b', 'c'``."""
    faults = [(verb, names) for verb, names in (("lacks", missing), ("adds", extra)) if names]
    return " and ".join(f"{verb} {quote_some(names)}" for verb, names in faults)


def add_note(error: BaseException, note: str) -> None:
    """`BaseException.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
