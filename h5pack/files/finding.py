"""From the SOURCE arguments to the list of files: folders, globs, lists, pipes, archives and URLs."""

from __future__ import annotations

import os
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from h5pack.errors import DataError, Note, UsageError, quote, quote_some
from h5pack.files import remote
from h5pack.files.archives import ARCHIVE_SUFFIXES, archive_kind, list_archive
from h5pack.files.folders import Glob, split_search, walk
from h5pack.files.listing import Home, Listing, ListingBuilder
from h5pack.files.lists import expand_lists
from h5pack.files.members import read_held
from h5pack.files.natural import batched
from h5pack.files.patterns import Patterns, is_glob, is_paperwork, spells_extension
from h5pack.files.source import STDIN, Pipe, Source, format_suffix
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import SUFFIXES, sniff
from h5pack.units import count

__all__ = ["Listing", "find_sources"]

_HEAD_BYTES = 4096
_DEEPEST_ARCHIVE = 4
_PLAIN_SUFFIXES = tuple(suffix for suffix in SUFFIXES if suffix != ".txt")  # README.txt needs a look
_NAMED, _FOUND = Home(named=True), Home()


def find_sources(arguments: Sequence[str], options: ReadOptions, *, ignore: Collection[str] = ()) -> Listing:
    """The files that the arguments stand for: in their order, and in natural order within each.

    ``ignore`` holds the real paths of files to pass over in folders and globs, such as the output, and
    the redacted URLs of remote ones.
    """
    if sum(argument in (STDIN, "@" + STDIN) for argument in arguments) > 1:
        raise UsageError("stdin can be read only once, but - or @- is given twice")
    finder = _Finder(options, ignore)
    for is_url, group in groupby(expand_lists(arguments), remote.is_url):
        if is_url:
            finder.add_urls(group)
        else:
            for batch in batched(group, 1024):
                finder.add_local(batch)
    if not finder.found:
        raise DataError(f"no files to read in {quote_some(map(remote.redact, arguments))}{finder.why_none()}")
    return finder.found.finish(finder.notes())


