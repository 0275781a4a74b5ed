"""What a conversion tells its caller: notes and progress as it goes, and a summary at the end."""

from __future__ import annotations

import warnings
from math import prod
from typing import Any

from h5pack.bfloat16 import type_name
from h5pack.errors import H5packWarning, Note
from h5pack.files.urls import redact
from h5pack.schema import Field, label_among
from h5pack.storage.format import Manifest, datasets_of

_SHOWN_COLUMNS = 100
_MAX_NAMES_SEARCHED = 10_000


class Observer:
    """Collects notes, one for each topic, and issues warnings. The command line uses a subclass."""

    def __init__(self) -> None:
        self.notes: dict[str, Note] = {}

    def note(self, *notes: Note) -> None:
        for note in notes:
            if note.topic not in self.notes:
                self.notes[note.topic] = note
                self.announce(note)

    def announce(self, note: Note) -> None:
        if note.warning:
            warnings.warn(note.text, H5packWarning, stacklevel=2)

    def progress(self, stage: str, done_bytes: int, total_bytes: int) -> None:
        """``total_bytes`` is 0 if it is not known."""


class Collector(Observer):
    """Only collects notes."""

    def announce(self, note: Note) -> None:
        pass


def summarize(output: str, manifest: Manifest, observer: Observer, **facts: Any) -> dict[str, Any]:
    """The summary that `convert` and `merge` return and ``--json`` prints."""
    dialect = (manifest.rules or {}).get("dialect")
    detected = None
    if dialect is not None:
        from h5pack.formats.csv.dialect import describe_dialect

        detected = describe_dialect(dialect)
    notes = observer.notes.values()
    return {
        "output": redact(output),
        "rows": manifest.rows,
        **facts,
        "fields": [_describe(field, manifest) for field in manifest.schema],
        "constants": [{"name": each.name, "description": each.describe()} for each in manifest.constants],
        "compression": manifest.tuning.compression,
        "checksum": manifest.tuning.checksum,
        "chunk_cache": {"bytes": manifest.cache.nbytes, "slots": manifest.cache.slots},
        "detected": detected,
        "skipped_rows": manifest.skipped_rows,
        "skipped_files": manifest.skipped_files,
        "notes": [note.text for note in notes if not note.warning],
        "warnings": [note.text for note in notes if note.warning],
    }


def label_in_data(manifest: Manifest) -> list[Note]:
    """A note if a column named like a label is in ``data``, where it would leak into training."""
    columns = next((field.columns for field in manifest.schema if field.name == "data"), None) or ()
    if len(columns) > _MAX_NAMES_SEARCHED or (label := label_among(columns)) is None:
        return []
    return [Note("label", f"`{label}` is inside `data`; --field y={label} takes it out", warning=False)]


def _describe(field: Field, manifest: Manifest) -> dict[str, Any]:
    path, dtype, _, _ = next(datasets_of(field))
    chunks = manifest.chunks[path]
    return {
        "name": field.name,
        "kind": field.kind,
        "dtype": type_name(field.dtype),
        "row_shape": list(field.shape),
        "description": field.describe(),
        "columns": field.columns and list(field.columns[:_SHOWN_COLUMNS]),
        "attrs": dict(field.attrs),
        "chunks": chunks,
        "tile": manifest.tiles.get(field.name),
        "chunk_bytes": dtype.itemsize * prod(chunks),
    }
