"""NumPy's npz files: a dict of arrays, some of which may be the parts of a sparse matrix."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.files.seeking import random_access
from h5pack.files.source import Source, Stream
from h5pack.formats.npy import open_array
from h5pack.formats.objects.lazy import Lazy, Sparse
from h5pack.formats.objects.rows import object_jobs
from h5pack.formats.objects.values import as_array
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job
from h5pack.schema import unique_names

_EAGER_BYTES = 1 << 16
_CSR_PARTS = ("data", "indices", "indptr", "shape")
_SCIPY_PARTS = (*_CSR_PARTS, "row", "col", "coords", "format", "_is_array")


def read_npz(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    """The jobs of the dict that the members make."""
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(random_access(source, stream))))
        arrays = dict(_open_members(source, archive, stack, options))
        _join_sparse_parts(arrays, options)
        if options.layout == "auto" and Sparse in map(type, options.undropped(arrays).values()):
            options = replace(options, layout="concat")
        yield from object_jobs(arrays, options, rules)


def _open_members(
    source: Source, archive: zipfile.ZipFile, stack: ExitStack, options: ReadOptions
) -> Iterator[tuple[str, Any]]:
    """The name and array of each member. One that is dropped need not be an array."""
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    names = tuple(unique_names(entry.filename.removesuffix(".npy") for entry in entries))
    dropped = options.dropped(names)
    for position, (name, entry) in enumerate(zip(names, entries, strict=True)):
        file, array = stack.enter_context(archive.open(entry)), None
        try:
            array, end = open_array(source, file, stack, options, eager_bytes=_EAGER_BYTES)
            if end < entry.file_size:
                raise DataError("more follows its array")
        except DataError as error:
            if position not in dropped:
                raise DataError(f"{error.problem}; --drop leaves this member out", column=name) from error
        if not isinstance(array, Lazy):
            file.read(1)  # zipfile checks the CRC on reaching the end
            file.close()
        yield name, array


def _join_sparse_parts(arrays: dict[str, Any], options: ReadOptions) -> None:
    """Put a matrix ``x`` in place of the members ``x_data``, ``x_indices``, ``x_indptr``, ``x_shape``."""
    matrices = list(_sparse_members(arrays))
    # One program wrote them all, so a square matrix has the format of the others.
    formats = {format for _, format, _ in matrices} & {"csr", "csc"}
    usual = options.sparse or (formats.pop() if len(formats) == 1 else None)
    for prefix, format, parts in matrices:
        stem = prefix.rstrip("_./-")
        name = stem if stem and stem not in arrays else prefix + "data"
        matrix = Sparse.from_parts(format or usual or "csr", parts)
        if not (format or usual or options.dropped((name,)) or matrix.is_symmetric()):
            raise DataError(
                f"the sparse matrix {quote(name)} is square and names no format, so it could be read turned; "
                "give --sparse csr, which is the usual one, or --sparse csc"
            )
        for old in list(arrays):  # in order, as the matrix takes the place of its values
            array = arrays.pop(old)
            if old == prefix + "data":
                arrays[name] = matrix
            elif not (old.startswith(prefix) and old.removeprefix(prefix) in parts):
                arrays[old] = array


def _sparse_members(arrays: dict[str, Any]) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """The prefix of each sparse matrix, its format if its own members tell that, and those members."""
    for prefix in [name.removesuffix("shape") for name in arrays if name.endswith("shape")]:
        parts = {part: arrays[prefix + part] for part in _SCIPY_PARTS if prefix + part in arrays}
        format = _stated_format(parts)
        if format is None and any(parts.get(part) is None for part in _CSR_PARTS):
            continue
        parts = {part: as_array(parts[part]) for part in (parts if format else _CSR_PARTS)}
        rows, *columns = parts["shape"].tolist()
        if format is None and columns != [rows]:  # CSR has a pointer for each row, and CSC for each column
            format = "csr" if len(parts["indptr"]) == rows + 1 else "csc"
        yield prefix, format, parts


def _stated_format(parts: dict[str, Any]) -> str | None:
    """The format that ``scipy.sparse.save_npz`` records."""
    format = parts.get("format")
    if parts.get("data") is None or not isinstance(format, np.ndarray) or format.ndim:
        return None
    name = str(format.astype(str))
    if name in ("bsr", "dia"):
        raise DataError(f"sparse matrices in the format {name} cannot be read from npz; save matrix.tocsr()")
    return name if name in ("csr", "csc", "coo") else None
