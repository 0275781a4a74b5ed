"""Signals, and standard streams that are closed."""

import os
import signal
import sys
from pathlib import Path

import pytest
from shell import H5PACK, make_shards, run, started, values, wait_until, work_bytes, write


def test_sigterm_early_in_a_resumed_run_keeps_the_checkpoint(cli):
    for number in range(4):
        write(f"shards/{number}.csv", "x,y\n1,2\n")
    write("shards/4.csv", "x,y\n1,2\n1,2,3\n")
    arguments = ["convert", "shards", "-o", "out.h5", "--resume"]
    cli(*arguments, code=1)
    assert work_bytes()
    write(
        "stop_at.py",
        """
        import os, runpy, signal, sys

        left = int(sys.argv.pop(1))

        def count_opens(event, arguments):
            global left
            if event == "open" and "out.h5" in os.path.basename(str(arguments[0])):
                left -= 1
                if left == 0:
                    signal.raise_signal(signal.SIGTERM)

        sys.addaudithook(count_opens)
        runpy.run_module("h5pack", run_name="__main__")
        """,
    )
    for opening in range(1, 7):
        run(sys.executable, "stop_at.py", str(opening), *arguments)
        assert work_bytes(), f"lost by a signal as file {opening} beside the output was opened"


@pytest.mark.posix("Windows has no SIGHUP")
def test_sighup_leaves_a_checkpoint(cli):
    make_shards(32)
    write(
        "slow.py",
        """
        import os, time

        def note(fields, path):
            with open("seen.txt", "a") as file:
                print(path, file=file)
            if path.endswith("/30.npy") and not os.path.exists("waiting"):
                open("waiting", "w").close()
                time.sleep(30)
            return fields
        """,
    )
    flags = ["--resume", "--transform", "slow.py:note", "--workers", "1"]
    arguments = ["convert", "shards", "-o", "out.h5", *flags]
    with started(*H5PACK, *arguments) as process:
        wait_until(Path("waiting").exists, process)
        process.send_signal(signal.SIGHUP)
        process.wait(60)
    os.unlink("seen.txt")
    cli(*arguments)
    assert values("out.h5")[:, 0].tolist() == list(range(32))
    assert "shards/1.npy" not in Path("seen.txt").read_text().split(), "the run began afresh"


@pytest.mark.parametrize("closed", [">&-", "2>&-", "<&- >&- 2>&-"])
@pytest.mark.posix("it closes them with sh")
def test_convert_works_with_a_standard_stream_closed(cli, closed):
    write("a.csv", "x,y\n1,2\n")
    code, log = run("sh", "-c", f'exec "$@" {closed}', "sh", *H5PACK, "convert", "a.csv", "-o", "out.h5")
    assert code == 0, log
    assert values("out.h5").tolist() == [[1, 2]]
    cli("verify", "out.h5")
