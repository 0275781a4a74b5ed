"""What a dataset's layout costs a reader of random rows. These functions touch no file."""

from __future__ import annotations

import glob
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from math import prod
from os.path import commonprefix
from string import digits

from h5pack.storage.chunking import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES
from h5pack.storage.read.geometry import without_axis
from h5pack.storage.read.survey import Dataset
from h5pack.units import KIB, count, format_size

# Decoding this much takes about a millisecond, which is ten times what h5py spends on a read anyway.
_HEAVY_READ_BYTES = 256 * KIB
_MANY_CHUNKS = 1000
_MANY_NAMES = 8


@dataclass(frozen=True)
class Footprint:
    """What one row touches. Without chunks, that is the row alone."""

    row_bytes: int
    chunks: int
    nbytes: int
    #: The rows that share those chunks.
    rows: int

    @classmethod
    def of(cls, dataset: Dataset, axis: int) -> Footprint:
        row_bytes = dataset.dtype.itemsize * prod(without_axis(dataset.shape, axis))
        if dataset.chunks is None:
            return cls(row_bytes, 0, row_bytes, 1)
        across = zip(without_axis(dataset.shape, axis), without_axis(dataset.chunks, axis), strict=True)
        chunks = prod(-(-length // side) for length, side in across)
        return cls(row_bytes, chunks, chunks * dataset.chunk_bytes, dataset.chunks[axis])


@dataclass(frozen=True)
class Finding:
    code: str
    message: str


def find_faults(dataset: Dataset, axis: int, *, planned: bool) -> list[Finding]:
    """What makes random rows slow. ``planned`` chunks are as h5pack wrote them, and are not judged."""
    findings = [
        Finding("missing-plugin", f"no plugin here has its filter {each.name} (number {each.number})")
        for each in dataset.filters
        if not each.available
    ]
    if dataset.chunks is None or planned or dataset.nbytes <= MIN_CHUNK_BYTES:
        return findings
    row = Footprint.of(dataset, axis)
    waste = f"{row.nbytes / row.row_bytes:,.0f} times"
    if row.chunks > 1 and min(row.rows, dataset.shape[axis]) > 1 and _scatters(row):
        message = f"the chunks cut across rows: each row is in {row.chunks:,} chunks of {waste} its size"
        findings.append(Finding("scattered-rows", message))
    elif dataset.filters and row.nbytes > max(_HEAVY_READ_BYTES, 2 * row.row_bytes):
        findings.append(Finding("large-chunks", f"reading a row means decoding {waste} its size"))
    elif dataset.chunk_bytes < MIN_CHUNK_BYTES and dataset.nbytes > _MANY_CHUNKS * dataset.chunk_bytes:
        chunks = count(-(-dataset.nbytes // dataset.chunk_bytes), "chunk")
        message = f"{chunks} of only {format_size(dataset.chunk_bytes)} each make a large, slow index"
        findings.append(Finding("small-chunks", message))
    return findings


def _scatters(row: Footprint) -> bool:
    """Whether whole rows would do better. A row too large for one chunk is in several anyway."""
    return row.nbytes >= 2 * row.row_bytes or row.row_bytes <= MAX_CHUNK_BYTES


def fold(datasets: Iterable[Dataset]) -> list[list[Dataset]]:
    """Datasets that differ only in their group, in numbers in their name, and in size."""
    families = []
    for alike in _grouped(
        datasets, lambda d: (d.path.count("/"), len(d.shape), d.dtype, d.layout, d.filters)
    ):
        named = _grouped(alike, lambda dataset: re.sub(r"\d+", "0", dataset.path.rpartition("/")[2]))
        families += [alike] if len(named) > _MANY_NAMES else named
    return families


def _grouped(datasets: Iterable[Dataset], key: Callable[[Dataset], Hashable]) -> list[list[Dataset]]:
    groups = defaultdict(list)
    for dataset in datasets:
        groups[key(dataset)].append(dataset)
    return list(groups.values())


def pattern_of(paths: Iterable[str]) -> str:
    """A glob for paths of one depth, without the leading slash."""
    parts = []
    for names in zip(*(path.strip("/").split("/") for path in paths), strict=True):
        start = commonprefix(names)  # noqa: RUF071  (of names, not paths)
        parts.append(glob.escape(start) if len(set(names)) == 1 else glob.escape(start.rstrip(digits)) + "*")
    return "/".join(parts)


def picture(row: Footprint) -> list[str]:
    """One row across the grid of chunks."""
    cells = min(row.chunks, 12)

    def line(fill: str, wall: str, gap: str, label: str = "") -> str:
        parts = [fill * (3 if cells > 3 else 9)] * cells
        if row.chunks > cells:
            parts[-2] = gap
        return f"{wall}{wall.join(parts)}{wall}  {label}".rstrip()

    edge = line("-", "+", " ~ ", f"{count(row.chunks, 'chunk')} across")
    others = [line(".", "|", " ~ ", f"{count(row.rows - 1, 'other row')} in them")] if row.rows > 1 else []
    return [edge, line("#", "|", " ~ ", "the row"), *others, line("-", "+", " ~ ")]
