"""Readers of the values of one field, built up from readers of plain datasets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from h5pack.bfloat16 import from_bits, is_bfloat16
from h5pack.errors import StoreError, quote
from h5pack.schema import Array, DType, Field, Ragged, Text, Values, join_values, spans
from h5pack.storage.read.boxes import Box, Pieces, strides_of
from h5pack.storage.read.datasets import DatasetInfo, is_text, sequence_dtype
from h5pack.storage.read.direct import DirectReader
from h5pack.storage.read.fallback import H5pyReader
from h5pack.storage.read.index import DamageError
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.planned import new_array
from h5pack.storage.read.remote import RemoteReader
from h5pack.storage.read.runs import cut_at, group_equal
from h5pack.storage.tiles import from_tiles

# Single rows are divided among this many pieces by comparing, which is faster than searching and sorting.
_FEW_PIECES = 8


class Column(Protocol):
    rows: int

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Any:
        """An array or a `Ragged` of runs of rows, end to end, or of single rows if ``lengths`` is None.

        ``stream`` says that the rows will not be needed again soon, and should not stay in memory.
        """


#: A column, and the starts and lengths of runs to read from it.
Request: TypeAlias = "tuple[Column, Array, Array | None]"
Dataset: TypeAlias = "DirectReader | H5pyReader"


def open_dataset(
    info: DatasetInfo, name: str, axis: int, memory: Memory, *, verify: bool, more: Sequence[DatasetInfo] = ()
) -> Dataset:
    """The reader of a dataset. ``more`` datasets of the same `likeness` continue its rows."""
    if info.placement is None:
        return H5pyReader(info, name, axis)
    kind = RemoteReader if info.file.is_remote else DirectReader
    return kind([info, *more], name, axis, memory, verify=verify)


def read_into(reader: Any, out: Array, targets: Array, *rows: Any) -> None:
    """``out[targets] = reader.read(*rows, False)``, with one copy in place of two if the reader can."""
    if not (hasattr(reader, "read_into") and reader.read_into(out, targets, *rows)):
        out[targets] = reader.read(*rows, False).reshape(len(targets), *out.shape[1:])


def read_all(column: Column) -> Any:
    return column.read(np.zeros(1, np.int64), np.array([column.rows]), True)


class Mapped:
    """A column with a function applied to whatever is read."""

    def __init__(self, column: Column, function: Callable[[Any], Any]) -> None:
        self._column = column
        self._function = function
        self.rows = column.rows

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Any:
        return self._function(self._column.read(starts, lengths, stream))

    def reads(self, starts: Array, lengths: Array | None) -> Iterator[Request]:
        """The columns below this one that `read` would ask, each with its runs."""
        yield self._column, starts, lengths


class Varying:
    """Text or ragged rows, stored as values, offsets and, for some fields, shapes."""

    def __init__(
        self, datasets: Sequence[DatasetInfo], name: str, kind: type[Ragged], memory: Memory, *, verify: bool
    ) -> None:
        # The smallest come first, as they gain the most from being kept decoded.
        *shapes, self._offsets, self.values = (
            open_dataset(info, name, 0, memory, verify=verify) for info in datasets[::-1]
        )
        self._shapes = shapes[0] if shapes else None
        self._info = datasets[0]
        self._name = name
        self._kind = kind
        self.rows = self._offsets.rows - 1

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Ragged:
        counts = np.ones(len(starts), np.int64) if lengths is None else lengths
        offsets, lasts, sizes = self._read_offsets(starts, counts, stream)
        firsts = offsets[lasts - counts]
        try:
            values = self.values.read(firsts, offsets[lasts] - firsts, stream)
        except DamageError as error:
            raise self._in_rows(error, spans(starts, counts), np.delete(offsets, lasts), sizes) from None
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        shapes = None if self._shapes is None else self._shapes.read(starts, lengths, stream)
        return self._kind.from_lengths(values, sizes, shapes)

    def _in_rows(self, error: DamageError, rows: Array, begins: Array, sizes: Array) -> DamageError:
        """An error about a run of values, restated for the rows that hold them."""
        hit = rows[(begins < error.stop) & (begins + sizes > error.start)]
        hit = hit if len(hit) else rows
        return DamageError(self._info, self._name, int(hit.min()), int(hit.max()) + 1, error.problem)

    def read_shapes(self, rows: Array) -> Array:
        """The whole shape of each of these rows."""
        if self._shapes is None:
            sides = self._read_offsets(rows, np.ones_like(rows), False)[2][:, None]
        else:
            sides = self._shapes.read(rows, None, False)
        return np.hstack([sides, np.tile(np.array(self._info.shape[1:], np.int64), (len(rows), 1))])

    def read_box(self, box: Box) -> Array:
        offsets, lasts, sizes = self._read_offsets(box.rows, np.ones_like(box.rows), False)
        try:
            return self._cut(box, offsets[lasts - 1], sizes)
        except DamageError as error:
            raise self._in_rows(error, box.rows, offsets[lasts - 1], sizes) from None

    def _cut(self, box: Box, begins: Array, sizes: Array) -> Array:
        """The boxes of rows whose values start at ``begins`` and number ``sizes``."""
        return self.values.read_box(
            Box(begins + box.starts[:, 0], box.starts[:, 1:], box.sizes[1:]), box.sizes[0]
        )

    def reads(self, starts: Array, lengths: Array | None) -> Iterator[Request]:
        """As `Mapped.reads`. To tell the runs of values, it reads the offsets."""
        counts = np.ones(len(starts), np.int64) if lengths is None else lengths
        yield self._offsets, starts, counts + 1
        if self._shapes:
            yield self._shapes, starts, lengths
        offsets, lasts, _ = self._read_offsets(starts, counts, False)
        firsts = offsets[lasts - counts]
        yield self.values, firsts, offsets[lasts] - firsts

    def _read_offsets(self, starts: Array, counts: Array, stream: bool) -> tuple[Array, Array, Array]:
        """The offsets of runs end to end, the position among them of each run's last, and each row's size."""
        offsets = self._offsets.read(starts, counts + 1, stream).astype(np.int64, copy=False)
        lasts = np.cumsum(counts + 1) - 1
        sizes = np.delete(np.diff(offsets), lasts[:-1])
        if len(offsets) and (offsets.min() < 0 or offsets.max() > self.values.rows or (sizes < 0).any()):
            stop = int((starts + counts).max())
            raise DamageError(
                self._info, self._name, int(starts.min()), stop, "their offsets are out of order"
            )
        return offsets, lasts, sizes

    def count_values(self, start: int, stop: int) -> int:
        first, last = self._offsets.read(np.array([start, stop]), None, True).tolist()
        return int(last - first)


class Shaped(Varying):
    """Rows that differ on several axes. With a ``tile``, they are in the order of `h5pack.storage.tiles`."""

    def __init__(
        self,
        datasets: Sequence[DatasetInfo],
        name: str,
        tile: tuple[int, ...],
        memory: Memory,
        *,
        verify: bool,
    ) -> None:
        super().__init__(datasets, name, Ragged, memory, verify=verify)
        self._tile = tile
        self._axes = datasets[2].shape[1]

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Ragged:
        rows = super().read(starts, lengths, stream)
        self._check(starts if lengths is None else spans(starts, lengths), rows.sides, rows.lengths)
        return from_tiles(rows, self._tile) if self._tile else rows

    def _check(self, rows: Array, shapes: Array, sizes: Array) -> None:
        if (wrong := (shapes.prod(axis=1) != sizes) | (shapes < 0).any(axis=1)).any():
            row = int(rows[wrong.argmax()])
            raise DamageError(self._info, self._name, row, row + 1, "their shapes do not fit their values")

    def _cut(self, box: Box, begins: Array, sizes: Array) -> Array:
        axes, dtype, inner = self._axes, self._info.dtype, self._info.shape[1:]
        shapes = self.read_shapes(box.rows)[:, :axes]
        self._check(box.rows, shapes, sizes)
        tiles = np.minimum(shapes, self._tile) if self._tile else shapes
        pieces = Pieces(box.starts[:, :axes], box.sizes[:axes], tiles, dtype.itemsize * prod(inner), shapes)
        # Along each axis, the tiles before this one are as thick as it is on the earlier axes.
        thickness = np.cumprod(pieces.tiles, axis=1) // pieces.tiles
        firsts = (pieces.corners * thickness * strides_of(shapes)[pieces.boxes]).sum(axis=1)
        firsts += begins[pieces.boxes] + pieces.offsets
        values, lengths = self.values, pieces.lengths
        _kept = isinstance(values, RemoteReader) and values.request(firsts, lengths, "now")
        out = new_array((len(box.rows), *box.sizes[:axes], *inner), dtype)
        pieces.fill(out, lambda some: values.read(firsts[some], lengths[some], False), firsts)
        if box.sizes[axes:] == inner[: len(box.sizes) - axes]:
            return out
        return box._replace(starts=box.starts * (np.arange(len(box.sizes)) >= axes)).cut_from(out)


class Stacked:
    """All the rows of a dataset, as one row."""

    rows = 1

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def reads(self, starts: Array, lengths: Array | None) -> Iterator[Request]:
        """As `Mapped.reads`."""
        count = len(starts) if lengths is None else int(lengths.sum())
        yield self._dataset, np.zeros(count, np.int64), np.full(count, self._dataset.rows)

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Array:
        [(dataset, starts, lengths)] = self.reads(starts, lengths)
        values = dataset.read(starts, lengths, stream)
        return np.asarray(values.reshape(len(starts), dataset.rows, *values.shape[1:]))

    def read_box(self, box: Box) -> Array:
        return self._dataset.read_box(Box(box.starts[:, 0], box.starts[:, 1:], box.sizes[1:]), box.sizes[0])


class Joined:
    """Pieces of columns, end to end. A piece is a column, its first row there and its length."""

    def __init__(self, pieces: Sequence[tuple[Column, int, int]]) -> None:
        self._columns = list(dict.fromkeys(column for column, _, _ in pieces))
        numbers = {column: number for number, column in enumerate(self._columns)}
        self._owners = np.array([numbers[each[0]] for each in pieces], np.min_scalar_type(len(numbers)))
        self._firsts = np.array([first for _, first, _ in pieces])
        self._bounds = np.cumsum([0, *(length for _, _, length in pieces)])
        self.rows = int(self._bounds[-1])

    def reads(self, starts: Array, lengths: Array | None) -> Iterator[Request]:
        """As `Mapped.reads`."""
        yield from (request for _, request in self._divide(starts, lengths)[0])

    @lazy
    def _no_rows(self) -> Any:
        return self._columns[0].read(np.empty(0, np.int64), None, False)

    def _divide(
        self, starts: Array, lengths: Array | None
    ) -> tuple[list[tuple[Array, Request]], Array | None]:
        """For each column, which of the runs it has and what to ask of it. Also the lengths of all runs.

        A run that crosses pieces counts as several.
        """
        shares: list[tuple[Array, Request]] = []
        if lengths is not None:
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        if not len(starts):
            return [(starts, (self._columns[0], starts, None))], None
        if lengths is None and len(self._owners) <= _FEW_PIECES:
            for piece, (low, high) in enumerate(pairwise(self._bounds.tolist())):
                if len(own := np.flatnonzero((starts >= low) & (starts < high))):
                    rows = starts.take(own) + (self._firsts[piece] - low)
                    shares.append((own, (self._columns[self._owners[piece]], rows, None)))
            return shares, None
        pieces, starts, lengths = cut_at(self._bounds, starts, lengths)
        starts += self._firsts[pieces]
        owners = self._owners[pieces]
        order, edges = group_equal(owners)
        for own in np.split(order, edges[1:-1]):
            sizes = None if lengths is None else lengths[own]
            shares.append((own, (self._columns[owners[own[0]]], starts[own], sizes)))
        return shares, lengths

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Any:
        shares, lengths = self._divide(starts, lengths)
        if len(shares) == 1:
            [(_, (column, starts, lengths))] = shares
            return column.read(starts, lengths, stream)
        places = [own for own, _ in shares]
        if lengths is not None:
            firsts = np.cumsum(lengths) - lengths
            places = [spans(firsts[own], lengths[own]) for own in places]
        rows = sum(map(len, places))
        if isinstance(self._no_rows, Ragged):
            joined = join_values([column.read(own, sizes, stream) for _, (column, own, sizes) in shares])
            width = len(joined) // rows  # other programs' rows can hold several strings
            return joined[spans(np.concatenate(places).argsort() * width, np.full(rows, width))]
        out = np.empty((rows, *self._no_rows.shape[1:]), self._no_rows.dtype)
        for targets, (_, (column, starts, lengths)) in zip(places, shares, strict=True):
            if stream:
                out[targets] = column.read(starts, lengths, True)
            else:
                read_into(column, out, targets, starts, lengths)
        return out


def to_native(dtype: np.dtype[Any], values: Array) -> Array:
    """Stored values in this machine's byte order. Times are stored as int64, and bfloat16 as its bits."""
    if is_bfloat16(dtype):
        return from_bits(values)
    if dtype.kind in "Mm" and values.dtype.kind == "i":
        return values.astype(np.int64, copy=False).view(dtype)
    return values.astype(dtype, copy=False).view(dtype)


