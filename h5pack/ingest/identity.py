"""Whether a file is one that a store has recorded, and whether it is still the same.

Append, resume, sync, merge and ``verify --sources`` all ask it here.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
from isal import isal_zlib

from h5pack.errors import DataError, quote
from h5pack.files.listing import Listing
from h5pack.files.names import without_query
from h5pack.files.source import Source
from h5pack.files.urls import is_url
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.joins.paths import key_of, values_of_path
from h5pack.ingest.recipe import Recipe
from h5pack.schema import Array
from h5pack.storage.existing import Existing
from h5pack.storage.ledger import UNKNOWN, Entry, Role
from h5pack.system import real_path, spell

_TICK_NS = 100


class Recorded(NamedTuple):
    """A file that a store has: its number, the folder that its path starts from, and its entry."""

    number: int
    folder: str
    entry: Entry

    @property
    def path(self) -> str:
        return os.path.join(self.folder, self.entry.path)


class Known(NamedTuple):
    """For each file of a listing: the number of its entry in a store, or -1, and whether it is unchanged."""

    numbers: Array
    unchanged: Array


def entry_of(source: Source, crc32: int = UNKNOWN) -> Entry:
    return Entry(source.path, source.size, source.mtime_ns, crc32, stamp=source.stamp)


def is_unchanged(source: Source, entry: Entry, *, doubt: bool = False) -> bool:
    """Whether a file is as recorded. Equal size, time and stamp are trusted; otherwise the CRC decides.

    If no CRC was recorded, another stamp counts as a change only with ``doubt``, for callers that can read
    the file again.
    """
    if source.is_pipe or source.size != entry.size:
        return False
    same_time = _same_time(source, entry)
    if entry.crc32 == UNKNOWN:
        return same_time and (not doubt or entry.stamp in (source.stamp, UNKNOWN))
    trusted = entry.stamp == source.stamp or (entry.stamp == UNKNOWN and not doubt)
    return (same_time and trusted) or crc32_of(source) == entry.crc32


def _same_time(source: Source, entry: Entry) -> bool:
    """Whether the times are equal, allowing for Windows, which rounds them down to 100 ns."""
    early, late = sorted((source.mtime_ns, entry.mtime_ns))
    return entry.mtime_ns != UNKNOWN and early in (late, late - late % _TICK_NS)


def crc32_of(source: Source, nbytes: int = 1 << 62) -> int:
    """The CRC of the file's raw bytes, or of the first ``nbytes`` of them."""
    crc32 = 0
    with source.open(decompress=False) as stream:
        while nbytes and (data := stream.read(min(nbytes, BLOCK_BYTES))):
            crc32, nbytes = isal_zlib.crc32(data, crc32), nbytes - len(data)
    return crc32


def is_file(entry: Entry) -> bool:
    """Whether an entry is a source that can be read again, unlike a pipe or rows from Python."""
    return entry.role != Role.GROUP and (entry.size != UNKNOWN or is_url(entry.path))


def recorded_files(store: Existing) -> Iterator[Recorded]:
    for run, numbers, _ in store.runs():
        yield from (Recorded(n, run.folder, store.entries[n]) for n in numbers if is_file(store.entries[n]))


def attached_files(store: Existing) -> dict[str, list[int]]:
    """The numbers of the files that ``--attach`` read for each field, over all of a store's runs."""
    files: dict[str, list[int]] = {}
    for run, numbers, _ in store.runs():
        rest = [number for number in numbers if store.entries[number].role == Role.ATTACHED]
        for name, count in run.attached.items():
            files.setdefault(name, []).extend(rest[:count])
            del rest[:count]
    return files


def find_known(
    listing: Listing, store: Existing, recipe: Recipe, *, attached: str | None = None, doubt: bool = False
) -> Known:
    """Find files among a store's sources or, with ``attached``, among the files of that field.

    A file is known by its path, by where that leads through links, or by its name and content.
    """
    others = {n for name, numbers in attached_files(store).items() if name != attached for n in numbers}
    recorded = [
        each
        for each in recorded_files(store)
        if (each.entry.role == Role.ATTACHED) == (attached is not None) and each.number not in others
    ]
    here, entries = spell(os.getcwd()), store.entries
    by_path = {entry.path: number for number, folder, entry in recorded if folder == here}
    numbers = np.array([by_path.get(path, -1) for path in listing.paths()], np.int64)
    facts = np.array([*(entry[1:] for entry in entries), (UNKNOWN,) * 5], np.int64)
    search = _Search(listing, recorded, recipe, numbers)
    if len(rest := np.flatnonzero((numbers < 0) | (facts[numbers, 3] == Role.SKIPPED))):
        search.look_for(rest.tolist())
    search.tell_repeats_apart()
    sizes, mtimes, _, _, stamps = facts[numbers].T
    possible = (numbers >= 0) & ~search.doubted & (sizes == listing.sizes)
    unchanged = possible & (mtimes == listing.mtimes) & (mtimes != UNKNOWN) & (stamps == listing.stamps)
    for file in np.flatnonzero(possible & ~unchanged).tolist():
        unchanged[file] = is_unchanged(listing[file], entries[numbers[file]], doubt=doubt)
    return Known(numbers, unchanged)


