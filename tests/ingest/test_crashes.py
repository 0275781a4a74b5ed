"""Real processes that are killed, stopped, or run out of disk. Each leaves the old rows or all rows.

H5PACK_KILLS sets the length of the sweep of kills.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import crash_sweep
import numpy as np
import plain
import pytest

import h5pack
from h5pack.storage.ledger import Role
from h5pack.storage.write.store_writer import StoreWriter

KILLS = int(os.environ.get("H5PACK_KILLS", "60" if os.name == "posix" else "34"))
FILES, ROWS = 8, 100
DATA = np.random.default_rng(0).random((FILES * ROWS, 400))

# The command line, with a checkpoint after every piece.
MAIN = """
from h5pack.cli import main
from h5pack.ingest import commit
commit.CHECKPOINT_SECONDS = 0
main()
"""
# What has even a small store written by direct I/O.
DIRECT = """
from h5pack.storage.write import safefile, tail
safefile.CACHED_BYTES, tail.WINDOW_BYTES = 0, 65536
"""
# What makes the disk full once a file has so many bytes.
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))\n"
if os.name == "nt":
    FULL_DISK = """
import errno, h5pack.system.windows as windows
def write_at(descriptor, data, address, real=windows.write_at):
    if address >= {0}:
        raise OSError(errno.EFBIG, "File too large")
    return real(descriptor, data[: {0} - address], address)
from h5pack import system
system.write_at = windows.write_at = write_at
"""
# What presses Ctrl-C in the process's own console once the file `press` appears.
KEYBOARD = """
import ctypes, os, signal, threading, time
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
def press():
    while not os.path.exists("press"):
        time.sleep(0.01)
    os.kill(0, signal.CTRL_C_EVENT)
threading.Thread(target=press, daemon=True).start()
"""
# A transform that changes nothing, and does at the sixth file what the file `trouble` says.
PREP = """
import os, signal, time
def prep(fields, path):
    if path.endswith("5.npy") and os.path.exists("trouble"):
        exec(open("trouble").read())
    return fields
"""
CONVERT = ["convert", "in", "-o", "out/s.h5", "--memory", "1M"]
TRANSFORMED = [*CONVERT, "--transform", "prep.py:prep"]


def sweep(scenario, kills, seconds):
    command = [sys.executable, crash_sweep.__file__, scenario, str(kills)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr
    print(counts := json.loads(done.stdout.splitlines()[-1]))
    return counts


@pytest.mark.parametrize("scenario", crash_sweep.SCENARIOS)
def test_a_kill_at_any_write_step(scenario):
    kills = -(-KILLS // len(crash_sweep.SCENARIOS))
    assert sum(sweep(scenario, kills, 120 + 5 * kills).values()) >= kills


@pytest.mark.parametrize("scenario", ["append", "new-group", "attach-over"])
def test_a_kill_at_each_step_of_a_commit_never_shows_plain_h5py_wrong_rows(scenario):
    assert sweep(scenario, "commit", 300)["commit write_at"] >= 3


@pytest.fixture
def start():
    """Make the sources, and give a way to start h5pack in a process group of its own."""
    os.mkdir("in")
    os.mkdir("out")
    for n, rows in enumerate(np.split(DATA, FILES)):
        np.save(f"in/{n}.npy", rows)
    Path("prep.py").write_text(PREP)
    processes = []

    def launch(*arguments, max_file_bytes=None, direct=False, keyboard=False):
        script = (
            FULL_DISK.format(max_file_bytes) * bool(max_file_bytes) + DIRECT * direct + KEYBOARD * keyboard
        )
        apart = {"creationflags": subprocess.CREATE_NO_WINDOW} if keyboard else {"start_new_session": True}
        command = [sys.executable, "-c", script + MAIN, *arguments]
        processes.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **apart))
        return processes[-1]

    yield launch
    for process in processes:
        if process.returncode is None:
            process.kill()  # its workers follow
            process.communicate()


def finish(process, code):
    """What it said. Workers inherit stderr, so reaching its end also shows that none is left running."""
    _, said = process.communicate(timeout=60)
    assert process.returncode == code, said
    assert "Traceback" not in said
    return said


def wait_for(*paths):
    deadline = time.monotonic() + 60
    while not all(map(os.path.exists, paths)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_resumes(start, arguments):
    Path("trouble").unlink(missing_ok=True)
    assert "resuming after" in finish(start(*arguments, "--resume"), 0)
    np.testing.assert_array_equal(plain.read("out/s.h5")["data"], DATA)
    assert os.listdir("out") == ["s.h5"]


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize(("share", "direct"), [(0.4, False), (0.9, False), (0.6, True)])
def test_a_full_disk(start, append, share, direct):
    if append:
        h5pack.convert("in/0.npy", "out/s.h5")
    arguments = CONVERT + ["--append"] * append
    said = finish(start(*arguments, max_file_bytes=int(share * DATA.nbytes), direct=direct), 1)
    assert "s.h5: File too large" in said
    assert "--resume" in said
    if append:
        np.testing.assert_array_equal(plain.read("out/s.h5")["data"], DATA[:ROWS])
    else:
        assert not os.path.exists("out/s.h5")
    assert_resumes(start, arguments)


@pytest.mark.parametrize("options", [["--append"], ["--overwrite"], ["--to-group", "g"]])
def test_a_disk_that_is_full_from_the_start(start, options):
    h5pack.convert("in/0.npy", "out/s.h5")
    before = Path("out/s.h5").read_bytes()
    assert "File too large" in finish(start(*CONVERT, *options, max_file_bytes=100), 1)
    assert (Path("out/s.h5").read_bytes(), os.listdir("out")) == (before, ["s.h5"])


def test_a_full_disk_under_the_python_writer():
    script = (
        FULL_DISK.format(10**6)
        + """
