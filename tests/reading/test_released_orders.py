"""The orders that version 1.0.0 gives for known seeds. A saved run depends on them, so they never change."""

import zlib
from itertools import islice

import h5py
import numpy as np
import pytest

import h5pack

#: The first three rows, and a CRC-32 of all the batches with their edges.
ORDERS = {
    "in order": ([33, 34, 35], 1249562161),
    "small": ([45, 46, 61], 815771459),
    "small, a rank": ([94, 20, 44], 1081413119),
    "small, drop_last": ([93, 99, 45], 1464283239),
    "small, single rows": ([36], 3515880359),
    "large": ([96517, 52145, 11525], 1050747335),
    "large, a rank": ([40075, 5896, 11368], 2973220832),
    "blocks": ([62822, 59170, 67580], 2852041433),
    "blocks, a rank": ([1450, 93155, 61745], 1331417651),
    "blocks, two buffers": ([830, 2607, 414], 2758724658),
    "blocks of windows": ([34302, 34303, 34304], 3359840204),
    "blocks of a part": ([47317, 79148, 23407], 644729086),
    "windows": ([46, 47, 48], 590759012),
    "windows across sources": ([0, 1, 2], 2812273271),
    "small by row": ([1, 2, 4], 2687513955),
    "large by row": ([0, 1, 2], 2868806111),
    "windows by row": ([4, 5, 6], 1364226311),
    "small by source": ([30, 31, 32], 1173919891),
    "small by order": ([0, 1, 2], 1526574367),
    "windows by source": ([30, 31, 32], 3159415274),
    "windows by order": ([0, 1, 2], 2748197660),
    "a part by source": ([31, 33, 34], 3868598540),
    "a part by order": ([0, 1, 2], 2307770031),
}
#: A loader's state within an epoch, and the batches before and after it.
STATE = {
    "epoch": 1,
    "batches": 3,
    "rows": 101,
    "batch_size": 8,
    "world_size": 2,
    "drop_last": False,
    "shuffle": True,
    "seed": 5,
}
BEFORE, AFTER = ([3, 87, 75], 3280455862), ([88, 65, 96], 2178338366)


def make(name, sizes, width=1):
    """A group for each size. `n` is the number of the row, and `x` only makes rows wide."""
    with h5py.File(name, "w") as file:
        for number, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
            file[f"g{number}/n"] = rows
            file.create_dataset(f"g{number}/x", (len(rows), width), "f4", chunks=(7, width))
    return h5pack.open(name, group="g*")


def summary(batches):
    rows = [np.ravel(each).tolist() for each in batches]
    return rows[0][:3], zlib.crc32(repr(rows).encode())


def epoch(store, size, **options):
    return summary(batch["n"] for batch in store.batches(size, **options))


def observe_orders():
    small, large = make("small.h5", [30, 7, 15, 24, 25]), make("large.h5", [70_001, 30_000])
    wide, windows = make("wide.h5", [2000, 1001], 6000), small.windows(4, stride=3)
    found = {
        "in order": epoch(small, 8, rank=1, world_size=3),
        "small": epoch(small, 8, shuffle=True, epoch=2, seed=5),
        "small, a rank": epoch(small, 10, shuffle=True, epoch=1, rank=0, world_size=2),
        "small, drop_last": epoch(small, 8, shuffle=True, epoch=1, rank=2, world_size=3, drop_last=True),
        "small, single rows": epoch(
            small, 1, shuffle=True, epoch=0, rank=1, world_size=2, start_batch=9, drop_last=True
        ),
        "large": epoch(large, 999, shuffle=True, epoch=3, seed=-1),
        "large, a rank": epoch(large, 256, shuffle=True, epoch=0, rank=2, world_size=3),
        "blocks": epoch(large, 999, shuffle="blocks", epoch=3, seed=1),
        "blocks, a rank": epoch(large, 256, shuffle="blocks", epoch=0, rank=1, world_size=3),
        "blocks, two buffers": epoch(wide, 64, shuffle="blocks", epoch=1),
        "blocks of windows": epoch(large.windows(4, stride=3), 500, shuffle="blocks", epoch=1),
        "blocks of a part": epoch(large.split(0.7, 0.3)[0], 500, shuffle="blocks", epoch=1),
        "windows": epoch(windows, 5, shuffle=True, epoch=4),
        "windows across sources": epoch(small.windows(9, stride=2, across_sources=True, last="x"), 5),
    }
    for name, store in {"small": small, "large": large, "windows": small.windows(4, stride=4)}.items():
        found[f"{name} by row"] = summary(part["n"][:] for part in store.split(0.6, 0.25, 0.15, seed=3))
    for name, store in {"small": small, "windows": windows, "a part": small.split(0.9, 0.1)[0]}.items():
        for by in ("source", "order"):
            parts = store.split(0.6, 0.25, 0.15, by=by, seed=3)
            found[f"{name} by {by}"] = summary(part["n"][:] for part in parts)
    return found


def make_loader(**options):
    return h5pack.torch.loader(h5pack.open("small.h5", group="g*"), 8, shuffle=True, seed=5, **options)


def test_orders_of_batches_splits_and_windows():
    assert observe_orders() == ORDERS


def test_orders_and_states_of_a_loader():
    pytest.importorskip("torch")
    make("small.h5", [30, 7, 15, 24, 25]).close()
    loader = make_loader()
    assert [summary(batch["n"] for batch in loader) for _ in range(3)][2] == ORDERS["small"]
    loader = make_loader(rank=1, world_size=2)
    loader.set_epoch(1)
    assert summary(batch["n"] for batch in islice(loader, 3)) == BEFORE
    assert loader.state_dict() == STATE
    loader = make_loader(rank=1, world_size=2)
    loader.load_state_dict(STATE)
    assert summary(batch["n"] for batch in loader) == AFTER
