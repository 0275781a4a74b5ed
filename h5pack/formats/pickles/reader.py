"""Every object of a pickle, joblib or torch file, one in memory at a time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from h5pack.files.seeking import random_access
from h5pack.files.source import Source, Stream
from h5pack.formats.columns import rules_of
from h5pack.formats.objects.rows import cut_table, object_jobs, plan_table
from h5pack.formats.options import ReadOptions
from h5pack.formats.pickles import loading
from h5pack.formats.registry import HEAD_BYTES
from h5pack.formats.rules import Rules
from h5pack.formats.table import BLOCK_BYTES, Job

_TORCH_MAGIC = loading.TORCH_MAGIC.to_bytes(10, "little")


def read_pickle(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    head, trust = stream.peek(HEAD_BYTES), options.trust_pickle
    if head.startswith(b"PK") or _TORCH_MAGIC in head[:32]:
        yield from object_jobs(_load_torch(source, stream, head, trust), options, rules)
        return
    # A pipe cannot be read again if it turns out to be joblib's, so it takes the loader that reads both.
    joblib = source.is_pipe or loading.JOBLIB_MODULE.encode() in head
    with ExitStack() as stack:
        while stream.peek(1):
            start = stream.tell()
            try:
                plan = plan_table(loading.load_object(stream, trust=trust, joblib=joblib), options, rules)
            except loading.JoblibFound:
                if joblib:
                    raise
                joblib, stream = True, stack.enter_context(source.open())
                while stream.read(min(BLOCK_BYTES, start - stream.tell())):
                    pass
                continue
            rules = rules or rules_of(plan)
            yield from cut_table(plan, options)
            del plan  # it holds the whole object, which must go before the next is loaded


def _load_torch(source: Source, stream: Stream, head: bytes, trust: bool) -> Any:
    if not trust and not head.startswith(b"PK"):
        return loading.load_legacy_torch(stream)
    with random_access(source, stream) as file:
        return loading.load_with_torch(file) if trust else loading.load_torch_archive(file)
