"""``--part``: cutting a plan into parts that machines convert independently."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np
from isal import isal_zlib

from h5pack.errors import UsageError
from h5pack.ingest.first_rows import first_rules, with_later_columns
from h5pack.ingest.plan import Plan
from h5pack.storage.history import Part


def with_common_rules(plan: Plan) -> Plan:
    """The plan with the rules of its first table, so that every part orders its columns alike."""
    if plan.has_pipe:
        raise UsageError("a pipe cannot be cut into parts for --part or --scheduler; save it to files first")
    plan.check_attached_one_to_one("with --part or --scheduler")
    plan = replace(plan, rules=first_rules(plan))
    return with_later_columns(plan) if plan.recipe.pad_columns and not plan.model else plan


def plan_digest(plan: Plan) -> str:
    """A hash of the options and of the files' paths and sizes, which all parts of one conversion share."""
    digest = hashlib.sha256(
        plan.digest().encode() + np.ascontiguousarray(plan.listing.sizes, "<i8").tobytes()
    )
    for path in plan.listing.paths():
        digest.update(path.encode(errors="surrogateescape") + b"\0")
    return digest.hexdigest()[:32]


def part_of(plan: Plan, index: int, count: int, digest: str | None = None) -> Plan:
    """A contiguous part, balanced by bytes. A file or sample goes to the part that holds its middle."""
    starts, mtimes = plan.unit_starts, np.ascontiguousarray(plan.listing.mtimes, "<i8")
    ends = np.concatenate([[0], np.cumsum(np.maximum(plan.listing.sizes, 1))])[starts]
    owners = np.floor((ends[:-1] + ends[1:]) / (2 * ends[-1]) * count)
    first, last = np.searchsorted(owners, [index, index + 1])
    part = Part(index, count, digest or plan_digest(plan), isal_zlib.crc32(mtimes))
    return replace(plan.take(np.arange(starts[first], starts[last])), blank=replace(plan.blank, part=part))
