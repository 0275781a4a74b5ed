"""HDF5's version 1 B-tree of chunks, read with NumPy: its top at once, and the rest on demand.

Nothing in this tree has a checksum, so every node is checked against what its parent says of it.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from h5pack.schema import Array
from h5pack.storage.read.datasets import DatasetInfo
from h5pack.storage.read.decoding import ChunkError
from h5pack.storage.read.headers import NOWHERE

_HEAD_BYTES = 24
_USUAL_ENTRIES = 64
# A level of inner nodes is read whole if it has no more than this, which covers about a million chunks.
_MAX_TOP_NODES = 256
_SIGNATURE = b"TREE\x01"


class Entries(NamedTuple):
    """Chunks, numbered in C order over the dataset's grid: where each is, its size and its filter mask."""

    numbers: Array
    addresses: Array
    sizes: Array
    masks: Array


class _Level(NamedTuple):
    """Nodes in order. Node ``i`` holds the chunks numbered from ``firsts[i]`` to before ``limits[i]``."""

    addresses: Array
    firsts: Array
    limits: Array

    def holding(self, numbers: Array) -> _Level:
        """The nodes that would hold these chunks."""
        wanted = np.unique(np.searchsorted(self.firsts, numbers, side="right") - 1)
        return _Level(*(column[wanted] for column in self))


class BTree:
    """The chunks of one dataset. A damaged tree raises `ChunkError`."""

    def __init__(self, info: DatasetInfo) -> None:
        assert info.placement is not None and info.chunks is not None
        self._info = info
        # A key has one more coordinate than the dataset, for the bytes of an element.
        self._sides = np.array([*info.chunks, info.dtype.itemsize], np.uint64)
        self._grid = (*info.grid, 1)
        self._entry = np.dtype(
            [("size", "<u4"), ("mask", "<u4"), ("corner", "<u8", (len(self._grid),)), ("child", "<i8")]
        )
        root = info.placement.address
        self._empty = root == NOWHERE
        level = _Level(np.array([root]), np.array([0]), np.array([prod(info.grid)]))
        self._request(level.addresses)
        head = info.file.read(root, _HEAD_BYTES)
        height = head[5] if len(head) == _HEAD_BYTES else 0
        while height and len(level.addresses) <= _MAX_TOP_NODES:
            level, height = self._descend(level, height), height - 1
        self._top, self._top_height = level, height

    def find(self, numbers: Array) -> Entries:
        """All entries of the leaves that would hold these chunks."""
        level = self._top.holding(numbers)
        for height in range(self._top_height, 0, -1):
            level = self._descend(level, height).holding(numbers)
        entries, parents = (np.empty(0, self._entry), numbers[:0]) if self._empty else self._read(level, 0)
        found, inside = self._number(entries["corner"])
        if (entries["corner"] % self._sides).any() or entries["corner"][:, -1].any():
            raise ChunkError("the chunk index has a misplaced entry")
        if not inside.all():  # HDF5 deletes the chunks that a shrinking dataset leaves behind
            raise ChunkError("the chunk index has an entry outside the dataset")
        outside = (found < level.firsts[parents]) | (found >= level.limits[parents])
        if outside.any() or (np.diff(found) <= 0).any():
            raise ChunkError("the chunk index is out of order")
        addresses = self._addresses(entries)
        return Entries(found, addresses, entries["size"], entries["mask"])

    def _descend(self, level: _Level, height: int) -> _Level:
        entries, parents = self._read(level, height)
        firsts, _ = self._number(entries["corner"])
        eldest = np.flatnonzero(np.diff(parents, prepend=-1))
        if len(eldest) != len(level.addresses) or (firsts < level.firsts[parents]).any():
            raise ChunkError("the chunk index is out of order")
        firsts[eldest] = level.firsts
        limits = np.roll(firsts, -1)
        limits[np.roll(eldest, -1) - 1] = level.limits  # each youngest child ends where its parent does
        addresses = self._addresses(entries)
        # Heights that must fall rule out cycles, and distinct children bound the work by the file's size.
        if (limits < firsts).any() or not np.diff(np.sort(addresses)).all():
            raise ChunkError("the chunk index is out of order")
        return _Level(addresses, firsts, limits)

    def _addresses(self, entries: Array) -> Array:
        children = entries["child"]
        if ((children <= 0) | (children >= self._info.file.size - self._info.base)).any():
            raise ChunkError("the chunk index points outside the file")
        return np.asarray(children + self._info.base)

    def _request(self, addresses: Array) -> int:
        """Start reading these nodes all at once. Gives the size that most nodes have."""
        usual = _HEAD_BYTES + _USUAL_ENTRIES * self._entry.itemsize
        if not self._empty and (len(addresses) > 1 or self._info.file.is_remote):
            # With its last key, which HDF5 reads too.
            self._info.file.request(addresses, np.full(len(addresses), usual + self._entry.itemsize))
        return usual

    def _read(self, level: _Level, height: int) -> tuple[Array, Array]:
        """The entries of these nodes, end to end, and the node that each is in."""
        file, width = self._info.file, self._entry.itemsize
        usual = self._request(level.addresses)
        signature, bodies, counts, room = _SIGNATURE + bytes([height]), [], [], file.size
        for address in level.addresses.tolist():
            node = file.read(address, usual)
            count = int.from_bytes(node[6:8], "little")
            size = _HEAD_BYTES + count * width
            if size > usual:
                node = file.read(address, size)
            room -= size
            if not node.startswith(signature) or len(node) < size or room < 0:
                raise ChunkError("the chunk index has a broken node")
            bodies.append(node[_HEAD_BYTES:size])
            counts.append(count)
        return np.frombuffer(b"".join(bodies), self._entry), np.repeat(np.arange(len(counts)), counts)

    def _number(self, corners: Array) -> tuple[Array, Array]:
        """How many chunks of the grid come before each key, and whether the key is in the grid."""
        numbers = np.zeros(len(corners), np.int64)
        inside = np.ones(len(corners), bool)
        for axis, length in enumerate(self._grid):
            position = np.minimum(corners[:, axis] // self._sides[axis], np.uint64(length)).astype(np.int64)
            numbers = numbers * length + position * inside
            inside &= position < length
        return numbers, inside
