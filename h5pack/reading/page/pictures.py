"""A contact sheet of images, or of slices of volumes, with their masks and labels."""

from __future__ import annotations

import re
from base64 import b64encode
from math import prod
from typing import Any, NamedTuple

import imagecodecs
import numpy as np

from h5pack.errors import H5packError, StoreError
from h5pack.reading.boxes import read_boxes, read_shapes
from h5pack.reading.media import decode
from h5pack.reading.page.profile import Profile
from h5pack.reading.page.sampling import Budget, draw
from h5pack.schema import Array, Coded, Text
from h5pack.storage.read.boxes import Box
from h5pack.units import MIB

_IMAGES, _VOLUMES = 24, 6
_SIDE = 192
#: A volume with more values gives only the one of seven slices with the most mask, and
#: a plane with a longer side its middle.
_WHOLE_VALUES, _MAX_SIDE = 16 * MIB, 2048
_MASK_NAME = re.compile(r"mask|seg|label|annot|truth|^y$|^gt$", re.IGNORECASE)
_COLOURS = np.array([[255, 90, 60], [40, 200, 255], [255, 210, 40], [90, 230, 120], [220, 110, 255]])


class Picture(NamedTuple):
    """``images`` are data URLs: one, or a slice across each axis."""

    row: int
    label: str
    images: list[str]


def mask_of(profile: Profile, profiles: list[Profile]) -> Profile | None:
    """Another field of the same sides that is a mask by its type or its name."""

    def sides(each: Profile) -> list[int | None]:
        return [each.field.row_shape[axis] for axis in each.picture_axes]

    def is_mask(each: Profile) -> bool:
        field, encoding = each.field, each.field.encoding
        marked = field.dtype.kind == "b" or bool(encoding and encoding.mask)
        return marked or bool(_MASK_NAME.search(field.name) and each.summary and each.summary.whole.all())

    masks = (each for each in profiles if sides(each) == sides(profile) and is_mask(each))
    return None if is_mask(profile) else next(masks, None)


def contact_sheet(
    profile: Profile, mask: Profile | None, label: Profile | None, budget: Budget
) -> list[Picture]:
    def read(rows: Array) -> Any:
        return [Picture(row, _label(label, row), _images(profile, mask, row)) for row in rows.tolist()]

    budget = Budget((_IMAGES if len(profile.picture_axes) == 2 else _VOLUMES) * MIB, budget.deadline)
    pieces: Any = draw(profile.view, "", MIB, budget, read)
    return sorted(picture for _, pictures in pieces for picture in pictures if picture.images)


def _label(label: Profile | None, row: int) -> str:
    if label is None:
        return ""
    values = label.read(np.array([row]))
    return str(values.tolist()[0] if isinstance(values, Coded | Text) else values[0])[:80]


def _images(profile: Profile, mask: Profile | None, row: int) -> list[str]:
    plane, [shape] = None, read_shapes(profile.view, profile.name, np.array([row])).tolist()
    sides = [shape[axis] for axis in profile.picture_axes]
    if len(sides) == 3 and prod(sides) > _WHOLE_VALUES:
        tried = [sides[0] * eighths // 8 for eighths in (4, 3, 5, 2, 6, 1, 7)]
        plane = max(tried, key=lambda each: np.count_nonzero(_read(mask, row, each, True)) if mask else 0)
    pixels = _read(profile, row, plane)
    if not pixels.size:
        return []
    marks = (
        np.zeros(pixels.shape[:-1], bool)
        if mask is None
        else np.nan_to_num(_read(mask, row, plane, True)[..., 0])
    )
    if marks.shape != pixels.shape[:-1]:
        marks = np.zeros(pixels.shape[:-1], bool)
    planes = [(pixels, marks)]
    if marks.ndim == 3:  # each slice goes where most of the mask is
        planes = []
        for axis in range(3 if len(marks) > 1 else 1):
            areas = np.count_nonzero(marks, axis=tuple({0, 1, 2} - {axis}))
            place = areas.argmax() if areas.any() else len(areas) // 2
            planes.append((pixels.take(place, axis), marks.take(place, axis)))
    return [_thumbnail(*plane) for plane in planes]


def _read(profile: Profile, row: int, plane: int | None, is_mask: bool = False) -> Array:
    """A row's picture axes, and then one channel, or three if they could be red, green and blue."""
    rows, axes = np.array([row]), profile.picture_axes
    if encoding := profile.field.encoding:
        [(data, sides)] = profile.read(rows).files()
        try:
            pixels = decode(data, sides, encoding)[0]
        except StoreError:
            raise
        except H5packError:  # Pillow is not installed
            pixels = np.atleast_3d(
                imagecodecs.imread(data.tobytes(), codec=["jpeg8", "png", "webp", "gif", "bmp", "tiff"])
            )
        return (
            pixels.max(axis=2, keepdims=True) if is_mask else pixels[..., : 3 if pixels.shape[2] > 2 else 1]
        )
    [shape] = read_shapes(profile.view, profile.name, rows).tolist()
    sizes = [min(side, _MAX_SIDE) if axis in axes else 1 for axis, side in enumerate(shape)]
    starts = [(side - sizes[axis]) // 2 * (axis in axes) for axis, side in enumerate(shape)]
    if plane is not None:
        starts[axes[0]], sizes[axes[0]] = min(plane, shape[axes[0]] - 1), 1
    colours = [axis for axis, side in enumerate(shape) if axis not in axes and side in (3, 4)]
    if colours and len(axes) == 2 and not is_mask:
        sizes[colours[-1]] = 3
    if 0 in shape:
        return np.empty((0, 1))
    values: Array = read_boxes(profile.view, profile.name, Box(rows, np.array([starts]), tuple(sizes)))[0]
    return np.moveaxis(values, axes, range(len(axes))).reshape(*(sizes[axis] for axis in axes), -1)


def _thumbnail(pixels: Array, marks: Array) -> str:
    """Bytes keep their values, unless all are small. Other types are stretched from black to white."""
    step = -(-max(marks.shape) // (2 * _SIDE))
    values, marks = pixels[::step, ::step].astype(np.float64), marks[::step, ::step]
    finite = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        if finite.size and (pixels.dtype != np.uint8 or finite.max() < 64):
            low, high = np.percentile(finite, [0.5, 99.5])
            low, high = (low, high) if low < high else (finite.min(), finite.max())
            values = (values - low) * (255 / (high - low))
        colours = np.nan_to_num(values).clip(0, 255) * np.ones(3)
        tints = _COLOURS[(marks[marks != 0].astype(np.int64) - 1) % len(_COLOURS)]
    colours[marks != 0] = 0.55 * colours[marks != 0] + 0.45 * tints
    if max(marks.shape) > _SIDE and min(marks.shape) > 1:
        colours = (colours[:-1:2] + colours[1::2]) / 2
        colours = (colours[:, :-1:2] + colours[:, 1::2]) / 2
    image = colours.round().astype(np.uint8, order="C")
    kind = "png" if max(marks.shape) <= 64 else "jpeg"
    data = imagecodecs.png_encode(image) if kind == "png" else imagecodecs.jpeg8_encode(image, level=85)
    return f"data:image/{kind};base64,{b64encode(data).decode()}"
