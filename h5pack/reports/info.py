"""What a store holds and how it is laid out. The text is made from the JSON record, so they agree."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from h5pack.bfloat16 import type_name
from h5pack.schema import Field
from h5pack.storage import format as layout
from h5pack.storage.ledger import Role
from h5pack.storage.read.handle import OpenFile
from h5pack.storage.read.survey import Inventory, find_stores, surveyed
from h5pack.system import shell_word
from h5pack.text_tables import one_line, some, table
from h5pack.units import count, format_size

Record = dict[str, Any]

_SHOWN = 5


def describe(
    path: str, group: str | None, *, stats: bool, complete: bool, listed: int = _SHOWN
) -> list[Record]:
    """A record for the store in ``group`` or, without one, for each store in the file.

    Unless ``complete``, the lists that can have millions of entries are cut to the first ``listed``.
    """
    with surveyed(path) as (file, handle):
        groups = find_stores(handle, file.path, group)
        cut = slice(None if complete else listed)
        records = [_record(file, name, Inventory.of(file, handle[name]), cut) for name in groups]
    if stats:
        from h5pack.reports.stats import gather

        for record in records:
            record["stats"] = gather(path, record["group"])
    return records


def _record(file: OpenFile, group: str, store: Inventory, listed: slice) -> Record:
    manifest = store.manifest
    fields = [_field(field, store, listed) for field in manifest.schema]
    cache = f"rdcc_nbytes={manifest.cache.nbytes}, rdcc_nslots={manifest.cache.slots}"
    name = f"fsspec.open({file.path!r}).open()" if file.is_remote else repr(file.path)
    sources = zip(store.source_paths[listed].tolist(), store.source_facts[listed].tolist(), strict=True)
    return {
        "path": file.path,
        "group": group,
        "format": layout.format_needed(manifest.schema),
        "rows": manifest.rows,
        "file_bytes": file.size,
        "fields": fields,
        "constants": [
            {"name": each.name, "type": each.describe(), "shape": each.shape, "attrs": each.attrs}
            for each in manifest.constants
        ],
        "compression": manifest.tuning.compression,
        "access": manifest.tuning.access,
        "checksum": manifest.tuning.checksum,
        "cache": {"rdcc_nbytes": manifest.cache.nbytes, "rdcc_nslots": manifest.cache.slots},
        "h5py": f'h5py.File({name}, "r", {cache})' + ("" if group == "/" else f"[{group!r}]"),
        "needs_plugin": any(
            each.needs_plugin for dataset in store.datasets.values() for each in dataset.filters
        ),
        "shuffle_seed": manifest.shuffle_seed,
        "part": manifest.part and {"index": manifest.part.index, "count": manifest.part.count},
        "dialect": (manifest.rules or {}).get("dialect"),
        "segments": store.segments,
        "source_count": len(store.source_paths),
        "source_bytes": int(store.source_facts[:, 0].clip(0).sum()),
        "sources": [
            {"path": name, "bytes": None if size < 0 else size, "role": Role(role).name.lower()}
            for name, (size, _, _, role) in sources
        ],
        "skipped_rows": manifest.skipped_rows,
        "skipped_files": manifest.skipped_files,
        "skipped": store.skipped[listed].tolist(),
    }


def _field(field: Field, store: Inventory, listed: slice) -> Record:
    paths = [path for path, *_ in layout.datasets_of(field)]
    values, names = store.datasets[paths[0]], store.categories.get(field.name)
    return {
        "name": field.name,
        "original": field.original,
        "kind": field.kind,
        "type": field.describe(),
        "dtype": "str" if field.kind == "text" else type_name(field.decoded.dtype),
        "shape": [store.manifest.rows, *field.row_shape],
        "columns": field.columns,
        "attrs": field.attrs,
        **({"encoding": asdict(field.encoding)} if field.encoding else {}),
        "category_count": None if names is None else len(names),
        "categories": None if names is None else names[listed].tolist(),
        "chunks": values.chunks,
        "chunk_bytes": values.chunk_bytes,
        "bytes": sum(store.datasets[path].nbytes for path in paths),
        "stored_bytes": sum(store.stored_bytes[path] for path in paths),
    }


def lines(records: list[Record]) -> list[str]:
    """One store in full. Of several, a list, or each in full if there are statistics to show."""
    if len(records) == 1 or "stats" in records[0]:
        return [line for record in records for line in ("", *_store_lines(record))][1:]
    path = records[0]["path"]
    rows = [
        [
            record["group"],
            count(record["rows"], "row"),
            format_size(sum(field["stored_bytes"] for field in record["fields"])),
            some([field["name"] for field in record["fields"][:_SHOWN]], len(record["fields"])),
        ]
        for record in records
    ]
    command = " ".join(map(shell_word, ["h5pack", "info", path, "--group", records[-1]["group"]]))
    return [
        f"{one_line(path)}: {len(records)} stores, {format_size(records[0]['file_bytes'])}",
        *table(rows, right=(1, 2)),
        one_line(f"For one of them: {command}"),
    ]


def _store_lines(record: Record) -> list[str]:
    fields = record["fields"]
    name = record["path"] if record["group"] == "/" else f"{record['path']}, group {record['group']}"
    head = f"{count(record['rows'], 'row')}, {count(len(fields), 'field')}"
    text = [f"{one_line(name)}: {head}; the file has {format_size(record['file_bytes'])}", ""]
    if fields:
        titles = ["field", "row", "chunks", "chunk", "data", "on disk"]
        text += [*table([titles, *map(_field_row, fields)], right=(3, 4, 5)), ""]
    notes = [note for field in fields for note in _field_notes(field)]
    text += table([*notes, *storage_facts(record), *_source_facts(record)])
    text += ["", "In plain h5py:"]
    if record["needs_plugin"]:
        text.append("  import hdf5plugin  # blosc needs this plugin; other HDF5 tools need HDF5_PLUGIN_PATH")
    text.append(f"  {record['h5py']}")
    if "stats" in record:
        from h5pack.reports.stats import stats_lines

        text += stats_lines(record["stats"])
    return text


def _field_row(field: Record) -> list[str]:
    sizes = (field[key] for key in ("chunk_bytes", "bytes", "stored_bytes"))
    return [field["name"], field["type"], str(field["chunks"] or "-"), *map(format_size, sizes)]


def _field_notes(field: Record) -> list[list[str]]:
    notes = []
    if field["original"] is not None:
        notes.append([field["name"], f"named {field['original']!r} in the sources"])
    if field["columns"]:
        notes.append(
            [f"{field['name']} columns", some(field["columns"][: 2 * _SHOWN], len(field["columns"]))]
        )
    if field["categories"]:
        notes.append([f"{field['name']} categories", some(field["categories"], field["category_count"])])
    if field["attrs"]:
        notes.append([f"{field['name']} attrs", "; ".join(_attrs(field))])
    return notes


def _attrs(owner: Record) -> list[str]:
    words = {key: value if isinstance(value, list) else [value] for key, value in owner["attrs"].items()}
    return [f"{key} {', '.join(map(str, value))}" for key, value in words.items()]


def storage_facts(record: Record) -> list[list[str]]:
    """A store's constants, and how it was read and written, as pairs of a heading and a text."""
    facts = [
        [f"{each['name']} constant", "; ".join([each["type"], *_attrs(each)])] for each in record["constants"]
    ]
    checksums = "checksums" if record["checksum"] else "no checksums"
    facts.append(["tuning", f"compression {record['compression']}, {record['access']} access, {checksums}"])
    if record["shuffle_seed"] is not None:
        facts.append(["order", f"shuffled with seed {record['shuffle_seed']}"])
    if record["part"]:
        facts.append(["part", "{index}/{count}; `h5pack merge` joins the parts".format(**record["part"])])
    if record["dialect"]:
        from h5pack.formats.csv.dialect import describe_dialect

        facts.append(["read as", describe_dialect(record["dialect"])])
    return facts


def _source_facts(record: Record) -> list[list[str]]:
    totals = [count(record["source_count"], "source")]
    if record["source_bytes"]:
        totals.append(format_size(record["source_bytes"]))
    if record["segments"]:
        totals.append(count(record["segments"], "segment"))
    facts = [["sources", ", ".join(totals)]]
    if any(source["path"] for source in record["sources"]):
        names = [source["path"] or "(unnamed)" for source in record["sources"]]
        facts.append(["", some(names, record["source_count"])])
    if record["skipped_rows"] or record["skipped_files"]:
        facts.append(
            ["skipped", f"{count(record['skipped_rows'], 'row')}, {count(record['skipped_files'], 'file')}"]
        )
        facts += [["", message] for message in record["skipped"]]
        if record["skipped_rows"] + record["skipped_files"] > len(record["skipped"]):
            facts.append(["", "--json lists all that are recorded"])
    return facts
