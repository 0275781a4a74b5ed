"""Pickles of every shape: speed and size for each codec, memory, start-up, and the size forecast."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import h5py
import numpy as np

from benchmarks import data
from benchmarks.harness import Bench, Contender, converter, h5pack, script
from h5pack.scheduler import DEFAULT_MEMORY
from h5pack.units import parse_size

MEMORY_BYTES = parse_size(DEFAULT_MEMORY, "--memory")
_OVERHEAD_BYTES = 250_000_000
#: How much more memory ten times the input may take and still count as flat.
_FLAT = 1.2


def check_forecast(bench: Bench, work: str, source: Path, out: Path, *flags) -> None:
    """Compare what ``--dry-run`` foresees with the store that is at ``out``."""
    dry = converter(source, out.with_name("forecast.h5"), "--dry-run", "--json", *flags).run()
    foreseen, size = json.loads(dry.stdout)["forecast"]["bytes"], out.stat().st_size
    bench.cost(
        f"{work}: size forecast", foreseen, size, "the real size", "bytes", at_least=0.85, at_most=1.15
    )


def pickles(bench: Bench) -> None:
    """1,000 pickles of 251,328 float64 with each codec, against tuned h5py; sizes and their forecasts."""
    source = data.pickles(bench)
    ours_path, peer_path = bench.outputs / "ours.h5", bench.outputs / "peer.h5"
    for codec, target, share in (("none", 1.4, 1), ("blosc", 2, 1), ("gzip", 10, 20)):
        count, work = source.count // share, f"{source.count:,} pickles, {codec}"
        ours, peer = bench.race(
            converter(source.folder, ours_path, "--compression", codec),
            Contender(
                [script("pickle_peer", codec, source.folder, count, peer_path)], [peer_path], 1 / share
            ),
        )
        source.check(ours_path, source.count, step=7 if codec == "gzip" else 1)
        source.check(peer_path, count, step=7)
        against = "h5py" if share == 1 else f"h5py (scaled from 1/{share})"
        bench.speed(work, ours.seconds, peer.seconds, against, target, chart=work)
        if share == 1:
            sizes = ours_path.stat().st_size, peer_path.stat().st_size
            bench.cost(f"{work}: file size", *sizes, "h5py", "bytes", at_most=1.1)
        else:  # rows differ in how well they compress, so the same rows are compared
            fewer = bench.outputs / "fewer.h5"
            converter(source.links(bench.outputs / "fewer", count), fewer, "--compression", codec).run()
            sizes = fewer.stat().st_size, peer_path.stat().st_size
            bench.cost(f"{count} pickles, {codec}: file size", *sizes, "h5py", "bytes", at_most=1.1)
        _check_peak(bench, work, ours.peak_bytes, 8 * data.WIDE)
        check_forecast(bench, work, source.folder, ours_path, "--compression", codec)
    bench.notes.append("Every row of h5pack's stores is compared with its pickle; with gzip, every seventh.")


def small_pickles(bench: Bench) -> None:
    """60,000 pickles of 8 KB, against tuned h5py."""
    source = data.PickledShards(bench.inputs / "small-pickles", bench.size(60_000, 600), (1024,))
    _race_shards(bench, f"{source.count:,} pickles of 8 KB", source, 1.5)


def large_pickles(bench: Bench) -> None:
    """24 pickles of 74 MB, against tuned h5py."""
    source = data.large_pickles(bench)
    _race_shards(bench, f"{source.count} pickles of {source.shape[0] * 8 // 1000} MB", source, 1.4)


def frames(bench: Bench) -> None:
    """300 pickled DataFrames of 10,000 x 40, against pandas and tuned h5py."""
    import pandas as pd

    def as_frame(values: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({f"f{number}": column for number, column in enumerate(values.T)})

    source = data.PickledShards(bench.inputs / "frames", bench.size(300, 4), (10_000, 40), as_frame)
    _race_shards(bench, f"{source.count} pickled DataFrames", source, 1.4)


def _race_shards(bench: Bench, work: str, source: data.PickledShards, target: float) -> None:
    """Convert pickles, against the faster of a script with one thread and with two."""
    ours_path, peer_path = bench.outputs / "ours.h5", bench.outputs / "peer.h5"
    peers = [
        Contender([script("shard_peer", source.folder, peer_path, *how)], [peer_path])
        for how in ([], ["ahead"])
    ]
    ours, *theirs = bench.race(converter(source.folder, ours_path), *peers)
    source.check(ours_path)
    source.check(peer_path)
    bench.speed(work, ours.seconds, min(run.seconds for run in theirs), "h5py", target, chart=work)
    sizes = ours_path.stat().st_size, peer_path.stat().st_size
    bench.cost(f"{work}: file size", *sizes, "h5py", "bytes", at_most=1.1)
    _check_peak(bench, work, ours.peak_bytes, 8 * source.shape[-1])


def _check_peak(bench: Bench, work: str, peak_bytes: int, largest_bytes: int) -> None:
    allowed = MEMORY_BYTES + _OVERHEAD_BYTES + largest_bytes
    bench.cost(f"{work}: peak memory", peak_bytes, allowed, "--memory + 250 MB + a row", "bytes", at_most=1)


def memory(bench: Bench) -> None:
    """Peak memory at ten times the input, for convert and for Writer."""
    source, out = data.pickles(bench), bench.outputs / "ours.h5"
    many = source.links(bench.outputs / "links", 10 * source.count)
    once, tenfold = (converter(each, out, "--compression", "blosc").run() for each in (source.folder, many))
    source.check(out, 10 * source.count, step=101)
    work = f"{10 * source.count:,} pickles, blosc"
    _check_peak(bench, work, tenfold.peak_bytes, 8 * data.WIDE)
    bench.cost(f"{work}: peak memory", tenfold.peak_bytes, once.peak_bytes, "a tenth", "bytes", at_most=_FLAT)

    rows = bench.size(2000, 40)
    once, tenfold = (Contender([script("write_patches", n, out)], [out]).run() for n in (rows // 10, rows))
    with h5py.File(out) as file:
        assert file["y"][:].tolist() == list(range(rows))
        assert (file["x"][rows - 1] == file["x"][0] + (rows - 1) % 7).all()
    work = f"Writer, {rows:,} rows of (60, 44, 257) float32"
    _check_peak(bench, work, tenfold.peak_bytes, 60 * 44 * 257 * 4)
    bench.cost(f"{work}: peak memory", tenfold.peak_bytes, once.peak_bytes, "a tenth", "bytes", at_most=_FLAT)


def startup(bench: Bench) -> None:
    """h5pack --help, against importing click."""
    contenders = Contender([h5pack("--help")]), Contender([[sys.executable, "-c", "import click"]])
    ours, click = bench.race(*contenders, rounds=5 * bench.rounds)
    bench.cost("`h5pack --help`", ours.seconds, click.seconds, "`import click`", "seconds", at_most=2)
