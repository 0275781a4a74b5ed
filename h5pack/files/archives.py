"""What is inside zip and tar files: the names, and where each member lies."""

from __future__ import annotations

import posixpath
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from h5pack.errors import DataError, quote
from h5pack.files.listing import Home
from h5pack.files.members import HELD_BYTES, Archive, TarMember, ZipMember, damaged, pass_over
from h5pack.files.natural import natural_order
from h5pack.files.source import Source, Stream

ARCHIVE_SUFFIXES = frozenset({".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"})

_BLOCK = 512
_LONGEST_EXTENSION_BYTES = 1 << 20
# Office and OpenDocument files are zips too, and are better refused as what they are.
_DOCUMENT_PARTS = frozenset({"[Content_Types].xml", "mimetype"})


class Member(NamedTuple):
    size: int
    mtime_ns: int
    slot: int


@dataclass
class Contents:
    """An archive's files, in the order in which to read them."""

    home: Home
    members: dict[str, Member]
    order: list[str]
    #: False if the archive is too large to be read in any order but its own, which is not the natural one.
    natural: bool = True


def archive_kind(head: bytes) -> str | None:
    """``zip``, ``tar`` or None, from the first 512 decompressed bytes."""
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return "tar" if _is_tar_header(head[:_BLOCK]) else None


def list_archive(source: Source, kind: str) -> Contents | None:
    """None if the file turns out to be a document."""
    with source.open() as stream:
        return _list_zip(source, stream) if kind == "zip" else _list_tar(source, stream)


def _clean(name: str) -> str:
    """``./a//b.csv`` as ``a/b.csv``. A name is only ever shown, so ``..`` can do no harm."""
    return "/".join(part for part in name.partition("\0")[0].split("/") if part not in ("", ".", ".."))


class _ZipIndex:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.numbers = array("q")

    def __call__(self, slot: int) -> ZipMember:
        return ZipMember(self.archive, *self.numbers[slot : slot + 4])


def _list_zip(source: Source, stream: Stream) -> Contents | None:
    import io
    import stat
    import zipfile

    index = _ZipIndex(Archive(source, held=not stream.seekable()))
    try:
        with zipfile.ZipFile(io.BytesIO(index.archive.hold()) if index.archive.held else stream) as file:
            entries = file.infolist()
    except DataError:
        raise
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise damaged("zip", source.path, error) from error
    members: dict[str, Member] = {}
    for entry in entries:
        name = _clean(entry.filename.replace("\\", "/"))
        if name in _DOCUMENT_PARTS:
            return None
        if name and not entry.filename.endswith(("/", "\\")) and not stat.S_ISLNK(entry.external_attr >> 16):
            members[name] = Member(entry.file_size, entry.CRC, len(index.numbers))
            index.numbers.extend(
                (entry.header_offset, entry.compress_size, entry.compress_type, entry.flag_bits)
            )
    return Contents(Home(origin=index), members, list(natural_order(members)))


@dataclass
class _TarIndex:
    archive: Archive

    def __call__(self, slot: int) -> TarMember:
        return TarMember(self.archive, slot)


def _list_tar(source: Source, stream: Stream) -> Contents:
    members: dict[str, Member] = {}
    links: dict[str, str] = {}
    try:
        for kind, name, target, size in _tar_entries(stream, source.path):
            members.pop(name, None)  # of two versions, the later counts
            if kind in b"07\0" and name:
                members[name] = Member(size, source.mtime_ns, stream.tell())
            elif kind == b"1" and _clean(target) in members:
                members[name] = members[_clean(target)]
            elif kind == b"2":
                links[name] = posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
    except DataError:
        raise
    except ValueError as error:
        raise damaged("tar", source.path, error) from error
    members.update({name: members[target] for name, target in links.items() if target in members})

    order = list(natural_order(members))
    stored_order = sorted(order, key=lambda name: members[name].slot)
    jumps = order != stored_order and not stream.seekable()
    held = jumps and stream.tell() <= HELD_BYTES
    home = Home(origin=_TarIndex(Archive(source, held=held)))
    natural = held or not jumps
    return Contents(home, members, order if natural else stored_order, natural)


def _tar_entries(stream: Stream, path: str) -> Iterator[tuple[bytes, str, str, int]]:
    """Type, name, link target and size, with the stream at the entry's data.

    Python's tarfile is several times slower, and takes a damaged or missing header for the end.
    """
    extended: dict[bytes, bytes] = {}
    while (header := stream.read(_BLOCK)).strip(b"\0"):
        if not _is_tar_header(header):
            raise ValueError(f"bad header at byte {stream.tell() - len(header)}")
        kind, size = header[156:157], _tar_number(header[124:136])
        if kind in b"xgLK":
            if size > _LONGEST_EXTENSION_BYTES:
                raise ValueError("an extended header is too long")
            data = stream.read(size + -size % _BLOCK)[:size]
            if kind == b"x":
                extended.update(_pax_records(data))
            elif kind != b"g":
                extended[b"path" if kind == b"L" else b"linkpath"] = data
            continue
        prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
        name = _clean(_decode(extended.get(b"path", prefix + b"/" + header[:100])))
        if kind == b"S" or any(key.startswith(b"GNU.sparse") for key in extended):
            raise DataError(f"{quote(name)} is stored as a sparse file; unpack the archive first", path=path)
        size = 0 if kind in b"123456" else int(extended.get(b"size", size))
        if size < 0:
            raise ValueError("a size is negative")
        yield kind, name, _decode(extended.get(b"linkpath", header[157:257])), size
        pass_over(stream, size + -size % _BLOCK)
        extended = {}
    if len(header) < _BLOCK:
        raise ValueError("the end is missing")
    while rest := stream.read(1 << 20):  # reaching the end also checks a compressed file's own checksum
        if rest.strip(b"\0"):
            raise ValueError("data follows a header of zeros")


def _decode(text: bytes) -> str:
    return text.partition(b"\0")[0].decode("utf-8", "surrogateescape")


def _pax_records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    while data:
        digits = data.partition(b" ")[0]
        length = int(digits)
        if length <= len(digits):
            raise ValueError("bad extended header")
        key, _, value = data[len(digits) + 1 : length - 1].partition(b"=")
        yield key, value
        data = data[length:]


def _tar_number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's binary form, for 8 GB and more
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip() or b"0"
    if not digits.isdigit():
        raise ValueError("bad number in a header")
    return int(digits, 8)


def _is_tar_header(block: bytes) -> bool:
    if len(block) < _BLOCK or b"\0" not in block:
        return False
    try:
        return _tar_number(block[148:156]) == sum(block) - sum(block[148:156]) + 8 * ord(" ")
    except ValueError:
        return False
