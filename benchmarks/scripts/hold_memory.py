"""Take all the available memory but so many bytes, say so, and keep it until the input ends."""

import mmap
import sys
from pathlib import Path

STEP_BYTES = 64 << 20


def available_bytes():
    return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])


Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this process is the one to go
held = []
while available_bytes() > int(sys.argv[1]):
    held.append(mmap.mmap(-1, STEP_BYTES, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
print(len(held) * STEP_BYTES, flush=True)
sys.stdin.read()
