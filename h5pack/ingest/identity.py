"""Whether a file is one that a store has recorded, and whether it is still the same.

Append, resume, sync, merge and ``verify --sources`` all ask it here.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from h5pack.errors import DataError, quote
from h5pack.files.listing import Listing
from h5pack.files.source import Source
from h5pack.files.urls import is_url
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.joins.paths import key_of
from h5pack.schema import Array
from h5pack.storage.existing import Existing
from h5pack.storage.ledger import UNKNOWN, Entry, Role


class Known(NamedTuple):
    """For each file of a listing: the number of its entry in a store, or -1, and whether it is unchanged."""

    numbers: Array
    unchanged: Array


def is_unchanged(source: Source, entry: Entry) -> bool:
    """Equal size and time are trusted. A file that was only touched or copied is recognised by its CRC."""
    if source.is_pipe or source.size != entry.size:
        return False
    return source.mtime_ns == entry.mtime_ns != UNKNOWN or has_crc32(source, entry.crc32)


def has_crc32(source: Source, crc32: int, nbytes: int = 1 << 62) -> bool:
    """Whether the file's raw bytes, or the first ``nbytes`` of them, have this CRC."""
    if crc32 == UNKNOWN:
        return False
    running = 0
    with source.open(decompress=False) as stream:
        while nbytes and (data := stream.read(min(nbytes, BLOCK_BYTES))):
            running, nbytes = isal_zlib.crc32(data, running), nbytes - len(data)
    return running == crc32


def is_file(entry: Entry) -> bool:
    """Whether an entry is a source that can be read again, unlike a pipe or rows from Python."""
    return entry.role != Role.GROUP and (entry.size != UNKNOWN or is_url(entry.path))


def recorded_files(store: Existing) -> Iterator[tuple[int, str, Entry]]:
    """Each file that a store has: its number, the folder that its path starts from, and its entry."""
    runs = (store.manifest.runs if store.manifest else None) or [{"first_source": 0, "folder": ""}]
    starts = [0, *(run["first_source"] for run in runs[1:]), len(store.entries)]
    for run, start, stop in zip(runs, starts, starts[1:], strict=False):
        folder = run["folder"]
        yield from (
            (n, folder, entry) for n, entry in enumerate(store.entries[start:stop], start) if is_file(entry)
        )


def attached_files(store: Existing) -> dict[str, list[Entry]]:
    """The files that ``--attach`` read for each field, over all of a store's runs."""
    files: dict[str, list[Entry]] = {}
    for run in store.manifest.runs if store.manifest else ():
        rest = (entry for entry in store.entries[run["first_source"] :] if entry.role == Role.ATTACHED)
        for name, count in run["attached"].items():
            files.setdefault(name, []).extend(islice(rest, count))
    return files


def find_known(listing: Listing, store: Existing) -> Known:
    """A file is known by its path, by where that leads through links, or by its content if it has moved."""
    recorded, here, entries = list(recorded_files(store)), os.getcwd(), store.entries
    by_path = {entry.path: number for number, folder, entry in recorded if folder == here}
    numbers = np.array([by_path.get(path, -1) for path in listing.paths()], np.int64)
    facts = np.array([*(entry[1:] for entry in entries), (UNKNOWN,) * 4], np.int64)
    doubted = np.zeros(len(listing), bool)
    if len(rest := np.flatnonzero((numbers < 0) | (facts[numbers, 3] == Role.SKIPPED))):
        _Search(listing, recorded, numbers, doubted).look_for(rest.tolist())
    sizes, mtimes = facts[numbers, :2].T
    possible = (numbers >= 0) & ~doubted & (sizes == listing.sizes)
    unchanged = possible & (mtimes == listing.mtimes) & (mtimes != UNKNOWN)
    for file in np.flatnonzero(possible & ~unchanged).tolist():
        unchanged[file] = is_unchanged(listing[file], entries[numbers[file]])
    return Known(numbers, unchanged)


