"""The one file object that every reader gets, whatever the bytes come from and however they are packed."""

from __future__ import annotations

import io
from typing import Any, TypeAlias

from isal import isal_zlib

from h5pack.errors import DataError
from h5pack.files.compression import MAGIC_BYTES, Unpacker, detect_compression

#: A binary file whose reads may be short, and are empty only at the end.
RawFile: TypeAlias = "io.RawIOBase | io.BufferedIOBase"

_BUFFER_BYTES = 32 << 10
# A damaged header can ask for any length: memory is claimed only as the bytes arrive.
_LARGEST_READ_BYTES = 16 << 20


def unreadable(error: OSError, path: str) -> DataError:
    """The system's complaint about a source, as an error that names it."""
    if isinstance(error, FileNotFoundError):
        return DataError("the file has vanished since it was listed", path=path)
    return DataError(f"cannot be read: {error.strerror or error}", path=path)


class Stream(io.BufferedIOBase):
    """A source's decompressed bytes. Reads are short only at the end. For one thread at a time.

    It owns ``raw``, and raises `DataError` for whatever goes wrong there.
    """

    def __init__(self, raw: RawFile, path: str, size: int = -1) -> None:
        self._raw = raw
        self._path = path
        self._size = size
        self._unpacker: Unpacker | None = None
        self._buffer = b""
        self._start = 0  # of what is unread in the buffer
        self._position = 0
        self._crc = 0
        self._ended = False
        try:
            codec = detect_compression(self.peek(MAGIC_BYTES))
        except BaseException:
            self.close()
            raise
        if codec:
            self._unpacker = Unpacker(codec, self._buffer, self._pull_raw, path)
            self._buffer, self._ended = b"", False

    def __enter__(self) -> Stream:
        return self

    def close(self) -> None:
        if self._unpacker:
            self._unpacker.close()
        self._buffer, self._start = (
            self._buffer[self._start : self._start + 1],
            0,
        )  # crc32 asks if any is left
        self._raw.close()
        super().close()

    @property
    def compressed(self) -> bool:
        return self._unpacker is not None

    @property
    def raw_position(self) -> int:
        """How many of the bytes on disk have been consumed."""
        return self._unpacker.position if self._unpacker else self._position

    def prefix_crc32(self) -> int:
        """The CRC-32 of the first `raw_position` raw bytes; -1 after a seek to anywhere but the start."""
        return self._unpacker.crc if self._unpacker else self._crc

    def crc32(self) -> int:
        """The CRC-32 of all raw bytes if they were read to the end in order, else -1."""
        whole = self._ended or self.raw_position == self._size
        if self._unpacker is None and self._start < len(self._buffer):
            whole = False
        return self.prefix_crc32() if whole else -1

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._unpacker is None and self._raw.seekable()

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_CUR:
            offset, whence = self._position + offset, io.SEEK_SET
        if whence == io.SEEK_SET and offset == self._position:
            return offset
        if not self.seekable():
            raise io.UnsupportedOperation(f"{self._path} can only be read from start to end")
        start = self._start + offset - self._position
        # A buffer that is used up may be stale, as large reads go past it.
        if whence == io.SEEK_SET and self._start < len(self._buffer) and 0 <= start <= len(self._buffer):
            self._start, self._position = start, offset
        else:
            self._position = self._raw.seek(offset, whence)
            self._buffer, self._start, self._ended = b"", 0, False
        self._crc = -1 if self._position else 0
        return self._position

    def peek(self, size: int = 1, /) -> bytes:
        """The next ``size`` bytes, or all that are left, without consuming them."""
        self._fill(size)
        return self._buffer[self._start : self._start + size]

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and 0 <= size <= _BUFFER_BYTES:
            self._fill(size)
            return self._from_buffer(size)
        wanted = 1 << 62 if size is None or size < 0 else size
        pieces = [self._from_buffer(wanted)]
        wanted -= len(pieces[0])
        while wanted and (piece := self._pull(min(wanted, _LARGEST_READ_BYTES))):
            self._count(piece)
            pieces.append(piece)
            wanted -= len(piece)
        return b"".join(filter(None, pieces))

    read1 = read

    def readinto(self, buffer: Any, /) -> int:
        if not memoryview(buffer).nbytes:
            return 0
        view = memoryview(buffer).cast("B")
        if len(view) <= _BUFFER_BYTES:
            self._fill(len(view))
        piece = self._from_buffer(len(view))
        filled = len(piece)
        view[:filled] = piece
        while filled < len(view) and (count := self._pull_into(view[filled:])):
            self._count(view[filled : filled + count])
            filled += count
        return filled

    def readline(self, size: int | None = -1, /) -> bytes:
        wanted = 1 << 62 if size is None or size < 0 else size
        pieces: list[bytes] = []
        while wanted and self.peek(1):
            end = self._buffer.find(b"\n", self._start)
            pieces.append(self._from_buffer(wanted if end < 0 else min(wanted, end + 1 - self._start)))
            wanted = 0 if end >= 0 else wanted - len(pieces[-1])
        return b"".join(pieces)

    def _count(self, consumed: bytes | memoryview) -> None:
        self._position += len(consumed)
        if self._unpacker is None and self._crc >= 0:
            self._crc = isal_zlib.crc32(consumed, self._crc)

    def _from_buffer(self, limit: int) -> bytes:
        piece = self._buffer[self._start : self._start + limit]
        self._start += len(piece)
        self._count(piece)
        return piece

    def _fill(self, size: int) -> None:
        missing = size - (len(self._buffer) - self._start)
        if missing <= 0 or self._ended:
            return
        pieces = [self._buffer[self._start :]]
        while missing > 0 and (piece := self._pull(min(max(missing, _BUFFER_BYTES), _LARGEST_READ_BYTES))):
            pieces.append(piece)
            missing -= len(piece)
        self._buffer, self._start = b"".join(filter(None, pieces)), 0

    def _pull(self, limit: int) -> bytes:
        if self._ended:
            return b""
        piece = self._unpacker.read(limit) if self._unpacker else self._pull_raw(limit)
        self._ended = not piece
        return piece

    def _pull_raw(self, limit: int) -> bytes:
        try:
            return self._raw.read(limit) or b""
        except OSError as error:
            raise unreadable(error, self._path) from error

    def _pull_into(self, view: memoryview) -> int:
        if self._unpacker or self._ended:
            piece = self._pull(min(len(view), 8 * _BUFFER_BYTES))  # small enough to be copied from the cache
            view[: len(piece)] = piece
            return len(piece)
        try:
            count = self._raw.readinto(view) or 0
        except OSError as error:
            raise unreadable(error, self._path) from error
        self._ended = not count
        return count


class PieceReader(io.RawIOBase):
    """A raw file for which only `read_piece` has to be written. With a ``size`` it can be made seekable."""

    def __init__(self, size: int = -1) -> None:
        self.size = size
        self.position = 0

    def read_piece(self, limit: int) -> bytes:
        """Up to ``limit`` bytes from ``position``; none only at the end."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1, /) -> bytes:
        if size < 0:
            return b"".join(iter(lambda: self.read(_LARGEST_READ_BYTES), b""))
        piece = self.read_piece(size) if size else b""
        self.position += len(piece)
        return piece

    def readinto(self, buffer: Any, /) -> int:
        piece = self.read(min(len(buffer), _LARGEST_READ_BYTES))
        buffer[: len(piece)] = piece
        return len(piece)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to {position}")
        self.position = position
        return position
