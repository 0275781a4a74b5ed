"""First epochs over stores five times the free memory, against fio on the same file and against peers.

Each store has 10 GB, times --scale, and the disk needs three times that.
H5PACK_BENCH_FREE is the memory left free, a fifth of that by default. Another process holds the rest.
With H5PACK_BENCH_FREE=all none is held: h5pack is told that it has a fifth, and the peers have no limit.
"""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import h5py
import numpy as np

import h5pack
from benchmarks.harness import Bench, script
from benchmarks.sparse import write_sparse
from h5pack.units import KIB, MIB, format_size, parse_size

BLOCK_BYTES = 32 * MIB
MOST_ROUNDS = 3
GROUPS = 125
RANKS = 4


@dataclass(frozen=True)
class Rows:
    """A size of row, and how it is measured."""

    name: str
    width: int
    batch_rows: int
    #: The size of fio's reads, each of which counts as a row.
    read_bytes: int
    seconds: float
    target: float


SMALL = Rows("128 B", 32, 256, 4 * KIB, 10, 0.5)
MEDIUM = Rows("12 KB", 3000, 64, 12 * KIB, 6, 0.7)
LARGE = Rows("640 KB", 160_000, 32, 640_000 + -640_000 % 512, 6, 0.8)


@dataclass
class Epoch:
    rows_a_second: float
    bytes_a_row: float
    seconds: float
    peak_bytes: int


def blocks(nbytes: int, width: int, below: int = 1 << 32) -> Iterator[np.ndarray]:
    """Random rows, each of which starts with its number."""
    rows, step = nbytes // (4 * width), BLOCK_BYTES // (4 * width)
    values = np.random.default_rng(0).integers(below, size=(step, width), dtype=np.uint32)
    for start in range(0, rows, step):
        block = values[: rows - start].copy()
        block[:, 0] = np.arange(start, start + len(block))
        yield block


def write_store(path: Path, values: Iterator, **options) -> None:
    with h5pack.Writer(path, **options) as writer:
        for block in values:
            writer.extend({"x": block})


def write_contiguous(path: Path, nbytes: int) -> None:
    """Values on one axis, which h5py and np.memmap read as rows of any size."""
    with h5py.File(path, "w") as file:
        dataset, start = file.create_dataset("x", (nbytes // 4,), np.uint32), 0
        for block in blocks(nbytes, 1):
            dataset[start : start + len(block)] = block[:, 0] * np.uint32(2654435761)
            start += len(block)


def write_groups(path: Path, nbytes: int, width: int) -> None:
    """Uneven groups, as a script with h5py makes them."""
    rows = nbytes // (4 * width)
    cuts = np.sort(np.random.default_rng(0).choice(np.arange(1, rows), GROUPS - 1, replace=False))
    with h5py.File(path, "w") as file:
        for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, rows], strict=True)):
            dataset, done = file.create_dataset(f"part{number}/x", (stop - start, width), np.uint32), 0
            for block in blocks(4 * width * (stop - start), width):
                block[:, 0] += np.uint32(start)
                dataset[done : done + len(block)] = block
                done += len(block)


def write_lance(path: Path, nbytes: int, width: int) -> None:
    import lance
    import pyarrow as pa

    schema = pa.schema({"x": pa.list_(pa.uint32(), width)})
    columns = (pa.FixedSizeListArray.from_arrays(block.reshape(-1), width) for block in blocks(nbytes, width))
    lance.write_dataset((pa.record_batch([each], schema=schema) for each in columns), path, schema=schema)


