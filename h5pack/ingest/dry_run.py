"""``--dry-run``: the plan, and a forecast measured on the first rows of the sources."""

from __future__ import annotations

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from h5pack.casting import cast
from h5pack.errors import DataError, Note
from h5pack.hashing import hash_rows
from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Result, Rows
from h5pack.ingest.run import Enough, Restart, Run
from h5pack.ingest.summary import Observer, label_in_data, summarize
from h5pack.reading.opening import open as open_store
from h5pack.scheduler import Scheduler
from h5pack.schema import Block, Schema, count_bytes, count_rows
from h5pack.storage.chunking import Tuning
from h5pack.storage.format import Manifest
from h5pack.storage.ledger import Entry
from h5pack.units import MIB

_SAMPLE_BYTES = 64 * MIB
_SAMPLE_SECONDS = 5.0
_READ_SECONDS = 0.2
_READ_BATCH = 64
_HINT_VALUES = 100_000
# Beyond this a file is a shard of many samples, not one sample.
_MAX_ROWS_OF_A_SAMPLE = 10_000
_CODECS = ("none", "blosc", "gzip")
# The interpreter with NumPy, HDF5 and a parser loaded.
_BASE_MEMORY_BYTES = 120 * MIB


@dataclass
class _FirstRows:
    schema: Schema = ()
    rules: dict[str, Any] | None = None
    blocks: list[Block] = field(default_factory=list)
    #: What was read, which may be more than ``blocks`` keeps.
    rows: int = 0
    raw_bytes: int = 0
    source_bytes: int = 0
    seconds: float = 0.0
    complete: bool = True
    #: The rows of each source.
    source_rows: Counter[int] = field(default_factory=Counter)


def dry_run(plan: Plan, scheduler: Scheduler, observer: Observer) -> dict[str, Any]:
    """The summary of a dry run. Trial stores are written to the system's temporary folder, and removed."""
    facts = {
        "files": len(plan.listing),
        "files_passed_over": plan.passed_over,
        "source_bytes": plan.total_bytes,
    }
    sample = _read_first_rows(plan, scheduler, observer) if len(plan.listing) else _FirstRows()
    manifest = Manifest(tuning=plan.tuning, rules=sample.rules).with_schema(sample.schema)
    for note in label_in_data(manifest):
        observer.note(note)
    forecast = _forecast(plan, sample, scheduler) if sample.rows else None
    return summarize(
        plan.options.output,
        manifest,
        observer,
        **facts,
        dry_run=True,
        access=plan.tuning.access,
        forecast=forecast,
    )


def _read_first_rows(plan: Plan, scheduler: Scheduler, observer: Observer) -> _FirstRows:
    while True:
        try:
            sample = _read_start(plan, scheduler, observer)
        except Restart as restart:
            plan = restart.plan
            continue
        if not sample.rows:
            raise DataError("the sources hold no rows")
        for note in _hints(plan, sample):
            observer.note(note)
        return sample


def _read_start(plan: Plan, scheduler: Scheduler, observer: Observer) -> _FirstRows:
    run, sample, began, sources = Run(plan, scheduler), _FirstRows(), time.monotonic(), 0
    limit = min(_SAMPLE_BYTES, scheduler.memory_bytes // 4)

    def take(result: Result) -> None:
        nonlocal sources
        enough = sample.raw_bytes >= limit or (sample.rows and sample.seconds >= _SAMPLE_SECONDS)
        # Stop only once more input has been read: all slices of a large pickle belong to the same bytes.
        if enough and run.done_bytes > sample.source_bytes > 0:
            sample.complete = False
            raise Enough
        if result.error is not None and plan.options.on_error != "skip-file":
            raise result.error
        for note in result.notes:
            observer.note(note)
        if rows := result.rows:
            sample.blocks += [] if enough else [rows.block]
            sample.rows += len(rows)
            sample.raw_bytes += result.nbytes
            starts, numbers, _ = rows.segments.table.T
            for number, length in zip(
                numbers.tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True
            ):
                sample.source_rows[sources + number] += length
        sources += len(result.entries)
        sample.source_bytes, sample.seconds = run.done_bytes, time.monotonic() - began

    run.each(take)
    sample.schema, sample.rules = run.schema or (), run.rules.to_json() if run.rules else None
    return sample


def _hints(plan: Plan, sample: _FirstRows) -> Iterator[Note]:
    """Notes that suggest ``--stack`` or a narrower ``--dtype``."""
    values, recipe = sample.blocks[0].get("data"), plan.recipe
    if not isinstance(values, np.ndarray):
        return
    rows, *others = set(sample.source_rows.values())
    alike = len(sample.source_rows) > 1 and not others and 1 < rows <= _MAX_ROWS_OF_A_SAMPLE
    if alike and recipe.layout == "auto" and not recipe.sample_key:
        yield Note(
            "stack", f"each file gave {rows:,} rows of {values.shape[1:]}; --stack makes each one row", False
        )
    for name in (
        ("uint8", "int8", "int16", "float32") if values.dtype.kind in "iuf" and not recipe.dtype else ()
    ):
        if (
            np.dtype(name).itemsize < values.itemsize
            and cast(values.flat[:_HINT_VALUES], np.dtype(name))[1] is None
        ):
            yield Note("dtype", f"the first values of `data` fit {name}; --dtype {name} saves space", False)
            break


def _forecast(plan: Plan, sample: _FirstRows, scheduler: Scheduler) -> dict[str, Any]:
    """Totals are None for a pipe, whose length is unknown."""
    scale = 1.0 if sample.complete else plan.total_bytes / sample.source_bytes
    if plan.recipe.max_rows:
        scale = min(scale, plan.recipe.max_rows / sample.rows)
    kept_bytes = sum(map(count_bytes, sample.blocks))
    tunings = [replace(plan.tuning, compression=codec) for codec in _CODECS]
    codecs: list[dict[str, Any]] = []
    for tuning in dict.fromkeys([plan.tuning, *tunings]):
        fixed, growing, write_seconds, read_rate = _try_tuning(sample, tuning, scheduler)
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
    in_flight = scheduler.memory_bytes if plan.options.shuffle else 32 * MIB * scheduler.workers
    largest = int(plan.listing.sizes.max()) if held_whole else 0
    return {
        "rows": round(scale * sample.rows) if scale else None,
        "exact": sample.complete,
        "bytes": codecs[0]["bytes"],
        "seconds": seconds * (2 if plan.options.shuffle else 1) if scale else None,
        "memory_bytes": _BASE_MEMORY_BYTES + min(in_flight, scheduler.memory_bytes) + largest,
        "sample_bytes": kept_bytes,
        "codecs": codecs,
    }


def _try_tuning(sample: _FirstRows, tuning: Tuning, scheduler: Scheduler) -> tuple[int, int, float, float]:
    """The bytes of an empty store, the bytes and seconds that the sample adds, and random rows a second."""
    with tempfile.TemporaryDirectory(prefix="h5pack-") as folder:
        path = os.path.join(folder, "trial.h5")
        with Destination(path, None) as place, closing(Commit(place, scheduler, Observer())) as commit:
            commit.start(Manifest(tuning=tuning))
            commit.define(sample.schema, {})
            commit.writer.checkpoint()
            fixed, began = commit.writer.output.size, time.monotonic()
            for block in sample.blocks:
                commit.take(Result(Rows(block)))
                scheduler.hand_over_chores()
            commit.finish([Entry("")])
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
