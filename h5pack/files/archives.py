"""The members of zip and tar files: listing them, and reading one without unpacking anything to disk."""

from __future__ import annotations

import os
import posixpath
import stat
import struct
import threading
import weakref
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from isal import isal_zlib

from h5pack import system
from h5pack.errors import DataError, Note, quote, quote_some
from h5pack.files.listing import Home
from h5pack.files.names import natural_order
from h5pack.files.source import Origin, Source
from h5pack.files.stream import PieceReader, RawFile, Stream
from h5pack.units import KIB, MIB, format_size

ARCHIVE_SUFFIXES = frozenset({".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"})
#: The most that is kept in memory of an archive that cannot seek, so as to read its members in any order.
HELD_BYTES = 128 * MIB

# What is kept of one that is read in its own order, for the workers that lag behind the first.
_WINDOW_BYTES = 32 * MIB
_PAGE_BYTES = 256 * KIB
_TAR_BLOCK = 512
_ZIP_HEADER = struct.Struct("<4s22xHH")
_LONGEST_LINK_BYTES = 4096
_LONGEST_LINK_CHAIN = 40
# Office and OpenDocument files are zips too, and are better refused as what they are.
_DOCUMENT_PARTS = frozenset({"[Content_Types].xml", "mimetype"})


class Member(NamedTuple):
    size: int
    #: The time of a tar, or the CRC-32 that a zip records.
    mtime_ns: int
    slot: int


@dataclass
class Contents:
    """What an archive holds."""

    home: Home
    #: In the order in which to read them. None stands for a device, or a link that leads to no file.
    members: dict[str, Member | None]
    notes: list[Note] = field(default_factory=list)


def archive_kind(head: bytes) -> str | None:
    """``zip``, ``tar`` or None, from the first 512 decompressed bytes."""
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if b"\0" not in head[:_TAR_BLOCK]:
        return None
    import tarfile

    try:
        tarfile.TarInfo.frombuf(head[:_TAR_BLOCK], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return None
    return "tar"


def list_archive(source: Source, kind: str) -> Contents | None:
    """None if the file turns out to be a document."""
    archive = _Archive(source)
    with _blaming(kind, source.path):
        return _list_zip(archive) if kind == "zip" else _list_tar(archive)


def read_held(source: Source) -> bytes:
    """All the decompressed bytes of an archive that has to be in memory."""
    with source.open() as stream:
        data = stream.read(HELD_BYTES + 1)
    if len(data) > HELD_BYTES:
        raise _too_large_to_hold(source.path)
    return data


def _too_large_to_hold(path: str) -> DataError:
    limit = f"an archive that is piped, or a zip that cannot seek, is limited to {format_size(HELD_BYTES)}"
    return DataError(f"{limit}; save it as a plain file first", path=path)


def _damaged(kind: str, path: str, reason: object) -> DataError:
    return DataError(f"the {kind} is damaged or cut short ({reason}); copy or download it again", path=path)


@contextmanager
def _blaming(kind: str, path: str) -> Iterator[None]:
    """tarfile, zipfile and their codecs answer damage with exceptions of every kind."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        raise _damaged(kind, path, str(error) or "the end is missing") from error


# Listing

#: A member, the name that a link leads to, or None for anything else.
_Entry = Member | str | None


def _clean(name: str) -> str:
    """``./a//b.csv`` as ``a/b.csv``. A name is only ever shown, so ``..`` can do no harm."""
    return "/".join(part for part in name.partition("\0")[0].split("/") if part not in ("", ".", ".."))


def _link_target(name: str, target: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), target))


def _follow_links(entries: dict[str, _Entry]) -> dict[str, Member | None]:
    """The content of each name, in natural order."""

    def follow(entry: _Entry) -> Member | None:
        for _ in range(_LONGEST_LINK_CHAIN):
            if not isinstance(entry, str):
                return entry
            entry = entries.get(entry)
        return None

    return {name: follow(entries[name]) for name in natural_order(entries)}