class _Search:
    """Finds the entries of files whose paths are not spelled as they were, and fills in ``numbers``."""

    def __init__(
        self, listing: Listing, recorded: list[tuple[int, str, Entry]], numbers: Array, doubted: Array
    ) -> None:
        self._listing = listing
        self._recorded = recorded
        self._numbers = numbers
        self._doubted = doubted
        self._real_folder = cache(os.path.realpath)

    def look_for(self, files: list[int]) -> None:
        taken = set(self._numbers.tolist())
        by_place = {
            self._place(folder, entry.path, may_be_link=number not in taken): number
            for number, folder, entry in self._recorded
        }
        lost: dict[int, Source] = {}
        for file in files:
            source = self._listing[file]
            found = -1 if source.is_pipe else by_place.get(self._place("", source.path), -1)
            self._numbers[file] = max(self._numbers[file], found)
            if self._numbers[file] < 0 and not source.is_pipe:
                lost[file] = source
        self._from_other_working_folders(lost)
        self._from_renamed_folders(lost)

    def _place(self, folder: str, path: str, *, may_be_link: bool = True) -> str:
        if is_url(path):
            return path
        head, name = os.path.split(os.path.join(folder, path))
        place = os.path.join(self._real_folder(head), name)
        return os.path.realpath(place) if may_be_link and os.path.islink(place) else place

    def _from_other_working_folders(self, lost: dict[int, Source]) -> None:
        """The working folder is a copy of an earlier one if any file has the same path and content."""
        by_spelling = {os.path.normpath(source.path): file for file, source in lost.items()}
        pairs: dict[str, list[tuple[int, int, Entry]]] = {}
        for number, folder, entry in self._recorded:
            if (file := by_spelling.get(os.path.normpath(entry.path))) is not None:
                pairs.setdefault(folder, []).append((file, number, entry))
        for folder, alike in pairs.items():
            copied = any(_same_content(lost[file], entry) for file, _, entry in alike)
            if copied or not os.path.isdir(folder):
                for file, number, _ in alike:
                    self._numbers[file], self._doubted[file] = number, not copied

    def _from_renamed_folders(self, lost: dict[int, Source]) -> None:
        """A file has moved if it keeps its name, time and content, and is no longer where it was.

        Its neighbours have then moved with it, whether or not they have changed.
        """
        by_facts = {
            (os.path.basename(source.path), source.size, source.mtime_ns): file
            for file, source in lost.items()
            if self._numbers[file] < 0
        }
        moves: dict[str, str] = {}
        for number, folder, entry in self._recorded if by_facts else ():
            file = by_facts.get((os.path.basename(entry.path), entry.size, entry.mtime_ns))
            gone = file is not None and not os.path.exists(os.path.join(folder, entry.path))
            if file is not None and gone and lost[file].is_local and has_crc32(lost[file], entry.crc32):
                self._numbers[file] = number
                old, new = Path(folder, entry.path), Path(lost[file].path).absolute()
                while old.name == new.name and old.name:
                    old, new = old.parent, new.parent
                if not old.exists():
                    moves[f"{old}/"] = f"{new}/"
        by_place = {str(Path(source.path).absolute()): file for file, source in lost.items()} if moves else {}
        for (start, moved), (number, folder, entry) in product(moves.items(), self._recorded):
            file = by_place.get(moved + str(Path(folder, entry.path)).removeprefix(start))
            if file is not None and self._numbers[file] < 0:
                self._numbers[file] = number


def _same_content(source: Source, entry: Entry) -> bool:
    """Compare by CRC. Size and time, which another file may share, count only if none was recorded."""
    return is_unchanged(source, entry if entry.crc32 == UNKNOWN else entry._replace(mtime_ns=UNKNOWN))


def leave_out_known(listing: Listing, store: Existing, sample_key: str | None) -> Listing:
    """The files that a store does not have yet. One that it has, but that has changed since, is an error.

    A file that was skipped is tried again once it has changed, and so are the other files of its sample.
    """
    numbers, unchanged = find_known(listing, store)
    skipped = np.array([*(entry.role == Role.SKIPPED for entry in store.entries), False])[numbers]
    if (changed := (numbers >= 0) & ~unchanged & ~skipped).any():
        raise DataError(
            "it has changed since it went into the store; --sync in place of --append replaces its rows",
            path=listing.path(int(changed.argmax())),
        )
    new = ~unchanged
    if sample_key is not None:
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
