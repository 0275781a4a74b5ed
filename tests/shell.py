"""Making small files, and running h5pack as a process that a test can watch and stop."""

import ctypes
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from textwrap import dedent

import numpy as np

import h5pack

H5PACK = [sys.executable, "-m", "h5pack"]
WINDOWS = os.name == "nt"
QUICKEST_START = "spawn" if WINDOWS else "fork"


def words(line):
    """The arguments that a program gets from this line in the system's shell."""
    if not WINDOWS:
        return shlex.split(line)
    split, count = ctypes.windll.shell32.CommandLineToArgvW, ctypes.c_int()
    split.restype = ctypes.POINTER(ctypes.c_wchar_p)
    return split(f"program {line}", ctypes.byref(count))[1 : count.value]


def open_descriptors():
    return sum(map(os.path.exists, range(1024)))


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(dedent(text), encoding="utf-8", newline="\n")


def values(path, field="data"):
    with h5pack.open(path) as store:
        return store[field][:]


def make_shards(count=16):
    """shards/N.npy, each one row of four times N."""
    os.mkdir("shards")
    for number in range(count):
        np.save(f"shards/{number}.npy", np.full((1, 4), float(number)))


def make_store(path, value=1.0, rows=3):
    with h5pack.Writer(path) as writer:
        writer.extend(np.full((rows, 4), value))


@contextmanager
def started(*command, **options):
    """A process in a group of its own, all of which is gone afterwards. Its messages go to log.txt."""
    apart = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP} if WINDOWS else {"start_new_session": True}
    with open("log.txt", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, **apart, **options)
    try:
        yield process
    finally:
        if WINDOWS:
            process.kill()  # h5pack's workers end with their parent
        else:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(*command, timeout=60, **options):
    """The exit status and the messages of a command that might hang."""
    with started(*command, **options) as process:
        with suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
        code = process.returncode
    log = Path("log.txt").read_text("utf-8", "replace")
    assert code is not None, f"still running after {timeout} s\n{log}"
    return code, log


def run_script(text, timeout=60):
    write("script.py", text)
    code, log = run(sys.executable, "script.py", timeout=timeout)
    assert code == 0, log
    return log


def wait_until(condition, process):
    deadline = time.monotonic() + 60
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, Path("log.txt").read_text(
            "utf-8", "replace"
        )
        time.sleep(0.002)


def work_bytes():
    """The size of the unfinished work beside out.h5."""
    total = 0
    for path in Path().glob("*out.h5?*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total
