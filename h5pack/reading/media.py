"""Decoding images and sound from their files' bytes. Both libraries let other threads run meanwhile."""

from __future__ import annotations

import io
import re
from contextlib import suppress
from math import gcd, prod
from typing import Any

import numpy as np

from h5pack.errors import DataError, StoreError
from h5pack.extras import need
from h5pack.schema import Array, Encoded, Media, Ragged

#: An image or a sound within these limits takes at most about 1 GB when it is decoded.
MAX_PIXELS = 80_000_000
MAX_SAMPLES = 250_000_000

# Pillow reads more formats, but runs an outside program for some of them.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "TIFF", "AVIF")
_ORIENTATION, _BITS_PER_SAMPLE, _SAMPLES_PER_PIXEL, _PLANAR, _SAMPLE_FORMAT = 274, 258, 277, 284, 339
_SIGNED = 2
# The box that describes an AVIF's coding, with its flag for more than 8 bits set.
_DEEP_AVIF = re.compile(rb"(?s)av1C\x81.[\x40-\x7f\xc0-\xff]")
_SAVE_AS_ARRAY = "save its pixels as a .npy file"
# For each EXIF orientation: whether the axes swap, and then the steps down and across.
_TURNS = {
    2: (0, 1, -1),
    3: (0, -1, -1),
    4: (0, -1, 1),
    5: (1, 1, 1),
    6: (1, 1, -1),
    7: (1, -1, -1),
    8: (1, -1, 1),
}
#: The mode of an image without a palette, by its number of channels.
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def open_image(data: Any) -> Any:
    """Pillow's image, of which only the header has been read."""
    pillow = need("PIL.Image", "media", "images")
    known = [name for name in _IMAGE_FORMATS if name != "AVIF" or b"avif" in bytes(data[:32])]
    too_large = f"it has more than {MAX_PIXELS:,} pixels, which is the limit; cut it into tiles, or shrink it"
    try:
        image = pillow.open(io.BytesIO(data), formats=known)
    except pillow.UnidentifiedImageError:
        if bytes(data[:2]) in (b"II", b"MM"):
            raise DataError(
                "it is damaged, or a TIFF that Pillow cannot read, as of float64 or many bands; "
                f"if so, {_SAVE_AS_ARRAY}"
            ) from None
        raise DataError(f"it is damaged, or none of {', '.join(_IMAGE_FORMATS)}") from None
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise DataError(too_large) from None
    if image.width * image.height > MAX_PIXELS:
        raise DataError(too_large)
    return image


def open_sound(data: Any) -> Any:
    """soundfile's reader, of which only the header has been read."""
    sound = need("soundfile", "media", "sound").SoundFile(io.BytesIO(data))
    if sound.frames * sound.channels > MAX_SAMPLES:
        sound.close()
        raise DataError(f"it has more than {MAX_SAMPLES:,} samples, which is the limit; cut it into clips")
    return sound


def turn_of(image: Any) -> tuple[int, int, int]:
    """How an image is made upright. Cameras write much damaged EXIF, which viewers pass over."""
    with suppress(Exception):
        return _TURNS.get(image.getexif().get(_ORIENTATION), (0, 1, 1))
    return 0, 1, 1


def read_pixels(image: Any, data: Any, *, indices: bool) -> Array:
    """An open image as upright ``(height, width, channels)``. A palette gives colours unless ``indices``."""
    pixels = _read_without_pillow(image, data)
    if pixels is None:
        image.load()  # which turns a TIFF upright, and removes its tag
        plain = image
        if image.mode not in (*MODES.values(), "F") and image.mode[0] != "I" and not indices:
            image.info.pop("transparency", None)
            plain = image.convert("L" if image.mode == "1" else "RGB")
        pixels = np.asarray(plain)
    swaps, down, across = turn_of(image)
    pixels = np.atleast_3d(pixels)
    return (pixels.swapaxes(0, 1) if swaps else pixels)[::down, ::across]


