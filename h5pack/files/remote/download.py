"""Reading a remote source: whole, by ranges, or as one long answer."""

from __future__ import annotations

import io
import zlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial

from h5pack.files.fetching import concurrently
from h5pack.files.remote.clients import Client, File, connect
from h5pack.files.remote.retries import Changed, ShortRead
from h5pack.files.source import Origin, Source
from h5pack.files.stream import PieceReader, RawFile
from h5pack.files.urls import Access
from h5pack.units import MIB

_FIRST_BLOCK_BYTES = MIB // 4
_LARGEST_BLOCK_BYTES = 4 * MIB
_AHEAD_BYTES = 16 * MIB


@dataclass
class Remote(Origin):
    access: Access
    is_remote = True

    def read(self, source: Source) -> bytes:
        return connect(source.path, self.access).read(_file_of(source)) if source.size else b""

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        if 0 <= source.size <= _FIRST_BLOCK_BYTES:
            return io.BytesIO(self.read(source))
        client = connect(source.path, self.access)
        if source.size > 0 and (not self.access.is_http or client.probe(source.path)[1]):
            return _Ranges(client, _file_of(source))
        return _Download(client, _file_of(source))


def _file_of(source: Source) -> File:
    return File(source.path, source.size, source.mtime_ns)


class _Ranges(PieceReader):
    """Reads in blocks. While the reading is in order they grow, and then several are fetched at once."""

    def __init__(self, client: Client, file: File) -> None:
        super().__init__(file.size)
        self._client = client
        self._file = file
        self._block = memoryview(b"")
        self._block_start = 0
        self._ahead: Iterator[memoryview] | None = None

    def seekable(self) -> bool:
        return True

    def read_piece(self, limit: int) -> bytes:
        if self.position >= self.size:
            return b""
        offset = self.position - self._block_start
        if not 0 <= offset < len(self._block):
            self._block = self._next_block(limit, in_order=offset == len(self._block))
            self._block_start, offset = self.position, 0
        return bytes(self._block[offset : offset + limit])

    def _next_block(self, limit: int, *, in_order: bool) -> memoryview:
        ahead, self._ahead = self._ahead, None
        read, rest = partial(self._client.read_range, self._file), range(self.position, self.size)
        length = _LARGEST_BLOCK_BYTES
        if not in_order or len(self._block) < length:
            grown = 4 * len(self._block) if in_order else 0
            return read(rest[: min(max(limit, _FIRST_BLOCK_BYTES, grown), length)])
        if ahead is None:
            spans = (rest[start : start + length] for start in range(0, len(rest), length))
            ahead = concurrently(((partial(read, span), length) for span in spans), _AHEAD_BYTES)
        block = next(ahead)
        self._ahead = ahead
        return block

    def close(self) -> None:
        self._ahead = None
        super().close()


class _Download(PieceReader):
    """One answer from start to end, from a server without ranges.

    After a break it is begun again, and goes on only if it starts with the bytes that were read before.
    """

    def __init__(self, client: Client, file: File) -> None:
        super().__init__(file.size)
        self._client = client
        self._path = file.path
        self._pieces: Generator[bytes, None, None] | None = None
        self._unread = b""
        self._crc = 0

    def read_piece(self, limit: int) -> bytes:
        if not self._unread:
            self._unread = self._client.retry(self._path, self._next_piece)
        piece, self._unread = self._unread[:limit], self._unread[limit:]
        self._crc = zlib.crc32(piece, self._crc)
        return piece

    def _next_piece(self) -> bytes:
        pieces, self._pieces = self._pieces or self._resume(), None
        piece = next(pieces, b"")
        if not piece and self.size not in (-1, self.position):
            raise ShortRead(self.position, self.size)
        self._pieces = pieces
        return piece

    def _resume(self) -> Generator[bytes, None, None]:
        behind, crc = self.position, 0
        for piece in self._client.stream(self._path):
            if behind:
                known, piece = piece[:behind], piece[behind:]
                behind, crc = behind - len(known), zlib.crc32(known, crc)
                if not behind and crc != self._crc:
                    raise Changed(path=self._path)
            if piece:
                yield piece
        if behind:
            raise ShortRead(self.position - behind, self.position)

    def close(self) -> None:
        self._pieces = None  # which hangs up
        super().close()
