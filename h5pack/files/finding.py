"""From the SOURCE arguments to the list of files: folders, globs, lists, pipes, archives and URLs."""

from __future__ import annotations

import os
import re
import stat
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from h5pack.errors import DataError, Note, UsageError, quote_some
from h5pack.files.archives import ARCHIVE_SUFFIXES, archive_kind, list_archive, read_held
from h5pack.files.doubts import refuse_copies, refuse_lost
from h5pack.files.filters import Filters, PathGlobs
from h5pack.files.listing import Home, Listing, ListingBuilder
from h5pack.files.names import (
    COMPRESSION_SUFFIXES,
    TABLE_LOGS,
    Glob,
    batched,
    format_suffix,
    is_glob,
    natural_order,
    split_glob,
    table_log,
)
from h5pack.files.samples import find_samples
from h5pack.files.source import STDIN, Held, Pipe, Source
from h5pack.files.urls import is_url, redact
from h5pack.native.files import stat_files
from h5pack.schema import Array
from h5pack.system import spell

_HEAD_BYTES = 4096
_LONGEST_LINE_BYTES = 1 << 16
_DEEPEST_ARCHIVE = 4
_BATCH = 2048
# So few files are quicker to take one by one than as arrays.
_FEW = 8
_NAMED, _FOUND = Home(named=True), Home()
# A file's home, path, size, time and slot.
_File = tuple[Home, str, int, int, int]

# READMEs and the like, which would pass for delimited text.
_PAPERWORK = re.compile(
    r"(?:readme|licen[cs]e|copying|notice|changelog|authors|makefile|(?:md5|sha\d+)sums?)(?:\.txt)?$",
    re.IGNORECASE,
)
# What Windows leaves in folders of pictures.
_LITTER = ("/Thumbs.db", "/desktop.ini")


@dataclass(frozen=True)
class Search:
    """Which of the files in a folder, glob or archive are sources."""

    #: The endings, such as ``.csv``, of files that are taken unseen.
    suffixes: Collection[str]
    #: Whether a file with these first bytes and this ending can be read. A zip that can is not an archive.
    is_readable: Callable[[bytes, str], bool]
    #: Endings that are taken only where an argument gives nothing else.
    spare_suffixes: Collection[str] = ()
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    #: The user has named the format, so a folder without any known ending gives all its files.
    format_given: bool = False
    #: Every ordinary file is a source, and only archives that are asked for by name are opened.
    everything: bool = False
    #: Whether the archive at a path is one source, if its members make up samples.
    joins_samples: Callable[[str], bool] | None = None
    #: The kind of each ending of pictures and sound. Without spares either, the commonest kind is taken.
    media_suffixes: Mapping[str, str] = field(default_factory=dict)


def find_sources(arguments: Sequence[str], search: Search, *, ignore: Collection[str] = ()) -> Listing:
    """The files that the arguments stand for: in their order, and in natural order within each.

    ``ignore`` holds the real paths of files to pass over in folders and globs, such as the output, and
    the redacted URLs of remote ones.
    """
    if sum(argument in (STDIN, "@" + STDIN) for argument in arguments) > 1:
        raise UsageError("stdin can be read only once, but - or @- is given twice")
    finder = _Finder(search, ignore)
    for are_urls, group in groupby(_expand_lists(arguments), is_url):
        if are_urls:
            finder.add_urls(group)
        else:
            for batch in batched(group, _BATCH):
                finder.add_local(batch)
    if not finder.found:
        named = quote_some(map(redact, arguments))
        raise DataError(f"no files to read in {named}{finder.filters.why_none()}")
    return finder.finish()


def _expand_lists(arguments: Sequence[str]) -> Iterator[str]:
    """The arguments, with the lines of each ``@list`` in its place."""
    for argument in arguments:
        if argument.startswith("@") and (os.path.exists(argument[1:]) or not os.path.lexists(argument)):
            yield from map(spell, _read_list(spell(argument[1:])))
        else:
            yield argument


