"""The format: where everything is in a store's group, and the manifest that describes it.

docs/format.md is the specification.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from math import prod
from typing import Any, get_args

import h5py
import numpy as np

from h5pack.axes import Constant
from h5pack.bfloat16 import BFLOAT16, BITS, is_bfloat16
from h5pack.errors import StoreError
from h5pack.schema import DType, Encoded, Field, Kind, Schema, Text
from h5pack.storage.chunking import Cache, Tuning, chunks_per_row, plan_cache, plan_chunks, plan_tile
from h5pack.storage.history import Addition, Part, Run, parse_record

#: The newest format that this release reads.
FORMAT = 2
FORMAT_ATTRIBUTE = "h5pack_format"

RECORDS = "_h5pack"
MANIFEST = "_h5pack/manifest"
SOURCE_PATHS = "_h5pack/sources/paths"
SOURCE_FACTS = "_h5pack/sources/facts"
SOURCE_STAMPS = "_h5pack/sources/stamps"
SEGMENTS = "_h5pack/segments"
ORIGINS = "_h5pack/origins"
SKIPPED = "_h5pack/skipped"
CATEGORIES = "_h5pack/categories/{}"
CONSTANTS = "_h5pack/constants/{}"
BLANK_CHUNKS = "_h5pack/blank/{}"
PAGE_SUMS = "_h5pack/pages/{}"
#: Where a field waits while its replacement is written.
REPLACED = "_h5pack/replaced"

FACT_COLUMNS = ("size", "mtime_ns", "crc32", "role")
SEGMENT_COLUMNS = ("first_row", "source", "source_row")
ORIGIN_COLUMNS = ("source", "source_row")

#: The units that a stored time may have, each with its name in the CF conventions.
TIME_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}


class NewerFormat(StoreError):
    """A later release wrote the store, in a format that this one cannot read."""


@dataclass
class Manifest:
    """What a store says of itself. It is small whatever the number of rows."""

    schema: Schema = ()
    rows: int = 0
    tuning: Tuning = field(default_factory=Tuning)
    #: The chunk shape of each field's datasets as written. A store that was repacked has others.
    chunks: dict[str, list[int]] = field(default_factory=dict)
    #: For the fields that are stored in the order of `h5pack.storage.tiles`, the shape of a tile.
    tiles: dict[str, list[int]] = field(default_factory=dict)
    cache: Cache = field(default_factory=lambda: plan_cache(0, 1 << 20))
    shuffle_seed: int | None = None
    part: Part | None = None
    skipped_rows: int = 0
    skipped_files: int = 0
    #: How source columns are parsed.
    rules: dict[str, Any] | None = None
    runs: list[Run] = field(default_factory=list)
    #: Where an unfinished conversion stands. A finished store has none.
    cursor: dict[str, Any] | None = None
    #: The fields that `h5pack attach` added, which no source gives.
    added: dict[str, Addition] = field(default_factory=dict)
    #: Where ``--sync`` has seen sources move from. See `h5pack.storage.moves`.
    moves: dict[str, str] = field(default_factory=dict)
    #: A source whose rows ``--sync`` has found in other places than before.
    moved_in: str | None = None
    #: The arrays that hold for all rows. The `Field.shape` of each is that of all of it.
    constants: Schema = ()
    #: In the scratch store of ``--shuffle``, where its rows are.
    sorted_runs: list[list[Any]] = field(default_factory=list)

    def to_json(self) -> bytes:
        record = {**vars(self), "added": list(self.added), "additions": self.added}
        record["constants"] = list(map(_field_record, self.constants))
        optional = ("added", "additions", "constants", "moves", "moved_in", "sorted_runs", "tiles")
        record = {key: value for key, value in record.items() if value or key not in optional}
        if self.tuning.access == "patches":  # which h5pack 1 would take for damage
            record |= {"tuning": replace(self.tuning, access="random"), "access": "patches"}
        fields = list(map(_field_record, record.pop("schema")))
        return json.dumps({"fields": fields, **record}, separators=(",", ":"), default=asdict).encode()

    @classmethod
    def from_json(cls, data: bytes) -> Manifest:
        """Raises ValueError for anything but a manifest. Unknown keys are a later release's, and ignored."""
        try:
            record = json.loads(data)
            record["tuning"]["access"] = record.get("access", record["tuning"]["access"])
            manifest = cls(
                schema=tuple(map(_parse_field, record["fields"])),
                rows=_typed(record["rows"], int),
                tuning=Tuning(**{name: record["tuning"][name] for name in vars(Tuning())}),
                chunks={path: [_typed(n, int) for n in shape] for path, shape in record["chunks"].items()},
                tiles={
                    name: [_typed(n, int) for n in tile] for name, tile in record.get("tiles", {}).items()
                },
                cache=Cache(_typed(record["cache"]["nbytes"], int), _typed(record["cache"]["slots"], int)),
                shuffle_seed=_typed(record["shuffle_seed"], int | None),
                part=record["part"] and parse_record(Part, record["part"]),
                skipped_rows=_typed(record["skipped_rows"], int),
                skipped_files=_typed(record["skipped_files"], int),
                rules=_typed(record["rules"], dict | None),
                runs=[Run.from_json(run) for run in record["runs"]],
                cursor=_typed(record["cursor"], dict | None),
                added={
                    _typed(name, str): parse_record(Addition, record.get("additions", {}).get(name, {}))
                    for name in record.get("added", [])
                },
                moves={now: _typed(first, str) for now, first in record.get("moves", {}).items()},
                moved_in=_typed(record.get("moved_in"), str | None),
                constants=tuple(map(_parse_field, record.get("constants", []))),
                sorted_runs=_typed(record.get("sorted_runs", []), list),
            )
            manifest._check()
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError) as error:
            raise ValueError(f"{type(error).__name__}: {error}") from error
        return manifest

    def _check(self) -> None:
        counts = (self.rows, self.skipped_rows, self.skipped_files, self.cache.nbytes, self.cache.slots)
        if not all(0 <= number < 1 << 63 for number in counts):
            raise ValueError("a count is out of range")
        if self.part and not 0 <= _typed(self.part.index, int) < _typed(self.part.count, int):
            raise ValueError("it is no part of its conversion")
        if len({each.name for each in self.schema}) < len(self.schema):
            raise ValueError("two fields have one name")
        for path, _, shape, _ in (dataset for each in self.schema for dataset in datasets_of(each)):
            chunk = self.chunks.get(path, [])
            if len(chunk) != 1 + len(shape) or min(chunk) < 1:
                raise ValueError(f"{path!r} has no chunk shape")
        axes = {each.name: each.varying for each in self.schema if each.varying > 1}
        if any(len(tile) != axes.get(name) or min(tile) < 1 for name, tile in self.tiles.items()):
            raise ValueError("a tile does not fit its field")

    def sharing_codes(self, name: str) -> list[str]:
        """The fields that ``--share-codes`` gave one list of names with this one, itself included."""
        groups = self.runs[-1].recipe.get("share_codes", ()) if self.runs else ()
        return next((list(group) for group in groups if name in group), [name])

    def field(self, name: str) -> Field:
        return next(each for each in self.schema if each.name == name)

    def with_schema(self, schema: Schema) -> Manifest:
        """The manifest with these fields, and chunks and a cache planned for them."""
        chunks, spans, sizes = {}, [], []
        tiles, tiled_chunks = self._plan_tiles(schema)
        for path, dtype, shape, by_row in (dataset for each in schema for dataset in datasets_of(each)):
            tuning = self.tuning if by_row else replace(self.tuning, chunk_rows=None)
            chunk = tiled_chunks.get(path) or plan_chunks(shape, dtype.itemsize, tuning)
            chunks[path] = list(chunk)
            sizes.append(prod(chunk) * dtype.itemsize)
            spans.append(sizes[-1] * chunks_per_row(shape, chunk))
        wanted = None if self.tuning.chunk_cache is None else int(self.tuning.chunk_cache)
        cache = plan_cache(max(spans, default=0), min(sizes, default=1 << 20), wanted)
        return replace(self, schema=schema, chunks=chunks, tiles=tiles, cache=cache)

    def _plan_tiles(self, schema: Schema) -> tuple[dict[str, list[int]], dict[str, tuple[int, ...]]]:
        """`tiles` for the fields that vary on several axes. The datasets of others get tiles as chunks."""
        tiles, chunks = {}, {}
        for each in schema:
            tile = plan_tile(each.row_shape, each.dtype.itemsize, self.tuning)
            if tile and each.varying > 1:
                tiles[each.name] = list(tile[: each.varying])
            elif tile and not each.shape_axes:
                chunks[next(datasets_of(each))[0]] = tile if each.varies else (1, *tile)
        return tiles, chunks

    def plan_field(self, each: Field) -> None:
        """Plan the chunks of a field that has been added or replaced."""
        planned = self.with_schema((each,))
        self.chunks |= planned.chunks
        self.tiles |= planned.tiles


