"""Where a dataset's bytes are, from the layout message in its object header. h5py does not tell."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

from h5pack.storage.read.handle import OpenFile

NOWHERE = -1

_LAYOUT, _CONTINUATION = 8, 16
_MAX_BLOCKS = 1024
_MAX_BLOCK_BYTES = 1 << 22


class Placement(NamedTuple):
    """``address`` is of the data if contiguous, and of the root of a version 1 B-tree; else `NOWHERE`."""

    kind: Literal["contiguous", "btree", "listed"]
    address: int


def find_placement(file: OpenFile, base: int, header: int) -> Placement | None:
    """None for layouts that only HDF5 can read. Addresses count from ``base`` and take 8 bytes."""
    try:
        body = next((body for kind, body in _messages(file, base, base + header) if kind == _LAYOUT), b"")
        version, layout = body[:2]
        if version in (3, 4, 5) and layout == 1:
            (address,) = struct.unpack_from("<q", body, 2)
            return Placement("contiguous", base + address) if address > 0 else None
        if version == 3 and layout == 2:
            (address,) = struct.unpack_from("<q", body, 3)
            return Placement("btree", NOWHERE if address == -1 else base + (address & (1 << 62) - 1))
        if version in (4, 5) and layout == 2 and not body[2] & 1:  # the flag: edge chunks skip the filters
            return Placement("listed", NOWHERE)
    except (IndexError, ValueError, struct.error):
        pass
    return None


def _messages(file: OpenFile, base: int, address: int) -> Iterator[tuple[int, bytes]]:
    head = file.read(address, 40)
    modern = head.startswith(b"OHDR")
    if modern:
        flags = head[5]
        start, width = 6 + 16 * bool(flags & 32) + 4 * bool(flags & 16), 1 << (flags & 3)
        blocks = [(address + start + width, int.from_bytes(head[start : start + width], "little"))]
        prefix = struct.Struct("<BHxxx" if flags & 4 else "<BHx")
    else:
        blocks = [(address + 16, struct.unpack_from("<I", head, 8)[0])] if head[0] == 1 else []
        prefix = struct.Struct("<HHxxxx")
    for start, size in blocks:
        data, position = file.read(start, min(size, _MAX_BLOCK_BYTES)), 0
        while position + prefix.size <= len(data):
            kind, length = prefix.unpack_from(data, position)
            position += prefix.size + length
            body = data[position - length : position]
            if kind == _CONTINUATION and len(blocks) < _MAX_BLOCKS:
                start, size = struct.unpack_from("<QQ", body)
                blocks.append((base + start + 4 * modern, size - 8 * modern))  # a signature and a checksum
            yield kind, body
