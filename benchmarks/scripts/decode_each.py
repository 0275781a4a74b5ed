"""Decode every JPEG below a folder once, on all cores: decode_each.py FOLDER."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image


def decode(paths):
    for path in paths:
        with Image.open(path) as image:
            image.load()


if __name__ == "__main__":
    paths = list(Path(sys.argv[1]).rglob("*.jpg"))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(decode, (paths[start : start + 32] for start in range(0, len(paths), 32))))
