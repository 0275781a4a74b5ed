"""Finding the groups and datasets of a file that act as a store, and describing each of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import h5py
import numpy as np

from h5pack.axes import Constant
from h5pack.bfloat16 import type_name
from h5pack.errors import Note, StoreError, UsageError, quote, quote_some
from h5pack.files.names import glob_matcher, is_glob
from h5pack.schema import Array, Field, Values
from h5pack.storage import format as layout
from h5pack.storage.chunking import Cache, plan_cache
from h5pack.storage.codecs import FLETCHER32
from h5pack.storage.format import Manifest
from h5pack.storage.read.conventions import MatlabArray, Packing, Times
from h5pack.storage.read.datasets import DatasetInfo, is_text, sequence_dtype
from h5pack.storage.read.dimensions import place_variables, read_constant
from h5pack.storage.read.geometry import without_axis
from h5pack.storage.read.handle import OpenFile
from h5pack.storage.read.nodes import Node, browse, place_of, split_steps
from h5pack.units import MIB

_RECORDS = (
    layout.SEGMENTS,
    layout.ORIGINS,
    f"{layout.SOURCE_PATHS}/values",
    f"{layout.SOURCE_PATHS}/offsets",
)
_MAX_CACHE_BYTES = 256 * MIB
_MATLAB_ARRAYS = re.compile(r"double|single|u?int\d+|logical|char")


@dataclass(eq=False, slots=True)
class Stored:
    """One field of one member: its dataset, or its values, offsets and any shapes, and the axis of rows."""

    field: Field
    datasets: list[DatasetInfo]
    axis: int = 0
    #: The values and offsets of a category's names.
    names: list[DatasetInfo] | None = None
    #: Turns stored rows into those of the field, if another program's attributes say that they differ.
    decode: Callable[[Array], Values] | None = None
    #: What the dataset holds, if that is not data.
    refusal: str | None = None
    #: The tile of `h5pack.storage.tiles`, if its values are in that order.
    tile: tuple[int, ...] = ()
    #: All of its dataset is one row.
    stacked: bool = False


@dataclass(eq=False, slots=True)
class Member:
    """A group or dataset that gives rows. Only h5pack's own stores have a manifest and records."""

    file: OpenFile
    path: str
    rows: int
    fields: dict[str, Stored]
    manifest: Manifest | None = None
    records: dict[str, DatasetInfo] = field(default_factory=dict)
    #: The names of the fields that it could give, if it lacks one that was asked for.
    others: Sequence[str] = ()
    #: Warnings about what it holds and its fields do not show.
    notes: Sequence[Note] = ()
    #: In a netCDF file, the variables that do not lie along the rows.
    constant_paths: dict[str, str] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return place_of(self.file, self.path)

    def read_constants(self) -> dict[str, Constant]:
        """The arrays that hold for all of its rows, read from the file now."""
        if not (self.manifest.constants if self.manifest else self.constant_paths):
            return {}
        with self.file.doubting_cache(), browse(self.file) as root:
            if self.manifest:
                return root[self.path].constants()
            return {name: read_constant(root[path]) for name, path in self.constant_paths.items()}

    @property
    def attrs(self) -> dict[str, Any]:
        """Its HDF5 attributes, read from the file now. References and attributes without a value are None."""
        with self.file.doubting_cache(), browse(self.file) as root:
            node = root[self.path]
            return {name: node.attr(name) for name in node.attr_names() if name != layout.FORMAT_ATTRIBUTE}


