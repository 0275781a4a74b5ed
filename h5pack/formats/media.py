"""Images and sound as sources. Each file is decoded once, to check it, and stored as its bytes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from h5pack.casting import CastError
from h5pack.errors import DataError, H5packError
from h5pack.files.bundle import Bundle
from h5pack.files.source import Source, Stream
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import HEAD_BYTES, sniff
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table
from h5pack.reading.media import MODES, open_image, open_sound, read_pixels, turn_of
from h5pack.schema import Array, Encoded, Media, Ragged

# libsndfile reads what there is of a cut-off file, and says so only in its log.
_CLAIMED_BYTES = re.compile(r"(?m)^ *(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)")
# Programs that write to a pipe cannot know the size, and claim at least this.
_UNKNOWN_BYTES = 0x7FFF0000
_JPEG_END = b"\xff\xd9"


def read_image(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    data = stream.read()
    yield Job(partial(_file_table, data, "image", options), len(data))


def read_audio(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    data = stream.read()
    yield Job(partial(_file_table, data, "audio", options), len(data))


def read_many(files: Bundle, options: ReadOptions, rules: Rules | None) -> tuple[Table, Array] | None:
    rows = Ragged(files.data, files.offsets)[:]
    kind = options.format or sniff(rows.values[:HEAD_BYTES].tobytes(), "")
    if kind not in ("image", "audio") or not rows.lengths.all():
        return None
    try:
        return _table(check_files(rows, kind, mask=options.attached)), np.ones(len(rows), np.int64)
    except DataError:
        return None


def _file_table(data: bytes, kind: str, options: ReadOptions) -> Table:
    try:
        return _table(check_file(data, kind, mask=options.attached))
    except DataError as error:
        if options.attached and not options.skip_bad_rows:
            raise
        return Table((kind,), 0, skipped=[DataError(options.skip_row(error, "files").problem, row=0)])


def _table(media: Media) -> Table:
    return Table((media.encoding.kind,), len(media), {0: media}, one_row=True)


def as_target(files: Ragged, target: str) -> Media:
    """Files as one of the `MEDIA_TARGETS`. Those that have been checked are not decoded again."""
    kind, mask = "audio" if target == "audio" else "image", target == "mask"
    media = (
        files
        if isinstance(files, Media) and files.encoding.kind == kind
        else check_files(files, kind, mask=mask)
    )
    wanted = Encoded(kind, 3, mode="RGB") if target == "rgb" else Encoded(kind, mask=mask)
    return replace(media, encoding=wanted.joined(media.encoding))


def check_file(data: bytes, kind: str, *, mask: bool = False) -> Media:
    """One file as one row, or a `DataError`."""
    if not data:
        raise DataError(f"this {kind} file is empty")
    return check_files(
        Ragged.from_lengths(np.frombuffer(data, np.uint8), [len(data)]), kind, mask=mask, row=False
    )


def check_files(files: Ragged, kind: str, *, mask: bool = False, row: bool = True) -> Media:
    """Files with their decoded sides, and the encoding that holds them all. An empty one is a missing row.

    A `CastError` marks those that cannot be decoded. With ``row``, errors say which file they are about.
    """
    encoding = Encoded(kind, mask=mask and kind == "image")
    shapes, problems = np.zeros((len(files), encoding.axes), np.int64), {}
    for number, data in enumerate(Ragged(files.values, files.offsets).tolist()):
        if not len(data):
            continue
        try:
            shapes[number], own = (_check_sound if kind == "audio" else _check_image)(data)
        except DataError as error:
            problems[number] = error.problem
        except H5packError:
            raise
        except Exception as error:  # the libraries answer a damaged file with exceptions of every kind
            reason = re.sub(r"Error opening <.*>: ", "", str(error))[:200] or type(error).__name__
            problems[number] = f"this {kind} file is cut off or damaged ({reason})"
        else:
            try:
                encoding = encoding.joined(own)
            except DataError as error:
                raise DataError(error.problem, row=number) from None
    if problems:
        refusal = CastError.of_rows(problems, len(files))
        refusal.row = refusal.row if row else None
        raise refusal
    return Media(files.values.astype(np.uint8, copy=False), files.offsets, shapes, encoding)


def _check_image(data: Array) -> tuple[tuple[int, ...], Encoded]:
    image = open_image(data)
    if image.format in ("JPEG", "MPO"):  # an MPO is a photo with its previews
        sides, mode = (image.height, image.width), "L" if image.mode == "L" else "RGB"
        # Pillow takes a download that ends in zeros and, if a program has told it to, any cut-off file.
        if data[-2:].tobytes() != _JPEG_END and _JPEG_END not in data[image.fp.tell() :].tobytes():
            raise DataError("this image file is cut off")
        image.draft("L", (1, 1))  # all of the file is still decoded, but few pixels are made
        image.load()
        return sides[:: -1 if turn_of(image)[0] else 1], Encoded("image", len(mode), "uint8", mode)
    if getattr(image, "is_animated", False):
        raise DataError("it has several frames, of which all but one would be lost; save each as a file")
    if image.format == "PNG":
        open_image(data).verify()  # decoding passes over its checksums
    pixels = read_pixels(image, data, indices=image.mode == "P")
    own = Encoded("image", pixels.shape[2], pixels.dtype.name, MODES[pixels.shape[2]])
    return pixels.shape[:2], replace(own, mode="P") if image.mode == "P" else own


def _check_sound(data: Array) -> tuple[tuple[int, ...], Encoded]:
    with open_sound(data) as sound:
        block, frames = np.empty((1 << 16, sound.channels), np.float32), 0
        while count := len(sound.read(out=block)):
            frames += count
        # Without one of these headers, the length of an MP3 is only an estimate.
        is_exact = sound.format != "MP3" or re.search(rb"Xing|Info", data.data)
        claims = [(int(said), int(found)) for said, found in _CLAIMED_BYTES.findall(sound.extra_info)]
        if (
            (is_exact and frames < sound.frames)
            or any(found < said < _UNKNOWN_BYTES for said, found in claims)
            or "lacks an end-of-stream" in sound.extra_info
            or (not frames and "ended unexpectedly" in sound.extra_info)
        ):
            raise DataError(f"this audio file is cut off after {frames:,} frames")
        return (frames,), Encoded("audio", sound.channels, "float32", rate=sound.samplerate)
