"""Whether the stores of a file are whole, and whether they still equal their sources."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from h5pack.errors import StoreError, quote
from h5pack.files.urls import redact
from h5pack.scheduler import Scheduler
from h5pack.storage import format as layout
from h5pack.storage.read.audit import Audit, Fault
from h5pack.storage.read.survey import find_stores, surveyed
from h5pack.text_tables import one_line, some
from h5pack.units import count, format_size

_RUNS_SHOWN = 8


@dataclass
class Verdict:
    """What was found in one store. ``differences`` is None unless the sources were compared."""

    group: str
    rows: int = 0
    chunks: int = 0
    stored_bytes: int = 0
    checksum: bool = True
    faults: list[Fault] = field(default_factory=list)
    differences: list[str] | None = None

    @property
    def ok(self) -> bool:
        return not self.faults and not self.differences


@dataclass
class Verification:
    """What was found in one file. ``error`` says why the check could not be finished."""

    path: str
    stores: list[Verdict] = field(default_factory=list)
    error: str | None = None

    @property
    def ok(self) -> bool:
        return self.error is None and all(store.ok for store in self.stores)

    def to_json(self) -> dict[str, Any]:
        stores = [{"ok": store.ok, **asdict(store)} for store in self.stores]
        return {"path": self.path, "ok": self.ok, "error": self.error, "stores": stores}

    def lines(self) -> list[str]:
        return [line for store in self.stores for line in _describe(self.path, store)]


def verify(
    path: str, group: str | None, workers: int | None, advance: Callable[[int], object]
) -> Verification:
    """Check the store in ``group`` or, without one, every store in the file."""
    result = Verification(redact(path))
    try:
        with Scheduler(workers) as scheduler, surveyed(path) as (file, handle):
            for name in find_stores(handle, file.path, group):
                try:
                    manifest = layout.read_manifest(handle[name], file.path)
                except layout.NewerFormat:
                    raise
                except StoreError as error:
                    fault = Fault(layout.MANIFEST, str(error).removeprefix(f"{file.path}: "), [])
                    result.stores.append(Verdict(name, faults=[fault]))
                    continue
                audit = Audit(file, handle[name], manifest, scheduler)
                faults, checksum = audit.run(advance), manifest.tuning.checksum
                result.stores.append(
                    Verdict(name, manifest.rows, audit.chunks, audit.nbytes, checksum, faults)
                )
    except StoreError as error:
        result.error = str(error)
    return result


def add_comparison(result: Verification, path: str, **options: Any) -> None:
    """Read the sources of each whole store again. The options are those of `compare_sources`."""
    from h5pack.ingest.compare import compare_sources

    for store in result.stores:
        if store.ok:
            store.differences = compare_sources(path, store.group, **options)


def _describe(path: str, store: Verdict) -> list[str]:
    name = one_line(path if store.group == "/" else f"{path}, group {store.group}")
    if store.faults:
        return [f"{name}: DAMAGED", *(f"  {_describe_fault(fault)}" for fault in store.faults)]
    if store.differences:
        return [f"{name}: DIFFERS from its sources", *(f"  {one_line(line)}" for line in store.differences)]
    checked = (
        f"{count(store.rows, 'row')} in {count(store.chunks, 'chunk')}, {format_size(store.stored_bytes)}"
    )
    lines = [f"{name}: ok, {checked}" + ("" if store.differences is None else ", equal to its sources")]
    if not store.checksum and store.differences is None:
        lines.append("  it was made with --no-checksum, so changed values can pass; --sources finds them")
    return lines


def _describe_fault(fault: Fault) -> str:
    what = f"record {fault.field}" if fault.field.startswith("_h5pack/") else f"field {quote(fault.field)}"
    runs = [f"{start}:{stop}" for start, stop in fault.rows[:_RUNS_SHOWN]]
    return one_line(f"{what}: {fault.problem}") + (f" in rows {some(runs, len(fault.rows))}" if runs else "")


def failure(result: Verification) -> str:
    """The error message for a file that is damaged, or differs from its sources."""
    faults = [fault for store in result.stores for fault in store.faults]
    if not faults:
        return f"{result.path} differs from its sources; --overwrite converts them again"
    first = some([_describe_fault(faults[0])], len(faults))
    return f"{result.path} is damaged ({first}); restore a copy, or convert the sources again"