class _Search:
    """Finds the entries of files whose paths are not spelled as they were, and fills in ``numbers``."""

    def __init__(self, listing: Listing, recorded: list[Recorded], recipe: Recipe, numbers: Array) -> None:
        #: The files that are taken to have changed, whatever their size and time.
        self.doubted = np.zeros(len(listing), bool)
        self._listing = listing
        self._recorded = recorded
        self._recipe = recipe
        self._numbers = numbers
        self._real_folder = cache(real_path)

    def look_for(self, files: list[int]) -> None:
        taken = set(self._numbers.tolist())
        by_place = {
            self._place(each, may_be_link=each.number not in taken): each.number for each in self._recorded
        }
        numbered = {each.number: each for each in self._recorded if is_url(each.entry.path)}
        lost: dict[int, Source] = {}
        for file in files:
            source = self._listing[file]
            place = self._place(Recorded(-1, "", Entry(source.path)))
            found = -1 if source.is_pipe else by_place.get(place, -1)
            if found < 0 and (bare := without_query(source.path)) != source.path:  # as with ?download=1
                twin = numbered.get(by_place.get(unquote(bare), -1))
                found = twin.number if twin and _same_content(source, twin) else -1
            self._numbers[file] = max(self._numbers[file], found)
            if self._numbers[file] < 0 and not source.is_pipe:
                lost[file] = source
        self._from_other_working_folders(lost)
        self._from_other_folders({file: each for file, each in lost.items() if self._numbers[file] < 0})

    def tell_repeats_apart(self) -> None:
        """A file that is both listed and stored several times gets its entries in their order."""
        known = self._numbers[self._numbers >= 0]
        if len(np.unique(known)) == len(known):
            return
        places = {
            each.number: self._place(each) for each in self._recorded if each.entry.role != Role.SKIPPED
        }
        copies: dict[str | None, deque[int]] = defaultdict(deque)
        for number, place in places.items():
            copies[place].append(number)
        for file, number in enumerate(self._numbers.tolist()):
            if waiting := copies[places.get(number)]:
                self._numbers[file] = waiting.popleft()

    def _place(self, file: Recorded, *, may_be_link: bool = True) -> str:
        if is_url(file.entry.path):
            return unquote(file.entry.path)
        head, name = os.path.split(spell(file.path) if may_be_link else file.path)
        place = posixpath.join(self._real_folder(head), name)
        return real_path(place) if may_be_link and os.path.islink(place) else place

    def _from_other_working_folders(self, lost: dict[int, Source]) -> None:
        """Match files by relative path, if an earlier working folder is gone or this is a copy of it."""
        by_spelling = {os.path.normpath(source.path): file for file, source in lost.items()}
        pairs: dict[str, list[tuple[int, Recorded]]] = {}
        for each in self._recorded:
            if (file := by_spelling.get(os.path.normpath(each.entry.path))) is not None:
                pairs.setdefault(each.folder, []).append((file, each))
        for folder, alike in pairs.items():
            copied = any(_same_content(lost[file], each) for file, each in alike)
            if copied or not os.path.isdir(folder):
                for file, each in alike:
                    self._numbers[file], self.doubted[file] = each.number, not copied

    def _from_other_folders(self, lost: dict[int, Source]) -> None:
        """Find the folders that were moved or copied, by their files with the same name and content.

        One such file is enough if it has kept its time; else it may be another day's, and equal by chance.
        It also is if it came with other such files and the store has nothing else from its folder, as when
        a growing folder is carried to and fro.
        The other files of a folder that is gone have moved with it, whether or not they have changed.
        """
        moves: dict[Path, Path] = {}
        found = self._find_twins(lost)
        equal = [lost[file].path for twins in found.values() for file, _ in twins]
        arrived = cache(lambda: _files_below(equal))
        recorded = cache(lambda: _files_below(each.path for each in self._recorded))
        for (old, new), twins in found.items():
            if (
                len(twins) > 1
                or _same_time(lost[twins[0][0]], twins[0][1].entry)
                or (arrived()[new] > 1 and recorded()[old.absolute()] == 1)
            ):
                for file, each in twins:
                    self._numbers[file] = each.number
                if not old.exists():
                    moves[old] = new
        by_place = {Path(source.path).absolute(): file for file, source in lost.items()} if moves else {}
        for each in self._recorded if moves else ():
            for old in moves.keys() & Path(each.path).parents:
                moved = by_place.get(moves[old] / Path(each.path).relative_to(old))
                if moved is not None and self._numbers[moved] < 0:
                    self._numbers[moved] = each.number

    def _find_twins(self, lost: dict[int, Source]) -> dict[tuple[Path, Path], list[tuple[int, Recorded]]]:
        """The lost files that equal one that is no longer listed, by the two folders in which they differ."""
        taken = set(self._numbers.tolist())
        alike: dict[tuple[str, int], dict[object, deque[Recorded]]] = defaultdict(lambda: defaultdict(deque))
        for each in self._recorded if lost else ():
            if each.number not in taken:
                entry = each.entry
                # While the original exists, a copy whose path gives other field values is a new file.
                said = values_of_path(entry.path, self._recipe) if os.path.exists(each.path) else None
                content = entry.mtime_ns // _TICK_NS if entry.crc32 == UNKNOWN else entry.crc32
                alike[os.path.basename(entry.path), entry.size][content, said].append(each)
        twins: dict[tuple[Path, Path], list[tuple[int, Recorded]]] = defaultdict(list)
        for file, source in lost.items():
            by_content = alike.get((os.path.basename(source.path), source.size))
            if not (source.is_local and by_content):
                continue
            contents = crc32_of(source), source.mtime_ns // _TICK_NS
            said = values_of_path(source.path, self._recipe)
            waiting = next(filter(None, map(by_content.get, product(contents, (said, None)))), None)
            if waiting and (waiting[0].entry.crc32 != UNKNOWN or _same_content(source, waiting[0])):
                each = waiting.popleft()
                old, new = Path(each.path), Path(source.path).absolute()
                while old.name == new.name and old.name:
                    old, new = old.parent, new.parent
                twins[old, new].append((file, each))
        return twins


