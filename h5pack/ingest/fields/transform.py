"""``--transform``: finding the user's function, and calling it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from h5pack.errors import DataError, UsageError, quote
from h5pack.formats.objects.values import as_array, as_values
from h5pack.ingest.recipe import Transform
from h5pack.schema import Block, Coded, Ragged, Text, Values, field_names


def load_transform(spec: str | Transform) -> Transform:
    if callable(spec):
        return spec
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise UsageError(f"--transform takes MODULE_OR_FILE:FUNC, such as prep.py:scale; not {spec!r}")
    is_file = where.endswith(".py") or os.sep in where
    if is_file and not os.path.isfile(where):
        raise UsageError(f"--transform: there is no file {where}")
    folder = os.path.dirname(os.path.abspath(where)) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)  # as Python would for a script, so that it finds its neighbours
    try:
        module = _run_file(where) if is_file else importlib.import_module(where)
    except Exception as error:
        raise UsageError(f"--transform: {where} could not be loaded:\n{_users_traceback(error)}") from error
    function: Transform | None = getattr(module, name, None)
    if not callable(function):
        raise UsageError(f"--transform: {where} has no function {name}")
    return function


def _run_file(path: str) -> Any:
    from importlib.machinery import SourceFileLoader

    loader = SourceFileLoader("h5pack_transform", path)
    spec = importlib.util.spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    # Compiled from source each time: a cached copy misses an edit made within the same second.
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    return module


def code_file(function: Transform) -> str | None:
    """The file that defines the function, whose change makes a checkpoint stale."""
    path = getattr(getattr(function, "__code__", None), "co_filename", "")
    return path if os.path.isfile(path) else None


def call_transform(function: Transform, block: Block, path: str, *, unwrap: bool, wrap: bool) -> Block:
    """With ``unwrap`` the function sees the block's only row, and with ``wrap`` it returns one row."""
    fields = {name: _for_user(values) for name, values in block.items()}
    try:
        result = function({name: rows[0] for name, rows in fields.items()} if unwrap else fields, path)
    except (Exception, SystemExit) as error:
        raise DataError(f"the transform failed:\n{_users_traceback(error)}") from error
    if not isinstance(result, Mapping) or not result:
        raise DataError(f"the transform must return a dict of fields, but returned {quote(result)}")

    named = dict(zip(field_names(map(str, result)), result.values(), strict=True))
    if wrap:
        return {name: as_values([value], name) for name, value in named.items()}
    rows = {name: _own(as_values(value, name)) for name, value in named.items() if _has_rows(value)}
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


def _has_rows(value: Any) -> bool:
    array = as_array(value)
    return isinstance(value, list | tuple | range) if array is None else array.ndim > 0


def _own(values: Values) -> Values:
    """A copy, since the function may fill the same buffer again for the next file."""
    return values.copy() if isinstance(values, np.ndarray) else values


def _for_user(values: Values) -> Any:
    if isinstance(values, Text | Coded):
        return np.array(values.tolist(), object)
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
