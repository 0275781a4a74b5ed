"""NumPy's npy and npz files, read a run of rows at a time."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.files.seeking import SPOOL_BYTES, random_access, read_array, read_into, spooled
from h5pack.files.source import Source, Stream
from h5pack.formats.objects.lazy import Lazy, Sparse
from h5pack.formats.objects.rows import object_jobs
from h5pack.formats.options import ReadOptions
from h5pack.formats.pickles.loading import load_object
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, Job
from h5pack.schema import Array, DType

MAX_HEADER_BYTES = 16 << 20


def read_npy(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    while stream.peek(1):
        with ExitStack() as stack:
            array = _open_array(source, stream, stack, options, eager_bytes=2 * BLOCK_BYTES)
            yield from object_jobs(array, options, rules)
            del array


def read_npz(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    import zipfile

    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(random_access(source, stream))))
        members = {
            info.filename.removesuffix(".npy"): info for info in archive.infolist() if not info.is_dir()
        }
        dropped = {n for n, target in options.declared(tuple(members)).items() if target is None}
        arrays: dict[str, Any] = {}
        for position, (name, info) in enumerate(members.items()):
            member = stack.enter_context(archive.open(info))
            try:
                arrays[name] = _open_array(source, member, stack, options, eager_bytes=1 << 16)
            except DataError as error:
                if position not in dropped:
                    raise DataError(f"in its member {quote(info.filename)}, {error.problem}") from error
                arrays[name] = None
            if not isinstance(arrays[name], Lazy):
                member.read(1)  # zipfile checks the CRC on reaching the end
                member.close()
        yield from object_jobs(_as_sparse(arrays) or arrays, options, rules)


def _as_sparse(arrays: dict[str, Any]) -> dict[str, Sparse] | None:
    """The matrix in a file of ``scipy.sparse.save_npz``."""
    format = arrays.get("format")
    if not {"data", "shape"} < arrays.keys() or not isinstance(format, np.ndarray) or format.ndim:
        return None
    name = str(format.astype(str))
    if name in ("bsr", "dia"):
        raise DataError(f"sparse matrices in the format {name} cannot be read from npz; save matrix.tocsr()")
    if name not in ("csr", "csc", "coo"):
        return None
    parts = {key: value.whole() if isinstance(value, Lazy) else value for key, value in arrays.items()}
    return {"data": Sparse.from_parts(name, parts)}


def _open_array(
    source: Source, file: Any, stack: ExitStack, options: ReadOptions, *, eager_bytes: int
) -> Any:
    """The array that starts here. A large one is a `Lazy`, to be read before ``file`` is used again."""
    shape, dtype, fortran = _read_header(file)
    if dtype.hasobject:
        return load_object(file, trust=options.trust_pickle)
    nbytes = prod(shape) * dtype.itemsize
    fortran = fortran and len(shape) > 1
    if not shape or nbytes <= (SPOOL_BYTES if fortran else eager_bytes):
        return read_array(file, shape, dtype, fortran=fortran)
    if not fortran:
        return _Rows(file, shape, dtype)
    if not (isinstance(file, Stream) and file.seekable()):  # a zip member seeks by reading from its start
        file = stack.enter_context(spooled(source, file, nbytes))
    return _FortranRows(file, shape, dtype)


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


class _Rows(Lazy):
    def __init__(self, file: Any, shape: tuple[int, ...], dtype: DType) -> None:
        self._file, self.shape, self.dtype = file, shape, dtype

    def take(self, start: int, stop: int) -> Array:
        return read_array(self._file, (stop - start, *self.shape[1:]), self.dtype)


class _FortranRows(Lazy):
    """Each column lies unbroken in the file, so rows are gathered in panels, with one read a column."""

    def __init__(self, file: Any, shape: tuple[int, ...], dtype: DType) -> None:
        self._file, self.shape, self.dtype = file, shape, dtype
        self._origin = file.tell()
        self._first = 0
        self._panel = np.empty(0, dtype)

    def take(self, start: int, stop: int) -> Array:
        if stop > self._first + len(self._panel):
            rows = max(stop - start, len(self) * SPOOL_BYTES // self.nbytes)
            self._read_panel(start, min(rows, len(self) - start))
        return self._panel[start - self._first : stop - self._first].copy()

    def _read_panel(self, start: int, rows: int) -> None:
        self._panel = np.empty(0, self.dtype)
        columns = np.empty((prod(self.shape[1:]), rows), self.dtype)
        for number, column in enumerate(columns):
            self._file.seek(self._origin + (number * len(self) + start) * self.dtype.itemsize)
            read_into(self._file, column)
        self._first, self._panel = start, columns.reshape(*self.shape[:0:-1], rows).T
