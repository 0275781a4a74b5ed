"""netCDF 3 and 4, through the netCDF4 library. Variables line up by the names of their dimensions."""

from __future__ import annotations

import mmap
import os
import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from h5pack.axes import Axes, is_time, row_dimension
from h5pack.errors import DataError, Note, quote, quote_some
from h5pack.extras import need
from h5pack.files.seeking import local_file
from h5pack.files.source import Source, Stream
from h5pack.formats.options import ReadOptions
from h5pack.formats.rules import Rules
from h5pack.formats.table import Job
from h5pack.formats.trees import match_groups
from h5pack.formats.variables import (
    GUESSED_VALUE_BYTES,
    Attributes,
    Columns,
    Group,
    Role,
    Variable,
    plain_columns,
    unreadable,
    with_enum,
)
from h5pack.reading.readers import text_names, to_ragged
from h5pack.schema import Array, DType, Text, Values
from h5pack.storage.read.conventions import ATTRIBUTES, SCALING, interpret
from h5pack.storage.read.geometry import without_axis
from h5pack.system import shell_word

# The netCDF library is not thread-safe. Only reading takes this lock: jobs decode side by side.
_LIBRARY = threading.RLock()
# Each variable has a chunk cache of its own. The large ones are read in whole chunks, and need none.
_CACHE_BYTES = 1 << 20


def read_netcdf(source: Source, stream: Stream, options: ReadOptions, rules: Rules | None) -> Iterator[Job]:
    with local_file(source, stream) as path:
        yield from netcdf_jobs(source, path, options)


def netcdf_jobs(source: Source, path: str, options: ReadOptions) -> Iterator[Job]:
    """The jobs of a source whose bytes are in the local file ``path``."""
    with _opened(path, options) as (file, skipped):
        with _LIBRARY:
            plans = [group.plan(options) for group in _groups(file, skipped, options)]
        for plan in plans:
            for rows in plan.runs():
                with _LIBRARY:
                    job = plan.job(rows)
                source.check_unchanged()
                yield job
                del job


@contextmanager
def _opened(path: str, options: ReadOptions) -> Iterator[tuple[Any, list[str]]]:
    """The open file, and the variables that the library passes over, of which it only warns."""
    library = need("netCDF4", "science", "netCDF")
    with _LIBRARY, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        usual = library.get_chunk_cache()
        library.set_chunk_cache(_CACHE_BYTES)
        try:
            file = _open(library, os.path.abspath(path))  # a relative path could be taken for a URL
        finally:
            library.set_chunk_cache(*usual)
    try:
        messages = "\n".join(str(each.message) for each in said)
        skipped = re.findall(r"variable '(.+)' has unsupported", messages)
        with _LIBRARY:
            file.set_auto_maskandscale(False)
            size, least = os.path.getsize(path), _least_size(file) if file.disk_format == "NETCDF3" else 0
        if size < least:
            raise DataError(f"the file is cut short: it has {size:,} of {least:,} bytes; copy it again")
        yield file, skipped
    finally:
        with _LIBRARY:
            file.close()


