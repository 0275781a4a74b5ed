"""A look at a group before something is written to it or modelled on it."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

import h5py

from h5pack.errors import StoreError
from h5pack.storage import format as layout
from h5pack.storage.access import open_h5py, open_shared
from h5pack.storage.ledger import Entry, Segments, read_entries


@dataclass
class Existing:
    """Whether the group holds anything and, if that is a store, its records."""

    occupied: bool
    manifest: layout.Manifest | None = None
    categories: dict[str, list[str]] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    segments: Segments | None = None
    skipped: list[str] = field(default_factory=list)


def inspect(path: str, group: str, *, with_ledger: bool = False) -> Existing:
    descriptor = open_shared(path)
    try:
        with open_h5py(path) as file:
            _check_parents(file, path, group)
            if group not in file:
                return Existing(occupied=False)
            return read_existing(file[group], path, with_ledger=with_ledger)
    finally:
        os.close(descriptor)


def read_existing(node: h5py.HLObject, place: str, *, with_ledger: bool) -> Existing:
    if not isinstance(node, h5py.Group) or not layout.is_store(node):
        return Existing(occupied=not isinstance(node, h5py.Group) or len(node) > 0)
    manifest = layout.read_manifest(node, place)
    existing = Existing(True, manifest)
    try:
        for each in manifest.schema:
            if each.kind == "category":
                names = layout.read_text(node, layout.CATEGORIES.format(each.name))
                existing.categories[each.name] = names.tolist()
        if with_ledger:
            existing.entries = read_entries(node)
            existing.skipped = layout.read_text(node, layout.SKIPPED).tolist()
            existing.segments = Segments(node[layout.SEGMENTS][:]) if layout.SEGMENTS in node else None
    except (KeyError, OSError, RuntimeError) as error:
        raise StoreError(f"{place}: the store's records are damaged ({error})") from error
    return existing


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
