"""A look at a group before something is written to it or modelled on it."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import h5py

from h5pack.axes import Constant
from h5pack.errors import StoreError
from h5pack.schema import Array, Schema
from h5pack.storage import format as layout
from h5pack.storage.history import Run
from h5pack.storage.journal import read_superblock
from h5pack.storage.ledger import Entry, Segments, read_entries
from h5pack.storage.read.handle import open_file


@dataclass
class Existing:
    """Whether the group holds anything and, if that is a store, its records."""

    #: The names in the group or, for a dataset, its own.
    contents: list[str]
    manifest: layout.Manifest | None = None
    #: Whether anything but the store is there: other names, or attributes.
    extras: bool = False
    #: Whether the group, or one just below it, is a store.
    holds_store: bool = False
    categories: dict[str, list[str]] = field(default_factory=dict)
    constants: dict[str, Constant] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    segments: Segments | None = None
    skipped: list[str] = field(default_factory=list)
    #: The attributes that other programs gave to fields and their datasets, by path.
    attributes: dict[str, dict[str, Any]] = field(default_factory=dict)
    file_bytes: int = 0

    @property
    def occupied(self) -> bool:
        return bool(self.contents)

    @property
    def schema(self) -> Schema:
        return self.manifest.schema if self.manifest else ()

    def runs(self) -> list[tuple[Run, range, range]]:
        """Each run, with the numbers of its entries and of its rows."""
        if self.manifest is None:
            return []
        runs = [*self.manifest.runs, Run(len(self.entries), self.manifest.rows)]
        return [
            (run, range(run.first_source, after.first_source), range(run.first_row, after.first_row))
            for run, after in pairwise(runs)
        ]


def is_hdf5(path: str) -> bool:
    with open(path, "rb") as file:
        return any(read_superblock(file.fileno())[1])


def inspect(path: str, group: str, *, with_ledger: bool = False) -> Existing:
    """What is in a group of a file or URL."""
    with closing(open_file(path, cache=False)) as opened, opened.open_h5py() as file:
        _check_parents(file, opened.path, group)
        if group not in file:
            return Existing([])
        return replace(
            read_existing(file[group], opened.path, with_ledger=with_ledger), file_bytes=opened.size
        )


def read_existing(node: h5py.HLObject, place: str, *, with_ledger: bool) -> Existing:
    if not isinstance(node, h5py.Group):
        return Existing([node.name])
    if not layout.is_store(node):
        below = (node.get(name) for name in node)
        return Existing(list(node), holds_store=any(each and layout.is_store(each) for each in below))
    manifest = layout.read_manifest(node, place)
    extras = len(node) > len(manifest.schema) + 1 or len(node.attrs) > 1
    existing = Existing(list(node), manifest, extras, holds_store=True)
    try:
        for each in manifest.schema:
            if each.has_categories:
                names = layout.read_text(node, layout.CATEGORIES.format(each.name))
                existing.categories[each.name] = names.tolist()
        existing.constants = layout.read_constants(node, manifest)
        if with_ledger:
            existing.entries = read_entries(node)
            existing.skipped = layout.read_text(node, layout.SKIPPED).tolist()
            existing.segments = Segments(node[layout.SEGMENTS][:]) if layout.SEGMENTS in node else None
            existing.attributes = _added_attributes(node, manifest.schema)
    except (KeyError, OSError, RuntimeError, ValueError) as error:
        raise StoreError(f"{place}: the store's records are damaged ({error})") from error
    return existing


def _added_attributes(group: h5py.Group, schema: Schema) -> dict[str, dict[str, Any]]:
    """The attributes that other programs gave to the fields, less references, which fit only this file."""
    found: dict[str, dict[str, Any]] = {}
    for each in schema:
        own = {"columns", "categories", "tile", *(["units"] if each.dtype.kind in "Mm" else [])}
        for path in {each.name, *(path for path, *_ in layout.datasets_of(each))}:
            attributes = group[path].attrs if path in group else {}  # the first pass of a shuffle has none
            for name in set(attributes) - own - {"DIMENSION_LIST", "REFERENCE_LIST"}:
                found.setdefault(path, {})[name] = attributes[name]
    return found


def read_origins(path: str, group: str) -> Array:
    """For each row of a shuffled store, the number of its source and its row there."""
    with closing(open_file(path, cache=False)) as opened, opened.open_h5py() as file:
        origins: Array = file[group][layout.ORIGINS][:]
    return origins


def _check_parents(file: h5py.File, path: str, group: str) -> None:
    parent = file
    for name in filter(None, group.split("/")):
        if not isinstance(parent, h5py.Group):
            raise StoreError(f"{path}: {parent.name} is a dataset, so it cannot hold the group {group}")
        if layout.is_store(parent) and any(
            name == each.name for each in layout.read_manifest(parent, path).schema
        ):
            raise StoreError(f"{path}: {name} is a field of the store at {parent.name}; choose another group")
        if name not in parent:
            return
        parent = parent[name]
