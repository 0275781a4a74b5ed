"""Join files into one, as fast as the system copies: copy_bytes.py OUT SOURCE... [--fsync]."""

import os
import shutil
import sys


def main(out, *sources):
    with open(out, "wb", buffering=0) as target:
        for path in sources:
            if path == "--fsync":
                os.fsync(target.fileno())
                continue
            with open(path, "rb", buffering=0) as source:
                shutil.copyfileobj(source, target, 1 << 20)


if __name__ == "__main__":
    main(*sys.argv[1:])
