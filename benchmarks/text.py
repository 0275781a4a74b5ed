"""CSV in its usual shapes, against the fastest of several tuned scripts."""

from __future__ import annotations

import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import h5py
import imagecodecs
import numpy as np

import h5pack
from benchmarks import data
from benchmarks.arrays import check_forecast
from benchmarks.harness import Bench, Contender, converter, script
from h5pack.units import format_size

PEERS = {
    "polars": "polars",
    "polars-scan": "polars (scan)",
    "pyarrow": "pyarrow",
    "pandas": "pandas",
    "loadtxt": "np.loadtxt",
}
#: A peer is given up on at this many times the best screening time so far.
_HOPELESS = 2.5


class _Gzipped(data.Grid):
    """Each file is compressed at gzip's default level."""

    def _write(self, folder: Path, pieces: int) -> None:
        def compress(path: Path) -> None:
            path.with_suffix(".csv.gz").write_bytes(imagecodecs.gzip_encode(path.read_bytes(), level=6))
            path.unlink()

        super()._write(folder, pieces)
        with ThreadPoolExecutor() as pool:
            list(pool.map(compress, list(folder.iterdir())))


def _peer(name: str, grid: data.Grid, out: Path, *flags, tenth: bool = False) -> Contender:
    command = script("csv_peer", name, grid.tenth if tenth else grid.folder, out, *flags)
    return Contender([command + ["--header"] * grid.header], [out], 0.1 if tenth else 1)


def _fastest(bench: Bench, grid: data.Grid, names: list[str], *flags) -> str:
    """Try each peer once on a tenth of the data."""
    times, outcomes, limit = {}, [], 60.0
    for name in names:
        try:
            run = _peer(name, grid, bench.outputs / "screen.h5", *flags, tenth=True).run(limit)
        except TimeoutError as error:
            outcomes.append(f"{PEERS[name]} {error} on the tenth")
            continue
        times[name] = run.seconds
        outcomes.append(f"{PEERS[name]} {run.seconds:.1f} s")
        limit = min(limit, 3 + _HOPELESS * float(run.stdout))
    bench.notes.append(f"Peers on {grid.name}, scaled from a tenth of the data: {'; '.join(outcomes)}.")
    return min(times, key=times.__getitem__)


def _against_fastest(bench: Bench, grid: data.Grid, work: str, target: float, names=tuple(PEERS)) -> float:
    work = f"{format_size(data.folder_bytes(grid.folder))} {work}"
    name = _fastest(bench, grid, list(names))
    ours_path, peer_path = bench.outputs / "ours.h5", bench.outputs / "peer.h5"
    ours, peer = bench.race(converter(grid.folder, ours_path), _peer(name, grid, peer_path))
    grid.check(ours_path)
    grid.check(peer_path, exact=False)
    bench.speed(work, ours.seconds, peer.seconds, PEERS[name], target, chart=work)
    return ours.seconds


def shards(bench: Bench) -> None:
    """1 GB of 32-column CSV shards; also against pandas.HDFStore, and the size forecast."""
    grid = data.shards(bench)
    seconds = _against_fastest(bench, grid, "of CSV shards, 32 columns", 2.5)
    if find_spec("tables"):
        store = _peer("hdfstore", grid, bench.outputs / "peer.h5", tenth=True).run()
        bench.speed("The same", seconds, store.seconds, "pandas.HDFStore (scaled from 1/10)")
    check_forecast(bench, "CSV shards", grid.folder, bench.outputs / "ours.h5")


def one_file(bench: Bench) -> None:
    """The same as one file; also against vaex convert, if that command is on the PATH."""
    grid = data.shards(bench, "one-file", one_file=True)
    seconds = _against_fastest(bench, grid, "in one CSV file", 2.5)
    if vaex := shutil.which("vaex"):
        out = bench.outputs / "vaex.hdf5"
        run = Contender([[vaex, "convert", str(next(grid.folder.iterdir())), str(out)]], [out]).run()
        bench.speed("The same", seconds, run.seconds, "vaex convert (one run)")
    else:
        bench.notes.append("There is no vaex command on the PATH, so vaex is left out.")


