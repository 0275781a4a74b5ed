"""What a store holds, read without touching its rows."""

from __future__ import annotations

from dataclasses import dataclass

import h5py

from h5pack.schema import Array, Text
from h5pack.storage import format as layout
from h5pack.storage.read.survey import Dataset


@dataclass(frozen=True, eq=False)
class Inventory:
    """Datasets and their sizes on disk are by path within the store; categories are by field."""

    manifest: layout.Manifest
    datasets: dict[str, Dataset]
    stored_bytes: dict[str, int]
    categories: dict[str, Text]
    source_paths: Text
    #: A line for each source, with the columns `layout.FACT_COLUMNS`.
    source_facts: Array
    skipped: Text
    #: None for a shuffled store.
    segments: int | None


def take_inventory(group: h5py.Group, place: str) -> Inventory:
    manifest = layout.read_manifest(group, place)
    paths = [path for field in manifest.schema for path, *_ in layout.datasets_of(field)]
    coded = [field.name for field in manifest.schema if field.kind == "category"]
    return Inventory(
        manifest,
        datasets={path: Dataset.of(path, group[path]) for path in paths},
        stored_bytes={path: group[path].id.get_storage_size() for path in paths},
        categories={name: layout.read_text(group, layout.CATEGORIES.format(name)) for name in coded},
        source_paths=layout.read_text(group, layout.SOURCE_PATHS),
        source_facts=group[layout.SOURCE_FACTS][:],
        skipped=layout.read_text(group, layout.SKIPPED),
        segments=len(group[layout.SEGMENTS]) if manifest.shuffle_seed is None else None,
    )
