"""Print the peak memory of an epoch of images, without the store's mapped pages: image_memory.py STORE."""

import re
import sys
from pathlib import Path

import h5pack

if __name__ == "__main__":
    sizes = {"resize": {"image": 256}, "crop": {"image": (224, 224)}}
    batches = h5pack.open(sys.argv[1]).batches(64, shuffle=True, epoch=0, **sizes)
    print(
        1024
        * max(int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) for _ in batches)
    )
