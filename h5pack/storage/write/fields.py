"""Writing one field, of any kind, as the datasets that the format gives it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import h5py
import numpy as np

from h5pack.schema import Array, Coded, Field, Ragged, Text, Values
from h5pack.storage import format as layout
from h5pack.storage.chunking import Tuning, plan_chunks
from h5pack.storage.write.arrays import ArrayWriter, Slabs
from h5pack.storage.write.encoding import Encoding

if TYPE_CHECKING:
    from h5pack.storage.write.originals import Copied

# The store's own records are small and repetitive, and must be readable without a plugin.
_RECORD_TUNING = Tuning("gzip")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class FieldWriter:
    """Appends values to a field, creating its datasets if they are absent. Categories come as codes."""

    def __init__(self, group: h5py.Group, field: Field, manifest: layout.Manifest, slabs: Slabs) -> None:
        self._group = group
        self._field = field
        self._slabs = slabs
        codec, checksum = manifest.tuning.codec, manifest.tuning.checksum
        new = field.name not in group
        self._arrays = {
            path: ArrayWriter(
                group, path, Encoding(dtype, shape, tuple(manifest.chunks[path]), codec, checksum), slabs
            )
            for path, dtype, shape, _ in layout.datasets_of(field)
        }
        self._values, self._offsets, *_ = *self._arrays.values(), None
        self._records_blanks = checksum and not codec.compresses
        if new:
            self._initialize()

    def _initialize(self) -> None:
        attributes = self._values.dataset.attrs
        if self._field.columns:
            # HDF5's strings cannot hold these characters. The manifest has the exact names.
            names = self._field.columns
            if _UNSTORABLE.search("".join(names)):
                names = tuple(_UNSTORABLE.sub("\ufffd", name) for name in names)
            attributes["columns"] = np.array(names, h5py.string_dtype())
        if self._field.dtype.kind in "Mm":
            attributes["units"] = layout.time_units(self._field.dtype)
        if self._field.kind == "category":
            attributes["categories"] = layout.CATEGORIES.format(self._field.name)
        if self._offsets is not None:
            self._offsets.write(np.zeros(1, np.int64))

    def __len__(self) -> int:
        return self._values.length if self._offsets is None else self._offsets.length - 1

    def reopen(self, rows: int) -> None:
        """Go on after the first ``rows`` rows that the file holds."""
        lengths = [rows] if self._offsets is None else [int(self._offsets.read(rows, rows + 1)[0]), rows + 1]
        for (path, array), length in zip(self._arrays.items(), lengths, strict=True):
            array.reopen(
                length, layout.read_blank_chunks(self._group, path) if self._records_blanks else None
            )

    def write(self, values: Values, copied: Copied | None = None) -> None:
        """``copied`` counts only if it is about these very values, and not those they were made from."""
        assert not isinstance(values, Coded)
        copied = copied if copied and copied.values is values else None
        if isinstance(values, Ragged):
            assert self._offsets is not None
            self._offsets.write(values.offsets[1:] + self._values.length)
            values = values.values
        if values.dtype.kind in "Mm":
            values = values.astype(self._field.dtype, copy=False).view(np.int64)
        self._values.write(values, copied)

    def flush(self) -> None:
        for array in self._arrays.values():
            array.flush()

    def write_records(self) -> None:
        """Record the sums of pages, and which chunks are all zeros. Every slab must be in the file first."""
        for path, array in self._arrays.items():
            if array.page_sums is not None:
                array.page_sums.flush()
            name = layout.BLANK_CHUNKS.format(path)
            if self._records_blanks and (array.blank_chunks or name in self._group):
                positions = np.array(array.blank_chunks, np.int64).reshape(-1, array.dataset.ndim)
                replace_record(self._group, name, positions, self._slabs)


def open_record(group: h5py.Group, field: Field, slabs: Slabs, rows: int | None = None) -> FieldWriter:
    """One of the store's own records, to be continued after ``rows`` rows or else at its end."""
    exists = field.name in group
    chunks = {
        path: list(plan_chunks(shape, dtype.itemsize, _RECORD_TUNING))
        for path, dtype, shape, _ in layout.datasets_of(field)
    }
    writer = FieldWriter(group, field, layout.Manifest(tuning=_RECORD_TUNING, chunks=chunks), slabs)
    if exists:
        writer.reopen(len(writer) if rows is None else rows)
    return writer


def replace_record(group: h5py.Group, path: str, values: Array, slabs: Slabs) -> None:
    slabs.finish()
    writer = open_record(group, Field.of(path, values), slabs, rows=0)
    writer.write(values)
    writer.flush()


def text_record(path: str) -> Field:
    return Field(path, "text", np.dtype(np.uint8))


def table_record(path: str, columns: tuple[str, ...]) -> Field:
    return Field(path, "array", np.dtype(np.int64), (len(columns),), columns)


class Categories:
    """Gives a field's category names their codes, in the order that rows first show them, or in their own."""

    def __init__(self, names: list[str], save: Callable[[Text], None]) -> None:
        self._codes = {name: code for code, name in enumerate(names)}
        self._save = save

    @property
    def names(self) -> list[str]:
        return list(self._codes)

    def add(self, names: Sequence[str]) -> list[int]:
        new = [name for name in dict.fromkeys(names) if name not in self._codes]
        if new:
            self._codes.update((name, code) for code, name in enumerate(new, len(self._codes)))
            self._save(Text.of(new))
        return [self._codes[name] for name in names]

    def recode(self, values: Coded) -> Array:
        """The store's code for each value."""
        if values.ordered:
            return np.array([*self.add(values.names), -1], np.int64)[values.codes]
        if len(values.names) <= len(values):
            known = [self._codes.get(name) for name in values.names]
            if None not in known:
                return np.array([*known, -1], np.int64)[values.codes]
        present, first, inverse = np.unique(values.codes, return_index=True, return_inverse=True)
        order = np.argsort(first)
        order = order[present[order] >= 0]
        codes = np.full(len(present), -1, np.int64)
        codes[order] = self.add([values.names[code] for code in present[order].tolist()])
        return codes[inverse]
