"""What batches do to each row after reading it: decode, resize, crop, and call the user's ``augment``."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from itertools import combinations, product, zip_longest
from math import prod
from typing import Any, TypeAlias

import numpy as np

from h5pack.errors import DataError, UsageError, quote
from h5pack.hashing import hash_rows
from h5pack.native.resize import Axis, resize_bilinear, resize_nearest
from h5pack.reading.boxes import read_boxes, read_shapes, shapes_of
from h5pack.reading.indexing import as_names, check_names, to_public, whole_number
from h5pack.reading.media import decode
from h5pack.reading.padding import length_name, pad_rows
from h5pack.reading.scanning import row_bytes
from h5pack.reading.view import View
from h5pack.schema import Array, Field, Media, Ragged
from h5pack.storage.read.boxes import Box
from h5pack.units import KIB

Row: TypeAlias = dict[str, Any]
Augment: TypeAlias = Callable[[Row, np.random.Generator], Mapping[str, Any]]
Sizes: TypeAlias = "Mapping[str, int | tuple[int | None, ...]] | None"

# Keeps these numbers apart from those of the epoch's order, under the same seed.
_SALT = 0xA06
_BOXED_BYTES = 512 * KIB


def row_rng(seed: int, epoch: int, place: int) -> np.random.Generator:
    """The generator that ``augment`` gets for the row at a place in an epoch."""
    return np.random.default_rng([_SALT, seed % 2**64, epoch, place])


class Augmentation:
    """The keywords of `Store.batches` that work on rows. Sizes go with the first axes of a stored row."""

    def __init__(
        self,
        view: View,
        resize: Sizes = None,
        nearest: Iterable[str] | None = None,
        crop: Sizes = None,
        augment: Augment | None = None,
    ) -> None:
        self._view = view
        self._augment = augment
        self.resize, self.crop = _sizes(view, resize, "resize"), _sizes(view, crop, "crop")
        if not (augment is None or callable(augment)):
            raise UsageError(f"augment= takes a function of (row, rng), not {quote(augment)}")
        given = set(() if nearest is None else as_names(nearest, "nearest="))
        check_names("nearest", given, view.fields)
        self._nearest = given | {
            name for name, field in view.fields.items() if _holds_labels(field, guess=nearest is None)
        }
        #: The fields that are worked on row by row.
        self.names = [
            name
            for name, field in view.fields.items()
            if augment or field.encoding or name in self.resize or name in self.crop
        ]
        #: The fields of which only the crop is read. That is done row by row, so it pays only for large rows.
        self.boxed = {
            name
            for name in self.crop.keys() - self.resize.keys()
            if not (view.fields[name].encoding or view.frame(name))
            and row_bytes(view, [name]) >= _BOXED_BYTES
        }
        #: Whether the work is worth sharing among threads.
        self.is_slow = bool(augment or self.resize or self.boxed) or any(
            each.encoding for each in view.fields.values()
        )

    def sides(self, name: str, shapes: Array) -> Array:
        """The first axes of rows of these shapes, once they are resized. A missing image stays empty."""
        if (size := self.resize.get(name)) is None:
            return shapes
        shapes, sides = shapes.copy(), shapes[:, :2]
        shorter = sides.min(axis=1, keepdims=True)
        shapes[:, :2] = (size if len(size) == 2 else sides * size[0] // shorter.clip(1)) * (shorter > 0)
        return shapes

    def corners(
        self, shapes: Mapping[str, Array], places: Array, seeds: tuple[int, int] | None
    ) -> dict[str, Array]:
        """Where each crop starts, in rows of these resized shapes. Without ``seeds`` it is centred.

        The fields share one place, and those that differ by a whole factor, as do their crops, stay in step.
        """
        cut = {name: np.flatnonzero(size).tolist() for name, size in self.crop.items()}
        sizes = {name: np.array([self.crop[name][axis] for axis in own], int) for name, own in cut.items()}
        extents = {name: shapes[name][:, own] for name, own in cut.items()}
        slacks = {name: (extents[name] - own).clip(0) for name, own in sizes.items()}
        # Fields that cut equally many axes cut the same ones, wherever each keeps its channels.
        axes = {
            name: min(each for each in cut.values() if len(each) == len(own)) for name, own in cut.items()
        }
        starts = {name: slack // 2 for name, slack in slacks.items()}
        if seeds is not None and sizes:
            words = [
                hash_rows(places, _SALT, *seeds, axis) for axis in range(max(map(len, self.crop.values())))
            ]
            shares = (np.column_stack(words) >> np.uint64(11)) / 2**53
            starts = {n: (shares[:, axes[n]] * (own + 1)).astype(np.int64) for n, own in slacks.items()}
        for small, large in combinations(sorted(sizes, key=lambda name: sizes[name].prod()), 2):
            _, ours, theirs = np.intersect1d(axes[small], axes[large], return_indices=True)
            factor = sizes[large][theirs] // sizes[small][ours]
            in_step = (sizes[small][ours] * factor == sizes[large][theirs]) & (
                slacks[small][:, ours] * factor == slacks[large][:, theirs]
            )
            starts[large][:, theirs] = np.where(
                in_step, starts[small][:, ours] * factor, starts[large][:, theirs]
            )
            if np.array_equal(sizes[small], sizes[large]):
                self._check_alike(small, large, extents, in_step.all(axis=1))
        corners = {name: np.zeros((len(places), len(size)), np.int64) for name, size in self.crop.items()}
        for name, own in corners.items():
            own[:, cut[name]] = starts[name]
        return corners

    def _check_alike(self, one: str, other: str, extents: Mapping[str, Array], alike: Array) -> None:
        """Raise if two fields with the same crop differ in size, unless both are photos and no masks."""
        if all(self._view.fields[name].encoding and name not in self._nearest for name in (one, other)):
            return
        for row in np.flatnonzero(~alike & extents[one].all(axis=1) & extents[other].all(axis=1))[:1]:
            ours, theirs = (tuple(extents[name][row].tolist()) for name in (one, other))
            are_pictures = len(ours) == len(self.crop[one]) == len(self.crop[other]) == 2
            remedy = (
                "give both the same resize=" if are_pictures else "store them at one size, or crop only one"
            )
            raise UsageError(
                f"crop= cannot take one place in {quote(one)} of {ours} and {quote(other)} of {theirs}; "
                f"{remedy}"
            )

    def worker(
        self,
        stored: Mapping[str, Any],
        rows: Array,
        places: Array,
        seeds: tuple[int, int],
        padded: Container[str],
        *,
        random: bool,
    ) -> Callable[[range], list[Row]]:
        """A function that finishes some of these rows, which are at ``places`` in their epoch, in any thread.

        Only the rows of fields that will be ``padded`` may be smaller than their crop.
        """
        view, items, sides = self._view, dict[str, Any](), {}
        for name in self.names:
            if name in self.boxed:
                sides[name] = read_shapes(view, name, rows)
                continue
            values, frame = stored[name], view.frame(name)
            if isinstance(values, Media) or name in self.resize or name in self.crop:
                items[name] = values.files() if isinstance(values, Media) else _as_list(values)
                sides[name] = self.sides(name, shapes_of(values))
            else:
                items[name] = to_public(values, (len(rows), *frame))
        self._refuse_turned(stored, rows)
        firsts = {name: own[:: prod(view.frame(name))] for name, own in sides.items()}
        for name in [name for name in self.crop if name not in padded]:
            self._refuse_small(name, firsts[name], rows)
        corners = self.corners(firsts, places, seeds if random else None)

        def field(name: str, row: int) -> Any:
            if name not in sides:
                return items[name][row]
            frame, corner = view.frame(name), corners[name][row].tolist() if name in corners else []
            if name in self.boxed:
                return self._read_crop(name, rows[row : row + 1], sides[name][row].tolist(), corner)
            steps = range(row * prod(frame), (row + 1) * prod(frame))
            done = [self._shaped(name, items[name][n], sides[name][n].tolist(), corner) for n in steps]
            return _stacked(done, frame) if frame else done[0]

        def finish(row: int) -> Row:
            fields = {name: field(name, row) for name in self.names}
            if self._augment is None:
                return fields
            fields = {
                name: own.copy() if isinstance(own, np.ndarray) else own for name, own in fields.items()
            }
            result = self._augment(fields, row_rng(*seeds, places.item(row)))
            if not isinstance(result, Mapping) or not result:
                raise UsageError(f"augment= must return a dict of fields, but returned {quote(result)}")
            return dict(result)

        return lambda some: list(map(finish, some))

    def _read_crop(self, name: str, row: Array, shape: list[int], corner: list[int]) -> Array:
        """The crop of one row, without the rest of it."""
        sizes = tuple(min(size or side, side) for size, side in zip_longest(self.crop[name], shape))
        starts = np.pad([corner], ((0, 0), (0, len(shape) - len(corner))))
        return np.asarray(read_boxes(self._view, name, Box(row, starts, sizes))[0])

    def _shaped(self, name: str, item: Any, sides: list[int], corner: list[int]) -> Array:
        """One stored row, decoded, resized to ``sides`` and cropped."""
        encoding, nearest, factor = self._view.fields[name].encoding, name in self._nearest, 1
        box = [
            slice(start, size and start + size)
            for start, size in zip(corner, self.crop.get(name, ()), strict=True)
        ]
        resizes = name in self.resize and all(sides)
        own = item[1] if encoding else item.shape
        if encoding:
            shrink = min(own[0] // sides[0], own[1] // sides[1]) if resizes and not nearest else 1
            item, factor = decode(item[0], own, encoding, shrink=shrink)
        if resizes:
            parts = [range(sides[n])[part] for n, part in enumerate([*box, slice(None), slice(None)][:2])]
            axes = [Axis(own[n] / factor, sides[n], part.start, len(part)) for n, part in enumerate(parts)]
            picture = (resize_nearest if nearest else resize_bilinear)(np.atleast_3d(item), *axes)
            item = picture.reshape(picture.shape[: item.ndim])
            box[:2] = [slice(None)] * 2
        return np.asarray(item[tuple(box)])

    def collate(self, rows: list[Row], fills: Mapping[str, Array]) -> Row:
        """Finished rows as one batch."""
        batch: Row = {}
        if any(row.keys() != rows[0].keys() for row in rows):
            raise UsageError("augment= must return the same fields for every row")
        for name in rows[0]:
            values, field = [row[name] for row in rows], self._view.fields.get(name)
            if field and name in fills:
                batch[name], batch[length_name(name)] = self._padded(field.decoded, values, fills[name])
            elif (
                field
                and field.kind == "ragged"
                and not (field.encoding or name in (*self.resize, *self.crop))
            ):
                batch[name] = [_plain(each) for each in values]
            else:
                batch[name] = _stacked(values, (len(values),))
        return batch

    def _padded(self, field: Field, rows: list[Any], fill: Array) -> tuple[Array, Array]:
        """Rows in one array, as large as their crop if they have one, and the lengths of their axes."""
        frame, shape = self._view.frame(field.name), (len(rows), *self._view.frame(field.name))
        crop = () if self._augment else self.crop.get(field.name, ())
        for _ in frame:
            rows = [step for row in rows for step in row]
        rows = list(map(np.asarray, rows))
        lengths = np.array([row.shape[: field.varying] for row in rows], np.int64).reshape(*shape, -1)
        return pad_rows(rows, fill, shape, crop), lengths[..., 0] if field.varying == 1 else lengths

    def _refuse_turned(self, stored: Mapping[str, Any], rows: Array) -> None:
        """Raise if a mask lies across its picture, which resizing both to one shape would hide."""
        shapes = {name: stored[name].shapes for name in self.resize if isinstance(stored[name], Media)}
        for mask, picture in product(shapes.keys() & self._nearest, shapes.keys() - self._nearest):
            ours, theirs = shapes[mask], shapes[picture]
            if ours.shape != theirs.shape:
                continue
            for row in np.flatnonzero(((ours == theirs[:, ::-1]) & (ours != theirs)).all(axis=1))[:1]:
                raise DataError(
                    f"{quote(mask)} is a quarter turn from {quote(picture)} in row "
                    f"{rows.item(row * len(rows) // len(ours))}; pictures are upright by their EXIF tag, "
                    "so turn the mask's file to match"
                )

    def _refuse_small(self, name: str, shapes: Array, rows: Array) -> None:
        """Raise if one of these rows is smaller than its crop. A missing image is not."""
        size = [side or 0 for side in self.crop[name]]
        is_small = (shapes[:, : len(size)] < size).any(axis=1)
        field = self._view.fields[name]
        for row in np.flatnonzero(is_small & (shapes.all(axis=1) | (not field.encoding)))[:1]:
            remedy = "; pad= fills what is lacking" * field.varies
            raise UsageError(
                f"crop= takes {self.crop[name]} of {quote(name)}, but row {rows.item(row)} has only "
                f"{tuple(shapes[row].tolist())}{remedy}"
            )


def _sizes(view: View, given: Sizes, keyword: str) -> dict[str, Any]:
    """``resize=`` or ``crop=``, with a tuple for each field."""
    if not isinstance(given, Mapping | None):
        raise UsageError(f'{keyword}= takes a dict, such as {{"image": (224, 224)}}, not {quote(given)}')
    sizes = {}
    for name, size in (given or {}).items():
        check_names(keyword, [name], view.fields)
        field, crops = view.fields[name], keyword == "crop"
        sides = size if isinstance(size, tuple | list) else [size] * (field.decoded.varying if crops else 1)
        own = tuple(
            None if crops and side is None else whole_number(side, f"{keyword}=", 1) for side in sides
        )
        is_sound, axes = field.encoding and field.encoding.kind == "audio", len(field.row_shape)
        if not (0 < len(own) <= axes if crops else len(own) in (1, 2) and axes in (2, 3) and not is_sound):
            takes = "a size for each of a row's first axes" if crops else "a picture's shorter side, or both"
            raise UsageError(
                f"{keyword}= takes {takes}, and {size} does not fit {quote(name)}, {field.describe()}"
            )
        sizes[name] = own
    return sizes


def _holds_labels(field: Field, *, guess: bool) -> bool:
    """Whether blending a field's values would be wrong. With ``guess``, also if it is likely to be."""
    if field.encoding:
        return field.encoding.mode == "P" or (guess and field.encoding.mask and field.encoding.channels == 1)
    is_plain = field.row_shape[2:] in ((), (1,))
    return field.dtype.kind not in "iuf" or (guess and field.dtype.kind in "iu" and is_plain)


def _as_list(values: Array | Ragged) -> Any:
    return values.tolist() if isinstance(values, Ragged) else values


def _plain(value: Any) -> Any:
    """An array as torch takes it: writable, and without the negative strides of a flip."""
    return np.require(value, None, ["C", "W"]) if isinstance(value, np.ndarray) else value


def _stacked(values: list[Any], shape: tuple[int, ...]) -> Any:
    """The values as one array with these first axes, or as nested lists if their shapes differ."""
    if all(isinstance(each, str) for each in values):
        return np.array(values, object).reshape(shape)
    try:
        array = np.array(values)
    except ValueError:
        return np.fromiter(map(_plain, values), object, len(values)).reshape(shape).tolist()
    return array.reshape(shape + array.shape[1:])
