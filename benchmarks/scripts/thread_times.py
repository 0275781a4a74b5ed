"""Run a command, and print the CPU seconds of its busiest thread and of all: thread_times.py COMMAND...

It needs Linux's /proc.
"""

import glob
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path


def main(*command):
    seconds = {}
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            for path in glob.glob(f"/proc/{process.pid}/task/*/schedstat"):
                with suppress(OSError, IndexError):  # the thread has ended
                    seconds[path] = int(Path(path).read_text().split()[0]) / 1e9
            time.sleep(0.005)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(max(seconds.values()), usage.ru_utime + usage.ru_stime)
    sys.exit(process.returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
