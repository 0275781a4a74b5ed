"""Reading the datasets of a file that is behind a URL."""

from __future__ import annotations

from collections.abc import Sequence

from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.direct import DirectReader
from h5pack.storage.read.memory import Memory


def open_reader(
    datasets: Sequence[DatasetInfo], name: str, axis: int, memory: Memory, *, verify: bool
) -> DirectReader:
    """The reader for datasets of a local or a remote file."""
    return DirectReader(datasets, name, axis, memory, verify=verify)
