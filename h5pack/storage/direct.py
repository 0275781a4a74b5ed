"""Reading rows straight from a file's chunks, clear of h5py's lock and its cost per call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from h5pack.schema import Array
from h5pack.storage import decoding
from h5pack.storage.codecs import FLETCHER32
from h5pack.storage.datasets import DatasetInfo
from h5pack.storage.decoding import ChunkError, Filters
from h5pack.storage.geometry import Fragments, Geometry, without_axis
from h5pack.storage.handle import disk_reads
from h5pack.storage.index import UNWRITTEN, ChunkIndex
from h5pack.storage.memory import Memory
from h5pack.storage.runs import gather, group_equal, items_of
from h5pack.storage.threads import spread
from h5pack.units import KIB, MIB

# How many reads in a row must find everything in the page cache before advice is dropped as a waste.
_WARM_READS = 4
_LARGE_CHUNK_BYTES = 256 * KIB
_MAX_BAND_BYTES = 256 * MIB


def likeness(info: DatasetInfo, axis: int) -> tuple[Any, ...]:
    """What datasets must have in common for one `DirectReader` to read them together."""
    tile = without_axis(info.chunks or info.shape, axis)
    return info.file, info.dtype, without_axis(info.shape, axis), tile, info.filters, info.fill


class DirectReader:
    """The rows of datasets of one `likeness`, end to end. Any number of threads may read at once.

    Uncompressed rows are gathered from a memory map in one NumPy call, whichever datasets they are in.
    Everything else goes chunk by chunk. A chunk is checked the first time that it is used.
    """

    def __init__(
        self, datasets: Sequence[DatasetInfo], name: str, axis: int, memory: Memory, *, verify: bool
    ) -> None:
        first = datasets[0]
        self._file, self._filters, self._fill = first.file, first.filters, first.fill
        self._geometry = Geometry(datasets, axis)
        self._index = ChunkIndex(datasets, name, axis, memory)
        self._memory = memory
        self._verify = verify
        self._plain = set(self._filters) <= {FLETCHER32}
        self._largest = int(self._geometry.chunk_bytes.max())
        # Labels and offsets are small, yet a batch would decode a chunk of them for every row.
        self._keeps = not self._plain and memory.may_keep(self._largest * len(self._index))
        self._cold = 1
        self.rows = self._geometry.rows

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_kept", "_blank")}

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Array:
        """Runs of rows, or single rows if ``lengths`` is None. With ``stream`` the file is not mapped."""
        self._file.check()
        if lengths is not None and not lengths.all():
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        if not len(starts):
            return np.empty((0, *self._geometry.row_shape), self._geometry.dtype)
        fragments = self._geometry.fragments(starts, lengths)
        mapped = None if stream else self._file.mapped()
        before = disk_reads()
        data = None
        if mapped is not None and self._plain:
            data = self._gather_mapped(fragments, mapped)
        elif self._keeps and not stream:
            data = self._gather_kept(fragments, mapped)
        if data is None:
            data = self._copy(fragments, mapped, sequential=len(starts) == 1)
        self._cold = _WARM_READS if disk_reads() != before else max(self._cold - 1, 0)
        return self._geometry.assemble(data)

    def _gather_mapped(self, fragments: Fragments, mapped: memoryview) -> Array | None:
        """None if a chunk was never written."""
        chunks, offsets, sizes = fragments
        addresses = self._index.checked[chunks]
        unchecked = None if addresses.all() else addresses == 0
        if unchecked is not None:
            if not self._check_mapped(np.unique(chunks[unchecked]), mapped):
                return None
            addresses = self._index.checked[chunks]
        addresses += offsets
        if self._cold:
            self._file.request(addresses, np.broadcast_to(sizes, addresses.shape))
        return gather(mapped, addresses, sizes, self._geometry.step)

    def _check_mapped(self, chunks: Array, mapped: memoryview) -> bool:
        addresses, sizes, masks = self._index.look_up(chunks)
        if (addresses == UNWRITTEN).any():
            return False
        summed = bool(self._filters) & (masks & 1 == 0)
        wrong = sizes != self._decoded_sizes(chunks) + 4 * summed
        if wrong.any():
            raise self._index.damage(chunks[wrong.argmax()], "a chunk has the wrong size")
        if self._verify and summed.any():
            if self._cold:
                self._file.request(addresses[summed], sizes[summed])
            jobs = np.column_stack([chunks, addresses, addresses + sizes])[summed].tolist()

            def work(start: int, stop: int) -> None:
                for chunk, address, end in jobs[start:stop]:
                    self._check(chunk, mapped[address:end])

            spread(work, len(jobs), self._largest)
        self._index.checked[chunks] = addresses
        return True

    def _check(self, chunk: int, stored: memoryview) -> None:
        try:
            checksum = decoding.check(stored)
        except ChunkError as error:
            raise self._index.damage(chunk, error) from None
        if checksum == 0 and self._plain:
            info, corner = self._index.locate(chunk)
            if info.blank is not None and (info.path, *corner) not in self._blank:
                raise self._index.damage(
                    chunk, "a chunk has been zeroed (if that was done on purpose, open with verify=False)"
                )

    @cached_property
    def _blank(self) -> set[tuple[Any, ...]]:
        recorded = ((info.path, info.blank) for info in self._index.datasets if info.blank is not None)
        return {(path, *corner) for path, corners in recorded for corner in corners.tolist()}

    def _decoded_sizes(self, chunks: Array) -> Array:
        return self._geometry.chunk_bytes[self._index.bounds.searchsorted(chunks, side="right") - 1]

    @cached_property
    def _kept(self) -> tuple[Array, Array]:
        """Room for every chunk, decoded, and which of them are there."""
        return np.empty((len(self._index), self._largest), np.uint8), np.zeros(len(self._index), bool)

    def _gather_kept(self, fragments: Fragments, mapped: memoryview | None) -> Array:
        chunks, offsets, sizes = fragments
        room, present = self._kept
        if not present[chunks].all():
            new = np.unique(chunks[~present[chunks]])
            new_sizes = self._decoded_sizes(new)
            # Decoding in place would show another thread a chunk that is half done.
            data = self._copy(Fragments(new, np.zeros_like(new), new_sizes), mapped, sequential=False)
            for chunk, size, end in zip(
                new.tolist(), new_sizes.tolist(), new_sizes.cumsum().tolist(), strict=True
            ):
                room[chunk, :size] = data[end - size : end]
            present[new] = True
        return gather(room.reshape(-1).data, chunks * self._largest + offsets, sizes, self._geometry.step)

    def _copy(self, fragments: Fragments, mapped: memoryview | None, *, sequential: bool) -> Array:
        """Fragments end to end, each chunk being decoded once."""
        order, edges = group_equal(fragments.chunks)
        chunks = fragments.chunks[order[edges[:-1]]]
        addresses, stored_sizes, masks = self._index.look_up(chunks)
        checked = self._index.checked[chunks] != 0
        if self._cold and not self._plain and (mapped is not None or len(chunks) > 1):
            self._file.request(addresses, stored_sizes)
        table = [
            chunks,
            addresses,
            stored_sizes,
            masks,
            checked,
            self._decoded_sizes(chunks),
            edges[:-1],
            edges[1:],
        ]
        jobs = np.array(table).T.tolist()

        all_sizes = np.broadcast_to(fragments.sizes, order.shape)
        ends = all_sizes.cumsum()
        out = np.empty(ends[-1], np.uint8)
        target, offsets, places = out.data, fragments.offsets[order], (ends - all_sizes)[order]
        moves = np.array([offsets, places, all_sizes[order]]).T
        same_size = fragments.sizes if isinstance(fragments.sizes, int) else 0
        listed = moves.tolist() if len(moves) <= 16 * len(jobs) or not same_size else None
        remembers = sequential or self._largest >= _LARGE_CHUNK_BYTES
        band_bytes = min(self._largest * self._geometry.tiles, _MAX_BAND_BYTES)

        def work(start: int, stop: int) -> None:
            scratch = memoryview(b"")
            for job in jobs[start:stop]:
                chunk, address, stored_size, _, sound, size, first, last = job
                few = listed[first:last] if listed is not None else None
                if self._plain and address > 0 and (sound or not self._filters) and stored_size >= size:
                    for offset, place, length in few or moves[first:last].tolist():
                        self._file.read_into(address + offset, target[place : place + length])
                    continue
                if few is not None and len(few) == 1 and few[0][2] == size:
                    self._decode(job, mapped, target[few[0][1] : few[0][1] + size])
                    continue
                if not remembers:
                    decoded = scratch = scratch if len(scratch) == size else np.empty(size, np.uint8).data
                    self._decode(job, mapped, decoded)
                elif (recalled := self._memory.recall((id(self), chunk))) is not None:
                    decoded = recalled
                else:
                    decoded = np.empty(size, np.uint8).data
                    self._decode(job, mapped, decoded)
                    self._memory.remember((id(self), chunk), decoded, band_bytes)
                if few is None:
                    items = items_of(decoded, same_size)[offsets[first:last]]
                    items_of(target, same_size)[places[first:last]] = items
                for offset, place, length in few or ():
                    target[place : place + length] = decoded[offset : offset + length]

        spread(work, len(jobs), self._largest)
        return out

    def _decode(self, job: list[int], mapped: memoryview | None, out: memoryview) -> None:
        chunk, address, stored_size, mask, sound = job[:5]
        if address == UNWRITTEN:
            if self._fill is None:
                raise self._index.damage(chunk, "a chunk is missing")
            np.frombuffer(out, f"V{len(self._fill)}")[:] = np.void(self._fill)
            return
        if mapped is None:
            stored = memoryview(self._file.read(address, stored_size))
        else:
            stored = mapped[address : address + stored_size]
        filters: Filters = decoding.without_skipped(self._filters, mask) if mask else self._filters
        if not sound and self._verify and FLETCHER32 in filters:
            self._check(chunk, stored)
        try:
            decoding.decode(stored, filters, self._geometry.dtype.itemsize, out)
        except ChunkError as error:
            raise self._index.damage(chunk, error) from None
        if not sound:
            self._index.checked[chunk] = address
