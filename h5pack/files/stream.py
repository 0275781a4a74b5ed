"""The one file object that every reader gets, whatever the bytes come from and however they are packed."""

from __future__ import annotations

import io
import re
import zlib
from contextlib import suppress
from typing import IO, Any, TypeAlias, cast

from isal import igzip_lib, isal_zlib

from h5pack.errors import DataError
from h5pack.units import KIB, MIB

#: A binary file whose reads may be short, and are empty only at the end.
RawFile: TypeAlias = "io.RawIOBase | io.BufferedIOBase"

_BUFFER_BYTES = 32 * KIB
# Small enough to be copied or unpacked while it is in the processor's cache.
_PIECE_BYTES = 256 * KIB
# A damaged header can ask for any length: memory is claimed only as the bytes arrive.
_LARGEST_READ_BYTES = 16 * MIB
_ALL = 1 << 62


def unreadable(error: OSError, path: str) -> DataError:
    """The system's complaint about a source, as an error that names it."""
    if isinstance(error, FileNotFoundError):
        return DataError("the file has vanished since it was listed", path=path)
    return DataError(f"cannot be read: {error.strerror or error}", path=path)


class PieceReader(io.RawIOBase):
    """A raw file for which only `read_piece` has to be written. With a ``size`` it can be made seekable."""

    #: Whether going back and reading again costs no more than a copy, as in a local file.
    is_near = False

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


class Stream(io.BufferedIOBase):
    """A source's decompressed bytes. Reads are short only at the end. For one thread at a time.

    It owns ``raw``, and raises `DataError` for whatever goes wrong there. Without ``decompress`` it gives a
    compressed file's bytes as they are.
    """

    def __init__(self, raw: RawFile, path: str, size: int = -1, *, decompress: bool = True) -> None:
        self._raw = raw
        self._path = path
        self._size = size
        self._unpacker: _Unpacker | None = None
        self._buffer = b""
        self._start = 0  # of what is unread in the buffer
        self._position = 0
        self._crc = 0
        self._ended = False
        try:
            if decompress and (codec := _detect_compression(self.peek(_MAGIC_BYTES))):
                self._unpacker = _Unpacker(_Packed(raw, self._buffer, path, codec))
                self._buffer, self._ended = b"", False
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Stream:
        return self

    def close(self) -> None:
        if self._unpacker:
            self._unpacker.close()
        self._ended = self._ended and self._start == len(self._buffer)  # `crc32` still answers
        self._buffer, self._start = b"", 0
        self._raw.close()
        super().close()

    @property
    def compressed(self) -> bool:
        return self._unpacker is not None

    @property
    def raw_position(self) -> int:
        """How many of the bytes on disk have been consumed."""
        return self._unpacker.packed.position if self._unpacker else self._position

    def prefix_crc32(self) -> int:
        """The CRC-32 of the first `raw_position` raw bytes; -1 after a seek to anywhere but the start."""
        return self._unpacker.packed.crc if self._unpacker else self._crc

    def crc32(self) -> int:
        """The CRC-32 of all raw bytes if they were read to the end in order, else -1."""
        if self._unpacker:
            ended = self._unpacker.packed.ended
        else:
            ended = self._ended and self._start == len(self._buffer)
        return self.prefix_crc32() if ended or self.raw_position == self._size else -1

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
            self._move(offset, whence)
        self._crc = -1 if self._position else 0
        return self._position

    def peek(self, size: int = 1, /) -> bytes:
        """The next ``size`` bytes, or all that are left, without consuming them."""
        self._fill(size)
        return self._buffer[self._start : self._start + size]

    def read(self, size: int | None = -1, /) -> bytes:
        wanted = _ALL if size is None or size < 0 else size
        if wanted <= _BUFFER_BYTES:
            self._fill(wanted)
            return self._from_buffer(wanted)
        buffered = len(self._buffer) - self._start
        if min(wanted, self._near_bytes()) > 2 * buffered + _BUFFER_BYTES:
            self._move(self._position, io.SEEK_SET)  # reading the buffer again saves joining it to the rest
        pieces = [self._from_buffer(wanted)]
        wanted -= len(pieces[0])
        while wanted and (piece := self._pull(min(wanted, self._near_bytes() or _LARGEST_READ_BYTES))):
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
        buffered = memoryview(self._buffer)[self._start : self._start + len(view)]
        filled = len(buffered)
        view[:filled] = buffered
        self._start += filled
        self._count(buffered)
        while filled < len(view) and (count := self._pull_into(view[filled:])):
            self._count(view[filled : filled + count])
            filled += count
        return filled

    def readline(self, size: int | None = -1, /) -> bytes:
        wanted = _ALL if size is None or size < 0 else size
        pieces: list[bytes] = []
        while wanted and self.peek(1):
            end = self._buffer.find(b"\n", self._start)
            pieces.append(self._from_buffer(wanted if end < 0 else min(wanted, end + 1 - self._start)))
            wanted = 0 if end >= 0 else wanted - len(pieces[-1])
        return b"".join(pieces)

    def _near_bytes(self) -> int:
        """A length that takes in the rest of a plain file on disk or in memory, and 0 for other sources."""
        near = isinstance(self._raw, io.BytesIO) or getattr(self._raw, "is_near", False)
        if not near or self._unpacker or self._size < 0:
            return 0
        return max(self._size - self._position, _BUFFER_BYTES)

    def _move(self, offset: int, whence: int) -> None:
        self._position = self._raw.seek(offset, whence)
        self._buffer, self._start, self._ended = b"", 0, False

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
        piece = self._unpacker.read(limit) if self._unpacker else _read_raw(self._raw, limit, self._path)
        self._ended = not piece
        return piece

    def _pull_into(self, view: memoryview) -> int:
        if self._unpacker or self._ended:
            piece = self._pull(min(len(view), _PIECE_BYTES))
            view[: len(piece)] = piece
            return len(piece)
        try:
            count = self._raw.readinto(view[:MIB]) or 0  # its CRC is then taken from the cache
        except OSError as error:
            raise unreadable(error, self._path) from error
        self._ended = not count
        return count


