"""Refusing a search whose files may give some rows twice, or that has passed over a file of rows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from h5pack.errors import DataError
from h5pack.files.listing import Listing
from h5pack.files.names import format_suffix, stem, without_query
from h5pack.schema import Array
from h5pack.system import shell_word

_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
_ENDINGS = re.compile(r"(?:\.[A-Za-z]\w*)+$")
_DIGITS = re.compile(r"\d+(?!.*/)")
_MEMBER = re.compile(r"(.*/)?([^/]+)(\.(?:zip|tar|t[gbx]z|tbz2|tzst|tar\.\w+))/(.+)", re.IGNORECASE)


def refuse_lost(found: Listing, left_out: list[str], suffixes: Collection[str]) -> None:
    """Raise if a file that was left out has an ending of data, or is one of a numbered series of sources.

    One that shares its name with a source, as ``a.csv.bak`` does with ``a.csv``, is a copy or a companion.
    """
    taken = {_ENDINGS.sub("", path) for path in found.paths()} if left_out else set()
    series = {_DIGITS.sub("0", name) for name in taken}
    for path in left_out if taken else ():
        name = _ENDINGS.sub("", path)
        is_data = any(f".{each}" in suffixes for each in path[len(name) :].lower().split("."))
        if name not in taken and (is_data or _DIGITS.sub("0", name) in series):
            raise DataError(
                "it may hold rows, but is not of a kind that is read beside the other files; "
                f"name it as a source to read it, or leave it out with {_exclude(path)}",
                path=path,
            )


def refuse_copies(found: Listing, suffixes: Collection[str]) -> None:
    """Raise if a file lies beside itself in another format, compressed, or in an archive."""
    if len({path[-8:].partition(".")[2] for path in found.paths()}) > 1:
        names = _hashes(_without_format(path, suffixes) for path in found.paths())
        order = names.argsort(kind="stable")
        for place in np.flatnonzero(np.diff(names[order]) == 0)[:1]:
            raise _copy(found.path(order[place]), found.path(order[place + 1]))
    if not found.all_local:
        files = _hashes(zip(found.paths(), found.sizes.tolist(), strict=True))
        for place in np.flatnonzero(np.isin(_hashes(_unpacked(found)), files))[:1]:
            raise _copy(list(_unpacked(found))[place][0], _MEMBER.sub(r"\1\2\3", found.path(place // 2)))


def _without_format(path: str, suffixes: Collection[str]) -> tuple[str, str, str]:
    """What a file shares with its copy in another format: its folder, its stem, and any other ending.

    In an archive only tables count as formats, as other endings may name the fields of one sample.
    """
    suffix, formats = format_suffix(path), _TABLES if _MEMBER.match(without_query(path)) else suffixes
    return path.rpartition("/")[0], stem(path), "" if suffix in formats else suffix


def _unpacked(found: Listing) -> Iterator[tuple[str, int]]:
    """For each file, the two paths at which a member of an archive would be unpacked, with its size."""
    for path, size in zip(found.paths(), found.sizes.tolist(), strict=True):
        folder, archive, _, name = match.groups("") if (match := _MEMBER.match(path)) else [""] * 4
        yield from ((folder + name, size), (f"{folder}{archive}/{name}", size))


def _hashes(keys: Iterable[object]) -> Array:
    """A hash of each key. A set of millions of paths would take too much memory."""
    return np.fromiter(map(hash, keys), np.int64)


def _copy(path: str, copy: str) -> DataError:
    advice = f"leave it out with {_exclude(copy)}, or name both as sources to read both"
    return DataError(f"it seems to hold the rows of {path} again; {advice}", path=copy)


def _exclude(path: str) -> str:
    return f"--exclude {shell_word(path.rpartition('/')[2])} or a glob"
