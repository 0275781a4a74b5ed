"""Reading rows straight from a file's chunks, clear of h5py's lock and its cost per call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from h5pack.native.chunks import PlainChunks, gather, gather_into, take_chunk_rows
from h5pack.schema import Array
from h5pack.storage.read.boxes import Box
from h5pack.storage.read.chunks import Chunks, count_threads
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.geometry import Fragments, Geometry, without_axis
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.pages import PageTable
from h5pack.storage.read.planned import new_array, reading_ahead
from h5pack.system import disk_reads
from h5pack.units import MIB

# After this many reads in a row that never waited for the disk, the file is taken to be in the page cache.
_WARM_READS = 16
# Towards that number, a read counts once more for each this many runs that it has.
_RUNS_A_READ = 256
# Recent chunks may grow to this, so that all the chunks across one row fit.
_MAX_BAND_BYTES = 256 * MIB


def likeness(info: DatasetInfo, axis: int) -> tuple[Any, ...]:
    """What datasets must have in common for one `DirectReader` to read them together."""
    tile = without_axis(info.chunks or info.shape, axis)
    return info.file, info.dtype, without_axis(info.shape, axis), tile, info.filters, info.fill


class DirectReader:
    """The rows of datasets of one `likeness`, end to end. Any number of threads may read at once.

    Rows are gathered where they lie if their chunks are ready: uncompressed, checked and mapped, or else
    kept decoded. Other rows take the way through `Chunks`, which makes their chunks ready for next time.
    Datasets that cannot stay in memory are read from the disk each time.
    """

    def __init__(
        self, datasets: Sequence[DatasetInfo], name: str, axis: int, memory: Memory, *, verify: bool
    ) -> None:
        self._file = datasets[0].file
        self._geometry = Geometry(datasets, axis)
        self._chunks = Chunks(datasets, self._geometry.chunk_bytes, name, axis, memory, verify)
        self._memory = memory
        self._first = datasets[0]
        self._axis = axis
        self._pages = None
        if verify and (records := [info.page_sums for info in datasets if info.page_sums]):
            self._pages = PageTable(datasets, DirectReader(records, name, 0, memory, verify=False).read)
        # The decoded size of the largest chunk.
        self._chunk_bytes = int(self._geometry.chunk_bytes.max())
        # Labels and offsets are small, yet a batch would decode a chunk of them for every row.
        all_bytes = self._chunk_bytes * len(self._chunks.index)
        self._keeps_decoded = not self._chunks.plain and memory.may_keep(all_bytes)
        # While this is above 0, the disk is asked at once for all that a read needs.
        self._cold_reads = 1
        self._cache_key = object()
        self.rows = self._geometry.rows

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kept"}

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Array:
        """Runs of rows, or single rows if ``lengths`` is None. With ``stream`` the file is not mapped."""
        self._file.check()
        if lengths is not None and not lengths.all():
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        if not len(starts):
            return np.empty((0, *self._geometry.row_shape), self._geometry.dtype)
        if (ahead := reading_ahead()) and self._first in ahead.uncached:
            return self._geometry.assemble(self._read_pieces(self._geometry.fragments(starts, lengths)))
        before = disk_reads()
        rows = self._read(starts, lengths, stream)
        self._note_warmth(before, len(starts))
        return rows

    def read_into(self, out: Array, targets: Array, starts: Array, lengths: Array | None) -> bool:
        """`read`, straight into these rows of ``out``. False unless all is ready in the map."""
        self._file.check()
        geometry, before = self._geometry, disk_reads()
        if self._cold_reads or self._file.is_remote or reading_ahead() or not geometry.simple:
            return False
        if not (ready := self._chunks.in_map(self._file.mapped())):
            return False
        if lengths is None and len(starts) == len(targets):
            done = take_chunk_rows(ready, geometry.chunk_rows, starts, out, count_threads(), targets)
        else:
            chunks, offsets, sizes = geometry.fragments(starts, lengths)
            if done := bool((places := ready.places[chunks]).all()):
                gather_into(ready.source, places + offsets, np.full_like(places, sizes), out, targets)
        if disk_reads() != before:
            self._cold_reads = _WARM_READS
        return done

    def read_box(self, box: Box, depth: int) -> Array:
        """The same box of ``depth`` rows from each of its rows on, as ``(boxes, depth, ...)``."""
        self._file.check()
        geometry, box = self._geometry, box.on_axes(self._geometry.row_shape)
        pieces, (chunks, offsets, sizes) = geometry.pieces(box, depth)
        assert not isinstance(sizes, int)
        _kept = self._expect(Fragments(chunks, offsets, sizes))

        def read(some: Array) -> Array:
            return self._read_pieces(Fragments(chunks[some], offsets[some], sizes[some]))

        axis, before = self._axis, disk_reads()
        out = new_array((len(box.rows), *box.sizes[:axis], depth, *box.sizes[axis:]), geometry.dtype)
        pieces.fill(out, read, np.arange(len(chunks)) if self._chunks.plain else chunks)
        self._note_warmth(before, len(chunks))
        return np.ascontiguousarray(np.moveaxis(out, 1 + axis, 1))

    def _note_warmth(self, before: int, runs: int) -> None:
        """Note whether reading so many runs waited for the disk, given `disk_reads` from before."""
        warm_reads = 1 + runs // _RUNS_A_READ
        self._cold_reads = _WARM_READS if disk_reads() != before else max(self._cold_reads - warm_reads, 0)

    def _expect(self, fragments: Fragments) -> object:
        """Fetch at once what will be read in several steps. It stays at hand while the result is kept."""
        return None

    def _read_pieces(self, fragments: Fragments) -> Array:
        if (ahead := reading_ahead()) and self._first in ahead.uncached:
            out = ahead.take_buffer(fragments.nbytes)
            self._chunks.read_uncached(fragments, self._pages, out)
            return out
        return self._read_chunks(fragments, self._file.mapped())

    def _read(self, starts: Array, lengths: Array | None, stream: bool) -> Array:
        geometry, mapped = self._geometry, None if stream else self._file.mapped()
        keeps = self._keeps_decoded and not stream
        # A cold map would be read page by page, so cold rows take the way that asks for all of them first.
        ready = self._kept if keeps else self._chunks.in_map(None if self._cold_reads else mapped)
        if ready and lengths is None and geometry.simple:
            rows = np.empty((len(starts), *geometry.row_shape), geometry.dtype)
            if take_chunk_rows(ready, geometry.chunk_rows, starts, rows, count_threads()):
                return rows
            del rows  # with two results alive, malloc would give their pages back to the system each time
        fragments = geometry.fragments(starts, lengths)
        if keeps:
            self._keep(fragments.chunks, mapped)
        if ready and np.count_nonzero(places := ready.places[fragments.chunks]) == len(places):
            data = gather(ready.source, places + fragments.offsets, fragments.sizes, count_threads())
        elif not self._chunks.plain and self._is_short(starts, lengths):
            data = self._read_recent(fragments, mapped)
        else:
            data = self._read_chunks(fragments, mapped)
        return geometry.assemble(data)

    def _read_chunks(self, fragments: Fragments, mapped: memoryview | None) -> Array:
        copies = self._chunks.plan(fragments)
        if self._cold_reads:
            self._file.request(*self._chunks.extents(copies))
        return self._chunks.read(copies, mapped)

    def _read_whole(self, chunks: Array, mapped: memoryview | None) -> dict[int, Array]:
        """Each of these chunks, decoded."""
        if not len(chunks):
            return {}
        sizes = self._chunks.decoded_sizes(chunks)
        data = self._read_chunks(Fragments(chunks, np.zeros_like(chunks), sizes), mapped)
        return dict(zip(chunks.tolist(), np.split(data, sizes[:-1].cumsum()), strict=True))

    @lazy
    def _kept(self) -> PlainChunks:
        """Room for every chunk, decoded, after a gap so that none has the place 0."""
        places = np.zeros(len(self._chunks.index), np.int64)
        return PlainChunks(np.empty((len(places) + 1) * self._chunk_bytes, np.uint8).data, places, places[:0])

    def _keep(self, chunks: Array, mapped: memoryview | None) -> None:
        """Decode those of these chunks that are not in `_kept` yet."""
        room, places, _ = self._kept
        if len(new := chunks[places[chunks] == 0]):
            for chunk, data in self._read_whole(np.unique(new), mapped).items():
                place = (chunk + 1) * self._chunk_bytes
                room[place : place + len(data)] = data.data
                places[chunk] = place

    def _is_short(self, starts: Array, lengths: Array | None) -> bool:
        """Whether the rows lie within the length of two chunks, as when a loop walks through them."""
        most = 2 * (self._geometry.chunk_rows - 1)
        if abs(starts.item(-1) - starts.item(0)) >= most:  # which settles nearly every random batch
            return False
        stop = starts.max() + 1 if lengths is None else (starts + lengths).max()
        return bool(stop - starts.min() <= most)

    def _read_recent(self, fragments: Fragments, mapped: memoryview | None) -> Array:
        """Read through the store's recent chunks, since the next read is likely to want the rest of them."""
        recent = self._memory.recent
        wanted = set(fragments.chunks.tolist())
        decoded = {chunk: found for chunk in wanted if (found := recent.get((self._cache_key, chunk)))}
        missing = np.array(sorted(wanted - decoded.keys()), np.int64)
        band_bytes = min(self._chunk_bytes * self._geometry.tiles, _MAX_BAND_BYTES)
        for chunk, data in self._read_whole(missing, mapped).items():
            decoded[chunk] = data.data
            recent.put((self._cache_key, chunk), data.data, band_bytes)
        chunks, offsets, sizes = fragments
        lengths = [sizes] * len(chunks) if isinstance(sizes, int) else sizes.tolist()
        runs = zip(chunks.tolist(), offsets.tolist(), lengths, strict=True)
        joined = bytearray().join([decoded[chunk][offset : offset + size] for chunk, offset, size in runs])
        return np.frombuffer(joined, np.uint8)
