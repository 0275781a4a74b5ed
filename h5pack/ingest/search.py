"""Finding the files that h5pack has a reader for."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from h5pack.files.finding import Search, find_sources
from h5pack.files.listing import Listing
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import SPARE_SUFFIXES, SUFFIXES, sniff


def find_readable(
    arguments: Sequence[str], options: ReadOptions | None = None, ignore: Collection[str] = ()
) -> Listing:
    """List the sources that the arguments name, except those whose real paths are in ``ignore``."""
    options = options or ReadOptions()

    def is_readable(head: bytes, suffix: str) -> bool:
        return sniff(head, suffix) is not None or options.format == sniff(head, "") == "npz"

    given, everything = options.format is not None, options.format == "bytes"
    search = Search(
        SUFFIXES, is_readable, SPARE_SUFFIXES, options.include, options.exclude, given, everything
    )
    return find_sources(arguments, search, ignore=ignore)
