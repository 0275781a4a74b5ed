"""How any HDF5 file is laid out, as plain records. Nothing here changes the file."""

from __future__ import annotations

import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import prod

import h5py

from h5pack.errors import H5packError, StoreError, quote, quote_some
from h5pack.schema import DType
from h5pack.storage import format as layout
from h5pack.storage.access import open_h5py, open_shared
from h5pack.storage.journal import published_end

#: What h5py raises for a damaged structure, depending on where HDF5 notices.
HDF5_ERRORS = (KeyError, OSError, RuntimeError, TypeError, ValueError)

_LAYOUTS = ("compact", "contiguous", "chunked", "virtual")
_BUILT_IN = {1: "gzip", 2: "shuffle", 3: "fletcher32", 4: "szip", 5: "nbit", 6: "scaleoffset", 32000: "lzf"}


@dataclass(frozen=True)
class Filter:
    number: int
    name: str

    @property
    def needs_plugin(self) -> bool:
        return self.number not in _BUILT_IN

    @property
    def available(self) -> bool:
        """Whether it can be undone here, with the help of hdf5plugin."""
        if self.needs_plugin:
            import hdf5plugin  # noqa: F401
        return bool(h5py.h5z.filter_avail(self.number))


@dataclass(frozen=True)
class Dataset:
    path: str
    shape: tuple[int, ...]
    dtype: DType
    layout: str
    chunks: tuple[int, ...] | None
    filters: tuple[Filter, ...]

    @classmethod
    def of(cls, path: str, dataset: h5py.Dataset) -> Dataset:
        properties = dataset.id.get_create_plist()
        filters = []
        for number, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
            label = name.decode(errors="replace").split(";")[0] or f"filter {number}"
            filters.append(Filter(number, _BUILT_IN.get(number, "blosc" if number == 32001 else label)))
        kind = _LAYOUTS[properties.get_layout()]
        return cls(path, dataset.shape or (), dataset.dtype, kind, dataset.chunks, tuple(filters))

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * prod(self.shape)

    @property
    def chunk_bytes(self) -> int:
        return self.dtype.itemsize * prod(self.chunks) if self.chunks else 0


@contextmanager
def opened(path: str) -> Iterator[h5py.File]:
    """The file with h5py's default settings. Damage that is met while it is open is a `StoreError`."""
    descriptor = open_shared(path)
    try:
        size, end = os.fstat(descriptor).st_size, published_end(descriptor)
        if size < end:
            raise StoreError(f"{path} is cut short: it has {size:,} of its {end:,} bytes; copy it again")
        with open_h5py(path) as file:
            yield file
    except H5packError:
        raise
    except HDF5_ERRORS as error:
        raise StoreError(f"{path} is damaged: {error}") from error
    finally:
        os.close(descriptor)


def walk(top: h5py.Group, *, datasets: bool) -> Iterator[tuple[str, h5py.HLObject]]:
    """Each group, and dataset if wanted, once and depth first. Links to elsewhere are not followed."""
    seen = {top.id}
    stack = [(top.name.rstrip("/"), top, iter(top.id))]
    yield top.name, top
    while stack:
        prefix, group, names = stack[-1]
        name = next(names, None)
        if name is None:
            stack.pop()
        elif name != b"_h5pack" and group.id.links.get_info(name).type == h5py.h5l.TYPE_HARD:
            node, path = group[name], f"{prefix}/{name.decode(errors='surrogateescape')}"
            if isinstance(node, h5py.Group) and node.id not in seen:
                seen.add(node.id)
                stack.append((path, node, iter(node.id)))
                yield path, node
            elif datasets and isinstance(node, h5py.Dataset):
                yield path, node


def find_stores(file: h5py.File, path: str, group: str | None) -> list[str]:
    """The group named or, without one, every store in the file. ``group`` may be a glob."""
    if group is not None and isinstance(node := file.get(group), h5py.Group) and layout.is_store(node):
        return [node.name]
    stores = [name for name, node in walk(file, datasets=False) if layout.is_store(node)]
    if not stores:
        raise StoreError(f"{path} holds no h5pack store; `h5pack doctor` describes any HDF5 file")
    if group is not None and not (matches := [name for name in stores if within(name, group)]):
        raise StoreError(f"{path} has no store in {quote(group)}; its stores are {quote_some(stores)}")
    return stores if group is None else matches


def within(path: str, pattern: str) -> bool:
    """Whether the path is, or lies in, a group that the glob matches."""
    names, patterns = ([part for part in each.split("/") if part] for each in (path, pattern))
    return len(names) >= len(patterns) and all(
        name == wanted or fnmatchcase(name, wanted) for name, wanted in zip(names, patterns, strict=False)
    )


def list_datasets(file: h5py.File, group: str | None, seconds: float) -> tuple[list[Dataset], set[str], bool]:
    """Datasets, the groups that are stores, and whether the time sufficed to find all of them."""
    deadline = time.monotonic() + seconds
    top = file.get(group or "/")
    datasets, stores = [], set()
    for path, node in walk(top if isinstance(top, h5py.Group) else file, datasets=True):
        if isinstance(node, h5py.Group):
            if layout.is_store(node):
                stores.add(path)
        elif within(path, group or "/"):
            with suppress(TypeError, ValueError):  # a type that NumPy has no match for
                datasets.append(Dataset.of(path, node))
        if time.monotonic() > deadline:
            return datasets, stores, False
    return datasets, stores, True


def time_reads(file: h5py.File, path: str, box: tuple[int, ...], seconds: float) -> float | None:
    """Reads a second of boxes of this shape at random places, by plain h5py. None if it cannot read them."""
    choose = random.Random(0)
    try:
        dataset = file[path.encode(errors="surrogateescape")]
        places = [(length // side, side) for length, side in zip(dataset.shape, box, strict=True)]
        reads, start = 0, time.perf_counter()
        while not reads or (reads < 1000 and time.perf_counter() - start < seconds):
            corner = [choose.randrange(count) * side for count, side in places]
            dataset[tuple(slice(at, at + side) for at, side in zip(corner, box, strict=True))]
            reads += 1
    except HDF5_ERRORS:
        return None
    return reads / (time.perf_counter() - start)
