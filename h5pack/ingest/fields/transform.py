"""``--transform``: finding the user's function, and calling it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from h5pack.errors import DataError, UsageError, quote
from h5pack.formats.objects.values import as_array, as_values
from h5pack.ingest.fields.cast import as_category
from h5pack.ingest.recipe import Function
from h5pack.ingest.rows import Rows
from h5pack.reading.media import decode_rows
from h5pack.schema import Array, Block, Coded, Media, Ragged, Text, Values, field_names
from h5pack.system import spell

# The values of a field that are looked at to see whether its columns have been reordered.
_SAMPLE_VALUES = 4096
# Libraries that behave alike in a fresh process. NumPy has settings, but the transform carries those.
_WITHOUT_SETTINGS = {"h5pack", "h5py", "imagecodecs", "numpy", "scipy", *sys.stdlib_module_names}
_WITHOUT_SETTINGS -= {"calendar", "contextvars", "csv", "decimal", "locale", "mimetypes"}


class Transform:
    """The user's function, given as itself or as MODULE_OR_FILE:FUNC. One thread at a time calls it."""

    def __init__(self, given: str | Function) -> None:
        from h5pack.ingest.fields.fingerprint import Fingerprint  # its imports would slow every start

        imported = set(sys.modules)
        self._given = given
        self._folder: str | None = None
        module = self._find()
        with self._finding_neighbours():
            found = Fingerprint(self.function, module)
        #: They change with its files and with the values that it holds, and then stored rows are stale.
        self.code_crc32, self.settings_crc32 = found.code_crc32, found.settings_crc32
        self._uses_names = found.uses_names
        self._numpy_settings = np.geterr(), np.get_printoptions()
        used = {name.partition(".")[0] for name in found.libraries}
        draws = any("random" in name.split(".") for name in found.libraries)
        #: Whether a fresh process gives the same results. It would lack the settings that the caller may
        #: have made in a library, and would draw other random numbers.
        self.is_portable = not (draws or used & imported - _WITHOUT_SETTINGS)

    def check_sendable(self) -> None:
        """Refuse a function that other machines would run without the caller's seed or settings."""
        if callable(self._given) and not self.is_portable:
            raise UsageError(
                "the transform uses random numbers or a library with settings, and --scheduler cannot take "
                "this program's seed and settings along; put it in a file that makes them, "
                "and name it as FILE:FUNC"
            )

    def __getstate__(self) -> dict[str, Any]:
        if callable(self._given) and self._uses_names:
            raise pickle.PicklingError("another process would import the user's modules afresh")
        return {**vars(self), "function": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._find()

    def _find(self) -> ModuleType | None:
        """Set `function`, and give the module that it was named by."""
        self._lock = threading.Lock()
        if callable(self._given):
            self.function = self._given
            return None
        spec = self._given
        where, _, name = spec.rpartition(":")
        if not where or not name or "/" in spell(name):
            raise UsageError(f"--transform takes MODULE_OR_FILE:FUNC, such as prep.py:scale; not {spec!r}")
        is_file = where.endswith(".py") or "/" in where
        if is_file and not os.path.isfile(where):
            raise UsageError(f"--transform: there is no file {where}")
        self._folder = os.path.dirname(os.path.abspath(where)) if is_file else os.getcwd()
        imported_before = not is_file and where in sys.modules
        try:
            with self._finding_neighbours():
                module: ModuleType = _run_file(where) if is_file else importlib.import_module(where)
        except Exception as error:
            raise UsageError(
                f"--transform: {where} could not be loaded:\n{_users_traceback(error)}"
            ) from error
        function: Function | None = getattr(module, name, None)
        if not callable(function):
            raise UsageError(f"--transform: {where} has no function {name}")
        if imported_before:  # the caller may have changed its globals, which another import would not see
            self._given = function
        self.function = function
        return module

    @contextmanager
    def _finding_neighbours(self) -> Iterator[None]:
        """The user's code may import the modules beside it, as a script may.

        They are not cached as bytecode, which would miss an edit made within the same second.
        """
        added = [] if self._folder is None or self._folder in sys.path else [self._folder]
        sys.path += added
        before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = before
            sys.path[:] = [folder for folder in sys.path if folder not in added]

    def __call__(self, rows: Rows, path: str, *, one_row: bool, gives_rows: bool = False) -> Rows:
        """With ``one_row`` the function takes a single row without its first axis and, unless it
        ``gives_rows``, returns one.
        """
        samples = {
            name: _sample(rows.block[name]) for name, heading in rows.headings.items() if heading.columns
        }
        errors, printing = self._numpy_settings
        with self._lock, self._finding_neighbours(), np.errstate(**errors), np.printoptions(**printing):
            block = _call(self.function, rows.block, path, one_row, gives_rows)
        for name, values in block.items():
            if isinstance(values, Text) and isinstance(given := rows.block.get(name), Coded):
                lists = given.offsets is not None  # the function got them as JSON
                block[name] = as_category(values, name) if lists else given.like(values.tolist())
        headings = dict(rows.headings)
        for name, before in samples.items():
            if name in block and _is_reordered(before, _sample(block[name])):
                headings[name] = replace(headings[name], reordered=True)
        return replace(rows, block=block, headings=headings)


def _sample(values: Values) -> Array:
    """A copy of the first values, as rows of the last axis."""
    array = values.values if isinstance(values, Ragged) else values
    if (
        not isinstance(array, np.ndarray)
        or array.ndim < 2
        or not array.size
        or array.dtype.kind not in "biuf"
    ):
        return np.empty((0, 0))
    width = array.shape[-1]
    return array.flat[: max(1, _SAMPLE_VALUES // width) * width].reshape(-1, width)


def _is_reordered(before: Array, after: Array) -> bool:
    """Whether each row has the same values as before, but in other places."""
    if before.shape != after.shape:
        return False
    with np.errstate(all="ignore"):
        before = before.astype(after.dtype)
    moved = not np.array_equal(before, after, equal_nan=True)
    return moved and np.array_equal(np.sort(before), np.sort(after), equal_nan=True)


def _run_file(path: str) -> Any:
    from importlib.machinery import SourceFileLoader

    loader = SourceFileLoader("h5pack_transform", path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    module.__file__ = path
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    return module


def _call(function: Function, block: Block, path: str, one_row: bool, gives_rows: bool) -> Block:
    fields = {name: _for_user(values) for name, values in block.items()}
    try:
        result = function({name: rows[0] for name, rows in fields.items()} if one_row else fields, path)
    except (Exception, SystemExit) as error:
        raise DataError(f"the transform failed:\n{_users_traceback(error)}") from error
    if not isinstance(result, Mapping) or not result:
        raise DataError(f"the transform must return a dict of fields, but returned {quote(result)}")

    named = dict(zip(field_names(map(str, result)), result.values(), strict=True))
    # Images and sound that come back as they went stay as their files.
    kept: Block = {
        name: values
        for name, values in block.items()
        if isinstance(values, Media)
        and not (one_row and gives_rows)
        and _is_unchanged(values, [named.get(name)] if one_row else named.get(name))
    }
    if one_row and not gives_rows:
        return {name: kept.get(name) or as_values([value], name) for name, value in named.items()}
    rows = {
        name: kept.get(name) or _own(as_values(value, name))
        for name, value in named.items()
        if _has_rows(value)
    }
    lengths = {name: len(values) for name, values in rows.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"the transform returned fields of different lengths, {lengths}; --stack makes them one row"
        )
    repeats = np.zeros(next(iter(lengths.values()), 1), np.int64)
    return {
        name: rows[name] if name in rows else as_values([value], name)[repeats]
        for name, value in named.items()
    }


def _is_unchanged(media: Media, rows: Any) -> bool:
    if not isinstance(rows, list) or len(rows) != len(media):
        return False
    own = (decode_rows(media[n : n + 1])[0] for n in range(len(media)))
    return all(
        np.array_equal(a, b) and a.dtype == np.asarray(b).dtype for a, b in zip(own, rows, strict=True)
    )


def _has_rows(value: Any) -> bool:
    array = as_array(value)
    return isinstance(value, list | tuple | range) if array is None else array.ndim > 0


def _own(values: Values) -> Values:
    """A copy, since the function may fill the same buffer again for the next file."""
    return values.copy() if isinstance(values, np.ndarray) else values


def _for_user(values: Values) -> Any:
    if isinstance(values, Text | Coded):
        return np.array(values.tolist(), object)
    if isinstance(values, Media):
        return decode_rows(values)
    if isinstance(values, Ragged):
        return [row.copy() for row in values.tolist()]
    return values if values.flags.writeable else values.copy()


def _users_traceback(error: BaseException) -> str:
    """The traceback without h5pack's own frames."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals.get("__name__", "").startswith(
        ("h5pack.", "importlib")
    ):
        trace = trace.tb_next
    return "".join(traceback.format_exception(type(error), error, trace)).rstrip()
