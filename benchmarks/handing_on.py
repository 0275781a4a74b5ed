"""What it costs to hand a store on as Parquet or Arrow."""

from __future__ import annotations

import statistics
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Bench, Contender, converter, h5pack, script
from h5pack.units import format_size

_PIECES = 8


def export(bench: Bench) -> None:
    """Exporting a table of 3 million rows (530 MB), against pyarrow writing it from RAM."""
    rows, source = bench.size(3_000_000, 8000), bench.outputs / "source.parquet"
    with pq.ParquetWriter(source, _orders(1, 0).schema, compression="none", use_dictionary=False) as writer:
        for piece in range(_PIECES):
            writer.write_table(_orders(rows // _PIECES, piece))
    store, table = bench.outputs / "orders.h5", bench.outputs / "table.arrow"
    converter(source, store, "--field", "id=id", "--dtype", "shop=category").run()
    _exporter(store, table).run()
    size = format_size(store.stat().st_size)

    for suffix in ("parquet", "arrow"):
        out, other = bench.outputs / f"ours.{suffix}", bench.outputs / f"other.{suffix}"
        contenders = (
            _exporter(store, out),
            Contender([script("arrow_peer", table, other)], [other]),
            _exporter(store, bench.outputs / f"none.{suffix}", "--rows", ":0"),
        )
        ours, peers, starts = zip(
            *([each.run() for each in contenders] for _ in range(bench.rounds)), strict=True
        )
        _check(out, source)
        whole, start = (statistics.median(run.seconds for run in runs) for runs in (ours, starts))
        writing = statistics.median(float(run.stdout) for run in peers)
        work, against = f"`export` of {size} to .{suffix}", "pyarrow's write alone, from RAM"
        bench.speed(work, whole, writing, against)
        bench.speed(f"{work}, less start-up", max(whole - start, 1e-3), writing, against, 0.8)
        half = _exporter(store, out, "--rows", f":{rows // 2}").run()
        peak = max(run.peak_bytes for run in ours)
        bench.cost(f"{work}, peak memory", peak, half.peak_bytes, "for half the rows", "bytes", at_most=1.2)
        for path in (out, other):
            path.unlink()


def _exporter(store: Path, out: Path, *flags: str) -> Contender:
    return Contender([h5pack("export", store, "-o", out, "--quiet", *flags)], [out])


def _orders(rows: int, piece: int) -> pa.Table:
    """Twelve measures with gaps, four counts, an id, a time, a category and text."""
    random = np.random.default_rng(piece)
    ids = np.arange(rows) + piece * rows
    measures = {
        f"m{n}": pa.array(random.normal(size=rows), mask=random.random(rows) < 0.02) for n in range(12)
    }
    counts = {f"n{n}": random.poisson(20, rows).astype(float) for n in range(4)}
    shops = pa.array([f"shop {n}" for n in range(500)]).take(random.integers(500, size=rows))
    notes = pa.array(random.integers(10**15, size=rows)).cast(pa.string())
    return pa.table(
        {**measures, **counts, "id": ids, "ts": ids.astype("M8[ms]"), "shop": shops, "note": notes}
    )


def _check(out: Path, source: Path) -> None:
    expected = pq.read_table(source)
    found = pq.read_table(out) if out.suffix == ".parquet" else pa.ipc.open_file(out).read_all()
    assert found.cast(expected.schema).equals(expected)