def _list_zip(archive: _Archive) -> Contents | None:
    import zipfile

    path = archive.source.path
    if not archive.seekable:
        archive.hold()
    with archive.open() as stream, zipfile.ZipFile(stream) as file:
        infos = [info for info in file.infolist() if not info.filename.endswith(("/", "\\"))]
    names = [_clean(info.filename.replace("\\", "/")) for info in infos]
    if not _DOCUMENT_PARTS.isdisjoint(names):
        return None
    places = array("q")
    home = Home(origin=partial(_zip_member, archive, places))
    entries: dict[str, _Entry] = {}
    by_content = {(name, info.CRC): n for n, (name, info) in enumerate(zip(names, infos, strict=True))}
    distinct = sorted(by_content.values())  # copies count once
    names, infos = [names[n] for n in distinct], [infos[n] for n in distinct]
    for name, spelled, info in zip(_tell_apart(names), names, infos, strict=True):
        member = entries[name] = Member(info.file_size, info.CRC, len(places))
        places.extend(
            (info.header_offset, info.compress_size, info.compress_type, info.flag_bits, name != spelled)
        )
        if stat.S_ISLNK(info.external_attr >> 16):
            with home.source(f"{path}/{name}", *member).open(decompress=False) as link:
                entries[name] = _link_target(
                    name, link.read(_LONGEST_LINK_BYTES).decode(errors="surrogateescape")
                )
    return Contents(home, _follow_links(entries))


def _tell_apart(names: list[str]) -> list[str]:
    """Of equal names the last stays as it is, and the others become ``a~1.csv``, ``a~2.csv`` and so on."""
    left, numbers = Counter(names), Counter[str]()
    unique = []
    for name in names:
        left[name] -= 1
        new = name
        while left[name] and new in left:
            numbers[name] += 1
            folder, slash, base = name.rpartition("/")
            start, dot, endings = base.partition(".")
            new = f"{folder}{slash}{start}~{numbers[name]}{dot}{endings}"
        unique.append(new)
    return unique


def _list_tar(archive: _Archive) -> Contents:
    source = archive.source
    entries: dict[str, _Entry] = {}
    replaced = []
    with archive.open() as stream:
        for info in _tar_headers(stream):
            name = _clean(info.name)
            if info.issparse():
                problem = f"{quote(name)} is stored as a sparse file; unpack the archive first"
                raise DataError(problem, path=source.path)
            if info.isdir() or not name or (info.islnk() and _clean(info.linkname) == name):
                continue
            if name in entries:
                replaced.append(name)
            if info.isreg():
                entries[name] = Member(info.size, source.mtime_ns, info.offset_data)
            elif info.islnk():
                entries[name] = entries.get(_clean(info.linkname), _clean(info.linkname))
            else:
                entries[name] = _link_target(name, info.linkname) if info.issym() else None
        size = stream.tell()
    contents = Contents(Home(origin=partial(_TarMember, archive)), _follow_links(entries))
    if replaced:
        text = f"{source.path} holds several versions of {quote_some(dict.fromkeys(replaced))}"
        contents.notes.append(Note("repeated tar names", f"{text}; as with tar itself, only the last counts"))
    offsets = [member.slot for member in contents.members.values() if member]
    if archive.seekable or offsets == sorted(offsets):
        return contents
    if size <= HELD_BYTES:
        archive.kept_bytes = HELD_BYTES
        return contents
    contents.members = dict(sorted(contents.members.items(), key=lambda each: each[1].slot if each[1] else 0))
    text = (
        f"{source.path} is compressed and too large to hold in memory, so its files are read in the "
        "order in which they were packed; a zip or a plain tar is read in natural order"
    )
    contents.notes.append(Note("archive order", text))
    return contents


def _tar_headers(stream: Stream) -> Iterator[Any]:
    import tarfile

    file: Any = tarfile.TarFile(fileobj=stream, encoding="utf-8")
    while info := file.next():
        # Some versions of tarfile would go round for ever.
        if info.size < 0 or file.offset < info.offset_data:
            raise ValueError("a size is negative")
        yield info
        file.members.clear()
    # tarfile takes a damaged or missing header for the end, where there must be nothing but zeros.
    stream.seek(file.offset)
    if len(stream.peek(_TAR_BLOCK)) < _TAR_BLOCK:
        raise ValueError("the end is missing")
    while rest := stream.read(MIB):  # reaching the end also checks a compressed file's own checksum
        if rest.strip(b"\0"):
            raise ValueError(f"no good header at byte {file.offset:,}")


# The bytes of an archive