def _typed(value: Any, expected: Any) -> Any:
    if not isinstance(value, expected):
        raise TypeError(f"found {type(value).__name__} in place of {expected}")
    return value


def _field_record(each: Field) -> dict[str, Any]:
    record = {**vars(each), "dtype": each.dtype.str}
    if record.pop("bfloat16"):
        record["dtype"] = "bfloat16"
    if each.varying == 1:
        del record["varying"]
    return {key: value for key, value in record.items() if value or key not in ("attrs", "coded", "encoding")}


def _parse_field(record: dict[str, Any]) -> Field:
    if not re.fullmatch(rf"bfloat16|[<>|]([biufc]\d+|[Mm]8\[({'|'.join(TIME_UNITS)})\])", record["dtype"]):
        raise ValueError(f"field {record['name']!r} has no known type")
    dtype = BFLOAT16 if record["dtype"] == "bfloat16" else np.dtype(record["dtype"])
    shape = tuple(_typed(side, int) for side in record["shape"])
    if record["kind"] not in get_args(Kind) or min(shape, default=1) < 1:
        raise ValueError(f"field {record['name']!r} has no known kind or shape")
    columns = None if record["columns"] is None else tuple(_typed(record["columns"], list))
    if not set(map(type, columns or ())) <= {str}:
        raise ValueError(f"field {record['name']!r} has a column without a name")
    original, attrs = _typed(record["original"], str | None), _typed(record.get("attrs", {}), dict)
    coded = _typed(record.get("coded", False), bool)
    name, varying = _typed(record["name"], str), _typed(record.get("varying", 1), int)
    if not 1 <= varying <= (32 if record["kind"] == "ragged" else 1):
        raise ValueError(f"field {name!r} cannot vary on {varying} axes")
    encoding = parse_record(Encoded, record["encoding"]) if "encoding" in record else None
    if encoding and (encoding.kind not in ("image", "audio") or np.dtype(encoding.dtype).kind not in "iuf"):
        raise ValueError(f"field {name!r} has no known encoding")
    return Field(name, record["kind"], dtype, shape, columns, original, attrs, coded, varying, encoding)


