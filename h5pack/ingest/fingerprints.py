"""Whether a file is still the one that a store recorded."""

from __future__ import annotations

import os
import re
from bisect import bisect_right

import numpy as np
from isal import isal_zlib

from h5pack.errors import DataError, quote
from h5pack.files.finding import Listing
from h5pack.files.remote import is_url
from h5pack.files.source import Source
from h5pack.formats.table import BLOCK_BYTES
from h5pack.ingest.joins.samples import key_of
from h5pack.storage.existing import Existing
from h5pack.storage.ledger import UNKNOWN, Entry, Role


def is_unchanged(source: Source, entry: Entry) -> bool:
    """Equal size and time are trusted. A file that was only touched or copied is recognised by its CRC."""
    if source.is_pipe or source.size != entry.size:
        return False
    if source.mtime_ns == entry.mtime_ns != UNKNOWN:
        return True
    if entry.crc32 == UNKNOWN:
        return False
    with source.open() as stream:
        while stream.read(BLOCK_BYTES):
            pass
        return stream.crc32() == entry.crc32


def starts_as_before(source: Source, nbytes: int, crc32: int) -> bool:
    """Whether the first bytes of a local file still have this CRC."""
    if crc32 == UNKNOWN or not source.is_local:
        return False
    running = 0
    with open(source.path, "rb") as file:
        while nbytes and (data := file.read(min(nbytes, BLOCK_BYTES))):
            running, nbytes = isal_zlib.crc32(data, running), nbytes - len(data)
    return not nbytes and running == crc32


def leave_out_known(listing: Listing, store: Existing, sample_key: str | None) -> Listing:
    """The files that a store does not have yet. One that it has, but that has changed since, is an error.

    A path is known as it was spelled, in case its folder has moved, and as the file that it then named.
    """
    assert store.manifest is not None
    runs = store.manifest.runs
    firsts = [run["first_source"] for run in runs]
    spelled: dict[str, Entry] = {}
    absolute: dict[str, Entry] = {}
    for number, entry in enumerate(store.entries):
        if entry.role != Role.GROUP and (entry.size != UNKNOWN or is_url(entry.path)):
            folder = runs[max(0, bisect_right(firsts, number) - 1)]["folder"] if runs else ""
            spelled[os.path.normpath(entry.path)] = absolute[_locate(folder, entry.path)] = entry

    here, new = os.getcwd(), []
    for number, path in enumerate(listing.paths()):
        known = absolute.get(_locate(here, path)) or spelled.get(os.path.normpath(path))
        if known is None or listing[number].is_pipe:
            new.append(number)
        elif not is_unchanged(listing[number], known):
            if known.role != Role.SKIPPED:
                raise DataError(
                    "it has changed since it went into the store; put new rows in a new file, "
                    "or convert everything again with --overwrite",
                    path=path,
                )
            new.append(number)
    listing = listing.take(np.array(new, np.int64))
    if sample_key is not None:
        _check_samples_are_new(listing, store, sample_key)
    return listing


def _locate(folder: str, path: str) -> str:
    return path if is_url(path) else os.path.normpath(os.path.join(folder, path))


def _check_samples_are_new(listing: Listing, store: Existing, sample_key: str) -> None:
    search = re.compile(sample_key).search
    known = {match[1] for entry in store.entries if entry.role == Role.ROWS and (match := search(entry.path))}
    for path in listing.paths():
        if (key := key_of(path, sample_key)) in known:
            raise DataError(f"it belongs to sample {quote(key)}, which is in the store already", path=path)
