"""Reading the rows of a file that is behind a URL: their chunks are fetched, and then read as any others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from h5pack.schema import Array
from h5pack.storage.read.boxes import Box
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.direct import DirectReader
from h5pack.storage.read.geometry import Fragments
from h5pack.storage.read.handle import RemoteFile
from h5pack.storage.read.index import DamageError
from h5pack.storage.read.lazy import lazy
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.planned import reading_ahead
from h5pack.units import MIB

if TYPE_CHECKING:
    from h5pack.files.remote.ranges import Fetch, Lane, ReadAhead

_AHEAD_BYTES = 32 * MIB
# How much is looked up at a time, to learn whether all of a reader's rows are in the cache.
_SURVEY_BYTES = 4 * MIB, 1024 * MIB


class RemoteReader(DirectReader):
    """Fetches the chunks of each read first. Once all are in the cache, it is as quick as a local reader."""

    def __init__(
        self, datasets: Sequence[DatasetInfo], name: str, axis: int, memory: Memory, *, verify: bool
    ) -> None:
        super().__init__(datasets, name, axis, memory, verify=verify)
        assert isinstance(datasets[0].file, RemoteFile)
        self.file = datasets[0].file
        self.nbytes = sum(info.nbytes for info in datasets)
        # The rows before this one are known to be in the cache.
        self._cached_rows = 0

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name != "_ahead"}
        return state | {"_cached_rows": 0}

    @property
    def is_cached(self) -> bool:
        return self._cached_rows == self.rows and self.file.ranges.entry is not None

    def rows_in(self, nbytes: int) -> int:
        return max(nbytes * self.rows // self.nbytes, 1)

    def locate(self, starts: Array, lengths: Array | None) -> tuple[Array, Array]:
        """Where the bytes of these rows start and stop in the file."""
        if lengths is not None:
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        if not len(starts):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        return self._locate(self._geometry.fragments(starts, lengths))

    def _locate(self, fragments: Fragments) -> tuple[Array, Array]:
        addresses, sizes = self._chunks.extents(self._chunks.plan(fragments))
        return addresses, addresses + sizes

    def locate_run(self, start: int, stop: int) -> tuple[Array, Array]:
        start = min(start, self.rows)
        return self.locate(np.array([start]), np.array([min(stop, self.rows) - start]))

    def request(self, starts: Array, lengths: Array | None, lane: Lane) -> list[Fetch]:
        if self.is_cached:
            return []
        self.file.ranges.await_sweep()
        return self.file.ranges.request(*self.locate(starts, lengths), lane)

    def read(self, starts: Array, lengths: Array | None, stream: bool) -> Array:
        # Many runs come from the cache's map. A call for each would queue for the GIL behind the fetching.
        stream = stream and (len(starts) == 1 or self.file.ranges.entry is None)
        return self._read_or_refetch(partial(self._fetch_and_read, starts, lengths, stream), starts, lengths)

    def read_box(self, box: Box, depth: int) -> Array:
        read = partial(super().read_box, box, depth)
        return self._read_or_refetch(read, box.rows, np.full(len(box.rows), depth))

    def _read_or_refetch(self, read: Callable[[], Array], starts: Array, lengths: Array | None) -> Array:
        """``read()`` of these rows. If the cache has them damaged, they are fetched and read once more."""
        try:
            with self.file.doubting_cache():
                return read()
        except DamageError:
            if (entry := self.file.ranges.entry) is None:
                raise
        self._cached_rows = 0
        with self.file.doubting_cache():
            entry.discard(*self.locate(starts, lengths))
            return read()

    def _expect(self, fragments: Fragments) -> list[Fetch]:
        if self.is_cached:
            return []
        self.file.ranges.await_sweep()
        fetches = self.file.ranges.request(*self._locate(fragments), "now")
        self.file.ranges.wait(fetches)
        return fetches

    def _fetch_and_read(self, starts: Array, lengths: Array | None, stream: bool) -> Array:
        if self.is_cached:
            return super().read(starts, lengths, stream)
        fetches = self.request(starts, lengths, "now")
        if lengths is not None and len(starts) == 1 and not reading_ahead():
            self._ahead.note(int(starts[0]), int(starts[0] + lengths[0]), self.request_run)
        self.file.ranges.wait(fetches)
        if not fetches:
            self._survey()
        return super().read(starts, lengths, stream)

    @lazy
    def _ahead(self) -> ReadAhead:
        from h5pack.files.remote.ranges import ReadAhead

        return ReadAhead(self.rows_in(_AHEAD_BYTES), 0)

    def request_run(self, start: int, stop: int) -> list[Fetch]:
        """Start fetching rows that will be read later."""
        try:
            return self.file.ranges.request(*self.locate_run(start, stop), "ahead")
        except DamageError:  # it is raised again if those rows are ever read
            return []

    def _survey(self) -> None:
        """See whether the rows that follow those known to be in the cache are there too."""
        if (entry := self.file.ranges.entry) is None:
            return
        start = self._cached_rows
        least, most = map(self.rows_in, _SURVEY_BYTES)
        for stop in (start + least, start + min(4 * start + least, most)):
            try:
                if len(entry.untrusted(*self.locate_run(start, stop))):
                    return
            except DamageError:
                return
            self._cached_rows = min(stop, self.rows)
