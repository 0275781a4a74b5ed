"""Parquet files, a block of rows at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from h5pack.errors import DataError, Note, quote
from h5pack.files.seeking import random_access
from h5pack.files.source import Source, Stream
from h5pack.formats.arrow import as_exported, extension_of, from_arrow, from_nested, period_starts
from h5pack.formats.objects.inner import pandas_attrs
from h5pack.formats.objects.records import add_cells, named_items
from h5pack.formats.objects.values import look_up
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules, Trait
from h5pack.formats.table import BLOCK_BYTES, Job, Table, block_bytes_for
from h5pack.formats.table_builder import INDEX_NAME, TableBuilder, offer_index, wants_index
from h5pack.schema import Array, Coded, Exported, Values, unique_names

# What a batch may come to if every string in it is the longest of its dictionary.
_WORST_BATCH_BYTES = 2 * BLOCK_BYTES
# Extension types whose storage is their value, or which are decoded here.
_UNDERSTOOD = re.compile(r"arrow\.(bool8|json|uuid|\w+_tensor)|datasets\..*|pandas\.period")


@dataclass(frozen=True)
class _Index:
    """The row labels that pandas noted: stored columns, or a range that is only described."""

    stored: tuple[str, ...] = ()
    range_name: str | None = None
    range: range = range(0)
    notes: tuple[Note, ...] = ()


def read_parquet(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    with random_access(source, stream) as file:
        settings = {"buffer_size": 1 << 16, "pre_buffer": False, "page_checksum_verification": True}
        parquet = pq.ParquetFile(file, **settings)
        reopen = partial(pq.ParquetFile, file, metadata=parquet.metadata, **settings)
        if not _int96_fits_nanoseconds(parquet, reopen, options):
            parquet = reopen(coerce_int96_timestamp_unit="us")
        total, start = parquet.metadata.num_rows, 0
        index = find_index(source.path, parquet.schema_arrow, total, rules)
        for batches, nbytes in _blocks(parquet, reopen):
            stop = start + sum(map(len, batches))
            yield Job(
                partial(batches_table, batches, index, slice(start, stop), total, options, rules), 2 * nbytes
            )
            start = stop
        if start != total:
            raise ValueError(f"it has {start} rows, but says {total}")


def _blocks(parquet: Any, reopen: Callable[..., Any]) -> Iterator[tuple[list[Any], int]]:
    """Runs of batches that come to about a block once decoded, and their size."""
    columns = [parquet.schema.column(number) for number in range(parquet.metadata.num_columns)]
    wanted = block_bytes_for(len(columns))
    strings = [number for number, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY"]
    coded = reopen(read_dictionary=strings) if strings else None
    # Arrow cannot join batches whose dictionaries together outgrow the type of their codes.
    joinable = not any("dictionary<" in str(field.type) for field in parquet.schema_arrow)
    batches, nbytes = [], 0
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        chunks = [group.column(position) for position in range(len(columns))]
        fixed = sum(
            chunk.num_values * max(8, each.length) for chunk, each in zip(chunks, columns, strict=True)
        )
        worst = sum(_most_string_bytes(parquet, coded, number, n, chunks[n]) for n in strings)
        share = min(
            wanted / max(group.total_byte_size, fixed, 1), max(wanted, _WORST_BATCH_BYTES) / max(worst, 1)
        )
        rows = max(1, int(group.num_rows * min(share, 1)))
        for batch in parquet.iter_batches(rows, row_groups=[number], use_threads=False):
            batches.append(batch)
            nbytes += batch.get_total_buffer_size()
            if nbytes >= wanted // 2 or not joinable:
                yield batches, nbytes
                batches, nbytes = [], 0
    if batches:
        yield batches, nbytes


def _most_string_bytes(plain: Any, coded: Any, group: int, column: int, chunk: Any) -> int:
    """About the most that a chunk of strings can decode to. The file gives only their encoded size."""
    import pyarrow.compute as pc

    size = int(chunk.total_uncompressed_size)
    shares_prefixes = "DELTA_BYTE_ARRAY" in chunk.encodings
    repeats = shares_prefixes or any(encoding.endswith("DICTIONARY") for encoding in chunk.encodings)
    if not repeats or chunk.num_values * size <= BLOCK_BYTES:
        return size
    reader = (plain if shares_prefixes else coded).reader
    # The first rows bring their chunk's whole dictionary with them.
    batch = next(reader.iter_batches(64, [group], column_indices=[column], use_threads=False), None)
    if batch is None:
        return size
    array = batch.column(0)
    while isinstance(array, pa.ExtensionArray) or array.type.num_fields:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        else:
            array = array.field(0) if pa.types.is_struct(array.type) else array.values
    words = array.dictionary if pa.types.is_dictionary(array.type) else array
    if pa.types.is_decimal(words.type):
        return size
    longest = pc.max(pc.binary_length(words.cast(pa.large_binary()))).as_py() or 0
    return max(size, int(chunk.num_values * longest))


def _int96_fits_nanoseconds(parquet: Any, reopen: Callable[..., Any], options: ReadOptions) -> bool:
    """Spark and Impala write times of any year, which wrap round in nanoseconds outside 1677 to 2262."""
    columns = (parquet.schema.column(number) for number in range(parquet.metadata.num_columns))
    paths = tuple(column.path for column in columns if column.physical_type == "INT96")
    dropped = options.dropped(paths) if paths else set()
    wide = fine = None
    for path in (path for position, path in enumerate(paths) if position not in dropped):
        readings = (
            reopen(coerce_int96_timestamp_unit=unit).iter_batches(columns=[path], use_threads=False)
            for unit in ("us", "ns")
        )
        for micro, nano in (map(_counts, batches) for batches in zip(*readings, strict=True)):
            wide = path if (np.abs(micro) >= 2**63 // 1000).any() else wide
            fine = path if (micro * 1000 != nano).any() else fine
    if wide and fine:
        raise DataError(
            f"{quote(wide)} has dates outside 1677 to 2262, and {quote(fine)} has nanoseconds; no unit "
            "holds both, so --drop one or save the times in microseconds"
        )
    return wide is None


def _counts(batch: Any) -> Array:
    """The times that a batch of one column holds, at whatever depth, as integers."""
    array = batch.column(0)
    while array.type.num_fields:
        array = array.flatten()[0] if pa.types.is_struct(array.type) else array.flatten()
    return np.asarray(from_arrow(array.drop_null(), "")).view(np.int64)


def find_index(path: str, schema: Any, rows: int, rules: Rules | None) -> _Index:
    described = json.loads((schema.metadata or {}).get(b"pandas", b"{}")).get("index_columns", [])
    if stored := tuple(name for name in described if isinstance(name, str) and name in schema.names):
        return _Index(stored)
    entry = next((entry for entry in described if isinstance(entry, dict)), None)
    if entry is None or (entry["name"] is None and entry["step"] == 1 and not wants_index(rules)):
        return _Index()
    name = INDEX_NAME if entry["name"] is None else str(entry["name"])
    start, step = entry["start"], entry["step"]
    if len(range(start, entry["stop"], step)) == rows:
        return _Index((), name, range(start, entry["stop"], step))
    # Arrow carries the description along when rows are filtered or joined.
    problem = f"{path}: pandas' index {quote(name)} describes other rows than the file has"
    return _Index(notes=(Note("stale index", f"{problem}, and is not stored"),))


@lru_cache(maxsize=4)
def _class_names(metadata: bytes) -> dict[str, Coded]:
    """For each column that Hugging Face's metadata calls a ``ClassLabel``, its classes."""
    features = dict(named_items(json.loads(metadata).get("info", {}).get("features") or {}))
    columns = (key.removesuffix("._type") for key, value in features.items() if value == "ClassLabel")
    classes = {column: features.get(f"{column}.names") for column in columns}
    return {
        column: Coded.of(unique_names(str(name) or str(n) for n, name in enumerate(names)), ordered=True)
        for column, names in classes.items()
        if names
    }


