"""Writing one field, of any kind, as the datasets that the format gives it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING

import h5py
import numpy as np

from h5pack.bfloat16 import to_bits
from h5pack.schema import Array, Block, Coded, Field, Ragged, Text, Values
from h5pack.storage import format as layout
from h5pack.storage.chunking import Tuning, plan_chunks
from h5pack.storage.tiles import from_tiles, to_tiles
from h5pack.storage.write.arrays import ArrayWriter, Slabs
from h5pack.storage.write.encoding import Encoding
from h5pack.units import MIB

if TYPE_CHECKING:
    from h5pack.storage.write.originals import Copied

# The store's own records are small and repetitive, and must be readable without a plugin.
_RECORD_TUNING = Tuning("gzip")
_READ_BACK_BYTES, _READ_BACK_ROWS = 8 * MIB, 1 << 16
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
        self._values, self._offsets, self._shapes, *_ = *self._arrays.values(), None, None
        self._tile = tuple(manifest.tiles.get(field.name, ()))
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
        if self._field.has_categories:
            attributes["categories"] = layout.CATEGORIES.format(self._field.name)
        if self._tile:
            attributes["tile"] = self._tile
        if self._offsets is not None:
            self._offsets.write(np.zeros(1, np.int64))

    def __len__(self) -> int:
        return self._values.length if self._offsets is None else self._offsets.length - 1

    def reopen(self, rows: int) -> None:
        """Go on after the first ``rows`` rows that the file holds."""
        lengths = [rows] if self._offsets is None else [int(self._offsets.read(rows, rows + 1)[0]), rows + 1]
        for (path, array), length in zip(self._arrays.items(), [*lengths, rows], strict=False):
            array.reopen(
                length, layout.read_blank_chunks(self._group, path) if self._records_blanks else None
            )

    def write(self, values: Values, copied: Copied | None = None) -> None:
        """Append values. ``copied`` is used only if they are still the very array that it names."""
        assert not isinstance(values, Coded)
        if self._tile and isinstance(values, Ragged):
            values = to_tiles(values, self._tile)
        copied = copied if copied and copied.values is values else None
        if isinstance(values, Ragged):
            assert self._offsets is not None
            self._offsets.write(values.offsets[1:] + self._values.length)
            if self._shapes is not None:
                assert values.shapes is not None
                self._shapes.write(values.shapes)
            values = values.values
        if values.dtype.kind in "Mm":
            values = values.astype(self._field.dtype, copy=False).view(np.int64)
        self._values.write(to_bits(values) if self._field.bfloat16 else values, copied)

    def read_back(self) -> Iterator[Ragged]:
        """The ragged rows that the file holds, a few at a time."""
        assert self._offsets is not None
        start, most = 0, _READ_BACK_BYTES // self._field.item_bytes
        while start < len(self):
            offsets = self._offsets.read(start, start + _READ_BACK_ROWS + 1)
            offsets = offsets[: max(offsets.searchsorted(offsets[0] + most), 2)]
            stop = start + len(offsets) - 1
            values = self._values.read(offsets[0], offsets[-1]).view(self._field.dtype)
            shapes = None if self._shapes is None else self._shapes.read(start, stop)
            rows, start = Ragged(values, offsets - offsets[0], shapes), stop
            yield from_tiles(rows, self._tile) if self._tile else rows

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
    """Gives names their codes, in the order of first use or in their own. Fields may share one."""

    def __init__(self, names: list[str]) -> None:
        self._codes = {name: code for code, name in enumerate(names)}
        self._records: dict[str, FieldWriter] = {}

    @property
    def names(self) -> list[str]:
        return list(self._codes)

    def keep_in(self, field: str, record: FieldWriter, known: int) -> None:
        """Write the names to a field's record, which has the first ``known`` of them."""
        self._records[field] = record
        if len(self._codes) > known:
            record.write(Text.of(self.names[known:]))

    def forget(self, field: str) -> None:
        del self._records[field]

    def add(self, names: Iterable[str]) -> None:
        new = [name for name in dict.fromkeys(names) if name not in self._codes]
        self._codes.update((name, code) for code, name in enumerate(new, len(self._codes)))
        for record in self._records.values() if new else ():
            record.write(Text.of(new))

    def recode(self, fields: Mapping[str, Coded]) -> Block:
        """The store's codes for the same rows of these fields."""
        self.add(name for values in fields.values() if values.ordered for name in values.names)
        used = {field: _used(values) for field, values in fields.items()}
        new = [
            found
            for values in used.values()
            if not all(name in self._codes for name in values.names)
            for found in _first_rows(values)
        ]
        self.add(name for _, name in sorted(new, key=itemgetter(0)))
        block: Block = {}
        for field, values in used.items():
            table = np.array([*(self._codes.get(name, -1) for name in values.names), -1], np.int64)
            block[field] = replace(values, codes=table[values.codes]).rows
        return block


def _used(values: Coded) -> Coded:
    """The values with no more names than codes, so that a long list of names costs a short block nothing."""
    if len(values.names) <= len(values.codes):
        return values
    present, codes = np.unique(np.append(values.codes, -1), return_inverse=True)
    return replace(values, codes=codes[:-1] - 1, names=[values.names[n] for n in present[1:].tolist()])


def _first_rows(values: Coded) -> Iterator[tuple[int, str]]:
    """Each name that is used, in the order of first use, with the row of that."""
    present, firsts = np.unique(values.codes, return_index=True)
    firsts = np.sort(firsts[present >= 0])
    rows = firsts if values.offsets is None else np.searchsorted(values.offsets, firsts, "right") - 1
    return zip(rows.tolist(), (values.names[code] for code in values.codes[firsts].tolist()), strict=True)
