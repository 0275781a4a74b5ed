"""Natural order (``2.csv`` before ``10.csv``) for millions of names, in little memory."""

from __future__ import annotations

import heapq
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# Sort keys take several times the memory of the names, so only one run of names has keys at a time.
_RUN = 1 << 17
_PAGE = 1 << 10
#: What follows this in a name is carried along and not sorted by. No file system or server can produce it.
TAG = "\ud800"

_TAGGED = re.compile(TAG.encode("utf-8", "surrogatepass") + rb"[^\0]*")
_LEADING_ZEROS = re.compile(rb"0(?<![0-9]0)0*(?=[0-9])")


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])


def join_names(names: Iterable[str]) -> bytes:
    """Many names as one object. No path holds a NUL."""
    return "\0".join(names).encode("utf-8", "surrogatepass")


def split_names(joined: bytes) -> list[str]:
    return joined.decode("utf-8", "surrogatepass").split("\0")


def natural_order(names: Iterable[str]) -> Iterator[str]:
    """Runs of digits compare as numbers and ASCII case only breaks ties. Paths sort folder by folder."""
    runs: list[list[bytes]] = []
    for run in batched(names, _RUN):
        if len(run) > 1:
            run.sort()  # settles ties, as the next sort is stable
            keys = _sort_keys(join_names(run))
            run = [run[i] for i in sorted(range(len(run)), key=keys.__getitem__)]
        if not runs and len(run) < _RUN:
            return iter(run)
        runs.append([join_names(page) for page in batched(run, _PAGE)])
    return (name for _, name in heapq.merge(*map(_drain, runs)))


def _drain(pages: list[bytes]) -> Iterator[tuple[bytes, str]]:
    while pages:
        page = pages.pop(0)
        yield from zip(_sort_keys(page), split_names(page), strict=True)


def _sort_keys(joined: bytes) -> list[bytes]:
    """Each number becomes ``0``, its length and its digits, so that bytes compare as numbers do."""
    folded = _TAGGED.sub(b"", joined).lower().replace(b"/", b"\1")
    text = np.frombuffer(_LEADING_ZEROS.sub(b"", folded), np.uint8)
    edges = np.flatnonzero(np.diff(text - np.uint8(ord("0")) < 10, prepend=False, append=False))
    starts = edges[::2]
    marks = np.full((len(starts), 2), ord("0"), np.uint8)
    marks[:, 1] = np.minimum(edges[1::2] - starts, 255)
    places = (starts + 2 * np.arange(len(starts)))[:, None] + (0, 1)
    keys = np.empty(len(text) + marks.size, np.uint8)
    is_text = np.ones(len(keys), bool)
    is_text[places] = False
    keys[places] = marks
    keys[is_text] = text
    return keys.tobytes().split(b"\0")
