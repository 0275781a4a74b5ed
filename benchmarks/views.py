"""Training from views of a store: selections, weights, series and padded sequences. All in this process."""

from __future__ import annotations

import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

import h5pack
from benchmarks.harness import Bench
from h5pack.units import MIB

SIZES = {"128 B": (32, 256), "12 KB": (3000, 64)}  # values a row, rows a batch
SERIES, WINDOW = 1000, 120

Epoch = Callable[[int], Iterable[dict]]


def write(path: Path, blocks: Iterable[dict], **options) -> h5pack.Store:
    with h5pack.Writer(path, compression="none", **options) as writer:
        for block in blocks:
            writer.extend(block)
    return h5pack.open(path)


def race(bench: Bench, field: str, *epochs: Epoch) -> list[float]:
    """For each, the median seconds that a million rows take, over whole epochs after the first."""
    seconds = [[] for _ in epochs]
    for number in range(bench.rounds + 1):
        for own, epoch in zip(seconds, epochs, strict=True):
            start = time.perf_counter()
            rows = sum(len(batch[field]) for batch in epoch(number))
            own.append((time.perf_counter() - start) * 1e6 / rows)
    return [statistics.median(own[1:]) for own in seconds]


def shuffled(store: h5pack.Store, size: int, **options) -> Epoch:
    return lambda number: store.batches(size, shuffle=True, epoch=number, **options)


def reweighted(store: h5pack.Store, size: int, weights: list[np.ndarray], number: int) -> Iterable[dict]:
    return shuffled(store, size, weights=weights[number % len(weights)])(number)


def views(bench: Bench) -> None:
    """A shuffled epoch over a selection, a stratified split, weights and series, against the plain store."""
    random = np.random.default_rng(0)
    for label, (width, size) in SIZES.items():
        rows = bench.size(256 * MIB, 16 * MIB) // (4 * width)
        x, y = random.random((rows, width), np.float32), (random.random(rows) < 0.05).astype(np.int64)
        with write(bench.outputs / f"{width}.h5", [{"x": x, "y": y}]) as store:
            mask, weights = random.random(rows) < 0.8, random.lognormal(size=rows)
            chosen = store.select(mask)
            assert np.array_equal(chosen["x"][:1000], x[mask][:1000])
            cases = {
                "a selection": shuffled(chosen, size),
                "a stratified split": shuffled(store.split(0.8, 0.2, stratify="y")[0], size),
                "`weights`": shuffled(store, size, weights=weights),
                "`balance`": shuffled(store, size, balance="y"),
                "new `weights` each epoch": partial(reweighted, store, size, [weights, weights[::-1].copy()]),
            }
            for case, epoch in cases.items():
                ours, plain = race(bench, "x", epoch, shuffled(store, size))
                bench.speed(f"A million rows of {label}, {case}", ours, plain, "the plain store", 0.8)

    rows = bench.size(2000, 250) * SERIES
    number = np.arange(rows)
    table = {"x": random.random((rows, 32), np.float32), "shop": number % SERIES, "day": number // SERIES}
    with write(bench.outputs / "series.h5", [table]) as store:
        windows = store.series("shop", sort="day").windows(WINDOW, stride=WINDOW // 4)
        assert np.array_equal(windows["x"][0], table["x"][: WINDOW * SERIES : SERIES])
        ours, plain = race(bench, "x", shuffled(windows, 32), shuffled(store, 32 * WINDOW))
    work = f"A million rows, in windows of {WINDOW} over {SERIES:,} interleaved series"
    bench.speed(work, ours / WINDOW, plain, "random rows of that store", 0.8)


def padding(bench: Bench) -> None:
    """Padded batches of token sequences against Hugging Face `datasets`, and the padding under `bucket`."""
    import datasets
    import pyarrow as pa

    random, rows = np.random.default_rng(0), bench.size(100_000, 4000)
    lengths = np.ceil(random.lognormal(5, 1, rows)).astype(np.int64)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    values = random.integers(1, 50_000, offsets[-1], np.int32)
    tokens = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
    datasets.disable_progress_bars()
    datasets.Dataset(pa.table({"tokens": tokens})).save_to_disk(bench.outputs / "peer")
    peer = datasets.load_from_disk(bench.outputs / "peer").with_format("numpy")

    def collated(numbers: np.ndarray) -> dict:
        sequences = peer[numbers]["tokens"]
        sizes = np.array([len(each) for each in sequences])
        padded = np.zeros((len(sizes), sizes.max()), values.dtype)
        for target, each in zip(padded, sequences, strict=True):
            target[: len(each)] = each
        return {"tokens": padded, "tokens.length": sizes}

    def by_peer(number: int) -> Iterable[dict]:
        return map(collated, np.random.default_rng(number).permutation(rows).reshape(-1, 32))

    with write(
        bench.outputs / "tokens.h5", [{"tokens": np.split(values, offsets[1:-1])}], ragged=["tokens"]
    ) as store:
        batch, numbers = next(store.batches(32, shuffle=True, epoch=0, pad=0, with_index=True))
        assert all(np.array_equal(batch[name], each) for name, each in collated(numbers).items())
        ours, theirs = race(bench, "tokens", shuffled(store, 32, pad=0), by_peer)
        given = sum(batch["tokens"].nbytes for batch in shuffled(store, 32, pad=0, bucket="tokens")(0))
    bench.speed("A million token sequences, padded", ours, theirs, "`datasets` and a NumPy collator", 10)
    work = "Padding under `bucket`, log-normal lengths (σ = 1)"
    bench.cost(work, given - values.nbytes, values.nbytes, "the values", "bytes", at_most=0.05)


def view_setup(bench: Bench) -> None:
    """The time and the peak memory that making views and orders takes, on 100 million rows."""
    rows, random = bench.size(100_000_000, 2_000_000), np.random.default_rng(0)

    def block(start: int) -> dict:
        number = np.arange(start, start + rows // 100)
        return {
            "y": random.integers(10, size=len(number), dtype=np.int8),
            "w": random.random(len(number), np.float32),
            "patient": random.integers(rows // 100, size=len(number), dtype=np.int32),
            "shop": (number % SERIES).astype(np.int16),
            "day": (number // SERIES).astype("M8[s]"),
            "tokens": random.integers(9, size=(len(number), 1), dtype=np.int8),
        }

    with write(bench.disk / "large.h5", map(block, range(0, rows, rows // 100)), ragged=["tokens"]) as store:

        def first_batch(**options) -> dict:
            return next(store.batches(256, shuffle=True, epoch=0, **options))

        cases = {
            "`select` by a comparison": lambda: store.select(store["y"] != 3),
            "`stratify`": partial(store.split, 0.8, 0.2, stratify="y"),
            "`groups`": partial(store.split, 0.8, 0.2, groups="patient"),
            "`stable`": partial(store.split, 0.8, 0.2, stable=True),
            "`series` and windows": lambda: store.series("shop", sort="day").windows(WINDOW, stride=1),
            "`weights`": partial(first_batch, weights="w"),
            "`balance`": partial(first_batch, balance="y"),
            "`bucket`": partial(first_batch, bucket="tokens", pad=0),
        }
        for case, make in cases.items():
            tracemalloc.start()  # which counts NumPy's arrays, and not the pages of the file
            start = time.perf_counter()
            make()
            seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            work = f"Setting up {case} on {rows:,} rows"
            bench.cost(work, seconds, 10, "a bound", "seconds", at_most=1)
            bench.cost(f"{work}, peak memory", peak, 16 * rows, "16 bytes a row", "bytes", at_most=1)
