"""``--dry-run``: the plan, and a forecast measured on the first of the user's own data."""

from __future__ import annotations

import os
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from h5pack.errors import DataError
from h5pack.hashing import hash_rows
from h5pack.ingest.destination import group_path
from h5pack.ingest.feed import Feed, Restart
from h5pack.ingest.hints import Hints
from h5pack.ingest.observer import Observer
from h5pack.ingest.options import Options
from h5pack.ingest.parts import share_of, with_common_rules
from h5pack.ingest.plan import Plan
from h5pack.ingest.planning import make_plan
from h5pack.ingest.summary import summarize
from h5pack.parallel import Workers
from h5pack.reading.opening import open as open_store
from h5pack.schema import Block, Schema, count_bytes, count_rows
from h5pack.storage.chunking import Tuning
from h5pack.storage.existing import inspect
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Entry, Segments
from h5pack.storage.write.output import Output
from h5pack.storage.write.writer import StoreWriter
from h5pack.units import MIB

_SAMPLE_BYTES = 64 * MIB
_SAMPLE_SECONDS = 5.0
_READ_SECONDS = 0.2
_READ_BATCH = 64
_CODECS = ("none", "blosc", "gzip")
# The interpreter with NumPy, HDF5 and a parser loaded.
_BASE_MEMORY_BYTES = 120 * MIB


@dataclass
class _Sample:
    schema: Schema = ()
    rules: dict[str, Any] | None = None
    blocks: list[Block] = field(default_factory=list)
    #: What was read, which may be more than ``blocks`` keeps.
    rows: int = 0
    raw_bytes: int = 0
    source_bytes: int = 0
    seconds: float = 0.0
    complete: bool = False


def dry_run(options: Options, workers: Workers, observer: Observer) -> dict[str, Any]:
    """The trial stores are written to the system's temporary folder, and removed."""
    appended = None
    if options.append and os.path.exists(options.output):
        appended = inspect(options.output, group_path(options.to_group), with_ledger=True)
        appended = appended if appended.manifest else None
    plan = make_plan(options, appended)
    for note in plan.notes:
        observer.note(note)
    if options.part is not None:
        plan = share_of(with_common_rules(plan), *options.part)
    facts = {
        "files": len(plan.listing),
        "files_passed_over": plan.passed_over,
        "source_bytes": plan.total_bytes,
    }
    sample = _take_sample(plan, workers, observer) if len(plan.listing) else _Sample()
    manifest = Manifest(tuning=plan.tuning, rules=sample.rules).with_schema(sample.schema)
    forecast = _forecast(plan, sample, workers) if sample.rows else None
    return summarize(
        options.output,
        manifest,
        observer,
        **facts,
        dry_run=True,
        access=plan.tuning.access,
        forecast=forecast,
    )


def _take_sample(plan: Plan, workers: Workers, observer: Observer) -> _Sample:
    schema = plan.model.manifest.schema if plan.model and plan.model.manifest else None
    while True:
        try:
            sample = _read_start(
                plan, Feed(plan, workers, schema), min(_SAMPLE_BYTES, workers.memory_bytes // 4), observer
            )
        except Restart as restart:
            plan, schema = restart.plan, restart.schema
            continue
        if not sample.rows:
            raise DataError("the sources hold no rows")
        return sample


def _read_start(plan: Plan, feed: Feed, limit: int, observer: Observer) -> _Sample:
    sample, hints, began = _Sample(), Hints(plan.recipe), time.monotonic()
    with closing(feed.pieces()) as pieces:
        for piece in pieces:
            enough = sample.raw_bytes >= limit or (sample.rows and sample.seconds >= _SAMPLE_SECONDS)
            # A large pickle is read at once and handed over in slices, all of which its bytes stand for.
            if enough and feed.done_bytes > sample.source_bytes > 0:
                break
            if piece.error is not None and plan.options.on_error != "skip-file":
                raise piece.error
            for note in piece.notes:
                observer.note(note)
            if piece.error is None:
                hints.see(piece)
                sample.blocks += [piece.block] * (piece.rows > 0 and not enough)
                sample.rows += piece.rows
                sample.raw_bytes += count_bytes(piece.block)
            sample.source_bytes, sample.seconds = feed.done_bytes, time.monotonic() - began
        else:
            sample.complete = True
    for note in hints.notes():
        observer.note(note)
    sample.schema, sample.rules = feed.schema or (), feed.rules.to_json() if feed.rules else None
    return sample


def _forecast(plan: Plan, sample: _Sample, workers: Workers) -> dict[str, Any]:
    """Totals are None for a pipe, whose length is unknown."""
    scale = 1.0 if sample.complete else plan.total_bytes / sample.source_bytes
    kept_bytes = sum(map(count_bytes, sample.blocks))
    tunings = [replace(plan.tuning, compression=codec) for codec in _CODECS]
    codecs: list[dict[str, Any]] = []
    for tuning in dict.fromkeys([plan.tuning, *tunings]):
        fixed, growing, write_seconds, read_rate = _try_tuning(sample, tuning, workers)
        codecs.append(
            {
                "compression": tuning.compression,
                "bytes": round(fixed + growing * scale * sample.raw_bytes / kept_bytes) if scale else None,
                "ratio": kept_bytes / growing,
                "write_bytes_per_second": kept_bytes / write_seconds,
                "random_rows_per_second": read_rate,
            }
        )
    seconds = scale * (sample.seconds + sample.raw_bytes / codecs[0]["write_bytes_per_second"])
    held_whole = plan.rules is None or plan.transform is not None or plan.recipe.stacks
    in_flight = workers.memory_bytes if plan.options.shuffle else 8 * MIB * (1 + workers.depth)
    largest = int(plan.listing.sizes.max()) if held_whole else 0
    return {
        "rows": round(scale * sample.rows) if scale else None,
        "exact": sample.complete,
        "bytes": codecs[0]["bytes"],
        "seconds": seconds * (2 if plan.options.shuffle else 1) if scale else None,
        "memory_bytes": _BASE_MEMORY_BYTES + min(in_flight, workers.memory_bytes) + largest,
        "sample_bytes": kept_bytes,
        "codecs": codecs,
    }


def _try_tuning(sample: _Sample, tuning: Tuning, workers: Workers) -> tuple[int, int, float, float]:
    """The bytes of an empty store, the bytes and seconds that the sample adds, and random rows a second."""
    with tempfile.TemporaryDirectory(prefix="h5pack-") as folder:
        path = os.path.join(folder, "trial.h5")
        with closing(Output(path, "/", work=f"{path}.partial")) as output:
            output.start()
            writer = StoreWriter(output, Manifest(tuning=tuning), workers)
            writer.define(sample.schema)
            writer.add_sources([Entry("")])
            writer.checkpoint()
            fixed, began = output.size, time.monotonic()
            for block in sample.blocks:
                writer.write(block, Segments.single(0, writer.manifest.rows))
            writer.commit()
            seconds = time.monotonic() - began
        rows, batches = sum(map(count_rows, sample.blocks)), 0
        with open_store(path) as store:
            began = time.monotonic()
            while not batches or time.monotonic() - began < _READ_SECONDS:
                store[
                    (hash_rows(np.arange(min(rows, _READ_BATCH)), batches) % np.uint64(rows)).astype(np.int64)
                ]
                batches += 1
            rate = batches * min(rows, _READ_BATCH) / (time.monotonic() - began)
        return fixed, max(1, os.path.getsize(path) - fixed), seconds, rate
