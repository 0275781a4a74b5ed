"""Reading rows straight from a file's chunks, clear of h5py's lock and its cost per call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from h5pack.schema import Array
from h5pack.storage.read.chunks import Chunks, Ticket
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.geometry import Fragments, Geometry, without_axis
from h5pack.storage.read.handle import OpenFile, disk_reads
from h5pack.storage.read.index import UNWRITTEN
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.runs import Moves, gather
from h5pack.storage.read.threads import spread
from h5pack.units import KIB, MIB

# How many reads in a row must find everything in the page cache before advice is dropped as a waste.
_WARM_READS = 16
# Small chunks are decoded this much at a time, which stays in the CPU's cache until it is copied out.
_GROUP_BYTES = 512 * KIB
_SMALL_CHUNK_BYTES = 64 * KIB
_LARGE_CHUNK_BYTES = 256 * KIB
_MAX_BAND_BYTES = 256 * MIB


def likeness(info: DatasetInfo, axis: int) -> tuple[Any, ...]:
    """What datasets must have in common for one `DirectReader` to read them together."""
    tile = without_axis(info.chunks or info.shape, axis)
    return info.file, info.dtype, without_axis(info.shape, axis), tile, info.filters, info.fill


class DirectReader:
    """The rows of datasets of one `likeness`, end to end. Any number of threads may read at once.

    Uncompressed rows are gathered from a memory map in one NumPy call, whichever datasets they are in.
    Everything else goes chunk by chunk.
    """

    def __init__(
        self, datasets: Sequence[DatasetInfo], name: str, axis: int, memory: Memory, *, verify: bool
    ) -> None:
        self._file = datasets[0].file
        self._geometry = Geometry(datasets, axis)
        self._chunks = Chunks(datasets, name, axis, memory, verify)
        self._memory = memory
        sizes = self._geometry.chunk_bytes
        self._largest = int(sizes.max())
        self._grouped = not self._chunks.plain and int(sizes.min()) == self._largest <= _SMALL_CHUNK_BYTES
        # Labels and offsets are small, yet a batch would decode a chunk of them for every row.
        self._keeps = not self._chunks.plain and memory.may_keep(self._largest * len(self._chunks.index))
        self._cold = 1
        self._token = object()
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
        fragments = self._geometry.fragments(starts, lengths)
        mapped = None if stream else self._file.mapped()
        before = disk_reads()
        data = None
        if mapped is not None and self._chunks.plain:
            data = self._gather_mapped(fragments, mapped)
        elif self._keeps and not stream:
            data = self._gather_kept(fragments, mapped)
        if data is None:
            data = self._copy(fragments, mapped, sequential=len(starts) == 1)
        self._cold = _WARM_READS if disk_reads() != before else max(self._cold - 1, 0)
        return self._geometry.assemble(data)

    def extents(self, starts: Array, lengths: Array | None) -> tuple[OpenFile, Array, Array]:
        """The file, and the address and stored size of each chunk that these rows need, by first use."""
        if lengths is not None:
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        chunks = self._geometry.fragments(starts, lengths).chunks if len(starts) else np.zeros(0, np.int64)
        _, firsts = np.unique(chunks, return_index=True)
        addresses, sizes, _ = self._chunks.index.look_up(chunks[np.sort(firsts)])
        written = addresses != UNWRITTEN
        return self._file, addresses[written], sizes[written]

    def _decoded_sizes(self, chunks: Array) -> Array:
        owners = self._chunks.index.bounds.searchsorted(chunks, side="right") - 1
        return np.asarray(self._geometry.chunk_bytes[owners])

    def _gather_mapped(self, fragments: Fragments, mapped: memoryview) -> Array | None:
        """None if a chunk was never written."""
        chunks, offsets, sizes = fragments
        checked = self._chunks.index.checked
        addresses = checked.take(chunks)
        if np.count_nonzero(addresses) < len(addresses):  # several times faster than all()
            new = np.unique(chunks[addresses == 0])
            if not self._chunks.check_plain(new, self._decoded_sizes(new), mapped, request=self._cold > 0):
                return None
            addresses = checked[chunks]
        addresses += offsets
        if self._cold:
            self._file.request(addresses, np.broadcast_to(sizes, addresses.shape))
        return gather(mapped, addresses, sizes, self._geometry.step)

    @lazy
    def _kept(self) -> tuple[Array, Array]:
        """Room for every chunk, decoded, and which of them are there."""
        count = len(self._chunks.index)
        return np.empty((count, self._largest), np.uint8), np.zeros(count, bool)

    def _gather_kept(self, fragments: Fragments, mapped: memoryview | None) -> Array:
        chunks, offsets, sizes = fragments
        room, present = self._kept
        if len(new := chunks[~present[chunks]]):
            new = np.unique(new)
            new_sizes = self._decoded_sizes(new)
            # Decoding in place would show another thread a chunk that is half done.
            data = self._copy(Fragments(new, np.zeros_like(new), new_sizes), mapped, sequential=False)
            for chunk, size, end in np.array([new, new_sizes, new_sizes.cumsum()]).T.tolist():
                room[chunk, :size] = data[end - size : end]
            present[new] = True
        return gather(room.reshape(-1).data, chunks * self._largest + offsets, sizes, self._geometry.step)

    def _copy(self, fragments: Fragments, mapped: memoryview | None, *, sequential: bool) -> Array:
        """Fragments end to end, from their chunks decoded."""
        request = self._cold > 0 and not self._chunks.plain
        if self._grouped and isinstance(fragments.sizes, int) and fragments.sizes == self._largest:
            return self._copy_whole(self._chunks.look_up(fragments.chunks, request=request), mapped)
        moves = Moves(*fragments)
        if self._cold and self._chunks.plain and not sequential:
            addresses = self._chunks.index.look_up(fragments.chunks)[0] + fragments.offsets
            self._file.request(addresses, np.broadcast_to(fragments.sizes, addresses.shape))
        tickets = self._chunks.look_up(moves.sources, request=request)
        if self._grouped and (not sequential or len(tickets) > 2 * self._geometry.tiles):
            self._copy_groups(tickets, mapped, moves)
        else:
            self._copy_each(tickets, mapped, moves, sequential or self._largest >= _LARGE_CHUNK_BYTES)
        return moves.out

    def _copy_whole(self, tickets: list[Ticket], mapped: memoryview | None) -> Array:
        size, step = self._largest, _GROUP_BYTES // self._largest
        out = np.empty(len(tickets) * size, np.uint8)

        def work(start: int, stop: int) -> None:
            for first in range(start, stop, step):
                last = min(first + step, stop)
                self._chunks.decode_many(tickets[first:last], mapped, out.data[first * size : last * size])

        spread(work, len(tickets), size, joined=self._chunks.joinable)
        return out

    def _copy_groups(self, tickets: list[Ticket], mapped: memoryview | None, moves: Moves) -> None:
        size, step = self._largest, _GROUP_BYTES // self._largest

        def work(start: int, stop: int) -> None:
            scratch = np.empty(min(step, stop - start) * size, np.uint8).data
            for first in range(start, stop, step):
                last = min(first + step, stop)
                self._chunks.decode_many(tickets[first:last], mapped, scratch[: (last - first) * size])
                moves.copy(first, last, scratch, size)

        spread(work, len(tickets), size, joined=self._chunks.joinable)

    def _copy_each(
        self, tickets: list[Ticket], mapped: memoryview | None, moves: Moves, remember: bool
    ) -> None:
        sizes = self._decoded_sizes(moves.sources).tolist()
        band_bytes = min(self._largest * self._geometry.tiles, _MAX_BAND_BYTES)

        def work(start: int, stop: int) -> None:
            for number in range(start, stop):
                ticket, size = tickets[number], sizes[number]
                if self._chunks.is_open(ticket, size):
                    for offset, target in moves.targets(number):
                        self._file.read_into(ticket[1] + offset, target)
                elif (whole := moves.only_target(number, size)) is not None:
                    self._chunks.decode(ticket, mapped, whole)
                else:
                    key = self._token, ticket[0]
                    if (decoded := self._memory.recent.get(key)) is None:
                        decoded = np.empty(size, np.uint8).data
                        self._chunks.decode(ticket, mapped, decoded)
                        if remember and not self._chunks.plain:
                            self._memory.recent.put(key, decoded, band_bytes)
                    moves.copy(number, number + 1, decoded, size)

        spread(work, len(tickets), self._largest)
