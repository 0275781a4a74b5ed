"""Values taken from paths: ``--sample-key``, ``--path-field``, partition folders, and the keys of labels."""

from __future__ import annotations

import os
import re
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import takewhile
from urllib.parse import unquote

import numpy as np

from h5pack.errors import DataError, quote
from h5pack.files.listing import Listing
from h5pack.files.names import stem
from h5pack.ingest.fields.cast import cast_fields
from h5pack.ingest.joins.labels import Labels
from h5pack.ingest.recipe import Recipe
from h5pack.ingest.rows import Rows
from h5pack.schema import Array, Block, Coded, Text, Values, field_names
from h5pack.storage.ledger import Segments
from h5pack.units import count

#: In place of the type of a partition key that ``--drop`` names.
DROPPED = "dropped"

_PARTITION = re.compile(r"([^\W\d][\w .%-]*)=(.*)")
_MISSING_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


def fields_of_paths(
    rows: Rows, files: Sequence[str], recipe: Recipe, partitions: Mapping[str, str], labels: Labels | None
) -> list[Block]:
    """Fields with a value for each segment of the rows. ``files`` are their paths without HDF5 groups."""
    if not (recipe.sample_key or recipe.path_field or partitions or labels):
        return []
    numbers = rows.segments.table[:, 1].tolist()
    paths, files = [rows.paths[n] for n in numbers], [files[n] for n in numbers]
    blocks: list[Block] = [
        {name: Coded.of(capture(pattern, path, "--path-field") for path in paths)}
        for name, pattern in recipe.path_field
    ]
    for name, kind in partitions.items():
        # Some programs write the key into the files as well.
        is_stored = name in rows.block or any(name in (each.columns or ()) for each in rows.headings.values())
        if kind != DROPPED and not is_stored:
            blocks.append({name: _partition_values(files, name, kind)})
    keys = [key_of(path, recipe.sample_key) for path in files] if recipe.sample_key or labels else []
    if recipe.sample_key:
        blocks.append({"key": Text.of(keys)})
    if labels:
        blocks.append(labels.of(keys))
    return blocks


def add_fields(rows: Rows, blocks: list[Block], recipe: Recipe) -> Rows:
    """The rows with further fields, given with a value for each segment."""
    added: Block = {}
    for name, values in (item for block in blocks for item in block.items()):
        if name in rows.block or name in added:
            raise DataError(f"two fields are called {quote(name)}; rename the source's with --field")
        added[name] = values
    if not added:
        return rows
    starts = rows.segments.table[:, 0]
    segments = Segments(np.column_stack([np.arange(len(starts)), rows.segments.table[:, 1:]]))
    added = cast_fields(Rows(added, segments=segments, paths=rows.paths), recipe).block
    each_row = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
    return rows.with_fields({name: values[each_row] for name, values in added.items()})


def find_partitions(paths: Iterable[str], arguments: Sequence[str], taken: Collection[str]) -> dict[str, str]:
    """The keys of folders such as ``year=2023``, each with its type: int64 or category.

    A folder that every argument names is where the data lies, and says nothing of its rows.
    """
    steps = zip(*(os.path.normpath(each).split("/") for each in arguments), strict=False)
    named = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, steps)]
    found: dict[str, list[str]] = {}
    folders = {os.path.dirname(path) for path in paths if "=" in path}
    for folder in sorted(folders):
        parts = os.path.normpath(folder).split("/")
        below = parts[len(named) :] if parts[: len(named)] == named else parts
        for name, value in _partitions_of("/".join(below)).items():
            found.setdefault(name, []).append(value)
    return {
        name: "int64" if all(map(_WHOLE_NUMBER.fullmatch, values)) else "category"
        for name, values in found.items()
        if name not in taken
    }


def _partitions_of(folder: str) -> dict[str, str]:
    matches = [match for part in folder.split("/") if (match := _PARTITION.fullmatch(part))]
    values = ["" if match[2] == _MISSING_PARTITION else unquote(match[2]) for match in matches]
    return dict(zip(field_names(unquote(match[1]) for match in matches), values, strict=True))


def _partition_values(paths: list[str], name: str, kind: str) -> Values:
    folders = list(map(os.path.dirname, paths))
    known = {folder: _partitions_of(folder).get(name, "") for folder in dict.fromkeys(folders)}
    if kind == "category":
        return Coded.of(map(known.__getitem__, folders))
    for folder, value in known.items():
        if not _WHOLE_NUMBER.fullmatch(value):
            raise DataError(
                f"it is in no folder {name}=NUMBER, as other sources are; --drop {name} leaves that field "
                f"out, and --dtype {name}=category lets it be missing",
                path=paths[folders.index(folder)],
            )
    return np.array([int(known[folder]) for folder in folders], np.int64)


def capture(pattern: str, path: str, flag: str) -> str:
    match = re.search(pattern, path)
    if not match or not match[1]:
        raise DataError(
            f"{flag} {pattern!r} captures nothing in this path; mend it, or --exclude the file", path=path
        )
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
