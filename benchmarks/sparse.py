"""An HDF5 file of terabytes whose chunks are holes, so that only its index takes room on the disk."""

from __future__ import annotations

import os
import struct
from pathlib import Path

import h5py
import numpy as np

from h5pack.storage.read.handle import OpenFile
from h5pack.storage.read.headers import find_placement

# As full as HDF5 leaves the nodes of a dataset that grows at its end.
NODE_ENTRIES = 57
NODE_BYTES = 4096
ENTRY = np.dtype([("size", "<u4"), ("mask", "<u4"), ("corner", "<u8", 3), ("child", "<i8")])
# Where a superblock of version 0 gives the end of the file.
END_OF_FILE_AT = 40


def write_sparse(path: Path, nbytes: int, chunk_shape: tuple[int, int]) -> int:
    """The dataset ``x`` of uint32, with each node of its index among its chunks. Gives their number.

    The B-tree is made here, as HDF5 would write every chunk.
    """
    chunk_bytes = 4 * chunk_shape[0] * chunk_shape[1]
    chunks = nbytes // chunk_bytes
    with h5py.File(path, "w", libver=("earliest", "v108")) as file:
        shape = chunks * chunk_shape[0], chunk_shape[1]
        dataset = file.create_dataset("x", shape, np.uint32, chunks=chunk_shape)
        dataset[0] = 0
        header = h5py.h5o.get_info(dataset.id).addr
    root, start = find_placement(OpenFile(str(path)), 0, header).address, 1 << 20
    numbers = np.arange(chunks)
    # Before each chunk there is room for one node of each height that starts with it.
    children = start + numbers * chunk_bytes + (numbers // NODE_ENTRIES + 1) * 8 * NODE_BYTES
    end, firsts = int(children[-1]) + chunk_bytes, children
    with path.open("r+b", buffering=0) as file:
        for height in range(8):
            is_root = len(children) <= NODE_ENTRIES
            firsts = firsts[::NODE_ENTRIES]
            nodes = np.array([root]) if is_root else firsts - (height + 1) * NODE_BYTES
            for number, address in enumerate(nodes.tolist()):
                own = children[number * NODE_ENTRIES :][:NODE_ENTRIES]
                entries = np.zeros(len(own) + 1, ENTRY)  # with a last key
                entries["size"], entries["child"][:-1] = chunk_bytes, own
                places = number * NODE_ENTRIES + np.arange(len(entries))
                entries["corner"][:, 0] = places * NODE_ENTRIES**height * chunk_shape[0]
                head = struct.pack("<4sBBHqq", b"TREE", 1, height, len(own), -1, -1)
                os.pwrite(file.fileno(), head + entries.tobytes()[:-8], address)
            if is_root:
                break
            children = nodes
        os.pwrite(file.fileno(), struct.pack("<q", end), END_OF_FILE_AT)
        file.truncate(end)
    return chunks