def _wants_names(columns: TableBuilder, position: int) -> bool:
    """Classes stay numbers if ``--dtype`` says so, or the store that they join has them so."""
    is_settled = not columns.options.company.sources and columns.known_traits(position) & Trait.INT
    return not is_settled and not isinstance(columns.declared.get(position), np.dtype)


def _name_classes(numbers: Values | None, classes: Coded, name: str) -> Values | None:
    """The class that each number stands for. -1 is none, as in a test set."""
    if not isinstance(numbers, np.ndarray):
        return numbers
    codes = np.nan_to_num(numbers, nan=-1).astype(np.int64)
    if (unknown := (codes < -1) | (codes >= len(classes))).any():
        problem = f"the class {codes[unknown][0]} has no name; --dtype {name}=int64 keeps the numbers"
        raise DataError(problem, column=name, row=int(unknown.argmax()))
    return look_up(classes, codes)


def _leaves(name: str, field: Any, array: Any) -> Iterator[tuple[str, Any, Any]]:
    """A struct gives a column for each of its members."""
    storage = array.storage if isinstance(array, pa.ExtensionArray) else array
    if not pa.types.is_struct(storage.type):
        yield name, field, array
        return
    for member, child in zip(storage.type, storage.flatten(), strict=True):
        yield from _leaves(f"{name}.{member.name}", member, child)


