"""Reading many small files into one array."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from isal import isal_zlib

from h5pack.errors import DataError
from h5pack.files.source import Source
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


def read_bundle(sources: Iterable[Source]) -> Bundle | None:
    """None if a file cannot be read or has changed since it was listed: reading it alone then says why."""
    try:
        return Bundle.of([source.read_bytes() for source in sources])
    except DataError:
        return None