class _Archive:
    """The decompressed bytes of an archive, at any offset and from any thread or process."""

    def __init__(self, source: Source) -> None:
        self.source = source
        with source.open(peek_only=True) as stream:
            self.seekable = stream.seekable()
        self.size = source.size if self.seekable else -1
        self.kept_bytes = _WINDOW_BYTES
        self.token = os.urandom(16)  # the same in pickled copies
        weakref.finalize(self, _PAGES.forget, self.token)

    @property
    def reads_in_any_order(self) -> bool:
        """Whether going back does not mean unpacking it again."""
        return self.seekable or self.kept_bytes == HELD_BYTES

    def hold(self) -> None:
        """Unpack it into memory, which also finds its size."""
        self.kept_bytes, self.size = HELD_BYTES, 0
        while page := _PAGES.get(self, self.size // _PAGE_BYTES):
            self.size += len(page)
            if self.size > HELD_BYTES:
                raise _too_large_to_hold(self.source.path)
            if len(page) < _PAGE_BYTES:
                break

    def open(self) -> Stream:
        return Stream(self.open_raw(), self.source.path, decompress=False)

    def open_raw(self) -> RawFile:
        if self.seekable and (self.source.is_local or self.source.data is not None):
            return self.source.open_raw()
        return _PagedFile(self)


class _PagedFile(PieceReader):
    def __init__(self, archive: _Archive) -> None:
        super().__init__(archive.size)
        self.archive = archive

    def seekable(self) -> bool:
        return True

    def read_piece(self, limit: int) -> bytes:
        number, start = divmod(self.position, _PAGE_BYTES)
        return _PAGES.get(self.archive, number)[start : start + limit]


@dataclass(eq=False)
class _Cursor:
    """A stream of an archive, and the page that it gives next."""

    token: bytes
    stream: Stream | None = None
    number: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)


class _Pages:
    """The latest pages of compressed, nested and remote archives, which the threads of a process share.

    Whoever needs a page moves the nearest stream on to it and leaves here what it passes. So members that
    are read roughly in order cost one pass together, and only a page long gone starts another stream.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may call `forget` at any time
        self._pages: dict[bytes, dict[int, bytes]] = {}  # by archive and number, the oldest first
        self._cursors: list[_Cursor] = []

    def forget(self, token: bytes) -> None:
        with self._lock:
            self._cursors = [cursor for cursor in self._cursors if cursor.token != token]
            self._pages.pop(token, None)

    def get(self, archive: _Archive, number: int) -> bytes:
        """The page of that number, which is short or empty at the archive's end."""
        while True:
            with self._lock:
                if (page := self._pages.get(archive.token, {}).get(number)) is not None:
                    return page
                cursor = self._nearest(archive.token, number)
            with cursor.lock:
                if 0 <= cursor.number <= number:  # or another thread has moved it on, or broken it
                    page = self._advance(cursor, archive, number)
                    if cursor.number > number:
                        return page
                    if len(page) < _PAGE_BYTES:
                        return b""

    def _nearest(self, token: bytes, number: int) -> _Cursor:
        usable = [each for each in self._cursors if each.token == token and 0 <= each.number <= number]
        nearest = max(usable, key=lambda cursor: cursor.number, default=None) or _Cursor(token)
        others = [cursor for cursor in self._cursors if cursor is not nearest]
        self._cursors = [*others[-threading.active_count() - 3 :], nearest]  # one that is dropped closes
        return nearest

    def _advance(self, cursor: _Cursor, archive: _Archive, wanted: int) -> bytes:
        number = wanted if archive.seekable else cursor.number
        try:
            cursor.stream = cursor.stream or archive.source.open()
            if archive.seekable:
                cursor.stream.seek(number * _PAGE_BYTES)
            page = cursor.stream.read(_PAGE_BYTES)
        except BaseException:
            cursor.stream, cursor.number = None, -1
            raise
        with self._lock:
            self._keep(archive, number, page)
            cursor.number = number + 1
        return page

    def _keep(self, archive: _Archive, number: int, page: bytes) -> None:
        pages = self._pages[archive.token] = self._pages.pop(archive.token, {})
        pages[number] = page
        if len(pages) > archive.kept_bytes // _PAGE_BYTES + 1:
            del pages[next(iter(pages))]
        # There is room for one archive that is held, and for the one that it lies in.
        while sum(map(len, list(self._pages.values()))) > (HELD_BYTES + _WINDOW_BYTES) // _PAGE_BYTES + 2:
            self._pages.pop(next(iter(self._pages)), None)


