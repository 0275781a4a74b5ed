"""One input file: what it is called, and how to get at its bytes."""

from __future__ import annotations

import io
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from h5pack import system
from h5pack.errors import DataError
from h5pack.files.cold import ColdReader
from h5pack.files.names import format_suffix
from h5pack.files.stream import PieceReader, RawFile, Stream, unreadable
from h5pack.units import KIB, MIB

__all__ = ["STDIN", "ChangedError", "Held", "Origin", "Pipe", "Source", "Stream"]

STDIN = "-"

# A local file up to this size is read whole and closed when it is opened.
_SMALL_BYTES = 64 * KIB
# A longer read takes the plain way, as joining it from pieces would hold it in memory twice.
_JOINED_BYTES = 16 * MIB


class ChangedError(DataError):
    """A local source no longer has the size or time that it was listed with."""

    @classmethod
    def of(cls, path: str) -> ChangedError:
        return cls("the file changed during the run; run again once nothing is writing to it", path=path)


class Origin:
    """Where the bytes are of a source that is not a regular local file."""

    #: Each read waits for a network, so that several should run at once.
    is_remote = False
    #: The source lies in an archive.
    is_member = False
    #: It is unpacked from the start of its archive, so its neighbours are best read one after the other.
    is_sequential = False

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
    #: For a local file, a number made of its inode and the time of that inode's last change. Unlike
    #: ``mtime_ns`` no program can set it back, so an equal stamp shows that the file is unchanged. Else -1.
    stamp: int = field(default=-1, repr=False, compare=False)

    @classmethod
    def local(cls, path: str) -> Source:
        """A regular file as it is now."""
        try:
            status = os.stat(path)
        except OSError as error:
            raise unreadable(error, path) from error
        return cls(path, status.st_size, status.st_mtime_ns)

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
            return self.origin.read(self) if self.origin else self._read_local()
        except OSError as error:
            raise unreadable(error, self.path) from error

    def open(self, *, peek_only: bool = False, decompress: bool = True) -> Stream:
        """With ``peek_only``, a pipe keeps what is read and gives it again when next opened.

        Without ``decompress``, the stream gives the raw bytes of a compressed file.
        """
        return Stream(self.open_raw(peek_only=peek_only), self.path, self.size, decompress=decompress)

    def open_raw(self, *, peek_only: bool = False) -> RawFile:
        """The raw bytes, with no buffer and no checksum."""
        if self.data is not None:
            return io.BytesIO(self.data)
        try:
            if self.origin is not None:
                return self.origin.open(self, peek_only=peek_only)
            return io.BytesIO(self._read_local()) if 0 <= self.size <= _SMALL_BYTES else LocalFile(self)
        except OSError as error:
            raise unreadable(error, self.path) from error

    def check_unchanged(self, descriptor: int | None = None) -> None:
        """Raise `ChangedError` unless a local file is as it was listed.

        `open` and `read_bytes` do so after every read. It is for readers that open the path themselves.
        """
        if self.origin is not None:
            return
        try:
            status = os.stat(self.path if descriptor is None else descriptor)
        except OSError as error:
            raise unreadable(error, self.path) from error
        if self.size not in (-1, status.st_size) or self.mtime_ns not in (-1, status.st_mtime_ns):
            raise ChangedError.of(self.path)

    def _read_local(self) -> bytes:
        descriptor = system.open_descriptor(self.path)
        try:
            data = os.read(descriptor, self.size + 1)
            self.check_unchanged(descriptor)
            if len(data) != self.size:  # its size is unknown, or too large for one read
                data += io.FileIO(descriptor, closefd=False).readall()
                self.check_unchanged(descriptor)
            return data
        finally:
            os.close(descriptor)


class LocalFile(PieceReader):
    """Hands out no byte without checking that the file was still unchanged after it was read."""

    is_near = True
    _descriptor = -1
    _cold: ColdReader | None = None

    def __init__(self, source: Source) -> None:
        self._source = source
        self._descriptor = system.open_descriptor(source.path)
        super().__init__(source.size if source.size >= 0 else os.fstat(self._descriptor).st_size)
        self._cold = ColdReader(self._descriptor, self.size)

    def seekable(self) -> bool:
        return True

    def request(self) -> None:
        """Start reading the file round the page cache, as it will soon be read from start to end."""
        if self._cold:
            self._cold.request(0, self.size)

    def read_piece(self, limit: int) -> bytes:
        ready = self._cold.read(self.position, limit) if self._cold and limit <= _JOINED_BYTES else None
        piece = system.read_at(self._descriptor, limit, self.position) if ready is None else ready.tobytes()
        self._source.check_unchanged(self._descriptor)
        return piece

    def readinto(self, buffer: Any, /) -> int:
        count = self._cold and self._cold.read_into(self.position, buffer)
        count = count or system.read_into(self._descriptor, buffer, self.position)
        self._source.check_unchanged(self._descriptor)
        self.position += count
        return count

    def close(self) -> None:
        if self._cold:
            self._cold.close()
        descriptor, self._descriptor, self._cold = self._descriptor, -1, None
        if descriptor >= 0:
            os.close(descriptor)
        super().close()


class Held(Origin):
    """The bytes of a pipe, read into memory so that they can be read again."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        return io.BytesIO(self._data)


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
            system.prepare_pipe(self._file.fileno())
        except io.UnsupportedOperation:  # the caller has put a buffer in the place of stdin
            self._file = sys.stdin.buffer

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
