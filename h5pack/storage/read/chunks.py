"""Fragments of the chunks of a run of datasets: fetched, checked on their first use, and decoded.

A kernel takes the chunks that are sound and usual. The code here takes the rest, and names any damage.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from multiprocessing import current_process
from typing import Any

import numpy as np

from h5pack.native.chunks import PlainChunks
from h5pack.native.compression import COPY, Pipeline, copy_fragments
from h5pack.native.disk import CHUNK_PASSED, UNDONE, PageSums, read_fragments
from h5pack.scheduler import usable_cores
from h5pack.schema import Array
from h5pack.storage.codecs import BLOSC, DEFLATE, FLETCHER32, SHUFFLE
from h5pack.storage.read import decoding
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.decoding import ChunkError
from h5pack.storage.read.geometry import Fragments
from h5pack.storage.read.index import UNWRITTEN, ChunkIndex
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.pages import PageTable
from h5pack.storage.read.runs import group_equal
from h5pack.units import MIB

_MAX_THREADS = 8
# Without a map, stored chunks are read this much at a time, which stays in the CPU's cache.
_BUFFER_BYTES = 2 * MIB
# Planning a fragment takes a few hundred bytes, so no more than this many go to the disk together.
_MAX_FRAGMENTS = 1 << 15


def count_threads() -> int:
    """How many threads may share one read."""
    return _count_threads(os.getpid())


@cache
def _count_threads(process: int) -> int:
    """Cached by process, so that a forked child counts again."""
    # Loader workers are daemons, and fill the cores between them.
    return 1 if current_process().daemon else min(usable_cores(), _MAX_THREADS)


class Chunks:
    """Reads fragments of chunks in two steps, `plan` and `read`. Damage raises `DamageError`.

    ``sizes`` is the decoded size of a chunk of each dataset.
    """

    def __init__(
        self,
        datasets: Sequence[DatasetInfo],
        sizes: Array,
        name: str,
        axis: int,
        memory: Memory,
        verify: bool,
    ) -> None:
        first = datasets[0]
        self.index = ChunkIndex(datasets, name, axis, memory)
        #: Whether chunks hold their values as they are, so that part of one can be read alone.
        self.plain = set(first.filters) <= {FLETCHER32}
        self._file, self._filters, self._fill = first.file, first.filters, first.fill
        used = [number in first.filters for number in (SHUFFLE, DEFLATE, BLOSC, FLETCHER32)]
        self._pipeline = Pipeline._make([*used, first.dtype.itemsize])
        self._sizes = sizes
        self._checks = verify and FLETCHER32 in first.filters

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_blank"}

    def decoded_sizes(self, chunks: Array) -> Array:
        return np.asarray(self._sizes[self.index.bounds.searchsorted(chunks, side="right") - 1])

    def in_map(self, mapped: memoryview | None) -> PlainChunks | None:
        """The chunks as they lie in the file's map, if rows can be taken from there."""
        if mapped is None or not self.plain:
            return None
        addresses = self.index.addresses
        return PlainChunks(mapped, self.index.checked, addresses if self._checks else addresses[:0])

    def plan(self, fragments: Fragments) -> Array:
        """A `COPY` for each fragment, which puts them end to end."""
        chunks = fragments.chunks
        addresses, stored_sizes, masks = self.index.look_up(chunks)
        copies = np.empty(len(chunks), COPY)
        copies["chunk"], copies["offset"], copies["size"] = fragments
        copies["address"], copies["stored_size"], copies["mask"] = addresses, stored_sizes, masks
        copies["start"] = addresses
        copies["chunk_size"] = self._sizes if len(self._sizes) == 1 else self.decoded_sizes(chunks)
        copies["target"] = copies["size"].cumsum() - fragments.sizes
        if self.plain and not self._checks:  # there is only the size to check
            sound = (stored_sizes == copies["chunk_size"] + 4 * self._pipeline.fletcher32) & (masks == 0)
            self.index.checked[chunks[sound]] = addresses[sound]
        copies["checked"] = self.index.checked[chunks] if self._checks or self.plain else 1
        return copies

    def extents(self, copies: Array) -> tuple[Array, Array]:
        """The addresses and sizes of the stored bytes that `read` needs."""
        in_place = self._in_place(copies)
        parts, whole = copies[in_place], copies[~in_place & (copies["address"] != UNWRITTEN)]
        whole = whole[np.unique(whole["chunk"], return_index=True)[1]]
        return (
            np.concatenate([parts["address"] + parts["offset"], whole["address"]]),
            np.concatenate([parts["size"], whole["stored_size"]]),
        )

    def _in_place(self, copies: Array) -> Array:
        """Which fragments can be read from the file without the rest of their chunk."""
        return np.asarray((copies["checked"] != 0) & self.plain)

    def read(self, copies: Array, mapped: memoryview | None) -> Array:
        """The fragments of a `plan`, from the map of the file or else by reading it."""
        out = np.empty(copies["target"][-1] + copies["size"][-1], np.uint8)
        if mapped is not None:
            self._copy(copies, mapped, out)
        else:
            self._read_file(copies, out)
        return out

    def read_uncached(self, fragments: Fragments, pages: PageTable | None, out: Array) -> None:
        """Put fragments end to end, read round the page cache with many reads in flight."""
        chunks, offsets, sizes = fragments
        for start in range(0, len(chunks), _MAX_FRAGMENTS):
            some = slice(start, start + _MAX_FRAGMENTS)
            part = Fragments(chunks[some], offsets[some], sizes if isinstance(sizes, int) else sizes[some])
            if len(left := self._read_disk(self.plan(part), pages, out)):
                self._file.request(*self.extents(left))
                self._read_file(left, out)
            out = out[part.nbytes :]

    def _read_disk(self, copies: Array, pages: PageTable | None, out: Array) -> Array:
        """Have the kernel make what copies it can, and give the others."""
        file, sums = self._file.direct(), pages.look_up(copies) if pages else PageSums()
        outcomes = read_fragments(file.disk, copies, sums, self._pipeline, out, verify=self._checks)
        if outcomes is None:
            return copies
        passed = outcomes == CHUNK_PASSED
        self.index.checked[copies["chunk"][passed]] = copies["address"][passed]
        left = copies[outcomes == UNDONE]
        if self._checks:  # they may have been damaged since they were first checked
            left["checked"] = 0
        return np.asarray(left)

    def _read_file(self, copies: Array, out: Array) -> None:
        in_place = self._in_place(copies)
        for _, address, *_, offset, size, target in copies[in_place].tolist():
            self._file.read_into(address + offset, out.data[target : target + size])
        if not in_place.all():
            self._read_through_buffer(copies[~in_place], out)

    def _read_through_buffer(self, copies: Array, out: Array) -> None:
        """Read whole stored chunks, a buffer at a time, and copy their fragments from there."""
        order, edges = group_equal(copies["chunk"])
        copies = copies[order]
        addresses, sizes = copies["address"][edges[:-1]], copies["stored_size"][edges[:-1]]
        for first, last in pairwise(group_equal(sizes.cumsum() // _BUFFER_BYTES)[1]):
            buffer, places = self._file.read_ranges(addresses[first:last], sizes[first:last])
            part = copies[edges[first] : edges[last]]
            part["start"] = places[:-1].repeat(np.diff(edges[first : last + 1]))
            self._copy(part, buffer.data, out)

    def _copy(self, copies: Array, source: memoryview, out: Array) -> None:
        """Make copies whose chunks start in ``source``."""
        done = copy_fragments(source, copies, self._pipeline, out, count_threads())
        if np.count_nonzero(done) < len(done):
            room, chunk = out.data, None
            for copy in sorted(copies[~done].tolist()):
                if copy[0] != chunk:
                    chunk, decoded = copy[0], self._decode(source, copy)
                offset, size, target = copy[-3:]
                room[target : target + size] = decoded[offset : offset + size]
        self.index.checked[copies["chunk"]] = np.maximum(copies["address"], 0)

    def _decode(self, source: memoryview, copy: tuple[int, ...]) -> memoryview:
        """The whole chunk that a copy is from."""
        chunk, address, start, stored_size, mask, size, checked, *_ = copy
        if address == UNWRITTEN:
            if self._fill is None:
                raise self.index.damage(chunk, "a chunk is missing")
            return memoryview(self._fill * (size // len(self._fill)))
        stored, filters = source[start : start + stored_size], decoding.without_skipped(self._filters, mask)
        try:
            # The index has no checksum. Of the filters in h5pack's stores, HDF5 only ever skips the codec.
            if self._fill is None and {SHUFFLE, FLETCHER32} & {*self._filters} - {*filters}:
                raise ChunkError("the chunk index has a wrong filter mask")
            if self._checks and FLETCHER32 in filters and not checked:
                self._check(chunk, stored)
            return decoding.decoded(stored, filters, self._pipeline.itemsize, size)
        except ChunkError as error:
            raise self.index.damage(chunk, error) from None

    def _check(self, chunk: int, stored: memoryview) -> None:
        """A chunk of zeros passes its checksum, so the store must list it as written that way."""
        if decoding.check(stored) == 0 and self.plain:
            info, corner = self.index.locate(chunk)
            if info.blank is not None and (info.path, *corner) not in self._blank:
                raise ChunkError(
                    "a chunk has been zeroed (if that was done on purpose, open with verify=False)"
                )

    @lazy
    def _blank(self) -> set[tuple[Any, ...]]:
        """The dataset and first element of each chunk that was written as zeros."""
        recorded = ((info.path, info.blank) for info in self.index.datasets if info.blank is not None)
        return {(path, *corner) for path, corners in recorded for corner in corners.tolist()}
