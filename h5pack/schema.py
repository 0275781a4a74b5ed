"""Fields, and the blocks of rows that every source yields and every writer takes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from h5pack.bfloat16 import concatenate, is_bfloat16, type_name, type_of
from h5pack.errors import DataError
from h5pack.native.chunks import take_rows as gather

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
#: What a source says of a field, such as its units, as plain JSON data.
Attrs: TypeAlias = Mapping[str, Any]
Kind: TypeAlias = Literal["array", "datetime", "category", "text", "ragged"]

_Ragged = TypeVar("_Ragged", bound="Ragged")

#: What a field or column of labels is usually called.
LABEL_NAME = re.compile(r"labels?|target|class|y|outcome", re.IGNORECASE)

# Paths that are not UTF-8 survive a round trip through a text field this way.
_ESCAPE = "surrogateescape"


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of varying length: row ``i`` is ``values[offsets[i]:offsets[i + 1]]``, and ``offsets[0]`` is 0.

    Rows that differ on several axes have those axes flattened, and their lengths in ``shapes``.
    """

    values: Array
    offsets: Array
    #: int64 ``(rows, axes)``.
    shapes: Array | None = None

    @classmethod
    def from_lengths(
        cls: type[_Ragged], values: Array, lengths: Iterable[int] | Array, shapes: Array | None = None
    ) -> _Ragged:
        return cls(values, _offsets(lengths), shapes)

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.offsets.nbytes + (0 if self.shapes is None else self.shapes.nbytes)

    @property
    def sides(self) -> Array:
        """Each row's lengths on the axes that vary, as ``(rows, axes)``."""
        return self.lengths[:, None] if self.shapes is None else self.shapes

    def varying_on(self: _Ragged, axes: int) -> _Ragged:
        """The same rows, with further axes flattened until so many vary."""
        more = axes - self.sides.shape[1]
        if more <= 0:
            return self
        joined, inner = self.values.shape[1 : 1 + more], self.values.shape[1 + more :]
        values = self.values.reshape(len(self.values) * prod(joined), *inner)
        shapes = np.hstack([self.sides, np.tile(joined, (len(self), 1))])
        return replace(self, values=values, offsets=self.offsets * prod(joined), shapes=shapes)

    def nesting(self) -> list[Array]:
        """The offsets that make the rows nested lists, for each axis that varies, the last first."""
        counts = np.cumprod(self.sides, axis=1).T
        inner = [_offsets(sides.repeat(each)) for sides, each in zip(self.sides.T[1:], counts, strict=False)]
        return [*inner[::-1], _offsets(counts[0])]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self: _Ragged, rows: slice | Array) -> _Ragged:
        shapes = None if self.shapes is None else self.shapes[rows]
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(len(self))
            offsets = self.offsets[start : max(start, stop) + 1]
            values = self.values[offsets[0] : offsets[-1]]
            return replace(self, values=values, offsets=offsets - offsets[0], shapes=shapes)
        starts = self.offsets[:-1][rows]
        lengths = self.offsets[1:][rows] - starts
        return replace(
            self, values=self.values[spans(starts, lengths)], offsets=_offsets(lengths), shapes=shapes
        )

    def tolist(self) -> list[Any]:
        rows = [self.values[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        if self.shapes is None:
            return rows
        return [
            row.reshape(*own, *row.shape[1:]) for row, own in zip(rows, self.shapes.tolist(), strict=True)
        ]


def _offsets(lengths: Iterable[int] | Array) -> Array:
    lengths = lengths if isinstance(lengths, np.ndarray) else np.fromiter(lengths, np.int64)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


class Text(Ragged):
    """Strings, as rows of UTF-8 bytes."""

    @classmethod
    def of(cls, strings: Iterable[str]) -> Text:
        encoded = [string.encode("utf-8", _ESCAPE) for string in strings]
        return cls.from_lengths(np.frombuffer(b"".join(encoded), np.uint8), map(len, encoded))

    def tolist(self) -> list[str]:
        data = self.values.tobytes()
        return [data[start:stop].decode("utf-8", _ESCAPE) for start, stop in pairwise(self.offsets.tolist())]


@dataclass(frozen=True)
class Encoded:
    """What the files of an ``image`` or ``audio`` field decode to. It has no channels until one is seen."""

    kind: str
    channels: int = 0
    dtype: str = "uint8"
    #: Of images: L, LA, RGB or RGBA, or P for the indices of a palette.
    mode: str | None = None
    #: Of sound: frames a second.
    rate: int | None = None
    #: With one channel, its values are taken for labels.
    mask: bool = False
    #: A table named the files, so they can change while no source does.
    named: bool = False

    @property
    def axes(self) -> int:
        """How many sides a row has besides its channels."""
        return 2 if self.kind == "image" else 1

    def joined(self, other: Encoded) -> Encoded:
        """The poorest encoding that holds the files of both, but with alpha only if both have it."""
        flags: dict[str, Any] = {"mask": self.mask or other.mask, "named": self.named or other.named}
        if self.kind == other.kind and (self == other or not (self.channels and other.channels)):
            return replace(self if self.channels else other, **flags)
        if self.kind == other.kind == "image":
            modes = {str(self.mode), str(other.mode)}
            if modes == {"P"} or (modes == {"P", "L"} and flags["mask"]):
                mode = "P"
            else:
                mode = ("L" if modes <= {"L", "LA"} else "RGB") + "A" * (modes <= {"LA", "RGBA"})
            return Encoded("image", len(mode), np.promote_types(self.dtype, other.dtype).name, mode, **flags)
        if self.rate != other.rate or len({self.channels, other.channels} - {1}) > 1:
            raise DataError(
                f"it is {other.describe()}, but those before are {self.describe()}; make them alike, or "
                "convert each kind to a store of its own"
            )
        return replace(self, channels=max(self.channels, other.channels), **flags)

    def holds(self, wider: Encoded) -> bool:
        """Whether it does for the files of one that was `joined` to it. Those without alpha become opaque."""
        modes = self.mode, self.mode and self.mode.removesuffix("A")
        return wider.mode in modes and wider.dtype == self.dtype and wider.channels <= self.channels

    def describe(self) -> str:
        """``RGB image uint8 (*, *, 3)``, ``16000 Hz audio float32 (*, 1)``."""
        what = self.mode or (self.rate and f"{self.rate} Hz") or "empty"
        return f"{what} {self.kind} {self.dtype} ({'*, ' * self.axes}{self.channels})"


@dataclass(frozen=True, eq=False)
class Media(Ragged):
    """Images or sounds, as the bytes of their files. ``shapes`` has the sides that they decode to."""

    encoding: Encoded = Encoded("image")

    def tolist(self) -> list[Any]:
        return Ragged(self.values, self.offsets).tolist()

    def files(self) -> list[tuple[Array, list[int]]]:
        """Each row's bytes and sides."""
        return list(zip(self.tolist(), np.asarray(self.shapes).tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class Coded:
    """A category: each code is a position in ``names``, or -1 for missing.

    With ``offsets``, a row is a list of codes, as in `Ragged`.
    """

    codes: Array
    names: Sequence[str]
    #: The order of the names means something, so a store takes them all, in that order.
    ordered: bool = False
    offsets: Array | None = None

    @classmethod
    def naming(cls, codes: Array | Ragged, names: Sequence[str], ordered: bool = False) -> Coded:
        if isinstance(codes, Ragged):
            return cls(codes.values, names, ordered, codes.offsets)
        return cls(codes, names, ordered)

    @classmethod
    def of(cls, strings: Iterable[str], *, ordered: bool = False) -> Coded:
        """Give strings codes in first-seen order. The empty string is missing."""
        known = {"": -1}
        codes = np.fromiter((known.setdefault(string, len(known) - 1) for string in strings), np.int64)
        return cls(codes, list(known)[1:], ordered)

    @property
    def rows(self) -> Array | Ragged:
        """The codes of each row, as they are stored."""
        return self.codes if self.offsets is None else Ragged(self.codes, self.offsets)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice | Array) -> Coded:
        return Coded.naming(self.rows[rows], self.names, self.ordered)

    def tolist(self) -> list[str]:
        """Each row's name or, as JSON, its list of names."""
        names = [self.names[code] if code >= 0 else "" for code in self.codes.tolist()]
        if self.offsets is None:
            return names
        lists = (names[start:stop] for start, stop in pairwise(self.offsets.tolist()))
        return [json.dumps([name or None for name in each], ensure_ascii=False) for each in lists]

    def like(self, strings: list[str]) -> Coded:
        """Other rows of this category. If it is ordered, its own names still come first."""
        known = self.names if self.ordered else ()
        return Coded.of([*known, *strings], ordered=self.ordered)[len(known) :]


Values: TypeAlias = "Array | Ragged | Coded"
Block: TypeAlias = "dict[str, Values]"


@dataclass(frozen=True)
class Field:
    """What one field holds.

    ``dtype`` and ``shape`` describe a row or, for text and ragged fields, one element of a row.
    ``columns`` names the last axis. ``original`` is the name in the source, if it had to be changed.
    """

    name: str
    kind: Kind
    dtype: DType
    shape: tuple[int, ...] = ()
    columns: tuple[str, ...] | None = None
    original: str | None = None
    attrs: Attrs = field(default_factory=dict, hash=False)
    #: The elements of a ragged field are the codes of a category.
    coded: bool = False
    #: How many leading axes of a ragged row vary. ``shape`` has the others.
    varying: int = 1
    #: The rows of a ragged field of bytes are files, which are decoded when they are read.
    encoding: Encoded | None = None
    #: What ``dtype`` says, in a form that makes fields compare as unequal to those of float32.
    bfloat16: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "bfloat16", is_bfloat16(self.dtype))

    @classmethod
    def of(cls, name: str, values: Values, columns: tuple[str, ...] | None = None) -> Field:
        """The field that holds ``values`` as they are."""
        if isinstance(values, Coded):
            lists = values.offsets is not None
            return cls(name, "ragged" if lists else "category", np.dtype(np.int64), coded=lists)
        if isinstance(values, Text):
            return cls(name, "text", np.dtype(np.uint8))
        if isinstance(values, Media):
            return cls(name, "ragged", np.dtype(np.uint8), encoding=values.encoding)
        array = values.values if isinstance(values, Ragged) else values
        kind: Kind = "datetime" if array.dtype.kind in "Mm" else "array"
        if isinstance(values, Ragged):
            kind = "ragged"
        varying = values.shapes.shape[1] if isinstance(values, Ragged) and values.shapes is not None else 1
        return cls(name, kind, type_of(array), array.shape[1:], columns, varying=varying)

    @property
    def varies(self) -> bool:
        """Whether rows differ in length, and so are stored as values and offsets."""
        return self.kind in ("text", "ragged")

    @property
    def shape_axes(self) -> int:
        """The width of `Ragged.shapes` in this field's rows, or 0 if they have none."""
        if self.encoding:
            return self.encoding.axes
        return self.varying if self.varying > 1 else 0

    @property
    def decoded(self) -> Field:
        """The field as its readers see it."""
        if (own := self.encoding) is None:
            return self
        return replace(
            self, dtype=np.dtype(own.dtype), shape=(own.channels,), varying=own.axes, encoding=None
        )

    @property
    def row_shape(self) -> tuple[int | None, ...]:
        """The shape of a row, with None for each axis that varies."""
        if self.kind == "text":
            return ()
        if self.encoding:
            return self.decoded.row_shape
        return (*[None] * self.varying, *self.shape) if self.varies else self.shape

    @property
    def has_categories(self) -> bool:
        return self.kind == "category" or self.coded

    @property
    def item_bytes(self) -> int:
        return self.dtype.itemsize * prod(self.shape)

    def describe(self) -> str:
        """``float32 (28, 28)``, ``int64``, ``float64 (*, 3)``, ``text``."""
        if self.kind in ("text", "category"):
            return self.kind
        if self.coded:
            return "category (*,)"
        if self.encoding:
            return self.encoding.describe()
        sides = ["*" if side is None else str(side) for side in self.row_shape]
        name = type_name(self.dtype)
        if len(sides) == 1:
            return f"{name} ({sides[0]},)"
        return f"{name} ({', '.join(sides)})" if sides else name


Schema: TypeAlias = "tuple[Field, ...]"


class Exported(NamedTuple):
    """What an Arrow column's metadata says of the field that it comes from, so that it can be made again."""

    field: str
    dtype: str
    original: str | None = None
    ragged: bool = False
    #: The field's named columns, if it is all in this column. If not, the one of them that this is.
    columns: Sequence[str] | None = None
    column: str | None = None
    attrs: Attrs | None = None
    #: How many axes vary, if more than one.
    varying: int | None = None
    #: The ``--dtype`` that makes images or sound of its bytes.
    media: str | None = None

    @property
    def name(self) -> str:
        return next(name for name in (self.column, self.original, self.field) if name is not None)

    def to_metadata(self) -> dict[bytes, str]:
        said = {key: value for key, value in self._asdict().items() if value not in (None, False)}
        return {b"h5pack": json.dumps(said)}

    @classmethod
    def from_metadata(cls, metadata: dict[bytes, bytes] | None) -> Exported | None:
        """Unknown keys are a later release's, and ignored."""
        said = json.loads((metadata or {}).get(b"h5pack", b"{}"))
        return cls(**{key: said[key] for key in cls._fields if key in said}) if said else None


def spans(starts: Array, lengths: Array) -> Array:
    """``arange(start, start + length)`` for each pair, end to end."""
    ends = np.cumsum(lengths)
    positions: Array = np.repeat(starts - (ends - lengths), lengths)
    positions += np.arange(len(positions))
    return positions


def count_rows(block: Block) -> int:
    return len(next(iter(block.values()), ()))


def count_bytes(block: Block) -> int:
    return sum(values.nbytes for values in block.values())


def take_rows(block: Block, rows: Array) -> Block:
    """The rows of a block that have these numbers, in this order."""
    return {
        name: gather(values, rows) if isinstance(values, np.ndarray) else values[rows]
        for name, values in block.items()
    }


def join_values(parts: Sequence[Any]) -> Values:
    """Concatenate values of one field. Categories are renumbered where their names differ."""
    first: Values = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Ragged):
        values = concatenate([part.values for part in parts])
        offsets, row = np.zeros(1 + sum(map(len, parts)), np.int64), 0
        for part in parts:
            offsets[row + 1 : row + 1 + len(part)] = part.offsets[1:] + offsets[row]
            row += len(part)
        shapes = None if first.shapes is None else np.concatenate([part.shapes for part in parts])
        if isinstance(first, Media):
            first = replace(first, encoding=reduce(Encoded.joined, (part.encoding for part in parts)))
        return replace(first, values=values, offsets=offsets, shapes=shapes)
    if isinstance(first, Coded):
        rows: Any = join_values([part.rows for part in parts])
        if all(part.names is first.names for part in parts):
            return Coded.naming(rows, first.names, first.ordered)
        names = [name for part in parts for name in Coded(part.codes, part.names).tolist()]
        return replace(first.like(names), offsets=rows.offsets if isinstance(rows, Ragged) else None)
    return concatenate(parts)


def copy_values(values: Values) -> Values:
    """The same values in memory of their own."""
    if isinstance(values, Coded):
        return replace(values, codes=values.codes.copy())
    if isinstance(values, Ragged):
        return replace(values, values=values.values.copy())
    return np.array(values, order="C")


def join_blocks(blocks: Sequence[Block]) -> Block:
    return {name: join_values([block[name] for block in blocks]) for name in blocks[0]}


def differs(one: Array, other: Array) -> Array:
    """``one != other``, except that missing equals missing."""
    return np.asarray((one != other) & ((one == one) | (other == other)))


def first_difference(ours: Values, theirs: Values) -> int | None:
    """The first row in which two equally long values differ, or None. Missing equals missing."""
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        if ours.shape != theirs.shape or (ours.dtype.kind in "Mm") != (theirs.dtype.kind in "Mm"):
            return 0
        rows = differs(ours, theirs).any(axis=tuple(range(1, ours.ndim)))
        return int(rows.argmax()) if rows.any() else None
    if isinstance(ours, Ragged) and isinstance(theirs, Ragged):
        if not np.array_equal(ours.offsets, theirs.offsets):
            return int((ours.lengths != theirs.lengths).argmax())
        is_shaped = ours.shapes is not None and theirs.shapes is not None
        if is_shaped and (row := first_difference(ours.sides, theirs.sides)) is not None:
            return row
        element = first_difference(ours.values, theirs.values)
        return None if element is None else int(np.searchsorted(ours.offsets, element, "right")) - 1
    if not (isinstance(ours, Coded) and isinstance(theirs, Coded)):
        return 0
    pairs = zip(ours.tolist(), theirs.tolist(), strict=True)
    return next((row for row, (one, other) in enumerate(pairs) if one != other), None)


def label_among(columns: Sequence[str]) -> str | None:
    """The first of several columns that is named like a label. Beside x, y is a coordinate."""
    named = filter(LABEL_NAME.fullmatch, columns if len(columns) > 1 else ())
    return next((name for name in named if name.lower() != "y" or {"x", "X"}.isdisjoint(columns)), None)


def unique_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Repeats become ``name_2``, ``name_3``, ..., never taking a name that comes later."""
    names = list(names)
    seen = dict.fromkeys(taken, 1)
    used = {*names, *seen}
    for position, name in enumerate(names):
        if name not in seen:
            seen[name] = 1
            continue
        while names[position] in used:
            seen[name] += 1
            names[position] = f"{name}_{seen[name]}"
        used.add(names[position])
    return names


def field_names(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """Distinct names that HDF5 stores as they are: it reads ``/`` as a group, and cuts a name at NUL."""
    safe = (re.sub("[/\x00-\x1f\x7f-\x9f\ud800-\udfff]", "_", name) for name in names)
    return unique_names(("_" if name in ("", ".") else name for name in safe), [*taken, "_h5pack"])
