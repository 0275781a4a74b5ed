"""Reading many small files into one array."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from h5pack.errors import DataError
from h5pack.files.listing import Listing
from h5pack.files.source import ChangedError, Source
from h5pack.native.files import CHANGED, UNREADABLE, read_files
from h5pack.schema import Array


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
    data, outcomes = read_files(listing.path_list(), offsets, listing.mtimes)
    if (outcomes == CHANGED).any():
        raise ChangedError.of(listing.path(int(np.argmax(outcomes == CHANGED))))
    return None if (outcomes == UNREADABLE).any() else Bundle(data, offsets, outcomes)
