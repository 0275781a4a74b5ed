"""`h5pack.open`."""

from __future__ import annotations

import glob
import operator
import os
from collections.abc import Iterable
from contextlib import ExitStack

from h5pack.errors import StoreError, UsageError
from h5pack.files.names import is_glob, natural_key
from h5pack.reading.files import Files
from h5pack.reading.parts import order_parts
from h5pack.reading.store import Store
from h5pack.storage.format import Manifest
from h5pack.storage.read.catalog import Member, find_members
from h5pack.storage.read.handle import OpenFile
from h5pack.storage.read.memory import Memory

Path = str | os.PathLike[str]


def open(
    path: Path | Iterable[Path],
    *,
    group: str | None = None,
    fields: str | Iterable[str] | None = None,
    axis: int = 0,
    verify: bool = True,
) -> Store:
    """Open h5pack stores, or any HDF5 files, as one `Store`.

    ``path`` is a file, a glob or a list of either. ``group`` is a glob within each file, in which ``*``
    stays within a level and ``**`` spans any number: a matching group gives its datasets as fields, and a
    matching dataset gives the field ``data``. Rows follow the list, and natural order within a glob.

    ``fields`` chooses fields and their order. ``axis`` is the axis of rows in another program's datasets.
    With ``verify``, a chunk's checksum is checked the first time that it is read.
    """
    names = None if fields is None else [fields] if isinstance(fields, str) else list(dict.fromkeys(fields))
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise UsageError(f"fields= takes the names of one or more fields, not {names!r}")
    if not isinstance(group, str | None):
        raise UsageError(f'group= takes a name or a glob such as "grp*", not {group!r}')
    members: list[Member] = []
    with ExitStack() as on_error:
        for each in _expand(path):
            file = OpenFile(each)
            on_error.callback(file.close)
            members += find_members(file, group, names, operator.index(axis))
        if len(members) > 1:  # one share can be looked at alone
            plain = Manifest()
            members = [
                members[n] for n in order_parts([(each.place, each.manifest or plain) for each in members])
            ]
        files = Files(members, names, verify=verify, memory=Memory())
        files.memory.share()
        on_error.pop_all()
    return Store(files)


def _expand(paths: Path | Iterable[Path]) -> list[str]:
    found = []
    for path in map(os.fsdecode, [paths] if isinstance(paths, str | bytes | os.PathLike) else paths):
        if os.path.isdir(path):
            raise StoreError(
                f"{path} is a folder; name the files in it, as in {os.path.join(path, '*.h5')!r}"
            )
        if os.path.exists(path):
            found.append(path)
        elif "://" in path:
            raise UsageError("only local files can be opened; copy the store to this machine first")
        elif not is_glob(path):
            unfinished = os.path.exists(f"{path}.partial")
            hint = "; its conversion is unfinished: wait for it, or run it again with --resume" * unfinished
            raise StoreError(f"{path}: No such file or directory{hint}")
        elif matches := glob.glob(path, recursive=True):
            found += sorted(matches, key=natural_key)
        else:
            raise StoreError(f"no file matches {path}")
    if not found:
        raise UsageError("the list of files to open is empty")
    return found
