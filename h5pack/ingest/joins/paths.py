"""Values taken from paths: ``--sample-key``, ``--path-field``, partition folders, and the keys of labels."""

from __future__ import annotations

import os
import posixpath
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.files.listing import Listing
from h5pack.files.names import stem
from h5pack.files.urls import redact
from h5pack.formats.csv.cells import BOOLEANS, read_time, time_unit
from h5pack.formats.missing import means_missing
from h5pack.ingest.fields.selector import declared_columns
from h5pack.ingest.joins.join import for_each_row, for_each_segment, join
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Rows
from h5pack.schema import Array, Block, Coded, Ragged, Text, Values, field_names
from h5pack.system import shell_word
from h5pack.units import count

#: In place of the type of a partition key that ``--drop`` names.
DROPPED = "dropped"

_PARTITION = re.compile(r"(?=[^=]*[^\W\d])(\w[\w .%-]*)=(.*)")
_MISSING_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def join_paths(rows: Rows, files: Sequence[str], recipe: Recipe, partitions: Mapping[str, str]) -> Rows:
    """The rows with the fields that their paths give. ``files`` are those paths without HDF5 groups."""
    if not (recipe.path_field or partitions or recipe.sample_key):
        return rows
    paths, files = for_each_segment(rows, rows.paths), for_each_segment(rows, files)
    for name, kind in partitions.items():
        if kind != DROPPED and not recipe.transform and _has(rows, name):
            _check_partition(rows, files, name, recipe.na)
    blocks: dict[str, Block] = {
        "--path-field": {
            name: Coded.of(capture(pattern, path, "--path-field") for path in paths)
            for name, pattern in recipe.path_field
        },
        # Some programs write a partition's key into its files as well.
        "a partition folder": {
            name: _partition_values(files, name, kind, recipe.na)
            for name, kind in partitions.items()
            if kind != DROPPED and not _has(rows, name)
        },
    }
    if recipe.sample_key:
        blocks["--sample-key"] = {"key": Text.of(key_of(path, recipe.sample_key) for path in files)}
    for flag, block in blocks.items():
        rows = join(rows, for_each_row(rows, block), recipe, flag)
    return rows


def values_of_path(path: str, recipe: Recipe) -> tuple[object, ...]:
    """All that a path gives to the rows of its file."""
    patterns = [pattern for _, pattern in recipe.path_field] + [recipe.sample_key or "()"]
    captures = [match and match[1] for pattern in patterns for match in [re.search(pattern, path)]]
    return *captures, *_partitions_of(os.path.dirname(path)).items()


def _has(rows: Rows, name: str) -> bool:
    return name in rows.block or any(name in (each.columns or ()) for each in rows.headings.values())


def _check_partition(rows: Rows, files: list[str], name: str, na: tuple[str, ...]) -> None:
    """Refuse a column that has a partition's key for its name, but other values than its folders."""
    column, start = rows.column(name), 0
    if column is None or type(column) is Ragged or getattr(column, "ndim", 1) > 1:
        return
    for path, (_, length) in zip(files, rows.runs(), strict=True):
        word, cells = _partitions_of(os.path.dirname(path)).get(name), column[start : start + length]
        start += length
        distinct = np.unique(cells) if isinstance(cells, np.ndarray) else dict.fromkeys(cells.tolist())
        for cell in distinct if word is not None else ():
            if not _spells(str(word), cell, na):
                raise DataError(
                    f"its column {quote(name)} holds {quote(str(cell))}, but its folder says {quote(word)}; "
                    f"--field {shell_word(f'file_{name}={name}')} keeps both",
                    path=path,
                )


def _spells(word: str, value: Any, na: tuple[str, ...]) -> bool:
    """Whether a word from a folder's name stands for this value. A time may be given in a coarser unit."""
    if word.lower() == str(value).lower() or (means_missing(word, na) and means_missing(str(value), na)):
        return True
    with suppress(ValueError):
        if isinstance(value, np.datetime64) and (moment := read_time(word)):
            return bool(
                value.astype(f"M8[{time_unit(moment.traits)}]") == np.datetime64(moment.day_first, "ns")
            )
        if isinstance(value, np.datetime64):
            return str(value).startswith(word)
        return bool(value == float(BOOLEANS.get(word.lower(), word)))
    return False