_PAGES = _Pages()
system.after_fork(_PAGES.clear)  # another thread may have held a lock


# Members


class _Span(PieceReader):
    """``size`` bytes of an archive from ``start``, checked against ``crc`` if they are read in order."""

    def __init__(self, file: RawFile, start: int, size: int, path: str, crc: int = -1) -> None:
        super().__init__(size)
        self.is_near = not isinstance(file, _PagedFile)
        self._file = file
        self._start = start
        self._path = path
        self._expected_crc = crc
        self._crc = self._checked = 0

    def seekable(self) -> bool:
        return not isinstance(self._file, _PagedFile) or self._file.archive.reads_in_any_order

    def read_piece(self, limit: int) -> bytes:
        count = min(limit, self.size - self.position)
        if count <= 0:
            return b""
        self._file.seek(self._start + self.position)
        piece = self._file.read(count)
        if not piece:
            raise _damaged("archive", self._path, "the member's end is missing")
        end = self.position + len(piece)
        if self._expected_crc >= 0 and self.position <= self._checked < end:
            self._crc = isal_zlib.crc32(memoryview(piece)[self._checked - self.position :], self._crc)
            self._checked = end
            if end == self.size and self._crc != self._expected_crc:
                raise _damaged("zip", self._path, "the checksum is wrong")
        return piece

    def close(self) -> None:
        self._file.close()
        super().close()


class _TarMember(Origin):
    is_member = True

    def __init__(self, archive: _Archive, offset: int) -> None:
        self._archive = archive
        self._offset = offset
        self.is_sequential = not archive.seekable

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        return _Span(self._archive.open_raw(), self._offset, source.size, source.path)


@dataclass
class _ZipMember(Origin):
    """Where a member lies. A `ZipFile` would need the whole directory, in every process, to open it."""

    archive: _Archive
    header_offset: int
    packed_size: int
    method: int
    flags: int
    #: A later member has the same name and other bytes.
    is_repeated: int

    is_member = True

    def open(self, source: Source, *, peek_only: bool) -> RawFile:
        if self.is_repeated:
            problem = "the zip has a later file of the same name, which may be a newer version of this one"
            remedy = '--exclude "*~[0-9]*" keeps only the last; to keep all, unpack it with `unzip -B`'
            raise DataError(f"{problem}; {remedy}", path=source.path)
        if self.flags & 1:
            raise DataError("the member is encrypted; unpack the zip first", path=source.path)
        file = self.archive.open_raw()
        file.seek(self.header_offset if 0 <= self.header_offset < self.archive.size else self.archive.size)
        header = b""
        while len(header) < _ZIP_HEADER.size and (piece := file.read(_ZIP_HEADER.size - len(header))):
            header += piece
        magic, *lengths = _ZIP_HEADER.unpack(header.ljust(_ZIP_HEADER.size))
        if magic != b"PK\x03\x04":
            raise _damaged("zip", source.path, "the member's header is missing")
        start = self.header_offset + _ZIP_HEADER.size + sum(lengths)
        if self.method == 0:  # unlike zipfile's own reader, this one can seek
            return _Span(file, start, source.size, source.path, source.mtime_ns)
        return _Unzipped(_Span(file, start, self.packed_size, source.path), self, source)


def _zip_member(archive: _Archive, places: array[int], slot: int) -> _ZipMember:
    return _ZipMember(archive, *places[slot : slot + 5])


class _Unzipped(PieceReader):
    def __init__(self, span: _Span, member: _ZipMember, source: Source) -> None:
        import zipfile

        super().__init__(source.size)
        self._span: Any = span
        self._path = source.path
        info = zipfile.ZipInfo(source.path)
        info.compress_type, info.compress_size = member.method, member.packed_size
        info.file_size, info.CRC = source.size, source.mtime_ns
        try:
            self._file = zipfile.ZipExtFile(self._span, "r", info)
        except (NotImplementedError, RuntimeError) as error:
            problem = f"zip compression method {member.method} is not supported; unpack the zip first"
            raise DataError(problem, path=source.path) from error

    def read_piece(self, limit: int) -> bytes:
        with _blaming("zip", self._path):
            return self._file.read(limit)

    def close(self) -> None:
        self._span.close()
        super().close()
