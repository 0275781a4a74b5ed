"""``--dry-run``: the plan, and a forecast measured on the first rows of the sources."""

from __future__ import annotations

import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from h5pack.casting import cast
from h5pack.errors import DataError, Note
from h5pack.formats.rules import Rules
from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination
from h5pack.ingest.loop import Sink, read_rows
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Result, Rows
from h5pack.ingest.summary import Observer, label_in_data, summarize
from h5pack.reading.opening import open as open_store
from h5pack.scheduler import Scheduler
from h5pack.schema import Block, Field, Schema, count_bytes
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


class _Trial(Sink):
    """Keeps the first rows, and measures how much source and time they took."""

    def __init__(self, plan: Plan, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self.restart(plan)

    def restart(self, plan: Plan) -> None:
        self.schema: Schema = ()
        self.constants: dict[str, Field] = {}
        self.rules: Rules | None = None
        self.blocks: list[Block] = []
        #: What was read, which may be more than ``blocks`` keeps.
        self.rows = self.raw_bytes = self.source_bytes = 0
        self.seconds = 0.0
        #: The rows of each source.
        self.source_rows = Counter[int]()
        self._sources, self._began = 0, time.perf_counter()

    def take(self, result: Result) -> None:
        enough = self.raw_bytes >= self._limit_bytes or (self.rows and self.seconds >= _SAMPLE_SECONDS)
        # Stop only once more input has been read: all slices of a large pickle belong to the same bytes.
        if enough and result.done_bytes > self.source_bytes > 0:
            self.full = True
            return
        if rows := result.rows:
            self.blocks += [] if enough else [rows.block]
            self.rows += len(rows)
            self.raw_bytes += result.nbytes
            for number, length in rows.runs():
                self.source_rows[self._sources + number] += length
        self.constants |= {name: each.describe(name) for name, each in result.constants.items()}
        self._sources += len(result.entries)
        self.schema, self.rules = result.schema, result.rules
        self.source_bytes, self.seconds = result.done_bytes, time.perf_counter() - self._began


def dry_run(plan: Plan, scheduler: Scheduler, observer: Observer) -> dict[str, Any]:
    """The summary of a dry run. Trial stores are written to the system's temporary folder, and removed."""
    trial = _Trial(plan, min(_SAMPLE_BYTES, scheduler.memory_bytes // 4))
    if len(plan.listing):
        read_rows(plan, trial, scheduler, observer)
        if not trial.rows:
            raise DataError("the sources hold no rows")
        observer.note(*_hints(plan, trial))
    rules = trial.rules.to_json() if trial.rules else None
    manifest = replace(plan.blank, rules=rules).with_schema(trial.schema)
    manifest.constants = tuple(trial.constants.values())
    observer.note(*label_in_data(manifest))
    facts = {"files": len(plan.listing), "source_bytes": plan.total_bytes, "access": manifest.tuning.access}
    forecast = _forecast(plan, trial, scheduler) if trial.rows else None
    return summarize(plan.options.output, manifest, observer, **facts, dry_run=True, forecast=forecast)


def _hints(plan: Plan, trial: _Trial) -> Iterator[Note]:
    """Notes that suggest ``--stack`` or a narrower ``--dtype``."""
    values, recipe = trial.blocks[0].get("data"), plan.recipe
    if not isinstance(values, np.ndarray):
        return
    rows, *others = set(trial.source_rows.values())
    alike = len(trial.source_rows) > 1 and not others and 1 < rows <= _MAX_ROWS_OF_A_SAMPLE
    if alike and recipe.layout == "auto" and not recipe.sample_key:
        text = f"each file gave {rows:,} rows of {values.shape[1:]}; --stack makes each one row"
        yield Note("stack", text, warning=False)
    if values.dtype.kind not in "iuf" or recipe.dtype:
        return
    for dtype in map(np.dtype, ("uint8", "int8", "int16", "float32")):
        if dtype.itemsize < values.itemsize and cast(values.flat[:_HINT_VALUES], dtype)[1] is None:
            yield Note("dtype", f"the first values of `data` fit {dtype}; --dtype {dtype} saves space", False)
            break


def _forecast(plan: Plan, trial: _Trial, scheduler: Scheduler) -> dict[str, Any]:
    """Totals are None for a pipe, whose length is unknown."""
    scale = plan.total_bytes / trial.source_bytes if trial.full else 1.0
    if plan.recipe.max_rows:
        scale = min(scale, plan.recipe.max_rows / trial.rows)
    kept_bytes = sum(map(count_bytes, trial.blocks))
    tunings = [replace(plan.blank.tuning, compression=codec) for codec in _CODECS]
    codecs: list[dict[str, Any]] = []
    for tuning in dict.fromkeys([plan.blank.tuning, *tunings]):
        fixed, growing, write_seconds, read_rate = _try_tuning(trial, tuning, scheduler)
        codecs.append(
            {
                "compression": tuning.compression,
                "bytes": round(fixed + growing * scale * trial.raw_bytes / kept_bytes) if scale else None,
                "ratio": kept_bytes / growing,
                "write_bytes_per_second": kept_bytes / write_seconds,
                "random_rows_per_second": read_rate,
            }
        )
    seconds = scale * (trial.seconds + trial.raw_bytes / codecs[0]["write_bytes_per_second"])
    held_whole = plan.rules is None or plan.transform is not None or plan.recipe.stacks
    in_flight = scheduler.memory_bytes if plan.options.shuffle else 32 * MIB * scheduler.workers
    largest = int(plan.listing.sizes.max()) if held_whole else 0
    return {
        "rows": round(scale * trial.rows) if scale else None,
        "exact": not trial.full,
        "bytes": codecs[0]["bytes"],
        "seconds": seconds * (2 if plan.options.shuffle else 1) if scale else None,
        "memory_bytes": _BASE_MEMORY_BYTES + min(in_flight, scheduler.memory_bytes) + largest,
        "sample_bytes": kept_bytes,
        "codecs": codecs,
    }


def _try_tuning(trial: _Trial, tuning: Tuning, scheduler: Scheduler) -> tuple[int, int, float, float]:
    """The bytes of an empty store, the bytes and seconds that the sample adds, and random rows a second."""
    with tempfile.TemporaryDirectory(prefix="h5pack-") as folder:
        path = os.path.join(folder, "trial.h5")
        with Destination(path, None) as place, closing(Commit(place, scheduler, Observer())) as commit:
            commit.start(Manifest(tuning=tuning))
            commit.define(trial.schema, {})
            commit.writer.checkpoint()
            fixed, began = commit.writer.output.size, time.perf_counter()
            for block in trial.blocks:
                commit.take(Result(Rows(block)))
                scheduler.hand_over_chores()
            commit.take(Result(entries=[Entry("")]))
            commit.finish()
            seconds = time.perf_counter() - began
        rate = _random_rows_per_second(path)
        return fixed, max(1, os.path.getsize(path) - fixed), seconds, rate


def _random_rows_per_second(path: str) -> float:
    with open_store(path) as store:
        random, size = np.random.default_rng(0), min(len(store), _READ_BATCH)
        rows, began = 0, time.perf_counter()
        while not rows or time.perf_counter() - began < _READ_SECONDS:
            store[random.integers(len(store), size=size)]
            rows += size
        return rows / (time.perf_counter() - began)
