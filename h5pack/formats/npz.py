"""NumPy's npz files: a dict of arrays, some of which may be the parts of a sparse matrix."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from h5pack.errors import DataError, Note, quote
from h5pack.files.seeking import random_access
from h5pack.files.source import Source, Stream
from h5pack.formats.npy import open_array
from h5pack.formats.objects.lazy import Lazy, Sparse
from h5pack.formats.objects.rows import cut_table, plan_table
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table
from h5pack.schema import Array, unique_names

_EAGER_BYTES = 1 << 16
_CSR_PARTS = ("data", "indices", "indptr", "shape")
_SCIPY_PARTS = (*_CSR_PARTS, "row", "col", "coords", "format", "_is_array")


def read_npz(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    """The jobs of the dict that the members make."""
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(random_access(source, stream))))
        members = _Members(source, archive, stack, options)
        members.join_sparse_parts()
        yield from cut_table(members.plan(rules), options)


class _Members:
    """An archive's arrays by name, and an account of those that do not become a field of that name."""

    def __init__(
        self, source: Source, archive: zipfile.ZipFile, stack: ExitStack, options: ReadOptions
    ) -> None:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        names = tuple(unique_names(entry.filename.removesuffix(".npy") for entry in entries))
        self._options = options
        self._arrays: dict[str, Any] = dict.fromkeys(names)
        self._contents = dict.fromkeys(names, "")
        self._used: set[str] = set()
        self._notes: list[Note] = []
        dropped = self._dropped()
        for name, entry in zip(names, entries, strict=True):
            file = stack.enter_context(archive.open(entry))
            try:
                self._arrays[name], end = open_array(source, file, stack, options, eager_bytes=_EAGER_BYTES)
            except DataError as error:
                if name in dropped:
                    continue
                raise DataError(f"{error.problem}; --drop leaves this member out", column=name) from error
            if end < entry.file_size and name not in dropped:
                self._contents[f"the rest of {name}"] = "a member of an npz file holds only one array"
            if not isinstance(self._arrays[name], Lazy):
                file.read(1)  # zipfile checks the CRC on reaching the end
                file.close()

    def _dropped(self) -> set[str]:
        names = tuple(self._arrays)
        return {names[position] for position in self._options.dropped(names)}

    def join_sparse_parts(self) -> None:
        """Make a matrix ``x`` of a set such as ``x_data``, ``x_indices``, ``x_indptr`` and ``x_shape``."""
        for prefix in [name.removesuffix("shape") for name in self._arrays if name.endswith("shape")]:
            parts = {part: self._arrays.get(prefix + part) for part in _SCIPY_PARTS}
            format = _stated_format(parts)
            if format is None and any(parts[part] is None for part in _CSR_PARTS):
                continue
            parts = {
                part: parts[part] for part in (parts if format else _CSR_PARTS) if parts[part] is not None
            }
            stem = prefix.rstrip("_./-")
            name = stem if stem and stem not in self._arrays else prefix + "data"
            self._join(name, prefix, format, parts)

    def _join(self, name: str, prefix: str, format: str | None, parts: dict[str, Any]) -> None:
        parts = {part: value.whole() if isinstance(value, Lazy) else value for part, value in parts.items()}
        matrix = Sparse.from_parts(format or self._guess_format(name, parts), parts)
        self._used.update(prefix + part for part in parts)
        for part in parts.keys() - {"data"}:
            del self._arrays[prefix + part]
        self._arrays = {name if old == prefix + "data" else old: array for old, array in self._arrays.items()}
        self._arrays[name] = matrix

    def _guess_format(self, name: str, parts: dict[str, Array]) -> str:
        """CSR has a pointer for each row, and CSC one for each column."""
        rows, *columns = parts["shape"].tolist()
        if columns == [rows]:
            remedy = "if it is CSC, add the member format='csc' beside its shape, with the same prefix"
            self._warn(name, f"is square and names no format, so it is read as CSR; {remedy}")
        return "csr" if len(parts["indptr"]) == rows + 1 else "csc"

    def _warn(self, name: str, text: str) -> None:
        self._notes.append(Note(f"sparse:{name}", f"the sparse matrix {quote(name)} {text}"))

    def _leave_out(self, names: list[str], why: str) -> None:
        for name in names:
            del self._arrays[name]
            self._contents[name] = why

    def plan(self, rules: Rules | None) -> Table:
        """The members' table. The first sparse matrix that is not dropped says how many rows it has."""
        options, dropped = self._options, self._dropped()
        kept = {name: array for name, array in self._arrays.items() if name not in dropped}
        matrix = next((name for name, array in kept.items() if isinstance(array, Sparse)), None)
        if matrix is not None and options.layout in ("auto", "concat"):
            fitting = ((), (len(kept[matrix]),))
            misfits = [name for name, array in kept.items() if getattr(array, "shape", ())[:1] not in fitting]
            self._leave_out(misfits, f"the length differs from that of the sparse matrix {quote(matrix)}")
            options = replace(options, layout="concat")
        table = plan_table(self._arrays, options, rules)
        if options.keyed or table.traits is not None:
            self._used.update(self._arrays)
        contents, notes = {**table.contents, **self._contents}, [*table.notes, *self._notes]
        return replace(table, contents=contents, used=frozenset(self._used), notes=notes)


def _stated_format(parts: dict[str, Any]) -> str | None:
    """The format that ``scipy.sparse.save_npz`` records."""
    format = parts["format"]
    if parts["data"] is None or not isinstance(format, np.ndarray) or format.ndim:
        return None
    name = str(format.astype(str))
    if name in ("bsr", "dia"):
        raise DataError(f"sparse matrices in the format {name} cannot be read from npz; save matrix.tocsr()")
    return name if name in ("csr", "csc", "coo") else None
