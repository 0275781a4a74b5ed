"""One input file: what it is called, and how to get at its bytes."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from h5pack.errors import DataError
from h5pack.files.compression import COMPRESSION_SUFFIXES
from h5pack.files.stream import PieceReader, RawFile, Stream, unreadable

__all__ = ["STDIN", "Origin", "Pipe", "Source", "Stream", "format_suffix"]

STDIN = "-"


def format_suffix(path: str) -> str:
    """The lower-case extension under any that stand for compression: ``.csv`` for ``A.CSV.gz``."""
    name = path.rpartition("/")[2].lower()
    while True:
        name, dot, extension = name.rpartition(".")
        if not name:
            return ""
        if dot + extension not in COMPRESSION_SUFFIXES:
            return dot + extension


class Origin:
    """Where the bytes are of a source that is not a regular local file."""

    #: Each read waits for a network, so that several should run at once.
    is_remote = False

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        raise NotImplementedError

    def read(self, source: Source) -> bytes:
        with self.open(source, peek_only=False) as raw:
            return raw.read() or b""


@dataclass(slots=True)
class Source:
    """A file, pipe, archive member or remote object. It holds no open file, and can be pickled."""

    #: As shown and stored: ``-`` for stdin, ``a.zip/in.csv``, a URL without credentials or query.
    path: str
    #: The bytes on disk, or -1 if unknown.
    size: int
    #: -1 if unknown. For members and remote files, any number that changes with the content.
    mtime_ns: int
    #: The raw bytes, if they have been fetched.
    data: bytes | None = field(default=None, repr=False)
    #: Given by name, not found in a folder or an archive.
    named: bool = True
    origin: Origin | None = field(default=None, repr=False, compare=False)

    @property
    def is_pipe(self) -> bool:
        return isinstance(self.origin, Pipe)

    @property
    def is_local(self) -> bool:
        """A regular file that any process can open by `path`."""
        return self.origin is None

    @property
    def suffix(self) -> str:
        return format_suffix(self.path)

    def read_bytes(self) -> bytes:
        """All the raw bytes, still compressed if the file is."""
        if self.data is not None:
            return self.data
        try:
            if self.origin is not None:
                return self.origin.read(self)
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                data = os.read(descriptor, self.size + 1)
                if len(data) != self.size:  # the file has changed, or is too long for one read
                    data += io.FileIO(descriptor, closefd=False).readall()
                return data
            finally:
                os.close(descriptor)
        except OSError as error:
            raise unreadable(error, self.path) from error

    def open(self, *, peek_only: bool = False) -> Stream:
        """With ``peek_only``, a pipe keeps what is read and gives it again when next opened."""
        raw: RawFile
        try:
            if self.data is not None:
                raw = io.BytesIO(self.data)
            elif self.origin is not None:
                raw = self.origin.open(self, peek_only=peek_only)
            else:
                raw = io.FileIO(self.path)
        except OSError as error:
            raise unreadable(error, self.path) from error
        return Stream(raw, self.path, self.size)


class Pipe(Origin):
    """Stdin or a FIFO. It is opened at the first read, and can be read only once and in this process."""

    def __init__(self, *, spent: bool = False) -> None:
        self._spent = spent
        self._file: Any = None
        self._owned = False
        self._kept = bytearray()

    def __getstate__(self) -> dict[str, Any]:
        return vars(Pipe(spent=True))

    def __del__(self) -> None:
        self.close()

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        if self._spent:
            raise DataError("a pipe can be read only once; save the data to a file first", path=source.path)
        self._spent = not peek_only
        if self._file is None:
            self._connect(source.path)
        return _PipeReader(self, keep=peek_only)

    def _connect(self, path: str) -> None:
        if path == STDIN and sys.stdin is None:
            raise DataError("stdin is closed", path=path)
        try:
            self._file = io.FileIO(sys.stdin.fileno(), closefd=False) if path == STDIN else io.FileIO(path)
            self._owned = True
        except io.UnsupportedOperation:  # the caller has put a buffer in the place of stdin
            self._file = sys.stdin.buffer
        with suppress(ImportError, AttributeError, OSError):
            import fcntl

            os.set_blocking(self._file.fileno(), True)  # or "nothing yet" would pass for the end
            fcntl.fcntl(self._file, fcntl.F_SETPIPE_SZ, 1 << 20)  # sixteen times fewer reads

    def read_at(self, position: int, limit: int, *, keep: bool) -> bytes:
        if position < len(self._kept):
            return bytes(memoryview(self._kept)[position : position + limit])
        piece: bytes = self._file.read(min(limit, 1 << 20))
        if keep:
            self._kept += piece
        else:
            self._kept.clear()
        return piece

    def close(self) -> None:
        if self._owned:
            self._file.close()


class _PipeReader(PieceReader):
    def __init__(self, pipe: Pipe, *, keep: bool) -> None:
        super().__init__()
        self._pipe = pipe
        self._keep = keep

    def read_piece(self, limit: int) -> bytes:
        return self._pipe.read_at(self.position, limit, keep=self._keep)

    def close(self) -> None:
        if not self._keep:
            self._pipe.close()
        super().close()
