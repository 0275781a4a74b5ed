"""Telling whether the members of an archive are the parts of samples, as WebDataset packs them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from h5pack.files.archives import ARCHIVE_SUFFIXES
from h5pack.files.names import format_suffix

# An ending is no number, so part.0.parquet has the key part.0.
_NAME = re.compile(r"(.*?[^/])\.((?:[A-Za-z][\w-]*\.)*[A-Za-z][\w-]*)")
_HIDDEN = re.compile(r"(?:^|/)(?:\.|__MACOSX/)")
# Files of these kinds hold many rows each.
_SHARDS = {
    ".csv",
    ".tsv",
    ".tab",
    ".psv",
    ".jsonl",
    ".ndjson",
    ".parquet",
    ".h5",
    ".hdf5",
    ".nc",
    *ARCHIVE_SUFFIXES,
}


class Samples(NamedTuple):
    #: The endings that each sample should have, such as ``input.npy``.
    endings: tuple[str, ...]
    #: For each key, the names of its members by their endings.
    members: dict[str, dict[str, str]]
    #: The names that belong to no sample.
    others: list[str]


def find_samples(names: Iterable[str]) -> Samples | None:
    """The samples, if most names come in sets that share a key and have the same two or more endings."""
    by_key: dict[str, dict[str, str]] = {}
    others = []
    for name in names:
        if _HIDDEN.search(name):
            continue
        if match := _NAME.fullmatch(name):
            by_key.setdefault(match[1], {})[match[2]] = name
        else:
            others.append(name)
    counts = Counter(tuple(sorted(parts)) for parts in by_key.values() if len(parts) > 1)
    endings, times = next(iter(counts.most_common(1)), ((), 0))
    suffixes = {format_suffix(f"key.{ending}") for ending in endings}
    # A file such as a.npy.md5 is about a.npy, and no second part.
    parts = [ending for ending in endings if ending.rpartition(".")[0] not in endings]
    if times < 2 or len(parts) < 2 or suffixes & _SHARDS or suffixes == {".txt"}:
        return None
    members = {key: found for key, found in by_key.items() if not found.keys().isdisjoint(endings)}
    others += [name for key, found in by_key.items() if key not in members for name in found.values()]
    return Samples(endings, members, others) if 2 * sum(counts.values()) > len(members) else None
