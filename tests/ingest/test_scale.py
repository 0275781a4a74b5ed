"""Parts, merging, Dask and shuffling."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import plain
import pytest
from numpy.testing import assert_array_equal
from shell import H5PACK, run, write

import h5pack
from h5pack import DataError, StoreError

FLAGS = {"field": "y=label", "dtype": "kind=category"}


@pytest.fixture
def shards():
    os.mkdir("in")
    random = np.random.default_rng(0)
    for number in range(9):
        rows = random.integers(1, 300)
        lines = [f"{random.random()},k{random.integers(number, number + 3)},{n},é{n}" for n in range(rows)]
        Path(f"in/{number}.csv").write_text("\n".join(["x,kind,label,note", *lines, ""]), "utf-8", newline="")
    h5pack.convert("in", "whole.h5", **FLAGS)


def assert_same_store(path, other="whole.h5"):
    assert plain.exact(plain.read(path)) == plain.exact(plain.read(other))
    assert plain.provenance(path) == plain.provenance(other)
    with h5py.File(path) as one, h5py.File(other) as two:
        assert all(
            np.array_equal(one[name], two[name]) for name in one if isinstance(one[name], h5py.Dataset)
        )


def make_parts(count, sources="in", **flags):
    os.makedirs("parts", exist_ok=True)
    for index in range(count):
        h5pack.convert(sources, f"parts/{count - index}.h5", part=f"{index}/{count}", overwrite=True, **flags)


@pytest.mark.parametrize("count", [1, 3, 12])
def test_merged_parts_equal_one_conversion(shards, count):
    make_parts(count, **FLAGS)
    h5pack.merge("parts/*.h5", "out.h5")
    assert_same_store("out.h5")
    with h5pack.open("parts/*.h5") as parts, h5pack.open("whole.h5") as whole:
        assert_array_equal(parts["kind"][:], whole["kind"][:])
    assert h5pack.convert("in", "out.h5", append=True)["rows_added"] == 0


def test_merge_widens_types():
    for number, dtype in enumerate(["int8", "float32"]):
        np.save(f"{number}.npy", np.full((100, 2), number, dtype))
    h5pack.convert("*.npy", "whole.h5")
    make_parts(2, "*.npy")
    assert [plain.read(f"parts/{n}.h5")["data"].dtype for n in (2, 1)] == [np.int8, np.float32]
    h5pack.merge("parts", "out.h5")
    assert_same_store("out.h5")


def test_shares_are_balanced_by_bytes_and_keep_samples_whole():
    for sample, size in enumerate([300, 100, 100, 100]):
        for file in range(2):
            np.save(f"s{sample}_{file}.npy", np.zeros(10))
        np.save(f"big{sample}.npy", np.zeros((size, 10)))
    make_parts(2, "big*.npy")
    assert [plain.manifest(f"parts/{n}.h5")["rows"] for n in (2, 1)] == [300, 300]
    make_parts(3, "s*.npy", sample_key=r"s(\d)_")
    assert [plain.read(f"parts/{n}.h5")["key"] for n in (3, 2, 1)] == [["0"], ["1", "2"], ["3"]]


def test_a_missing_doubled_or_foreign_part_is_refused(shards):
    make_parts(3, **FLAGS)
    h5pack.convert("in", "foreign.h5", part="1/3")
    os.link("parts/2.h5", "copy.h5")
    for middle in ([], ["parts/2.h5", "copy.h5"], ["foreign.h5"], ["whole.h5"]):
        with pytest.raises(StoreError, match="part"):
            h5pack.merge(["parts/1.h5", *middle, "parts/3.h5"], "out.h5")
    assert not list(Path().glob("out.h5*"))


def test_shuffle_depends_on_the_seed_alone(shards):
    whole = plain.read("whole.h5")
    np.save("wide.npy", np.arange(1_200_000).reshape(-1, 4))
    orders = []
    for memory, workers, seed in [("1M", 2, 7), ("512M", 1, 7), ("4M", 2, 8)]:
        h5pack.convert(
            "wide.npy", "out.h5", shuffle=True, seed=seed, memory=memory, workers=workers, overwrite=True
        )
        orders.append(plain.read("out.h5")["data"][:, 0] // 4)
    assert_array_equal(orders[0], orders[1])
    assert_array_equal(np.sort(orders[0]), np.arange(300_000))
    assert abs(np.corrcoef([orders[0], orders[2], np.arange(300_000)]) - np.eye(3)).max() < 0.01
    assert [path.name for path in Path().glob("out.h5*")] == ["out.h5"]

    h5pack.convert("in", "out.h5", shuffle=True, memory="1M", overwrite=True, **FLAGS)
    rows = plain.read("out.h5")
    order = np.argsort(whole["data"][:, 0])[np.argsort(np.argsort(rows["data"][:, 0]))]
    assert all(list(rows[name]) == [whole[name][n] for n in order] for name in ("kind", "y", "note"))
    with h5pack.open("out.h5") as shuffled, h5pack.open("whole.h5") as plain_store:
        for ours, theirs in zip(
            shuffled.locate(np.arange(len(order))), plain_store.locate(order), strict=True
        ):
            assert_array_equal(ours, theirs)
    with pytest.raises(StoreError, match="shuffled"):
        h5pack.convert("in", "out.h5", append=True)


def test_the_order_of_a_seed_is_pinned():
    np.save("x.npy", np.arange(8).reshape(8, 1))
    h5pack.convert("x.npy", "out.h5", shuffle=True, seed=1)
    assert plain.read("out.h5")["data"][:, 0].tolist() == [3, 5, 1, 7, 6, 4, 0, 2]


def test_merge_can_shuffle(shards):
    make_parts(2, **FLAGS)
    h5pack.merge("parts", "out.h5", shuffle=True, seed=3)
    h5pack.convert("in", "direct.h5", shuffle=True, seed=3, **FLAGS)
    assert plain.exact(plain.read("out.h5")) == plain.exact(plain.read("direct.h5"))


@pytest.fixture
def cluster(tmp_path_factory):
    """A scheduler's address, and two workers that run in another folder."""
    pytest.importorskip("distributed")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, folder = f"tcp://127.0.0.1:{port}", tmp_path_factory.mktemp("dask")
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", address, "--nthreads", "1", "--no-nanny"]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *command, *local], cwd=folder, stderr=subprocess.DEVNULL
        )
        for command in (["scheduler", "--port", str(port)], worker, worker)
    ]
    yield address, processes[1:]
    for process in processes:
        process.kill()
        process.wait()


