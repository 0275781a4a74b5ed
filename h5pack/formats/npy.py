"""NumPy's npy files, read a run of rows at a time."""

from __future__ import annotations

import ast
import io
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import DataError
from h5pack.files.bundle import Bundle
from h5pack.files.seeking import SPOOL_BYTES, read_array, spooled
from h5pack.files.source import Source, Stream
from h5pack.formats.objects.alike import Doubt, Place, read_alike
from h5pack.formats.objects.lazy import FileRows, FortranRows, move_to
from h5pack.formats.objects.rows import LARGE_BYTES, object_jobs
from h5pack.formats.options import AMONG_LIKE, ReadOptions
from h5pack.formats.pickles.loading import load_object
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table
from h5pack.schema import Array, DType

MAX_HEADER_BYTES = 16 << 20


def read_npy(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    """The jobs of each array in turn."""
    while stream.peek(1):
        with ExitStack() as stack:
            array, end = open_array(source, stream, stack, options, eager_bytes=LARGE_BYTES)
            if options.company.sources == 1 and not isinstance(array, FileRows) and stream.peek(1):
                options = replace(options, company=AMONG_LIKE)
            yield from object_jobs(array, options, rules)
            del array
            move_to(stream, end)


def read_many(files: Bundle, options: ReadOptions, rules: Rules | None) -> tuple[Table, Array] | None:
    """Small npy files of numbers as one table, with the rows of each file. None on any doubt."""
    return read_alike(files, options, _read_model)


def _read_model(data: bytes) -> tuple[Array, Place]:
    file = io.BytesIO(data)
    shape, dtype, fortran = _read_header(file)
    place = Place(file.tell(), shape, dtype, fortran)
    if dtype.kind not in "biufc" or place.offset + place.nbytes != len(data):
        raise Doubt
    return read_array(file, shape, dtype, fortran=fortran), place


def open_array(
    source: Source, file: Any, stack: ExitStack, options: ReadOptions, *, eager_bytes: int
) -> tuple[Any, int]:
    """The array that starts here, and where it ends. A large one is a `Lazy`, which reads from ``file``."""
    shape, dtype, fortran = _read_header(file)
    if dtype.hasobject:
        return load_object(file, trust=options.trust_pickle), file.tell()
    nbytes = prod(shape) * dtype.itemsize
    end = file.tell() + nbytes
    fortran = fortran and len(shape) > 1
    if not shape or nbytes <= (SPOOL_BYTES if fortran else eager_bytes):
        return read_array(file, shape, dtype, fortran=fortran), end
    if not fortran:
        return FileRows(file, file.tell(), shape, dtype), end
    if not (isinstance(file, Stream) and file.seekable()):  # a zip member seeks by reading from its start
        file = stack.enter_context(spooled(source, file, nbytes))
    return FortranRows(file, file.tell(), shape, dtype), end


def _read_header(file: Any) -> tuple[tuple[int, ...], DType, bool]:
    magic = file.read(8)
    if len(magic) < 8 or not magic.startswith(b"\x93NUMPY"):
        raise DataError("an npy array should start here but does not, so the file is damaged or no npy file")
    if magic[6] not in (1, 2, 3):
        raise DataError(f"version {magic[6]} of the npy format is unknown; the file may be damaged")
    length = int.from_bytes(file.read(2 if magic[6] == 1 else 4), "little")
    if length > MAX_HEADER_BYTES:
        raise DataError(f"the npy header is longer than {MAX_HEADER_BYTES:,} bytes, which is the limit")
    return _parse_header(file.read(length).decode("utf-8" if magic[6] == 3 else "latin-1"))


@lru_cache(maxsize=4)
def _parse_header(text: str) -> tuple[tuple[int, ...], DType, bool]:
    try:
        header = ast.literal_eval(text)
    except SyntaxError:
        header = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", text))  # Python 2 wrote (3L, 4L)
    shape = tuple(header["shape"])
    if not all(type(side) is int and side >= 0 for side in shape):
        raise ValueError(f"its shape is {shape}")
    return shape, np.lib.format.descr_to_dtype(header["descr"]), bool(header["fortran_order"])
