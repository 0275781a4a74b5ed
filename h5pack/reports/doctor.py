"""Why an HDF5 file is slow to read, and the line that mends it. The text is made from the JSON record."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from h5pack.bfloat16 import type_name
from h5pack.errors import StoreError, UsageError, quote
from h5pack.reports.diagnosis import Footprint, find_faults, fold, pattern_of, picture
from h5pack.reports.remedies import Remedies
from h5pack.storage import format as layout
from h5pack.storage.chunking import plan_cache
from h5pack.storage.read.survey import Dataset, list_datasets, surveyed, time_reads
from h5pack.text_tables import one_line, table
from h5pack.units import MIB, count, format_size

Record = dict[str, Any]

# What bounds the time, whatever the size of the file.
LISTING_SECONDS = 3.0
_TIMING_SECONDS = 2.0
_SECONDS_EACH = 0.2
_MAX_READ_BYTES = 256 * MIB
_MAX_READ_CHUNKS = 20_000
_MAX_FAMILIES = 40


def examine(path: str, group: str | None, axis: int) -> Record:
    with surveyed(path) as (file, handle):
        path = file.path
        datasets, stores, complete = list_datasets(handle, group, LISTING_SECONDS)
        if group is not None and not datasets:
            raise StoreError(f"{path} has no dataset in {quote(group)}; without --group, all are listed")
        if axis < 0 or (axis and not any(len(dataset.shape) > axis for dataset in datasets)):
            raise UsageError(f"no dataset has an axis {axis}; --axis counts from 0")
        remedies = Remedies(path, axis, datasets, stores, complete=complete)

        @cache
        def planned_chunks(store: str) -> dict[str, list[int]]:
            chunks = layout.read_manifest(handle[store], path).chunks
            return {f"{store.rstrip('/')}/{name}": shape for name, shape in chunks.items()}

        def is_planned(dataset: Dataset) -> bool:
            store = remedies.store_of(dataset)
            chunks = planned_chunks(store).get(dataset.path) if store and not axis else None
            return chunks == list(dataset.chunks or ())

        families = fold(dataset for dataset in datasets if len(dataset.shape) > axis and dataset.nbytes)
        families.sort(key=lambda family: -sum(dataset.nbytes for dataset in family))
        records, deadline = [], time.monotonic() + _TIMING_SECONDS
        for family in families[:_MAX_FAMILIES]:
            faults = {dataset: find_faults(dataset, axis, planned=is_planned(dataset)) for dataset in family}
            worst = max(family, key=lambda dataset: (bool(faults[dataset]), dataset.nbytes))
            record = _record(family, worst, axis) | {"findings": list(map(asdict, faults[worst]))}
            box, share = _timed_box(worst, axis)
            timed = share and time.monotonic() < deadline and not file.is_remote  # it would time the network
            if timed and (rate := time_reads(handle, worst.path, box, _SECONDS_EACH)):
                record |= {"rows_per_second": float(f"{rate * share:.3g}"), "estimated": share < 1}
            if (pattern := remedies.select(family)) is not None:
                record["open"] = remedies.open_line(pattern)
                record["convert"] = remedies.convert_line(pattern, worst) if faults[worst] else None
            records.append(record)
    return {
        "path": path,
        "file_bytes": file.size,
        "axis": axis,
        "dataset_count": len(datasets),
        "complete": complete and len(families) <= _MAX_FAMILIES,
        "ok": not any(record["findings"] for record in records),
        "datasets": records,
    }


def _record(family: Sequence[Dataset], dataset: Dataset, axis: int) -> Record:
    row = Footprint.of(dataset, axis)
    needed = plan_cache(row.nbytes, dataset.chunk_bytes) if dataset.chunks else None
    uneven = [n for n in range(len(dataset.shape)) if len({each.shape[n] for each in family}) > 1]
    return {
        "name": dataset.path if len(family) == 1 else f"/{pattern_of(each.path for each in family)}",
        "count": len(family),
        "example": dataset.path,
        "shape": dataset.shape,
        "dtype": type_name(dataset.dtype),
        "bytes": sum(each.nbytes for each in family),
        "layout": dataset.layout,
        "chunks": dataset.chunks,
        "chunk_bytes": dataset.chunk_bytes or None,
        "filters": [each.name for each in dataset.filters],
        "needs_plugin": any(each.needs_plugin and each.available for each in dataset.filters),
        "row_bytes": row.row_bytes,
        "chunks_per_row": row.chunks,
        "bytes_per_row": row.nbytes,
        "rows_per_chunk": row.rows,
        "cache": needed and {"rdcc_nbytes": needed.nbytes, "rdcc_nslots": needed.slots},
        "likely_axis": uneven[0] if len(uneven) == 1 and uneven != [axis] else None,
        "rows_per_second": None,
        "estimated": False,
        "open": None,
        "convert": None,
    }


def _timed_box(dataset: Dataset, axis: int) -> tuple[tuple[int, ...], float]:
    """A row, or as much of one as can be read quickly, and its share of the row's cost (0: nothing can)."""
    row, box = Footprint.of(dataset, axis), [*dataset.shape[:axis], 1, *dataset.shape[axis + 1 :]]
    if row.nbytes <= _MAX_READ_BYTES and row.chunks <= _MAX_READ_CHUNKS:
        return tuple(box), 1.0
    if not 0 < dataset.chunk_bytes <= _MAX_READ_BYTES:
        return (), 0.0
    return tuple(map(min, box, dataset.chunks or ())), 1 / row.chunks


