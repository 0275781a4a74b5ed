"""Reading many small files into one array."""

from __future__ import annotations

import io
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from h5pack import system
from h5pack.errors import DataError
from h5pack.files import cold
from h5pack.files.disks import is_cached
from h5pack.files.listing import Listing
from h5pack.files.seeking import read_into
from h5pack.files.source import ChangedError, LocalFile, Source
from h5pack.native.files import CHANGED, UNREADABLE, read_files
from h5pack.schema import Array

# Files that each worker keeps open to read ahead. Each takes two descriptors.
_FILES_AHEAD = 6


class Bundle(NamedTuple):
    """The raw bytes of several files, end to end. File ``i`` is ``data[offsets[i]:offsets[i + 1]]``."""

    data: Array
    offsets: Array
    crc32s: Array

    @classmethod
    def of(cls, files: list[bytes]) -> Bundle:
        """From bytes that are in memory already."""
        offsets = np.cumsum([0, *map(len, files)])
        crc32s = np.array([isal_zlib.crc32(file) for file in files], np.int64)
        return cls(np.frombuffer(b"".join(files), np.uint8), offsets, crc32s)


def read_bundle(sources: Listing | Iterable[Source]) -> Bundle | None:
    """Read whole files. None if one cannot be read, as reading that one alone gives the better error.

    A file that has changed raises `ChangedError`. A `Listing` of local files is read outside the GIL.
    """
    if isinstance(sources, Listing) and sources.all_local and (sources.sizes >= 0).all():
        return _read_local(sources)
    try:
        return Bundle.of([source.read_bytes() for source in sources])
    except ChangedError:
        raise
    except DataError:
        return None


def _read_local(listing: Listing) -> Bundle | None:
    offsets = np.zeros(len(listing) + 1, np.int64)
    np.cumsum(listing.sizes, out=offsets[1:])
    paths = listing.path_list()
    with suppress(OSError):  # `read_files` then meets the error again, and reports it
        if paths and _is_cold(paths[-1], int(listing.sizes[-1])):
            if offsets[-1] >= len(paths) * cold.MIN_RUN_BYTES // 4:
                return _read_direct(listing, offsets)
            _ask_for(paths)
    data, outcomes = read_files(paths, offsets, listing.mtimes)
    if (outcomes == CHANGED).any():
        raise ChangedError.of(listing.path(int(np.argmax(outcomes == CHANGED))))
    return None if (outcomes == UNREADABLE).any() else Bundle(data, offsets, outcomes)


def _is_cold(path: str, size: int) -> bool:
    with io.FileIO(path) as file:
        return size > 0 and not is_cached(file.fileno(), range(size))


def _ask_for(paths: list[str]) -> None:
    """Have the system fetch all these small files at once."""
    for path in paths:
        with io.FileIO(path) as file:
            system.request(file.fileno(), 0, os.fstat(file.fileno()).st_size)


def _read_direct(listing: Listing, offsets: Array) -> Bundle:
    """Read larger files round the page cache, the later ones while the first are being copied."""
    data, crc32s = np.empty(offsets[-1], np.uint8), []
    files: list[LocalFile] = []
    with ExitStack() as stack:
        for number, (start, stop) in enumerate(pairwise(offsets.tolist())):
            for source in listing[len(files) : number + _FILES_AHEAD]:
                files.append(stack.enter_context(LocalFile(source)))
                files[-1].request()
            with files[number] as file:
                crc32s.append(isal_zlib.crc32(read_into(file, data[start:stop])))
    return Bundle(data, offsets, np.array(crc32s, np.int64))