def _read_list(path: str) -> Iterator[str]:
    if path != STDIN and not os.path.exists(path):
        raise DataError("no such list of files", path=redact(path))
    is_pipe = path == STDIN or not os.path.isfile(path)
    with Source(path, -1, -1, origin=Pipe() if is_pipe else None).open() as stream:
        if stream.peek(2) == b"\xff\xfe":  # as Windows PowerShell writes
            yield from filter(str.strip, re.split("\r?\n", stream.read().decode("utf-16", "replace")))
            return
        if stream.peek(3) == b"\xef\xbb\xbf":
            stream.read(3)
        # A list from `find -print0` has NULs, and then its names may hold newlines.
        separator = b"\0" if b"\0" in stream.peek(_LONGEST_LINE_BYTES) else b"\n"
        rest = b""
        while block := stream.read(_LONGEST_LINE_BYTES) or (rest and separator):
            *lines, rest = (rest + block).split(separator)
            if len(rest) > _LONGEST_LINE_BYTES or (separator == b"\n" and b"\0" in block):
                raise DataError("this is not a list of paths, one a line", path=path)
            names = (line.removesuffix(b"\r") for line in lines if line.strip())
            yield from (name.decode(sys.getfilesystemencoding(), "surrogateescape") for name in names)


def _spells_extension(pattern: str) -> bool:
    """Whether a glob asks for files by their ending, as ``*.dat`` does and ``train*`` does not."""
    return "." in pattern.rpartition("/")[2] and not pattern.endswith("*")