TRANSFORM = """
import os, signal, time

def prep(fields, path):
    with open("calls", "a") as calls:
        calls.write(path + "\\n")
    if path.endswith("4.csv") and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getppid(), 9)
        time.sleep(60)
    return fields
"""


def test_a_cluster_survives_a_lost_worker_and_resumes_after_bad_data(shards, cluster, cli):
    address, workers = cluster
    Path("prep.py").write_text(TRANSFORM)
    good = Path("in/8.csv").read_bytes()
    Path("in/8.csv").write_bytes(good[:-2] + b",\n")
    with pytest.raises(DataError) as local:
        h5pack.convert("in", "local.h5", **FLAGS)
    command = ["convert", "in", "-o", "out.h5", "--field", "y=label", "--dtype", "kind=category"]
    command += ["--transform", "prep.py:prep", "--scheduler", address]
    assert str(local.value) in cli(*command, code=1).stderr
    deadline = time.monotonic() + 30
    while all(worker.poll() is None for worker in workers):
        assert time.monotonic() < deadline, "the transform should have killed a worker"

    Path("in/8.csv").write_bytes(good)
    os.unlink("calls")
    assert "finished part" in cli(*command, "--resume").stderr
    assert "in/0.csv" not in Path("calls").read_text()
    assert_same_store("out.h5")
    assert [path.name for path in Path().glob("out.h5*")] == ["out.h5"]


def test_an_unreachable_tls_scheduler_is_a_plain_error():
    pytest.importorskip("distributed")
    write("a.csv", "x,y\n1,2\n")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # and it never listens
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        arguments = ["convert", "a.csv", "-o", "out.h5", "--scheduler", f"tls://{address}"]
        code, log = run(*H5PACK, *arguments, timeout=120)
    assert "Traceback" not in log, log
    assert code == 1 and address in log
    assert not list(Path().glob("out.h5*"))