def batches_table(
    batches: list[Any], index: _Index, rows: slice, total: int, options: ReadOptions, rules: Rules | None
) -> Table:
    """The table of these ``rows``, of the ``total`` that the file has."""
    for batch in batches:
        batch.validate()
    labels: list[tuple[str, Any, Any]] = []
    leaves: list[tuple[str, Any, Any]] = []
    contents: dict[str, str] = {}
    for position, field in enumerate(batches[0].schema):
        name, parts = field.name, [batch.column(position) for batch in batches]
        array = parts[0] if len(parts) == 1 else pa.concat_arrays(parts)
        if name not in index.stored:
            leaves.extend(_leaves(name, field, array))
            contents[name] = "it has no members"
            continue
        if unnamed := re.fullmatch(r"__index_level_(\d+)__", name):
            name = INDEX_NAME if len(index.stored) == 1 else f"level_{unnamed[1]}"
        labels.append((name, field, array))
    if index.range_name is not None:
        numbers = index.range[rows]
        labels.append((index.range_name, None, np.arange(numbers.start, numbers.stop, numbers.step)))
    taken = {name for name, *_ in leaves}
    leaves[:0] = [(f"{name}_" if name in taken else name, field, array) for name, field, array in labels]

    columns = TableBuilder([name for name, *_ in leaves], rows.stop - rows.start, options, rules)
    exported = {}
    classes = _class_names((batches[0].schema.metadata or {}).get(b"huggingface", b"{}"))
    for position, (name, field, array) in enumerate(leaves):
        if position in columns.dropped:
            continue
        extension, settings = extension_of(field) if field else (None, b"")
        if extension == "pandas.period":
            array = period_starts(array, json.loads(settings)["freq"])
        elif extension and not _UNDERSTOOD.fullmatch(extension):
            contents[f"{name}@{extension}"] = "the column holds the plain values under this type"
        home = Exported.from_metadata(field.metadata) if field else None
        values: Values | None
        if home and home.varying:
            values = from_nested(array, home.varying, name)
        else:
            values = array if isinstance(array, np.ndarray) else from_arrow(array, name)
        if name in classes and _wants_names(columns, position):
            values = _name_classes(values, classes[name], name)
        if values is None:
            add_cells(columns, position, array.to_pylist())
        else:
            if home:
                values, exported[columns.names[position]] = as_exported(values, array, home), home
            columns.add(position, values, integers=bool(field) and pa.types.is_integer(field.type))
    table = replace(
        columns.table(index=range(len(labels))), ends_object=rows.stop == total, exported=exported
    )
    if not rows.start:
        attrs = json.loads((batches[0].schema.metadata or {}).get(b"PANDAS_ATTRS", b"{}"))
        contents |= pandas_attrs(attrs)
        why = "the classes in a list keep their numbers"
        contents |= {f"{name}.names": why for name in classes if name not in columns.names}
        table = replace(table, contents=contents, notes=[*index.notes, *table.notes])
    return offer_index(table, rules)
