"""Whole chunks of a run of datasets: fetched, checked the first time that they are used, and decoded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from h5pack.schema import Array
from h5pack.storage.codecs import BLOSC, FLETCHER32, SHUFFLE
from h5pack.storage.read import decoding
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.decoding import ChunkError
from h5pack.storage.read.index import UNWRITTEN, ChunkIndex
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.threads import spread

#: A chunk's number, address, stored size and filter mask, and whether it has been checked.
Ticket = list[int]


class Chunks:
    """Where ``mapped`` is None, chunks are read with pread. Damage raises `DamageError`."""

    def __init__(
        self, datasets: Sequence[DatasetInfo], name: str, axis: int, memory: Memory, verify: bool
    ) -> None:
        first = datasets[0]
        self.index = ChunkIndex(datasets, name, axis, memory)
        #: Whether chunks hold their values as they are, so that part of one can be read alone.
        self.plain = set(first.filters) <= {FLETCHER32}
        #: Whether `decode_many` takes one library call.
        self.joinable = first.filters in ((BLOSC,), (BLOSC, FLETCHER32))
        self._file, self._filters, self._fill = first.file, first.filters, first.fill
        self._itemsize = first.dtype.itemsize
        self._summed = FLETCHER32 in first.filters
        self._verify = verify

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_blank"}

    def look_up(self, chunks: Array, *, request: bool) -> list[Ticket]:
        """With ``request``, the chunks are all asked of the disk at once."""
        addresses, sizes, masks = self.index.look_up(chunks)
        if request:
            self._file.request(addresses, sizes)
        tickets: list[Ticket] = np.array(
            [chunks, addresses, sizes, masks, self.index.checked[chunks]]
        ).T.tolist()
        return tickets

    def is_open(self, ticket: Ticket, size: int) -> bool:
        """Whether parts of a chunk of this decoded size can be read straight from the file."""
        _, address, stored_size, _, checked = ticket
        return self.plain and address > 0 and bool(checked or (not self._summed and stored_size == size))

    def check_plain(self, chunks: Array, sizes: Array, mapped: memoryview, *, request: bool) -> bool:
        """Check plain chunks of these decoded sizes where they are. False if one was never written."""
        addresses, stored_sizes, masks = self.index.look_up(chunks)
        if (addresses == UNWRITTEN).any():
            return False
        summed = self._summed & (masks & 1 == 0)
        wrong = stored_sizes != sizes + 4 * summed
        if wrong.any():
            raise self.index.damage(chunks[wrong.argmax()], "a chunk has the wrong size")
        if self._verify and summed.any():
            if request:
                self._file.request(addresses[summed], stored_sizes[summed])
            jobs = np.array([chunks, addresses, addresses + stored_sizes]).T[summed].tolist()

            def work(start: int, stop: int) -> None:
                for chunk, address, end in jobs[start:stop]:
                    self._check(chunk, mapped[address:end])

            spread(work, len(jobs), int(sizes[0]))
        self.index.checked[chunks] = addresses
        return True

    def _check(self, chunk: int, stored: memoryview) -> None:
        try:
            checksum = decoding.check(stored)
        except ChunkError as error:
            raise self.index.damage(chunk, error) from None
        if checksum == 0 and self.plain:
            info, corner = self.index.locate(chunk)
            if info.blank is not None and (info.path, *corner) not in self._blank:
                raise self.index.damage(
                    chunk, "a chunk has been zeroed (if that was done on purpose, open with verify=False)"
                )

    @lazy
    def _blank(self) -> set[tuple[Any, ...]]:
        recorded = ((info.path, info.blank) for info in self.index.datasets if info.blank is not None)
        return {(path, *corner) for path, corners in recorded for corner in corners.tolist()}

    def _stored(self, address: int, size: int, mapped: memoryview | None) -> memoryview:
        return (
            memoryview(self._file.read(address, size)) if mapped is None else mapped[address : address + size]
        )

    def decode(self, ticket: Ticket, mapped: memoryview | None, out: memoryview) -> None:
        chunk, address, stored_size, mask, checked = ticket
        if address == UNWRITTEN:
            if self._fill is None:
                raise self.index.damage(chunk, "a chunk is missing")
            np.frombuffer(out, f"V{len(self._fill)}")[:] = np.void(self._fill)
            return
        stored = self._stored(address, stored_size, mapped)
        filters = decoding.without_skipped(self._filters, mask) if mask else self._filters
        # The index has no checksum. Of the filters in h5pack's stores, HDF5 only ever skips the codec.
        if mask and self._fill is None and {SHUFFLE, FLETCHER32} & {*self._filters} - {*filters}:
            raise self.index.damage(chunk, "the chunk index has a wrong filter mask")
        if not checked and self._verify and FLETCHER32 in filters:
            self._check(chunk, stored)
        try:
            decoding.decode(stored, filters, self._itemsize, out)
        except ChunkError as error:
            raise self.index.damage(chunk, error) from None
        if not checked:
            self.index.checked[chunk] = address

    def decode_many(self, tickets: list[Ticket], mapped: memoryview | None, out: memoryview) -> None:
        """Chunks of one decoded size, end to end."""
        if self.joinable and self._decode_joined(tickets, mapped, out):
            return
        size = len(out) // len(tickets)
        for number, ticket in enumerate(tickets):
            self.decode(ticket, mapped, out[number * size : (number + 1) * size])

    def _decode_joined(self, tickets: list[Ticket], mapped: memoryview | None, out: memoryview) -> bool:
        frames, tail = [], 4 * self._summed
        for chunk, address, size, mask, checked in tickets:
            if mask or address == UNWRITTEN:
                return False
            stored = self._stored(address, size, mapped)
            if not checked:
                if self._verify and tail:
                    self._check(chunk, stored)
                self.index.checked[chunk] = address
            frames.append(stored[: size - tail])
        return decoding.decode_blosc_frames(frames, out)