def _open(library: Any, path: str) -> Any:
    if os.name == "nt" and not path.isascii():  # the library takes only paths in the machine's code page
        with open(path, "rb") as file:
            return library.Dataset("mapped", memory=mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return library.Dataset(os.fsencode(path).decode("latin-1"), encoding="latin-1")  # the bytes as they are


def _least_size(file: Any) -> int:
    """The size that a netCDF-3 file must have. The library reads zeros past its end, and says nothing."""
    number = 8 if file.data_model == "NETCDF3_64BIT_DATA" else 4

    def counted(nbytes: int) -> int:
        return number + nbytes + -nbytes % 4

    def attributes(owner: Any) -> int:
        values = {key: owner.getncattr(key) for key in owner.ncattrs()}
        sizes = {
            key: len(each) if isinstance(each, str) else np.asarray(each).nbytes
            for key, each in values.items()
        }
        return 4 + number + sum(counted(len(key)) + 4 + counted(size) for key, size in sizes.items())

    size = 12 + 3 * number + attributes(file) + sum(counted(len(name)) + number for name in file.dimensions)
    growing = [each for each in file.variables.values() if any(dim.isunlimited() for dim in each.get_dims())]
    for name, each in file.variables.items():
        size += counted(len(name)) + number * (each.ndim + 2) + attributes(each)
        size += 8 if file.data_model == "NETCDF3_CLASSIC" else 12
        records, shape = (each.shape[0], each.shape[1:]) if each in growing else (1, each.shape)
        nbytes = prod(shape) * each.dtype.itemsize
        size += records * (nbytes if growing == [each] else nbytes + -nbytes % 4)
    return int(size) - 3  # the last value need not be padded


def _groups(file: Any, skipped: list[str], options: ReadOptions) -> list[Group]:
    """The variables of each match of ``--from-group``, in natural order."""
    unread = dict.fromkeys(skipped if options.from_group is None else ())
    for name in options.undropped(unread):
        raise unreadable(name, "a type that the netCDF library cannot read")
    found = match_groups(_as_tree(file), options.from_group)
    groups = []
    for path, leaves in found.items():
        part = file if path == "/" else file[path]
        if len(found) == 1 and _is_group(part):
            _refuse_sources(part)
        groups.append(group := _group(path, leaves, options))
        group.variables |= unread
        group.add_attributes(options.attr, partial(_owners, part, leaves))
    return groups


def _as_tree(group: Any) -> dict[str, Any]:
    return {**group.variables, **{name: _as_tree(inner) for name, inner in group.groups.items()}}


def _is_group(part: Any) -> bool:
    return hasattr(type(part), "groups")


def _refuse_sources(group: Any) -> None:
    """Sub-groups that hold the same variables, such as stations, are more rows, and not more fields."""
    kinds = [frozenset(inner.variables) for inner in group.groups.values() if inner.variables]
    if not group.variables and len(set(kinds)) < len(kinds):
        remedy = f"name them, as in --from-group {shell_word(f'{group.path}/*'.lstrip('/'))}"
        raise DataError(f"its groups {quote_some(group.groups)} are alike; {remedy}")


def _owners(part: Any, leaves: dict[str, Any], name: str) -> Iterator[Attributes]:
    """The attributes of the variable of that name or, without one, of a match and each group around it."""
    owner = leaves.get(name) if name else part
    while owner is not None:
        yield owner.ncattrs(), owner.getncattr
        owner = None if name else owner.parent if _is_group(owner) else owner.group()


def _group(path: str, leaves: dict[str, Any], options: ReadOptions) -> Group:
    """Choose the dimension of the rows, and give each variable its role by whether it has that one."""
    kept = options.undropped(leaves)
    dimensions = [dimension for each in kept.values() for dimension in each.get_dims()]
    coordinates = {each.name: own for each in dimensions if (own := _coordinate(each)) is not None}
    bounded = {
        str(own.getncattr(key)): own
        for own in (*coordinates.values(), *leaves.values())
        for key in {"bounds", "climatology"}.intersection(own.ncattrs())
    }
    axes = {
        name: Axes(
            _array_dimensions(each), int(each.size), each in coordinates.values() or each.name in bounded
        )
        for name, each in kept.items()
    }
    times = {each.name for each in dimensions if is_time(each.name, _attributes(coordinates.get(each.name)))}
    unlimited = {each.name for each in dimensions if each.isunlimited()}
    candidates = [axes[options.rows_like]] if options.rows_like in axes else list(axes.values())
    along = row_dimension(candidates, options.axis, times, unlimited)

    used = {name for each in axes.values() if not each.is_coordinate for name in each.dimensions}
    # The coordinates of a group's other axes may lie in the groups around it.
    outer = {name: own for name, own in coordinates.items() if name != along and own not in leaves.values()}
    group = Group(path, dict.fromkeys(leaves))
    for name, each in (outer | kept).items():
        is_axis = name not in kept or (axes[name].is_coordinate and axes[name].dimensions[0] in used)
        role: Role = "rows" if along in each.dimensions else "constant" if is_axis else "static"
        attrs = {**_attributes(bounded.get(each.name), {"units", "calendar"}), **_attributes(each)}
        group.variables[name] = _variable(name, each, along, role, attrs, options, alone=len(kept) == 1)
    largest = max(axes, key=lambda name: (not axes[name].is_coordinate, axes[name].size), default="")
    own = axes[largest].dimensions if along and options.axis is None and not options.rows_like else ()
    if own and along not in own:
        text = f"rows lie along {quote(along)}, which {quote(largest)} lacks; --axis {own[0]} takes its rows"
        group.notes.append(Note("row dimension", text, warning=False))
    return group


def _coordinate(dimension: Any) -> Any:
    """The variable that labels a dimension, or None."""
    variable = dimension.group().variables.get(dimension.name)
    return variable if variable is not None and _array_dimensions(variable) == (dimension.name,) else None


def _array_dimensions(variable: Any) -> tuple[str, ...]:
    """A variable's dimensions, without one that counts the letters of strings."""
    spells = variable.dtype == "S1" and variable.ndim and not variable.get_dims()[-1].isunlimited()
    if spells and variable.ndim == 1:  # a letter for each row, if numbers lie along that dimension too
        others = (each for each in variable.group().variables.values() if each.dtype != "S1")
        spells = not any(variable.dimensions[0] in each.dimensions for each in others)
    return tuple(variable.dimensions[:-1] if spells else variable.dimensions)


def _attributes(owner: Any, keys: Collection[str] = ATTRIBUTES) -> dict[str, Any]:
    return {} if owner is None else {key: owner.getncattr(key) for key in owner.ncattrs() if key in keys}


def _variable(
    name: str,
    stored: Any,
    along: str | None,
    role: Role,
    attrs: dict[str, Any],
    options: ReadOptions,
    *,
    alone: bool,
) -> Variable:
    """A variable whose rows lie along that dimension or, if it lacks it, along its first."""
    dimensions = _array_dimensions(stored)
    if role == "rows" and along not in dimensions:  # the rows lie along the letters of its strings
        dimensions = stored.dimensions
    spells = len(dimensions) < stored.ndim
    axis = dimensions.index(along) if role == "rows" else 0
    sides = stored.shape[: len(dimensions)] or (1,)
    shape = without_axis(sides, axis)
    is_varying = stored.dtype is str or type(stored.datatype).__name__ == "VLType"
    dtype = np.dtype(object) if is_varying else getattr(stored.datatype, "dtype_view", stored.dtype)
    stored.set_auto_chartostring(dtype.names is not None)
    value_bytes = GUESSED_VALUE_BYTES if is_varying else dtype.itemsize
    size = prod(stored.shape) // max(sides[axis], 1) * value_bytes
    chunks = stored.chunking()
    chunk_rows = chunks[axis] if isinstance(chunks, list) else 1

    def read(rows: slice) -> Array:
        if dimensions:
            return np.moveaxis(np.asarray(stored[(*[slice(None)] * axis, rows)]), axis, 0)
        if not is_varying:
            return np.asarray(stored[...])[None]
        value = np.empty(1, object)
        value[0] = stored[...]
        return value

    decode, kept = interpret(name, dtype, attrs, is_netcdf=True)
    columns: Columns
    if decode:
        columns, size = {name: partial(_in_c_order, decode)}, size + prod(shape) * decode.dtype.itemsize
    elif stored.dtype is str or dtype == "S1":
        encoding = str(_attributes(stored, {"_Encoding"}).get("_Encoding", "utf-8"))
        take = partial(_take_text, "utf-8" if encoding.lower() in ("none", "bytes") else encoding, spells)
        columns = {own: partial(take, position) for position, own in enumerate(text_names(name, shape))}
    elif is_varying and not shape:
        scaled, _ = interpret(name, stored.dtype, _attributes(stored, SCALING), is_netcdf=False)
        columns = {name: partial(_take_sequences, stored.dtype.newbyteorder("="), scaled)}
    elif is_varying:
        raise unreadable(name, "several sequences of varying length in each row")
    else:
        columns = plain_columns(name, dtype, shape, "" if alone else f"{name}_", options)
    named = [each for n, each in enumerate(dimensions) if n != axis or role != "rows"]
    if named and len(columns) == 1:
        kept = {"dimensions": named, **kept}
    variable = Variable(sides[axis], shape, read, columns, lambda: size, chunk_rows, role)
    variable = replace(variable, is_scalar=not dimensions, attrs=kept)
    if members := getattr(stored.datatype, "enum_dict", None):
        return with_enum(variable, name, {int(number): word for word, number in members.items()}, options)
    return variable


def _in_c_order(decode: Callable[[Array], Array], stored: Array) -> Values:
    return decode(np.ascontiguousarray(stored))


def _take_sequences(dtype: DType, unpack: Callable[[Array], Array] | None, stored: Array) -> Values:
    rows = to_ragged(dtype, stored)
    return replace(rows, values=unpack(rows.values)) if unpack else rows


def _take_text(encoding: str, spells: bool, position: int, stored: Array) -> Text:
    """One of the strings of each row. With ``spells``, the last axis holds their letters."""
    if spells and not stored.shape[-1]:
        return Text.of([""] * len(stored))
    if spells:
        stored = np.ascontiguousarray(stored).view(f"S{stored.shape[-1]}")
    strings = stored.reshape(len(stored), -1 if len(stored) else 1 + position)[:, position].tolist()
    return Text.of(
        each if isinstance(each, str) else each.decode(encoding, "surrogateescape") for each in strings
    )
