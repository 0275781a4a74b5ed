"""Opening an HDF5 file to read it, and keeping it as it is for as long as it is read."""

from __future__ import annotations

import os
from typing import Any

import h5py

from h5pack import system
from h5pack.errors import StoreError
from h5pack.storage.chunking import Cache
from h5pack.storage.journal import is_sealed, load_journal, read_superblock, remove_journal
from h5pack.storage.locks import try_lock


def open_shared(path: str) -> int:
    """A descriptor that keeps appends away while it is open. An interrupted commit is completed first."""
    try:
        descriptor = system.open_descriptor(path)
    except OSError as error:
        raise _cannot_open(path, error) from error
    try:
        if not any(read_superblock(descriptor)[1]):
            raise not_hdf5(path)
        if _awaits_recovery(path, descriptor):
            _recover(path)
        if try_lock(descriptor, exclusive=False) is False or _awaits_recovery(path, descriptor):
            raise StoreError(f"{path} is being written by another process; wait for it to finish")
        if is_sealed(descriptor):
            raise StoreError(
                f"{path} was stopped or copied in the middle of a commit, which only its journal can "
                f"complete; put that beside it as {os.path.basename(system.real_path(path))}.journal"
            )
    except BaseException as error:
        os.close(descriptor)
        if isinstance(error, OSError):
            raise _cannot_open(path, error) from error
        raise
    return descriptor


def _cannot_open(path: str, error: OSError) -> StoreError:
    if os.path.isdir(path):
        return is_folder(path)
    if isinstance(error, FileNotFoundError) and os.path.exists(f"{path}.partial"):
        advice = "its conversion is unfinished: wait for it, or run it again with --resume"
        return StoreError(f"{path}: {error.strerror}; {advice}")
    if isinstance(error, FileNotFoundError) and "*" in path:
        return is_pattern(path)
    return StoreError(f"{path}: {error.strerror}")


def is_folder(path: str) -> StoreError:
    example = os.path.join(path, "*.h5")
    advice = f"name a file in it (h5pack.open, cat and merge also take {example!r})"
    return StoreError(f"{path} is a folder; {advice}")


def is_pattern(path: str) -> StoreError:
    return StoreError(f"{path}: no file has that name, and a glob cannot be used here; name one file")


def not_hdf5(path: str) -> StoreError:
    return StoreError(f"{path} is not an HDF5 file; `h5pack convert` makes one from it")


def open_h5py(path: str, cache: Cache | None = None, *, through: object = None) -> h5py.File:
    """A read-only h5py handle, on the path or ``through`` a file object.

    The caller holds `open_shared`, so HDF5's own lock is not needed.
    """
    settings: dict[str, Any] = {"rdcc_nbytes": cache.nbytes, "rdcc_nslots": cache.slots} if cache else {}
    failures = []
    # HDF5 refuses to open one file with two lock settings in a process, so h5py's default goes first.
    for locking in (None, False):
        try:
            return h5py.File(through or path, "r", locking=locking, **settings)
        except (OSError, RuntimeError) as error:
            failures.append(error)
    raise StoreError(f"{path} is damaged or cut short: {failures[0]}") from failures[0]


def _awaits_recovery(path: str, descriptor: int) -> bool:
    journal = load_journal(path, descriptor)
    return journal is not None and not journal.floor


def _recover(path: str) -> None:
    try:
        descriptor = system.open_descriptor(path, os.O_RDWR)
    except OSError as error:
        raise StoreError(
            f"{path}: an append was interrupted as it finished, and completing it needs write access "
            f"({error.strerror}); run `h5pack info` on it once as a user who may write it"
        ) from error
    try:
        if try_lock(descriptor, exclusive=True) is not False:
            journal = load_journal(path, descriptor)
            if journal is not None and not journal.floor:
                journal.apply(descriptor)
                remove_journal(path)
    finally:
        os.close(descriptor)
