"""How format2.h5 was made: `python make_format2.py`, with h5pack 2.0.

Do not make it again. It stands for the stores that people have, which every later release must read.
"""

from math import prod

import numpy as np

import h5pack


def counting(dtype, *shapes):
    return [(np.arange(prod(shape)) % 7).astype(dtype).reshape(shape) for shape in shapes]


ROWS = {
    "volume": counting("f4", (17, 18, 35), (0, 2, 2), (3, 33, 4)),
    "picture": counting("u1", (70, 130, 3), (1, 1, 3), (5, 4, 3)),
}

if __name__ == "__main__":
    for access in ("random", "patches"):
        with h5pack.Writer("format2.h5", group=access, access=access, compression="gzip") as writer:
            writer.extend(ROWS)
