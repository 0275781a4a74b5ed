"""From cold sources to a store on the same disk, against the disk's own speed with direct I/O."""

from __future__ import annotations

import os
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import h5py
import numpy as np

from benchmarks import data
from benchmarks.harness import Bench, Contender, Run, converter, h5pack, script
from h5pack.units import format_size

_DD = "`dd`, direct and synced"


@dataclass
class OnDisk(Contender):
    """A contender that starts with an idle disk, and with its ``inputs`` out of the page cache."""

    inputs: list[Path] = field(default_factory=list)

    def run(self, limit_seconds: float = 1800) -> Run:
        for path in self.outputs:
            path.unlink(missing_ok=True)
        os.sync()
        for path in self.inputs:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return super().run(limit_seconds)


def _from_cold(command: list[str], out: Path, folder: Path) -> OnDisk:
    return OnDisk([command], [out], inputs=list(folder.iterdir()))


def _dd(source: Path, out: Path) -> OnDisk:
    flags = "bs=16M", "iflag=direct", "oflag=direct", "conv=fsync", "status=none"
    return OnDisk([["dd", f"if={source}", f"of={out}", *flags]], [out])


def cold_sources(bench: Bench) -> None:
    """4 GB of cold pickles of 2 MB, and a merge of as much, against dd copying the store."""
    source = data.PickledShards(
        bench.disk / "pickles", bench.size(round(2000 * bench.scale), 30), (data.WIDE,)
    )
    out, copy, parts = bench.disk / "ours.h5", bench.disk / "copy", bench.disk / "parts"
    (command,) = converter(source.folder, out).commands
    ours, dd = bench.race(_from_cold(command, out, source.folder), _dd(out, copy))
    source.check(out)
    size = format_size(out.stat().st_size)
    bench.speed(f"{size} of cold pickles", ours.seconds, dd.seconds, _DD, 1.2)

    out.unlink()
    parts.mkdir()
    for index in range(4):
        converter(source.folder, parts / f"{index}.h5", "--part", f"{index}/4").run()
    command = h5pack("merge", *parts.iterdir(), "-o", out, "--quiet")
    ours, dd = bench.race(_from_cold(command, out, parts), _dd(out, copy))
    source.check(out)
    bench.speed(f"`merge` of {size} in four cold parts", ours.seconds, dd.seconds, _DD, 1.2)


def writer(bench: Bench) -> None:
    """4 GB through Writer, against direct sequential writes. Neither time includes start-up."""
    out, blocks = bench.disk / "ours.h5", bench.size(round(2000 * bench.scale), 30)
    ways = {"append": "`append` of 2 MB rows", "extend": "`extend` by 12 KB rows"}
    seconds: dict[str, list[float]] = {way: [] for way in (*ways, "direct-1", "direct-4")}
    for last in [False] * (bench.rounds - 1) + [True]:
        for way, times in seconds.items():
            times.append(float(OnDisk([script("write_blocks", way, blocks, out)], [out]).run().stdout))
            if last and way in ways:
                _check_blocks(out, blocks)
    medians = {way: statistics.median(times) for way, times in seconds.items()}
    direct = min(medians["direct-1"], medians["direct-4"])
    for way, work in ways.items():
        work = f"`Writer`, {format_size(out.stat().st_size)}, {work}"
        bench.speed(work, medians[way], direct, "direct writes", 0.8)


def _check_blocks(path: Path, blocks: int) -> None:
    with h5py.File(path) as file:
        rows = len(file["data"]) // blocks
        wanted = file["data"][:rows].reshape(-1)
        for number in range(blocks):
            wanted[0] = number
            assert np.array_equal(file["data"][number * rows : (number + 1) * rows].reshape(-1), wanted)


def disk_threads(bench: Bench) -> None:
    """The busiest of 16 threads' share of the CPU time, from cold pickles of 74 MB to the disk."""
    count, shape = bench.size(round(24 * bench.scale), 2), (bench.size(9250, 1250), 1000)
    source, out = data.PickledShards(bench.disk / "pickles", count, shape), bench.disk / "ours.h5"
    (command,) = converter(source.folder, out, "--memory", "4G", "--workers", 16).commands
    contender = _from_cold(script("thread_times", *command), out, source.folder)
    runs = [contender.run().stdout.split() for _ in range(bench.rounds)]
    source.check(out)
    busiest, total = np.median(np.array(runs, float), axis=0)
    work = "16 workers, large cold pickles: the busiest thread"
    bench.cost(work, busiest, total, "all", "seconds", at_most=0.15)