def gzipped(bench: Bench) -> None:
    """The same shards, each gzipped."""
    grid = _Gzipped(**vars(data.shards(bench, "gzipped")))
    _against_fastest(bench, grid, "of gzipped CSV shards", 2)


def savetxt(bench: Bench) -> None:
    """1 GB of shards in np.savetxt's default number format."""
    grid = data.shards(bench, "savetxt", number_format="%.18e", header=False, rows=bench.size(12_250, 400))
    _against_fastest(bench, grid, "of CSV shards, %.18e", 1.8)


def wide(bench: Bench) -> None:
    """200 rows of 251,328 columns."""
    rows, columns = bench.size(200, 10), bench.size(data.WIDE, 3000)
    grid = data.Grid(bench.inputs, "wide", rows, 1, columns, tile_rows=3, header=False, one_file=True)
    _against_fastest(bench, grid, f"in {rows} rows of {columns:,} columns", 2.5, reversed(PEERS))


def mixed(bench: Bench) -> None:
    """Number, text and date columns."""
    sizes = bench.size(50, 10), bench.size(100_000, 1000)
    grid = data.MixedTable(bench.inputs, "mixed", *sizes, columns=6, tile_rows=bench.size(20_011, 503))
    _against_fastest(bench, grid, "of numbers, text and dates", 1.5, [n for n in PEERS if n != "loadtxt"])
    with h5py.File(bench.outputs / "ours.h5") as ours, h5py.File(bench.outputs / "peer.h5") as peer:
        for name in ("city/values", "city/offsets", "note/values", "note/offsets"):
            assert np.array_equal(ours[name][:], peer[name][:]), f"{name} differs"
        times = peer["when"][:].view("datetime64[us]")
    with h5pack.open(bench.outputs / "ours.h5") as store:
        assert np.array_equal(store["when"][:], times), "the times differ"


def small_files(bench: Bench) -> None:
    """48,000 files of 8 KB, 48 to a sample."""
    grid = data.small_files(bench, "small-files", bench.size(48_000, 480))
    ours_path, peer_path, joined_path = (bench.outputs / f"{name}.h5" for name in ("ours", "peer", "joined"))
    flags = "--stack", data.FILES_A_SAMPLE
    name = _fastest(bench, grid, ["pyarrow", "polars"], *flags)
    ours, peer, single, joined = bench.race(
        converter(grid.folder, ours_path, "--sample-key", r"exp(\d+)_"),
        _peer("loadtxt", grid, peer_path, *flags),
        _peer("loadtxt-single", grid, bench.outputs / "single.h5", *flags, tenth=True),
        _peer(name, grid, joined_path, *flags),
    )
    for path in (ours_path, peer_path, joined_path):
        grid.check(path, exact=path == ours_path)
    work = f"{grid.pieces:,} CSV files of 8 KB"
    bench.speed(work, ours.seconds, peer.seconds, "np.loadtxt on all cores", 6, chart=work)
    bench.speed("The same", ours.seconds, single.seconds, "np.loadtxt on one core (scaled from 1/10)", 3)
    bench.speed("The same", ours.seconds, joined.seconds, f"{PEERS[name]} on files joined in memory")


def onto_disk(bench: Bench) -> None:
    """One run onto a real disk, with fsync on both sides, beside a plain copy of as many bytes."""
    grid = data.shards(bench)
    name = _fastest(bench, grid, ["polars", "polars-scan", "pyarrow"])
    ours_path, peer_path, copy_path = (bench.disk / f"{each}.h5" for each in ("ours", "peer", "copy"))
    in_memory = bench.outputs / "ours.h5"
    converter(grid.folder, in_memory).run()
    ours, peer, copy = bench.race(
        converter(grid.folder, ours_path),
        _peer(name, grid, peer_path, "--fsync"),
        Contender([script("copy_bytes", copy_path, in_memory, "--fsync")], [copy_path]),
        rounds=1,
    )
    grid.check(ours_path)
    grid.check(peer_path, exact=False)
    bench.speed("CSV shards onto disk, with fsync (one run)", ours.seconds, peer.seconds, PEERS[name])
    bench.speed("The same", ours.seconds, copy.seconds, f"copying {format_size(copy_path.stat().st_size)}")
