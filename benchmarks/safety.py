"""What checkpoints and atomic appends cost."""

from __future__ import annotations

import sys

import numpy as np

from benchmarks import data
from benchmarks.harness import Bench, Contender, converter
from h5pack.ingest.commit import CHECKPOINT_SECONDS

_DRIVER = """
import sys, h5pack, h5pack.ingest.commit
h5pack.ingest.commit.CHECKPOINT_SECONDS = float(sys.argv[1])
h5pack.convert(sys.argv[2], sys.argv[3])
"""


def checkpoints(bench: Bench) -> None:
    """The cost of checkpoints on a real disk."""
    grid, out = data.shards(bench), bench.disk / "ours.h5"
    # The run is shorter than the real interval, so checkpoints are made far more often than usual.
    interval = 0.01 if bench.quick else 0.5
    never, often = bench.race(
        *(
            Contender([[sys.executable, "-c", _DRIVER, str(seconds), str(grid.folder), str(out)]], [out])
            for seconds in (1e9, interval)
        )
    )
    grid.check(out)
    work = "CSV shards onto disk, a checkpoint every"
    bench.cost(f"{work} {interval} s", often.seconds, never.seconds, "no checkpoints", "seconds")
    usual = never.seconds + (often.seconds - never.seconds) * interval / CHECKPOINT_SECONDS
    work = f"{work} {CHECKPOINT_SECONDS:g} s (the default; scaled from the row above)"
    bench.cost(work, usual, never.seconds, "no checkpoints", "seconds", at_most=1.05)


def append(bench: Bench) -> None:
    """Adding 1% to a 2 GB store, against rebuilding it."""
    source, out, tiny = data.pickles(bench), bench.outputs / "ours.h5", bench.outputs / "tiny.npy"
    np.save(tiny, np.zeros((1, 2)))
    added = max(1, source.count // 100)
    more = source.links(bench.outputs / "more", added)
    adding = Contender(converter(more, out, "--append").commands)
    rounds = bench.race(converter(source.folder, out), adding, converter(tiny, tiny.with_suffix(".h5")))
    source.check(out, source.count + added, step=3)
    rebuild, appending, start = (run.seconds for run in rounds)
    work = f"Adding {added} pickles to {source.count:,}"
    bench.cost(work, appending, rebuild, "building the store", "seconds")
    net = max(appending - start, 0.0), max(rebuild - start, 1e-3)
    bench.cost(
        f"The same, less {start:.2f} s of start-up", *net, "building the store", "seconds", at_most=0.2
    )
