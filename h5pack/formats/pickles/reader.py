"""Every object of a pickle, joblib or torch file, one in memory at a time."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from h5pack.files.bundle import Bundle
from h5pack.files.seeking import random_access, read_array
from h5pack.files.source import Source, Stream
from h5pack.formats.objects.alike import Doubt, Place, read_alike
from h5pack.formats.objects.lazy import FileRows, move_to
from h5pack.formats.objects.rows import LARGE_BYTES, cut_table, plan_table
from h5pack.formats.options import AMONG_LIKE, ReadOptions
from h5pack.formats.pickles import loading
from h5pack.formats.pickles.outline import read_outline
from h5pack.formats.registry import HEAD_BYTES
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job, Table
from h5pack.formats.table_builder import rules_of
from h5pack.schema import Array

_TORCH_MAGIC = loading.TORCH_MAGIC.to_bytes(10, "little")
# Protocol 0 is text, and Python 2 on Windows wrote it with CRLF unless the file was opened as binary.
_CRLF = re.compile(rb"\(*(?:c[\w.]+|[dl]p[01])\r\n")
# Up to protocol 2, Python 3 writes bytes as text, which takes fifty times as long to load, under the GIL.
_BYTES_AS_TEXT = b"c_codecs\nencode\n"


def read_pickle(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    """The jobs of each object in turn."""
    spells_bytes = _BYTES_AS_TEXT in stream.peek(256)
    for obj, is_last in _objects(source, stream, options.trust_pickle):
        if not is_last and options.company.sources == 1:
            options = replace(options, company=AMONG_LIKE)
        plan = plan_table(obj, options, rules)
        del obj
        if spells_bytes:
            plan = replace(plan, holds_gil=True)
        rules = rules or rules_of(plan)
        yield from cut_table(plan, options)
        del plan  # it holds the whole object, which must go before the next is loaded


def read_many(files: Bundle, options: ReadOptions, rules: Rules | None) -> tuple[Table, Array] | None:
    """Small pickles of arrays and scalars as one table, with the rows of each file. None on any doubt."""
    return None if rules else read_alike(files, options, _read_model)


def _read_model(data: bytes) -> tuple[Any, Any]:
    file = io.BytesIO(data)
    outline = read_outline(file)
    if file.tell() != len(data) or _TORCH_MAGIC in data[:32]:
        raise Doubt
    return loading.load_object(io.BytesIO(data), trust=False), outline


def _objects(source: Source, stream: Stream, trust: bool) -> Iterator[tuple[Any, bool]]:
    """The objects, and whether each is the last. Each must be used up before the next is asked for."""
    head = stream.peek(HEAD_BYTES)
    if head.startswith(b"PK"):
        with random_access(source, stream) as file:
            yield loading.load_with_torch(file) if trust else loading.load_torch_archive(file), True
    elif _TORCH_MAGIC in head[:32] and trust:
        with random_access(source, stream) as file:
            while file.read(1):
                file.seek(-1, io.SEEK_CUR)
                yield loading.load_with_torch(file), file.tell() == source.size
    elif _TORCH_MAGIC in head[:32]:
        while _has_more(stream):
            yield loading.load_legacy_torch(stream), not _has_more(stream)
    elif _CRLF.match(head):
        with Stream(io.BytesIO(stream.read().replace(b"\r\n", b"\n")), source.path) as text:
            while _has_more(text):
                yield loading.load_object(text, trust=trust), not _has_more(text)
    else:
        yield from _streamed_objects(source, stream)
        yield from _loaded_objects(source, stream, trust)


def _has_more(stream: Stream) -> bool:
    """Whether anything but line ends and blanks follows. Those are consumed."""
    while stream.peek(1).isspace():
        stream.read(1)
    return bool(stream.peek(1))


def _loaded_objects(source: Source, stream: Stream, trust: bool) -> Iterator[tuple[Any, bool]]:
    """Unpickle the remaining objects. The first of joblib's arrays switches to its slower unpickler."""
    # A pipe cannot be read again if it turns out to be joblib's, so it takes the loader that reads both.
    joblib = source.is_pipe or loading.JOBLIB_MODULE.encode() in stream.peek(HEAD_BYTES)
    with suppress(loading.JoblibFound):
        while _has_more(stream):
            start = stream.tell()
            yield loading.load_object(stream, trust=trust, joblib=joblib), not _has_more(stream)
        return
    with source.open() as again:
        move_to(again, start)
        while _has_more(again):
            yield loading.load_object(again, trust=trust, joblib=True), not _has_more(again)


def _streamed_objects(source: Source, stream: Stream) -> Iterator[tuple[Any, bool]]:
    """The leading objects that are mostly one large array, which stays in the file until its rows are due.

    A second stream scouts ahead, so that the first is still read in order and gives the file's checksum.
    """
    with ExitStack() as stack, suppress(Doubt):
        while source.is_local and stream.seekable() and source.size - stream.tell() > LARGE_BYTES:
            scout = stack.enter_context(source.open())
            scout.seek(stream.tell())
            outline = read_outline(scout)
            end = scout.tell()
            obj = _around_largest_array(outline, end - stream.tell(), stream, scout)
            stack.close()
            yield obj, end == source.size
            move_to(stream, end)


def _around_largest_array(outline: Any, nbytes: int, stream: Stream, scout: Stream) -> Any:
    """The object of an outline. Its largest array will be read from ``stream``, the others from ``scout``."""

    def read(place: Place) -> Any:
        if place is largest:
            return FileRows(stream, place.offset, place.shape, place.dtype)
        if place.scalar is not None:
            return place.scalar
        scout.seek(place.offset)
        return read_array(scout, place.shape, place.dtype, fortran=place.fortran)[()]

    places: list[Place] = []
    _fill(outline, places.append)
    largest = max(places, key=lambda place: place.nbytes, default=None)
    if largest is None or largest.fortran or largest.nbytes <= max(LARGE_BYTES, nbytes // 2):
        raise Doubt
    return _fill(outline, read)


def _fill(outline: Any, read: Callable[[Place], Any]) -> Any:
    """The outline with each `Place` replaced by what ``read`` gives for it."""
    if isinstance(outline, dict):
        return {key: _fill(value, read) for key, value in outline.items()}
    if isinstance(outline, tuple):
        return tuple(_fill(value, read) for value in outline)
    return read(outline) if isinstance(outline, Place) else outline
