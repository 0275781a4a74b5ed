"""Run commands side by side, and print their wall time and peak memory: launch.py COMMANDS_JSON LIMIT.

A child's peak memory starts at its parent's, so children are started from this small process.
"""

import json
import os
import signal
import sys
import time


def main():
    commands, limit = json.loads(sys.argv[1]), float(sys.argv[2])
    began = time.perf_counter()
    children = [os.posix_spawnp(command[0], command, os.environ, setpgroup=0) for command in commands]

    def stop(number, frame):
        for child in children:
            os.killpg(child, signal.SIGKILL)
        sys.exit(124 if number == signal.SIGALRM else 128 + number)

    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    signal.setitimer(signal.ITIMER_REAL, limit)
    ends = [os.wait4(child, 0) for child in children]
    seconds = time.perf_counter() - began
    unit = 1 if sys.platform == "darwin" else 1024
    print("\n" + json.dumps([seconds, unit * max(usage.ru_maxrss for _, _, usage in ends)]))
    sys.exit(any(status for _, status, _ in ends))


if __name__ == "__main__":
    main()