def evict(path: Path) -> None:
    for each in path.rglob("*.lance") if path.is_dir() else [path]:
        with each.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def little_memory(bench: Bench, store_bytes: int) -> Iterator[None]:
    free = os.environ.get("H5PACK_BENCH_FREE", "all" if bench.quick else store_bytes // 5)
    stores = f"Larger than memory: stores of {format_size(store_bytes)}"
    if free == "all":
        bench.notes.append(f"{stores}. No memory was held, so only h5pack kept to a fifth of that.")
        with mock.patch.dict(os.environ, H5PACK_PAGE_CACHE=str(store_bytes // 5)):
            yield
        return
    free_bytes = parse_size(free, "H5PACK_BENCH_FREE")
    bench.notes.append(f"{stores}, with {format_size(free_bytes)} of memory free.")
    command = script("hold_memory", free_bytes)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield
        assert holder.poll() is None, "the process that held the memory was killed"


class Race:
    """The measurements for one size of row."""

    def __init__(self, bench: Bench, rows: Rows, store_bytes: int) -> None:
        self.bench, self.rows, self.store_bytes = bench, rows, store_bytes
        self.store, self.other = bench.disk / "store.h5", bench.disk / "other"
        self.scale = 0.02 if bench.quick else 1
        self.random_reads = f"fio, random reads of {rows.read_bytes / KIB:g} KiB"

    def fio(self, path: Path, pattern: str, read_bytes: int) -> float:
        """Direct reads a second, with 64 in flight."""
        settings = {
            "filename": path,
            "rw": pattern,
            "bs": read_bytes,
            "runtime": f"{2000 * self.scale:.0f}ms",
        }
        command = [
            "fio",
            "--name=disk",
            "--readonly",
            "--direct=1",
            "--ioengine=libaio",
            "--iodepth=64",
            "--time_based",
        ]
        command += ["--norandommap", "--randrepeat=0", "--output-format=json"]
        command += [f"--{name}={value}" for name, value in settings.items()]
        done = subprocess.run(command, capture_output=True, check=True)
        return json.loads(done.stdout)["jobs"][0]["read"]["iops"]

    def read(self, reader: str, path: Path, *flags, ranks: int = 1, seconds: float | None = None) -> Epoch:
        evict(path)
        rows, seconds = self.rows, self.rows.seconds if seconds is None else seconds
        flags += "--seconds", seconds * self.scale, "--batch-rows", rows.batch_rows, "--ranks", ranks
        flags += "--width", rows.width, "--rows", self.store_bytes // (4 * rows.width)
        commands = [script("disk_epoch", reader, path, *flags, "--rank", rank) for rank in range(ranks)]
        launch = script("launch", json.dumps(commands), 300)
        *lines, last = subprocess.run(launch, stdout=subprocess.PIPE, check=True).stdout.split(b"\n")[:-1]
        ends = [json.loads(line) for line in lines if line]
        count, nbytes = (sum(end[key] for end in ends) for key in ("rows", "bytes"))
        seconds = max(end["seconds"] for end in ends)
        return Epoch(count / seconds, nbytes / count, seconds, json.loads(last)[1])

    def report(self, work: str, ours: float, other: float, against: str, target: float | None = None) -> None:
        bounds = {"at_least": target} if target else {}
        self.bench.cost(f"{self.rows.name} rows a second, {work}", ours, other, against, "count", **bounds)

    def against_the_disk(self) -> float:
        """Each order in turn with fio. Gives the rows a second with a true shuffle."""
        rows, row_bytes = self.rows, 4 * self.rows.width
        rounds = [
            (
                self.fio(self.store, "randread", rows.read_bytes),
                self.read("batches", self.store),
                self.fio(self.store, "read", MIB) * MIB / row_bytes,
                self.read("batches", self.store, "--shuffle", "blocks", seconds=4),
                self.read("batches", self.store, "--shuffle", "none", seconds=4),
            )
            for _ in range(min(self.bench.rounds, MOST_ROUNDS))
        ]
        scattered, shuffled, sequential, in_blocks, in_order = (
            statistics.median(getattr(run, "rows_a_second", run) for run in runs)
            for runs in zip(*rounds, strict=True)
        )
        self.report("`shuffle=True`", shuffled, scattered, self.random_reads, rows.target)
        self.report('`shuffle="blocks"`', in_blocks, sequential, "fio, sequential reads", 0.8)
        self.report("in order", in_order, sequential, "fio, sequential reads", 0.8)
        if rows is MEDIUM:
            work, read = "12 KB rows, `shuffle=True`: read for each row", rounds[0][1].bytes_a_row
            self.bench.cost(work, read, row_bytes, "its size", "bytes", at_most=1.4)
        idle = self.read("batches", self.store, seconds=0).peak_bytes
        peak = max(run.peak_bytes for runs in rounds for run in runs if isinstance(run, Epoch))
        work = f"{rows.name} rows: peak memory beyond that of the first batch"
        self.bench.cost(work, peak - idle, 256e6, "the limit", "bytes", at_most=1)
        return shuffled

    def against_peers(self, ours: float, contiguous: Path) -> None:
        peers = {"h5py": contiguous, "np.memmap": contiguous}
        if find_spec("lance"):
            write_lance(self.other, self.store_bytes, self.rows.width)
            peers["Lance"] = self.other
        else:
            self.bench.notes.append("lance is not installed, so it was left out.")
        for name, path in peers.items():
            self.report("`shuffle=True`", ours, self.read(name, path, seconds=4).rows_a_second, name)
        shutil.rmtree(self.other, ignore_errors=True)

    def other_ways(self) -> None:
        """One run of each, with a true shuffle."""

        def measure(work: str, reader: str, path: Path, *flags, ranks: int = 1) -> None:
            ours = self.read(reader, path, *flags, ranks=ranks, seconds=4).rows_a_second
            self.report(work, ours, self.fio(path, "randread", self.rows.read_bytes), self.random_reads, 0.7)

        if find_spec("torch"):
            measure("the torch loader", "loader", self.store)
        measure(f"{RANKS} ranks", "batches", self.store, ranks=RANKS)
        measure("a selection of 80%", "view", self.store)
        with h5py.File(self.store, "r+") as file:
            file.pop("_h5pack/pages", None)
        measure("a store without page sums, as of 1.x", "batches", self.store)
        nbytes, width = self.store_bytes, self.rows.width
        write_groups(self.other, nbytes, width)
        measure(f"{GROUPS} groups of h5py's", "batches", self.other, "--group", "*")
        write_store(self.other, blocks(nbytes, width, 1 << 16), compression="blosc", overwrite=True)
        measure("blosc", "batches", self.other)
        # Each row loses up to a fifth, of a width that keeps the mean.
        ragged = (
            [row[: len(row) - row[1] % (width // 5)] for row in block]
            for block in blocks(nbytes, width + width // 10)
        )
        self.other.unlink()
        write_store(self.other, ragged, ragged=["x"])
        measure("ragged", "batches", self.other)
        self.other.unlink()

    def terabytes(self) -> None:
        nbytes = 150 * self.store_bytes
        chunks = write_sparse(self.other, nbytes, (5, self.rows.width))
        huge, usual = (
            self.read("batches", path, "--no-check", seconds=0) for path in (self.other, self.store)
        )
        self.other.unlink()
        work = f"Opening and the first batch of {format_size(nbytes)} of holes, {chunks:,} chunks"
        against = f"a store of {format_size(self.store_bytes)}"
        self.bench.cost(work, huge.seconds, usual.seconds, against, "seconds")
        self.bench.cost(f"{work}: peak memory", huge.peak_bytes, usual.peak_bytes, against, "bytes")


def disk(bench: Bench) -> None:
    """First epochs over stores five times the free memory, against fio, h5py, np.memmap and Lance."""
    if not shutil.which("fio"):
        bench.notes.append("fio is not installed, so stores larger than memory were left out.")
        return
    store_bytes = bench.size(int(10e9 * bench.scale), 40 * MIB)
    contiguous = bench.disk / "contiguous.h5"
    with little_memory(bench, store_bytes):
        write_contiguous(contiguous, store_bytes)
        for rows in SMALL, MEDIUM, LARGE:
            race = Race(bench, rows, store_bytes)
            write_store(race.store, blocks(store_bytes, rows.width))
            race.against_peers(race.against_the_disk(), contiguous)
            if rows is MEDIUM:
                race.terabytes()
                race.other_ways()
            race.store.unlink()
