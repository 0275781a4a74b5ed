"""What it costs to keep a store up to date: --sync and attach."""

from __future__ import annotations

import os
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from benchmarks import data
from benchmarks.harness import Bench, Contender, converter, h5pack, script
from h5pack.units import format_size


def sync_idle(bench: Bench) -> None:
    """--sync with nothing changed among 100,000 files (2 GB), against listing them."""
    grid = data.shards(bench, "sync-idle", pieces=bench.size(100_000, 200), rows=66, header=False)
    out, tiny = bench.outputs / "ours.h5", bench.outputs / "tiny.csv"
    tiny.write_text("1,2\n")
    syncs = [
        Contender(converter(*job, "--sync").commands) for job in ((grid.folder, out), (tiny, f"{tiny}.h5"))
    ]
    for each in syncs:
        each.run()
    sync, start, listing = bench.race(*syncs, Contender([script("stat_all", grid.folder)]))
    grid.check(out)
    allowed, against = 1.5 * listing.seconds + start.seconds, "1.5 times listing them, plus start-up"
    bench.cost(
        f"`--sync`, {grid.pieces:,} files unchanged", sync.seconds, allowed, against, "seconds", at_most=1
    )


def sync(bench: Bench) -> None:
    """--sync with 1% of 2 GB of CSV shards changed, against merging as many rows and converting afresh."""
    grid = data.shards(bench, "shards-2gb", pieces=bench.size(200, 10))
    folder = shutil.copytree(grid.folder, bench.outputs / "shards", copy_function=os.link)
    out, other = bench.outputs / "ours.h5", bench.outputs / "other.h5"
    parts = [bench.outputs / f"part{index}.h5" for index in range(2)]
    # Compressed chunks are copied as they are only while later rows keep their places.
    for codec, shorter in (("gzip", False), ("gzip", True), ("none", True)):
        flags = "--compression", codec
        for index, part in enumerate(parts):
            converter(folder, part, "--part", f"{index}/2", *flags).run()
        converter(folder, out, *flags).run()
        contenders = (
            replace(converter(folder, out, "--sync", *flags), outputs=[], touch_bytes=out.stat().st_size),
            Contender([h5pack("merge", *parts, "-o", other, "--quiet")], [other]),
            converter(folder, other, *flags),
        )
        rounds = []
        for _ in range(bench.rounds):
            for path in sorted(folder.iterdir())[grid.pieces // 4 :: 100]:
                text = path.read_bytes()
                path.unlink()
                path.write_bytes(text[: text.rstrip().rindex(b"\n") + 1] if shorter else text + b"\n")
            rounds.append([each.run().seconds for each in contenders])
        if not shorter:
            grid.check(out)
        _check_equal(out, other)
        ours, merge, afresh = map(statistics.median, zip(*rounds, strict=True))
        work = f"`--sync`, 1% of {grid.pieces} shards {'shortened' if shorter else 'changed'}, {codec}"
        bench.cost(work, ours, merge, "`merge`", "seconds", at_most=1.2)
        bench.speed(work, ours, afresh, "converting afresh", 1)


def _check_equal(path: Path, other_path: Path) -> None:
    with h5py.File(path) as file, h5py.File(other_path) as other:
        ours, theirs, step = file["data"], other["data"], 1 << 18
        assert ours.shape == theirs.shape
        for start in range(0, len(ours), step):
            assert np.array_equal(ours[start : start + step], theirs[start : start + step]), f"row {start}"


def attach(bench: Bench) -> None:
    """Attaching a small field to a 2 GB store, and to one with as many rows but a hundredth of the bytes."""
    source, rows, labels = data.pickles(bench), data.pickles(bench).count, bench.outputs / "y.npy"
    large, small = bench.outputs / "large.h5", bench.outputs / "small.h5"
    np.save(labels, np.arange(rows))
    np.save(bench.outputs / "narrow.npy", np.ones((rows, data.WIDE // 100)))
    converter(source.folder, large).run()
    converter(bench.outputs / "narrow.npy", small).run()
    runs = bench.race(
        *(
            Contender([h5pack("attach", path, f"y={labels}", "--overwrite", "--quiet")])
            for path in (large, small)
        )
    )
    with h5py.File(large) as file:
        assert file["y"][:].tolist() == list(range(rows))
    work, against = (f"a store of {format_size(path.stat().st_size)}" for path in (large, small))
    bench.cost(f"`attach` to {work}", *(run.seconds for run in runs), f"to {against}", "seconds", at_most=1.2)


def attach_fields(bench: Bench) -> None:
    """Attaching 1,000 fields in one call, against 100."""
    out, many = bench.outputs / "ours.h5", bench.size(1000, 20)
    contenders = [Contender([script("attach_fields", count, out)], [out]) for count in (many // 10, many)]
    fewer, more = (float(run.stdout) for run in bench.race(*contenders))
    with h5py.File(out) as file:
        assert all(file[f"e{number}"][0] == number for number in range(many))
    bench.cost(f"`attach` of {many:,} fields", more, fewer, "a tenth as many", "seconds", at_most=12)


def join(bench: Bench) -> None:
    """Joining 10 million shuffled labels to as many rows by --on, against converting the rows alone."""
    import polars as pl

    rows, random = bench.size(10_000_000, 1000), np.random.default_rng(0)
    table, labels, out = (bench.outputs / name for name in ("rows.csv", "labels.csv", "ours.h5"))
    ids, order = 20_250_000_000 + 7 * random.permutation(rows), random.permutation(rows)
    numbers = {f"x{number}": random.standard_normal(rows, np.float32) for number in range(8)}
    for kind, key in (("numbers", pl.col("id")), ("text", "o" + pl.col("id").cast(str))):
        pl.DataFrame({"id": ids, **numbers}).with_columns(id=key).write_csv(table, float_precision=4)
        pl.DataFrame({"id": ids[order], "y": order % 1000}).with_columns(id=key).write_csv(labels)
        alone, joined = bench.race(
            converter(table, out), converter(table, out, "--labels", labels, "--on", "id")
        )
        with h5py.File(out) as file:
            assert np.array_equal(file["y"][:], np.arange(rows) % 1000)
        work = f"`--on`, {rows:,} labels, keys of {kind}"
        bench.cost(work, joined.seconds, alone.seconds, "the rows alone", "seconds", at_most=2)
        extra = joined.peak_bytes - alone.peak_bytes - 8 * rows  # beyond the labels, but with their keys
        bench.cost(f"{work}: memory", extra, 40 * rows, "40 bytes a label", "bytes", at_most=1)


def sync_renamed(bench: Bench) -> None:
    """--sync after 2,000 folders were renamed, against 200."""
    seconds = []
    for count in (bench.size(200, 2), bench.size(2000, 20)):
        folder, out = bench.outputs / f"folders{count}", bench.outputs / f"{count}.h5"
        for number in range(count):
            (folder / f"old{number}").mkdir(parents=True)
            (folder / f"old{number}/{number}.csv").write_text(f"a,b\n{number},1\n")
        converter(folder, out).run()
        for number in range(count):
            (folder / f"old{number}").rename(folder / f"new{number}")
        seconds.append(Contender(converter(folder, out, "--sync").commands).run().seconds)
    bench.cost(
        f"`--sync`, {count:,} folders renamed", *seconds[::-1], "a tenth as many", "seconds", at_most=10
    )
