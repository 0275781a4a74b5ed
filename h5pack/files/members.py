"""Reading one member of an archive, without unpacking anything to disk."""

from __future__ import annotations

import io
import os
import struct
import threading
import weakref
from dataclasses import dataclass
from typing import Any

from isal import isal_zlib

from h5pack.errors import DataError
from h5pack.files.source import Origin, Source, Stream
from h5pack.files.stream import PieceReader, RawFile
from h5pack.units import MIB, format_size

#: The most that is kept in memory of an archive that cannot seek, so as to read its members in any order.
HELD_BYTES = 128 * MIB

_IDLE_STREAMS = 4
_ZIP_HEADER = struct.Struct("<4s22xHH")


def damaged(kind: str, path: str, reason: object) -> DataError:
    return DataError(f"the {kind} is damaged or cut short ({reason}); copy or download it again", path=path)


def pass_over(stream: Stream, count: int) -> None:
    if stream.seekable():
        stream.seek(min(stream.tell() + count, 1 << 42))  # a damaged size must not overflow the offset
        return
    while count > 0 and (piece := stream.read(min(count, MIB))):
        count -= len(piece)


def read_held(source: Source) -> bytes:
    """All the decompressed bytes of an archive that has to be in memory."""
    held = io.BytesIO()
    with source.open() as stream:
        while piece := stream.read(MIB):
            held.write(piece)
            if held.tell() > HELD_BYTES:
                raise DataError(
                    f"an archive that is piped, or a zip that cannot seek, is limited to "
                    f"{format_size(HELD_BYTES)}; save it as a plain file first",
                    path=source.path,
                )
    return held.getvalue()


class _Shelf:
    """What a process keeps between members: a few streams where they stopped, and one archive's bytes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.streams: list[tuple[bytes, Stream]] = []
        self.held: dict[bytes, bytes] = {}

    def keep(self, streams: list[tuple[bytes, Stream]]) -> None:
        """Close all but these."""
        before, self.streams = self.streams, streams
        for entry in before:
            if entry not in streams:
                entry[1].close()

    def forget(self, token: bytes) -> None:
        with self.lock:
            self.held.pop(token, None)
            self.keep([entry for entry in self.streams if entry[0] != token])

    def after_fork(self) -> None:
        self.lock = threading.RLock()
        self.keep([])  # a child would share each file's offset with its parent


_SHELF = _Shelf()
os.register_at_fork(after_in_child=_SHELF.after_fork)


class Archive:
    """Lends out streams of an archive's decompressed bytes. Any thread may ask for one."""

    def __init__(self, source: Source, *, held: bool) -> None:
        self.source = source
        self.held = held
        self._token = os.urandom(16)  # the same in pickled copies
        weakref.finalize(self, _SHELF.forget, self._token)

    def hold(self) -> bytes:
        with _SHELF.lock:
            if self._token not in _SHELF.held:
                _SHELF.held = {}  # first, so that two are never in memory
                _SHELF.held = {self._token: read_held(self.source)}
            return _SHELF.held[self._token]

    def borrow(self, offset: int) -> Stream:
        """A stream at that offset: if possible one that stopped shortly before it."""
        if self.held:
            stream = Stream(io.BytesIO(self.hold()), self.source.path)
        else:
            stream = self._nearest(offset) or self.source.open()
        try:
            pass_over(stream, offset - stream.tell())
        except BaseException:
            stream.close()
            raise
        return stream

    def _nearest(self, offset: int) -> Stream | None:
        with _SHELF.lock:
            usable = [
                stream
                for token, stream in _SHELF.streams
                if token == self._token and (stream.seekable() or stream.tell() <= offset)
            ]
            nearest = min(usable, key=lambda stream: abs(offset - stream.tell()), default=None)
            _SHELF.streams = [entry for entry in _SHELF.streams if entry[1] is not nearest]
        return nearest

    def give_back(self, stream: Stream) -> None:
        if not self.held:
            with _SHELF.lock:
                _SHELF.keep([*_SHELF.streams[1 - _IDLE_STREAMS :], (self._token, stream)])


class _Span(PieceReader):
    """The next ``size`` bytes of a borrowed stream, checked against ``crc`` if they are read in order."""

    def __init__(self, archive: Archive, stream: Stream, size: int, path: str, crc: int = -1) -> None:
        super().__init__(size)
        self._archive = archive
        self._stream = stream
        self._start = stream.tell()
        self._path = path
        self._expected_crc = crc
        self._crc = self._checked = 0
        self._sound = True

    def seekable(self) -> bool:
        return self._stream.seekable()

    def read_piece(self, limit: int) -> bytes:
        count = min(limit, self.size - self.position)
        if count <= 0:
            return b""
        self._sound = False
        self._stream.seek(self._start + self.position)
        piece = self._stream.read(count)
        if len(piece) < count:
            raise damaged("archive", self._path, "the member's end is missing")
        self._sound = True
        if self._expected_crc >= 0 and self.position <= self._checked < self.position + count:
            self._crc = isal_zlib.crc32(memoryview(piece)[self._checked - self.position :], self._crc)
            self._checked = self.position + count
            if self._checked == self.size and self._crc != self._expected_crc:
                raise damaged("zip", self._path, "the checksum is wrong")
        return piece

    def close(self) -> None:
        if not self.closed and self._sound:
            self._archive.give_back(self._stream)
        elif not self.closed:
            self._stream.close()
        super().close()


@dataclass
class TarMember(Origin):
    archive: Archive
    offset: int

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        return _Span(self.archive, self.archive.borrow(self.offset), source.size, source.path)


@dataclass
class ZipMember(Origin):
    """Its source's ``mtime_ns`` is the CRC-32 that the zip records."""

    archive: Archive
    header_offset: int
    packed_size: int
    method: int
    flags: int

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        if self.flags & 1:
            raise DataError("the member is encrypted; unpack the zip first", path=source.path)
        stream = self.archive.borrow(max(self.header_offset, 0))
        magic, *lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size).ljust(_ZIP_HEADER.size))
        if magic != b"PK\x03\x04":
            stream.close()
            raise damaged("zip", source.path, "the member's header is missing")
        pass_over(stream, sum(lengths))
        if self.method == 0:
            return _Span(self.archive, stream, source.size, source.path, source.mtime_ns)
        return _Unzipped(_Span(self.archive, stream, self.packed_size, source.path), self, source)


class _Unzipped(PieceReader):
    def __init__(self, span: _Span, member: ZipMember, source: Source) -> None:
        import zipfile

        super().__init__(source.size)
        self._span: Any = span
        self._path = source.path
        entry = zipfile.ZipInfo(source.path)
        entry.compress_type, entry.compress_size = member.method, member.packed_size
        entry.file_size, entry.CRC = source.size, source.mtime_ns
        try:
            self._file = zipfile.ZipExtFile(self._span, "r", entry)
        except (NotImplementedError, RuntimeError) as error:
            span.close()
            raise DataError(
                f"zip compression method {member.method} is not supported; unpack the zip first",
                path=source.path,
            ) from error

    def read_piece(self, limit: int) -> bytes:
        try:
            return self._file.read(limit)
        except (DataError, MemoryError):
            raise
        except Exception as error:  # each codec has a class of its own
            raise damaged("zip", self._path, str(error) or "the member's end is missing") from error

    def close(self) -> None:
        self._span.close()
        super().close()
