"""Training on tokens: mixes and packed documents, against plain stores that give the same batches."""

from __future__ import annotations

import numpy as np

import h5pack
from benchmarks.harness import Bench
from benchmarks.views import SIZES, race, shuffled, write
from h5pack.units import MIB

LENGTH, BATCH, MEDIAN_DOCUMENT = 2048, 32, 400


def mixing(bench: Bench) -> None:
    """A shuffled epoch over a mix of two stores, against one store with all of their rows."""
    random = np.random.default_rng(0)
    for label, (width, size) in SIZES.items():
        x = random.random((bench.size(256 * MIB, 16 * MIB) // (4 * width), width), np.float32)
        first, second, plain = (
            write(bench.outputs / f"{width}-{number}.h5", [{"x": rows}])
            for number, rows in enumerate([*np.array_split(x, 2), x])
        )
        with h5pack.mix([first, second], [0.7, 0.3]) as mixed, plain:
            batch, rows = next(mixed.batches(size, shuffle=True, epoch=0, with_index=True))
            assert np.array_equal(batch["x"], x[rows])
            seconds = race(bench, "x", shuffled(mixed, size), shuffled(plain, size))
            bench.speed(f"A million rows of {label}, a mix of two", *seconds, "the plain store", 0.8)


def packing(bench: Bench) -> None:
    """A shuffled epoch over packed documents, against a store of the same rows that were packed before."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(MEDIAN_DOCUMENT), 1, bench.size(100_000, 5000)).astype(int)
    tokens = random.integers(50_000, size=lengths.sum(), dtype=np.uint16)
    blocks = [{"tokens": np.split(tokens, lengths.cumsum()[:-1])}]
    with write(bench.outputs / "documents.h5", blocks, ragged=["tokens"]) as documents:
        packed = documents.pack("tokens", LENGTH, drop_last=True)
        assert np.array_equal(packed["tokens"][:].ravel(), tokens[: len(packed) * LENGTH])
        halves = [half.pack("tokens", LENGTH, drop_last=True) for half in documents.split(0.5, 0.5)]
        with write(bench.outputs / "packed.h5", [packed[:]]) as plain:
            for case, view in {"packed": packed, "packed and mixed": h5pack.mix(halves, [0.7, 0.3])}.items():
                seconds = race(bench, "tokens", shuffled(view, BATCH), shuffled(plain, BATCH))
                bench.speed(f"A million rows of {LENGTH} tokens, {case}", *seconds, "packed before", 0.8)