def find_partitions(paths: Iterable[str], arguments: Sequence[str], recipe: Recipe) -> dict[str, str]:
    """The keys of folders such as ``year=2023``, each with its type: int64, float64, category or `DROPPED`.

    Folders that all the arguments begin with are ignored: they only say where the data lies.
    """
    steps = zip(*(posixpath.normpath(redact(each)).split("/") for each in arguments), strict=False)
    named = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, steps)]
    found: dict[str, list[str]] = {}
    folders = {os.path.dirname(path) for path in paths if "=" in path}
    for folder in sorted(folders):
        parts = posixpath.normpath(folder).split("/")
        below = parts[len(named) :] if parts[: len(named)] == named else parts
        for name, value in _partitions_of("/".join(below)).items():
            found.setdefault(name, []).append(value)
    taken = {name for name, _ in (*recipe.path_field, *recipe.attach, *recipe.field)}
    kinds = {name: _kind_of(values, recipe.na) for name, values in found.items() if name not in taken}
    names = tuple(kinds)
    for position, target in declared_columns(recipe, names).items():
        if target is None or str(target) in ("text", "category"):
            kinds[names[position]] = DROPPED if target is None else "category"
    return kinds


def _kind_of(values: list[str], na: tuple[str, ...]) -> str:
    present = [value for value in values if not means_missing(value, na)]
    if not present or not all(map(_WHOLE_NUMBER.fullmatch, present)):
        return "category"
    if len(present) == len(values):
        return "int64"
    return "float64" if all(abs(int(value)) <= 2**53 for value in present) else "category"


def _partitions_of(folder: str) -> dict[str, str]:
    matches = [match for part in folder.split("/") if (match := _PARTITION.fullmatch(part))]
    values = ["" if match[2] == _MISSING_PARTITION else unquote(match[2]) for match in matches]
    return dict(zip(field_names(unquote(match[1]) for match in matches), values, strict=True))


def _partition_values(paths: list[str], name: str, kind: str, na: tuple[str, ...]) -> Values:
    folders = list(map(os.path.dirname, paths))
    known = {folder: _partitions_of(folder).get(name, "") for folder in dict.fromkeys(folders)}
    if kind == "category":
        missing = {word.strip().lower() for word in na}
        return Coded.of("" if known[folder].lower() in missing else known[folder] for folder in folders)
    for folder, value in known.items():
        if kind == "float64" and means_missing(value, na):
            known[folder] = "nan"
        elif not _WHOLE_NUMBER.fullmatch(value):
            raise DataError(
                f"it is in no folder {name}=NUMBER, as other sources are; --drop {name} leaves that field "
                f"out, and --dtype {name}=category lets it be missing",
                path=paths[folders.index(folder)],
            )
    return np.array([known[folder] for folder in folders]).astype(kind)


def capture(pattern: str, path: str, flag: str) -> str:
    match = re.search(pattern, path)
    if not match or not match[1]:
        remedy = "write / between folders" if r"\\" in pattern else "mend it, or --exclude the file"
        raise DataError(f"{flag} {shell_word(pattern)} captures nothing in this path; {remedy}", path=path)
    return match[1]


def key_of(path: str, sample_key: str | None) -> str:
    """What a file's label is found by: its sample's key, or else its name without the extension."""
    if sample_key is not None:
        return capture(sample_key, path, "--sample-key")
    return stem(path)


def group_samples(listing: Listing, pattern: str, *, equal: bool) -> tuple[Listing, Array]:
    """The listing with each sample's files together, and where each sample starts (and the last ends).

    Samples come in the order of their first files. With ``equal``, all must have as many files.
    """
    search = re.compile(pattern).search
    numbers: dict[str, int] = {}
    samples = array("q")
    for path in listing.paths():
        match = search(path)
        samples.append(numbers.setdefault((match and match[1]) or key_of(path, pattern), len(numbers)))
    sample_of = np.frombuffer(samples, np.int64)
    sizes = np.bincount(sample_of)
    if equal and len(sizes) and (sizes != sizes[0]).any():
        tally = np.bincount(sizes)
        usual = int(sizes[tally[sizes].argmax()])
        odd = np.flatnonzero(sizes != usual)
        raise DataError(
            f"sample {quote(list(numbers)[odd[0]])} has {count(int(sizes[odd[0]]), 'file')}, "
            f"but most have {usual} (odd samples: {len(odd):,}); "
            "add or --exclude files, or let the number vary with --ragged",
            path=listing.path(int((sample_of == odd[0]).argmax())),
        )
    if (np.diff(sample_of) < 0).any():
        listing = listing.take(np.argsort(sample_of, kind="stable"))
    return listing, np.concatenate([[0], np.cumsum(sizes)])
