"""Bad rows and files in sources of the default block size and larger, and sources that change."""

import json
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
from shell import H5PACK, started, values, wait_until, work_bytes, write

import h5pack


def test_shuffle_keeps_exactly_the_good_rows_when_a_large_file_is_skipped(cli):
    write("shards/a.csv", "x,y\n" + "".join(f"{n},0\n" for n in range(1000)))
    write("shards/b.csv", "x,y\n" + "-1.0000000,-1.0000000\n" * 300_000 + "1,2,3\n")
    write("shards/c.csv", "x,y\n" + "".join(f"{n},0\n" for n in range(1000, 2000)))
    cli("convert", "shards", "-o", "out.h5", "--shuffle", "--on-error", "skip-file")
    stored = values("out.h5")[:, 0]
    assert np.count_nonzero(stored < 0) == 0
    assert np.array_equal(np.sort(stored), np.arange(2000))


@pytest.mark.parametrize("change", ["cut short", "rewritten"])
@pytest.mark.posix("it holds a process still with SIGSTOP")
def test_a_source_that_changes_while_it_is_read_is_refused(change):
    line, lines = b"1,1,1,1,1,1,1,1\n", 4_000_000
    Path("big.csv").write_bytes(line * lines)
    os.utime("big.csv", (1e9, 1e9))
    flags = ["--workers", "1", "--memory", "16M", "--dtype", "uint8"]
    with started(*H5PACK, "convert", "big.csv", "-o", "out.h5", *flags) as process:
        wait_until(lambda: work_bytes() > (1 << 20), process)
        process.send_signal(signal.SIGSTOP)
        assert not os.path.exists("out.h5"), "the run ended before its source could be changed"
        with open("big.csv", "r+b") as file:
            if change == "cut short":
                file.truncate(len(line) * lines // 2)
            else:
                file.write(line.replace(b"1", b"2") * lines)
        process.send_signal(signal.SIGCONT)
        code = process.wait(60)
    assert code == 1, f"rows by value: {np.unique(values('out.h5')[:, 0], return_counts=True)}"
    assert not os.path.exists("out.h5")


@pytest.mark.parametrize("name", ["a.npy", "a.pkl"])
@pytest.mark.parametrize("bad", [[10], [700, 1300]], ids=["early", "late"])
def test_skip_row_on_a_large_array_drops_and_reports_only_the_bad_rows(cli, name, bad):
    array = np.ones((2500, 1000))
    array[bad, 5] = 0.5
    if name == "a.npy":
        np.save(name, array)
    else:
        Path(name).write_bytes(pickle.dumps(array))
    flags = ["--dtype", "uint8", "--on-error", "skip-row", "--workers", 1, "--json"]
    done = cli("convert", name, "-o", "out.h5", *flags)
    assert json.loads(done.stdout)["skipped_rows"] == len(bad), done.stderr
    with h5pack.open("out.h5") as store:
        assert np.array_equal(store.locate(slice(None)).row, np.delete(np.arange(len(array)), bad))
    assert all(f"row {row}" in done.stderr for row in bad)
