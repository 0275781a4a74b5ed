"""Workers, parts and merging, shuffling beyond memory, slow servers, and millions of paths."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

from benchmarks import data
from benchmarks.arrays import MEMORY_BYTES
from benchmarks.harness import Bench, Contender, converter, h5pack, script
from h5pack.units import MIB, format_size

_DELAY_SECONDS = 0.02
_SAMPLES_A_SECOND = 500


def workers(bench: Bench) -> None:
    """Two workers, and two parts side by side, against one worker; merging, against copying."""
    grid, out = data.shards(bench), bench.outputs / "ours.h5"
    parts = [bench.outputs / f"part{index}.h5" for index in range(2)]
    halves = [converter(grid.folder, p, "--part", f"{i}/2", "--workers", 1) for i, p in enumerate(parts)]
    one, two, side_by_side = bench.race(
        converter(grid.folder, out, "--workers", 1),
        converter(grid.folder, out, "--workers", 2),
        Contender([half.commands[0] for half in halves], parts),
    )
    grid.check(out)
    bench.speed("CSV shards, two workers", two.seconds, one.seconds, "one worker", 1.7)
    bench.speed("CSV shards, two parts side by side", side_by_side.seconds, one.seconds, "one worker", 1.6)

    copy_path = bench.outputs / "copy"
    merge, copy = bench.race(
        Contender([h5pack("merge", *parts, "-o", out, "--quiet")], [out]),
        Contender([script("copy_bytes", copy_path, *parts)], [copy_path]),
    )
    grid.check(out)
    work = f"Merging {format_size(out.stat().st_size)} of parts"
    bench.speed(work, merge.seconds, copy.seconds, "copying them", 0.7)


def many_workers(bench: Bench) -> None:
    """With 16 workers: the busiest thread's share of the CPU time, and the share spent under the GIL."""
    out, profile = bench.outputs / "ours.h5", bench.outputs / "profile.txt"
    for work, folder, *flags in (
        ("CSV shards", data.shards(bench, "shards-2gb", pieces=bench.size(200, 10)).folder),
        ("blosc pickles", data.pickles(bench).folder, "--compression", "blosc"),
        ("large pickles", data.large_pickles(bench).folder),
    ):
        (command,) = converter(folder, out, *flags, "--memory", "4G", "--workers", 16).commands
        runs = [Contender([script("thread_times", *command)], [out]).run() for _ in range(bench.rounds)]
        busiest, total = np.median([list(map(float, run.stdout.split())) for run in runs], axis=0)
        bench.cost(f"16 workers, {work}: the busiest thread", busiest, total, "all", "seconds", at_most=0.2)

        # With fewer cores than workers, a thread can lose its core while it holds the GIL. One worker cannot.
        spy = [Path(sys.executable).with_name("py-spy"), "record", "-r", _SAMPLES_A_SECOND, "-f", "raw"]
        spy = [*map(str, spy), "-o", str(profile), "--gil", "--nonblocking", "--", *command[:-1], "1"]
        whole = Contender([spy], [out]).run().seconds
        held = sum(int(line.rpartition(" ")[2]) for line in profile.read_text().splitlines())
        work = f"One worker, {work}: under the GIL"
        bench.cost(work, held / _SAMPLES_A_SECOND, whole, "the run", "seconds", at_most=0.2)


def shuffle(bench: Bench) -> None:
    """--shuffle on data ten times --memory, with narrow rows and with wide ones."""
    grid, pickles = data.shards(bench), data.pickles(bench)
    for name, folder, nbytes in (
        ("CSV shards", grid.folder, 8 * grid.pieces * grid.rows * grid.columns),
        ("pickles", pickles.folder, 8 * pickles.count * data.WIDE),
    ):
        memory = max(MIB, nbytes // 10)
        plain_path, shuffled_path = bench.outputs / "plain.h5", bench.outputs / "shuffled.h5"
        plain, shuffled = bench.race(
            converter(folder, plain_path, "--memory", memory),
            converter(folder, shuffled_path, "--memory", memory, "--shuffle"),
        )
        _check_shuffled(plain_path, shuffled_path)
        work = f"Shuffling {format_size(nbytes)} from {name} in {format_size(memory)} of memory"
        bench.speed(work, shuffled.seconds, plain.seconds, "a plain run", 0.33)


def _check_shuffled(plain: Path, shuffled: Path) -> None:
    """The same rows in another order, judged by the sum of each row's bits."""
    sums = []
    for path in (plain, shuffled):
        with h5py.File(path) as file:
            rows = file["data"]
            step = max(1, MIB // rows.shape[1])
            blocks = (rows[start : start + step] for start in range(0, len(rows), step))
            sums.append(np.concatenate([block.view(np.uint64).sum(axis=1) for block in blocks]))
    assert not np.array_equal(*sums) and np.array_equal(*map(np.sort, sums)), "the shuffle is wrong"


def remote(bench: Bench) -> None:
    """2,000 small files from a server on loopback that delays each request by 20 ms."""
    grid, out = data.small_files(bench, "remote", bench.size(2000, 100)), bench.outputs / "ours.h5"
    with subprocess.Popen(
        script("slow_server", grid.folder, _DELAY_SECONDS), stdout=subprocess.PIPE
    ) as server:
        try:
            port = int(server.stdout.readline())
            names = sorted(os.listdir(grid.folder))[::20]
            ours, peer = bench.race(
                converter(f"http://127.0.0.1:{port}/", out),
                Contender([script("fetch_each", port, *names)], fraction=len(names) / grid.pieces),
            )
        finally:
            server.kill()
    grid.check(out)
    work = f"{grid.pieces:,} remote files, 20 ms a request"
    bench.speed(work, ours.seconds, peer.seconds, "fetching them one by one (scaled from 1/20)", 8)


def planning(bench: Bench) -> None:
    """A dry run over 2.4 million files in one folder, 48 to a sample."""
    count, folder = bench.size(2_400_000, 4800), bench.outputs / "millions"
    folder.mkdir()
    text = next(data.small_files(bench, "one-small-file", 1).folder.iterdir()).read_bytes()
    descriptor = os.open(folder, os.O_RDONLY)
    for number in range(count):
        name = "experiment{}_sensor{}.csv".format(*divmod(number, data.FILES_A_SAMPLE))
        if number % 48_000 == 0:  # some file systems allow only 65,000 links to a file
            (folder / (original := name)).write_bytes(text)
        else:
            os.link(original, name, src_dir_fd=descriptor, dst_dir_fd=descriptor)
    os.close(descriptor)
    flags = "--sample-key", r"experiment(\d+)_", "--dry-run", "--json"
    run = converter(folder, bench.outputs / "ours.h5", *flags).run()
    assert json.loads(run.stdout)["files"] == count
    work = f"Planning {count:,} paths (a dry run of {run.seconds:.0f} s): peak memory"
    bench.cost(work, run.peak_bytes, MEMORY_BYTES, "the default --memory", "bytes", at_most=1)
