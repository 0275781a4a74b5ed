"""Reading streams into arrays, and getting random access to those that have none."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, cast

import numpy as np

from h5pack.errors import DataError
from h5pack.files.source import Source, Stream
from h5pack.schema import Array, DType
from h5pack.system import MEMORY_FOLDER
from h5pack.units import MIB

#: More than this of a stream that cannot seek goes to an unnamed scratch file, and not to memory.
SPOOL_BYTES = 32 * MIB

_PIECE_BYTES = 4 * MIB


def read_into(file: Any, array: Array) -> Array:
    """Fill a contiguous array."""
    view = array.reshape(-1).view(np.uint8).data if array.nbytes else memoryview(b"")
    while len(view):
        count = file.readinto(view[: 8 * _PIECE_BYTES])
        if not count:
            raise DataError(f"the file is truncated: it ends {len(view):,} bytes before its array does")
        view = view[count:]
    return array


def read_array(file: Any, shape: tuple[int, ...], dtype: DType, *, fortran: bool = False) -> Array:
    array = read_into(file, np.empty(shape[::-1] if fortran else shape, dtype))
    return array.T if fortran else array


def is_member(source: Source) -> bool:
    """Whether a source lies in an archive. Such a one is kept off the disk."""
    return source.origin is not None and source.origin.is_member


@contextmanager
def spooled(source: Source, file: Any, count: int | None = None) -> Iterator[IO[bytes]]:
    """The next ``count`` bytes of a file in ``source``, or the rest of it, as a file that can seek."""
    if is_member(source):
        yield io.BytesIO(file.read(count))
        return
    start = file.read(SPOOL_BYTES if count is None else min(count, SPOOL_BYTES))
    if len(start) < SPOOL_BYTES:
        yield io.BytesIO(start)
        return
    import tempfile

    with tempfile.TemporaryFile() as scratch:
        scratch.write(start)
        del start
        if count is None:
            shutil.copyfileobj(file, scratch, _PIECE_BYTES)
        while count and (piece := file.read(min(_PIECE_BYTES, count - scratch.tell()))):
            scratch.write(piece)
        scratch.seek(0)
        yield scratch


@contextmanager
def random_access(source: Source, stream: Stream) -> Iterator[IO[bytes]]:
    """The whole source as a file that can seek. A small one is read at one go, which gives its checksum."""
    if stream.seekable() and not 0 <= source.size <= 2 * _PIECE_BYTES:
        yield cast("IO[bytes]", stream)
        return
    with spooled(source, stream) as file:
        yield file


@contextmanager
def local_file(source: Source, stream: Stream) -> Iterator[str]:
    """The path of a file with the source's bytes, for a library that reads only files. It may be a copy."""
    if source.is_local and not stream.compressed:
        yield source.path
        return
    import tempfile

    folder = (is_member(source) and MEMORY_FOLDER) or tempfile.gettempdir()
    with ExitStack() as stack:
        try:
            descriptor, path = tempfile.mkstemp(prefix="h5pack-", dir=folder)
            stack.callback(os.unlink, path)
            with open(descriptor, "wb") as scratch:  # Windows lets a library open it only once it is closed
                shutil.copyfileobj(stream, scratch, _PIECE_BYTES)
        except OSError as error:
            problem = f"it could not be copied to {folder} ({error.strerror}); convert a plain local file"
            raise DataError(problem) from None
        yield path
