"""Training from a store behind a URL, through a server on loopback that behaves like a far object store."""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import h5pack
from benchmarks.harness import Bench, Contender, script
from benchmarks.scripts.remote_epochs import BATCH_ROWS
from h5pack.units import format_size

DELAY_SECONDS, BYTES_A_SECOND = 0.02, 80e6
WIDTH = 3000  # float32 values, so 12 KB a row
BLOCK_ROWS = 1024
RANKS = 4
MOST_ROUNDS = 3
DOWNLOAD = "downloading with 16 connections, then reading"


def blocks(rows: int) -> Iterator[np.ndarray]:
    """Random rows, each of which starts with its number."""
    values = np.random.default_rng(0).random((BLOCK_ROWS, WIDTH), np.float32)
    for start in range(0, rows, BLOCK_ROWS):
        block = values.copy()
        block[:, 0] = np.arange(start, start + BLOCK_ROWS)
        yield block


def write_store(path: Path, rows: int) -> int:
    with h5pack.Writer(path, compression="none") as writer:
        for block in blocks(rows):
            writer.extend({"x": block})
    return path.stat().st_size


def write_litdata(path: Path, rows: int) -> None:
    """As tokens, which is its quickest way with rows of one size."""
    import torch
    from litdata import TokensLoader
    from litdata.streaming.cache import Cache

    path.mkdir()
    cache = Cache(str(path), chunk_bytes="16MB", item_loader=TokensLoader())
    for number, row in enumerate(row for block in blocks(rows) for row in block):
        cache[number] = torch.from_numpy(row)
    cache.done()
    cache.merge()


def write_lance(path: Path, rows: int) -> None:
    import lance
    import pyarrow as pa

    schema = pa.schema({"x": pa.list_(pa.float32(), WIDTH)})
    columns = (pa.FixedSizeListArray.from_arrays(block.reshape(-1), WIDTH) for block in blocks(rows))
    lance.write_dataset((pa.record_batch([each], schema=schema) for each in columns), path, schema=schema)


class Trainer:
    """Runs `remote_epochs` against the server, each time with an empty cache."""

    def __init__(self, bench: Bench, server: str, rows: int) -> None:
        self.bench, self.server, self.rows = bench, server, rows
        self.s3, self.web = "s3://bucket", f"http://{server}/bucket"

    def run(self, *arguments, cache: bool = True, ranks=(0,)) -> tuple[list[dict], int]:
        """A record for each epoch of each rank, and the peak memory."""
        folder = self.bench.outputs / "cache"
        folder.mkdir()
        reader, *rest = *arguments, "--folder", folder if cache else ""
        try:
            commands = [script("remote_epochs", reader, self.server, *rest, "--rank", n) for n in ranks]
            run = Contender(commands).run(limit_seconds=300)
        finally:
            shutil.rmtree(folder)
        return [json.loads(line) for line in run.stdout.splitlines() if line[:1] == "{"], run.peak_bytes

    def race(self, *contenders: tuple, epochs: int = 1) -> list[list[dict]]:
        """For each contender and epoch, the median of each figure. Every epoch must hold every row."""
        runs = [[] for _ in contenders]
        for _ in range(min(self.bench.rounds, MOST_ROUNDS)):
            for own, arguments in zip(runs, contenders, strict=True):
                own.append(self.run(*arguments, "--epochs", epochs)[0])
                assert [record["rows"] for record in own[-1]] == [self.rows] * epochs, arguments
        return [[medians(epoch) for epoch in zip(*own, strict=True)] for own in runs]


def medians(records: tuple[dict, ...]) -> dict:
    return {key: statistics.median(record[key] for record in records) for key in records[0]}


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    command = script("slow_server", folder, DELAY_SECONDS, BYTES_A_SECOND)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            yield f"127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def streaming(bench: Bench) -> None:
    """Epochs over a store of 1 GB on S3 and HTTP, against downloading it first, LitData and Lance."""
    rows, bucket = bench.size(88, 4) * BLOCK_ROWS, bench.outputs / "served" / "bucket"
    bucket.mkdir(parents=True)
    size = write_store(bucket / "train.h5", rows)
    bench.notes.append(
        f"Remote stores: {format_size(size)} in rows of 12 KB, from a server on the same cores, with "
        f"{DELAY_SECONDS * 1000:.0f} ms a request and {BYTES_A_SECOND / 1e6:.0f} MB/s a connection."
    )
    with serve(bucket.parent) as server:
        trainer = Trainer(bench, server, rows)
        count_bytes(trainer, size)
        time_epochs(trainer, "HTTP", f"{trainer.web}/train.h5")
        ours, copy = time_epochs(trainer, "S3", f"{trainer.s3}/train.h5")
        time_with_steps(trainer, copy[0]["opening_seconds"])
        time_peers(trainer, bucket, ours)
        measure_memory(trainer, bucket)


