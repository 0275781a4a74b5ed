"""What the page knows of one field: its figures, counts and lengths, from a sample or from all rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from h5pack.reading.blocks import read_block
from h5pack.reading.boxes import read_boxes, read_shapes, shapes_of
from h5pack.reading.media import decode
from h5pack.reading.page.sampling import Budget, box_within, draw, in_words
from h5pack.reading.scanning import row_bytes, scan_decoded, scan_view
from h5pack.reading.stats import BLOCK_BYTES
from h5pack.reading.store import Store
from h5pack.reading.summaries import MAX_NAME_BYTES, Summary, count_values
from h5pack.reading.view import View
from h5pack.schema import Array, Field, Values, join_values
from h5pack.units import MIB

#: Of a row with more values than this, a sample takes a box of the second size.
_HUGE_VALUES, _BOX_VALUES = MIB, MIB // 4
_MIN_SIDE = 8
_INT = np.dtype(np.int64)


class Profile:
    """``field`` is the one field of ``store``, or a part of it. It is ``name`` in ``view``."""

    def __init__(self, view: View, name: str, store: Store, field: Field, everything: bool) -> None:
        self.view, self.name, self.field, self.everything = view, name, field, everything
        self._store = store
        #: Whether its rows are stored rows, so that their shapes and boxes can be read alone.
        self.plain = not view.frame(name) and not view.fields[name].dtype.names
        #: The sampled rows, ascending, and their values unless those were pooled.
        self.rows = np.empty(0, np.int64)
        self.values: Any = None
        self._pooled: list[Values] = []
        self._cut = False
        self.summary: Summary | None = None
        #: Of the axes that vary, and from how many rows.
        self.lengths: Summary | None = None
        self.lengths_basis = ""
        self.counts: dict[Any, int] | None = None
        self._missing = self._empty = 0

    @property
    def picture_axes(self) -> list[int]:
        """The two or three axes of a row that make it an image or a volume, or none."""
        field, shape = self.field, self.field.row_shape
        long = [axis for axis, side in enumerate(shape) if side is None or side >= _MIN_SIDE]
        numbers = self.plain and field.dtype.kind in "biuf" and not field.columns and 0 not in shape
        return long[-3:] if numbers and len(long) > 1 else []

    @property
    def exact(self) -> bool:
        """Whether its figures come from all values."""
        return self.everything or (len(self.rows) == self.view.rows and not self._cut)

    @property
    def basis(self) -> str:
        """The rows that its figures come from, in words."""
        return in_words(self.view, self.view.rows) if self.everything else self.sample_basis

    @property
    def sample_basis(self) -> str:
        return in_words(self.view, len(self.rows), self._cut)

    def read(self, rows: Array | slice) -> Any:
        return read_block(self._store, rows, [self.field.name])[self.field.name]

    def scan(self) -> Iterator[tuple[Array | slice, Any]]:
        """The rows of `basis` in order, a block at a time, with their values."""
        if self.everything:
            yield from ((rows, self.read(rows)) for rows in scan_decoded(self.view, BLOCK_BYTES, [self.name]))
        elif self.values is not None:
            yield self.rows, self.values

    def _blocks(self) -> Iterator[Values]:
        return iter(self._pooled) if self._pooled and not self.everything else (v for _, v in self.scan())

    def measure(self, budget: Budget) -> int:
        """Draw the sample and work out the figures. Gives the bytes that it has spent."""
        field, size = self.field.decoded, row_bytes(self.view, [self.name])
        if field.varies:
            size = self._measure_lengths(budget.share(3))
        if field.kind == "text" and size > MAX_NAME_BYTES:
            return 0
        values = max(size // field.dtype.itemsize, 1)
        pooled = field.kind == "ragged" and not field.coded
        pooled = self.plain and (pooled or (values > _HUGE_VALUES and not field.varies))
        # Working on a value takes as long whatever its type.
        size = min(values, _HUGE_VALUES if pooled else values) * max(field.dtype.itemsize, 4)
        pieces = list(draw(self.view, self.name, size, budget, self._read_pooled if pooled else self.read))
        rows = np.concatenate([rows for rows, _ in pieces])
        self.rows = np.sort(rows)
        if pooled:
            self._pooled = [values for _, values in pieces]
        else:
            self.values = join_values([values for _, values in pieces])[rows.argsort()]
        if not field.has_categories and field.kind != "text":
            apart = field.shape and not (self.picture_axes and field.shape[-1] > 4)
            apart = apart and (field.varies or not pooled) and field.shape[-1] <= _HUGE_VALUES
            self.summary = Summary(self.field, self._blocks, [-1] if apart else [])
        scalar = field.kind == "array" and not field.shape and field.dtype.kind != "c"
        if self.summary is None or (scalar and self.summary.whole[0]):
            self.counts, self._missing = count_values(self._blocks()) or (None, 0)
        return len(rows) * size

    def _measure_lengths(self, budget: Budget) -> int:
        """Gives the mean size of a row in memory or, for text, the size of the longest."""
        field = self.field.decoded
        pieces = [shapes for _, shapes in draw(self.view, self.name, 8, budget, self._read_lengths)]
        sample: Any = join_values(pieces)

        def scan() -> Iterator[Array]:
            return (
                self._read_lengths(np.r_[rows]) for rows in scan_view(self.view, BLOCK_BYTES, [self.name])
            )

        blocks: Callable[[], Any] = scan if self.everything else partial(iter, pieces)
        own = replace(field, kind="array", dtype=_INT, shape=sample.shape[1:], columns=None, coded=False)
        self.lengths = Summary(own, blocks, [-1])
        self.lengths_basis = in_words(self.view, self.view.rows if self.everything else len(sample))
        if field.kind == "text":
            self._empty = sum(int((each == 0).sum()) for each in blocks())
            return int(self.lengths.high[0])
        return int(sample.prod(axis=1).mean() * field.item_bytes)

    def _read_lengths(self, rows: Array) -> Array:
        field, view = self.field, self.view
        if not self.plain:
            shapes = shapes_of(getattr(values := self.read(rows), "rows", values))
        elif field.kind == "text":
            shapes = view.files.read_shapes(self.name, view.stored_rows(rows))
        else:
            shapes = read_shapes(view, self.name, rows)
        return shapes[:, : field.decoded.varying]

    def _read_pooled(self, rows: Array) -> Array:
        """The values of these rows end to end, with only a part of each huge row."""
        field, encoding = self.field.decoded, self.field.encoding
        inner, parts = field.shape if field.varies else (), []
        if encoding:
            for row in rows[:, None]:
                [(data, sides)] = self.read(row).files()
                frames = [min(sides[0], _HUGE_VALUES)] if encoding.kind == "audio" else sides
                values = decode(data, frames, encoding)[0].reshape(-1, *inner)
                parts.append(values[:: len(values) // _HUGE_VALUES + 1].copy())
                self._cut |= len(parts[-1]) < prod(sides)
            return np.concatenate(parts)
        shapes = read_shapes(self.view, self.name, rows)
        huge = shapes.prod(axis=1) > _HUGE_VALUES
        for row, shape in zip(rows[huge].tolist(), shapes[huge].tolist(), strict=True):
            box = box_within(row, shape, len(shape) - len(inner), _BOX_VALUES)
            parts.append(read_boxes(self.view, self.name, box))
            self._cut = True
        if not huge.all():
            parts.append(self.read(rows[~huge]).values)
        return np.concatenate([part.reshape(part.size // max(prod(inner), 1), *inner) for part in parts])

    @property
    def is_table(self) -> bool:
        """Whether each row is one line of numbers, which were sampled whole."""
        whole_rows = self.plain and self.field.kind == "array" and self.values is not None
        return whole_rows and len(self.field.shape) == 1 and self.field.dtype.kind in "biuf"

    def gaps(self) -> tuple[Array, Array, str]:
        """For each column: how many values are missing, and of how many. Also the rows that this is from."""
        if self.summary:
            return (
                self.summary.stats.missing,
                self.summary.stats.missing + self.summary.stats.count,
                self.basis,
            )
        if self.lengths and self.field.kind == "text":
            return np.array([self._empty]), self.lengths.stats.count, self.lengths_basis
        return (
            np.array([self._missing]),
            np.array([self._missing + sum((self.counts or {}).values())]),
            self.basis,
        )

    def column_name(self, column: int) -> str:
        field = self.field
        if field.columns:
            return field.columns[column]
        if field.encoding and field.encoding.mode and field.encoding.channels > 1:
            return f"{field.name} {field.encoding.mode[column]}"
        if self.summary is None or self.summary.width == 1:
            return field.name
        return f"{field.name}[{'…, ' * (len(field.row_shape) > 1)}{column}]"
