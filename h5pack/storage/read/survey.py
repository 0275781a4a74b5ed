"""How any HDF5 file is laid out and what a store holds, as plain records for the reports."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import h5py

from h5pack.errors import H5packError, StoreError, quote, quote_some
from h5pack.files.names import glob_matcher
from h5pack.schema import Array, DType, Text
from h5pack.storage import format as layout
from h5pack.storage.codecs import FLETCHER32, load_plugins
from h5pack.storage.read.datasets import Describer
from h5pack.storage.read.handle import OpenFile, open_file
from h5pack.storage.read.memory import Memory
from h5pack.storage.read.nodes import split_steps
from h5pack.storage.read.remote import RemoteReader

#: What h5py raises for a damaged structure, depending on where HDF5 notices.
HDF5_ERRORS = (KeyError, OSError, RuntimeError, TypeError, ValueError)

_CHUNKS_AT_ONCE = 1 << 17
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
            load_plugins()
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
        return cls(
            path, dataset.shape or (), layout.dtype_in_file(dataset), kind, dataset.chunks, tuple(filters)
        )

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * prod(self.shape)

    @property
    def chunk_bytes(self) -> int:
        return self.dtype.itemsize * prod(self.chunks) if self.chunks else 0


@dataclass(frozen=True, eq=False)
class Inventory:
    """What a store holds. Datasets and their stored sizes are by path within it; categories are by field."""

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

    @classmethod
    def of(cls, file: OpenFile, group: h5py.Group) -> Inventory:
        manifest = layout.read_manifest(group, file.path)
        paths = [path for field in manifest.schema for path, *_ in layout.datasets_of(field)]
        coded = [field.name for field in manifest.schema if field.has_categories]
        return cls(
            manifest,
            datasets={path: Dataset.of(path, group[path]) for path in paths},
            stored_bytes={path: _count_stored_bytes(file, group[path]) for path in paths},
            categories={name: layout.read_text(group, layout.CATEGORIES.format(name)) for name in coded},
            source_paths=layout.read_text(group, layout.SOURCE_PATHS),
            source_facts=group[layout.SOURCE_FACTS][:],
            skipped=layout.read_text(group, layout.SKIPPED),
            segments=len(group[layout.SEGMENTS]) if manifest.shuffle_seed is None else None,
        )


def _count_stored_bytes(file: OpenFile, dataset: h5py.Dataset) -> int:
    if (reader := remote_reader(file, dataset)) is None or dataset.chunks is None:
        return int(dataset.id.get_storage_size())
    # HDF5 would read the chunk index a node at a time.
    about = Dataset.of("", dataset)
    band = prod(-(-length // side) for length, side in zip(about.shape[1:], dataset.chunks[1:], strict=True))
    if all(each.number == FLETCHER32 for each in about.filters):
        return int(
            -(-len(dataset) // dataset.chunks[0]) * band * (about.chunk_bytes + 4 * len(about.filters))
        )
    step = dataset.chunks[0] * max(_CHUNKS_AT_ONCE // band, 1)
    runs = (reader.locate_run(start, start + step) for start in range(0, len(dataset), step))
    return sum(int((stops - starts).sum()) for starts, stops in runs)


def remote_reader(file: OpenFile, dataset: h5py.Dataset) -> RemoteReader | None:
    """What finds and fetches many chunks of a dataset at once, if it is remote and h5pack can."""
    info = Describer(file, dataset.file)(dataset.id, dataset.name) if file.is_remote else None
    return RemoteReader([info], "", 0, Memory(), verify=False) if info and info.placement else None


@contextmanager
def surveyed(path: str) -> Iterator[tuple[OpenFile, h5py.File]]:
    """A path or URL, and h5py's handle on it. Damage that is met while it is open is a `StoreError`."""
    with closing(open_file(path)) as file:
        try:
            with file.open_h5py() as handle:
                yield file, handle
        except H5packError:
            raise
        except HDF5_ERRORS as error:
            raise StoreError(f"{file.path} is damaged: {error}") from error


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


def _find_group(file: h5py.File, name: str) -> h5py.Group | None:
    with suppress(RuntimeError):  # a link that leads to itself
        if isinstance(node := file.get(name), h5py.Group):
            return node
    return None


def find_stores(file: h5py.File, path: str, group: str | None) -> list[str]:
    """The group named or, without one, every store in the file. ``group`` may be a glob."""
    if group is not None and (node := _find_group(file, group)) is not None and layout.is_store(node):
        return [node.name]
    stores = [name for name, node in walk(file, datasets=False) if layout.is_store(node)]
    if not stores:
        raise StoreError(f"{path} holds no h5pack store; `h5pack doctor` describes any HDF5 file")
    if group is not None and not (matches := [name for name in stores if within(name, group)]):
        raise StoreError(f"{path} has no store in {quote(group)}; its stores are {quote_some(stores)}")
    return stores if group is None else matches


def within(path: str, pattern: str) -> bool:
    """Whether the path is, or lies in, a group that the glob matches."""
    names, matches = split_steps(path), _matcher(pattern)
    return any(matches("/".join(names[:depth])) for depth in range(len(names) + 1))


@lru_cache
def _matcher(pattern: str) -> Callable[[str], bool]:
    steps = split_steps(pattern)
    while steps[-1:] == ["**"]:  # it stands for no level too, and what lies within a match is taken anyway
        steps.pop()
    return glob_matcher("/".join(steps))


def list_datasets(file: h5py.File, group: str | None, seconds: float) -> tuple[list[Dataset], set[str], bool]:
    """Datasets, the groups that are stores, and whether the time sufficed to find all of them."""
    deadline = time.monotonic() + seconds
    datasets, stores = [], set()
    for path, node in walk(_find_group(file, group or "/") or file, datasets=True):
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
    """How many boxes of this shape plain h5py reads in a second, at random places. None if it fails."""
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