class _Finder:
    """Decides, file by file, what is a source, and keeps count of what is not."""

    def __init__(self, options: ReadOptions, ignore: Collection[str]) -> None:
        self.found = ListingBuilder()
        self._options = options
        self._include = Patterns(options.include)
        self._exclude = Patterns(options.exclude)
        self._asked_for = Patterns([glob for glob in options.include if spells_extension(glob)])
        self._filtering = bool(options.include or options.exclude)
        self._ignored = {(s.st_dev, s.st_ino) for s in map(_status, ignore) if s}
        self._ignored_urls = set(filter(remote.is_url, ignore))
        self._filtered = 0
        self._unknown: Counter[str] = Counter()
        self._first_unknown = ""
        self._notes: list[Note] = []

    def add_local(self, arguments: list[str]) -> None:
        if not self._add_plain_files(_NAMED, arguments):
            for argument in arguments:
                self._add_argument(argument)

    def _add_argument(self, argument: str) -> None:
        status = None if argument == STDIN else _status(argument)
        if status and stat.S_ISREG(status.st_mode):
            self._offer(_NAMED, argument, status.st_size, status.st_mtime_ns)
        elif argument == STDIN or (status and not stat.S_ISDIR(status.st_mode)):
            self._add_pipe(argument)
        elif status or is_glob(argument):
            self._search(argument, is_folder=bool(status))
        elif not self._add_inside_archive(argument):
            try:
                os.stat(argument)
            except OSError as error:
                missing = isinstance(error, FileNotFoundError)
                problem = "no such file or folder" if missing else f"cannot be read: {error.strerror}"
                raise DataError(problem, path=argument or "''") from error

    def add_urls(self, urls: Iterable[str]) -> None:
        home = _NAMED
        for found in remote.look_up(urls):
            before = self._mark()
            named = found.is_file or spells_extension(found.pattern)
            if home.origin is not found.origin or home.named != named:
                home = Home(named, found.origin)
            start = None if found.is_file else len(found.root)
            for path, size, version in found.files:
                if found.is_file or path not in self._ignored_urls:
                    self._offer(home, path, size, version, start=start)
            if not found.is_file:
                self._require_more(found.root + found.pattern, before, is_folder=not found.pattern)

    def _add_pipe(self, path: str) -> None:
        home = Home(True, Pipe())
        pipe = home.source(path, -1, -1, 0)
        # Only the first source may be looked at now: one program may be feeding several pipes in turn.
        if not self.found and (kind := self._archive_kind(pipe)):
            data = read_held(pipe)
            held = Source(path, len(data), -1, data, origin=pipe.origin)
            if not self._expand(held, kind, Glob(""), len(path), 0):
                raise DataError("this is an office document; export it as CSV first", path=path)
        else:
            self.found.add(home, path, -1, -1)

    def _search(self, argument: str, *, is_folder: bool) -> None:
        root, glob = split_search(argument, is_folder=is_folder)
        before = self._mark()
        if os.path.isdir(root or "."):
            asked = not is_folder and spells_extension(argument)
            unknown = self._unknown.copy()
            self._walk(root, glob, _NAMED if asked else _FOUND)
            if len(self.found) == before[0] and not asked and (self._options.format or not is_folder):
                self._unknown = unknown  # nothing has a known extension, so these must be the files meant
                self._walk(root, glob, _NAMED)
        elif self._add_inside_archive(argument):
            return
        self._require_more(argument, before, is_folder=is_folder)

    def _walk(self, root: str, glob: Glob, home: Home) -> None:
        for paths in walk(root, glob, self._is_excluded):
            if self._add_plain_files(home, paths):
                continue
            for path in paths:
                status = _status(path)
                if status is None:  # such as a broken link: if it looks like data, reading will report it
                    self._offer(home, path, -1, -1, start=len(root))
                elif not stat.S_ISREG(status.st_mode):
                    self._pass_over(path, "")
                elif (status.st_dev, status.st_ino) not in self._ignored:
                    self._offer(home, path, status.st_size, status.st_mtime_ns, start=len(root))

    def _add_plain_files(self, home: Home, paths: list[str]) -> bool:
        """A shortcut for the usual case, in which `_offer` would take every one as it is."""
        if self._filtering or not paths or not all(path.endswith(_PLAIN_SUFFIXES) for path in paths):
            return False
        try:
            statuses = list(map(os.stat, paths))
        except (OSError, ValueError):
            return False
        if not all(map(stat.S_ISREG, {status.st_mode for status in statuses})):
            return False
        if not {inode for _, inode in self._ignored}.isdisjoint([status.st_ino for status in statuses]):
            return False
        self.found.add_many(home, paths, [s.st_size for s in statuses], [s.st_mtime_ns for s in statuses])
        return True

    def _add_inside_archive(self, argument: str) -> bool:
        """Take ``a.zip/in.csv`` or ``a.zip/*.csv``, since that is how members are shown."""
        outer = argument
        while (outer := outer.rpartition("/")[0]) and not os.path.isdir(outer):
            status = _status(outer)
            if status and stat.S_ISREG(status.st_mode):
                source = Source(outer, status.st_size, status.st_mtime_ns)
                kind, before = self._archive_kind(source), self._mark()
                if kind and self._expand(source, kind, Glob(argument[len(outer) :]), len(outer), 0):
                    self._require_more(argument, before, is_folder=False)
                    return True
        return False

    def _offer(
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
        if self._filtering and self._is_excluded(path, start):
            return
        suffix = format_suffix(path)
        included = not self._include or self._include.match(path, start)
        asked = home.named or (self._filtering and self._asked_for.match(path))
        known = suffix in SUFFIXES and suffix not in ARCHIVE_SUFFIXES
        if not asked and suffix in ("", ".txt") and is_paperwork(path.rpartition("/")[2]):
            return self._pass_over(path, suffix)
        if not known:
            source = home.source(path, size, mtime_ns, slot)
            bare = not suffix[1:].strip("0123456789")  # no extension, or a shard's number
            if suffix in ARCHIVE_SUFFIXES or (included and (asked or bare)):
                if source.origin and source.origin.is_remote and start is not None and bare:
                    head = None  # a look would cost a request for each file
                else:
                    head = self._head(source)
                kind = self._archive_kind(source, head) if head else None
                if kind and depth < _DEEPEST_ARCHIVE:
                    inside = len(path) - 1 if start is None else start
                    if self._expand(source, kind, Glob(""), inside, depth + 1):
                        return
                known = not head or suffix in ARCHIVE_SUFFIXES or sniff(head, suffix) is not None
        if not included:
            self._filtered += 1
        elif known or asked:
            self.found.add(home, path, size, mtime_ns, slot)
        else:
            self._pass_over(path, suffix)

    def _expand(self, source: Source, kind: str, glob: Glob, start: int, depth: int) -> bool:
        contents = list_archive(source, kind)
        if contents is None:
            return False
        before = self._mark()
        for name in filter(glob.matches, contents.order):
            self._offer(contents.home, f"{source.path}/{name}", *contents.members[name], start, depth)
        if not contents.natural:
            text = (
                f"{source.path} is compressed and too large to hold in memory, so its files are read in the "
                "order in which they were packed; a zip or a plain tar is read in natural order"
            )
            self._notes.append(Note("archive order", text))
        if source.named and depth == 1:
            self._require_more(source.path, before, is_folder=True)
        return True

    def _head(self, source: Source) -> bytes | None:
        """None if the file cannot be read, which is for its reader to report, under ``--on-error``."""
        try:
            with source.open(peek_only=True) as stream:
                return stream.peek(512 if source.is_pipe else _HEAD_BYTES)
        except DataError:
            return None

    def _archive_kind(self, source: Source, head: bytes | None = None) -> str | None:
        head = head or self._head(source) or b""
        kind = archive_kind(head)
        if kind == "zip" and (sniff(head, source.suffix) or self._options.format == sniff(head, "") == "npz"):
            return None  # npz and torch files are zips too
        return kind

    def _is_excluded(self, path: str, start: int | None = None) -> bool:
        excluded = self._exclude.match(path, start)
        self._filtered += excluded
        return excluded

    def _pass_over(self, path: str, suffix: str) -> None:
        self._first_unknown = self._first_unknown if self._unknown else path
        self._unknown[suffix if suffix not in SUFFIXES else ""] += 1

    def _mark(self) -> tuple[int, int]:
        return len(self.found), self._filtered

    def _require_more(self, argument: str, before: tuple[int, int], *, is_folder: bool) -> None:
        """An argument that gives nothing is a mistake, unless the user's own filters emptied it."""
        if self._mark() == before:
            problem = "there are no files to read in it" if is_folder else "no file matches"
            raise DataError(problem + self.why_none(), path=argument)

    def why_none(self) -> str:
        reasons = [self._describe_unknown()] if self._unknown else []
        if self._filtered:
            reasons.append(f"--include and --exclude left out {self._filtered:,}")
        return "".join(f"; {reason}" for reason in reasons)

    def _describe_unknown(self) -> str:
        total = sum(self._unknown.values())
        text = f"passed over {count(total, 'file')} of no known format, such as {self._first_unknown}"
        suffixes = [suffix for suffix, _ in self._unknown.most_common(2) if suffix]
        return (
            f"{text} (--include {quote('*' + suffixes[0])} reads files by their content)"
            if suffixes
            else text
        )

    def notes(self) -> list[Note]:
        return self._notes[:1] + [Note("unknown files", self._describe_unknown())] * bool(self._unknown)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None
