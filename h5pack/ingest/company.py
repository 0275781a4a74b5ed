"""Telling whether the keys of a dict name fields or samples, by the other sources or by the store."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial

from h5pack.errors import DataError
from h5pack.files.listing import Listing
from h5pack.files.source import Source
from h5pack.formats.objects.keyed import KEY_NAME
from h5pack.formats.options import Company, ReadOptions
from h5pack.formats.registry import detect_format, read_jobs
from h5pack.formats.table_builder import INDEX_NAME
from h5pack.schema import Schema


def company_of_sources(listing: Listing, options: ReadOptions) -> Company:
    if len(listing) < 2:
        return Company(len(listing))
    return Company(len(listing), _SameKeys(listing[0], listing[1], options))


def company_of_store(schema: Schema) -> Company:
    """For rows that join a store: a dict's keys name fields, unless the store has a field of such keys."""
    return Company(
        0, partial(bool, not any(field.name.rpartition(".")[2] in (KEY_NAME, INDEX_NAME) for field in schema))
    )


class _SameKeys:
    """Whether two sources share most of their keys. They are read for this only if a reader asks."""

    def __init__(self, first: Source, second: Source, options: ReadOptions) -> None:
        self._sources = first, second
        self._options = replace(options, company=company_of_store(()))

    def __call__(self) -> bool:
        return self._answer

    @cached_property
    def _answer(self) -> bool:
        if any(source.is_pipe for source in self._sources):
            return True
        try:
            first, second = map(self._keys, self._sources)
        except DataError:  # the conversion reports it
            return True
        return 2 * len(first & second) >= min(len(first), len(second))

    def _keys(self, source: Source) -> set[str]:
        with source.open() as stream:
            format = detect_format(source, stream, self._options)
            with closing(read_jobs(source, stream, format, self._options, None)) as jobs:
                return next((set(job.run().names) for job in jobs), set())