def _read_raw(raw: RawFile, limit: int, path: str) -> bytes:
    try:
        return raw.read(limit) or b""
    except OSError as error:
        raise unreadable(error, path) from error


# Compression

_MAGIC_BYTES = 512
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)"  # pzstd opens with a skippable frame
    rb"|(?P<zlib>\x78[\x01\x5e\x9c\xda](?!\x00{6}))"  # zeros make it a length, as in safetensors
)
_XOPEN_FORMATS = {"gzip": "gz", "bz2": "bz2", "xz": "xz", "zstd": "zst"}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def _detect_compression(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    if match and head.startswith(b"x^") and not _is_zlib(head):
        return None
    return match.lastgroup if match else None


def _is_zlib(head: bytes) -> bool:
    """Tell zlib's header ``x^`` from a first column called ``x^2``."""
    with suppress(zlib.error):
        decoder = zlib.decompressobj()
        decoder.decompress(head)
        return decoder.eof or bool(_CONTROL.search(head))
    return False


class _Packed(PieceReader):
    """A compressed file's bytes on their way to the decoder, with their CRC-32.

    Zeros at the end of a piece come as a piece of their own, so that padding can be told from other data.
    """

    def __init__(self, raw: RawFile, head: bytes, path: str, codec: str) -> None:
        super().__init__()
        self._raw = raw
        self._waiting = head
        self.path = path
        self.codec = codec
        self.crc = 0
        self.in_zeros = False
        self.ended = False

    def read_piece(self, limit: int) -> bytes:
        data = self._waiting or _read_raw(self._raw, min(limit, _PIECE_BYTES), self.path)
        # Python's lzma takes padding for a member that is cut short. No xz member ends in a zero.
        while self.codec == "xz" and len(data) < MIB and not data.lstrip(b"\0"):
            if not (more := _read_raw(self._raw, _PIECE_BYTES, self.path)):
                self.position += len(data)
                self.crc, data = isal_zlib.crc32(data, self.crc), b""
                break
            data += more
        filled = data[:limit].rstrip(b"\0")
        piece = filled or data[:limit]
        self._waiting, self.in_zeros, self.ended = data[len(piece) :], not filled, not piece
        self.crc = isal_zlib.crc32(piece, self.crc)
        return piece


class _Unpacker:
    """The bytes inside a compressed file, through all its members."""

    def __init__(self, packed: _Packed) -> None:
        self.packed = packed
        self._file: Any
        if packed.codec == "zlib":
            self._file = _ZlibFile(packed)
        else:
            from xopen import xopen

            self._file = xopen(
                cast("IO[bytes]", packed), "rb", threads=0, format=_XOPEN_FORMATS[packed.codec]
            )

    def read(self, limit: int) -> bytes:
        """At most ``limit`` bytes, and none only at the end."""
        try:
            piece: bytes = self._file.read(limit)
        except (DataError, MemoryError):
            raise
        except Exception as error:  # each codec has a class of its own
            raise self._damaged(f"damaged or cut short ({error})") from error
        # Python's bz2 and lzma take a damaged member for the end of the file, which would lose its rows.
        while not piece and not self.packed.ended:
            if not self.packed.in_zeros:
                raise self._damaged("damaged, or followed by something else")
            self.packed.read(_PIECE_BYTES)
        return piece

    def _damaged(self, how: str) -> DataError:
        advice = "copy or download the file again, or leave it out with --on-error skip-file"
        return DataError(f"the {self.packed.codec} data is {how}; {advice}", path=self.packed.path)

    def close(self) -> None:
        self._file.close()


class _ZlibFile(PieceReader):
    """Bare zlib, which joblib writes and xopen lacks."""

    def __init__(self, packed: _Packed) -> None:
        super().__init__()
        self._packed = packed
        self._decoder = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB)

    def read_piece(self, limit: int) -> bytes:
        while True:
            data = b""
            if self._decoder.eof:
                data = self._decoder.unused_data or self._packed.read(_PIECE_BYTES)
                if self._packed.in_zeros:
                    return b""
                self._decoder = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_ZLIB)
            elif self._decoder.needs_input and not (data := self._packed.read(_PIECE_BYTES)):
                raise EOFError("the end is missing")
            if piece := self._decoder.decompress(data, limit):
                return piece
