"""Where a conversion stands, and whether a checkpoint can be gone on from."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from h5pack.ingest.fingerprints import is_unchanged, starts_as_before
from h5pack.ingest.pieces import Position
from h5pack.ingest.plan import Plan
from h5pack.storage.existing import Existing
from h5pack.storage.ledger import Entry, Role
from h5pack.storage.write.writer import Mark

#: A checkpoint is a few fsyncs, so this keeps their cost far below 1% and the work at risk below 30 s.
INTERVAL_SECONDS = 20.0
#: A run that is stopped sooner than this leaves nothing behind, unless it was given --resume.
WORTH_KEEPING_SECONDS = 1.0


class Stale(Exception):
    """Why a checkpoint is of no use."""


@dataclass
class Cursor:
    #: The files that are finished, the store as it was then, and the attached rows that they used.
    files: int
    mark: Mark
    rows_read: int = 0
    #: The file that is under way, how far it has got, and the attached rows that it has used.
    entry: Entry | None = None
    position: Position | None = None
    rows_under_way: int = 0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Cursor:
        cursor = cls(**{**record, "mark": Mark(**record["mark"])})
        cursor.entry = Entry(*record["entry"]) if record["entry"] else None
        cursor.position = Position(**record["position"]) if record["position"] else None
        return cursor


def check_checkpoint(plan: Plan, saved: Existing) -> Cursor | None:
    """The cursor to go on from, or None if every source has been read. Raises `Stale`."""
    manifest = saved.manifest
    if manifest is None or not manifest.runs:
        raise Stale("there is no checkpoint")
    if manifest.runs[-1]["digest"] != plan.digest():
        raise Stale("the options, labels, attached files or transform have changed since the checkpoint")
    cursor = None if manifest.cursor is None else Cursor.from_json(manifest.cursor)
    read = [
        each
        for each in saved.entries[manifest.runs[-1]["first_source"] :]
        if each.role in (Role.ROWS, Role.SKIPPED)
    ]
    if (
        len(read) > len(plan.listing)
        or len(read) not in plan.unit_starts()
        or (not cursor and len(read) < len(plan.listing))
    ):
        raise Stale("the sources are not those of the checkpoint")
    for number, entry in enumerate(read):
        source = plan.listing[number]
        if source.path != entry.path:
            raise Stale(f"{source.path} now comes where {entry.path} was read")
        if not is_unchanged(source, entry):
            raise Stale(f"{entry.path} has changed since it was read")
    if cursor is not None and not _can_go_on_inside(plan, cursor):
        cursor.position, cursor.rows_under_way = None, 0
    return cursor


def _can_go_on_inside(plan: Plan, cursor: Cursor) -> bool:
    """Whether what was read of the file under way still holds. It may have been mended further on."""
    if cursor.position is None or cursor.entry is None or cursor.files >= len(plan.listing):
        return False
    source = plan.listing[cursor.files]
    if source.path != cursor.entry.path:
        return False
    return is_unchanged(source, cursor.entry) or starts_as_before(
        source, cursor.position.raw_bytes, cursor.position.raw_crc32
    )