def find_members(
    file: OpenFile, pattern: str | None, fields: Sequence[str] | None, axis: int | None, stack: bool = False
) -> list[Member]:
    """The matches of a glob, in natural order, with those of the fields (names or globs) that they have."""
    steps = split_steps(pattern)
    any_depth = "**" in steps
    with file.doubting_cache(), browse(file) as root:
        members = [
            describe_store(node, fields, axis)
            if node.is_store
            else _member(node, fields, axis, any_depth, stack)
            for node in root.match(steps)
        ]
        if any_depth:  # it also matches groups that only hold groups, and may match one twice
            members = list({each.path: each for each in members if each.fields}.values())
        if not any(member.fields or member.others or member.manifest for member in members):
            what = "none of the datasets that fields= names" if members and fields else "no datasets"
            problem = root.advise_groups(what, pattern, lambda node: node.is_store, _spell_group)
            raise StoreError(f"{root.place}: {problem}")
    stored = [each for member in members for each in member.fields.values()]
    computed = fit_cache((info, each.axis) for each in stored for info in each.datasets)
    recorded = [member.manifest.cache for member in members if member.manifest]
    file.cache = max([*recorded, computed], key=lambda cache: cache.nbytes)
    return members


def chosen_fields(members: Sequence[Member], fields: Sequence[str] | None) -> list[str] | None:
    """``fields`` with each glob replaced by its matches. A glob without any is kept, for the error."""
    if fields is None:
        return None
    present = list(dict.fromkeys(name for member in members for name in member.fields))
    return list(dict.fromkeys(name for each in fields for name in _matches(each, present) or [each]))


def _matches(pattern: str, names: Sequence[str]) -> list[str]:
    return [pattern] if pattern in names else list(filter(glob_matcher(pattern, levels=False), names))


def _spell_group(pattern: str) -> str:
    return f"group={pattern!r} (on the command line, --group or --from-group)"