def _files_below(paths: Iterable[str]) -> Counter[Path]:
    """How many of the files lie in each folder, at any depth."""
    return Counter(folder for path in paths for folder in Path(path).absolute().parents)


def _same_content(source: Source, other: Recorded) -> bool:
    """Whether two files have one CRC. Only if no CRC can be had do size and time decide."""
    entry = other.entry
    if entry.crc32 == UNKNOWN and os.path.isfile(other.path):
        original = Source.local(other.path)
        entry = entry._replace(crc32=crc32_of(original)) if is_unchanged(original, entry) else entry
    return is_unchanged(source, entry if entry.crc32 == UNKNOWN else entry._replace(mtime_ns=UNKNOWN))


def leave_out_known(
    listing: Listing, store: Existing, recipe: Recipe, *, attached: str | None = None
) -> Listing:
    """The files that a store does not have yet. One that it has, but that has changed since, is an error.

    A file that was skipped is tried again once it has changed, and so are the other files of its sample.
    """
    numbers, unchanged = find_known(listing, store, recipe, attached=attached)
    skipped = np.array([*(entry.role == Role.SKIPPED for entry in store.entries), False])[numbers]
    if (changed := (numbers >= 0) & ~unchanged & ~skipped).any():
        raise DataError(
            "it has changed since it went into the store; --sync in place of --append replaces its rows",
            path=listing.path(int(changed.argmax())),
        )
    new = ~unchanged
    if (sample_key := recipe.sample_key) is not None:
        keys = [key_of(path, sample_key) for path in listing.paths()]
        new_keys = {keys[file] for file in np.flatnonzero(new).tolist()}
        new |= skipped & np.array([key in new_keys for key in keys], bool)
        search = re.compile(sample_key).search
        stored = {
            match[1] for each in store.entries if each.role == Role.ROWS and (match := search(each.path))
        }
        for file in np.flatnonzero(new).tolist():
            if keys[file] in stored:
                problem = f"it belongs to sample {quote(keys[file])}, which is in the store already"
                raise DataError(
                    f"{problem}; --sync in place of --append replaces it", path=listing.path(file)
                )
    return listing.take(np.flatnonzero(new))