class _Finder:
    """Decides, file by file, what is a source, and keeps count of what is not."""

    def __init__(self, search: Search, ignore: Collection[str]) -> None:
        self.found = ListingBuilder()
        self._search = search
        self.filters = Filters(search.include, search.exclude)
        self._asked_for = PathGlobs(filter(_spells_extension, search.include))
        # Files with these endings need no look. README.txt does.
        plain = [suffix for suffix in search.suffixes if suffix != ".txt" and suffix not in ARCHIVE_SUFFIXES]
        self._plain_endings = (
            *plain,
            *(suffix + packed for packed in COMPRESSION_SUFFIXES for suffix in plain),
        )
        ignored = stat_files("", list(ignore))
        # Some of Windows' network drives give every file the inode 0.
        self._ignored = set(ignored[ignored["inode"] != 0][["device", "inode"]].tolist())
        self._ignored_urls = set(filter(is_url, ignore))
        #: The files of unknown endings, which wait until their argument is known to give nothing else.
        self._waiting: list[_File] = []
        #: For each search, its part of the listing, and the files that it has left out.
        self._searches: list[tuple[slice, list[str]]] = []
        self._left_out: list[str] = []
        self._table_logs: set[str] = set()
        self._notes: dict[str, Note] = {}

    # Arguments

    def add_local(self, arguments: list[str]) -> None:
        statuses = stat_files("", arguments)
        if STDIN in arguments or not self._add_plain_files(_NAMED, arguments, statuses):
            for argument, (kind, size, mtime_ns, stamp, *_) in zip(arguments, statuses.tolist(), strict=True):
                self._add_argument(argument, kind, size, mtime_ns, stamp)

    def _add_argument(self, argument: str, kind: int, size: int, mtime_ns: int, stamp: int) -> None:
        if argument == STDIN or kind not in (0, stat.S_IFREG, stat.S_IFDIR):
            self._add_pipe(argument)
        elif kind == stat.S_IFREG:
            self._consider(_NAMED, argument, size, mtime_ns, stamp)
        elif kind == stat.S_IFDIR:
            self._add_search(argument, argument.removesuffix("/") + "/", "")
        elif is_glob(argument):
            self._add_search(argument, *split_glob(argument))
        elif not self._add_inside_archive(argument):
            try:
                os.stat(argument)
            except OSError as error:
                missing = isinstance(error, FileNotFoundError)
                problem = "no such file or folder" if missing else f"cannot be read: {error.strerror}"
                raise DataError(problem, path=argument or "''") from error

    def add_urls(self, urls: Iterable[str]) -> None:
        from h5pack.files.remote import look_up

        home = _NAMED
        for found in look_up(urls):
            before = self._counts()
            named = found.is_file or _spells_extension(found.pattern)
            if home.origin is not found.origin or home.named != named:
                home = Home(named, found.origin)
            start = None if found.is_file else len(found.root)
            for path, size, version in found.files:
                if not found.is_file and (log := table_log(path[start:])):
                    self._table_logs.add(found.root + log)
                elif found.is_file or path not in self._ignored_urls:
                    self._consider(home, path, size, version, start=start)
            if not found.is_file:
                self._end_argument(found.root + found.pattern, before, is_folder=not found.pattern)

    def _add_pipe(self, path: str) -> None:
        home = Home(True, Pipe())
        pipe = home.source(path, -1, -1, 0)
        # Only the first source may be looked at now: one program may be feeding several pipes in turn.
        if not self.found and (kind := self._archive_kind(pipe)):
            data = read_held(pipe)
            held = Source(path, len(data), -1, data, origin=pipe.origin)
            whole = Home(True, Held(data)), path, len(data), -1, 0
            if not self._add_members(held, kind, Glob(""), len(path), 0, whole):
                raise DataError("this is an office document; export it as CSV first", path=path)
            self._end_argument(path, (0, 0), is_folder=True)
        else:
            self.found.add(home, path, -1, -1)

    # Folders

    def _add_search(self, argument: str, root: str, pattern: str) -> None:
        """Add the files below ``root`` that match a glob, or all of them for an empty one."""
        before = self._counts()
        if os.path.isdir(root or "."):
            glob = Glob(pattern)
            self._walk(_NAMED if _spells_extension(pattern) else _FOUND, root, len(root), glob, glob.start)
        elif self._add_inside_archive(argument):
            return
        self._end_argument(argument, before, is_folder=not pattern)

    def _walk(
        self,
        home: Home,
        folder: str,
        start: int,
        glob: Glob,
        state: frozenset[int],
        above: frozenset[tuple[int, int]] = frozenset(),
    ) -> None:
        """Add what matches in a folder, in natural order. Links are followed, except in a circle."""
        try:
            status = os.stat(folder or ".")
            if (identity := (status.st_dev, status.st_ino)) in above and status.st_ino:
                return
            with os.scandir(folder or ".") as entries:
                names = natural_order(map(_name_of, entries))
        except OSError as error:
            problem = f"the folder cannot be listed: {error.strerror}; --exclude passes over it"
            raise DataError(problem, path=folder) from error
        for batch in batched(names, _BATCH):
            has_folders = "/" in "".join(batch)
            for is_folder, run in groupby(batch, _is_folder) if has_folders else [(False, batch)]:
                if not is_folder:
                    self._add_files(home, folder, start, glob, state, list(run))
                    continue
                for name in run:
                    path = folder + name[:-1]
                    if name[:-1] in TABLE_LOGS and _is_table_log(path):
                        self._table_logs.add(path)
                    if not (inside := glob.enter(state, name[:-1])):
                        if glob.takes_all(state):
                            self.filters.pass_over_hidden(path, start)
                    elif not self.filters.excludes(path):
                        self._walk(home, folder + name, start, glob, inside, above | {identity})

    def _add_files(
        self, home: Home, folder: str, start: int, glob: Glob, state: frozenset[int], names: list[str]
    ) -> None:
        taken = glob.select(state, names)
        missed = sorted(set(names).difference(taken)) if len(taken) < len(names) else []
        if glob.takes_all(state):
            for name in missed:
                self.filters.pass_over_hidden(folder + name, start)
        else:
            for name in glob.in_any_case.select(state, missed):
                self.filters.pass_over_miscased(folder + name, start)
        paths, statuses = list(map(folder.__add__, taken)), stat_files(folder, taken)
        if self._add_plain_files(home, paths, statuses):
            return
        for path, (kind, size, mtime_ns, stamp, device, inode) in zip(paths, statuses.tolist(), strict=True):
            if kind == 0:  # such as a broken link: if it looks like data, reading will report it
                self._consider(home, path, -1, -1, start=start)
            elif kind != stat.S_IFREG:
                self._leave_out(path, start)
            elif (device, inode) not in self._ignored:
                self._consider(home, path, size, mtime_ns, stamp, start)

    def _add_plain_files(self, home: Home, paths: list[str], statuses: Array) -> bool:
        """A shortcut for the usual case, in which `_consider` would take every one as it is."""
        if self.filters.include or self.filters.exclude:
            return False
        if len(paths) < _FEW or (statuses["type"] != stat.S_IFREG).any():
            return False
        if any((statuses["inode"] == np.uint64(inode)).any() for _, inode in self._ignored):
            return False
        if (home.named or not self._search.everything) and not all(
            path.endswith(self._plain_endings) for path in paths
        ):
            return False
        if any(path.endswith(_LITTER) for path in paths if self._search.everything):
            return False
        self.found.add_many(home, paths, statuses["size"], statuses["mtime_ns"], statuses["stamp"])
        return True

    # Files and archives

    def _consider(
        self,
        home: Home,
        path: str,
        size: int,
        mtime_ns: int,
        slot: int = 0,
        start: int | None = None,
        depth: int = 0,
    ) -> None:
        """Add a file, or its members, or pass over it. The search for it began at ``start`` in its path."""
        if self.filters.excludes(path, start) or (path.endswith(_LITTER) and not home.named):
            return
        search, suffix = self._search, format_suffix(path)
        included = self.filters.includes(path, start)
        asked = home.named or self._asked_for.match(path)
        if search.everything:
            known = not (home.named and suffix in ARCHIVE_SUFFIXES)
        elif not asked and suffix in ("", ".txt") and _PAPERWORK.match(path.rpartition("/")[2]):
            self.filters.unknown += [path] if included else []
            return
        else:
            known = suffix in search.suffixes and suffix not in ARCHIVE_SUFFIXES
        bare = not suffix[1:].strip("0123456789")  # no extension, or a shard's number
        if not known and (suffix in ARCHIVE_SUFFIXES or (included and (asked or bare))):
            source = home.source(path, size, mtime_ns, slot)
            # A look at each of many remote files would cost a request.
            unseen = bare and start is not None and source.origin is not None and source.origin.is_remote
            head = None if unseen else self._head(source)
            kind = self._archive_kind(source, head) if head and depth < _DEEPEST_ARCHIVE else None
            inside = len(path) - 1 if start is None else start
            whole = home, path, size, mtime_ns, slot
            if kind and self._add_members(source, kind, Glob(""), inside, depth + 1, whole):
                return
            known = not head or suffix in ARCHIVE_SUFFIXES or search.is_readable(head, suffix)
        if not included:
            self.filters.filtered += 1
            self.filters.pass_over_miscased(path, start)
        elif known or asked:
            self.found.add(home, path, size, mtime_ns, slot)
        else:
            self._waiting.append((home, path, size, mtime_ns, slot))

    def _leave_out(self, path: str, start: int) -> None:
        """Note a pipe, a device or a link to nothing."""
        if self.filters.allows(path, start):
            self._left_out.append(path)

    def _add_inside_archive(self, argument: str) -> bool:
        """Take ``a.zip/in.csv`` or ``a.zip/*.csv``, since that is how members are shown."""
        outer = argument
        while (outer := outer.rpartition("/")[0]) and not os.path.isdir(outer):
            if os.path.isfile(outer):
                source, before = Source.local(outer), self._counts()
                kind = self._archive_kind(source)
                if kind and self._add_members(source, kind, Glob(argument[len(outer) :]), len(outer), 0):
                    self._end_argument(argument, before, is_folder=False)
                    return True
        return False

    def _add_members(
        self, source: Source, kind: str, glob: Glob, start: int, depth: int, whole: _File | None = None
    ) -> bool:
        """Add the members that match, or ``whole`` if they are samples. False if the file is a document."""
        contents = list_archive(source, kind)
        if contents is None:
            return False
        before, root = self._counts(), source.path + "/"
        allowed = (name for name in contents.members if self.filters.allows(root + name, start))
        joins = self._search.joins_samples
        if whole and joins and joins(source.path) and find_samples(allowed):
            self.found.add(*whole)
            return True
        for name, member in contents.members.items():
            if log := table_log(name):
                self._table_logs.add(root + log)
            if not glob.matches(name):
                if hidden := glob.hidden_part(name):
                    self.filters.pass_over_hidden(root + hidden, start)
                elif glob.in_any_case.matches(name):
                    self.filters.pass_over_miscased(root + name, start)
            elif member is None:
                self._leave_out(root + name, start)
            else:
                self._consider(contents.home, root + name, *member, start, depth)
        for note in contents.notes:
            self._notes.setdefault(note.topic, note)
        if source.named and depth == 1:
            self._end_argument(source.path, before, is_folder=True)
        return True

    def _head(self, source: Source) -> bytes | None:
        """The first bytes. None if they cannot be read, which the file's reader reports later."""
        try:
            with source.open(peek_only=True) as stream:
                return stream.peek(512 if source.is_pipe else _HEAD_BYTES)
        except DataError:
            return None

    def _archive_kind(self, source: Source, head: bytes | None = None) -> str | None:
        head = head or self._head(source) or b""
        kind = archive_kind(head)
        return None if kind == "zip" and self._search.is_readable(head, source.suffix) else kind

    # The end of an argument

    def _counts(self) -> tuple[int, int]:
        """How many files have been taken and filtered out so far."""
        return len(self.found), self.filters.filtered

    def _end_argument(self, argument: str, before: tuple[int, int], *, is_folder: bool) -> None:
        """Decide on the files that waited. Refuse an argument that gives none, unless filters emptied it."""
        waiting, self._waiting = self._waiting, []
        spares = {path for _, path, *_ in waiting if format_suffix(path) in self._search.spare_suffixes}
        if not spares:
            kinds = [self._search.media_suffixes.get(format_suffix(path)) for _, path, *_ in waiting]
            for usual, _ in Counter(filter(None, kinds)).most_common(1):
                spares = {file[1] for file, kind in zip(waiting, kinds, strict=True) if kind == usual}
        # If nothing has a known ending, the other files must be the ones meant.
        is_bare = len(self.found) == before[0]
        takes_all = self._search.format_given or not (spares or is_folder)
        named = {home: replace(home, named=True) for home, *_ in waiting}
        for home, path, *numbers in waiting:
            if is_bare and (takes_all or path in spares):
                self.found.add(named[home] if takes_all else home, path, *numbers)
            else:
                self._left_out.append(path)
        self._searches.append((slice(before[0], len(self.found)), self._left_out))
        for path in self._left_out:
            kind = self._search.media_suffixes.get(format_suffix(path))
            (self.filters.media.setdefault(kind, []) if kind else self.filters.unknown).append(path)
        self._left_out = []
        if self._counts() == before:
            problem = "there are no files to read in it" if is_folder else "no file matches"
            raise DataError(problem + self.filters.why_none(), path=argument)

    def finish(self) -> Listing:
        """The listing, unless it may lack rows, repeat them, or hold those that a table has deleted."""
        listing = self.found.finish([*self._notes.values()])
        if miscased := dict.fromkeys(self.filters.miscased):
            for path in listing.paths():  # another argument may have given it
                miscased.pop(path, None)
            self.filters.miscased = list(miscased)
        listing.notes.extend(self.filters.notes())
        for log in sorted(self._table_logs):
            name = log.rpartition("/")[2]
            table = log.removesuffix(name)
            if self._search.everything or self.filters.exclude.match(log):
                continue
            if any(path.startswith(table) for path in listing.paths()):
                raise DataError(
                    f"this is {TABLE_LOGS[name]} table, whose files also hold rows that were deleted or "
                    f"replaced; export it as Parquet, or read them all with --exclude {name}",
                    path=table.removesuffix("/") or ".",
                )
        suffixes = {*self._search.suffixes, *self._search.spare_suffixes}
        for part, left_out in self._searches:
            refuse_lost(listing[part], left_out, suffixes)
            if not self._search.everything:
                refuse_copies(listing[part], suffixes)
        return listing


def _name_of(entry: os.DirEntry[str]) -> str:
    """The name of a folder entry, with a slash at the end if it is a folder."""
    try:
        return entry.name + "/" if entry.is_dir() else entry.name
    except OSError:  # a link that leads to itself
        return entry.name


def _is_folder(name: str) -> bool:
    return name[-1] == "/"


def _is_table_log(folder: str) -> bool:
    name, files = os.path.basename(folder), [""]
    with suppress(OSError):
        files += os.listdir(folder)
    return any(table_log(f"{name}/{file}") for file in files)