def fit_cache(datasets: Iterable[tuple[DatasetInfo, int]]) -> Cache:
    """A chunk cache for those datasets, each with its axis of rows, that h5py will have to read."""
    spans, sizes = [0], [MIB]
    for info, axis in datasets:
        if info.placement is None and info.chunks:
            sizes.append(int(np.prod(info.chunks)) * info.dtype.itemsize)
            spans.append(sizes[-1] * int(np.prod(without_axis(info.grid, axis))))
    return plan_cache(min(max(spans), _MAX_CACHE_BYTES // 2), min(sizes))


# Other programs' groups and datasets


def _member(
    node: Node, fields: Sequence[str] | None, axis: int | None, any_depth: bool, stack: bool
) -> Member:
    if node.is_dataset:
        chosen = fields is None or any(_matches(each, ["data"]) for each in fields)
        found = {"data": node} if chosen else {}
    else:
        found = dict(node.children()) if fields is None else _choose(node, fields)
    stored, constants = {}, dict[str, str]()
    if node.is_netcdf:
        placed, constants = place_variables(found, axis, named=fields is not None)
        for name, (own, dimensions) in placed.items():
            each = stored[name] = _readable(found[name], name, own)
            if dimensions:
                each.field = replace(each.field, attrs={"dimensions": dimensions, **each.field.attrs})
    else:
        stored = {name: _readable(each, name, axis) for name, each in found.items() if each.has_rows}
    if stack:
        stored = {name: _as_one_row(each, found[name].place) for name, each in stored.items()}
    lengths = {1 if stack else each.datasets[0].shape[each.axis] for each in stored.values()}
    if len(lengths) > 1:
        shapes = [f"{name} {each.datasets[0].shape}" for name, each in islice(stored.items(), 20)]
        if len(stored) > len(shapes):
            shapes.append("...")
        raise StoreError(
            f"{node.place}: the datasets do not line up along axis {axis or 0}: {', '.join(shapes)}; "
            "name those that do with fields=, or give another axis="
        )
    member = Member(node.file, node.path, max(lengths, default=0), stored, constant_paths=constants)
    member.notes = _notes(node, found, names_groups=fields is None and not any_depth)
    if fields is not None and not any_depth and not all(_matches(each, list(stored)) for each in fields):
        member.others = list(islice(_datasets_below(node), 1000)) if node.is_group else ["data"]
    return member


def _as_one_row(stored: Stored, place: str) -> Stored:
    field = stored.field
    if field.varies:
        raise StoreError(
            f"{place} holds {field.describe()}, which cannot be stacked; leave it out with fields="
        )
    shape = (stored.datasets[0].shape[stored.axis], *field.shape)
    return replace(stored, field=replace(field, shape=shape), stacked=True)


def _datasets_below(group: Node) -> Iterable[str]:
    return (name for name, leaf in group.leaves(lambda node: node.is_store) if leaf.has_rows)


def _choose(group: Node, fields: Sequence[str]) -> dict[str, Node]:
    """What the names and globs stand for. An exact name wins."""
    chosen: dict[str, Node] = {}
    for each in fields:
        if node := group.find(each):
            if node.is_dangling:
                raise StoreError(f"{node.place} is a link to something that is missing")
            chosen[each] = node
        elif is_glob(each):
            matches = glob_matcher(each, levels=False)
            chosen |= {name: leaf for name, leaf in group.leaves(lambda node: node.is_store) if matches(name)}
    return chosen


def _notes(node: Node, found: dict[str, Node], *, names_groups: bool) -> list[Note]:
    notes = []
    if names_groups and (groups := [name for name, each in found.items() if each.is_group and each.names()]):
        text = f'the datasets in {quote_some(groups)} are left out; fields=["{groups[0]}.*"] reads them'
        notes.append(Note("sub-groups", f"{node.place}: {text}"))
    if links := [name for name, each in found.items() if each.is_dangling]:
        text = f"links to something that is missing are left out: {quote_some(links)}"
        notes.append(Note("dangling links", f"{node.place}: {text}"))
    return notes


def _readable(node: Node, name: str, axis: int | None) -> Stored:
    stored = describe_dataset(node, name, axis)
    if stored.refusal:
        raise StoreError(f"{node.place} holds {stored.refusal}; leave it out with fields=")
    return stored


def describe_dataset(node: Node, name: str, axis: int | None) -> Stored:
    """Another program's dataset as a field. Without an ``axis``, a MATLAB array has MATLAB's rows."""
    info = node.describe()
    if axis is not None or not node.has_attr("MATLAB_class"):
        stored = _as_stored(name, info, axis or 0)
        stored.decode, attrs = node.interpret(name, info.dtype)
        if attrs:
            stored.field = replace(stored.field, attrs=attrs)
        if isinstance(stored.decode, Packing | Times):
            dtype = stored.decode.dtype
            stored.field = replace(
                stored.field, kind="datetime" if dtype.kind == "M" else "array", dtype=dtype
            )
        return stored
    stored, kind = _as_stored(name, info, -1), node.text_attr("MATLAB_class") or ""
    if not _MATLAB_ARRAYS.fullmatch(kind) or node.has_attr("MATLAB_object_decode"):
        return replace(stored, refusal=f"a MATLAB {kind}, and no array of numbers or characters")
    decode = MatlabArray(kind)
    field = Field.of(name, decode(np.empty((0, *stored.field.shape), info.dtype)))
    return replace(stored, field=field, decode=decode)


def _as_stored(name: str, info: DatasetInfo, axis: int) -> Stored:
    """A dataset as HDF5's own types give it."""
    # A dataset with one axis has its rows there, so labels can go with a (channels, time) signal.
    own = 0 if len(info.shape) == 1 else axis
    if not -len(info.shape) <= own < len(info.shape):
        place = place_of(info.file, info.path)
        raise UsageError(f"{place} has the shape {info.shape}, so axis={axis} is out of range")
    own %= len(info.shape)
    shape, inner = without_axis(info.shape, own), sequence_dtype(info.dtype)
    if is_text(info.dtype):
        return Stored(Field(name, "text", np.dtype(np.uint8), shape), [info], own)
    if inner is not None and inner.kind in "biufc" and not shape:
        return Stored(Field(name, "ragged", inner.newbyteorder("=")), [info], own)
    dtype = np.dtype(info.dtype.str if info.dtype.names is None else info.dtype).newbyteorder("=")
    refusal = "references or another type that is not data" if dtype.kind == "O" else None
    field = Field(name, "datetime" if dtype.kind in "Mm" else "array", dtype, shape)
    return Stored(field, [info], own, refusal=refusal)


# h5pack's own stores


def describe_store(group: Node, fields: Sequence[str] | None, axis: int | None) -> Member:
    """A store with those of the fields (names or globs) that it has."""
    manifest = group.manifest()
    if manifest.cursor is not None:
        raise StoreError(f"{group.place} is an unfinished conversion; run the same command with --resume")
    if axis:
        raise UsageError(f"{group.place} is an h5pack store, whose rows are on axis 0; name no other axis")
    schema = {each.name: each for each in manifest.schema}
    member = Member(group.file, group.path, manifest.rows, {}, manifest, _own(group, _RECORDS), list(schema))
    for pattern in schema if fields is None else fields:
        added = group.find(pattern) if schema and pattern not in schema else None
        if added and added.is_dataset:  # with h5py, after the conversion
            if added.shape[:1] != (manifest.rows,):
                raise _edited(group, pattern, f"has the shape {added.shape}, not {manifest.rows:,} rows")
            member.fields[pattern] = _readable(added, pattern, 0)
        else:
            for name in [pattern] if pattern in schema else _matches(pattern, list(schema)):
                member.fields[name] = _field(group, manifest, schema[name])
    return member


def _own(group: Node, paths: Iterable[str]) -> dict[str, DatasetInfo]:
    """Those of a store's datasets that are there."""
    nodes = {path: node for path in paths if (node := group.child(path)) and node.is_dataset}
    found = {path: node.describe(bits=True) for path, node in nodes.items()}
    for info in found.values():
        info.fill = None
    return found


def _field(group: Node, manifest: Manifest, each: Field) -> Stored:
    expected = list(layout.datasets_of(each))
    found = _own(group, [path for path, *_ in expected])
    as_written = manifest.tuning.checksum and not manifest.tuning.codec.compresses
    for path, dtype, shape, by_row in expected:
        if path not in found or not found[path].shape:
            raise _edited(group, each.name, "is missing")
        info = found[path]
        rows = info.shape[0] - (path == f"{each.name}/offsets")
        if by_row and rows != manifest.rows:
            raise _edited(group, each.name, f"has {rows:,} rows, not {manifest.rows:,}")
        if (type_name(info.dtype.newbyteorder("<")), info.shape[1:]) != (type_name(dtype), shape):
            if each.kind != "array":
                raise _edited(group, each.name, f"is now {info.dtype} {info.shape}")
            return _readable(group[path], each.name, 0)
        if (
            as_written
            and info.filters == (FLETCHER32,)
            and list(info.chunks or ()) == manifest.chunks.get(path)
        ):
            info.blank = np.array(layout.read_blank_chunks(h5py.Group(group.id), path), np.int64)
            info.page_sums = None if group.file.is_remote else _page_sums(group, path)
    stored = Stored(each, list(found.values()), tile=tuple(manifest.tiles.get(each.name, ())))
    if each.has_categories:
        record = layout.CATEGORIES.format(each.name)
        stored.names = list(_own(group, [f"{record}/values", f"{record}/offsets"]).values())
        if len(stored.names) != 2:
            raise _edited(group, each.name, "has lost the names of its categories")
    return stored


def _page_sums(group: Node, path: str) -> DatasetInfo | None:
    """A dataset's record of page sums, if it is there as h5pack writes it. The rows do not depend on it."""
    with suppress(KeyError, OSError, RuntimeError, StoreError):
        if (node := group.child(layout.PAGE_SUMS.format(path))) and node.is_dataset:
            info = node.describe()
            if info.placement and (info.dtype, len(info.shape), info.filters) == (np.dtype("<u4"), 1, ()):
                return info
    return None


def _edited(group: Node, name: str, problem: str) -> StoreError:
    return StoreError(
        f"{group.place}: field {quote(name)} {problem}; another program has changed the store. "
        "Leave the field out with fields= (on the command line, --drop), or convert the sources again"
    )
