"""Matching files by name: attached files with their sources, and files with the keys of a table of labels."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence

from h5pack.errors import DataError, quote
from h5pack.files.names import stem
from h5pack.files.source import STDIN
from h5pack.files.urls import is_url
from h5pack.ingest.joins.paths import capture, key_of

_WORD = re.compile(r"\d+|[^\W\d_]+")


def pair_files(
    sources: Sequence[str], attached: Sequence[str], pair: str | None, sample_key: str | None
) -> dict[str, int] | None:
    """For each source that has a partner, the number of that attached file. None if they go by position.

    They go by name under ``--pair REGEX``, or if any name is on both sides.
    """
    if pair == "position" or STDIN in (*sources[:1], *attached[:1]):
        return None
    if pair is not None:
        ours, theirs = ([capture(pair, path, "--pair") for path in paths] for paths in (sources, attached))
    elif sample_key is not None:
        search = re.compile(sample_key).search
        ours = [key_of(path, sample_key) for path in sources]
        theirs = [match[1] if (match := search(path)) else stem(path) for path in attached]
    else:
        ours, theirs = _names(sources, attached)
    if pair is None and set(ours).isdisjoint(theirs):
        _refuse_crossed_names(sources, attached)
        return None
    for names, paths in ((ours, sources), (theirs, attached)):
        if (name := _repeated(names)) is not None:
            first, second, *_ = (path for path, own in zip(paths, names, strict=True) if own == name)
            raise DataError(
                f"{first} and {second} would both be paired as {quote(name)}; give --pair a pattern that "
                "tells them apart, or pair row for row with --pair position"
            )
    numbers = {name: number for number, name in enumerate(theirs)}
    return {path: numbers[name] for path, name in zip(sources, ours, strict=True) if name in numbers}


def _refuse_crossed_names(sources: Sequence[str], attached: Sequence[str]) -> None:
    """Refuse to go by position if that would give ``case4_scan`` the rows of ``case5_mask``."""
    if len(sources) != len(attached):
        return
    ours, theirs = _telling_words(sources), _telling_words(attached)
    if set(ours).isdisjoint(theirs) or _repeated(ours) or _repeated(theirs):
        return
    for source, file, own, other in zip(sources, attached, ours, theirs, strict=True):
        if own != other:
            raise DataError(
                f"by position it would get the rows of {file}, but the names suggest otherwise; --pair REGEX "
                'gives the name to pair by, such as "(\\d+)_", and --pair position pairs row for row',
                path=source,
            )


def _telling_words(paths: Sequence[str]) -> list[str]:
    """Each file's name without the words and numbers that all the others have in the same place."""
    names = [[word.lstrip("0") for word in _WORD.findall(stem(path).casefold())] for path in paths]
    for end in (0, -1):
        while all(names) and len({words[end] for words in names}) == 1:
            for words in names:
                del words[end]
    return [" ".join(words) for words in names]


def _names(*sides: Sequence[str]) -> list[list[str]]:
    """The files' names without endings, in any case, and with as many of their folders as tell them apart."""
    steps = [[[*path.split("/")[:-1], stem(path)] for path in paths] for paths in sides]
    for depth in range(1, 1 + max(len(each) for side in steps for each in side)):
        exact = [["/".join(each[-depth:]) for each in side] for side in steps]
        for names in ([list(map(str.casefold, side)) for side in exact], exact):
            if all(_repeated(side) is None for side in names):
                return names
    return [list(map(stem, paths)) for paths in sides]


def _repeated(names: Sequence[str]) -> str | None:
    return None if len(set(names)) == len(names) else Counter(names).most_common(1)[0][0]


def label_key(path: str, keys: Container[str], sample_key: str | None) -> str | None:
    """The key that names a file: its sample's, or the longest end of its path, with or without ending."""
    spellings = [key_of(path, sample_key)] if sample_key else _ends_of(path)
    return next((key for key in spellings if key in keys), None)


def _ends_of(path: str) -> Iterator[str]:
    *folders, name = (path if is_url(path) else os.path.abspath(path).replace(os.sep, "/")).split("/")
    for start in range(len(folders) + 1):
        yield from ("/".join([*folders[start:], last]) for last in (name, stem(name)))