def _read_without_pillow(image: Any, data: Any) -> Any:
    """The pixels if Pillow would change or lose some, or is slower (JPEG). Otherwise None."""
    import imagecodecs

    if image.format == "JPEG" and image.mode in ("L", "RGB") and not image.decoderconfig:
        with suppress(imagecodecs.Jpeg8Error):
            return imagecodecs.jpeg8_decode(data)
    elif image.format == "PPM" and data[1] in b"2356":
        return _read_netpbm(image, data)
    elif len(image.getbands()) > 1 and image.format == "PNG" and data[24] == 16:
        return imagecodecs.png_decode(data)
    elif image.format == "AVIF" and _DEEP_AVIF.search(data):
        return imagecodecs.avif_decode(data)
    elif image.format == "TIFF" and _is_beyond_pillow(image):
        if (bands := image.tag_v2.get(_SAMPLES_PER_PIXEL, 1)) not in MODES:
            raise DataError(f"it has {bands} bands, and an image has at most {max(MODES)}; {_SAVE_AS_ARRAY}")
        pixels = imagecodecs.tiff_decode(data)
        return np.moveaxis(pixels, 0, -1) if bands > 1 and image.tag_v2.get(_PLANAR) == 2 else pixels
    return None


def _is_beyond_pillow(tiff: Any) -> bool:
    """Whether Pillow would lose a band, bits, the sign or the byte order of a TIFF's samples."""
    tags, bands = tiff.tag_v2, len(tiff.getbands())
    if tiff.mode in ("RGB", "RGBA"):
        return bool(max(tags[_BITS_PER_SAMPLE]) > 8 or tags.get(_SAMPLES_PER_PIXEL, 1) > bands)
    return tiff.mode in ("I", "F") or _SIGNED in tags.get(_SAMPLE_FORMAT, ())


def _read_netpbm(image: Any, data: Any) -> Array:
    """The samples of a PGM or PPM, which Pillow would scale by the greatest that its header allows."""
    decoder, _, start, settings = image.tile[0]
    is_deep = image.mode == "I" or (decoder != "raw" and settings[-1] > 255)
    shape, dtype = (image.height, image.width, len(image.getbands())), ">u2" if is_deep else "u1"
    if decoder == "ppm_plain":
        words = re.finditer(rb"#[^\r\n]*|([^\s#]+)", data[start:])
        return np.fromiter((int(word[1]) for word in words if word[1]), dtype, prod(shape)).reshape(shape)
    return np.frombuffer(data, dtype, prod(shape), start).reshape(shape).copy()


def decode(data: Array, sides: list[int], encoding: Encoded, *, shrink: int = 1) -> tuple[Array, int]:
    """One file as an array of the field's channels and type, which may be read-only or have strides.

    A JPEG may come up to ``shrink`` times smaller, which is faster. It gives that factor too.
    """
    if not len(data):
        return np.empty((*sides, encoding.channels), encoding.dtype), 1
    factor = 1
    try:
        if encoding.kind == "audio":
            with open_sound(data) as sound:
                array = sound.read(sides[0], "float32", always_2d=True)
        else:
            image = open_image(data)
            if shrink > 1 and image.format in ("JPEG", "MPO"):
                # A side that is flipped must shrink evenly, or its partial last pixel would shift the rest.
                for side, step in zip(sides, turn_of(image)[1:], strict=True):
                    shrink = shrink if step > 0 else min(shrink, gcd(side, 8))
                width = image.width
                factor = round(width / image.draft(None, (width // shrink, image.height // shrink))[1][2])
            array = read_pixels(image, data, indices=encoding.mode == "P" and image.mode == "P")
    except (OSError, RuntimeError, SyntaxError, ValueError) as error:
        raise StoreError(
            f"a stored {encoding.kind} cannot be decoded ({error}); run h5pack verify"
        ) from error
    return _with_channels(array, encoding).astype(encoding.dtype, copy=False), factor


def _with_channels(array: Array, encoding: Encoded) -> Array:
    """Grey and mono are repeated. Alpha is dropped, or added as opaque."""
    own, wanted = array.shape[-1], encoding.channels
    if own == wanted:
        return array
    has_alpha, wants_alpha = (encoding.kind == "image" and count % 2 == 0 for count in (own, wanted))
    result = np.empty((*array.shape[:-1], wanted), encoding.dtype)
    result[..., : wanted - wants_alpha] = array[..., : own - has_alpha]
    if wants_alpha:
        result[..., -1] = array[..., -1] if has_alpha else np.iinfo(array.dtype).max
    return result


def decode_rows(media: Media) -> list[Array]:
    """Each row as an array of its own."""
    return [np.require(decode(*row, media.encoding)[0], None, ["C", "W"]) for row in media.files()]


def decode_flat(media: Media) -> Ragged:
    """The rows as a plain ragged field would hold them."""
    rows = [row.reshape(-1, media.encoding.channels) for row in decode_rows(media)]
    return Ragged.from_lengths(np.concatenate(rows), map(len, rows), media.shapes)