def to_text(values: Array) -> Text:
    """HDF5's own strings, of fixed or varying length, which h5py gives as bytes."""
    strings = values.reshape(-1).tolist()
    return Text.from_lengths(np.frombuffer(b"".join(strings), np.uint8), map(len, strings))


def to_ragged(dtype: np.dtype[Any], values: Array) -> Ragged:
    return Ragged.from_lengths(np.concatenate([np.empty(0, dtype), *values], dtype=dtype), map(len, values))


class Part(NamedTuple):
    """A plain field within the rows of a dataset, the type that it is stored in, and how to take it."""

    field: Field
    stored: DType
    take: Callable[[Array], Values]

    @property
    def is_storable(self) -> bool:
        return self.field.dtype.kind in "biufcMm"


def plain_parts(name: str, dtype: DType, shape: tuple[int, ...], prefix: str) -> Iterator[Part]:
    """The fields that rows of one of HDF5's types give: one for each string, and each member of a record.

    The names of members start with ``prefix``, and those of nested members are joined by dots.
    """
    inner = sequence_dtype(dtype)
    if dtype.names:
        for key in dtype.names:
            member, own = dtype[key], prefix + key
            for part in plain_parts(own, member.base, (*shape, *member.shape), f"{own}."):
                yield part._replace(take=partial(_take_member, key, part.take))
    elif is_text(dtype):
        for position, own in enumerate(text_names(name, shape)):
            yield Part(Field(own, "text", np.dtype(np.uint8)), dtype, partial(_take_string, position, shape))
    elif inner is not None and inner.kind in "biufc" and not shape:
        field = Field(name, "ragged", inner.newbyteorder("="))
        yield Part(field, dtype, partial(to_ragged, field.dtype))
    else:
        field = Field(
            name, "datetime" if dtype.kind in "Mm" else "array", np.dtype(dtype.str).newbyteorder("="), shape
        )
        yield Part(field, dtype, partial(_take_numbers, field.dtype))


def text_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """A name for each of the strings in a row of this shape."""
    return [name] if prod(shape) == 1 else [f"{name}_{position}" for position in range(prod(shape))]


def _take_member(key: str, take: Callable[[Array], Values], records: Array) -> Values:
    return take(records[key])


def _take_string(position: int, shape: tuple[int, ...], strings: Array) -> Text:
    return to_text(strings.reshape(-1, prod(shape))[:, position])


def _take_numbers(dtype: DType, values: Array) -> Array:
    return np.ascontiguousarray(values, dtype).view(dtype)


def recode(table: Array, place: str, name: str, codes: Any) -> Array | Ragged:
    """Category codes, or lists of them, through a table whose last entry is for -1."""
    if isinstance(codes, Ragged):
        return Ragged(np.asarray(recode(table, place, name, codes.values)), codes.offsets)
    if len(codes) and not -1 <= codes.min() <= codes.max() < len(table) - 1:
        raise StoreError(
            f"{place}: field {quote(name)} has a code with no name; another program has changed it"
        )
    return np.asarray(table[codes])
