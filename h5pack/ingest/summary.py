"""What a conversion did and decided, as plain data."""

from __future__ import annotations

from math import prod
from typing import Any

from h5pack.files.remote import redact
from h5pack.ingest.observer import Observer
from h5pack.schema import Field
from h5pack.storage.format import Manifest, datasets_of

_SHOWN_COLUMNS = 100


def summarize(output: str, manifest: Manifest, observer: Observer, **facts: Any) -> dict[str, Any]:
    """The summary that `convert` and `merge` return and ``--json`` prints. docs/recipes.md lists its keys."""
    dialect = (manifest.rules or {}).get("dialect")
    detected = None
    if dialect is not None:
        from h5pack.formats.csv.detect.sampling import describe_dialect

        detected = describe_dialect(dialect)
    notes = observer.notes.values()
    return {
        "output": redact(output),
        "rows": manifest.rows,
        **facts,
        "fields": [_describe(field, manifest) for field in manifest.schema],
        "compression": manifest.tuning.compression,
        "checksum": manifest.tuning.checksum,
        "chunk_cache": {"bytes": manifest.cache.nbytes, "slots": manifest.cache.slots},
        "detected": detected,
        "skipped_rows": manifest.skipped_rows,
        "skipped_files": manifest.skipped_files,
        "notes": [note.text for note in notes if not note.warning],
        "warnings": [note.text for note in notes if note.warning],
    }


def _describe(field: Field, manifest: Manifest) -> dict[str, Any]:
    path, dtype, _, _ = next(datasets_of(field))
    chunks = manifest.chunks[path]
    return {
        "name": field.name,
        "kind": field.kind,
        "dtype": str(field.dtype),
        "row_shape": list(field.shape),
        "description": field.describe(),
        "columns": field.columns and list(field.columns[:_SHOWN_COLUMNS]),
        "chunks": chunks,
        "chunk_bytes": dtype.itemsize * prod(chunks),
    }
