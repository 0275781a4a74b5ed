"""The redo journal, ``FILE.journal``: changes to bytes that a file already had.

HDF5 updates its indexes in place, so a killed append usually destroys the rows that were there. h5pack
never lets it: new bytes go past the end of the file, and changes to old ones go through this journal.
While those are applied the file is sealed: its superblock has a version that no HDF5 library opens.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from isal import isal_zlib

from h5pack import system
from h5pack.storage.locks import open_side_file

PAGE_BYTES = 4096

_MAGIC = b"h5pack journal 1"
_HEADER = struct.Struct("<16sQQ128sQ")
_PAGE_NUMBER = struct.Struct("<Q")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_VERSION_AT = len(_HDF5_SIGNATURE)
_SEAL = b"\xff"


@dataclass(frozen=True)
class Journal:
    """A consistent state of the file: its first ``end`` bytes, with ``pages`` laid over them.

    Bytes below ``floor`` are the published store and must not change yet: a journal with a floor is the
    checkpoint of an unfinished append. With none, it is a commit, and whoever finds it completes it, or
    the checkpoint of a work file, which nobody reads.
    """

    floor: int
    end: int
    #: The start of the superblock on disk when the journal was made, which ties the two together.
    superblock: bytes
    pages: dict[int, bytes]

    def to_bytes(self) -> bytes:
        header = _HEADER.pack(_MAGIC, self.floor, self.end, self.superblock, len(self.pages))
        body = header + b"".join(_PAGE_NUMBER.pack(number) + page for number, page in self.pages.items())
        return body + struct.pack("<I", isal_zlib.crc32(body))

    @classmethod
    def from_bytes(cls, data: bytes) -> Journal | None:
        """None for anything but a whole journal."""
        body = data[:-4]
        if len(body) < _HEADER.size or struct.pack("<I", isal_zlib.crc32(body)) != data[-4:]:
            return None
        magic, floor, end, superblock, count = _HEADER.unpack_from(body)
        step = _PAGE_NUMBER.size + PAGE_BYTES
        if magic != _MAGIC or len(body) != _HEADER.size + count * step:
            return None
        pages = {
            _PAGE_NUMBER.unpack_from(body, start)[0]: body[start + _PAGE_NUMBER.size : start + step]
            for start in range(_HEADER.size, len(body), step)
        }
        return cls(floor, end, superblock, pages) if floor <= end else None

    def belongs_to(self, descriptor: int) -> bool:
        """False if the file has been replaced or edited since, so that applying this would damage it."""
        if os.fstat(descriptor).st_size < self.end:
            return False
        start, current = read_superblock(descriptor)
        old, new = self.superblock, self._new_superblock(start)
        if is_sealed(descriptor):  # the write of the superblock may have been torn
            return all(current[n] in (old[n], new[n]) for n in range(_VERSION_AT + 1, len(current)))
        return current in (old, new)

    def _new_superblock(self, start: int) -> bytes:
        page = self.pages.get(start // PAGE_BYTES)
        return page[start % PAGE_BYTES :][: len(self.superblock)] if page else self.superblock

    def apply(self, descriptor: int) -> None:
        """Write what lies above the floor, durably. Doing it twice does no harm."""
        superblock = read_superblock(descriptor)[0]
        seal_at, seals = superblock + _VERSION_AT, self.pages and not self.floor
        if seals:
            _write_durably(descriptor, _SEAL, seal_at)
        for base, data in self._runs():
            if seals and base <= seal_at < base + len(data):
                data[seal_at - base] = _SEAL[0]
            start, stop = max(base, self.floor), min(base + len(data), self.end)
            if start < stop:
                write_all(descriptor, memoryview(data)[start - base : stop - base], start)
        system.resize(descriptor, self.end)
        os.fsync(descriptor)
        if seals:
            _write_durably(descriptor, self._new_superblock(superblock)[_VERSION_AT:][:1], seal_at)

    def _runs(self) -> Iterator[tuple[int, bytearray]]:
        """The address and the bytes of each run of neighbouring pages."""
        for _, run in groupby(enumerate(sorted(self.pages)), lambda pair: pair[1] - pair[0]):
            numbers = [number for _, number in run]
            yield numbers[0] * PAGE_BYTES, bytearray().join(map(self.pages.__getitem__, numbers))


def journal_path(path: str) -> str:
    return f"{system.real_path(path)}.journal"


def save_journal(path: str, journal: Journal) -> None:
    """Replace the file's journal, atomically and durably."""
    target = journal_path(path)
    descriptor = open_side_file(f"{target}.new")
    try:
        system.resize(descriptor, 0)
        _write_durably(descriptor, journal.to_bytes(), 0)
    finally:
        os.close(descriptor)
    system.replace(f"{target}.new", target)


def load_journal(path: str, descriptor: int) -> Journal | None:
    """The journal of the open file, if it has one that is whole and its own."""
    try:
        with open(journal_path(path), "rb") as file:
            journal = Journal.from_bytes(file.read())
    except FileNotFoundError:
        return None
    return journal if journal and journal.belongs_to(descriptor) else None


def remove_journal(path: str) -> None:
    for name in (f"{journal_path(path)}.new", journal_path(path)):
        with suppress(FileNotFoundError):
            os.unlink(name)
            system.sync_folder(name)


def read_superblock(descriptor: int) -> tuple[int, bytes]:
    """Where the HDF5 superblock starts (after a user block, if any), and its first 128 bytes."""
    start = 0
    while head := system.read_at(descriptor, 128, start):
        if head.startswith(_HDF5_SIGNATURE):
            return start, head.ljust(128, b"\0")
        start = max(512, 2 * start)
    return 0, bytes(128)


def is_sealed(descriptor: int) -> bool:
    """Whether a commit to the file has begun and not ended."""
    return read_superblock(descriptor)[1].startswith(_HDF5_SIGNATURE + _SEAL)


def published_end(descriptor: int) -> int:
    """Where the HDF5 file ends by its own account. Anything after that was left by a killed append."""
    start, head = read_superblock(descriptor)
    version = head[_VERSION_AT]
    width, first = (head[13], 24 + 4 * version) if version < 2 else (head[9], 12)
    base, _, end = (int.from_bytes(head[first + n * width :][:width], "little") for n in range(3))
    return end + start - base  # they differ if a user block was put in front afterwards


def write_all(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = system.write_at(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _write_durably(descriptor: int, data: bytes, offset: int) -> None:
    write_all(descriptor, memoryview(data), offset)
    os.fsync(descriptor)