def lines(report: Record) -> list[str]:
    records = report["datasets"]
    contents = f"{format_size(report['file_bytes'])}, {count(report['dataset_count'], 'dataset')}"
    text = [f"{one_line(report['path'])}: {contents}"]
    if not report["complete"]:
        text.append("The file holds more than is shown here; --group looks at one part of it.")
    for record in records:
        text += ["", *_dataset_lines(record)]
    problems = sum(len(record["findings"]) for record in records)
    text += ["", f"{count(problems, 'problem')} found." if problems else "No problems found."]
    for key, title in (("convert", "To mend the chunks:"), ("open", "To read random batches as it is:")):
        if commands := list(dict.fromkeys(record[key] for record in records if record[key])):
            text += [title, *(f"  {one_line(command)}" for command in commands)]
    return text


def _dataset_lines(record: Record) -> list[str]:
    name = one_line(record["name"])
    if record["count"] > 1:
        name += f" ({record['count']:,} alike, {format_size(record['bytes'])})"
        name += f", such as {one_line(record['example'])}"
    stored = (
        f"chunks of {record['chunks']}, {format_size(record['chunk_bytes'])} each" if record["chunks"] else ""
    )
    facts = [["layout", ", ".join([stored or record["layout"], *record["filters"]])]]
    size = format_size(record["row_bytes"])
    if record["chunks"]:
        touched = f"{count(record['chunks_per_row'], 'chunk')}, {format_size(record['bytes_per_row'])}"
        settings = ", ".join(f"{key}={value}" for key, value in record["cache"].items())
        facts += [["one row", f"{size}; it touches {touched}"], ["cache", f"h5py.File(..., {settings})"]]
    else:
        facts.append(["one row", f"{size}, read in place; it needs no cache"])
    if rate := record["rows_per_second"]:
        speed = f"{rate:,.0f}" if rate >= 100 else f"{rate:.2g}"
        how = "estimated from single chunks" if record["estimated"] else "measured"
        facts.append(["speed", f"{speed} random rows a second in plain h5py ({how})"])
    if record["needs_plugin"]:
        facts.append(["plugin", "plain h5py needs `import hdf5plugin` first"])
    if (axis := record["likely_axis"]) is not None:
        facts.append(
            ["rows", f"these datasets differ in axis {axis}; if rows lie along it, add --axis {axis}"]
        )
    facts += [["PROBLEM", finding["message"]] for finding in record["findings"]]
    if record["chunks"]:
        keys = ("row_bytes", "chunks_per_row", "bytes_per_row", "rows_per_chunk")
        facts += [["", line] for line in picture(Footprint(*(record[key] for key in keys)))]
    return [f"{name}: {record['dtype']} {record['shape']}", *table(facts)]