import numpy, h5pack
try:
    with h5pack.Writer("s.h5") as writer:
        for n in range(10**6):
            writer.append(numpy.ones(1000))
except h5pack.StoreError as error:
    print(n < 10**4, error)
"""
    )
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert said.startswith("True s.h5 could not be written")
    assert os.listdir() == []


@pytest.mark.posix("signals from other processes")
@pytest.mark.parametrize(
    ("number", "whole_group", "workers", "code"),
    [
        (signal.SIGTERM, False, 1, 143),
        (signal.SIGTERM, False, 2, 143),
        (signal.SIGTERM, True, 2, 143),
        (signal.SIGINT, True, 2, 130),
        (crash_sweep.KILL, False, 2, -9),
    ],
)
def test_a_signal_in_the_middle_of_a_slow_transform(start, number, whole_group, workers, code):
    Path("trouble").write_text("open('waiting', 'w').close(); time.sleep(600)")
    process = start(*TRANSFORMED, "--workers", str(workers))
    wait_for("waiting", "out/s.h5.partial.journal")
    assert "being written by another process" in finish(start(*CONVERT), 1)
    (os.killpg if whole_group else os.kill)(process.pid, number)
    said = finish(process, code)
    assert number == signal.SIGKILL or f"stopped by {number.name}" in said
    assert not os.path.exists("out/s.h5")
    assert_resumes(start, TRANSFORMED)


@pytest.mark.windows("POSIX has the signals above")
@pytest.mark.parametrize(("killed", "workers"), [(False, 1), (False, 2), (True, 2)])
def test_ctrl_c_or_a_kill_in_the_middle_of_a_slow_transform(start, killed, workers):
    Path("trouble").write_text("open('waiting', 'w').close(); time.sleep(600)")
    process = start(*TRANSFORMED, "--workers", str(workers), keyboard=True)
    wait_for("waiting", "out/s.h5.partial.journal")
    assert "being written by another process" in finish(start(*CONVERT), 1)
    if killed:
        process.kill()
        finish(process, 1)
    else:
        Path("press").touch()
        assert "stopped by SIGINT" in finish(process, 130)
    assert not os.path.exists("out/s.h5")
    assert_resumes(start, TRANSFORMED)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_signal_while_attached_files_are_recorded_loses_no_slab(monkeypatch, workers):
    np.save("x.npy", DATA)
    os.mkdir("y")
    for row in range(len(DATA)):
        np.save(f"y/{row:0200}.npy", np.array([row]))
    add_sources = StoreWriter.add_sources

    def record(writer, entries):
        if any(entry.role == Role.ATTACHED for entry in entries):
            signal.raise_signal(signal.SIGINT)
        add_sources(writer, entries)

    options = {"attach": "y=y", "memory": "1M", "workers": workers, "resume": True}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(StoreWriter, "add_sources", record)
        h5pack.convert("x.npy", "out.h5", **options)
    h5pack.convert("x.npy", "out.h5", **options, overwrite=True)
    h5pack.convert("x.npy", "unbroken.h5", **options)
    assert plain.exact(plain.read("out.h5")) == plain.exact(plain.read("unbroken.h5"))
    assert plain.provenance("out.h5") == plain.provenance("unbroken.h5")


def test_a_worker_that_dies(start):
    Path("trouble").write_text(
        "while not os.path.exists('out/s.h5.partial.journal'): time.sleep(0.01)\nos.kill(os.getpid(), 9)"
    )
    assert "worker" in finish(start(*TRANSFORMED, "--workers", "2"), 1)
    assert not os.path.exists("out/s.h5")
    assert_resumes(start, TRANSFORMED)


def test_a_source_that_vanishes(start):
    Path("trouble").write_text("os.rename('in/7.npy', 'away')")
    assert "in/7.npy" in finish(start(*TRANSFORMED, "--workers", "1"), 1)
    assert not os.path.exists("out/s.h5")
    os.rename("away", "in/7.npy")
    assert_resumes(start, TRANSFORMED)
