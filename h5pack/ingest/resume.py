"""``--resume``: checking that a checkpoint still matches the sources and options."""

from __future__ import annotations

from dataclasses import replace

from h5pack.formats.registry import READER_VERSIONS
from h5pack.ingest.commit import Cursor
from h5pack.ingest.identity import crc32_of, is_unchanged
from h5pack.ingest.plan import Plan
from h5pack.ingest.rows import Position
from h5pack.storage.existing import Existing
from h5pack.storage.ledger import Role


class Stale(Exception):
    """A checkpoint cannot be used. The message says why."""


def check_checkpoint(plan: Plan, saved: Existing | None) -> Cursor | None:
    """The cursor to go on from, or None if every source has been read. Raises `Stale`."""
    if plan.has_pipe or plan.options.views:
        raise Stale("rows from a pipe or an open store cannot be resumed")
    if saved is None or saved.manifest is None or not saved.manifest.runs:
        raise Stale("there is no checkpoint")
    run = saved.manifest.runs[-1]
    if run.readers != READER_VERSIONS:
        raise Stale("the checkpoint was made by another version of h5pack")
    same_code = run.code == plan.transform_crc32s
    if run.digest != plan.digest() or not same_code or run.partitions != plan.joins.partitions:
        raise Stale("the options, labels, attached files or transform have changed since the checkpoint")
    cursor = None if saved.manifest.cursor is None else Cursor.from_json(saved.manifest.cursor)
    read = [each for each in saved.entries[run.first_source :] if each.role in (Role.ROWS, Role.SKIPPED)]
    if len(read) not in plan.unit_starts or (cursor is None and len(read) < len(plan.listing)):
        raise Stale("the sources are not those of the checkpoint")
    for source, entry in zip(plan.listing, read, strict=False):
        if source.path != entry.path:
            raise Stale(f"{source.path} now comes where {entry.path} was read")
        if not is_unchanged(source, entry, doubt=True):
            raise Stale(f"{entry.path} has changed since it was read")
    if cursor is not None and not _can_go_on_inside(plan, cursor.files, cursor.position):
        return replace(cursor, position=None, attached_rows_under_way=0)
    return cursor


def _can_go_on_inside(plan: Plan, file: int, position: Position | None) -> bool:
    """Whether what was read of the file under way still holds. It may have been mended further on."""
    if position is None or not position.jobs or file >= len(plan.listing):
        return False
    source = plan.listing[file]
    if source.path != position.source.path:
        return False
    return is_unchanged(source, position.source, doubt=True) or (
        source.is_local and crc32_of(source, position.raw_bytes) == position.raw_crc32
    )
