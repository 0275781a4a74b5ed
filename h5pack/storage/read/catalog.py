"""Finding the groups and datasets of a file that act as a store, and describing each of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

import h5py
import numpy as np

from h5pack.errors import StoreError, UsageError, quote, quote_some
from h5pack.schema import Field
from h5pack.storage import format as layout
from h5pack.storage.chunking import plan_cache
from h5pack.storage.codecs import FLETCHER32
from h5pack.storage.format import Manifest
from h5pack.storage.read.datasets import DatasetInfo, Describer
from h5pack.storage.read.geometry import without_axis
from h5pack.storage.read.handle import OpenFile
from h5pack.units import MIB

_RECORDS = (
    layout.SEGMENTS,
    layout.ORIGINS,
    f"{layout.SOURCE_PATHS}/values",
    f"{layout.SOURCE_PATHS}/offsets",
)
_MAX_CACHE_BYTES = 256 * MIB


@dataclass(eq=False, slots=True)
class Stored:
    """One field of one member: its dataset, or its values and offsets, and the axis of rows."""

    field: Field
    datasets: list[DatasetInfo]
    axis: int = 0
    #: The values and offsets of a category's names.
    names: list[DatasetInfo] | None = None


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

    @property
    def place(self) -> str:
        return _place(self.file, self.path)


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts ``grp2`` before ``grp10``."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", name))], name


def find_members(
    file: OpenFile, pattern: str | None, fields: Sequence[str] | None, axis: int
) -> list[Member]:
    """The matches of a glob, in natural order, with those of the named fields that they have."""
    try:
        with file.open_h5py() as handle:
            reader = _Reader(file, handle, fields, axis)
            steps = [step for step in (pattern or "").split("/") if step not in ("", ".")]
            members = [
                reader.member(node, path or "/") for node, path in _match(handle["/"].id, "", steps, ())
            ]
            if "**" in steps:  # it also matches groups that only hold groups, and may match one twice
                members = list({each.path: each for each in members if each.fields}.values())
            if not any(member.fields or member.others or member.manifest for member in members):
                raise _nothing_found(file, handle, pattern, bool(members) and fields is not None)
    except (KeyError, OSError, RuntimeError, UnicodeError) as error:
        raise StoreError(f"{file.path} is damaged: {error}") from error
    _choose_cache(file, members)
    return members


def _place(file: OpenFile, path: str) -> str:
    return file.path if path == "/" else f"{file.path}:{path}"


def _names(group: h5py.h5g.GroupID) -> list[str]:
    names: list[bytes] = []
    group.links.iterate(names.append)
    return sorted((name.decode(errors="surrogateescape") for name in names), key=natural_key)


def _child(group: h5py.h5g.GroupID, name: str) -> Any:
    """None if there is no such link."""
    encoded = name.encode(errors="surrogateescape")
    try:
        return h5py.h5o.open(group, encoded)
    except KeyError:
        if "/" not in name and name and group.links.exists(encoded):
            raise KeyError(f"{quote(name)} cannot be opened; it may be a link to something missing") from None
        return None


def _has_rows(group: h5py.h5g.GroupID, name: str) -> bool:
    with suppress(KeyError):
        child = _child(group, name)
        return isinstance(child, h5py.h5d.DatasetID) and child.rank > 0
    return False


def _is_store(node: Any) -> bool:
    return isinstance(node, h5py.h5g.GroupID) and h5py.h5a.exists(node, layout.FORMAT_ATTRIBUTE.encode())


def _match(node: Any, path: str, steps: list[str], above: tuple[Any, ...]) -> Iterator[tuple[Any, str]]:
    if not steps:
        if isinstance(node, h5py.h5g.GroupID | h5py.h5d.DatasetID):
            yield node, path
        return
    if not isinstance(node, h5py.h5g.GroupID):
        return
    step, rest = steps[0], steps[1:]
    if step != "**" and node.links.exists(step.encode(errors="surrogateescape")):  # an exact name wins
        names = [step]
    else:
        names = [name for name in _names(node) if fnmatchcase(name, step) and name != "_h5pack"]
        if _is_store(node):  # its fields are not stores of their own
            own = {each.name for each in layout.read_manifest(h5py.Group(node), path or "/").schema}
            names = [name for name in names if name not in own]
    if step == "**":
        if node in above:  # links can form a loop
            return
        yield from _match(node, path, rest, ())
        rest, above = steps, (*above, node)
    for name in names:
        yield from _match(_child(node, name), f"{path}/{name}", rest, above)


def _nothing_found(file: OpenFile, handle: h5py.File, pattern: str | None, named: bool) -> StoreError:
    def holds_rows(node: Any) -> bool:
        return _is_store(node) or any(_has_rows(node, name) for name in _names(node))

    groups = islice(_match(handle["/"].id, "", ["**"], ()), 1000)
    found = list(islice((path[1:] or "/" for node, path in groups if holds_rows(node)), 7))
    problem = (
        "has no datasets at its root" if pattern is None else f"has no datasets in group={quote(pattern)}"
    )
    if named:
        problem = problem.replace("no datasets", "none of the datasets that fields= names")
    if not found:
        return StoreError(f"{file.path} holds no datasets with rows")
    return StoreError(
        f"{file.path} {problem}; there are some in {quote_some(found)}. "
        "Name one, or a glob of several, with group= (on the command line, --group or --from-group)"
    )


def _choose_cache(file: OpenFile, members: list[Member]) -> None:
    """The cache that a store records, or one that fits the datasets that h5py will have to read."""
    spans, sizes = [0], [MIB]
    for stored in (each for member in members for each in member.fields.values()):
        for info in stored.datasets:
            if info.placement is None and info.chunks:
                sizes.append(int(np.prod(info.chunks)) * info.dtype.itemsize)
                spans.append(sizes[-1] * int(np.prod(without_axis(info.grid, stored.axis))))
    recorded = [member.manifest.cache for member in members if member.manifest]
    computed = plan_cache(min(max(spans), _MAX_CACHE_BYTES // 2), min(sizes))
    file.cache = max([*recorded, computed], key=lambda cache: cache.nbytes)


class _Reader:
    def __init__(self, file: OpenFile, handle: h5py.File, fields: Sequence[str] | None, axis: int) -> None:
        self._file = file
        self._describe = Describer(file, handle)
        self._fields = fields
        self._axis = axis

    def member(self, node: Any, path: str) -> Member:
        if _is_store(node):
            return self._store(h5py.Group(node), path)
        if isinstance(node, h5py.h5d.DatasetID):
            found = {"data": self._describe(node, path)} if "data" in (self._fields or ["data"]) else {}
        else:
            found = dict(self._datasets(node, path, _names(node) if self._fields is None else self._fields))
        place = _place(self._file, path)
        fields = {name: self._foreign(name, info, place) for name, info in found.items() if info.shape}
        lengths = {each.datasets[0].shape[each.axis] for each in fields.values()}
        if len(lengths) > 1:
            shapes = ", ".join(f"{name} {found[name].shape}" for name in islice(fields, 20))
            raise StoreError(
                f"{place}: the datasets do not line up along axis {self._axis}: {shapes}"
                f"{', ...' * (len(fields) > 20)}; name those that do with fields=, or give another axis="
            )
        member = Member(self._file, path, max(lengths, default=0), fields)
        if self._fields is not None and len(fields) < len(self._fields):
            is_group = isinstance(node, h5py.h5g.GroupID)
            member.others = [name for name in _names(node) if _has_rows(node, name)] if is_group else ["data"]
        return member

    def _datasets(self, group: Any, path: str, names: Sequence[str]) -> Iterator[tuple[str, DatasetInfo]]:
        for name in names:
            child = _child(group, name)
            if isinstance(child, h5py.h5d.DatasetID):
                yield name, self._describe(child, f"{path.rstrip('/')}/{name}")

    def _foreign(self, name: str, info: DatasetInfo, place: str) -> Stored:
        # A dataset with one axis has its rows there, so labels can go with a (channels, time) signal.
        axis = 0 if len(info.shape) == 1 else self._axis
        if not -len(info.shape) <= axis < len(info.shape):
            raise UsageError(f"{place}: {name} has the shape {info.shape}, so axis={axis} is out of range")
        axis %= len(info.shape)
        shape, inner = without_axis(info.shape, axis), info.element_dtype
        if info.holds_text:
            return Stored(Field(name, "text", np.dtype(np.uint8), shape), [info], axis)
        if inner is not None and inner.kind in "biufc" and not shape:
            return Stored(Field(name, "ragged", inner.newbyteorder("=")), [info], axis)
        if info.dtype.kind == "O":
            raise StoreError(
                f"{place}: {name} holds references or another type that is not data; "
                "leave it out with fields="
            )
        dtype = np.dtype(info.dtype.str if info.dtype.names is None else info.dtype).newbyteorder("=")
        return Stored(Field(name, "datetime" if dtype.kind in "Mm" else "array", dtype, shape), [info], axis)

    def _store(self, group: h5py.Group, path: str) -> Member:
        place = _place(self._file, path)
        manifest = layout.read_manifest(group, place)
        if manifest.cursor is not None:
            raise StoreError(f"{place} is an unfinished conversion; run the same command with --resume")
        if self._axis != 0:
            raise UsageError(f"{place} is an h5pack store, whose rows are on axis 0; leave out axis=")
        member = Member(self._file, path, manifest.rows, {}, manifest)
        member.records = self._own(group, path, _RECORDS)
        schema = {each.name: each for each in manifest.schema}
        member.others = list(schema)
        for name in schema if self._fields is None else self._fields:
            if name in schema:
                member.fields[name] = self._field(group, member, schema[name])
            elif schema:  # a dataset that was added with h5py
                for _, info in self._datasets(group.id, path, [name]):
                    if info.shape[:1] != (manifest.rows,):
                        raise _edited(place, name, f"has the shape {info.shape}, not {manifest.rows:,} rows")
                    member.fields[name] = self._foreign(name, info, place)
        return member

    def _own(self, group: h5py.Group, path: str, names: Sequence[str]) -> dict[str, DatasetInfo]:
        found = dict(self._datasets(group.id, path, names))
        for info in found.values():
            info.fill = None
        return found

    def _field(self, group: h5py.Group, member: Member, each: Field) -> Stored:
        manifest, expected = member.manifest, list(layout.datasets_of(each))
        assert manifest is not None
        found = self._own(group, member.path, [path for path, *_ in expected])
        for path, dtype, shape, by_row in expected:
            if path not in found or not found[path].shape:
                raise _edited(member.place, each.name, "is missing")
            info = found[path]
            if by_row and info.shape[0] != manifest.rows + each.varies:
                rows = info.shape[0] - each.varies
                raise _edited(member.place, each.name, f"has {rows:,} rows, not {manifest.rows:,}")
            if (info.dtype.newbyteorder("<"), info.shape[1:]) != (dtype, shape):
                if each.kind != "array":
                    raise _edited(member.place, each.name, f"is now {info.dtype} {info.shape}")
                return self._foreign(each.name, info, member.place)
            as_written = manifest.tuning.checksum and not manifest.tuning.codec.compresses
            if (
                as_written
                and info.filters == (FLETCHER32,)
                and list(info.chunks or ()) == manifest.chunks.get(path)
            ):
                info.blank = np.array(layout.read_blank_chunks(group, path), np.int64)
        stored = Stored(each, list(found.values()))
        if each.kind == "category":
            record = layout.CATEGORIES.format(each.name)
            stored.names = list(
                self._own(group, member.path, [f"{record}/values", f"{record}/offsets"]).values()
            )
            if len(stored.names) != 2:
                raise _edited(member.place, each.name, "has lost the names of its categories")
        return stored


def _edited(place: str, name: str, problem: str) -> StoreError:
    return StoreError(
        f"{place}: field {quote(name)} {problem}; another program has changed the store. "
        "Leave the field out with fields=, or convert the sources again"
    )