def format_needed(schema: Schema) -> int:
    """The oldest format that holds these fields: 2 if h5pack 1 would misread one of them, and else 1."""
    return 2 if any(each.bfloat16 or each.shape_axes for each in schema) else 1


def stored_dtype(dtype: DType) -> DType:
    """The type in the file: little-endian, int64 for times, and `BITS` for bfloat16."""
    if is_bfloat16(dtype):
        return BITS
    return np.dtype("<i8") if dtype.kind in "Mm" else dtype.newbyteorder("<")


def hdf5_bfloat16() -> h5py.h5t.TypeID:
    """A float of two bytes with the exponent of float32, to which HDF5 converts it."""
    made = h5py.h5t.IEEE_F32LE.copy()
    made.set_fields(15, 7, 8, 0, 7)
    made.set_precision(16)
    made.set_size(2)
    return made


def dtype_in_file(dataset: h5py.Dataset) -> DType:
    """A dataset's type as `stored_dtype` gives it."""
    return BITS if dataset.id.get_type() == hdf5_bfloat16() else np.dtype(dataset.dtype)


def time_units(dtype: DType) -> str:
    """The CF ``units`` attribute of a datetime or duration type."""
    unit = TIME_UNITS[np.datetime_data(dtype)[0]]
    return f"{unit} since 1970-01-01 00:00:00" if dtype.kind == "M" else unit


def datasets_of(each: Field) -> Iterator[tuple[str, DType, tuple[int, ...], bool]]:
    """A field's datasets: path, stored type, shape past the first axis, and whether that axis is rows."""
    if each.varies:
        yield f"{each.name}/values", stored_dtype(each.dtype), each.shape, False
        yield f"{each.name}/offsets", np.dtype("<i8"), (), True
        if each.shape_axes:
            yield f"{each.name}/shapes", np.dtype("<i8"), (each.shape_axes,), True
    else:
        yield each.name, stored_dtype(each.dtype), each.shape, True


def constant_record(constant: Field) -> Field:
    """The record that holds a constant. Text has a row for each string, and a scalar is one row."""
    shape = () if constant.kind == "text" else constant.shape[1:]
    return Field(CONSTANTS.format(constant.name), constant.kind, constant.dtype, shape)


def paths_of(name: str) -> tuple[str, ...]:
    """Everything in a store's group that may belong to one field."""
    return name, CATEGORIES.format(name), BLANK_CHUNKS.format(name), PAGE_SUMS.format(name)


def is_store(group: h5py.Group) -> bool:
    return FORMAT_ATTRIBUTE in group.attrs


def delete_store(group: h5py.Group, place: str) -> None:
    """Remove a store's fields and records, and leave whatever else is in its group."""
    for name in (*(each.name for each in read_manifest(group, place).schema), RECORDS):
        if name in group:
            del group[name]


def read_manifest(group: h5py.Group, place: str) -> Manifest:
    """The manifest of a store. ``place`` names the store in errors."""
    try:
        version = int(group.attrs[FORMAT_ATTRIBUTE])
        if version > FORMAT:
            raise NewerFormat(
                f"{place} is in format {version}, and this h5pack reads {FORMAT}; upgrade h5pack"
            )
        return Manifest.from_json(group[MANIFEST][:].tobytes())
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise StoreError(f"{place}: the manifest is damaged ({error}); convert the sources again") from error


def read_text(group: h5py.Group, path: str) -> Text:
    """A whole text column of the store's own records."""
    return Text(group[f"{path}/values"][:], group[f"{path}/offsets"][:])


def read_constants(group: h5py.Group, manifest: Manifest) -> dict[str, Constant]:
    constants = {}
    for each in manifest.constants:
        path = CONSTANTS.format(each.name)
        if each.kind == "text":
            values = np.array(read_text(group, path).tolist(), object)
        else:
            values = group[path][:].view(each.dtype)
        constants[each.name] = Constant(values.reshape(each.shape), each.attrs)
    return constants


def read_blank_chunks(group: h5py.Group, path: str) -> list[tuple[int, ...]]:
    """The first element of each chunk of an uncompressed, checksummed dataset that was written as zeros."""
    name = BLANK_CHUNKS.format(path)
    return [tuple(position) for position in group[name][:].tolist()] if name in group else []
