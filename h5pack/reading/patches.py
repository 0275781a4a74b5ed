"""Patches: each row is a box of another view's row. Only the shapes of those rows are kept."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5pack.errors import UsageError, quote, quote_some
from h5pack.reading.boxes import read_boxes, read_shapes
from h5pack.reading.indexing import whole_number
from h5pack.reading.readers import Request
from h5pack.reading.rowmaps import rows_of
from h5pack.reading.view import Derived, Read, View
from h5pack.schema import Array, Field, Kind
from h5pack.storage.read.boxes import Box, strides_of

CORNER = "corner"

#: A patch's sides on the leading axes of a row. None takes the whole of an axis, such as that of channels.
Size = Sequence[int | None]


class Patches(Derived):
    """The view that `Store.patches` gives."""

    def __init__(
        self, parent: View, size: Size | Mapping[str, Size], stride: Any, names: Sequence[str] | None
    ) -> None:
        if CORNER in parent.fields:
            raise UsageError(f"patches add the field {quote(CORNER)}; leave out the store's own with fields=")
        sizes = _choose_sizes(parent, size, names)
        [self._sides, *others] = {tuple(side for side in own if side) for own in sizes.values()}
        if others:
            raise UsageError(f"the patches of all fields must have the same sides, but None aside: {size}")
        self._strides = _choose_strides(stride, self._sides)
        #: For each field that is cut, the axes on which patches move.
        self._axes = {name: [axis for axis, side in enumerate(own) if side] for name, own in sizes.items()}
        fields, extents = dict(parent.fields), {}
        for name, own in sizes.items():
            shapes = read_shapes(parent, name, np.arange(parent.rows))
            fields[name] = _patch_field(parent.fields[name].decoded, own, shapes)
            extents[name] = shapes[:, self._axes[name]]
        #: For each row of the parent, the corner of its last patch, and its patches along each axis.
        self._lasts = _agreed_extents(parent, extents, self._sides) - self._sides
        self._counts = -(-self._lasts // self._strides) + 1
        self._bounds = np.append(0, np.cumsum(self._counts.prod(axis=1)))
        super().__init__(parent, int(self._bounds[-1]))
        self.fields = fields | {CORNER: Field(CORNER, "array", np.dtype(np.int64), (len(self._sides),))}
        self.cut = parent.cut.union(sizes)
        self.overlaps = True  # at least in their other fields, and in whose volume they show

    def frame(self, name: str) -> tuple[int, ...]:
        return () if name == CORNER else self.parent.frame(name)

    def resolve(
        self, names: Sequence[str], starts: Array, lengths: Array | None, stream: bool
    ) -> Iterator[Read]:
        own = [name for name in names if name in self._axes or name == CORNER]
        rows = rows_of(starts, lengths)
        if own:
            yield _Cutter(self, rows), own, self.stored_rows(rows), None, False
        if whole := [name for name in names if name not in own]:
            yield from self.parent.resolve(whole, self.parent_rows(rows)[0], None, False)

    def parent_rows(self, rows: Array) -> tuple[Array, Array]:
        return (found := self._bounds.searchsorted(rows, side="right") - 1), found

    def corners(self, rows: Array) -> Array:
        """Where each of these patches begins in its row."""
        owners = self.parent_rows(rows)[0]
        counts = self._counts[owners]
        steps = (rows - self._bounds[owners])[:, None] // strides_of(counts) % counts
        return np.asarray(np.minimum(steps * self._strides, self._lasts[owners]))

    def in_parent(self, name: str, box: Box) -> Box:
        """Boxes of patches, as boxes of the rows that those are cut from."""
        box = box.on_axes(self.fields[name].shape)
        box.starts[:, self._axes[name]] += self.corners(box.rows)
        return box._replace(rows=self.parent_rows(box.rows)[0])

    def segments(self, *, at_sources: bool = True, at_gaps: bool = True) -> Array:
        return np.asarray(self._bounds[self.parent.segments(at_sources=at_sources, at_gaps=at_gaps)])

    def describe(self) -> str:
        return f"patches of {self._sides} in {self.parent.describe()}"


class _Cutter(NamedTuple):
    """Reads the fields that patches cut or add, for these ``rows`` of the view."""

    patches: Patches
    rows: Array

    def read(self, name: str, starts: Array, lengths: Array | None, stream: bool) -> Array:
        if name == CORNER:
            return self.patches.corners(self.rows)
        return self.read_box(name, Box(self.rows, np.empty((len(self.rows), 0), np.int64), ()))

    def requests(self, names: Sequence[str], starts: Array, lengths: Array | None) -> list[Request]:
        """None, as each read fetches its own tiles."""
        return []

    def read_box(self, name: str, box: Box) -> Array:
        box = self.patches.in_parent(name, box._replace(rows=self.rows))
        return read_boxes(self.patches.parent, name, box)


def _choose_sizes(view: View, size: Any, names: Sequence[str] | None) -> dict[str, Size]:
    """The size of the patches of each field that is cut."""
    given = size.values() if isinstance(size, Mapping) else [size]
    if not given or not all(np.ndim(each) == 1 and any(side is not None for side in each) for each in given):
        raise UsageError(f"patches need a side for each axis, such as (64, 64, 64), not {size!r}")
    if isinstance(size, Mapping):
        if names is not None:
            raise UsageError("a dict of sizes names the fields to cut, so it takes no fields=")
    else:
        fitting = [name for name, field in view.fields.items() if len(field.row_shape) >= len(size)]
        size = dict.fromkeys(names or fitting or list(view.fields)[:1], size)
    for name, own in size.items():
        if name not in view.fields:
            raise UsageError(f"there is no field {quote(name)} to cut, only {quote_some(view.fields, 20)}")
        if view.frame(name):
            raise UsageError(
                "windows cannot be cut into patches; give crop= to their batches, or cut the rows themselves"
            )
        field = view.fields[name]
        if len(field.row_shape) < len(own) or field.has_categories:
            foreign = not any(member.manifest for member in view.files.members)
            remedy = "h5pack.open(stack=True)" if foreign else "converting with --stack or --ragged"
            raise UsageError(
                f"{quote(name)} has rows of {field.describe()}, which give no patches of {tuple(own)}; "
                f"{remedy} makes each volume one row"
            )
    return {
        name: [None if side is None else whole_number(side, "a patch's side", 1) for side in own]
        for name, own in size.items()
    }


def _choose_strides(stride: Any, sides: tuple[int, ...]) -> Array:
    given = sides if stride is None else stride if np.ndim(stride) else [stride] * len(sides)
    if len(given) != len(sides):
        raise UsageError(f"stride= takes one number, or one for each of the sides {sides}, not {stride}")
    return np.array([whole_number(each, "stride", 1) for each in given])


def _patch_field(field: Field, size: Size, shapes: Array) -> Field:
    """The field of a field's patches. An axis that they take whole must have one length."""
    shape = []
    for axis, lengths in enumerate(shapes.T):
        side = size[axis] if axis < len(size) else None
        if side is None and (lengths != lengths[:1]).any():
            raise UsageError(
                f"rows of {quote(field.name)} differ on axis {axis}, so patches need a side there"
            )
        shape.append(side or field.row_shape[axis] or int(lengths.max(initial=1)))
    kind: Kind = "datetime" if field.dtype.kind in "Mm" else "array"
    columns = field.columns if shape[-1] == field.row_shape[-1] else None
    return Field(field.name, kind, field.dtype, tuple(shape), columns, field.original, field.attrs)


def _agreed_extents(view: View, extents: dict[str, Array], sides: tuple[int, ...]) -> Array:
    """Each row's lengths on the axes that are cut. All fields must agree on them, and a patch must fit."""

    def describe(name: str, wrong: Array) -> str:
        row, origins = int(wrong.any(axis=1).argmax()), view.files.origins
        [source] = origins.names(origins.find(view.stored_rows(np.array([row])))[0])
        where = f"row {row:,} ({source})" if source else f"row {row:,}"
        return f"{quote(name)} measures {tuple(extents[name][row].tolist())} in {where}"

    (first, agreed), *others = extents.items()
    for name, own in others:
        if (differs := own != agreed).any():
            raise UsageError(f"{describe(name, differs)}, unlike {quote(first)}; fields= names those to cut")
    if (small := agreed < sides).any():
        raise UsageError(
            f"{describe(first, small)}, so no patch of {sides} fits; choose smaller patches, "
            "or select the rows whose shapes() are large enough"
        )
    return agreed
