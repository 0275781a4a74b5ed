"""Resizing pictures. The kernel gives Pillow's values, but works out only the part that is wanted."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from h5pack.extras import need
from h5pack.native import Array, extension


class Axis(NamedTuple):
    """The first ``extent`` pixels become ``size``, of which ``length`` from ``start`` on are wanted."""

    extent: float
    size: int
    start: int
    length: int


def resize_bilinear(picture: Array, down: Axis, across: Axis) -> Array:
    """``(height, width, channels)``, each channel on its own. Shrinking averages all that a pixel covers."""
    height, width, channels = picture.shape
    out = np.empty((down.length, across.length, channels), picture.dtype)
    if (kernels := extension()) and picture.dtype == np.uint8 and channels <= 4:
        kernels.resize(out, np.ascontiguousarray(picture), (height, *down), (width, *across), channels)
        return out
    pillow = need("PIL.Image", "media", "resized arrays")
    part = tuple(slice(axis.start, axis.start + axis.length) for axis in (down, across))
    for channel in range(channels):
        plane = picture[..., channel].astype(np.uint8 if picture.dtype == np.uint8 else np.float32)
        # In one call, Pillow would choose which axis goes first, and that changes the rounding.
        image = pillow.fromarray(plane).resize(
            (across.size, height), pillow.BILINEAR, (0, 0, across.extent, height)
        )
        plane = np.asarray(
            image.resize((across.size, down.size), pillow.BILINEAR, (0, 0, across.size, down.extent))
        )
        out[..., channel] = plane[part] if picture.dtype.kind == "f" else plane[part].round()
    return out


def resize_nearest(picture: Array, down: Axis, across: Axis) -> Array:
    """Each pixel takes the value under its centre."""
    for number, axis in enumerate((down, across)):
        centres = 2 * np.arange(axis.start, axis.start + axis.length) + 1
        picture = picture.take(centres * int(axis.extent) // (2 * axis.size), number)
    return picture
