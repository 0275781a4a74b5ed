"""Write blocks of 2 MB durably, and print the seconds that took: write_blocks.py WAY BLOCKS OUT.

WAY is `append` or `extend` for h5pack.Writer, or `direct-N` for N threads of direct writes to a bare file.
"""

import mmap
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from h5pack import Writer

BLOCK = np.random.default_rng(0).random((168, 3072), np.float32)
PIECE = 8 * BLOCK.nbytes


def write_direct(threads, blocks, out):
    memory = mmap.mmap(-1, PIECE, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    np.frombuffer(memory, BLOCK.dtype).reshape(-1, *BLOCK.shape)[:] = BLOCK
    size, data = blocks * BLOCK.nbytes, memoryview(memory)
    began = time.perf_counter()
    file = os.open(out, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o666)
    os.posix_fallocate(file, 0, size)
    with ThreadPoolExecutor(threads) as pool:
        assert sum(pool.map(lambda at: os.pwrite(file, data[: size - at], at), range(0, size, PIECE))) == size
    os.fsync(file)
    return time.perf_counter() - began


def write_rows(way, blocks, out):
    began = time.perf_counter()
    with Writer(out) as writer:
        for number in range(blocks):
            BLOCK[0, 0] = number
            getattr(writer, way)(BLOCK)
    return time.perf_counter() - began


def main(way, blocks, out):
    threads = way.partition("direct-")[2]
    print(write_direct(int(threads), int(blocks), out) if threads else write_rows(way, int(blocks), out))


if __name__ == "__main__":
    main(*sys.argv[1:])