def count_bytes(trainer: Trainer, size: int) -> None:
    bench, url = trainer.bench, f"{trainer.s3}/train.h5"
    [look], _ = trainer.run("first-rows", url)
    work = "S3, opening and reading five rows"
    bench.cost(f"{work}: fetched", look["bytes"], size, "the store", "bytes", at_most=0.01)
    bench.cost(f"{work}: round trips in sequence", look["trips"], 10, "the limit", "count", at_most=1)

    [rank], _ = trainer.run("h5pack", url, "--blocks", "--ranks", RANKS, cache=False)
    assert rank["rows"] == trainer.rows // RANKS
    work = 'S3, one rank of four, `shuffle="blocks"`, no cache: fetched'
    bench.cost(work, rank["bytes"], size / RANKS, "its share", "bytes", at_most=1.1)

    ranks, _ = trainer.run("h5pack", url, "--ranks", RANKS, ranks=range(RANKS))
    assert sum(rank["rows"] for rank in ranks) == trainer.rows
    fetched = sum(rank["bytes"] for rank in ranks)
    bench.cost("S3, four ranks on one cache: fetched", fetched, size, "the store", "bytes", at_most=1.05)


def time_epochs(trainer: Trainer, kind: str, url: str) -> tuple[list[dict], list[dict]]:
    """Gives two epochs with a true shuffle, from the URL and from a download."""
    bench = trainer.bench
    ours, copy = trainer.race(("h5pack", url), ("download", url), epochs=2)
    bench.speed(f"{kind}, the first epoch", ours[0]["seconds"], copy[0]["seconds"], DOWNLOAD, 0.8)
    bench.speed(f"{kind}, the second epoch", ours[1]["seconds"], copy[1]["seconds"], "a local file", 0.9)
    work = f"{kind}, the second epoch: fetched"
    bench.cost(work, ours[1]["bytes"], ours[0]["bytes"], "the first", "bytes", at_most=0)
    return ours, copy


def time_with_steps(trainer: Trainer, download_seconds: float) -> None:
    url = f"{trainer.s3}/train.h5"
    step = "--step", download_seconds * BATCH_ROWS / trainer.rows
    [shuffled], [in_blocks], [slowed] = trainer.race(
        ("h5pack", url, *step), ("h5pack", url, "--blocks", *step), ("download", url, *step)
    )
    for shuffle, epoch in {"True": shuffled, '"blocks"': in_blocks}.items():
        work = f"S3, the first epoch with steps as long as the download, `shuffle={shuffle}`"
        trainer.bench.speed(work, epoch["seconds"], slowed["seconds"], DOWNLOAD, 1.5)


def time_peers(trainer: Trainer, bucket: Path, ours: list[dict]) -> None:
    """Each of a peer's epochs counts with the settings that make it quickest."""
    litdata = [("--width", WIDTH, "--workers", workers) for workers in (0, 2)]
    peers = {
        "litdata": (write_litdata, litdata, "LitData, which shuffles chunks and rows within them", 1),
        "lance": (write_lance, [()], "Lance, with batches of neighbouring rows", None),
    }
    for name, (write, settings, against, target) in peers.items():
        if not find_spec(name):
            trainer.bench.notes.append(f"{name} is not installed, so it was left out.")
            continue
        write(bucket / name, trainer.rows)
        runs = trainer.race(*((name, f"{trainer.s3}/{name}", *each) for each in settings), epochs=2)
        shutil.rmtree(bucket / name)
        first, second = (min(run["seconds"] for run in epoch) for epoch in zip(*runs, strict=True))
        trainer.bench.speed("S3, the first epoch", ours[0]["seconds"], first, against, target)
        trainer.bench.speed("S3, the second epoch", ours[1]["seconds"], second, against)


def measure_memory(trainer: Trainer, bucket: Path) -> None:
    _, small = trainer.run("h5pack", f"{trainer.web}/train.h5", "--blocks", cache=False)
    size = write_store(trainer.bench.disk / "large.h5", 10 * trainer.rows)
    (bucket / "large.h5").symlink_to(trainer.bench.disk / "large.h5")
    [epoch], large = trainer.run("h5pack", f"{trainer.web}/large.h5", "--blocks", cache=False)
    assert epoch["rows"] == 10 * trainer.rows
    work = f'HTTP, {format_size(size)}, `shuffle="blocks"`, no cache: peak memory'
    trainer.bench.cost(work, large, small, "a tenth of the store", "bytes", at_most=1.2)
