"""Attach fields to a new store of 8 rows, and print the seconds that took: attach_fields.py COUNT OUT."""

import sys
import time

import numpy as np

from h5pack import Writer, attach


def main(count, out):
    with Writer(out) as writer:
        writer.extend({"x": np.arange(8)})
    began = time.perf_counter()
    attach(out, {f"e{number}": np.arange(8) + number for number in range(int(count))})
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main(*sys.argv[1:])
