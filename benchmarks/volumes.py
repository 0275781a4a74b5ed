"""Random patches of compressed volumes, against h5py and TensorStore on the same tiles."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import h5py
import numpy as np

import h5pack
from benchmarks.harness import Bench, Contender, script
from h5pack.scheduler import usable_cores

_SIDE, _BATCH, _VOLUMES = 64, 8, 4
#: How much more memory ten times the data may take and still count as flat.
_FLAT = 1.2


def _scans(side: int, count: int, *, ragged: bool = False) -> Iterator[np.ndarray]:
    """Smooth shapes under noise, in whole units, which blosc shrinks about as much as CT scans."""
    z, y, x = np.ogrid[:side, :side, :side]
    scan = np.random.default_rng(0).standard_normal((side,) * 3, np.float32) * 8
    scan += (500 * np.sin(z / 20) * np.cos(y / 31)).astype("f4") + (300 * np.sin(x / 17)).astype("f4")
    scan = scan.round()
    return (scan[(slice(number * ragged, None),) * 3] + number for number in range(count))


def _write(path: Path, scans: Iterator[np.ndarray], patches: int, *, ragged: bool = False) -> Path:
    """A store and, beside it, the rows and corners of the first patches of its shuffled epoch."""
    with h5pack.Writer(path, compression="blosc", access="patches", ragged=["volume"] * ragged) as writer:
        for number, scan in enumerate(scans):
            writer.append({"volume": scan, "row": number})
    with h5pack.open(path) as store:
        batches = store.patches((_SIDE,) * 3, stride=1).batches(_BATCH, shuffle=True, epoch=0)
        corners = [np.column_stack([b["row"], b["corner"]]) for b in islice(batches, patches // _BATCH)]
    np.save(path.with_suffix(".npy"), np.concatenate(corners))
    return path


def _write_zarr(store: Path, scans: Iterator[np.ndarray]) -> Path:
    """The same tiles, with the same compression."""
    import tensorstore

    with h5py.File(store) as file:
        layout = {"shape": file["volume"].shape, "chunks": file["volume"].chunks, "dtype": "<f4"}
    compressor = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}
    path, metadata = store.with_suffix(".zarr"), {**layout, "compressor": compressor}
    spec = {"driver": "zarr", "kvstore": f"file://{path}/", "metadata": metadata}
    volumes = tensorstore.open(spec, create=True).result()
    for number, scan in enumerate(scans):
        volumes[number] = scan
    return path


def _reader(tool: str, path: Path, processes: int = 1) -> Contender:
    corners = path.with_suffix(".npy")
    return Contender([script("random_patches", tool, path, corners, n, processes) for n in range(processes)])


def _measure(reader: Contender) -> tuple[float, float, float, float]:
    """Seconds, CPU seconds, peak memory and the sum of the patches."""
    seconds, cpu, peaks, totals = np.loadtxt(reader.run().stdout.splitlines(), ndmin=2).T
    return seconds.max(), cpu.sum(), peaks.sum(), totals.sum()


def patches(bench: Bench) -> None:
    """Random 64-cubes of float32 volumes in blosc tiles, against h5py and TensorStore; memory."""
    side, count, cores = bench.size(256, 72), bench.size(1200, 32), usable_cores()
    store = _write(bench.outputs / "fixed.h5", _scans(side, _VOLUMES), count)
    ragged = _write(bench.outputs / "ragged.h5", _scans(side, _VOLUMES, ragged=True), count, ragged=True)
    readers = {
        "ragged": _reader("h5pack", ragged),
        "h5pack": _reader("h5pack", store),
        "h5py": _reader("h5py", store),
        f"h5py in {cores} processes": _reader("h5py", store, cores),
    }
    if find_spec("tensorstore"):
        readers["TensorStore"] = _reader("tensorstore", _write_zarr(store, _scans(side, _VOLUMES)))
    rounds = [list(map(_measure, readers.values())) for _ in range(min(bench.rounds, 3))]
    medians = ([*map(statistics.median, zip(*runs, strict=True))] for runs in zip(*rounds, strict=True))
    found, work = dict(zip(readers, medians, strict=True)), f"{count} random 64-cube patches"
    seconds, cpu, _, total = found.pop("h5pack")
    bench.speed(f"{work} of ragged volumes", found.pop("ragged")[0], seconds, "volumes of one shape")
    for peer, (its_seconds, its_cpu, _, its_total) in found.items():
        assert its_total == total
        bench.speed(work, seconds, its_seconds, peer, 2.5 if peer.startswith("h5py") else None)
        bench.speed(f"{work}: CPU time", cpu, its_cpu, peer)

    side = bench.size(128, 64)
    sizes = {"": (side, 2), "as many": (side, 20), "as large": (round(side * 10 ** (1 / 3)), 2)}
    peaks = {
        name: _measure(_reader("h5pack", _write(bench.outputs / f"{n}.h5", _scans(*size), count // 4)))[2]
        for n, (name, size) in enumerate(sizes.items())
    }
    for name in list(peaks)[1:]:
        work = f"Patches of volumes ten times {name}: peak memory"
        bench.cost(work, peaks[name], peaks[""], "before", "bytes", at_most=_FLAT)
