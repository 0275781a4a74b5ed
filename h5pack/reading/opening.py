"""`h5pack.open`."""

from __future__ import annotations

import glob
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial

from h5pack.errors import DataError, H5packWarning, StoreError, UsageError
from h5pack.files.fetching import concurrently
from h5pack.files.names import is_glob, natural_key
from h5pack.files.urls import is_url, redact
from h5pack.reading.files import Files
from h5pack.reading.indexing import as_names, whole_number
from h5pack.reading.named_columns import NamedColumns, find_owner
from h5pack.reading.parts import order_parts
from h5pack.reading.store import Store
from h5pack.reading.view import AllRows
from h5pack.storage.format import Manifest
from h5pack.storage.read.catalog import Member, chosen_fields, find_members
from h5pack.storage.read.handle import CacheChoice, OpenFile, open_file
from h5pack.storage.read.memory import Memory
from h5pack.system import spell

Path = str | os.PathLike[str]


def open(
    path: Path | Iterable[Path],
    *,
    group: str | None = None,
    fields: str | Iterable[str] | None = None,
    axis: int | None = None,
    stack: bool = False,
    verify: bool = True,
    cache: CacheChoice = True,
    cache_size: str | int | None = None,
) -> Store:
    """Open h5pack stores, or any HDF5 files, as one `Store`.

    ``path`` is a file, a URL, a glob or a list of these. ``group`` is a glob within each file, in which
    ``*`` stays within a level and ``**`` spans any number: a matching group gives its datasets as fields, and
    a matching dataset gives the field ``data``. Rows follow the list, and natural order within a glob.

    ``fields`` chooses fields or columns, and their order. Fields also go by glob; an exact name wins, and a
    dataset in a sub-group is ``obs.state``. ``axis`` is the axis of rows in another program's datasets: by
    default the first, and in MATLAB's arrays MATLAB's first. Packed numbers are unpacked, and fill values are
    NaN. With ``verify``, a chunk's checksum is checked the first time that it is read.

    ``stack`` makes each of another program's groups or datasets one row, as for one volume in each group.
    A field is ragged if its shapes differ.

    What is fetched from a URL is kept in the folder ``cache``: by default ``H5PACK_CACHE`` or the user's
    cache folder, and with False nowhere. ``cache_size``, such as ``"200G"``, bounds that folder.
    """
    names = None if fields is None else as_names(fields, "fields=")
    if names == []:
        raise UsageError(f"fields= takes the names of one or more fields, not {names!r}")
    if not isinstance(group, str | None):
        raise UsageError(f'group= takes a name or a glob such as "grp*", not {group!r}')
    members: list[Member] = []
    stored, axis = names, None if axis is None else whole_number(axis, "axis=")
    with ExitStack() as on_error:
        for file in _open_all(expand(path), partial(open_file, cache=cache, cache_size=cache_size)):
            on_error.callback(file.close)
            found = find_members(file, group, stored, axis, stack)
            if not members and names is not None and (stored := _owners(found[0], names)) != names:
                found = find_members(file, group, stored, axis, stack)
            members += found
        if len(members) > 1:  # one part of a conversion may be opened without the others
            plain = Manifest()
            members = [
                members[n] for n in order_parts([(each.place, each.manifest or plain) for each in members])
            ]
        files = Files(members, chosen_fields(members, stored), verify=verify, memory=Memory())
        files.memory.share()
        for text in {note.topic: note.text for each in reversed(members) for note in each.notes}.values():
            warnings.warn(text, H5packWarning, stacklevel=2)
        on_error.pop_all()
    view = AllRows(files)
    return Store(view if stored == names else NamedColumns(view, chosen_fields(members, names) or ()))


def _owners(member: Member, names: list[str]) -> list[str]:
    """The names, with each that is a column of a store replaced by the name of its field."""
    schema = member.manifest.schema if member.manifest else ()
    owners = (None if name in member.fields else find_owner(schema, name) for name in names)
    return [owner.name if owner else name for owner, name in zip(owners, names, strict=True)]


def _open_all(paths: list[str], open_one: Callable[[str], OpenFile]) -> Iterator[OpenFile]:
    if len(paths) > 1 and any(map(is_url, paths)):
        return concurrently(((partial(open_one, path), 0) for path in paths), 0)
    return map(open_one, paths)


def expand(paths: Path | Iterable[Path]) -> list[str]:
    """The files that paths, URLs and globs of either stand for. URLs keep their secrets."""
    found = []
    for given in paths if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]:
        if not isinstance(given, str | bytes | os.PathLike):
            raise UsageError(f"a file to open must be a path or a URL, not {type(given).__name__}")
        path = os.fsdecode(given)
        matches = _expand_url(path) if is_url(path) else _expand_path(spell(path))
        if not matches:
            raise StoreError(f"no file matches {redact(path)}")
        found += matches
    if not found:
        raise UsageError("the list of files to open is empty")
    return found


def _expand_path(path: str) -> list[str]:
    if os.path.exists(path) or not is_glob(path):
        return [path]
    return sorted(map(spell, glob.glob(path, recursive=True)), key=natural_key)


def _expand_url(url: str) -> list[str]:
    if not is_glob(redact(url).partition("://")[2].partition("/")[2]):
        return [url]
    from h5pack.files.remote import look_up

    try:
        [found] = look_up([url])
        return [found.origin.access.url(file.path) for file in found.files]
    except DataError as error:
        raise StoreError(str(error)) from None
