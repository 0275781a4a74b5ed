"""Recognising compressed bytes, and unpacking them piece by piece."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from isal import igzip_lib, isal_zlib

from h5pack.errors import DataError

#: Extensions that say how a file is packed and nothing about its format.
COMPRESSION_SUFFIXES = frozenset({".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".z", ".zlib"})
#: Enough of a file's start for `detect_compression`.
MAGIC_BYTES = 512

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)"  # pzstd opens with a skippable frame
    rb"|(?P<zlib>\x78[\x01\x5e\x9c\xda])"
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_INPUT_BYTES = 128 << 10


def detect_compression(head: bytes) -> str | None:
    """gzip, bz2, xz, zstd, zlib or None."""
    match = _MAGIC.match(head)
    if match and head.startswith(b"x^") and not _is_zlib(head[:MAGIC_BYTES]):
        return None
    return match.lastgroup if match else None


def _is_zlib(head: bytes) -> bool:
    """Tell zlib's header ``x^`` from a first column called ``x^2``."""
    with suppress(zlib.error):
        decoder = zlib.decompressobj()
        decoder.decompress(head)
        return decoder.eof or bool(_CONTROL.search(head))
    return False


class Unpacker:
    """The bytes inside a compressed file, through all its members. ``pull`` gives the packed bytes."""

    def __init__(self, codec: str, head: bytes, pull: Callable[[int], bytes], path: str) -> None:
        self._codec = codec
        self._pull = pull
        self._path = path
        self._waiting = head
        self._decoder: Any = None
        #: How many packed bytes have been taken, and their CRC-32.
        self.position = 0
        self.crc = 0

    def read(self, limit: int) -> bytes:
        """At most ``limit`` bytes, and none only at the end."""
        try:
            return self._read_zstd(limit) if self._codec == "zstd" else self._read_members(limit)
        except (DataError, MemoryError):
            raise
        except Exception as error:  # each codec has a class of its own
            raise self._damaged(f"damaged or cut short ({error})") from error

    def _damaged(self, how: str) -> DataError:
        advice = "copy or download the file again, or leave it out with --on-error skip-file"
        return DataError(f"the {self._codec} data is {how}; {advice}", path=self._path)

    def _take(self, limit: int = _INPUT_BYTES) -> bytes:
        data, self._waiting = self._waiting[:limit] or self._pull(limit), self._waiting[limit:]
        self.position += len(data)
        self.crc = isal_zlib.crc32(data, self.crc)
        return data

    def _read_members(self, limit: int) -> bytes:
        while True:
            data = b""
            if self._decoder is None or self._decoder.eof:
                # Zeros may pad a member. Anything else must be another member, or rows would be lost.
                data = self._decoder.unused_data.lstrip(b"\0") if self._decoder else b""
                while not data:
                    if not (data := self._take()):
                        return b""
                    data = data.lstrip(b"\0")
                self._decoder = _new_decoder(self._codec)
            elif self._decoder.needs_input and not (data := self._take()):
                raise self._damaged("cut short")
            unpacked: bytes = self._decoder.decompress(data, limit)
            if unpacked:
                return unpacked

    def _read_zstd(self, limit: int) -> bytes:
        if self._decoder is None:
            import pyarrow as pa

            self._decoder = pa.CompressedInputStream(pa.PythonFile(_Feed(self._take), mode="r"), "zstd")
        return bytes(self._decoder.read(limit))

    def close(self) -> None:
        self._decoder = None


class _Feed:
    """The least that pyarrow accepts as a file."""

    closed = False

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.read = read

    def close(self) -> None:
        self.closed = True


def _new_decoder(codec: str) -> Any:
    if codec == "bz2":
        import bz2

        return bz2.BZ2Decompressor()
    if codec == "xz":
        import lzma

        return lzma.LZMADecompressor()
    flag = igzip_lib.DECOMP_GZIP if codec == "gzip" else igzip_lib.DECOMP_ZLIB
    return igzip_lib.IgzipDecompressor(flag=flag)
