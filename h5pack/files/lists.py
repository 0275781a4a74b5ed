"""``@list`` arguments, which name further sources."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from h5pack.errors import DataError
from h5pack.files.source import STDIN, Pipe, Source
from h5pack.files.urls import redact

_LONGEST_LINE_BYTES = 1 << 16


def expand_lists(arguments: Sequence[str]) -> Iterator[str]:
    """The arguments, with the lines of each list in its place."""
    for argument in arguments:
        if argument.startswith("@") and (os.path.exists(argument[1:]) or not os.path.lexists(argument)):
            yield from _read_list(argument[1:])
        else:
            yield argument


def _read_list(path: str) -> Iterator[str]:
    if path != STDIN and not os.path.exists(path):
        raise DataError("no such list of files", path=redact(path))
    with Source(path, -1, -1, origin=Pipe() if path == STDIN else None).open() as stream:
        if stream.peek(3) == b"\xef\xbb\xbf":
            stream.read(3)
        # A list from `find -print0` has NULs, and then its names may hold newlines.
        separator = b"\0" if b"\0" in stream.peek(_LONGEST_LINE_BYTES) else b"\n"
        rest = b""
        while block := stream.read(_LONGEST_LINE_BYTES) or (rest and separator):
            *lines, rest = (rest + block).split(separator)
            if len(rest) > _LONGEST_LINE_BYTES or (separator == b"\n" and b"\0" in block):
                raise DataError("this is not a list of paths, one a line", path=path)
            yield from (os.fsdecode(line.removesuffix(b"\r")) for line in lines if line.strip())
