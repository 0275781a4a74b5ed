"""Random reads against the alternatives: ``python -m benchmarks.read [--quick]``.

Every reader gets the same float32 rows and the same batches, and its first batch is compared with the data.
Readers take turns, and each is given the best of its rounds. h5pack checks checksums; the others have none.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

import h5pack

SIZES = {"128 B": (32, 256), "12 KB": (3000, 64), "640 KB": (160_000, 32)}  # values a row, rows a batch
OVER_H5PY = {"128 B": 15, "12 KB": 4, "640 KB": 1.3}
# Against `take` in memory: an epoch of `batches`, and one of the torch loader.
OF_TAKE = {"128 B": (0.7, 0.6), "12 KB": (0.8, 0.7), "640 KB": (0.8, 0.7)}
BLOSC = hdf5plugin.Blosc("lz4", 5, hdf5plugin.Blosc.SHUFFLE)

Read = Callable[[np.ndarray], np.ndarray]


@dataclass
class Line:
    """Rates are rows a second."""

    case: str
    ours: float
    peer: str
    theirs: float
    target: float | None = None

    def __str__(self) -> str:
        ratio = self.ours / self.theirs
        target, result = "", ""
        if self.target is not None:
            target, result = f"{self.target:g}x", "met" if ratio >= self.target else "missed"
        ours, theirs = (f"{rate:,.0f}" for rate in (self.ours, self.theirs))
        return f"| {self.case} | {ours} | {self.peer} | {theirs} | {ratio:.2f}x | {target} | {result} |"


class Bench:
    def __init__(self, folder: Path, quick: bool) -> None:
        self.folder = folder
        self.nbytes = (48 if quick else 256) << 20
        self.seconds = 0.03 if quick else 0.1
        self.chunks = 50_000 if quick else 1_000_000
        self.random = np.random.default_rng(0)

    def make_rows(self, width: int) -> np.ndarray:
        """Noise with the precision of a 12-bit sensor, which blosc shrinks by about a third."""
        values = self.random.standard_normal((self.nbytes // (4 * width), width), np.float32)
        values *= 256
        return np.rint(values, out=values) / np.float32(256)

    def make_batches(self, rows: int, size: int) -> list[np.ndarray]:
        return list(self.random.permutation(rows)[: rows // size * size].reshape(-1, size))

    def race(self, readers: dict[str, Read], batches: list[np.ndarray], truth: Read) -> dict[str, float]:
        for name, read in readers.items():
            assert np.array_equal(read(batches[0]), truth(batches[0])), name
        self.warm()
        rates = dict.fromkeys(readers, 0.0)
        endless = cycle(batches)
        for _ in range(5):
            for name, read in readers.items():
                rates[name] = max(rates[name], self.rate(read, endless))
        return rates

    def rate(self, read: Read, batches: Iterator[np.ndarray]) -> float:
        rows, start = 0, time.perf_counter()
        for batch in batches:
            rows += len(read(batch))
            if time.perf_counter() - start > self.seconds:
                break
        return rows / (time.perf_counter() - start)

    def write_store(self, name: str, data: np.ndarray, compression: str) -> Path:
        with h5pack.Writer(self.folder / name, compression=compression) as writer:
            for piece in np.array_split(data, 32):
                writer.extend(piece)
        return self.folder / name

    def flush(self) -> None:
        """Pages must be on disk to be dropped from the cache, and writing them would disturb a race."""
        for path in (*self.folder.glob("*.h5"), *self.folder.glob("*.npy")):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        self.warm()

    def warm(self) -> None:
        """Read every file, in case the system has let some of it go."""
        for path in filter(Path.is_file, self.folder.rglob("*")):
            with open(path, "rb", buffering=0) as file:
                while file.read(1 << 20):
                    pass

    def clear(self) -> None:
        shutil.rmtree(self.folder)
        self.folder.mkdir()


def whole_epoch(read: Read, batches: list[np.ndarray]) -> float:
    start = time.perf_counter()
    return sum(len(read(batch)) for batch in batches) / (time.perf_counter() - start)


def iterate(batches: Callable[[], Iterable[dict]]) -> float:
    start = time.perf_counter()
    return sum(len(batch["data"]) for batch in batches()) / (time.perf_counter() - start)


def best_of(rounds: int, epochs: dict[str, Callable[[], float]]) -> dict[str, float]:
    rates = np.max([[epoch() for epoch in epochs.values()] for _ in range(rounds)], axis=0)
    return dict(zip(epochs, rates.tolist(), strict=True))


def h5py_readers(name: str, dataset: h5py.Dataset) -> dict[str, Read]:
    def by_sorting(rows: np.ndarray) -> np.ndarray:
        order = rows.argsort()
        out = np.empty((len(rows), *dataset.shape[1:]), np.float32)
        out[order] = dataset[rows[order]]
        return out

    def by_loop(rows: np.ndarray) -> np.ndarray:
        out = np.empty((len(rows), *dataset.shape[1:]), np.float32)
        for position, row in enumerate(rows.tolist()):
            out[position] = dataset[row]
        return out

    return {f"h5py ({name}, sorted index)": by_sorting, f"h5py ({name}, row loop)": by_loop}


def other_formats(folder: Path, data: np.ndarray, chunks: tuple[int, ...]) -> dict[str, Read]:
    """Lance and Zarr, uncompressed, where they are installed."""
    readers: dict[str, Read] = {}
    width = data.shape[1]
    with suppress(ImportError):
        import lance
        import pyarrow as pa

        column = pa.FixedSizeListArray.from_arrays(pa.array(data.reshape(-1)), width)
        table = lance.write_dataset(pa.table({"data": column}), str(folder / "rows.lance"))
        readers["Lance take"] = lambda rows: (
            table.take(rows).column(0).combine_chunks().flatten().to_numpy().reshape(-1, width)
        )
    with suppress(ImportError):
        import zarr

        array = zarr.create_array(str(folder / "rows.zarr"), data=data, chunks=chunks, compressors=None)
        readers["Zarr"] = lambda rows: array.oindex[rows]
    if absent := {"Lance take", "Zarr"} - readers.keys():
        print(f"not installed, so not measured: {', '.join(sorted(absent))}", file=sys.stderr)
    return readers


def best_h5py(rates: dict[str, float]) -> tuple[str, float]:
    return max(((name, rate) for name, rate in rates.items() if "h5py" in name), key=lambda pair: pair[1])


def uncompressed(bench: Bench, label: str, data: np.ndarray, size: int) -> Iterator[Line]:
    batches = bench.make_batches(len(data), size)
    path = bench.write_store("plain.h5", data, "none")
    np.save(bench.folder / "rows.npy", data)
    with h5py.File(path) as ours, h5py.File(bench.folder / "h5py.h5", "w") as file:
        chunks = ours["data"].chunks
        file["contiguous"] = data
        file.create_dataset("chunked", data=data, chunks=chunks)
    others = other_formats(bench.folder, data, chunks)
    bench.flush()
    with h5pack.open(path) as store, h5py.File(bench.folder / "h5py.h5", rdcc_nbytes=0) as file:
        mapped = np.load(bench.folder / "rows.npy", mmap_mode="r")
        readers = {"h5pack": lambda rows: store[rows]["data"], "np.memmap": mapped.__getitem__}
        for name in readers:
            whole_epoch(readers[name], batches)
        for name in file:
            readers |= h5py_readers(name, file[name])
        rates = bench.race(readers | others, batches, data.__getitem__)
    del mapped, readers
    case = f"{label}, uncompressed"
    yield Line(case, rates["h5pack"], "np.memmap", rates["np.memmap"], 0.5)
    yield Line(case, rates["h5pack"], *best_h5py(rates), OVER_H5PY[label])
    yield from (Line(case, rates["h5pack"], name, rates[name], 1) for name in others)
    yield first_epoch(bench, case, batches)
    yield from later_epochs(bench, label, data, batches)
    yield from from_disk(bench, case, batches)


def first_epoch(bench: Bench, case: str, batches: list[np.ndarray]) -> Line:
    """Each round opens the file anew, so no page is mapped and no chunk has been checked."""

    def ours() -> float:
        with h5pack.open(bench.folder / "plain.h5") as store:
            return whole_epoch(lambda rows: store[rows]["data"], batches)

    def mapped() -> float:
        return whole_epoch(np.load(bench.folder / "rows.npy", mmap_mode="r").__getitem__, batches)

    rates = best_of(5, {"h5pack": ours, "np.memmap": mapped})
    return Line(f"{case}, first epoch", rates["h5pack"], "np.memmap, first epoch", rates["np.memmap"], 0.7)


def later_epochs(bench: Bench, label: str, data: np.ndarray, batches: list[np.ndarray]) -> Iterator[Line]:
    """h5pack works out its order as it goes. `take` is handed one, or else shuffles with NumPy."""
    size = len(batches[0])

    def shuffle_and_take() -> Iterator[dict]:
        return ({"data": data.take(rows, axis=0)} for rows in bench.make_batches(len(data), size))

    with h5pack.open(bench.folder / "plain.h5") as store:
        shuffled = partial(store.batches, size, shuffle=True, epoch=1)
        for batch, rows in shuffled(with_index=True):
            assert np.array_equal(batch["data"], data[rows])
        epochs = {
            "take": partial(whole_epoch, lambda rows: data.take(rows, axis=0), batches),
            "shuffle": partial(iterate, shuffle_and_take),
            "`batches`": partial(iterate, shuffled),
        }
        try:
            from h5pack.torch import loader
        except ImportError:
            print("not installed, so not measured: torch", file=sys.stderr)
        else:
            epochs["`loader`"] = partial(iterate, partial(loader, store, size, shuffle=True))
        rates = best_of(5, epochs)
    for name, target in zip(("`batches`", "`loader`"), OF_TAKE[label], strict=True):
        if name in rates:
            case = f"{label}, uncompressed, later epoch by {name}"
            yield Line(case, rates[name], "`take` in memory", rates["take"], target)
            yield Line(case, rates[name], "`permutation` and `take`", rates["shuffle"])


def from_disk(bench: Bench, case: str, batches: list[np.ndarray]) -> Iterator[Line]:
    """One batch at a time, each after the file has been dropped from the page cache."""
    if not hasattr(os, "posix_fadvise"):
        return

    def measure(name: str, opener: Callable[[Path, ExitStack], Read]) -> float:
        seconds, taken = [], batches[:5]
        for batch in taken:
            with ExitStack() as stack:
                read = opener(bench.folder / name, stack)
                with open(bench.folder / name, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                start = time.perf_counter()
                read(batch)
                seconds.append(time.perf_counter() - start)
            del read  # pages that are still mapped cannot be dropped
        return len(taken[0]) / float(np.median(seconds))

    def open_h5py(path: Path, stack: ExitStack) -> Read:
        return h5py_readers("", stack.enter_context(h5py.File(path))["contiguous"])["h5py (, row loop)"]

    ours = measure("plain.h5", lambda path, stack: stack.enter_context(h5pack.open(path))["data"].__getitem__)
    mapped = measure("rows.npy", lambda path, _: np.load(path, mmap_mode="r").__getitem__)
    yield Line(f"{case}, from disk", ours, "np.memmap, from disk", mapped)
    yield Line(f"{case}, from disk", ours, "h5py (contiguous), from disk", measure("h5py.h5", open_h5py))


def compressed(bench: Bench, label: str, data: np.ndarray, size: int) -> Iterator[Line]:
    batches = bench.make_batches(len(data), size)
    path = bench.write_store("blosc.h5", data, "blosc")
    with h5py.File(path) as ours, h5py.File(bench.folder / "h5py-blosc.h5", "w") as file:
        file.create_dataset("data", data=data, chunks=ours["data"].chunks, **BLOSC)
    bench.flush()
    with h5pack.open(path) as store, h5py.File(bench.folder / "h5py-blosc.h5") as file:
        chunks = len(data) // file["data"].chunks[0]
        readers = {"h5pack": lambda rows: store[rows]["data"]}
        # By then nearly every chunk has been checked, and the rest of the epoch is like any other.
        first = whole_epoch(readers["h5pack"], list(islice(batches, 4 * chunks // size)))
        rates = bench.race(readers | h5py_readers("same chunks", file["data"]), batches, data.__getitem__)
        yield Line(f"{label}, blosc", rates["h5pack"], *best_h5py(rates), 3)
        yield Line(f"{label}, blosc, first use of chunks", first, *best_h5py(rates))
        if label == "128 B":
            blocks = iterate(partial(store.batches, size, shuffle="blocks", epoch=1))
            yield Line(f'{label}, blosc, `shuffle="blocks"`', blocks, *best_h5py(rates), 20)


def uneven_groups(bench: Bench) -> Iterator[Line]:
    data = bench.make_rows(3000)
    labels = np.arange(len(data))
    edges = np.array([0, *np.sort(bench.random.choice(len(data) - 1, 124, replace=False) + 1), len(data)])
    with h5py.File(bench.folder / "groups.h5", "w") as file:
        for number in range(125):
            rows = slice(edges[number], edges[number + 1])
            file[f"grp{number}/x"], file[f"grp{number}/y"] = data[rows], labels[rows]
    bench.flush()
    path, batches = bench.folder / "groups.h5", bench.make_batches(len(data), 64)
    with h5pack.open(path, group="grp*") as store, h5py.File(path) as file:
        cached = [(file[f"grp{number}/x"], file[f"grp{number}/y"]) for number in range(125)]

        def by_loop(rows: np.ndarray) -> np.ndarray:
            x, y = np.empty((len(rows), 3000), np.float32), np.empty(len(rows), np.int64)
            groups = edges.searchsorted(rows, side="right") - 1
            for n, (group, row) in enumerate(
                zip(groups.tolist(), (rows - edges[groups]).tolist(), strict=True)
            ):
                x[n], y[n] = cached[group][0][row], cached[group][1][row]
            return x

        readers = {"h5pack": lambda rows: store[rows]["x"], "h5py": by_loop}
        whole_epoch(readers["h5pack"], batches)
        rates = bench.race(readers, batches, data.__getitem__)
    yield Line("125 uneven groups, 12 KB", rates["h5pack"], "h5py, cached datasets", rates["h5py"], 3)


def signal_windows(bench: Bench) -> Iterator[Line]:
    data = bench.make_rows(3000).reshape(-1, 1000, 3)
    names = [f"site{a}/day{b}/run{c}" for a in range(4) for b in range(5) for c in range(5)]
    parts = np.array_split(data, len(names))
    places = [(name, 1000 * n) for name, part in zip(names, parts, strict=True) for n in range(len(part))]
    path, batches = bench.folder / "signals.h5", bench.make_batches(len(data), 64)
    with h5py.File(path, "w") as file:
        for name, part in zip(names, parts, strict=True):
            file[f"{name}/data"] = part.reshape(-1, 3).T
    bench.flush()
    with h5pack.open(path, group="*/*/*", fields=["data"], axis=1) as store, h5py.File(path) as file:
        windows = store.windows(1000, stride=1000)

        def by_look_up(rows: np.ndarray) -> np.ndarray:
            out = np.empty((len(rows), 3, 1000), np.float32)
            for position, row in enumerate(rows.tolist()):
                name, start = places[row]
                dataset = file[f"{name}/data"]
                for channel in range(3):
                    out[position, channel] = dataset[channel, start : start + 1000]
            return out.transpose(0, 2, 1)

        readers = {"h5pack": lambda rows: windows[rows]["data"], "h5py": by_look_up}
        whole_epoch(readers["h5pack"], batches)
        rates = bench.race(readers, batches, data.__getitem__)
    yield Line(
        "Windows of (3, T) in nested groups", rates["h5pack"], "h5py, look-up and 3 reads", rates["h5py"], 10
    )


def many_chunks(bench: Bench) -> Iterator[Line]:
    """The chunks are tiny, as only their number matters here. Rates are of the one batch."""
    path, data = bench.folder / "chunks.h5", np.arange(bench.chunks * 4, dtype=np.float32).reshape(-1, 4)
    with h5py.File(path, "w", libver=("v108", "v108")) as file:
        dataset = file.create_dataset("data", data.shape, data.dtype, chunks=(1, 4), maxshape=(None, 4))
        for start in range(0, len(data), 1000):
            dataset[start : start + 1000] = data[start : start + 1000]
    rows = bench.random.integers(len(data), size=256)

    def open_and_read(rows: np.ndarray) -> np.ndarray:
        with h5pack.open(path) as store:
            return store[rows]["data"]

    def list_chunks(rows: np.ndarray) -> np.ndarray:
        with h5py.File(path) as file:
            file["data"].id.chunk_iter(lambda chunk: None)
        return rows

    assert np.array_equal(open_and_read(rows), data[rows])
    ours, theirs = (max(whole_epoch(read, [rows]) for _ in range(2)) for read in (open_and_read, list_chunks))
    case = f"Open {bench.chunks:,} chunks and read a batch ({256_000 / ours:.0f} ms)"
    yield Line(case, ours, f"`chunk_iter` alone ({256_000 / theirs:,.0f} ms)", theirs, 10)


def run(bench: Bench) -> Iterator[Line]:
    for label, (width, size) in SIZES.items():
        data = bench.make_rows(width)
        for case in (uncompressed, compressed):
            yield from case(bench, label, data, size)
            bench.clear()
    for case in (uneven_groups, signal_windows, many_chunks):
        yield from case(bench)
        bench.clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small files: a check that it runs, no more")
    parser.add_argument("--folder", help="where to put the files; it must be on a disk, not in memory")
    arguments = parser.parse_args()
    print("| Case | h5pack, rows/s | Against | Rows/s | Ratio | Target | Result |")
    print("|---|--:|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory(prefix="h5pack-read-", dir=arguments.folder) as folder:
        for line in run(Bench(Path(folder), arguments.quick)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
