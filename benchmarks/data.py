"""The inputs. Each is cut from one seeded tile at ever-changing offsets, so that it is quick to make."""

from __future__ import annotations

import io
import os
import pickle
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401 (registers the blosc filter)
import numpy as np

from benchmarks.harness import Bench

WIDE = 251_328
FILES_A_SAMPLE = 48

_STEP = 997


def cached(folder: Path, fill: Callable[[Path], None]) -> Path:
    if not folder.exists():
        partial = folder.with_name(folder.name + ".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(folder)
    return folder


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


@dataclass
class Grid:
    """CSV text in ``pieces`` runs of ``rows`` lines: a file for each, or all in one file."""

    inputs: Path
    name: str
    pieces: int
    rows: int
    columns: int = 32
    tile_rows: int = 20_011
    number_format: str = "%.6f"
    header: bool = True
    one_file: bool = False

    @cached_property
    def tile(self) -> np.ndarray:
        values = np.random.default_rng(0).normal(size=(self.tile_rows, self.columns))
        # The quotient is correctly rounded, so it is exactly what its six decimals parse to.
        return np.rint(values * 1e6) / 1e6 if self.number_format == "%.6f" else values

    @cached_property
    def _lines(self) -> list[bytes]:
        """The header, and then the tile."""
        text = io.BytesIO()
        names = ",".join(f"f{i}" for i in range(self.columns))
        np.savetxt(text, self.tile, self.number_format, ",", header=names, comments="")
        return text.getvalue().splitlines(keepends=True)

    @cached_property
    def folder(self) -> Path:
        return cached(self.inputs / self.name, lambda folder: self._write(folder, self.pieces))

    @cached_property
    def tenth(self) -> Path:
        return cached(
            self.inputs / f"{self.name}-tenth", lambda folder: self._write(folder, self.pieces // 10)
        )

    def _write(self, folder: Path, pieces: int) -> None:
        header, *lines = self._lines
        lines *= 2 + self.rows // self.tile_rows
        for piece in range(pieces):
            sample, member = divmod(0 if self.one_file else piece, FILES_A_SAMPLE)
            start = piece * _STEP % self.tile_rows
            with open(folder / f"exp{sample:04}_{member:02}.csv", "ab") as file:
                file.write(header * (self.header and not file.tell()))
                file.write(b"".join(lines[start : start + self.rows]))

    def expected(self) -> Iterator[np.ndarray]:
        """The numbers, some pieces at a time."""
        step = FILES_A_SAMPLE if self.rows * self.columns < 10_000 else 1
        for first in range(0, self.pieces, step):
            starts = np.arange(first, min(first + step, self.pieces)) * _STEP
            yield self.tile[(starts[:, None] + np.arange(self.rows)).ravel() % self.tile_rows]

    def check(self, path: Path, *, exact: bool = True) -> None:
        """Compare every number. pandas does not round correctly, so peers are given a tolerance."""
        with h5py.File(path) as file:
            data, start = file["data"], 0
            row_size = int(np.prod(data.shape[1:]))
            for wanted in self.expected():
                found = data[start : start + wanted.size // row_size].reshape(wanted.shape)
                same = np.array_equal(found, wanted) or (
                    not exact and np.allclose(found, wanted, 1e-12, 1e-15)
                )
                assert same, f"{path} has wrong values from row {start}"
                start += wanted.size // row_size
            assert start == len(data), f"{path} has rows to spare"


class MixedTable(Grid):
    """Number columns, then a short text, a longer one that is sometimes quoted, and a time."""

    @cached_property
    def _lines(self) -> list[bytes]:
        rng = np.random.default_rng(1)
        cities = ["Oslo", "Lagos", "São Paulo", "Kyoto", "Wellington", "Montréal"]
        words = ["late", "cold", "sensor", "replaced", "door", "open", "checked", "again", "fine"]
        times = np.datetime64("2024-01-01T00:00:00") + rng.integers(0, 10**8, self.tile_rows)
        lines = [",".join([*(f"f{i}" for i in range(self.columns)), "city", "note", "when"])]
        for row, (numbers, when) in enumerate(zip(self.tile.tolist(), times, strict=True)):
            note = " ".join(words[i] for i in rng.integers(0, len(words), 1 + row % 4))
            note = note if row % 20 else f'"{note}, see log"'
            lines.append(
                ",".join([*(f"{n:.6f}" for n in numbers), cities[row % len(cities)], note, str(when)])
            )
        return [f"{line}\n".encode() for line in lines]


def shards(bench: Bench, name: str = "shards", **changes) -> Grid:
    """1 GB of 32 columns with six decimals, in 100 files."""
    shape = {
        "pieces": bench.size(100, 10),
        "rows": bench.size(32_900, 900),
        "tile_rows": bench.size(20_011, 503),
    }
    return Grid(bench.inputs, name, **{**shape, **changes})


def small_files(bench: Bench, name: str, pieces: int) -> Grid:
    return shards(bench, name, pieces=pieces, rows=27, header=False)


@dataclass
class Pickles:
    """Each is 251,328 float64 of a random walk in steps that are whole sixteenths."""

    inputs: Path
    count: int

    @cached_property
    def _walk(self) -> np.ndarray:
        return np.rint(np.random.default_rng(0).normal(size=WIDE + _STEP * self.count).cumsum() * 16) / 16

    def row(self, number: int) -> np.ndarray:
        return self._walk[number * _STEP :][:WIDE]

    @cached_property
    def folder(self) -> Path:
        def fill(folder: Path) -> None:
            for number in range(self.count):
                (folder / f"{number:04}.pkl").write_bytes(pickle.dumps(self.row(number), 4))

        return cached(self.inputs / "pickles", fill)

    def links(self, folder: Path, count: int) -> Path:
        """A folder of ``count`` files that take no room: the pickles, over and over."""
        folder.mkdir()
        for number in range(count):
            os.link(self.folder / f"{number % self.count:04}.pkl", folder / f"{number:05}.pkl")
        return folder

    def check(self, path: Path, rows: int, *, step: int = 1) -> None:
        with h5py.File(path) as file:
            data = file["data"]
            assert data.shape == (rows, WIDE), f"{path} has the shape {data.shape}"
            for number in range(rows - 1, -1, -step):
                assert np.array_equal(data[number], self.row(number % self.count)), f"{path}: row {number}"


@dataclass
class PickledShards:
    """``count`` pickles of random float64 of one shape, each as ``wrap`` makes it."""

    path: Path
    count: int
    shape: tuple[int, ...]
    wrap: Callable[[np.ndarray], object] = np.asarray

    @cached_property
    def _tile(self) -> np.ndarray:
        return np.random.default_rng(0).normal(size=prod(self.shape) + self.count)

    def shard(self, number: int) -> np.ndarray:
        return self._tile[number : number + prod(self.shape)].reshape(self.shape)

    @cached_property
    def folder(self) -> Path:
        def fill(folder: Path) -> None:
            for number in range(self.count):
                (folder / f"{number:05}.pkl").write_bytes(pickle.dumps(self.wrap(self.shard(number)), 4))

        return cached(self.path, fill)

    def check(self, path: Path) -> None:
        rows, step = prod(self.shape[:-1]), max(1, 1_000_000 // prod(self.shape))
        with h5py.File(path) as file:
            stored = file["data"]
            assert stored.shape == (self.count * rows, self.shape[-1]), f"{path} has the shape {stored.shape}"
            for first in range(0, self.count, step):
                wanted = np.vstack([self.shard(n) for n in range(first, min(first + step, self.count))])
                found = stored[first * rows : (first + step) * rows]
                assert np.array_equal(found, wanted), f"{path} has wrong values from shard {first}"


def large_pickles(bench: Bench) -> PickledShards:
    """1.8 GB in 24 pickles."""
    return PickledShards(bench.inputs / "large-pickles", bench.size(24, 2), (bench.size(9250, 1250), 1000))


def pickles(bench: Bench) -> Pickles:
    return Pickles(bench.inputs, bench.size(1000, 20))
