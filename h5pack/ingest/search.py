"""Finding the files that h5pack has a reader for, and telling which readers those are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from h5pack.errors import DataError
from h5pack.files.finding import Search, find_sources
from h5pack.files.listing import Listing
from h5pack.files.names import format_suffix
from h5pack.formats.options import ReadOptions
from h5pack.formats.registry import MEDIA_SUFFIXES, SPARE_SUFFIXES, SUFFIXES, detect_format, sniff

# The files with each ending whose content is looked at.
_LOOKS = 8


def find_readable(
    arguments: Sequence[str],
    options: ReadOptions | None = None,
    ignore: Collection[str] = (),
    *,
    opened: Collection[str] = (),
) -> Listing:
    """List the sources that the arguments name, except those whose real paths are in ``ignore``.

    The archives in ``opened`` give their members, even if those make up samples.
    """
    options = options or ReadOptions()

    def is_readable(head: bytes, suffix: str) -> bool:
        return (
            sniff(head, suffix) not in (None, "image", "audio") or options.format == sniff(head, "") == "npz"
        )

    def joins_samples(path: str) -> bool:
        return options.format in (None, "webdataset") and not options.sample_key and path not in opened

    given, everything = options.format is not None, options.format == "bytes"
    asked_for = [suffix for suffix, name in MEDIA_SUFFIXES.items() if name == options.format]
    search = Search(
        asked_for or SUFFIXES,
        is_readable,
        SPARE_SUFFIXES,
        options.include,
        options.exclude,
        given,
        everything,
        joins_samples,
        MEDIA_SUFFIXES,
    )
    return find_sources(arguments, search, ignore=ignore)


def formats_among(listing: Listing, options: ReadOptions) -> set[str]:
    """The formats of the first few files with each ending. Empty if a source cannot be seen yet."""
    formats, looks = set(), Counter[str]()
    for number, path in enumerate(listing.paths()):
        looks[suffix := format_suffix(path)] += 1
        if looks[suffix] <= _LOOKS:
            source = listing[number]
            if source.is_pipe and number:  # one program may be feeding several pipes in turn
                return set()
            with suppress(DataError), source.open(peek_only=True) as stream:  # reading it gives the error
                formats.add(detect_format(source, stream, options))
    return formats
