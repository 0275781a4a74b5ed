"""``--part``: cutting a plan into shares that machines convert apart."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import replace

import numpy as np

from h5pack.errors import DataError, UsageError
from h5pack.formats.registry import detect_format, read_jobs
from h5pack.ingest.pieces import Position
from h5pack.ingest.plan import Plan
from h5pack.ingest.tables import Outgrown, TableReader


def with_common_rules(plan: Plan) -> Plan:
    """The plan with the rules of its first table, so that every share orders its columns alike."""
    if plan.has_pipe:
        raise UsageError("a pipe cannot be shared out between machines; save it to files first")
    for name, attached in plan.attachments.items():
        if len(attached.listing) != len(plan.listing):
            raise UsageError(f"to be shared out, --attach {name} needs one file for each source file")
    tables = TableReader(plan)
    for source in plan.listing:
        if tables.settled:
            break
        with suppress(DataError, Outgrown), source.open() as stream:  # the file's own share reports errors
            format = detect_format(source, stream, plan.reading)
            for job in read_jobs(source, stream, format, plan.reading, tables.rules_for(format)):
                tables.arrange([job.run()], source.path, Position())
                if tables.settled:
                    break
    return replace(plan, rules=tables.rules)


def plan_digest(plan: Plan) -> str:
    """The same on every machine that was given the same files and options."""
    digest = hashlib.sha256(
        plan.digest().encode() + np.ascontiguousarray(plan.listing.sizes, "<i8").tobytes()
    )
    for path in plan.listing.paths():
        digest.update(path.encode(errors="surrogateescape") + b"\0")
    return digest.hexdigest()[:32]


def share_of(plan: Plan, index: int, count: int, digest: str | None = None) -> Plan:
    """A contiguous share, balanced by bytes. A file or sample goes to the share that holds its middle."""
    starts = plan.unit_starts()
    ends = np.concatenate([[0], np.cumsum(np.maximum(plan.listing.sizes, 1))])[starts]
    shares = np.floor((ends[:-1] + ends[1:]) / (2 * ends[-1]) * count)
    first, last = np.searchsorted(shares, [index, index + 1])
    files = np.arange(starts[first], starts[last])
    return replace(
        plan,
        listing=plan.listing.take(files),
        samples=None if plan.samples is None else starts[first : last + 1] - starts[first],
        attachments={
            name: replace(each, listing=each.listing.take(files)) for name, each in plan.attachments.items()
        },
        part={"index": index, "count": count, "plan": digest or plan_digest(plan)},
    )
