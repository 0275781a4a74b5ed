"""The groups, datasets and attributes of an HDF5 file, for browsing it without h5py."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from math import prod
from typing import Any

import h5py
import numpy as np

from h5pack.axes import Constant
from h5pack.errors import StoreError, quote, quote_some
from h5pack.files.names import glob_matcher, is_glob, natural_key
from h5pack.schema import Array, Attrs, DType
from h5pack.storage import format as layout
from h5pack.storage.read.conventions import ATTRIBUTES, Packing, Times, interpret
from h5pack.storage.read.datasets import DatasetInfo, Describer
from h5pack.storage.read.handle import OpenFile

#: Groups in which h5pack and MATLAB keep their own records.
_PRIVATE = ("_h5pack", "#refs#", "#subsystem#")


@contextmanager
def browse(file: OpenFile) -> Iterator[Node]:
    """The root of a file. Nodes work only within the block, and what they return also after it."""
    try:
        with file.open_h5py() as handle:
            yield Node(file, handle["/"].id, "/", Describer(file, handle))
    except (KeyError, OSError, RuntimeError, UnicodeError) as error:
        raise StoreError(f"{file.path} is damaged: {error}") from error


def is_hdf5(path: str) -> bool:
    return bool(h5py.is_hdf5(path))


def split_steps(pattern: str | None) -> list[str]:
    """The levels of a glob of groups."""
    return [step for step in (pattern or "").split("/") if step not in ("", ".")]


def place_of(file: OpenFile, path: str) -> str:
    """A group or dataset as messages name it."""
    return file.path if path == "/" else f"{file.path}:{path}"


class Node:
    """A group, a dataset or a link that leads nowhere. It uses h5py's low level, as there may be 100,000."""

    __slots__ = ("_describe", "file", "id", "is_dataset", "is_group", "path")

    def __init__(self, file: OpenFile, id: Any, path: str, describe: Describer) -> None:
        self.file = file
        self.id = id
        self.path = path
        self.is_group = isinstance(id, h5py.h5g.GroupID)
        self.is_dataset = isinstance(id, h5py.h5d.DatasetID)
        self._describe = describe

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> str:
        """The path of the group that it was found in."""
        return self.path.rpartition("/")[0] or "/"

    @property
    def place(self) -> str:
        return place_of(self.file, self.path)

    @property
    def is_dangling(self) -> bool:
        return self.id is None

    @property
    def is_store(self) -> bool:
        return self.is_group and self.has_attr(layout.FORMAT_ATTRIBUTE)

    @property
    def has_rows(self) -> bool:
        """Whether it is a dataset with an axis."""
        return self.is_dataset and self.id.rank > 0 and not self.is_empty

    @property
    def is_empty(self) -> bool:
        """Whether it is a dataset without a value, or the shape that MATLAB saves for an empty array."""
        return self.is_dataset and (self.id.shape is None or bool(self.attr("MATLAB_empty")))

    @property
    def is_unlimited(self) -> bool:
        """Whether a dataset may grow along its first axis."""
        return None in h5py.Dataset(self.id).maxshape[:1]

    @property
    def is_netcdf(self) -> bool:
        """Whether its file is netCDF-4."""
        return self._describe.is_netcdf

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.id.shape or ()) if self.is_dataset else ()

    @property
    def holds_bits(self) -> bool:
        """Whether it is a dataset of bit fields, which h5py shows as uint8 and PyTables means as booleans."""
        return self.is_dataset and self.id.get_type().get_class() == h5py.h5t.BITFIELD

    def describe(self, *, bits: bool = False) -> DatasetInfo:
        return self._describe(self.id, self.path, bits=bits)

    def read(self) -> Array:
        """All values of a small dataset, as they are stored."""
        return np.asarray(h5py.Dataset(self.id)[...])

    def interpret(self, name: str, dtype: DType) -> tuple[Packing | Times | None, Attrs]:
        """As `conventions.interpret`, by a dataset's attributes."""
        attrs = {key: self.plain_attr(key) for key in self.attr_names() if key in ATTRIBUTES}
        for scale in self.dimensions()[:1] if self.is_netcdf else ():
            # The bounds of a coordinate share its units.
            if self.name in map(scale.text_attr, ("bounds", "climatology")):
                attrs = {key: scale.text_attr(key) for key in ("units", "calendar")} | attrs
        if not (attrs or self.is_netcdf):
            return None, {}
        return interpret(name, dtype, attrs, is_netcdf=self.is_netcdf)

    def dimensions(self) -> list[Node]:
        """In a netCDF file, the dataset that stands for each dimension of this one."""
        if self.text_attr("CLASS") == "DIMENSION_SCALE":
            return [self]
        axes = h5py.Dataset(self.id).dims
        is_named = self.has_attr("DIMENSION_LIST") and all(map(len, axes))
        return [self[axis[0].name] for axis in axes] if is_named else []

    def constants(self) -> dict[str, Constant]:
        return layout.read_constants(h5py.Group(self.id), self.manifest())

    def manifest(self) -> layout.Manifest:
        return layout.read_manifest(h5py.Group(self.id), self.place)

    # Attributes

    def has_attr(self, name: str) -> bool:
        return self.id is not None and bool(h5py.h5a.exists(self.id, _encode(name)))

    def attr_names(self) -> list[str]:
        names: list[bytes] = []
        if self.id is not None and h5py.h5a.get_num_attrs(self.id):
            h5py.h5a.iterate(self.id, names.append)
        return [name.decode(errors="surrogateescape") for name in names]

    def attr(self, name: str) -> Any:
        """An attribute as h5py gives it. None if it is absent, has no value or is a reference."""
        if not self.has_attr(name):
            return None
        owner = h5py.Group(self.id) if self.is_group else h5py.Dataset(self.id)
        try:
            stored = owner.attrs.get_id(_encode(name))
            if stored.shape is not None and stored.get_type().get_class() == h5py.h5t.BITFIELD:
                bits = np.empty(stored.shape, stored.dtype)
                stored.read(bits, stored.get_type())  # h5py cannot convert PyTables' booleans
                return bits[()]
            return _without_references(owner.attrs[_encode(name)])
        except (OSError, TypeError):  # NumPy has no such type
            return None

    def plain_attr(self, name: str) -> Any:
        """An attribute, as a str if it is one string of whichever of HDF5's kinds."""
        value = self.attr(name)
        if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "SO":
            value = value.item()
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def text_attr(self, name: str) -> str | None:
        return value if isinstance(value := self.plain_attr(name), str) else None

    # What a group holds

    def names(self) -> list[str]:
        """The names of its links, in natural order."""
        names: list[bytes] = []
        if self.is_group:
            self.id.links.iterate(names.append)
        decoded = (name.decode(errors="surrogateescape") for name in names)
        return sorted(decoded, key=partial(natural_key, fold_case=False))

    def child(self, name: str) -> Node | None:
        """What a name or a path leads to from this group. None if there is no such link."""
        if not name or not (self.is_group or name.startswith("/")):
            return None
        encoded = _encode(name)
        try:
            found = h5py.h5o.open(self.id, encoded)
        except (KeyError, RuntimeError):
            if "/" in name or not self.id.links.exists(encoded):
                return None
            if self.id.links.get_info(encoded).type == h5py.h5l.TYPE_HARD:
                raise
            found = None
        path = name if name.startswith("/") else f"{self.path.rstrip('/')}/{name}"
        return Node(self.file, found, path, self._describe)

    def __getitem__(self, name: str) -> Node:
        child = self.child(name)
        if child is None or child.is_dangling:
            raise KeyError(f"{self.path} lacks {name!r}")
        return child

    def read_small(self, name: str) -> Any:
        """The values of a dataset in this group that holds a few numbers, such as a shape. Else None."""
        child = self.child(name)
        small = child is not None and child.has_rows and prod(child.shape) <= 32
        return child.read() if child and small else None

    def children(self) -> Iterator[tuple[str, Node]]:
        """Its groups, datasets and dangling links, but for private records."""
        for name in self.names():
            child = None if name in _PRIVATE else self.child(name)
            if child and (child.is_group or child.is_dataset or child.is_dangling):
                yield name, child

    def leaves(
        self, is_leaf: Callable[[Node], bool], prefix: str = "", above: tuple[Any, ...] = ()
    ) -> Iterator[tuple[str, Node]]:
        """What lies below, at any depth, under names such as ``obs.state``. A group may count as a leaf."""
        above = (*above, self.id)
        for name, child in self.children():
            if not child.is_group or is_leaf(child):
                yield prefix + name, child
            elif child.id not in above:  # links can form a loop
                yield from child.leaves(is_leaf, f"{prefix}{name}.", above)

    def find(self, name: str) -> Node | None:
        """The leaf of such a name. A link that has a dot in its own name wins."""
        found = self.child(name)
        dot = -1
        while found is None and (dot := name.find(".", dot + 1)) >= 0:
            group = self.child(name[:dot])
            found = group and group.find(name[dot + 1 :])
        return found

    def match(self, steps: list[str], above: tuple[Any, ...] = ()) -> Iterator[Node]:
        """The matches of a glob, in natural order. ``**`` may give one twice."""
        if self.is_dangling:
            raise StoreError(f"{self.place} is a link to something that is missing")
        if not steps:
            if self.is_group or self.is_dataset:
                yield self
            return
        if not self.is_group:
            return
        step, rest = steps[0], steps[1:]
        if step != "**" and self.id.links.exists(_encode(step)):  # an exact name wins
            names = [step]
        else:
            own = {each.name for each in self.manifest().schema} if self.is_store else set()
            names = [name for name in self.names() if name not in own and name not in _PRIVATE]
            if step not in ("*", "**"):
                names = list(filter(glob_matcher(step), names)) if is_glob(step) else []
        if step == "**":
            if self.id in above:  # links can form a loop
                return
            yield from self.match(rest)
            rest, above = steps, (*above, self.id)
        for name in names:
            if child := self.child(name):
                yield from child.match(rest, above)

    def advise_groups(
        self, what: str, pattern: str | None, is_leaf: Callable[[Node], bool], option: Callable[[str], str]
    ) -> str:
        """Say that a glob found ``what``, and spell an ``option`` that finds groups with rows."""
        held: dict[str, None] = {}
        with suppress(KeyError):
            for _, leaf in islice([("", self)] if self.is_store else self.leaves(is_leaf), 2000):
                if leaf.is_group or leaf.has_rows:
                    held[leaf.path if leaf.is_group else leaf.parent] = None
        outer = (path for path in held if not any(path.startswith(f"{other}/") for other in held))
        found = [path[1:] or "/" for path in islice(outer, 7)]
        if not found:
            return "it holds no datasets with rows"
        kinds = [(self[path].parent, self[path].names()) for path in found]
        alike = [path for path, kind in zip(found, kinds, strict=True) if kind == kinds[0]]
        several = f"{os.path.commonprefix(alike).rstrip('0123456789')}*"  # noqa: RUF071
        takes_others = any(map(glob_matcher(several), set(found).difference(alike)))
        example = several if len(alike) > 1 and not takes_others else found[0]
        where = "at its root" if pattern is None else f"in {quote(pattern)}"
        return (
            f"it has {what} {where}; there are some in {quote_some(found)}. "
            f"Name one, or a glob of several, as in {option(example)}"
        )


def _encode(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _without_references(value: Any) -> Any:
    if isinstance(value, h5py.Empty | h5py.Reference):
        return None
    if isinstance(value, np.ndarray | np.void) and value.dtype.hasobject:
        value = np.array(value)
        for part in [value[name] for name in value.dtype.names] if value.dtype.names else [value]:
            if part.dtype.hasobject:
                for place in np.ndindex(part.shape):
                    part[place] = _without_references(part[place])
    return value
